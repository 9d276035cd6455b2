"""One parser for each way in which chat templates write tool calls.

    parse_tagged   <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>              Qwen3, Granite
                   <tool_call><function=f><parameter=x>1</parameter></function></tool_call> Qwen3.5
                   <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>     GLM
    parse_mistral  [TOOL_CALLS]f[ARGS]{"x": 1}, or [TOOL_CALLS] and a JSON list             Mistral
    parse_harmony  to=functions.f<|channel|>commentary json<|message|>{"x": 1}              gpt-oss
    parse_bare     {"name": "f", "parameters": {"x": 1}}                                    Llama 3
    parse_gemma    <|tool_call>call:f{x:1}<tool_call|>                                      Gemma 4

A parser never raises. It returns a call that is damaged or unfinished with an `error`, and never guesses
at the missing part.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from shardline.rendering import strict_json
from shardline.rendering.types import ToolCall


class CallMatch(NamedTuple):
    """A call, and the place in the text that holds it."""

    call: ToolCall
    start: int
    end: int
    unquoted: bool = False  # the format writes every value as text, without quotes


CallFinder = Callable[[str], list[CallMatch]]

NEEDS_NAME_AND_ARGUMENTS = "A call needs a name, and an object of arguments."
INCOMPLETE = "The call is incomplete: a tag is missing or out of place."


def checked_call(name: Any, arguments: Any) -> ToolCall:
    """Builds a call from decoded JSON. The arguments may themselves be JSON in a string."""
    if not name or not isinstance(name, str):
        return ToolCall("", {}, NEEDS_NAME_AND_ARGUMENTS)
    if isinstance(arguments, str):
        try:
            arguments = strict_json.loads(arguments)
        except ValueError as error:
            return ToolCall(name, {}, f"The arguments are not valid JSON: {error}")
    if not isinstance(arguments, dict):
        return ToolCall(name, {}, NEEDS_NAME_AND_ARGUMENTS)
    return ToolCall(name, arguments)


def _call_from_object(item: Any) -> ToolCall:
    if not isinstance(item, dict):
        return ToolCall("", {}, NEEDS_NAME_AND_ARGUMENTS)
    # Arguments under some other key must not be mistaken for a call without arguments.
    default_arguments: Any = {} if item.keys() <= {"name", "type", "id"} else None
    return checked_call(item.get("name"), item.get("arguments", item.get("parameters", default_arguments)))


def _calls_from_json(value: Any) -> list[ToolCall]:
    items = value if isinstance(value, list) else [value]
    return [_call_from_object(item) for item in items]


def _end_of_next(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.search(text, start)
    return found.end() if found else len(text)


def _decode_up_to(terminator: re.Pattern[str], text: str, start: int) -> tuple[Any, int]:
    """Decodes a JSON value that `terminator` must follow. A terminator inside a string is only text."""
    value, end = strict_json.decode_at(text, start)
    terminated = terminator.match(text, _skip_space(text, end))
    if not terminated:
        raise ValueError("more text follows its end")
    return value, terminated.end()


def _skip_space(text: str, start: int) -> int:
    while text[start : start + 1].isspace():
        start += 1
    return start


def _parse_blocks(
    text: str, opener: re.Pattern[str], parse_block: Callable[[str, int, int], list[CallMatch]]
) -> list[CallMatch]:
    """Parses each block that begins with `opener`. `parse_block` gets the text and the opener's span."""
    matches: list[CallMatch] = []
    opening = opener.search(text)
    while opening:
        block_matches = parse_block(text, opening.start(), opening.end())
        matches += block_matches
        opening = opener.search(text, block_matches[-1].end if block_matches else opening.end())
    return matches


class PairSyntax(NamedTuple):
    """A format that writes a call as its name, followed by pairs of a key and a value."""

    head: re.Pattern[str]  # captures the name
    pair: re.Pattern[str]  # captures a key and its value
    tail: re.Pattern[str]  # shows that the model has written all the arguments


# A value may contain any tag except the one that opens the next pair, which means that it was never closed.
XML_SYNTAX = PairSyntax(
    head=re.compile(r"\s*<function=([^>\n]+)>"),
    pair=re.compile(
        r"(?s)\s*<parameter=([^>\n]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>"
        r"(?=\s*(?:<parameter=|</function>|</tool_call>))"
    ),
    tail=re.compile(r"\s*(?:</function>\s*(?:</tool_call>|\Z)|</tool_call>)"),
)
GLM_SYNTAX = PairSyntax(
    head=re.compile(r"\s*([\w.-]+)(?=\s*(?:<arg_key>|</tool_call>|\Z))"),
    pair=re.compile(
        r"(?s)\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>"
        r"(?=\s*(?:<arg_key>|</tool_call>))"
    ),
    tail=re.compile(r"\s*</tool_call>"),
)
TAGGED_START = re.compile(r"<\|?tool_call\|?>")
TAGGED_END = re.compile(r"</tool_call>|\Z")  # Granite 3 writes no closing tag


def parse_tagged(text: str) -> list[CallMatch]:
    return _parse_blocks(text, TAGGED_START, _parse_tagged_block)


def _parse_tagged_block(text: str, start: int, body_start: int) -> list[CallMatch]:
    for syntax in (XML_SYNTAX, GLM_SYNTAX):
        head = syntax.head.match(text, body_start)
        if head:
            return [_parse_pairs(text, start, head, syntax)]
    return _parse_json_block(text, start, body_start, TAGGED_END)


def _parse_pairs(text: str, start: int, head: re.Match[str], syntax: PairSyntax) -> CallMatch:
    name = head[1].strip()
    arguments = {}
    position = head.end()
    pair = syntax.pair.match(text, position)
    while pair:
        arguments[pair[1].strip()] = pair[2]
        position = pair.end()
        pair = syntax.pair.match(text, position)
    tail = syntax.tail.match(text, position)
    if not tail:
        return CallMatch(ToolCall(name, {}, INCOMPLETE), start, _end_of_next(TAGGED_END, text, position))
    return CallMatch(checked_call(name, arguments), start, tail.end(), unquoted=True)


def _parse_json_block(text: str, start: int, body_start: int, terminator: re.Pattern[str]) -> list[CallMatch]:
    """Parses one object with a name and arguments, or a list of such objects."""
    try:
        value, end = _decode_up_to(terminator, text, body_start)
    except ValueError as error:
        broken = ToolCall("", {}, f"The call is not valid JSON: {error}")
        return [CallMatch(broken, start, _end_of_next(terminator, text, body_start))]
    return [CallMatch(call, start, end) for call in _calls_from_json(value)]


MISTRAL_START = re.compile(r"\[TOOL_CALLS\]")
MISTRAL_END = re.compile(r"(?=\[TOOL_CALLS\])|\Z")
MISTRAL_HEAD = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{))")


def parse_mistral(text: str) -> list[CallMatch]:
    return _parse_blocks(text, MISTRAL_START, _parse_mistral_block)


def _parse_mistral_block(text: str, start: int, body_start: int) -> list[CallMatch]:
    head = MISTRAL_HEAD.match(text, body_start)
    if not head:
        return _parse_json_block(text, start, body_start, MISTRAL_END)
    try:
        arguments, end = _decode_up_to(MISTRAL_END, text, head.end())
    except ValueError as error:
        broken = ToolCall(head[1], {}, f"The arguments are not valid JSON: {error}")
        return [CallMatch(broken, start, _end_of_next(MISTRAL_END, text, head.end()))]
    return [CallMatch(checked_call(head[1], arguments), start, end)]


class HarmonyMessage(NamedTuple):
    """One of the messages that make up a turn of gpt-oss: a header, <|message|> and a body."""

    channel: str  # analysis, commentary or final
    recipient: str  # the tool that it calls, or "" if it is no call
    start: int
    body: slice
    end: int


HARMONY_END = re.compile(r"<\|(?:end|call|return)\|>|\Z")
HARMONY_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
HARMONY_RECIPIENT = re.compile(r"(?:^|\s|>|assistant)to=(?!assistant\b)(?:functions\.)?([\w.-]+)")


def split_harmony(text: str) -> list[HarmonyMessage]:
    """Splits a turn into its messages. The recipient may stand before or after the channel."""
    messages = []
    start = 0
    while start < len(text):
        ending = HARMONY_END.search(text, start)
        assert ending  # the pattern also matches the end of the text
        header, separator, _ = text[start : ending.start()].partition("<|message|>")
        channel = HARMONY_CHANNEL.search(header)
        is_header = channel or separator or header.lstrip().startswith(("to=", "<|start|>"))
        recipient = HARMONY_RECIPIENT.search(header) if is_header else None
        messages.append(
            HarmonyMessage(
                channel=channel[1] if channel else "",
                recipient=recipient[1] if recipient else "",
                start=start,
                body=slice(start + len(header) + len(separator), ending.start()),
                end=ending.end(),
            )
        )
        start = ending.end()
    return messages


def parse_harmony(text: str) -> list[CallMatch]:
    return [
        CallMatch(checked_call(message.recipient, text[message.body]), message.start, message.end)
        for message in split_harmony(text)
        if message.recipient
    ]


BARE_START = re.compile(r'\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type|parameters|arguments)")')
BARE_END = re.compile(r";|\Z")


def parse_bare(text: str) -> list[CallMatch]:
    """Parses a turn that consists only of JSON objects, with semicolons between them."""
    opening = BARE_START.match(text)
    if not opening:
        return []
    matches = _parse_json_block(text, 0, opening.end(), BARE_END)
    has_python_tag = bool(opening[0].strip())
    if matches[0].call.error == NEEDS_NAME_AND_ARGUMENTS and not has_python_tag:
        return []  # an answer in JSON, such as {"name": "Ada", "age": 36}
    while not matches[-1].call.error and text[matches[-1].end :].strip():
        start = matches[-1].end
        following = _parse_json_block(text, start, start, BARE_END)
        if not following:
            break
        matches += following
    return matches


GEMMA_START = re.compile(r"<\|tool_call>")
GEMMA_END = re.compile(r"<tool_call\|>|\Z")
GEMMA_QUOTE = '<|"|>'
GEMMA_CALL = re.compile(
    r'(?s)\s*call:([\w.-]+)((?:<\|"\|>.*?<\|"\|>|(?!<\|"\|>|<\|tool_call>|<tool_call\|>).)*+)(?:<tool_call\|>|\Z)'
)
GEMMA_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]+):')


def parse_gemma(text: str) -> list[CallMatch]:
    return _parse_blocks(text, GEMMA_START, _parse_gemma_block)


def _parse_gemma_block(text: str, start: int, body_start: int) -> list[CallMatch]:
    call = GEMMA_CALL.match(text, body_start)
    if not call:
        return [CallMatch(ToolCall("", {}, INCOMPLETE), start, _end_of_next(GEMMA_END, text, body_start))]
    return [CallMatch(checked_call(call[1], _gemma_to_json(call[2])), start, call.end())]


def _gemma_to_json(arguments: str) -> str:
    """Gemma writes JSON with bare keys, and with strings that stand unescaped between two quote tokens."""
    pieces = []
    for index, piece in enumerate(arguments.split(GEMMA_QUOTE)):
        if index % 2:
            pieces.append(json.dumps(piece))
        elif '"' in piece:  # the model wrote ordinary JSON, in which nothing may be replaced
            pieces.append(piece)
        else:
            quoted = GEMMA_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":", piece)
            pieces.append(re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", quoted))
    return "".join(pieces)


CALL_FINDERS: tuple[CallFinder, ...] = (parse_tagged, parse_mistral, parse_harmony, parse_bare, parse_gemma)
