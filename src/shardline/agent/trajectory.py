"""The protocol between an episode and the scheduler, and the tokens that an episode has so far.

An episode is a generator. It yields what it needs next, and the scheduler sends it the result:

    response = yield GenerateTurn(context_ids, sampling)
    [result] = yield WaitForCalls([pool.submit(call)])
    return sample

The scheduler records these results. To resume from a checkpoint, it runs the generator again and sends the
recorded results in place of the new ones. The order of an episode's recorded waits and the values in them are
therefore part of the checkpoint format.
"""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np

from shardline.config.schema import AgentConfig
from shardline.data.samples import Episode, Prompt, Sample
from shardline.engine.interface import Response, SamplingParams
from shardline.errors import StepFailed
from shardline.rendering import image_tags
from shardline.rendering.conversation import Conversation
from shardline.rendering.renderer import EncodedPrompt, Renderer
from shardline.rendering.strict_json import replace_surrogates
from shardline.rendering.tool_calls import ParsedResponse
from shardline.rendering.types import Content, ImageRef, Schema, TokenIds, as_messages, images_within
from shardline.runtime.worker_protocol import POOL_FAILED, STOPPED_AT_BREAKPOINT, CallResult


class GenerateTurn(NamedTuple):
    """Asks for the policy's next turn. The scheduler answers with a `Response`."""

    ids: TokenIds  # The whole context.
    sampling: SamplingParams
    continues: bool = False  # Whether another turn may follow, so that the engine should keep its cache.
    images: tuple[ImageRef, ...] = ()  # Those in `ids`.


class WaitForCalls(NamedTuple):
    """Waits for calls in workers. The scheduler answers with the list of their results."""

    futures: list[Future[CallResult]]
    recorded: bool = True  # If false, a replay gets the new results and not the recorded ones.


EpisodeSteps = Generator[GenerateTurn | WaitForCalls, Any, Sample]


class Abandoned(Exception):
    """The scheduler throws this into an episode that it no longer needs. It may wait once to clean up."""


class ReplayMismatch(Exception):
    """A resumed episode no longer does what its record says, so it must start again from its prompt."""


class Limit(Enum):
    """The settings that can end an episode early."""

    TURNS = "agent.max_turns"
    TOKENS = "agent.max_tokens or the model's context length"
    TURN_TOKENS = "rollout.max_new_tokens"
    TIMEOUT = "agent.timeout"


class WaitResult(NamedTuple):
    result: CallResult  # What the episode must act on. In a replay, this is the recorded result.
    live: CallResult  # What the call has really returned in this process.


def wait_for(
    futures: list[Future[CallResult]], recorded: bool = True
) -> Generator[WaitForCalls, Any, list[WaitResult]]:
    """Waits for calls. A breakpoint or a failed worker pool stops the run, since it is no episode's fault."""
    results = yield WaitForCalls(futures, recorded)
    if not isinstance(results, list) or len(results) != len(futures):
        raise ReplayMismatch("the episode now waits for other calls than those that were recorded")
    waits = []
    for future, result in zip(futures, results, strict=True):
        live = future.result() if future.done() else result
        if live.error.startswith((POOL_FAILED, STOPPED_AT_BREAKPOINT)):
            raise StepFailed(live.error)
        waits.append(WaitResult(result, live))
    return waits


def single_turn_episode(prompt: Prompt, index: int, sampling: SamplingParams) -> EpisodeSteps:
    """A plain response as an episode, so that the scheduler can pause it and carry it over."""
    response: Response = yield GenerateTurn(prompt.ids, sampling, images=prompt.images)
    return Sample(prompt, index, response.ids, "stop" if response.finish_reason == "stop" else "length")


class Turn(NamedTuple):
    response: Response
    parsed: ParsedResponse


@dataclass
class Trajectory:
    """One episode's conversation, limits and counters, whatever drives the episode."""

    renderer: Renderer
    config: AgentConfig
    sampling: SamplingParams
    max_context_tokens: int  # The most tokens that the run's models can read.
    prompt: Prompt  # `begin` replaces it with the prompt that the policy really reads.
    episode: Episode = field(default_factory=Episode)
    truncated: bool = False  # Whether a token limit cut off the last turn or prevented the next.
    conversation: Conversation = field(init=False)  # `begin` creates it.
    last_turn_context: list[int] = field(init=False)  # The last turn's context, followed by its tokens.

    def begin(
        self,
        content: Content,
        tools: list[Schema],
        encoded: EncodedPrompt | None = None,
        template_args: dict[str, Any] | None = None,
    ) -> None:
        """Starts the conversation. A prompt that leaves no room for a token is cut from the left."""
        if encoded is None:
            encoded = self.renderer.encode_prompt(content, tools, template_args)
        excess = max(0, len(encoded.ids) - self.max_context_tokens + 1)
        ids = np.array(encoded.ids[excess:], np.int32)
        if excess and encoded.images:
            raise StepFailed(
                f"Row {self.prompt.row}: the prompt has {len(encoded.ids):,} tokens with its images, but "
                f"the model reads only {self.max_context_tokens:,}. Shrink the images with data.image_args."
            )
        self.prompt = replace(
            self.prompt,
            ids=ids,
            text=encoded.text,
            content=encoded.content,
            tools=tools or None,
            images=encoded.images,
        )
        messages = as_messages(content)
        self.conversation = Conversation(self.renderer, messages, tools, ids, template_args, encoded.images)

    @property
    def row_content(self) -> Content:
        """The row's prompt, with tags for its images."""
        return self.prompt.tagged_content or self.prompt.content

    @property
    def max_next_turn_tokens(self) -> int:
        """The number of tokens that the next turn may have. It may be zero or negative."""
        max_length = self.max_context_tokens
        if self.config.max_tokens:
            max_length = min(max_length, len(self.prompt.ids) + self.config.max_tokens)
        return min(self.sampling.max_new_tokens, max_length - len(self.conversation.context))

    def take_turn(
        self, max_tokens: int | None = None, stop: tuple[str, ...] = (), errors_as_text: bool = False
    ) -> Generator[GenerateTurn, Response, Turn]:
        """Samples the policy's next turn and adds it to the conversation.

        With `errors_as_text`, a turn that has a malformed call becomes a plain message without `tool_calls`.
        """
        max_new_tokens = self.max_next_turn_tokens
        if max_tokens:
            max_new_tokens = min(max_new_tokens, max_tokens)
        sampling = replace(self.sampling, max_new_tokens=max_new_tokens, stop=self.sampling.stop + stop)
        self.episode.turns += 1
        context = np.array(self.conversation.context, np.int32)

        if any(image.end == len(context) for image in self.conversation.context_images):
            raise StepFailed(
                f"Row {self.prompt.row}: the policy's turn would directly follow an image. Without a chat "
                "template, an observation must have some text after its images."
            )
        continues = self.episode.turns < self.config.max_turns
        response = yield GenerateTurn(context, sampling, continues, self.conversation.context_images)

        if not isinstance(response, Response):
            raise ReplayMismatch("the episode now takes a turn where a call was recorded")
        self.truncated = response.finish_reason != "stop"
        parsed = self.conversation.add_assistant_turn(
            response.ids, truncated=self.truncated, errors_as_text=errors_as_text
        )
        self.last_turn_context = list(self.conversation.context)
        self.episode.calls += len(parsed.calls)
        return Turn(response, parsed)

    def fail_with_error(self, message: str) -> None:
        """Applies `agent.on_error` to an episode whose agent or environment has raised."""
        message = replace_surrogates(message)
        if self.config.on_error == "stop":
            raise StepFailed(message)
        self.episode.error = message
        self.episode.raised = True
        self.episode.score = self.config.failure_score
        self.episode.steps.clear()

    def fail_at_limit(self, limit: Limit) -> None:
        """Gives `agent.failure_score` to an episode that a limit has ended before it had a score."""
        self.episode.error = f"The episode reached {limit.value} before it had a score."
        self.episode.score = self.config.failure_score

    def to_sample(self, index: int) -> Sample:
        """Returns the finished episode. Tokens after the last turn predict nothing, so they are left out."""
        if not self.episode.turns:
            # The episode may have ended before it had a conversation. There is nothing to train on.
            self.begin(self.row_content, [])
        conversation = self.conversation
        end = int(np.flatnonzero(conversation.loss_mask).max(initial=-1)) + 1
        forks = tuple(fork for fork in conversation.forks if fork.start < end)
        self.episode.messages = conversation.messages
        if self.renderer.encoder.images:
            self.episode.messages = image_tags.readable_content(conversation.messages)
        if forks:
            # At a fork, the chat template has rewritten the history. Rewards and reports then read the last
            # turn's context, from the end of the prompt or from the first token that was rewritten in it.
            visible_start = min(len(self.prompt.ids), *(fork.prefix_length for fork in forks))
            self.episode.visible_ids = np.array(self.last_turn_context[visible_start:], np.int32)
        ids = np.array(conversation.ids[:end], np.int32)
        loss_mask = np.array(conversation.loss_mask[:end], bool)
        finish_reason: Literal["length", "stop"] = "length" if self.truncated else "stop"
        images = images_within(conversation.images, 0, len(self.prompt.ids) + end)
        return Sample(self.prompt, index, ids, finish_reason, loss_mask, forks, self.episode, images=images)
