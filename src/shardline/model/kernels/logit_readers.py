"""Statistics of each token's distribution, collected while `logprobs.py` goes through its blocks of logits.

Each class is a `logprobs.LogitReader`. The kernel calls `add_block` with each [tokens, block] slice of the
logits, which the reader may overwrite. It then calls `finish` with `lse`, each token's log-sum-exp over the
whole vocabulary, and with the `group` of ranks among which tensor parallelism splits the vocabulary.

The statistics have no gradient. A reader serves one call of the kernel, and holds its result afterwards.
"""

import torch
from torch import Tensor

from shardline.model.kernels.logprobs import MASKED_LOGIT
from shardline.parallel.collectives import Group


class SquaredProbabilities:
    """Finds `result` [tokens]: the sum of the squared probabilities over the vocabulary."""

    def __init__(self) -> None:
        self._block_sums: list[Tensor] = []  # For each block, log(sum(exp(logit) ** 2)).

    def add_block(self, logits: Tensor, first_id: int) -> None:
        self._block_sums.append(logits.mul_(2).logsumexp(1))

    def finish(self, lse: Tensor, group: Group) -> None:
        log_sum = torch.stack(self._block_sums).logsumexp(0)
        self.result = group.all_reduce_((log_sum - 2 * lse).exp())


class MostLikelyIds:
    """Finds the `k` most likely of the first `num_ids` ids. `ids` and `log_probs` are [tokens, k]."""

    def __init__(self, k: int, num_ids: int, num_tokens: int, device: torch.device) -> None:
        self.k = k
        self.num_ids = num_ids
        # These placeholders lose against every real logit. They remain if a rank has fewer than k ids.
        self.ids = torch.zeros(num_tokens, k, dtype=torch.long, device=device)
        self._logits = torch.full((num_tokens, k), -torch.inf, device=device)

    def add_block(self, logits: Tensor, first_id: int) -> None:
        logits = logits[:, : max(0, self.num_ids - first_id)]
        best_logits, best_columns = logits.topk(min(self.k, logits.shape[1]), sorted=False)
        self._keep_best(
            torch.cat([self._logits, best_logits], 1), torch.cat([self.ids, best_columns + first_id], 1)
        )

    def finish(self, lse: Tensor, group: Group) -> None:
        if group.size > 1:
            self._keep_best(_side_by_side(self._logits, group), _side_by_side(self.ids, group))
        self.log_probs = (self._logits - lse[:, None]).clamp(min=MASKED_LOGIT)

    def _keep_best(self, logits: Tensor, ids: Tensor) -> None:
        self._logits, columns = logits.topk(self.k)
        self.ids = ids.gather(1, columns)


def _side_by_side(candidates: Tensor, group: Group) -> Tensor:
    """[tokens, k] -> [tokens, ranks * k]: gathers the candidates of all ranks."""
    gathered = candidates.new_zeros(len(candidates), group.size, candidates.shape[1])
    gathered[:, group.rank] = candidates
    return group.all_reduce_(gathered).flatten(1)
