"""Reads the messages of a supervised row, as OpenAI's API, transformers or ShareGPT write them."""

import json
import re
from typing import Any

from shardline.data.columns import ABSENT, decode_cell, get_column
from shardline.data.nulls import message_without_padding
from shardline.data.rows import normalize_name
from shardline.errors import UserError
from shardline.rendering.renderer import THINKING_KEYS
from shardline.rendering.types import Content, Message
from shardline.text import short_repr

MESSAGE_KEYS = "role|content|from|value|tool_calls|reasoning_content"
MESSAGES_AS_TEXT = re.compile(rf"""\s*(?P<list>\[)?\s*\{{\s*["']({MESSAGE_KEYS})["']\s*:""")
ROLE_BY_SHAREGPT_NAME = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
SHAREGPT_CALL = "function_call"  # the speaker of a message whose text is one call, or a list of calls


def read_content(cell: Any, column: str, padded: bool) -> Content:
    """Returns a cell as text or as messages. `padded` says that Arrow may have added nulls to it."""
    as_text = MESSAGES_AS_TEXT.match(cell) if isinstance(cell, str) else None
    if as_text and as_text["list"]:
        cell = decode_cell(cell.strip())
        padded = False
        if isinstance(cell, str):
            raise UserError(
                f"{column!r} begins like a list of messages, but is not JSON: {short_repr(cell)}."
            )
    if isinstance(cell, str):
        return cell
    if type(cell) in (int, float):
        return str(cell)
    if isinstance(cell, dict):  # Some preference data gives each answer as a single message.
        cell = [cell]
    if not isinstance(cell, list):
        raise UserError(f"{column!r} must be text or a list of messages, not {short_repr(cell)}.")
    return [_read_message(message, padded) for message in cell]


def _read_message(message: Any, padded: bool) -> Message:
    if isinstance(message, str):
        message = decode_cell(message)
        padded = False
    if not isinstance(message, dict):
        raise UserError(f"a message must have a role and content, unlike {short_repr(message)}.")
    if padded:
        message = message_without_padding(message)
    # Templates test whether a message has a field, so they would take a null for a value.
    fields = {_field_name(key): value for key, value in message.items() if value is not None}
    role = fields.pop("role", None)
    content = _read_text(fields.pop("content", None), role)
    calls = decode_cell(fields.pop("tool_calls", None))
    if not isinstance(role, str) or (content is None and not calls and not fields.keys() & THINKING_KEYS):
        raise UserError(f"a message must have a role and content, unlike {short_repr(message)}.")
    for key in fields.keys() & THINKING_KEYS:
        if not isinstance(fields[key], str):
            raise UserError(f"a message's {key} must be text, not {short_repr(fields[key])}.")

    role = role.strip().lower()
    if role == SHAREGPT_CALL:
        role = "assistant"
        calls = decode_cell((content or "").strip())
        content = ""
    result = {"role": ROLE_BY_SHAREGPT_NAME.get(role, role), "content": content or "", **fields}
    if calls:
        result["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return result


def _field_name(key: str) -> str:
    name = normalize_name(key)
    if name in ("role", "from"):
        return "role"
    return "content" if name in ("content", "value") else key


def _read_text(content: Any, role: Any) -> str | None:
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = [get_column(part, "text") for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    is_parts = isinstance(content, list) and any(get_column(part, "type") is not ABSENT for part in content)
    if type(content) in (int, float) or (role == "tool" and not is_parts):
        return json.dumps(content, ensure_ascii=False, default=str)
    raise UserError(f"a message's content must be text, not {short_repr(content)}.")


def _read_call(call: Any) -> dict[str, Any]:
    """Returns a call in transformers' form, whose arguments are a mapping. OpenAI's form has JSON text."""
    call = decode_cell(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call must have a name and arguments, unlike {short_repr(call)}.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = decode_cell(arguments.strip())
    if not isinstance(arguments, dict):
        raise UserError(f"the arguments of a tool call must be a JSON object, not {short_repr(arguments)}.")
    entry = {"id": call["id"]} if call.get("id") else {}
    return entry | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
