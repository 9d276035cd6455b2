"""Prompts, samples and the batch of one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TokenIds = NDArray[np.int32]
TokenRows = NDArray[np.integer]  # one for each token
# "stop": a stop token or string. "length": a token limit. "abort": cancelled, so it can still be continued.
FinishReason = Literal["stop", "length", "abort"]
NO_TOKENS: TokenIds = np.zeros(0, np.int32)
CHUNK_TOKENS = 1 << 17


@dataclass(frozen=True, eq=False)
class Prompt:
    position: int  # in the prompt stream: names the group and keys its randomness
    row: int  # in the file, from 0
    ids: TokenIds
    text: str = ""  # what the model reads, template included
    content: str | list[dict[str, Any]] = ""  # before the template: text, or chat messages
    answer: Any = None
    source: str = ""
    extra: dict[str, Any] = field(default_factory=dict)
    file: str = ""  # its entry of data.train, where there are several
    tools: list[dict[str, Any]] | None = None  # the schemas in its row

    @property
    def messages(self) -> list[dict[str, Any]]:
        return as_messages(self.content)

    def answered(self, response: str) -> list[dict[str, Any]]:
        """The conversation with this response, which continues a last message of the assistant's."""
        *earlier, last = self.messages
        if last["role"] == "assistant" and not last.get("tool_calls"):
            return [*earlier, last | {"content": last["content"] + response}]
        return [*earlier, last, {"role": "assistant", "content": response}]


def as_messages(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


class Fork(NamedTuple):
    """Where a chat template has rewritten a conversation's history."""

    start: int  # among the ids after the prompt: the first that has another context. It is never trained
    prefix_length: int  # that context is so many of the first tokens of the last one, prompt included


class RoutedExperts(NamedTuple):
    """The experts that an engine chose, in a row for each token (see model/routing_replay.py)."""

    prompt: TokenRows  # one array for a whole group
    rest: TokenRows


class TokenSequence(NamedTuple):
    """One sequence as a model computes it. Each token that is read predicts the next."""

    prompt: TokenIds  # a pack holds it once, however many branches share it
    continuation: TokenIds = NO_TOKENS
    loss_mask: NDArray[np.bool_] | None = None  # of the prompt's last token and the tail; None: all
    targets: TokenIds | None = None  # whose log-probs are wanted, one per prediction
    forks: tuple[Fork, ...] = ()  # within the tail
    sampling_mask: TokenRows | None = None  # for each prediction, the ids that it may choose from
    routed_experts: RoutedExperts | None = None

    @property
    def predictions(self) -> int:
        return len(self.continuation) + 1 if self.loss_mask is None else int(np.count_nonzero(self.loss_mask))

    def segments(self) -> list[tuple[int, slice]]:
        """The stretches of the tail between its forks, each with how many tokens it keeps of its context."""
        forks = [Fork(0, len(self.prompt)), *self.forks, Fork(len(self.continuation), 0)]
        return [
            (fork.prefix_length, slice(fork.start, following.start)) for fork, following in pairwise(forks)
        ]

    def unforked(self) -> list["TokenSequence"]:
        """Plain sequences that make the same predictions, in the same order."""
        if not self.forks:
            return [self]
        assert self.loss_mask is not None and self.targets is not None
        sequences, context, done = list[TokenSequence](), self.prompt, 0
        routed_experts = self.routed_experts
        for kept, stretch in self.segments():
            if routed_experts and self.routed_experts:
                rows = np.concatenate(
                    [np.concatenate(routed_experts)[:kept], self.routed_experts.rest[stretch]]
                )
                routed_experts = RoutedExperts(rows[:1], rows[1:])
            context = np.concatenate([context[:kept], self.continuation[stretch]])
            flags = self.loss_mask[stretch.start + bool(sequences) : stretch.stop + 1]
            loss_mask, count = np.pad(flags, (len(context) - len(flags), 0)), int(np.count_nonzero(flags))
            own = slice(done, done + count)
            targets, masks = (
                self.targets[own],
                None if self.sampling_mask is None else self.sampling_mask[own],
            )
            sequences.append(
                TokenSequence(context[:1], context[1:], loss_mask, targets, (), masks, routed_experts)
            )
            done += count
        return sequences


@dataclass
class Episode:
    """What a sample of many turns has besides its tokens."""

    messages: list[dict[str, Any]] = field(default_factory=list)  # the prompt's too
    turns: int = 0  # of the policy
    calls: int = 0
    errors: int = 0
    timeouts: int = 0
    steps: list[tuple[int, float]] = field(
        default_factory=list
    )  # each reward, after its trained token's index
    score: float | None = None  # for the whole episode
    tool_rewards: list[float] = field(default_factory=list)  # verl's tools give them, for a reward function
    environment: Any = None  # its attributes at the end
    visible_ids: TokenIds | None = (
        None  # after a fork: the last turn's context and tokens, without the prompt
    )

    @property
    def reward(self) -> float | None:
        if self.score is None and not self.steps:
            return None
        return (self.score or 0.0) + sum(reward for _, reward in self.steps)


@dataclass(frozen=True, eq=False)
class Sample:
    prompt: Prompt
    index: int  # among its prompt's samples
    ids: TokenIds  # all after the prompt, with the stop token if one was sampled
    finish_reason: FinishReason = "stop"
    loss_mask: NDArray[np.bool_] | None = None  # which of the ids the policy sampled; None: all
    forks: tuple[Fork, ...] = ()
    episode: Episode | None = None
    off_policy_tokens: int = 0  # so many of its first trained tokens were sampled by older weights
    sampling_mask: TokenRows | None = None  # for each trained token, the ids that top-k and top-p left
    routed_experts: RoutedExperts | None = None

    def __str__(self) -> str:
        return f"row {self.prompt.row}, sample {self.index}"

    @property
    def visible_ids(self) -> TokenIds:
        """The ids whose text is its response."""
        return (
            self.ids if self.episode is None or self.episode.visible_ids is None else self.episode.visible_ids
        )

    def conversation(self, response: str) -> list[dict[str, Any]]:
        return self.episode.messages if self.episode else self.prompt.answered(response)

    @cached_property
    def sequence(self) -> TokenSequence:
        if self.loss_mask is None and len(self.ids):
            return TokenSequence(
                self.prompt.ids, self.ids[:-1], None, self.ids, (), self.sampling_mask, self.routed_experts
            )
        if self.loss_mask is None or not self.loss_mask.any():
            return TokenSequence(self.prompt.ids, NO_TOKENS, np.zeros(1, bool), NO_TOKENS)
        last = np.flatnonzero(self.loss_mask)[-1]
        forks = tuple(fork for fork in self.forks if fork.start < last)
        return TokenSequence(
            self.prompt.ids,
            self.ids[:last],
            self.loss_mask[: last + 1],
            self.ids[self.loss_mask],
            forks,
            self.sampling_mask,
            self.routed_experts,
        )


def _column(per: str) -> Any:
    return field(default=None, metadata={"per": per})


@dataclass(eq=False)
class Batch:
    """A step's samples and what is known of them. Every rank holds the same one, in host memory.

    Per-token fields are flat: the samples' trained tokens end to end, in the order of `samples`.
    """

    samples: list[Sample]
    scores: Tensor | None = _column("sample")
    reward_parts: list[dict[str, Any]] | None = _column(
        "sample"
    )  # each reward's own score, before its weight
    reward_extras: list[dict[str, Any]] | None = _column("sample")  # a reward function's other results
    sampler_log_probs: Tensor | None = _column("token")
    off_policy_mask: Tensor | None = _column("token")  # with carry-over: whether older weights sampled it
    old_log_probs: Tensor | None = _column("token")
    ref_log_probs: Tensor | None = _column("token")
    teacher_log_probs: Tensor | None = _column("token")
    entropy: Tensor | None = _column("token")
    values: Tensor | None = _column("token")
    rewards: Tensor | None = _column("token")
    advantages: Tensor | None = _column("token")
    returns: Tensor | None = _column("token")

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([sequence.predictions for sequence in self.sequences], dtype=torch.long)

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sample.sequence for sample in self.samples]

    @cached_property
    def groups(self) -> Tensor:
        return torch.tensor([sample.prompt.position for sample in self.samples], dtype=torch.long)

    @cached_property
    def _starts(self) -> Tensor:
        """Of each sample's tokens, and of what would follow the last."""
        return torch.cat([self.lengths.new_zeros(1), self.lengths.cumsum(0)])

    @property
    def tokens(self) -> int:
        return int(self._starts[-1])

    def token_index(self, samples: Sequence[int]) -> Tensor:
        """Where these samples' tokens stand in the per-token fields."""
        chosen = torch.as_tensor(samples, dtype=torch.long)
        lengths = self.lengths[chosen]
        shifts = self._starts[chosen + 1] - lengths.cumsum(0)
        return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)

    def token_slice(self, samples: range) -> slice:
        return slice(int(self._starts[samples.start]), int(self._starts[samples.stop]))

    def chunks(self) -> list[range]:
        """The samples in runs of about `CHUNK_TOKENS`. Work done by chunks stays in the cache, and its
        temporaries stay small. A chunk has no tokens only if the batch has none.
        """
        _, counts = ((self._starts[1:] - 1).clamp(min=0) // CHUNK_TOKENS).unique_consecutive(
            return_counts=True
        )
        ends = [end for end in counts.cumsum(0).tolist() if self._starts[end] or end == len(self)]
        return [range(*pair) for pair in pairwise([0, *ends])]

    def by_chunks(self, compute: Callable[["Batch"], Tensor]) -> Tensor:
        """A per-token column, of which `compute` gives each chunk's part."""
        column = torch.empty(self.tokens)
        for samples in self.chunks():
            column[self.token_slice(samples)] = compute(self.select(samples))
        return column

    def select(self, samples: Sequence[int]) -> "Batch":
        """Of consecutive samples, the per-token fields are views."""
        first = samples[0] if samples else 0
        run = range(first, first + len(samples))
        tokens = self.token_slice(run) if list(run) == list(samples) else self.token_index(samples)
        index = {"sample": torch.as_tensor(samples, dtype=torch.long), "token": tokens}
        columns: dict[str, Any] = {}
        for column in fields(self):
            value = getattr(self, column.name)
            if isinstance(value, Tensor):
                columns[column.name] = value[index[column.metadata["per"]]]
            elif value is not None:
                columns[column.name] = [value[i] for i in samples]
        return Batch(**columns)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        columns: dict[str, Any] = {}
        for column in fields(Batch):
            parts = [getattr(batch, column.name) for batch in batches]
            if isinstance(parts[0], Tensor):
                columns[column.name] = torch.cat(parts)
            elif parts[0] is not None:
                columns[column.name] = [item for part in parts for item in part]
        return Batch(**columns)
