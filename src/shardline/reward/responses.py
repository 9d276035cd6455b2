"""A response as the text that rewards read."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from shardline.data.batch import Sample

log = logging.getLogger(__name__)


class ResponseText:
    def __init__(self, tokenizer: Any, keeps_special: bool, stop_ids: Collection[int]) -> None:
        self.tokenizer, self.keeps_special, self.stop_ids = tokenizer, keeps_special, stop_ids
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        usual = {
            *stop_ids,
            *(getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad", "unk")),
        }
        self.unannounced = [] if keeps_special else sorted(special - usual)

    def __call__(self, sample: Sample) -> str:
        ids = sample.visible_ids
        ids = ids[:-1] if self.keeps_special and len(ids) and ids[-1] in self.stop_ids else ids
        return self.tokenizer.decode(ids, skip_special_tokens=not self.keeps_special)

    def announce_removals(self, samples: Sequence[Sample]) -> None:
        """Once. A reward that looks for such a token would never find it."""
        sampled = [np.zeros(0, int), *(each.sequence.targets for each in samples[:64] if self.unannounced)]
        if removed := np.intersect1d(np.concatenate(sampled), self.unannounced).tolist():  # type: ignore[arg-type]
            self.unannounced = []
            log.warning(
                f"Responses hold special tokens, which the reward does not see: "
                f"{' '.join(self.tokenizer.convert_ids_to_tokens(removed))}. "
                "reward.special_tokens=true keeps them."
            )
