"""What the trainer asks of an engine, and what an engine asks of its feed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardline.data.batch import FinishReason, TokenIds, TokenRows
from shardline.parallel.shards import Shard


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy, with log-probs at temperature 1
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    return_sampling_mask: bool = (
        False  # responses tell which ids top-k and top-p left, and their log-probs are among those
    )
    return_routed_experts: bool = False  # responses tell which experts their tokens took


def way_of_drawing(sampling: SamplingParams) -> tuple[float, ...]:
    return (
        sampling.temperature,
        sampling.top_p,
        sampling.top_k,
        sampling.return_sampling_mask,
        sampling.return_routed_experts,
    )


def draws_alike(one: SamplingParams, other: SamplingParams) -> bool:
    return way_of_drawing(one) == way_of_drawing(other)


@dataclass(frozen=True)
class Request:
    """One response to sample. Those of one poll that hold the same array of ids share its prefill."""

    key: int  # names it among those under way
    ids: TokenIds
    seed: int  # 63 bits, and the response's only source of randomness
    sampling: SamplingParams
    offset: int = 0  # so many of the last ids are the response's own, from before a pause
    continues: bool = False  # a request with the same key may follow, so its cache is worth keeping


@dataclass(frozen=True)
class Response:
    key: int
    ids: TokenIds  # the new ones. They end with the stop token, or the token that completed a stop string
    log_probs: NDArray[np.float32]  # over the whole output layer: after temperature, before top-p and top-k
    finish_reason: FinishReason
    sampling_mask: TokenRows | None = None  # `top_k` ids for each new token, filled up with that token
    routed_experts: TokenRows | None = (
        None  # for all the sequence but its last token. Those of a kept cache are unknown
    )


class RequestSource(Protocol):
    def poll(
        self, finished: list[Response], progress: Mapping[int, int], free: int
    ) -> tuple[Sequence[Request], Sequence[int]]:
        """New requests, and the keys of those to cancel, which come back with the tokens that they have.

        `progress` counts the new tokens of all that are under way. Requests beyond `free` have to wait.
        Cancelling a key that has come back says that nothing will continue it. With none under way, the
        feed may block until it has a request.
        """


class Engine(Protocol):
    ranks: int  # this many neighbouring ranks form one engine

    def update_weights(self, shards: list[Shard]) -> int:
        """Wakes the weights and overwrites all of them. Collective. Returns the bytes received."""

    def run(self, feed: RequestSource) -> None:
        """Polls the feed, on the engine's first rank, until nothing is under way and it gives nothing more.

        If time is short it may raise `Interrupted`, on all its ranks. Only `close` may follow.
        """

    def sleep(self) -> None:
        """Frees the KV cache and the weights until the next `update_weights`."""

    def close(self) -> None:
        """Ends whatever the engine started."""
