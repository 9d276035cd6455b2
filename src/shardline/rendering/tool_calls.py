"""Splits the text of a model's turn into its thinking, its content and its tool calls.

    <think>I need the weather.</think>One moment.<tool_call>{"name": "weather", ...}</tool_call>
           ^ thinking                 ^ content  ^ calls

Thinking and content are returned as slices of the text, so that the tokens behind them can be found again.
Nothing here raises, whatever the model has sampled, and every call can be written as strict JSON in UTF-8.
"""

import json
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardline.rendering import strict_json
from shardline.rendering.arguments import convert_arguments
from shardline.rendering.call_formats import (
    INCOMPLETE,
    CallFinder,
    CallMatch,
    checked_call,
    parse_harmony,
    split_harmony,
)
from shardline.rendering.types import Schema, ToolCall

NO_TEXT = slice(0, 0)


class ThinkingTags(NamedTuple):
    opener: str
    closer: str


THINKING_TAGS = (
    ThinkingTags("<think>", "</think>"),
    ThinkingTags("[THINK]", "[/THINK]"),  # Mistral
    ThinkingTags("<|channel>thought", "<channel|>"),  # Gemma 4
)


class ParsedResponse(NamedTuple):
    thinking: slice
    content: slice  # what the model says before its first call
    calls: list[ToolCall]
    after_thinking: slice  # the content and the text of the calls together
    thinking_tags: ThinkingTags = THINKING_TAGS[0]


@dataclass(frozen=True)
class ResponseTemplateParser:
    """Leaves parsing to a tokenizer whose `response_template` describes the format of its model's turns."""

    tokenizer: Any


ToolCallParser = CallFinder | ResponseTemplateParser


def parse_response(
    text: str,
    parser: ToolCallParser | None,
    schemas: list[Schema],
    prompt_tail: str = "",
    truncated: bool = False,
) -> ParsedResponse:
    """Parses one turn. A call that the model only drafted in its thinking is not returned.

    Args:
        text: The turn, without its stop token.
        parser: The parser of the chat template's format, or None to look for no calls.
        schemas: The tools, whose parameters give the arguments their types.
        prompt_tail: The end of the turn's prompt, which may already have opened the thinking.
        truncated: Whether a length limit cut the turn off.
    """
    text = strict_json.replace_surrogates(text)  # keeps every index
    if isinstance(parser, ResponseTemplateParser):
        return _parse_with_tokenizer(text, parser.tokenizer, schemas, prompt_tail, truncated)
    if parser is parse_harmony or (parser is None and "<|channel|>" in text):
        parsed = _parse_harmony_turn(text)
        matches = parser(text) if parser else []
        return parsed._replace(calls=_typed_calls(matches, schemas))

    opened_by_prompt = prompt_tail.rstrip().endswith(tuple(tags.opener for tags in THINKING_TAGS))
    thinking, tags, answer_start = _find_thinking(text, parser, opened_by_prompt)
    answer = text[answer_start:]
    matches = parser(answer) if parser else []
    matches = _without_drafts(answer, matches, opened_by_prompt and not answer_start, truncated)
    content_end = answer_start + matches[0].start if matches else len(text)
    return ParsedResponse(
        thinking=thinking,
        content=_trimmed(text, answer_start, content_end),
        calls=_typed_calls(matches, schemas),
        after_thinking=_trimmed(text, answer_start, len(text)),
        thinking_tags=tags,
    )


def parameters_of(name: str, schemas: list[Schema]) -> dict[str, Any]:
    """Returns the JSON schema of a tool's parameters, which is empty if there is no such tool."""
    for schema in schemas:
        function = schema.get("function", schema)
        if function.get("name") == name:
            parameters = function.get("parameters")
            return parameters if isinstance(parameters, dict) else {}
    return {}


def _typed_calls(matches: list[CallMatch], schemas: list[Schema]) -> list[ToolCall]:
    calls = []
    for match in matches:
        parameters = parameters_of(match.call.name, schemas)
        arguments = convert_arguments(match.call.arguments, parameters, match.unquoted)
        calls.append(match.call._replace(arguments=arguments))
    return calls


def _trimmed(text: str, start: int, stop: int) -> slice:
    start = stop - len(text[start:stop].lstrip())
    return slice(start, start + len(text[start:stop].rstrip()))


def _find_thinking(
    text: str, parser: CallFinder | None, opened_by_prompt: bool
) -> tuple[slice, ThinkingTags, int]:
    """Returns the thinking at the start of a turn, its tags, and the index after its closing tag.

    The opening tag may be missing, because many templates write it as part of the prompt.
    """
    closed = [tags for tags in THINKING_TAGS if tags.closer in text]
    if not closed:
        return NO_TEXT, THINKING_TAGS[0], 0
    tags = min(closed, key=lambda tags: text.index(tags.closer))
    end = text.index(tags.closer)
    start = 0
    if text.lstrip().startswith(tags.opener):
        start = text.index(tags.opener) + len(tags.opener)
    elif parser and not opened_by_prompt:
        is_in_argument = any(match.start < end < match.end and not match.call.error for match in parser(text))
        if is_in_argument:
            return NO_TEXT, tags, 0
    return _trimmed(text, start, end), tags, end + len(tags.closer)


def _without_drafts(
    text: str, matches: list[CallMatch], in_thinking: bool, truncated: bool
) -> list[CallMatch]:
    """Removes the calls that stand inside thinking. `in_thinking` is the state at the start of the text.

    A model that writes a call and ends its turn without closing its thinking does mean that call, and
    vLLM runs it too. If a length limit ended the turn, the call may be only a draft.
    """
    accepted: list[CallMatch] = []
    undecided: list[CallMatch] = []  # the calls in thinking that is still open
    position = 0
    for match in matches:
        gap = text[position : match.start]
        if _last_closer(gap) >= 0:
            undecided.clear()
        last_opener = max(gap.rfind(tags.opener) for tags in THINKING_TAGS)
        if last_opener != _last_closer(gap):  # they are equal only if the gap has neither
            in_thinking = last_opener > _last_closer(gap)
        (undecided if in_thinking else accepted).append(match)
        position = match.end
    if truncated or _last_closer(text[position:]) >= 0:
        return accepted
    return accepted + undecided


def _last_closer(text: str) -> int:
    return max(text.rfind(tags.closer) for tags in THINKING_TAGS)


def _parse_harmony_turn(text: str) -> ParsedResponse:
    """Finds the thinking and the content of a turn of gpt-oss, which writes them to separate channels."""
    messages = split_harmony(text)
    if not any(message.channel or message.recipient for message in messages):
        everything = _trimmed(text, 0, len(text))
        return ParsedResponse(NO_TEXT, everything, [], everything)

    # The first message on each channel that is not a call.
    by_channel = {message.channel: message for message in reversed(messages) if not message.recipient}
    analysis = by_channel.get("analysis")
    answer = by_channel.get("final") or by_channel.get("commentary")
    return ParsedResponse(
        thinking=_trimmed(text, analysis.body.start, analysis.body.stop) if analysis else NO_TEXT,
        content=_trimmed(text, answer.body.start, answer.body.stop) if answer else NO_TEXT,
        calls=[],
        after_thinking=_trimmed(text, analysis.end if analysis is messages[0] else 0, len(text)),
    )


def _parse_with_tokenizer(
    text: str, tokenizer: Any, schemas: list[Schema], prompt_tail: str, truncated: bool
) -> ParsedResponse:
    everything = _trimmed(text, 0, len(text))
    try:
        stream = tokenizer.get_response_parser(prefix=prompt_tail)
        events = stream.feed(text)
        message, final_events = stream.finalize()
        functions = [entry["function"] for entry in message.get("tool_calls") or ()]
        calls = [checked_call(function["name"], _as_json(function["arguments"])) for function in functions]
    except Exception as error:  # a response template may use any of several parsers
        reason = strict_json.replace_surrogates(f"The call cannot be read: {error}")
        return ParsedResponse(NO_TEXT, NO_TEXT, [ToolCall("", {}, reason)], everything)

    # At the end of the text, transformers closes an open call and returns the arguments that it has so far.
    if truncated and calls and _closes_a_call(final_events):
        num_complete = len(calls) - 1 if _closes_a_call(events) else 0
        calls = [*calls[:num_complete], ToolCall("", {}, INCOMPLETE)]
    matches = [
        CallMatch(call._replace(name=strict_json.replace_surrogates(call.name)), 0, 0) for call in calls
    ]

    thinking = _locate(message.get("thinking") or message.get("reasoning_content"), text, 0)
    content = _locate(message.get("content"), text, thinking.stop)
    after_thinking = _trimmed(text, content.start if text[content] else thinking.stop, len(text))
    return ParsedResponse(thinking, content, _typed_calls(matches, schemas), after_thinking)


def _as_json(arguments: Any) -> str:
    """Turns arguments that transformers has decoded back into JSON, to be checked like any others."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _closes_a_call(events: list[dict[str, Any]]) -> bool:
    return any(event["type"] == "region_close" and event["field"] == "tool_calls" for event in events)


def _locate(part: Any, text: str, start: int) -> slice:
    """Returns where a parsed field stands in the text. Of a field in several pieces, that is the first."""
    if not isinstance(part, str):
        return NO_TEXT
    part = part.strip()
    rest = text[start:]
    # Bisection finds the longest prefix of the field that occurs in the text.
    length = bisect_left(range(len(part)), True, key=lambda index: part[: index + 1] not in rest)
    if not length:
        return NO_TEXT
    index = text.index(part[:length], start)
    return _trimmed(text, index, index + length)
