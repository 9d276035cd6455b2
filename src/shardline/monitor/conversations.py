"""Arranges samples as conversations for the report, so that a prompt is shown only once.

A `Comparison` is a row of samples that the report shows side by side. The turns with which all their prompts
begin are shown once, above the row. Each `Conversation` holds the rest of one sample.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from shardline.monitor.jsonl import Line


@dataclass
class Turn:
    """A message, as the report shows it."""

    role: str  # A chat role, or "prompt" for the whole prompt of a sample that has no messages.
    text: str
    name: str = ""  # The tool's name, in a tool's result.
    thinking: str = ""
    tool_calls: tuple[str, ...] = ()  # Each is written as `name(arguments)`.
    images: Any = None  # The digests of its images.


class Entry(NamedTuple):
    """A sample to show."""

    owner: Any  # The `RunRecords` or `EvaluationRecords` that the sample comes from.
    sample: Line


@dataclass
class Conversation:
    """One sample of a comparison."""

    owner: Any  # As in `Entry`.
    sample: Line
    prompt: list[Turn]  # The part of the prompt that has not been shown yet.
    reply: list[Turn]  # The model's turns, and what the tools or the environment answered.
    repeats_prompt: bool = False  # Whether an earlier conversation of the comparison has the same prompt.

    @property
    def score_parts(self) -> dict[str, float]:
        """The rewards that are not 0, by name. It is empty if they would only repeat the score."""
        rewards = self.sample.get("rewards") or {}
        parts = {name: value for name, value in rewards.items() if value}
        score = self.sample.get("score") or 0
        if len(parts) == 1 and math.isclose(sum(parts.values()), score, rel_tol=1e-5):
            return {}
        return parts


class Comparison(NamedTuple):
    shared_prompt: list[Turn]  # The turns with which all the prompts begin.
    conversations: list[Conversation]


def compare(entries: Iterable[Entry]) -> Comparison:
    """Moves the turns that begin every prompt into `shared_prompt`, and leaves out repeated prompts."""
    conversations = [_conversation(entry) for entry in entries]
    shared: list[Turn] = []
    for turns in zip(*(conversation.prompt for conversation in conversations), strict=False):
        if any(turn != turns[0] for turn in turns):
            break
        shared.append(turns[0])

    shown: list[list[Turn]] = []
    for conversation in conversations:
        rest = conversation.prompt[len(shared) :]
        conversation.repeats_prompt = bool(rest) and rest in shown
        conversation.prompt = [] if conversation.repeats_prompt else rest
        shown.append(rest)
    return Comparison(shared, conversations)


def compare_each(rows: Iterable[Iterable[Entry]]) -> list[Comparison]:
    """Returns a comparison for each row. A system message that all rows share is shown only in the first."""
    comparisons = [compare(entries) for entries in rows]
    openings = [comparison.shared_prompt[:1] for comparison in comparisons]
    if all(opening and opening[0].role == "system" and opening == openings[0] for opening in openings):
        for comparison in comparisons[1:]:
            del comparison.shared_prompt[0]
    return comparisons


def _conversation(entry: Entry) -> Conversation:
    sample = entry.sample
    turns = [_turn(message) for message in _as_list(sample.get("messages"))]
    if turns:
        length = _prompt_length(turns, sample)
        return Conversation(entry.owner, sample, turns[:length], turns[length:])
    prompt = Turn("prompt", str(sample.get("prompt", "")), images=sample.get("images"))
    return Conversation(entry.owner, sample, [prompt], [Turn("assistant", str(sample.get("response", "")))])


def _prompt_length(turns: list[Turn], sample: Line) -> int:
    """Returns the index of the first turn that the model wrote.

    The messages do not mark where the prompt ends, and a few-shot prompt has assistant turns of its own. Each
    stretch of ones in `response_mask` is a turn of the model, so only the assistant turns before those can be
    examples. That count can be too low, so an example must also occur in the prompt's text.
    """
    assistant_indices = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
    response_mask = _as_list(sample.get("response_mask"))
    num_sampled_turns = sum(bool(is_sampled) for is_sampled, _ in groupby(response_mask))
    max_examples = len(assistant_indices) - max(num_sampled_turns, 1)
    prompt_text = str(sample.get("prompt", ""))
    for number, index in enumerate(assistant_indices):
        is_example = number < max_examples and turns[index].text in prompt_text
        if not is_example:
            return index
    return len(turns)


def _turn(message: Any) -> Turn:
    """A user's code wrote some of an episode's messages, so they may have any shape."""
    fields = message if isinstance(message, dict) else {"content": message}
    return Turn(
        role=str(fields.get("role", "")),
        text=str(fields.get("content") or ""),
        name=str(fields.get("name") or ""),
        thinking=str(fields.get("reasoning_content") or fields.get("thinking") or ""),
        tool_calls=tuple(_tool_call_text(call) for call in _as_list(fields.get("tool_calls"))),
        images=fields.get("images"),
    )


def _tool_call_text(call: Any) -> str:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return str(call)
    return f"{function.get('name', '')}({function.get('arguments', '')})"


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []
