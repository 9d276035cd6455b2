"""A prompt, and one sampled response or episode for it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardline.data.sequences import NO_TOKENS, RoutedExperts, TokenRows, TokenSequence
from shardline.rendering.types import Fork, ImageRef, TokenIds, as_messages, images_within

# "stop": a stop token or string ended it. "length": it reached a token limit.
# "abort": the request was cancelled, so the response can still be continued.
FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, eq=False)
class Prompt:
    """One row of the data, tokenized. All samples drawn for it form a group."""

    position: int  # The index in the prompt stream. It identifies the group and seeds its samples.
    row: int  # The row in the data, counted from 0.
    ids: TokenIds  # The token ids that the model reads.
    text: str = ""  # What the model reads, including the chat template.
    content: str | list[dict[str, Any]] = ""  # The text or the chat messages before the template.
    answer: Any = None  # Reward functions receive this as `ground_truth`.
    source: str = ""  # Reward functions receive this as `data_source`.
    extra: dict[str, Any] = field(default_factory=dict)  # verl's `extra_info`, or else the other columns.
    file: str = ""  # The entry of data.train that the row came from, if there are several.
    tools: list[dict[str, Any]] | None = None  # The tool schemas that the chat template lists.
    images: tuple[ImageRef, ...] = ()  # Where its images stand in `ids`.
    # For a row with images: its content with a tag (see rendering/image_tags.py) where `content` has <image>.
    tagged_content: str | list[dict[str, Any]] | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        return as_messages(self.content)

    def answered(self, response: str) -> list[dict[str, Any]]:
        """Returns the prompt's messages followed by the response.

        If the prompt ends with an unfinished assistant message, the response continues that message.
        """
        *earlier, last = self.messages
        if last["role"] == "assistant" and not last.get("tool_calls"):
            return [*earlier, last | {"content": last["content"] + response}]
        return [*earlier, last, {"role": "assistant", "content": response}]


@dataclass
class Episode:
    """What a multi-turn sample records besides its tokens."""

    messages: list[dict[str, Any]] = field(default_factory=list)  # The whole conversation, with the prompt.
    turns: int = 0  # The number of turns that the policy took.
    calls: int = 0  # The number of tool calls.
    errors: int = 0  # The number of tool calls that failed.
    timeouts: int = 0  # The number of tool calls and environment steps that timed out.
    # One pair for each environment step: the index of the turn's last token among the sampled tokens,
    # and the step's reward.
    steps: list[tuple[int, float]] = field(default_factory=list)
    score: float | None = None  # The reward for the episode as a whole.
    tool_rewards: list[float] = field(default_factory=list)  # From verl's tools, for the reward's extra_info.
    environment: Any = None  # A copy of the environment's attributes at the end.
    # Set if the template rewrote the history: the last turn's context and tokens, without the prompt.
    visible_ids: TokenIds | None = None
    error: str | None = None  # Why the episode failed, or None if it did not.
    raised: bool = False  # Whether the failure was an exception in the user's code, rather than a limit.

    @property
    def reward(self) -> float | None:
        """The sum of the episode's score and its step rewards, or None if it has neither."""
        if self.score is None and not self.steps:
            return None
        return (self.score or 0.0) + sum(reward for _, reward in self.steps)


@dataclass(frozen=True, eq=False)
class Sample:
    """One response to a prompt. In an episode, the response includes tool results and observations."""

    prompt: Prompt  # The prompt that this sample answers.
    index: int  # The sample's number within its group.
    ids: TokenIds  # All tokens after the prompt, including the stop token if one was sampled.
    finish_reason: FinishReason = "stop"  # "stop" for a stop token or string, or "length" for a token limit.
    loss_mask: NDArray[np.bool_] | None = None  # True for the ids that the policy sampled. None means all.
    forks: tuple[Fork, ...] = ()  # The places where the chat template rewrote the history.
    episode: Episode | None = None
    off_policy_tokens: int = 0  # This many of the first sampled tokens came from older weights.
    sampling_mask: TokenRows | None = None  # [sampled tokens, top_k]: the ids that top-k and top-p allowed.
    routed_experts: RoutedExperts | None = None
    # The images after the prompt, such as a tool's. Their positions count the prompt's tokens too.
    images: tuple[ImageRef, ...] = ()

    def __str__(self) -> str:
        return f"row {self.prompt.row}, sample {self.index}"

    @property
    def visible_ids(self) -> TokenIds:
        """The ids that are decoded into the response text for rewards and logs."""
        if self.episode is not None and self.episode.visible_ids is not None:
            return self.episode.visible_ids
        return self.ids

    def conversation(self, response: str) -> list[dict[str, Any]]:
        """Returns the sample as chat messages. `response` is its decoded text."""
        return self.episode.messages if self.episode else self.prompt.answered(response)

    @cached_property
    def sequence(self) -> TokenSequence:
        """The model input that predicts each sampled token. It ends just before the last of them."""
        if self.loss_mask is None and len(self.ids):
            return TokenSequence(
                self.prompt.ids,
                continuation=self.ids[:-1],
                targets=self.ids,
                sampling_mask=self.sampling_mask,
                routed_experts=self.routed_experts,
                images=self.prompt.images,
            )
        if self.loss_mask is None or not self.loss_mask.any():
            return TokenSequence(
                self.prompt.ids, loss_mask=np.zeros(1, bool), targets=NO_TOKENS, images=self.prompt.images
            )
        last_sampled = np.flatnonzero(self.loss_mask)[-1]
        return TokenSequence(
            self.prompt.ids,
            continuation=self.ids[:last_sampled],
            loss_mask=self.loss_mask[: last_sampled + 1],
            targets=self.ids[self.loss_mask],
            forks=tuple(fork for fork in self.forks if fork.start < last_sampled),
            sampling_mask=self.sampling_mask,
            routed_experts=self.routed_experts,
            images=self.prompt.images + images_within(self.images, 0, len(self.prompt.ids) + last_sampled),
        )
