"""Extracts from a row what a run needs: the prompt, its answer, its source and the remaining columns."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from shardline.config.schema import DataConfig
from shardline.data.columns import ABSENT, decode_cell, get_column
from shardline.data.nulls import NullRule, schema_without_nulls
from shardline.data.rows import normalize_name
from shardline.data.sources import Table
from shardline.errors import UserError
from shardline.rendering.types import Content, Message, Schema
from shardline.text import short_repr

VERL_ANSWER_KEY = "reward_model.ground_truth"
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
MEDIA_COLUMN = re.compile(r"(image|video|audio)s?")


class Record(NamedTuple):
    """One row. Checkpoints hold a fingerprint of these values, so a row must always give the same ones."""

    content: Content
    answer: Any
    source: str
    extra: dict[str, Any]  # the reward function's extra_info


class LocatedRecord(NamedTuple):
    record: Record
    location_prefix: str  # the file's name, and "line" or "row"
    number: int  # of that line or row
    padded_messages: bool  # Arrow may have added nulls to the messages (see nulls.py)
    padded_columns: bool  # the same for the other columns

    @property
    def location(self) -> str:
        return f"{self.location_prefix} {self.number}"


def read_records(table: Table, config: DataConfig, format_1: bool = False) -> Iterator[LocatedRecord]:
    """Yields a record for each row that is not empty. Raises UserError for a row that cannot be used."""
    has_rows = False
    has_answers = False
    has_sources = False
    for number, row in table.rows:
        if not isinstance(row, dict):
            row = {config.prompt_key: row}
        try:
            prompt = get_column(row, config.prompt_key)
            content = _read_content(prompt, row, config.prompt_key, format_1)
            if content is None:
                continue
            answer = _read_answer(row, config.answer_key)
            source = get_column(row, config.source_key)
            extra = _read_extra(row, config, format_1)
        except UserError as error:
            raise UserError(f"{table.location_prefix} {number}: {error}") from None

        has_rows = True
        has_answers |= answer is not ABSENT
        has_sources |= source is not ABSENT
        record = Record(content, None if answer is ABSENT else answer, _source_name(source), extra)
        padded_messages = table.padded and isinstance(prompt, list)  # JSON text in a cell is not padded
        yield LocatedRecord(record, table.location_prefix, number, padded_messages, table.padded)

    if not has_rows:
        raise UserError(f"{table.name} holds no prompts.")
    _require_column(table, row, config, "answer_key", has_answers)
    _require_column(table, row, config, "source_key", has_sources)


def _require_column(table: Table, row: dict[str, Any], config: DataConfig, setting: str, found: bool) -> None:
    """An optional column may be missing only as long as the user has not named it."""
    key = getattr(config, setting)
    default_key = getattr(DataConfig, setting)
    if not found and key not in (default_key, VERL_ANSWER_KEY):
        raise UserError(
            f"{table.name} has no column {key!r} (data.{setting}). It has: {', '.join(map(str, row))}."
        )


def _source_name(source: Any) -> str:
    return "" if source is ABSENT or source is None else str(source).strip()


def _read_answer(row: dict[str, Any], key: str) -> Any:
    answer = get_column(row, key)
    if answer is ABSENT and key == DataConfig.answer_key:
        return get_column(row, VERL_ANSWER_KEY)
    return answer


def _read_content(prompt: Any, row: dict[str, Any], key: str, format_1: bool) -> Content | None:
    """Returns a row's prompt as text or messages, or None if the whole row is empty."""
    if isinstance(prompt, str) and prompt.strip() and prompt[0] != "[":  # "[" may begin messages in JSON
        return prompt
    if not (isinstance(prompt, list) and prompt):
        if all(value is None or value == "" for value in row.values()):
            return None
        prompt = _read_unusual_prompt(prompt, row, key)
        if isinstance(prompt, str):
            return prompt
    messages = [_read_message(message) for message in prompt]
    if format_1:
        return [message | {"content": message["content"] or ""} for message in messages]
    return messages


def _read_unusual_prompt(prompt: Any, row: dict[str, Any], key: str) -> str | list[Any]:
    """Handles a prompt that is missing, empty, a number, or text that may hold a list of messages."""
    if prompt is ABSENT:
        columns = ", ".join(map(str, row))
        raise UserError(f"no column {key!r}, only: {columns}. Set data.prompt_key to the prompts' column.")
    if isinstance(prompt, str) and MESSAGES_AS_TEXT.match(prompt):
        prompt = decode_cell(prompt)
        if isinstance(prompt, str):
            raise UserError(
                f"the prompt begins like a list of messages, but is not JSON: {short_repr(prompt)}."
            )
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        raise UserError("the prompt is empty.")
    if isinstance(prompt, str) or type(prompt) is int:
        return str(prompt)
    if not isinstance(prompt, list):
        raise UserError(f"the prompt must be text or a list of messages, not {short_repr(prompt)}.")
    return prompt


def _read_message(message: Any) -> Message:
    role = get_column(message, "role")
    content = get_column(message, "content")
    if role in ("user", "assistant", "system") and isinstance(content, str) and len(message) == 2:
        return {"role": role, "content": content}  # the common case, kept fast

    content = _join_text_parts(content)
    if not isinstance(role, str) or not (isinstance(content, str) or message.get("tool_calls")):
        raise UserError(f"a message must have a role and text as its content, unlike {short_repr(message)}.")
    result = {"role": role.strip().lower(), "content": content if isinstance(content, str | None) else ""}
    for key, value in message.items():
        # Templates test whether a message has a field, so they would take a null for a value.
        if value is not None and normalize_name(key) not in ("role", "content"):
            result[key] = value
    return result


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [get_column(part, "text") for part in content]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else content


def _read_extra(row: dict[str, Any], config: DataConfig, format_1: bool) -> dict[str, Any]:
    """Returns `extra_info` for a row in verl's format, and the remaining columns for any other."""
    remaining = _remaining_columns(tuple(row), config.prompt_key, config.answer_key, config.source_key)
    extra = _read_extra_info(row) if remaining is None else {name: row[name] for name in remaining}
    if format_1:
        return extra

    refuse_media(row)
    # In verl's format, a column of tools is not part of extra_info, and is added to it here.
    tools_key = config.tools_key
    if tools_key and get_column(extra, tools_key) is ABSENT and tool_schemas(row, tools_key):
        return extra | {tools_key: get_column(row, tools_key)}
    return extra


@lru_cache(maxsize=1024)
def _remaining_columns(names: tuple[str, ...], *used_keys: str) -> tuple[str, ...] | None:
    """Returns the columns other than `used_keys`, or None if the row is in verl's format."""
    if {"extra_info", "reward_model"} & set(map(normalize_name, names)):
        return None
    used = set(map(normalize_name, used_keys))
    return tuple(name for name in names if normalize_name(name) not in used)


def _read_extra_info(row: dict[str, Any]) -> dict[str, Any]:
    if row.get("videos"):
        raise UserError("the row has videos, and only text and images are supported.")
    extra = decode_cell(get_column(row, "extra_info"))
    if extra is ABSENT or not extra:
        return {}
    if not isinstance(extra, dict):
        raise UserError(f"extra_info must be a mapping, not {short_repr(extra)}.")
    return extra


def refuse_media(row: dict[str, Any]) -> None:
    """Refuses videos and audio. Images have become tags by now, and left their column (see image_rows.py)."""
    for name in _media_columns(tuple(row)):
        kind = normalize_name(name).removesuffix("s")
        value = decode_cell(row[name])
        is_empty = value is None or value == [] or value == ""
        # Text in a column named `video` may well be a title. In `videos`, it is media.
        may_be_a_name = isinstance(value, str) and not name.endswith(("s", "S"))
        if not is_empty and not may_be_a_name:
            raise UserError(f"the column {name!r} holds {kind} data, which is not supported. Remove it.")


@lru_cache(maxsize=1024)
def _media_columns(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if MEDIA_COLUMN.fullmatch(normalize_name(name))]


def tool_schemas(
    columns: dict[str, Any], tools_key: str | None, rule: NullRule = NullRule.OUTSIDE_LISTS
) -> list[Schema] | None:
    """Returns the schemas in the column of tools, or None if the column is missing or holds anything else."""
    if not tools_key or not columns:
        return None
    cell = get_column(columns, tools_key)
    entries = decode_cell(cell)
    if not isinstance(entries, list) or not entries:
        return None
    is_json_text = isinstance(cell, str) or isinstance(entries[0], str)
    if is_json_text and rule is NullRule.EVERYWHERE:
        rule = NullRule.EXCEPT_VALUES
    tools = [schema_without_nulls(decode_cell(entry), rule) for entry in entries]
    return tools if all(map(_is_tool_schema, tools)) else None


def _is_tool_schema(tool: Any) -> bool:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return False
    return "name" in function and ("parameters" in function or "description" in function)
