"""Checks, before a run's first update, that the engine and the trainer compute the same log-probs.

A token's gap is the absolute difference between its two log-probs. An engine that implements a model
differently samples from another policy than the one that is trained.

Some differences, such as a missing sliding window, show only late in a sequence. The tokens are therefore
sorted by position and cut into bands, and the mean gap of every band must be under the limit.
"""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.config.quantization import GAP_ALLOWANCE
from shardline.config.schema import RolloutConfig
from shardline.data.batch import Batch
from shardline.data.samples import Sample
from shardline.errors import StepFailed
from shardline.model.sharded import ShardedModel

# The default limits. Correct engines stay below them and faulty ones above, in benchmarks/logprob_gap.py.
LIMITS = {torch.float32: 0.01, torch.bfloat16: 0.15}
BANDS = 8
MIN_BAND_TOKENS = 32  # The mean of fewer tokens would be noise.
MAX_SAMPLES = 256  # The longest samples are compared.
MAX_RECOMPUTED_SAMPLES = 32  # Fewer are compared if the check needs a pass of its own.

log = logging.getLogger(__name__)


class Band(NamedTuple):
    mean_gap: float
    first_position: int


def positions_of(sample: Sample) -> Tensor:
    """Returns the positions of the sampled tokens, counted from the start of the prompt."""
    offsets = np.arange(len(sample.ids)) if sample.loss_mask is None else np.flatnonzero(sample.loss_mask)
    return torch.from_numpy(offsets + len(sample.prompt.ids))


def band_gaps(gaps: Tensor, positions: Tensor) -> list[Band]:
    """Cuts the tokens into bands by position, and returns each band's mean gap.

    The last band is split in half repeatedly, because only the very last tokens may lie beyond a sliding
    window, and a wide band would average their gap away.
    """
    positions, order = positions.sort(stable=True)
    count = max(1, min(BANDS, len(gaps) // MIN_BAND_TOKENS))
    starts = [len(gaps) * band // count for band in range(count)]
    while len(gaps) - starts[-1] >= 2 * MIN_BAND_TOKENS:
        starts.append((starts[-1] + len(gaps)) // 2)
    bands = gaps[order].tensor_split(starts[1:])
    return [
        Band(float(band.mean()), int(positions[start])) for band, start in zip(bands, starts, strict=True)
    ]


class GapCheck:
    """Runs once, on the first batch that the actor sees. `rollout.engine` must be resolved, not `auto`."""

    def __init__(self, rollout: RolloutConfig, has_importance_correction: bool, resumed: bool) -> None:
        self.rollout = rollout
        self.done = rollout.max_logprob_gap is None
        # A resumed run with `rollout.lag` starts on batches from older weights, which cannot be compared. It
        # puts the batch here that the current weights have sampled for a later step.
        self.substitute_batch: Batch | None = None
        engine_arguments = {"sglang": rollout.sglang, "vllm": rollout.vllm}.get(rollout.engine, {})
        self.quantized = any(
            engine_arguments.get(key) for key in ("quantization", "kv_cache_dtype", "torchao_config")
        )
        # A run that has already trained, or that expects a gap, only gets a warning from the default limit.
        expects_gap = self.quantized or has_importance_correction
        self.only_warns = rollout.max_logprob_gap == "auto" and (resumed or expects_gap)

    def is_due(self, batch: Batch, actor_version: int) -> bool:
        """The comparison is meaningful only if the actor's current weights sampled the batch."""
        if self.done:
            return False
        batch = self.substitute_batch or batch
        is_all_stale = batch.off_policy_mask is not None and bool(batch.off_policy_mask.all())
        return batch.policy_version == actor_version and "sampler_log_probs" in batch and not is_all_stale

    def run(self, actor: ShardedModel, batch: Batch, log_probs: Tensor | None = None) -> None:
        """`log_probs` are the actor's for the batch, if they are known. Collective."""
        self.done = True
        if self.substitute_batch:
            batch = self.substitute_batch
            log_probs = None
            self.substitute_batch = None
        if not batch.tokens:
            return
        total_lengths = [len(sample.prompt.ids) + len(sample.ids) for sample in batch.samples]
        longest_first = sorted(range(len(batch)), key=lambda index: -total_lengths[index])
        if log_probs is None:
            batch = batch.select(longest_first[:MAX_RECOMPUTED_SAMPLES])
            flops_before = actor.flop_counter.flops
            log_probs = actor.forward(batch).log_probs
            actor.flop_counter.flops = flops_before  # This pass does not count toward MFU.
        elif len(batch) > MAX_SAMPLES:
            log_probs = log_probs[batch.token_index(longest_first[:MAX_SAMPLES])]
            batch = batch.select(longest_first[:MAX_SAMPLES])

        gaps = (log_probs - batch["sampler_log_probs"]).abs()
        positions = torch.cat([positions_of(sample) for sample in batch.samples])
        if batch.off_policy_mask is not None:
            gaps = gaps[~batch.off_policy_mask]
            positions = positions[~batch.off_policy_mask]
        if len(gaps):
            self._judge(band_gaps(gaps, positions), actor.dtype)

    def _judge(self, bands: list[Band], dtype: torch.dtype) -> None:
        setting = self.rollout.max_logprob_gap
        assert setting is not None
        default_limit = LIMITS[dtype] + GAP_ALLOWANCE[self.rollout.quantization]
        # A temperature below 1 magnifies differences between the logits.
        limit = default_limit / min(1.0, self.rollout.temperature) if setting == "auto" else setting
        too_large = [band for band in bands if band.mean_gap > limit]
        if not too_large:
            return

        starts_late = bands[0].mean_gap <= limit
        where = f", from position {too_large[0].first_position} on" if starts_late else ""
        if self.quantized or self.rollout.quantization:
            cause = "its quantization"
        elif starts_late:
            cause = "a sliding window or a RoPE scaling that the engine lacks"
        else:
            cause = "RoPE, a norm or a scale that the engine implements differently from transformers"
        message = (
            f"The {self.rollout.engine} engine and the trainer disagree on the same tokens: their log-probs "
            f"differ by up to {max(too_large).mean_gap:.3g} on average{where}, and rollout.max_logprob_gap "
            f"allows {limit:.3g}. The likely cause is {cause}."
        )
        if self.only_warns:
            log.warning(message)
            return
        remedy = "Try model.dtype=float32" if self.rollout.engine == "torch" else "Set rollout.engine=torch"
        if self.rollout.quantization:
            remedy = "Remove rollout.quantization"
        raise StepFailed(
            f"{message} The actor has not been updated.\n{remedy}, or accept the gap with "
            "algorithm.importance=token or a larger rollout.max_logprob_gap."
        )
