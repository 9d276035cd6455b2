"""The protocol between the trainer and an inference engine.

The trainer does not hand an engine a fixed batch. It calls `Engine.run` with a `RequestSource`, and the
engine polls that source between decode steps. Each poll delivers the responses that have finished, and
collects new requests and cancellations. An agent can therefore submit its next turn, and a partial rollout
can stop its long responses, while the other requests keep decoding. `run` returns when no request is active
and the source has no new one.

To *pause* a response, the source cancels its request. To resume it, the source later sends a new request
whose `ids` end with the tokens sampled so far, and whose `offset` is their number.

Example:

    class SinglePrompt:
        def __init__(self, ids):
            self.pending = [Request(key=0, ids=ids, seed=1234, sampling=SamplingParams(64))]
            self.responses = []

        def poll(self, finished, progress, free):
            self.responses += finished
            requests = self.pending
            self.pending = []
            return requests, []  # nothing to cancel

    source = SinglePrompt(np.array([1, 15, 27], np.int32))
    engine.update_weights(actor.shards())  # on every rank
    engine.run(source)                     # source.responses now holds one Response
    engine.sleep()                         # gives the memory back to the trainer
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardline.data.samples import FinishReason
from shardline.data.sequences import TokenRows
from shardline.parallel.shards import Shard
from shardline.rendering.types import ImageRef, TokenIds


@dataclass(frozen=True)
class SamplingParams:
    """How the tokens of a response are sampled, and when the response ends."""

    # The limit for the whole response, including the `Request.offset` tokens that it already has.
    max_new_tokens: int
    # 0 means greedy decoding. The log-probs are then those of temperature 1.
    temperature: float = 1.0
    # 1 turns top-p off.
    top_p: float = 1.0
    # 0 turns top-k off.
    top_k: int = 0
    # Token ids that end the response. The model's EOS token does so only if it is listed here.
    stop_ids: tuple[int, ...] = ()
    # Strings that end the response.
    stop: tuple[str, ...] = ()
    # Whether to return the ids that top-k and top-p allowed. The log-probs are then normalized over them.
    return_sampling_mask: bool = False
    # Whether to return the experts that each token was routed to.
    return_routed_experts: bool = False


@dataclass(frozen=True)
class Request:
    """Asks for one response. Requests of one poll whose `ids` are one array object share a prefill.

    Such requests also have the same `images`.
    """

    # Identifies the request among the active ones.
    key: int
    # The prompt, followed by the `offset` tokens that the response already has.
    ids: TokenIds
    # A 63-bit seed, which is the response's only source of randomness.
    seed: int
    sampling: SamplingParams
    # The number of tokens at the end of `ids` that were sampled for this response before it was paused.
    offset: int = 0
    # Whether another request with this key may follow, such as an agent's next turn. If so, the engine
    # can save work by keeping the KV cache.
    continues: bool = False
    # The images in `ids`, in order. Equal ids may stand for different images, so a KV cache can be reused
    # only as far as these agree too.
    images: tuple[ImageRef, ...] = ()


@dataclass(frozen=True)
class Response:
    """The tokens that were sampled for one request."""

    # The request's key.
    key: int
    # Only the new tokens. They include the stop token, or the token that completed a stop string.
    ids: TokenIds
    # One for each new token, after temperature and before top-k and top-p, or after them if there is a
    # sampling mask. The softmax includes any ids that the model has beyond the tokenizer's.
    log_probs: NDArray[np.float32]
    # "stop", "length", or "abort" if the request was cancelled.
    finish_reason: FinishReason
    # [new tokens, top_k]: the ids that could have been sampled, padded with the id that was.
    sampling_mask: TokenRows | None = None
    # [request tokens + new tokens - 1, layers * experts per token]: the index of each expert, plus 1.
    # A row is zero, meaning unknown, for a token whose KV cache was kept from an earlier request.
    routed_experts: TokenRows | None = None


class RequestSource(Protocol):
    """Supplies an engine with requests and receives its responses."""

    def poll(
        self, finished: list[Response], progress: Mapping[int, int], free: int
    ) -> tuple[Sequence[Request], Sequence[int]]:
        """Exchanges finished responses for new work. It may block if no request is active.

        Args:
            finished: The responses that have ended since the last poll.
            progress: The number of new tokens of each active request, by key.
            free: How many more requests the engine can run at once. Any further ones wait in its queue.

        Returns:
            The new requests, and the keys of the requests to cancel. A cancelled request comes back in a
            later poll with the tokens that it has so far. Cancelling a key whose response has already
            come back tells the engine that no request will continue it.
        """


class Engine(Protocol):
    """Holds a copy of the actor's weights and samples from it."""

    ranks: int  # the number of consecutive ranks that form one engine

    def update_weights(self, shards: list[Shard]) -> int:
        """Wakes the engine, overwrites all of its weights, and returns the number of bytes received.

        This is a collective call. Each rank passes the shards of the actor that it holds.
        """

    def run(self, feed: RequestSource) -> None:
        """Generates until no request is active and `feed` has no new one.

        Only the engine's first rank polls `feed`. If a shutdown has been requested, `run` may raise
        `Interrupted` on all of the engine's ranks. After that, only `close` may be called.
        """

    def sleep(self) -> None:
        """Frees the KV cache and the weights until the next `update_weights`."""

    def close(self) -> None:
        """Stops everything that the engine has started."""
