"""A sequence classifier as a reward model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardline.data.batch import TokenSequence
from shardline.model.network import Network
from shardline.model.probe.checks import label_index
from shardline.model.sharded import ShardedModel


class Classifier(ShardedModel):
    """A decoder is packed like the other models. Any other kind runs its own forward pass on padded rows."""

    @property
    def hf_config(self) -> Any:
        return self.base.hf_config

    @torch.no_grad()
    def score(self, texts: list[list[int]]) -> Tensor:
        """One score per text, given as this model's token ids. All ranks pass the same texts."""
        logits = self._packed(texts) if isinstance(self.module, Network) else self._padded(texts)
        if (label := label_index(self.hf_config, self.config.reward)) is None:
            return logits[:, 0]
        if logits.shape[1] == 1 or self.hf_config.problem_type == "multi_label_classification":
            return logits[:, label].sigmoid()
        return logits.softmax(1)[:, label]

    def _packed(self, texts: list[list[int]]) -> Tensor:
        branches = []
        for text in texts:
            ids = np.array(text, np.int32)
            real = np.flatnonzero(
                ids != self.hf_config.get_text_config().pad_token_id
            )  # transformers reads the last of these
            branches.append(TokenSequence(ids[: real.max(initial=0) + 1]))
        return torch.stack(self._pass(branches, None, False, self.hf_config.num_labels), 1)

    def _padded(self, texts: list[list[int]]) -> Tensor:
        mesh, pad = self.mesh, self.hf_config.get_text_config().pad_token_id
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))

        def attempt(budget: int) -> Tensor:
            logits = torch.zeros(len(texts), self.hf_config.num_labels, device=mesh.device)
            done = 0
            with self.fsdp.gathering(self.resources.keep_gathered):
                while done < len(order):
                    fitting = budget // mesh.sequence.size // len(texts[order[done]])
                    rows = 1 if pad is None else max(1, fitting)
                    mine = order[done : done + rows * mesh.size][mesh.rank :: mesh.size]
                    done += rows * mesh.size
                    ids = [torch.tensor(texts[index]) for index in mine or order[-1:]]  # all ranks must run
                    mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
                    padded = pad_sequence(ids, batch_first=True, padding_value=pad or 0)
                    output = self.module(
                        input_ids=padded.to(mesh.device), attention_mask=mask.to(mesh.device)
                    )
                    logits[mine] = output.logits[: len(mine)].float()
            return logits

        return self._within_budget(attempt, max(map(len, texts), default=1), gradients=False)
