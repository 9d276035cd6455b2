"""DAPO's overlong penalty, which grows from 0 to its full value over the last tokens before a length limit.

With `rollout.max_new_tokens=100`, `reward.overlong_tokens=20` and `reward.overlong_penalty=1`, responses of
80, 90 and 100 tokens lose 0, 0.5 and 1. A multi-turn episode has two limits: `rollout.max_new_tokens` for
its longest turn, and `agent.max_tokens`, if that is set, for all its tokens. The larger penalty applies.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardline.data.samples import Sample


def overlong_penalties(
    samples: Sequence[Sample],
    *,
    full_penalty: float,
    buffer_tokens: int,
    max_turn_tokens: int,
    max_episode_tokens: int | None,
) -> Tensor:
    """Returns the amount to subtract from each sample's score, which is at most `full_penalty`."""
    turn_lengths = torch.tensor([longest_turn(sample) for sample in samples])
    penalties = _ramp(turn_lengths, max_turn_tokens, buffer_tokens, full_penalty)
    if max_episode_tokens is None:
        return penalties
    # agent.max_tokens limits what the model reads, which includes tool results but not dropped history.
    episode_lengths = torch.tensor([len(sample.visible_ids) for sample in samples])
    return torch.maximum(penalties, _ramp(episode_lengths, max_episode_tokens, buffer_tokens, full_penalty))


def _ramp(lengths: Tensor, limit: int, buffer_tokens: int, full_penalty: float) -> Tensor:
    buffer_tokens = min(buffer_tokens, limit)
    excess = (lengths - (limit - buffer_tokens)).clamp(0, buffer_tokens)
    return full_penalty * excess / buffer_tokens


def longest_turn(sample: Sample) -> int:
    """Returns the largest number of tokens that the policy sampled in one turn."""
    if sample.loss_mask is None:
        return len(sample.ids)
    positions = np.flatnonzero(sample.loss_mask)  # [sampled tokens]: where each is in `sample.ids`.
    # Usually, tokens that were not sampled lie between two turns. But a turn can also directly follow a
    # fork, or an environment step that returned no text.
    # The three lists hold the first token of a turn, as an index into `positions`.
    after_gaps = np.flatnonzero(np.diff(positions) > 1) + 1
    after_forks = np.searchsorted(positions, [fork.start for fork in sample.forks])
    after_steps = [last_token + 1 for last_token, _ in sample.episode.steps] if sample.episode else []
    turn_bounds = sorted({0, *after_gaps, *after_forks, *after_steps, len(positions)})
    return int(np.diff(turn_bounds).max(initial=0))
