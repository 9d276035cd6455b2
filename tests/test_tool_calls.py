"""A tool call is read as the model wrote it, in every format, and nothing that it samples raises an error."""

from random import Random

import pytest
from transformers.utils import get_json_schema
from transformers.utils.chat_parsing import parse_response as parse_with_transformers

from shardline.rendering.tool_calls import ToolCall, parse_response
from support.chat_formats import (
    ARGUMENTS,
    BAD_VALUES,
    FIND,
    FORMATS,
    JSON,
    add_turn,
    damaged_turn,
    renderer_for,
    start_conversation,
    survive_turn,
)

CALL = ToolCall("find", ARGUMENTS)
every_format = pytest.mark.parametrize("name", FORMATS)


def parse(name, text, tools=(FIND,), **options):
    return parse_response(text, renderer_for(name).tool_call_parser, list(tools), **options)


@every_format
def test_thinking_and_a_call_are_read(name):
    conversation = start_conversation(renderer_for(name))
    parsed = add_turn(conversation, FORMATS[name].thinking.replace("TEXT", "hm") + FORMATS[name].call)
    assert parsed.calls == [CALL]
    assert (conversation.text[parsed.thinking], conversation.text[parsed.content]) == ("hm", "")


@every_format
def test_a_turn_cut_off_anywhere_runs_only_the_call_that_it_completed(name):
    chat_format = FORMATS[name]
    renderer = renderer_for(name)
    draft = chat_format.call.replace("42", "13")
    text = chat_format.thinking.replace("TEXT", f"é😀 {draft} no") + chat_format.call
    ids = renderer.encode(text)
    for length in range(len(ids) + 1):
        calls = survive_turn(renderer, ids[:length], errors_as_text=length % 2 == 0)
        assert calls in ([], [CALL]), renderer.decode(ids[:length])
        assert not calls or "42" in renderer.decode(ids[: length - 1])
    assert calls == [CALL]


@every_format
def test_values_outside_strict_json_never_reach_a_tool(name):
    renderer = renderer_for(name)
    for value in BAD_VALUES:
        ids = renderer.encode(FORMATS[name].call.replace("42", value) + FORMATS[name].stops[-1])
        # Formats without quotes hand the value on as text, which the tool's schema then refuses.
        assert survive_turn(renderer, ids, False) in ([], [ToolCall("find", {"q": "7", "n": value})])


@every_format
def test_no_damaged_turn_raises(name):
    random = Random(0)
    for index in range(60):
        survive_turn(renderer_for(name), damaged_turn(name, random), errors_as_text=index % 2 == 0)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm", "mistral", "gemma4", "llama3"])
@pytest.mark.parametrize(
    "value", ["</tool_call>", "</think>", "[TOOL_CALLS]", "a</parameter>b; c", "{k:None}"]
)
def test_a_tag_inside_a_string_is_only_text(name, value):
    assert parse(name, FORMATS[name].call.replace("7", value)).calls == [
        ToolCall("find", {"q": value, "n": 42})
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm", "mistral", "gemma4", "llama3"])
def test_several_calls_are_read_in_order(name):
    separator = "; " if name == "llama3" else "\n"
    text = FORMATS[name].call + separator + FORMATS[name].call.replace("42", "43")
    assert [call.arguments["n"] for call in parse(name, text).calls] == [42, 43]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", f'<tool_call>{{"name": "find", "args": {JSON}}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "", "arguments": {}}</tool_call>'),
        ("qwen3.5", FORMATS["qwen3.5"].call.replace("7\n</parameter>", "7")),
        ("qwen3.5", FORMATS["qwen3.5"].call.replace("42\n</parameter>", "42")),
        ("glm", FORMATS["glm"].call.replace("42</arg_value>", "42")),
        ("glm", "<tool_call>fin"),
        ("gpt-oss", "<|channel|>commentary to=functions.fi"),
        ("gemma4", '<|tool_call>call:find{q:<|"|>7}<tool_call|>'),
    ],
)
def test_a_damaged_call_is_an_error_and_does_not_run_with_defaults(name, text):
    [call] = parse(name, text).calls
    assert call.error


def test_an_answer_in_json_is_no_call_of_llama_3():
    text = '{"name": "Ada", "age": 36}'
    parsed = parse("llama3", text)
    assert (parsed.calls, text[parsed.content]) == ([], text)


def test_a_call_in_open_thinking_runs_only_if_the_model_ended_the_turn():
    call = FORMATS["qwen3"].call
    for text in (f"<think>so {call}", f"Well <think>so {call}", f"<think>a</think><think>{call}"):
        assert parse("qwen3", text, truncated=False).calls == [CALL]
        assert parse("qwen3", text, truncated=True).calls == []
    assert parse("qwen3", f"<think>a</think><think>{call}</think>").calls == []


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.find<|channel|>analysis",
        " to=functions.find<|channel|>commentary json",
        "<|channel|>analysis to=functions.find code",
        "<|channel|>commentary to=functions.find <|constrain|>json",
    ],
)
def test_gpt_oss_may_call_on_any_channel(header):
    text = f"{header}<|message|>{JSON}"
    parsed = parse("gpt-oss", text)
    assert (parsed.calls, text[parsed.thinking], text[parsed.content]) == ([CALL], "", "")


def typed(either: int | list[int], optional: str | None, text: str, flag: bool, table: dict[str, int]):
    """Has arguments of several types.

    Args:
        either: Any.
        optional: Any.
        text: Any.
        flag: Any.
        table: Any.
    """


XML_RESPONSE_TEMPLATE = {
    "start_anchor": "assistant:",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<tool_call><function=(?P<name>\w+)>",
            "close": "</function></tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>(?P<value>.*?)</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("either", "[1, 2]", [1, 2]),
        ("either", "7", 7),
        ("either", "many", "many"),
        ("optional", "null", None),
        ("optional", "None", None),
        ("optional", "7", "7"),
        ("optional", '"null"', '"null"'),
        ("text", "null", "null"),
        ("flag", "True", True),
        ("table", '{"a": 1}', {"a": 1}),
    ],
)
def test_xml_values_get_the_types_that_transformers_gives_them(key, written, value):
    tools = [get_json_schema(typed)]
    text = f"<tool_call><function=typed><parameter={key}>{written}</parameter></function></tool_call>"
    [expected] = parse_with_transformers(text, XML_RESPONSE_TEMPLATE, prefix="", tools=tools)["tool_calls"]
    assert (
        parse("qwen3.5", text, tools).calls[0].arguments == expected["function"]["arguments"] == {key: value}
    )


def test_types_are_found_through_references_and_a_quoted_string_stays_one():
    parameters = {
        "properties": {"q": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "n": {"$ref": "#/$defs/Size"}},
        "$defs": {"Size": {"anyOf": [{"enum": [42, 43]}, {"$ref": "#/$defs/Size"}]}},
    }
    tools = [{"function": {"name": "find", "parameters": parameters}}]
    for name, value in (("glm", None), ("qwen3", "null")):
        [call] = parse(name, FORMATS[name].call.replace("7", "null"), tools).calls
        assert call == ToolCall("find", {"q": value, "n": 42})
