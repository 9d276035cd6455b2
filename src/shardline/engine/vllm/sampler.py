"""Makes vLLM's sampler follow the rules that all of shardline's engines share.

vLLM differs from those rules in two ways:

- It reports log-probs either before the temperature, or after top-k and top-p. Ours lie in between: after
  the temperature and before top-k and top-p. Only a request for a sampling mask gets them after both.
- It applies top-p to the tokens that top-k has left. We apply both to the whole distribution.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.compat import private_api


def patch_sampler(sampler: Any) -> None:
    """Wrap the method in which vLLM's `sampler` applies top-k and top-p and draws the tokens."""
    vllm_sample = private_api.vllm_sample_random(sampler)

    def sample(
        logits: Tensor,  # [requests, vocabulary], already divided by the temperature
        slots: Tensor,  # [requests], the index of each request in the sampler's tables
        slots_on_host: np.ndarray,
        positions: Tensor,  # [requests]
        top_k: Tensor | None,  # [requests], or None if no request uses it
        top_p: Tensor | None,
        *_: bool,
        **__: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the sampled tokens, and the logits from which vLLM will compute their log-probs."""

        def filter_and_draw(source: Tensor, k: Tensor | None, p: Tensor | None) -> tuple[Tensor, Tensor]:
            has_top_p_only_rows = p is not None  # vLLM's flag for top-p without top-k; we never pass both
            # The fused sampler ignores the requests' seeds and does not return the filtered logits.
            return vllm_sample(
                source, slots, slots_on_host, positions, k, p, has_top_p_only_rows, use_fused_sampler=False
            )

        if top_k is None and top_p is None:
            return filter_and_draw(logits, None, None)

        # Top-p goes first, so that it sees the whole distribution. vLLM's method draws after each filter,
        # and only the last draw counts.
        filtered = logits.clone()  # vLLM filters in place
        if top_p is not None:
            tokens, filtered = filter_and_draw(filtered, None, top_p)
        if top_k is not None:
            tokens, filtered = filter_and_draw(filtered, top_k, None)

        # A request asks for its sampling mask by asking for the top log-probs.
        wants_mask = sampler.sampling_states.num_logprobs[slots_on_host] > 0  # [requests]
        if wants_mask.all():
            return tokens, filtered
        if not wants_mask.any():
            return tokens, logits
        row_wants_mask = torch.from_numpy(wants_mask).to(filtered.device)[:, None]
        return tokens, torch.where(row_wants_mask, filtered, logits)

    setattr(sampler, vllm_sample.__name__, sample)
