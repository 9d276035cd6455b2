"""`Batch`: a list of samples with named columns.

Every rank holds the same batch, in host memory. A column has one entry per sample or one per sampled
token. Per-token columns are flat, without padding and without a mask: they hold the sampled tokens of all
samples end to end, and `lengths` says how many belong to each sample. Prompt tokens and tool results have
no entry.

    batch["lengths"]     # [2, 3]           two samples
    batch["scores"]      # [1, 0]           per sample
    batch["advantages"]  # [1, 1, -1, -1, -1]   per token
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardline.algorithm.ragged import on_last_token, sequence_sums
from shardline.data.samples import Sample
from shardline.data.sequences import TokenSequence
from shardline.errors import UserError
from shardline.text import did_you_mean

CHUNK_TOKENS = 1 << 17
DERIVED_COLUMNS = ("lengths", "groups")  # These are computed from the samples, and cannot be set.

Level = Literal["sample", "token"]
T = TypeVar("T")


class Column(NamedTuple):
    values: Any  # A tensor. A per-sample column may also be a list.
    per: Level


class BuiltInColumn(Generic[T]):
    """Declares a column that shardline fills or reads. As an attribute, it is None until it is set."""

    def __init__(self, per: Level) -> None:
        self.per = per

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, batch: "Batch", owner: type) -> T | None:
        return batch.get(self.name)

    def __set__(self, batch: "Batch", values: T | None) -> None:
        if values is None:
            batch.columns.pop(self.name, None)
        else:
            batch.add(self.name, values, self.per)


class Batch:
    """Samples with any named columns. `run.rollout()` and `run.next_batch()` return a batch.

    Read and write a column as `batch["name"]`. `"name" in batch` and `del batch["name"]` work as for a dict,
    and `len(batch)` is the number of samples. The built-in columns are also attributes, which are None until
    the column is set.

    A column has one entry per sample or one per sampled token. A per-token column is flat: it holds the
    sampled tokens of all samples end to end, and `lengths` says how many belong to each sample.
    """

    scores = BuiltInColumn[Tensor]("sample")  # The weighted sum of all rewards.
    totals = BuiltInColumn[Tensor]("sample")  # The score minus the KL penalty.
    reward_parts = BuiltInColumn[list[dict[str, Any]]]("sample")  # Each reward's score, before its weight.
    reward_extras = BuiltInColumn[list[dict[str, Any]]]("sample")  # What else the rewards returned.
    sampler_log_probs = BuiltInColumn[Tensor]("token")  # The log-probs that the engine reported.
    off_policy_mask = BuiltInColumn[Tensor]("token")  # True where older weights sampled the token.
    old_log_probs = BuiltInColumn[Tensor]("token")  # The actor's log-probs before the step's first update.
    entropy = BuiltInColumn[Tensor]("token")  # The actor's entropy before the step's first update.
    ref_log_probs = BuiltInColumn[Tensor]("token")  # The log-probs of the reference model.
    teacher_log_probs = BuiltInColumn[Tensor]("token")  # The log-probs of the teacher.
    teacher_top_ids = BuiltInColumn[Tensor]("token")  # [tokens, teacher.top_k]: the teacher's likeliest ids.
    teacher_top_log_probs = BuiltInColumn[Tensor]("token")  # The log-probs of `teacher_top_ids`.
    sum_pi_squared = BuiltInColumn[Tensor]("token")  # The sum of the actor's squared probabilities.
    greedy_scores = BuiltInColumn[Tensor]("sample")  # The score of a greedy response to the same prompt.
    values = BuiltInColumn[Tensor]("token")  # The critic's values before the step's first update.
    rewards = BuiltInColumn[Tensor]("token")  # The score on the last token, minus each token's KL penalty.
    advantages = BuiltInColumn[Tensor]("token")  # The advantages, which the policy losses read.
    returns = BuiltInColumn[Tensor]("token")  # The critic's targets.

    def __init__(self, samples: list[Sample], scores: Tensor | None = None, **columns: Any) -> None:
        self.samples = samples  # The list of samples. Each is a `Sample`.
        self.columns: dict[str, Column] = {}
        # How many updates the actor had received when these samples were drawn. None if that is unknown.
        self.policy_version: int | None = None
        self.scores = scores
        for name, values in columns.items():
            if values is not None:
                self[name] = values

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"Batch({len(self)} samples, {self.tokens} sampled tokens, columns: {', '.join(self.keys())})"

    # Columns

    def keys(self) -> list[str]:
        """Returns the names of the batch's columns."""
        return [*DERIVED_COLUMNS, *self.columns]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: str) -> bool:
        return name in self.columns or name in DERIVED_COLUMNS

    def __getitem__(self, name: str) -> Any:
        if name in DERIVED_COLUMNS:
            return getattr(self, name)
        if name not in self.columns:
            raise KeyError(
                f"The batch has no column {name!r}. It has: {', '.join(self.keys())}."
                + did_you_mean(str(name), self.keys())
            )
        return self.columns[name].values

    def get(self, name: str, default: Any = None) -> Any:
        """Returns a column, or `default` if the batch has no column of that name."""
        return self[name] if name in self else default  # noqa: SIM401 - this is that method

    def __setitem__(self, name: str, values: Any) -> None:
        self.add(name, values)

    def __delitem__(self, name: str) -> None:
        del self.columns[name]

    def add(self, name: str, values: Any, per: Level | None = None) -> None:
        """Sets a column. Without `per`, its length shows whether it is per sample or per token."""
        if name in DERIVED_COLUMNS:
            raise UserError(f"The column {name!r} is computed from the samples, and cannot be set.")
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(values)
        if isinstance(values, Tensor) and values.ndim > 0:
            values = values.cpu()
        elif not isinstance(values, list):
            raise UserError(
                f"The column {name!r} must be a tensor or a list, with one entry per sample or per token."
            )
        per = per or self._level_of(name, len(values))
        expected = len(self) if per == "sample" else self.tokens
        if len(values) != expected:
            raise UserError(
                f"The column {name!r} needs one entry per {per}, which makes {expected}, but it has "
                f'{len(values)}. values.repeat_interleave(batch["lengths"]) repeats one number per sample '
                "for all of the sample's tokens."
            )
        if isinstance(values, list) and (per == "token" or name in ("scores", "totals")):
            values = torch.tensor(values)
        self.columns[name] = Column(values, per)

    def _level_of(self, name: str, size: int) -> Level:
        if isinstance(vars(Batch).get(name), BuiltInColumn):
            return vars(Batch)[name].per
        if size not in (len(self), self.tokens):
            raise UserError(
                f"The column {name!r} has {size} entries, but the batch has {len(self)} samples and "
                f"{self.tokens} sampled tokens. A column needs one entry per sample or one per token."
            )
        if len(self) == self.tokens and (self.lengths != 1).any():
            raise UserError(
                f"The batch has as many samples as tokens, so the column {name!r} could belong to either. "
                f'Use batch.add({name!r}, values, per="token") or per="sample".'
            )
        return "sample" if size == len(self) else "token"

    @cached_property
    def lengths(self) -> Tensor:
        """[samples]: the number of sampled tokens in each sample."""
        return torch.tensor([sequence.predictions for sequence in self.sequences], dtype=torch.long)

    @cached_property
    def groups(self) -> Tensor:
        """[samples]: an id that is equal for the samples of one prompt."""
        return torch.tensor([sample.prompt.position for sample in self.samples], dtype=torch.long)

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sample.sequence for sample in self.samples]

    @cached_property
    def _token_offsets(self) -> Tensor:
        """[samples + 1]: where each sample starts in a per-token column, followed by the total."""
        return torch.cat([self.lengths.new_zeros(1), self.lengths.cumsum(0)])

    @property
    def tokens(self) -> int:
        """The number of sampled tokens, which is the length of a per-token column."""
        return int(self._token_offsets[-1])

    def token_rewards(self, scores: Tensor) -> Tensor:
        """Turns one score per sample into one reward per token.

        A score lands on its sample's last token. The part of it that an environment gave for an earlier
        turn lands on that turn's last token instead.
        """
        rewards = on_last_token(scores.float(), self.lengths)
        for index, sample in enumerate(self.samples):
            if sample.episode and sample.episode.steps:
                sample_rewards = rewards[self.token_slice(range(index, index + 1))]
                for token, step_reward in sample.episode.steps:
                    sample_rewards[-1] -= step_reward
                    sample_rewards[token] += step_reward
        return rewards

    # Selecting and joining

    def token_index(self, samples: Sequence[int]) -> Tensor:
        """Returns the indices of these samples' tokens in a per-token column."""
        chosen = torch.as_tensor(samples, dtype=torch.long)
        lengths = self.lengths[chosen]
        # For each chosen sample: where its tokens end in the batch, minus where they end in the result.
        shifts = self._token_offsets[chosen + 1] - lengths.cumsum(0)
        return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)

    def token_slice(self, samples: range) -> slice:
        """Returns the slice of a per-token column that belongs to consecutive samples."""
        return slice(int(self._token_offsets[samples.start]), int(self._token_offsets[samples.stop]))

    def select(self, samples: Sequence[int] | Tensor) -> "Batch":
        """Returns a batch of the samples with these indices, or of those where a mask is true.

        If the samples are consecutive, its per-token columns are views of this batch's.
        """
        if isinstance(samples, Tensor):
            samples = (samples.nonzero().flatten() if samples.dtype == torch.bool else samples).tolist()
        indices = [range(len(self))[index] for index in samples]  # This resolves negative indices.
        first = indices[0] if indices else 0
        consecutive = range(first, first + len(indices))
        tokens = self.token_slice(consecutive) if indices == list(consecutive) else self.token_index(indices)

        selected = Batch([self.samples[index] for index in indices])
        selected.policy_version = self.policy_version
        selected.lengths = self.lengths[indices]
        for name, (values, per) in self.columns.items():
            if isinstance(values, list):
                selected.columns[name] = Column([values[index] for index in indices], per)
            else:
                selected.columns[name] = Column(values[tokens if per == "token" else indices], per)
        return selected

    def group_members(self) -> list[list[int]]:
        """Returns the sample indices of each group, with the groups in order of first appearance."""
        members = defaultdict(list)
        for index, sample in enumerate(self.samples):
            members[sample.prompt.position].append(index)
        return list(members.values())

    def minibatches(self, count: int = 1, *, prompts: int | None = None) -> Iterator["Batch"]:
        """Splits the batch into `count` mini-batches, or into mini-batches of `prompts` groups each.

        A group is never split, and the result does not depend on the parallel layout. If the groups do
        not divide evenly by `count`, the mini-batches differ by at most one group.
        """
        groups = self.group_members()
        if prompts is None and not 1 <= count <= len(groups):
            raise UserError(f"A batch of {len(groups)} groups cannot be split into {count} mini-batches.")
        if prompts is None:
            bounds = [len(groups) * number // count for number in range(count + 1)]
        elif prompts >= 1:
            bounds = [*range(0, len(groups), prompts), len(groups)]
        else:
            raise UserError(f"A mini-batch needs at least one prompt, not {prompts}.")
        if len(bounds) == 2:
            yield self
            return
        for start, stop in pairwise(bounds):
            yield self.select([index for group in groups[start:stop] for index in group])

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """Concatenates batches. The result has the columns that all have, and the oldest policy version."""
        joined = Batch([sample for batch in batches for sample in batch.samples])
        versions = [batch.policy_version for batch in batches if batch.policy_version is not None]
        joined.policy_version = min(versions, default=None)
        for name, (_, per) in batches[0].columns.items():
            if not all(name in batch for batch in batches):
                continue
            joined.add(name, _concatenate([batch[name] for batch in batches]), per)
        if "off_policy_mask" not in joined and any("off_policy_mask" in batch for batch in batches):
            joined.mark_off_policy_tokens()
        return joined

    def mark_off_policy_tokens(self) -> None:
        """Fills the column `off_policy_mask` from the samples."""
        masks = [
            torch.arange(length) < sample.off_policy_tokens
            for sample, length in zip(self.samples, self.lengths.tolist(), strict=True)
        ]
        self.off_policy_mask = torch.cat(masks)

    # Working through a large batch

    def chunks(self) -> list[range]:
        """Splits the samples into consecutive ranges of about `CHUNK_TOKENS` (131,072) tokens.

        A batch can have tens of millions of tokens. Work that is done a chunk at a time stays in the CPU's
        cache, and its temporary tensors stay small. A chunk has no tokens only if the batch has none.
        """
        last_tokens = (self._token_offsets[1:] - 1).clamp(min=0)
        _, chunk_sizes = (last_tokens // CHUNK_TOKENS).unique_consecutive(return_counts=True)
        ends = chunk_sizes.cumsum(0).tolist()
        # Samples without tokens at the start of the batch join the next chunk.
        ends = [end for end in ends if self._token_offsets[end] > 0 or end == len(self)]
        return [range(start, end) for start, end in pairwise([0, *ends])]

    def by_chunks(self, compute: Callable[["Batch"], Tensor]) -> Tensor:
        """Builds a per-token column by calling `compute` on one chunk of the batch at a time."""
        column = torch.empty(self.tokens)
        for samples in self.chunks():
            column[self.token_slice(samples)] = compute(self.select(samples))
        return column

    def sum_per_sample(self, column: Tensor) -> Tensor:
        """Sums a per-token tensor over the tokens of each sample."""
        sums = [
            sequence_sums(column[self.token_slice(samples)], self.lengths[list(samples)])
            for samples in self.chunks()
        ]
        return torch.cat(sums)


def _concatenate(columns: list[Any]) -> Any:
    if isinstance(columns[0], Tensor):
        return torch.cat(columns)
    return [entry for column in columns for entry in column]


def total_tokens(batch: Batch) -> int:
    """Unlike `batch.tokens`, this also counts tool results, and the prompt once for each of its samples."""
    return sum(len(sample.prompt.ids) + len(sample.ids) for sample in batch.samples)
