"""What a pass can compute from the logits besides log-probs and entropy. Most runs need none of this.

Each kind adds `count` numbers to every prediction. It computes them with the log-prob kernel, or, for a model
whose own code applies its head, from the whole table of log-probs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline.algorithm.distillation import top_k_forward_kl
from shardline.model.kernels.logit_readers import MostLikelyIds, SquaredProbabilities
from shardline.model.kernels.logprobs import MASKED_LOGIT, HeadOutputs

# `head_outputs` with everything bound but its last two arguments.
Kernel = Callable[..., HeadOutputs]
# A pass holds all its results on the device. A teacher's top k are computed in passes of this many numbers.
MAX_TOP_K_NUMBERS = 1 << 26


class ExtraOutputs(ABC):
    @property
    @abstractmethod
    def count(self) -> int:
        """The numbers that are added to each prediction."""

    def select(self, predictions: Tensor, device: torch.device) -> "ExtraOutputs":
        """Returns the same request for some of the predictions, with its inputs on the device."""
        return self

    @abstractmethod
    def from_kernel(self, kernel: Kernel, hidden: Tensor) -> tuple[HeadOutputs, Tensor]:
        """Calls the kernel. Returns its outputs, and the extra ones as [count, predictions]."""

    @abstractmethod
    def from_log_probs(self, all_log_probs: Tensor) -> Tensor:
        """[predictions, vocabulary] -> [count, predictions]"""

    @abstractmethod
    def named(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        """Turns the `count` outputs into fields of `PolicyOutput`."""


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
    """A teacher's `k` most likely ids, and their log-probs.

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

    The KL is computed at the head, so that one number per prediction leaves it, and not k of them.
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
