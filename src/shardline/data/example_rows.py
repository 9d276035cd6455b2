"""Recognises the format of a supervised row, and extracts what is needed to tokenize it.

Every format becomes a prompt with one answer, or with two for a preference pair. A row without a prompt of
its own, such as `text` or `messages`, has an empty prompt.
"""

import math
import re
from typing import Any, Literal, NamedTuple

from shardline.config.schema import DataConfig
from shardline.data.columns import ABSENT, decode_cell, get_column
from shardline.data.example_messages import read_content
from shardline.data.nulls import NullRule, without_padding
from shardline.data.records import refuse_media, tool_schemas
from shardline.data.stored_tokens import StoredTokens, read_stored_tokens
from shardline.errors import UserError
from shardline.rendering.types import Content, Message, Schema
from shardline.text import short_repr

# "sft" trains on one answer. "pairs" has the tokens of two answers, as DPO needs them. "scored_pairs" has
# the two whole conversations, as a reward model reads them.
ExampleKind = Literal["sft", "pairs", "scored_pairs"]

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
KEY_COLUMNS = (*CONVERSATION_COLUMNS, "text", "chosen", "input_ids", "prompt_ids")  # besides the prompt's
QUESTION_COLUMNS = ("question", "instruction", "query", "input")  # usual names of a prompt's column
SCHEMAS_AS_TEXT = re.compile(r"\s*\[?\s*\{")


class ExampleRow(NamedTuple):
    """One row. Checkpoints hold a fingerprint of these values, so a row must always give the same ones."""

    prompt: Content = ""
    answers: tuple[Content, ...] = ()  # one, or the chosen and the rejected one
    # Whether a text prompt is a user's message, as it is in RL. TRL's text formats have no chat template.
    is_chat: bool = False
    has_implicit_prompt: bool = False  # The prompt is only what the two answers have in common.
    system: str = ""  # from a column of its own, as in ShareGPT data
    tools: list[Schema] | None = None
    template_args: dict[str, Any] | None = None
    margin: float = 0.0
    stored: StoredTokens | None = None  # replaces the prompt and the answers in a row that is tokenized
    is_undesirable: bool = False  # KTO's label is false.


def read_example_row(row: Any, kind: ExampleKind, config: DataConfig, padded: bool) -> ExampleRow | None:
    """Returns None for an empty row. `padded` says that Arrow may have added nulls (see nulls.py)."""
    if not isinstance(row, dict):
        row = {"text" if isinstance(row, str) else "messages": row}
    if all(value is None or value == "" for value in row.values()):
        return None
    refuse_media(row)
    columns = _Columns(row, padded)
    if kind != "sft":
        example = _read_pair(columns, config)
    else:
        stored = read_stored_tokens(row)
        if stored:
            return ExampleRow(stored=stored)
        example = _read_sft_row(columns, config)
    system = columns.get("system")
    return example._replace(
        system=system if isinstance(system, str) else "",
        tools=_read_tools(columns, config),
        template_args=_read_template_args(columns),
    )


class _Columns:
    """The cells of one row. An empty cell counts as missing, because a table may mix several formats."""

    def __init__(self, row: dict[str, Any], padded: bool) -> None:
        self.row = row
        self.padded = padded

    def get(self, name: str) -> Any:
        value = get_column(self.row, name)
        is_empty = value is ABSENT or (isinstance(value, str | list) and not value)
        return None if is_empty else value

    def first_filled(self, *names: str) -> str | None:
        """Returns the first of these columns whose cell is not empty."""
        return next((name for name in names if self.get(name) is not None), None)

    def first_present(self, *names: str) -> str | None:
        """Returns the first of these columns that the row has, even if its cell is empty."""
        return next((name for name in names if get_column(self.row, name) is not ABSENT), None)

    def content(self, name: str) -> Content:
        value = self.get(name)
        return "" if value is None else read_content(value, name, self.padded)

    def missing_error(self, wanted: str) -> UserError:
        return UserError(f"the row needs {wanted}. Its columns are: {', '.join(map(str, self.row))}.")


def _read_sft_row(columns: _Columns, config: DataConfig) -> ExampleRow:
    """Tries the formats in order: a conversation, a prompt with an answer, a pair, a prompt alone, a text."""
    _require_named_column(columns, config, "prompt_key")
    _require_named_column(columns, config, "answer_key")

    conversation_column = _find_conversation_column(columns, config)
    if conversation_column:
        messages = _read_conversation(columns, conversation_column)
        if messages[-1]["role"] != "assistant" and _has_pair(columns):
            return _chosen_answer(columns, config)  # In ShareGPT's pairs, the messages are only the prompt.
        return ExampleRow([], (messages,), is_chat=True)

    prompt = columns.content(config.prompt_key)
    answer_column = _find_answer_column(columns, config, prompt)
    if prompt and answer_column:
        is_chat = answer_column != "completion"  # verl applies the chat template to text, and TRL does not.
        example = _with_answers(prompt, [columns.content(answer_column)], is_chat)
        return example._replace(is_undesirable=_as_flag(columns.get("label")) is False)
    if columns.first_filled("chosen"):
        return _chosen_answer(columns, config)
    return _read_single_column(columns, config, prompt, has_answer_column=bool(answer_column))


def _is_named(config: DataConfig, setting: str) -> bool:
    """Whether the user has named a column of their own in this setting."""
    return bool(getattr(config, setting) != getattr(DataConfig, setting))


def _require_named_column(columns: _Columns, config: DataConfig, setting: str) -> None:
    name = getattr(config, setting)
    if _is_named(config, setting) and not columns.first_present(name):
        raise columns.missing_error(f"the column {name!r} (data.{setting})")


def _has_pair(columns: _Columns) -> bool:
    return bool(columns.first_filled("chosen") and columns.first_present("rejected"))


def _find_conversation_column(columns: _Columns, config: DataConfig) -> str | None:
    """A conversation comes before a `prompt` or an `answer`, which is often a copy of one of its messages."""
    has_named_columns = _is_named(config, "prompt_key") or _is_named(config, "answer_key")
    if has_named_columns or columns.first_filled("completion"):
        return None
    return columns.first_filled(*CONVERSATION_COLUMNS)


def _find_answer_column(columns: _Columns, config: DataConfig, prompt: Content) -> str | None:
    if _is_named(config, "answer_key"):
        candidates = [config.answer_key]
    elif isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        candidates = ["completion", "response"]  # The messages already hold the `answer`.
    else:
        candidates = ["completion", "response", config.answer_key]
    filled_column = columns.first_filled(*candidates)
    if filled_column or _has_pair(columns):
        return filled_column
    return columns.first_present(*candidates)  # An empty answer is counted as a row with nothing to train.


def _read_single_column(
    columns: _Columns, config: DataConfig, prompt: Content, has_answer_column: bool
) -> ExampleRow:
    """Reads a row that lacks either a prompt or an answer, so that one column must hold all of it."""
    if isinstance(prompt, list):  # The prompt's column holds the whole conversation.
        return ExampleRow([], (prompt,), is_chat=True)
    if _is_named(config, "prompt_key") and not has_answer_column:  # Or it holds the whole text.
        return ExampleRow("", (prompt,))
    if columns.first_filled("text"):
        return _with_answers("", [columns.content("text")], is_chat=False)
    if has_answer_column and columns.first_present(config.prompt_key):
        raise UserError("the prompt is empty.")
    if columns.first_present("text", *CONVERSATION_COLUMNS):
        return ExampleRow("", ("",))  # It is counted as a row with nothing to train.
    raise columns.missing_error(
        "`messages`, `conversations`, `text`, or a prompt with a `completion` or `response`. "
        "data.prompt_key and data.answer_key can name other columns"
    )


def _read_conversation(columns: _Columns, name: str) -> list[Message]:
    messages = columns.content(name)
    if isinstance(messages, str):
        raise UserError(f"{name!r} must be a list of messages, not {short_repr(messages)}.")
    return messages


def _chosen_answer(columns: _Columns, config: DataConfig) -> ExampleRow:
    pair = _read_pair(columns, config)
    return pair._replace(answers=pair.answers[:1], margin=0.0)


def _read_pair(columns: _Columns, config: DataConfig) -> ExampleRow:
    if not (columns.first_present("chosen") and columns.first_present("rejected")):
        raise columns.missing_error("the columns `chosen` and `rejected`")
    _require_named_column(columns, config, "prompt_key")
    chosen = columns.content("chosen")
    rejected = columns.content("rejected")
    prompt = columns.content(columns.first_filled(config.prompt_key, *CONVERSATION_COLUMNS) or "prompt")
    margin = _read_margin(columns.get("margin"))

    if not _are_whole_conversations(chosen, rejected, prompt):
        if prompt:
            return _with_answers(prompt, [chosen, rejected], is_chat=False)._replace(margin=margin)
        _refuse_unnamed_prompt(columns, chosen)
    return _with_implicit_prompt(chosen, rejected, margin)


def _are_whole_conversations(chosen: Content, rejected: Content, prompt: Content) -> bool:
    """Whether the answers hold their prompt, even if a column repeats it."""
    for answer in (chosen, rejected):
        if not isinstance(answer, list) or answer[0]["role"] == "assistant":
            return False
    if isinstance(prompt, list):
        # Answers may also continue a prompt that lacks the question, such as a system message alone.
        return chosen[:1] == prompt[:1] or prompt[-1]["role"] == "user"
    return True


def _refuse_unnamed_prompt(columns: _Columns, chosen: Content) -> None:
    """Raises if the prompt seems to be in a column that the user has forgotten to name."""
    question_column = columns.first_filled(*QUESTION_COLUMNS)
    if question_column and str(columns.get(question_column)) not in str(chosen):
        raise UserError(
            f"the answers have no prompt. If {question_column!r} holds it, name it in data.prompt_key."
        )


def _with_implicit_prompt(chosen: Content, rejected: Content, margin: float) -> ExampleRow:
    """The prompt is the beginning that the two answers have in common."""
    if not (chosen and rejected):
        return ExampleRow("", ("", ""))  # It is counted as a row with nothing to train.
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise UserError("`chosen` and `rejected` must both be text, or both be lists of messages.")
    length = _common_prompt_length(chosen, rejected)
    answers = (chosen[length:], rejected[length:])
    return ExampleRow(
        chosen[:length], answers, is_chat=isinstance(chosen, list), has_implicit_prompt=True, margin=margin
    )


def _common_prompt_length(chosen: Content, rejected: Content) -> int:
    """Returns how many characters or messages begin both answers. Each keeps at least one for itself."""
    length = 0
    for first, second in zip(chosen[:-1], rejected[:-1], strict=False):
        if first != second:
            break
        length += 1
    if chosen[:length][-1:] == " ":  # A space belongs to the token of the word that follows it.
        length -= 1
    return length


def _with_answers(prompt: Content, answers: list[Content], is_chat: bool) -> ExampleRow:
    """If any part is a list of messages, the answers all become messages."""
    if all(isinstance(part, str) for part in (prompt, *answers)):
        return ExampleRow(prompt, tuple(answers), is_chat)
    return ExampleRow(prompt or [], tuple(map(as_answer_messages, answers)), is_chat=True)


def as_answer_messages(answer: Content) -> list[Message]:
    if isinstance(answer, str):
        return [{"role": "assistant", "content": answer}] if answer else []
    return answer


def _read_tools(columns: _Columns, config: DataConfig) -> list[Schema] | None:
    rule = NullRule.EVERYWHERE if columns.padded else NullRule.EXCEPT_VALUES
    tools = tool_schemas(columns.row, config.tools_key, rule)
    if tools is None:
        # A column of that name may hold anything else, but not a damaged list of schemas.
        cell = columns.get(config.tools_key) if config.tools_key else None
        if isinstance(cell, str) and SCHEMAS_AS_TEXT.match(cell):
            raise UserError(f"{config.tools_key!r} is not a JSON list of tool schemas: {short_repr(cell)}.")
        return None
    if columns.first_filled("conversations"):  # ShareGPT data lists bare functions.
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def _read_template_args(columns: _Columns) -> dict[str, Any] | None:
    """Reads TRL's column of template variables, and verl's column for one of them."""
    cell = columns.get("chat_template_kwargs")
    arguments = decode_cell(cell) or {}
    if not isinstance(arguments, dict):
        raise UserError(f"chat_template_kwargs must be a mapping, not {short_repr(arguments)}.")
    if columns.padded and not isinstance(cell, str):
        arguments = without_padding(arguments)
    thinking = columns.get("enable_thinking")
    if thinking is not None:
        if _as_flag(thinking) is None:
            raise UserError(f"enable_thinking must be true or false, not {short_repr(thinking)}.")
        arguments = arguments | {"enable_thinking": _as_flag(thinking) is True}
    return arguments or None


def _as_flag(cell: Any) -> bool | None:
    """Returns None for anything but true or false, which a CSV file holds as text."""
    return {"true": True, "false": False}.get(str(cell).strip().lower())


def _read_margin(cell: Any) -> float:
    return 0.0 if cell is None else read_number(cell, "margin")


def read_number(cell: Any, column: str) -> float:
    try:
        number = float(cell)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{column} must be a number such as 0.5, not {short_repr(cell)}.")
    return number
