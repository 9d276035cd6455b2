"""From a file's row to what a run needs of it: the prompt, its answer, its source and the rest."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from shardline.config.schema import DataConfig
from shardline.data.readers import MAX_DEPTH, fold, nests_deeper
from shardline.data.sources import Table
from shardline.errors import UserError
from shardline.text import short_repr

Content = str | list[dict[str, Any]]
Record = tuple[Content, Any, str, dict[str, Any]]  # prompt, answer, source, extra

VERL_ANSWER = "reward_model.ground_truth"
WRITTEN_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
ABSENT: Any = object()


def read_records(table: Table, config: DataConfig, format_1: bool = False) -> Iterator[tuple[int, Record]]:
    """Each row's number and record."""
    empty, answered, sourced = True, False, False
    for line, row in table.rows:
        if not isinstance(row, dict):
            row = {config.prompt_key: row}
        try:
            content = _look_up(row, config.prompt_key)
            if content and isinstance(content, list):
                content = [_message(message) for message in content]
            elif not isinstance(content, str) or not content.strip() or content[0] == "[":
                if all(value is None or value == "" for value in row.values()):
                    continue
                content = _content(content, row, config.prompt_key)
            answer = _look_up(row, config.answer_key)
            if answer is ABSENT and config.answer_key == DataConfig.answer_key:
                answer = _look_up(row, VERL_ANSWER)
            source = _look_up(row, config.source_key)
            extra = _extra(row, config)
            if format_1 and isinstance(content, list):
                content = [message | {"content": message["content"] or ""} for message in content]
            elif not format_1:
                _refuse_media(row)
                extra = _with_tools(extra, row, config)
        except UserError as error:
            raise UserError(f"{table.label} {line}: {error}") from None
        empty, answered, sourced = False, answered or answer is not ABSENT, sourced or source is not ABSENT
        source = "" if source is ABSENT or source is None else str(source).strip()
        yield line, (content, None if answer is ABSENT else answer, source, extra)
    if empty:
        raise UserError(f"{table.name} holds no prompts.")
    for setting, found in (("answer_key", answered), ("source_key", sourced)):
        key = getattr(config, setting)
        if not found and key not in (getattr(DataConfig, setting), VERL_ANSWER):
            raise UserError(f"{table.name} has no column {key!r} (data.{setting}). It has: {', '.join(row)}.")


def _look_up(row: Any, key: str) -> Any:
    if not isinstance(row, dict):
        return ABSENT
    if key in row:
        return row[key]
    name, rest = _route(tuple(row), key)
    if name is None:
        return ABSENT
    return _look_up(_parse(row[name]), rest) if rest else row[name]


@lru_cache(maxsize=1024)
def _route(names: tuple[str, ...], key: str) -> tuple[str | None, str]:
    """The column that a key means, and the part of the key that reaches into it."""
    head, _, tail = key.partition(".")
    for wanted, rest in ((key, ""), (head, tail)):
        matches = [wanted] if wanted in names else [n for n in names if fold(str(n)) == fold(wanted)]
        if len(matches) > 1:
            raise UserError(f"{wanted!r} could mean the column {matches[0]!r} or {matches[1]!r}.")
        if matches:
            return matches[0], rest
    return None, ""


def _parse(cell: Any) -> Any:
    """Tables hold lists and mappings as text: JSON, or Python's own form if pandas wrote them."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                parsed = parse(cell)
                if nests_deeper(parsed, MAX_DEPTH):
                    raise UserError(f"a cell is nested more than {MAX_DEPTH} deep.")
                return parsed
    return cell


def _content(prompt: Any, row: dict[str, Any], key: str) -> Content:
    if prompt is ABSENT:
        columns = ", ".join(row)
        raise UserError(f"no column {key!r}, only: {columns}. Set data.prompt_key to the prompts' column.")
    if isinstance(prompt, str) and WRITTEN_MESSAGES.match(prompt):
        prompt = _parse(prompt)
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
    return [_message(message) for message in prompt]


def _message(message: Any) -> dict[str, Any]:
    role, content = _look_up(message, "role"), _look_up(message, "content")
    if role in ("user", "assistant", "system") and isinstance(content, str) and len(message) == 2:
        return {"role": role, "content": content}
    if isinstance(content, list) and all(isinstance(_look_up(part, "text"), str) for part in content):
        content = "".join(_look_up(part, "text") for part in content)
    if isinstance(role, str) and (isinstance(content, str) or message.get("tool_calls")):
        plain = {"role": role.strip().lower(), "content": content if isinstance(content, str | None) else ""}
        # Parquet gives every message every field, as null, which templates take for a value.
        return plain | {k: v for k, v in message.items() if v is not None and fold(str(k)) not in plain}
    raise UserError(f"a message must have a role and text as its content, unlike {short_repr(message)}.")


def _extra(row: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    """verl's extra_info, or in other data the remaining columns."""
    others = _other_columns(tuple(row), config.prompt_key, config.answer_key, config.source_key)
    if others is not None:
        return {name: row[name] for name in others}
    if row.get("images") or row.get("videos"):
        raise UserError("the row has images or videos, and only text is supported.")
    extra = _parse(_look_up(row, "extra_info"))
    if extra is ABSENT or not extra:
        return {}
    if not isinstance(extra, dict):
        raise UserError(f"extra_info must be a mapping, not {short_repr(extra)}.")
    return extra


@lru_cache(maxsize=1024)
def _other_columns(names: tuple[str, ...], *keys: str) -> tuple[str, ...] | None:
    if {"extra_info", "reward_model"} & set(map(fold, names)):
        return None
    return tuple(name for name in names if fold(name) not in map(fold, keys))


def _refuse_media(row: dict[str, Any]) -> None:
    for name in _media_columns(tuple(row)):
        value = _parse(row[name])
        if not (
            value is None or value == [] or value == "" or (isinstance(value, str) and name[-1] not in "sS")
        ):
            raise UserError(f"the column {name!r} holds media, and only text is supported. Remove it.")


@lru_cache(maxsize=1024)
def _media_columns(names: tuple[str, ...]) -> list[str]:
    """Text in a column named `image` may well be a container's name."""
    return [name for name in names if re.fullmatch(r"(image|video|audio)s?", fold(str(name)))]


def _with_tools(extra: dict[str, Any], row: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    """In verl's files, the remaining columns are not among the extras."""
    key = config.tools_key
    if key and _look_up(extra, key) is ABSENT and tool_schemas(row, config):
        return extra | {key: _look_up(row, key)}
    return extra


def tool_schemas(columns: dict[str, Any], config: DataConfig) -> list[dict[str, Any]] | None:
    """None unless the column holds schemas."""
    tools = _parse(_look_up(columns, config.tools_key)) if config.tools_key and columns else None
    if not isinstance(tools, list) or not tools:
        return None
    tools = [_without_nulls(_parse(tool)) for tool in tools]
    described = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
    valid = all(
        isinstance(it, dict) and "name" in it and {"parameters", "description"} & set(it) for it in described
    )
    return tools if valid else None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every schema the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
