"""Reads a turn's text: its thinking, what it says, and its tool calls, in the format of its chat template."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

Schema = dict[str, Any]  # of a tool, as OpenAI's API has it


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    error: str = ""  # why it cannot be read


class ParsedResponse(NamedTuple):
    thinking: slice  # of the text
    content: slice
    calls: list[ToolCall]


Found = Iterator[tuple[int, ToolCall]]  # each call, and where the text that holds it starts
ToolCallParser = Callable[[str], Found]
END = r"<\|(?:end|call|return)\|>|$"


def _named(name: Any, arguments: Any) -> ToolCall:
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        return ToolCall(str(name), {}, f"The arguments are not valid JSON: {error}")
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return ToolCall(
            name if isinstance(name, str) else "", {}, "A call needs a name, and an object of arguments."
        )
    return ToolCall(name, arguments)


def _json(text: str) -> list[ToolCall]:
    """One object with a name and arguments, or a list of them."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        return [ToolCall("", {}, f"The call is not valid JSON: {error}")]
    objects = [
        each if isinstance(each, dict) else {} for each in (found if isinstance(found, list) else [found])
    ]
    return [_named(each.get("name"), each.get("arguments", each.get("parameters", {}))) for each in objects]


def _tagged(text: str) -> Found:
    """Between <tool_call> tags: JSON (Qwen3, Granite), XML (Qwen3.5), or a name and its keys (GLM)."""
    for match in re.finditer(r"(?s)<\|?tool_call\|?>(.*?)(?:</tool_call>|$)", text):
        body = match[1].strip()
        if function := re.match(r"<function=([^>\n]+)>", body):
            pairs = re.findall(r"(?s)<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", body)
            yield match.start(), ToolCall(function[1], dict(pairs))
        elif function := re.match(r"([\w.-]+)\s*(?=<arg_key>|$)", body):
            pairs = re.findall(r"(?s)<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", body)
            yield match.start(), ToolCall(function[1], dict(pairs))
        else:
            yield from ((match.start(), call) for call in _json(body))


def _mistral(text: str) -> Found:
    for match in re.finditer(r"(?s)\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|$)", text):
        named = re.match(r"(?s)\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", match[1])
        yield from (
            (match.start(), call) for call in ([_named(*named.groups())] if named else _json(match[1]))
        )


def _harmony(text: str) -> Found:
    """gpt-oss."""
    for match in re.finditer(rf"(?s)to=functions\.([\w.-]+).{{0,80}}?<\|message\|>(.*?)(?:{END})", text):
        yield match.start(), _named(*match.groups())


def _bare(text: str) -> Found:
    """Llama 3: the whole turn is one object."""
    if match := re.match(r'(?s)\s*(?:<\|python_tag\|>)?(\{\s*"(?:name|type)".*)', text):
        yield from ((0, call) for call in _json(match[1]))


READERS: tuple[ToolCallParser, ...] = (_tagged, _mistral, _harmony, _bare)


def by_response_template(tokenizer: Any, prompt: str) -> ToolCallParser:
    """For a tokenizer that says itself how its model's turns are parsed."""

    def read(text: str) -> Found:
        try:
            message = tokenizer.parse_response(text, prefix=prompt)
        except Exception as error:
            yield 0, ToolCall("", {}, f"The call cannot be read: {error}")
            return
        said = message.get("content") or ""
        for call in message.get("tool_calls") or ():
            yield (
                max(text.find(said), 0) + len(said),
                _named(*map(call["function"].get, ("name", "arguments"))),
            )

    return read


def parse_response(text: str, reader: ToolCallParser | None, schemas: list[Schema]) -> ParsedResponse:
    """`text` has no stop token. A call within the thinking is no call."""
    thinking = re.search(r"(?s)^\s*(?:<think>|\[THINK\])?\s*(.*?)(?:</think>|\[/THINK\])", text) or re.search(
        rf"(?s)<\|channel\|>analysis<\|message\|>(.*?)(?:{END})", text
    )
    start = thinking.end() if thinking else 0
    found = list(reader(text[start:])) if reader else []
    stop = start + found[0][0] if found else len(text)
    if "<|channel|>" in text:
        final = re.search(rf"(?s)<\|channel\|>final<\|message\|>(.*?)(?:{END})", text)
        start, stop = final.span(1) if final else (stop, stop)
    calls = [_typed(call, schemas) for _, call in found]
    return ParsedResponse(
        _trimmed(text, *(thinking.span(1) if thinking else (0, 0))), _trimmed(text, start, stop), calls
    )


def _trimmed(text: str, start: int, stop: int) -> slice:
    start = stop - len(text[start:stop].lstrip())
    return slice(start, start + len(text[start:stop].rstrip()))


def parameters_of(name: str, schemas: list[Schema]) -> dict[str, Any]:
    return next(
        (each["function"].get("parameters") or {} for each in schemas if each["function"]["name"] == name), {}
    )


def _typed(call: ToolCall, schemas: list[Schema]) -> ToolCall:
    """Some formats write every value as text, and models often do."""
    properties, arguments = parameters_of(call.name, schemas).get("properties", {}), dict(call.arguments)
    for key, value in call.arguments.items():
        if isinstance(value, str) and "string" not in json.dumps(
            properties.get(key, {}).get("type", "string")
        ):
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads(
                    {"True": "true", "False": "false", "None": "null"}.get(value, value)
                )
    return call._replace(arguments=arguments)
