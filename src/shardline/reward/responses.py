"""Decodes responses into the text that reward functions receive."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from shardline.data.samples import Sample
from shardline.rendering.types import TokenIds

log = logging.getLogger(__name__)

MAX_INSPECTED_SAMPLES = 64  # The search for removed special tokens looks at this many samples per batch.


class ResponseText:
    """Decodes a sample's response. If special tokens are kept, the final stop token is still removed."""

    def __init__(self, tokenizer: Any, keep_special_tokens: bool, stop_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.keep_special_tokens = keep_special_tokens
        self.stop_ids = stop_ids
        # The special tokens whose removal deserves a warning. The list is emptied after that warning.
        self._watched_ids: list[int] = []
        if not keep_special_tokens:
            special_ids = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
            structural_ids = {getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad", "unk")}
            self._watched_ids = sorted(special_ids - structural_ids - set(stop_ids))

    def __call__(self, sample: Sample) -> str:
        return self._decode(sample.visible_ids)

    def model_text(self, sample: Sample) -> str:
        """Decodes only the tokens that the model sampled. An episode's turns are joined by newlines."""
        mask = sample.loss_mask
        if sample.episode is None or mask is None:
            return self(sample)
        if not mask.any():
            return ""
        boundaries = np.flatnonzero(mask[1:] != mask[:-1]) + 1
        spans = np.split(sample.ids, boundaries)  # Sampled spans alternate with the others.
        turns = spans[0::2] if mask[0] else spans[1::2]
        return "\n".join(self._decode(turn) for turn in turns)

    def _decode(self, ids: TokenIds) -> str:
        if self.keep_special_tokens and len(ids) and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return self.tokenizer.decode(ids, skip_special_tokens=not self.keep_special_tokens)

    def warn_of_removed_tokens(self, samples: Sequence[Sample]) -> None:
        """Warns once if decoding removes special tokens, since a reward could never find them in the text."""
        if not self._watched_ids or not samples:
            return
        sampled_ids: list[Any] = [sample.sequence.targets for sample in samples[:MAX_INSPECTED_SAMPLES]]
        removed_ids = np.intersect1d(np.concatenate(sampled_ids), self._watched_ids).tolist()
        if removed_ids:
            self._watched_ids = []
            tokens = " ".join(self.tokenizer.convert_ids_to_tokens(removed_ids))
            log.warning(
                f"Responses hold special tokens, which the reward does not see: {tokens}. "
                "Set reward.special_tokens=true to keep them."
            )
