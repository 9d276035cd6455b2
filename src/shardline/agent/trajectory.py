"""An episode is a generator: it yields what it waits for, and is sent the result."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardline.config.schema import AgentConfig
from shardline.data.batch import Episode, Prompt, Sample, TokenIds, as_messages
from shardline.engine.interface import Response, SamplingParams
from shardline.rendering.conversation import Conversation
from shardline.rendering.renderer import Message, Renderer
from shardline.rendering.tool_calls import ParsedResponse, Schema
from shardline.runtime.worker_pool import CallResult


class GenerateTurn(NamedTuple):
    """Is answered with a `Response`."""

    ids: TokenIds
    sampling: SamplingParams
    continues: bool = False


class WaitForCalls(NamedTuple):
    """Is answered with the list of their outcomes. A replay is given those that were `recorded`."""

    futures: list[Future[CallResult]]
    recorded: bool = True


EpisodeSteps = Generator[GenerateTurn | WaitForCalls, Any, Sample]


class Abandoned(Exception):
    """Thrown into an episode that will not be trained on. It may still wait, to clean up."""


def single_turn_episode(prompt: Prompt, index: int, sampling: SamplingParams) -> EpisodeSteps:
    response: Response = yield GenerateTurn(prompt.ids, sampling)
    return Sample(prompt, index, response.ids, "stop" if response.finish_reason == "stop" else "length")


@dataclass
class Trajectory:
    """What one episode has come to, whoever drives it. `context` is the most tokens that the model reads."""

    template: Renderer
    config: AgentConfig
    sampling: SamplingParams
    context: int
    prompt: Prompt
    episode: Episode = field(default_factory=Episode)
    finished: bool = True

    def open(self, content: str | list[Message], tools: list[Schema]) -> None:
        encoder = self.template.encoder
        text = encoder.render(content, tools)
        ids = encoder.encode([text])[0]
        ids = ids[max(0, len(ids) - self.context + 1) :]  # room for one token at least
        self.prompt = replace(
            self.prompt, ids=np.array(ids, np.int32), text=text, content=content, tools=tools or None
        )
        self.conversation = Conversation(self.template, as_messages(content), tools, self.prompt.ids)

    @property
    def room(self) -> int:
        """The tokens that the next turn may have."""
        most = min(self.context, len(self.prompt.ids) + (self.config.max_tokens or self.context))
        return min(self.sampling.max_new_tokens, most - len(self.conversation.context))

    def take_turn(
        self, most: int | None = None, stop: tuple[str, ...] = ()
    ) -> Generator[GenerateTurn, Response, ParsedResponse]:
        limit, stops = min(self.room, most or self.room), self.sampling.stop + stop
        sampling = replace(self.sampling, max_new_tokens=limit, stop=stops)
        self.episode.turns += 1
        response = yield GenerateTurn(
            np.array(self.conversation.context, np.int32),
            sampling,
            self.episode.turns < self.config.max_turns,
        )
        self.finished, reply = (
            (response.finish_reason == "stop"),
            self.conversation.add_assistant_turn(response.ids),
        )
        self.last_context = list(self.conversation.context)
        self.episode.calls += len(reply.calls)
        return reply

    def sample(self, index: int) -> Sample:
        """What came after the last turn's tokens predicts nothing, and is left out of them."""
        conversation, prompt = self.conversation, self.prompt
        end = int(np.flatnonzero(conversation.loss_mask).max(initial=-1)) + 1
        forks = tuple(fork for fork in conversation.forks if fork.start < end)
        self.episode.messages = conversation.messages
        if forks:
            self.episode.visible_ids = np.array(
                self.last_context[min(len(prompt.ids), *(f.prefix_length for f in forks)) :], np.int32
            )
        ids, loss_mask = (
            np.array(conversation.ids[:end], np.int32),
            np.array(conversation.loss_mask[:end], bool),
        )
        return Sample(
            prompt, index, ids, "stop" if self.finished else "length", loss_mask, forks, self.episode
        )
