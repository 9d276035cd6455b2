"""What a pass can compute from the logits besides log-probs and entropy. Most runs need none of this.

A prediction is a position whose output is needed: there is one for each sampled or trained token. An
`ExtraOutputs` is a request, passed to the model as `extra`, for `count` more numbers per prediction. They are
computed in one of two ways:

- `from_kernel`, usually. The log-prob kernel goes through the vocabulary block by block, and keeps no logits.
- `from_log_probs`, for a model whose output layer only its own code can apply, so that all logits exist.

The numbers leave the pass as `count` flat tensors, and `named` turns those into the fields of its result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline.algorithm.distillation import top_k_forward_kl
from shardline.model.kernels.logit_readers import MostLikelyIds, SquaredProbabilities
from shardline.model.kernels.logprobs import MASKED_LOGIT, HeadOutputs

# `logprobs.head_outputs`, with all arguments bound but `other_ids` and `reader`.
Kernel = Callable[..., HeadOutputs]
# A pass holds all its results on the device, so a teacher's top k are split into passes that each return
# about this many numbers.
MAX_TOP_K_NUMBERS = 1 << 26


class ExtraOutputs(ABC):
    @property
    @abstractmethod
    def count(self) -> int:
        """How many numbers are added to each prediction."""

    def select(self, predictions: Tensor, device: torch.device) -> "ExtraOutputs":
        """Returns the same request for the predictions with these indices, with its inputs on the device."""
        return self

    @abstractmethod
    def from_kernel(self, kernel: Kernel, hidden: Tensor) -> tuple[HeadOutputs, Tensor]:
        """Calls the kernel. Returns its outputs, and the extra ones as [count, predictions]."""

    @abstractmethod
    def from_log_probs(self, all_log_probs: Tensor) -> Tensor:
        """[predictions, vocabulary] -> [count, predictions]"""

    @abstractmethod
    def named(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        """Turns `count` tensors of shape [predictions] into fields of `PolicyOutput`."""


class SumPiSquared(ExtraOutputs):
    """The sum of the squared probabilities over the vocabulary, for the optimal token baseline."""

    count = 1

    def from_kernel(self, kernel: Kernel, hidden: Tensor) -> tuple[HeadOutputs, Tensor]:
        reader = SquaredProbabilities()
        outputs = kernel(reader=reader)
        return outputs, reader.result[None]

    def from_log_probs(self, all_log_probs: Tensor) -> Tensor:
        return (2 * all_log_probs.detach()).exp_().sum(1)[None]

    def named(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"sum_pi_squared": rows[0]}


@dataclass(frozen=True)
class TopK(ExtraOutputs):
    """The `k` most likely ids and their log-probs: for a teacher, or with k = 1 for the token accuracy.

    The ids travel with the other outputs as float32, which is exact for up to 16 million of them.
    """

    k: int
    num_ids: int  # The size of the actor's vocabulary. The actor could not learn the ids beyond it.

    @property
    def count(self) -> int:
        return 2 * self.k

    def from_kernel(self, kernel: Kernel, hidden: Tensor) -> tuple[HeadOutputs, Tensor]:
        reader = MostLikelyIds(self.k, self.num_ids, len(hidden), hidden.device)
        outputs = kernel(reader=reader)
        return outputs, torch.cat([reader.ids.float(), reader.log_probs], 1).T

    def from_log_probs(self, all_log_probs: Tensor) -> Tensor:
        log_probs, ids = all_log_probs[:, : self.num_ids].topk(self.k)
        return torch.cat([ids.float(), log_probs.clamp(min=MASKED_LOGIT)], 1).T

    def named(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            "top_ids": torch.stack([row.int() for row in rows[: self.k]], 1),
            "top_log_probs": torch.stack(list(rows[self.k :]), 1),
        }


@dataclass(frozen=True)
class TeacherKl(ExtraOutputs):
    """The forward KL over a teacher's most likely ids, and the actor's probability of those ids.

    Both are summed over the k ids at the output layer, so a pass returns 2 numbers per prediction, and not k.
    """

    teacher_ids: Tensor  # [predictions, k]
    teacher_log_probs: Tensor  # [predictions, k]
    min_log_prob: float | None
    clamp: float | None

    count = 2

    def select(self, predictions: Tensor, device: torch.device) -> "TeacherKl":
        return replace(
            self,
            teacher_ids=self.teacher_ids[predictions].to(device, non_blocking=True),
            teacher_log_probs=self.teacher_log_probs[predictions].to(device, non_blocking=True),
        )

    def from_kernel(self, kernel: Kernel, hidden: Tensor) -> tuple[HeadOutputs, Tensor]:
        outputs = kernel(other_ids=self.teacher_ids.long())
        assert outputs.other_log_probs is not None
        return outputs, self._compare(outputs.other_log_probs)

    def from_log_probs(self, all_log_probs: Tensor) -> Tensor:
        return self._compare(all_log_probs.gather(1, self.teacher_ids.long()).clamp(min=MASKED_LOGIT))

    def _compare(self, log_probs: Tensor) -> Tensor:
        kl = top_k_forward_kl(log_probs, self.teacher_log_probs, self.min_log_prob, self.clamp)
        return torch.stack([kl, log_probs.detach().exp().sum(1)])

    def named(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"teacher_kl": rows[0], "student_mass": rows[1]}
