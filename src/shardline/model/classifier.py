"""Runs a sequence classifier as a reward model."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardline.data.sequences import TokenSequence
from shardline.model.network import Network
from shardline.model.probe.checks import label_index
from shardline.model.sharded import ShardedModel


class Classifier(ShardedModel):
    """A sharded model that gives each text one score.

    A decoder that supports packing runs like the other models. Any other classifier, such as an encoder,
    runs its own forward pass on padded rows.
    """

    @property
    def hf_config(self) -> Any:
        return self.base.hf_config

    @torch.no_grad()
    def score(self, texts: list[list[int]]) -> Tensor:
        """Returns one score for each text, which is given as this model's token ids.

        The score is the probability of the class `reward.label`, or without a label the model's only logit.
        All ranks must call this with the same texts.
        """
        is_packed = isinstance(self.module, Network)
        logits = self._packed_logits(texts) if is_packed else self._padded_logits(texts)  # [texts, labels]
        label = label_index(self.hf_config, self.settings.reward)
        if label is None:
            return logits[:, 0]
        if logits.shape[1] == 1 or self.hf_config.problem_type == "multi_label_classification":
            return logits[:, label].sigmoid()
        return logits.softmax(1)[:, label]

    @property
    def _pad_token_id(self) -> int | None:
        return self.hf_config.get_text_config().pad_token_id

    def _packed_logits(self, texts: list[list[int]]) -> Tensor:
        pad_token_id = self._pad_token_id
        sequences = []
        for text in texts:
            ids = np.array(text, np.int32)
            # transformers classifies a text by its last token that is not padding.
            last_index = np.flatnonzero(ids != pad_token_id).max(initial=0)
            sequences.append(TokenSequence(ids[: last_index + 1]))
        logits_by_label = self.run_pass(sequences, None, False, self.hf_config.num_labels)
        return torch.stack(logits_by_label, 1)

    def _padded_logits(self, texts: list[list[int]]) -> Tensor:
        longest = max(map(len, texts), default=1)
        return self.run_within_budget(partial(self._local_padded_logits, texts), longest, gradients=False)

    def _local_padded_logits(self, texts: list[list[int]], token_budget: int) -> Tensor:
        """Runs this rank's share of the texts. Returns [texts, labels], with zeros for the other texts."""
        mesh = self.mesh
        longest_first = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        logits = torch.zeros(len(texts), self.hf_config.num_labels, device=mesh.device)
        start = 0
        with self.fsdp.gathering(self.resources.keep_gathered):
            while start < len(texts):
                padded_length = len(texts[longest_first[start]])
                rows_per_rank = max(1, token_budget // mesh.sequence.size // padded_length)
                if self._pad_token_id is None:  # the model could not tell where a padded row ends
                    rows_per_rank = 1
                end = start + rows_per_rank * mesh.size
                local_indices = longest_first[start:end][mesh.rank :: mesh.size]
                # A rank without texts runs the shortest one, because all ranks must join FSDP2's gathers.
                rows = [texts[index] for index in local_indices or longest_first[-1:]]
                logits[local_indices] = self._run_padded(rows)[: len(local_indices)].float()
                start = end
        return logits

    def _run_padded(self, texts: list[list[int]]) -> Tensor:
        """Runs the model's own forward pass on one padded batch, and returns [texts, labels]."""
        rows = [torch.tensor(text) for text in texts]
        attention_mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        input_ids = pad_sequence(rows, batch_first=True, padding_value=self._pad_token_id or 0)
        device = self.mesh.device
        return self.module(input_ids=input_ids.to(device), attention_mask=attention_mask.to(device)).logits
