"""Reads rows that are already tokenized: a run's own samples, and TRL's `input_ids`.

A run's samples are trained by the ids that the policy sampled, with the mask and the forks of their episode.
Decoding and tokenizing them again could give other ids.
"""

import glob
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from shardline.data.columns import decode_cell
from shardline.errors import UserError
from shardline.rendering.masked_tokens import MaskedTokens
from shardline.rendering.types import Fork
from shardline.text import short_repr, warn_rank0

SAMPLE_FILE = re.compile(r"(step|range|failed|validation)-\d+\.jsonl")  # see monitor/samples.py
IGNORED_LABEL = -100
MAX_ID = 2**31 - 1


class StoredTokens(NamedTuple):
    ids: list[int]
    loss_mask: list[bool]
    forks: tuple[Fork, ...] = ()  # Their `start` counts the prompt too.
    # The rest is known only for a run's samples. The texts show which tokenizer made the ids.
    prompt_length: int = 0
    prompt_text: str | None = None
    response_text: str | None = None
    is_unfinished: bool = False  # A length limit ended the response, so it has no stop token.

    def masked_tokens(self) -> MaskedTokens:
        loss_mask = np.array(self.loss_mask, bool)
        loss_mask[:1] = False
        return MaskedTokens(np.array(self.ids, np.int32), loss_mask, self.forks)


def training_sample_files(entry: str) -> list[str] | None:
    """Returns the files of training samples, if an entry is a run's folder, its samples/ or a pattern in it.

    The other files there repeat training samples or hold the validation, which must not be trained on.
    """
    path = Path(entry).expanduser()
    if path.is_dir():
        folder = path / "samples" if (path / "samples").is_dir() else path
        files = sorted(folder.iterdir())
    else:
        files = sorted(Path(name) for name in glob.glob(str(path)))
    kinds = {file: file.name.partition("-")[0] for file in files if SAMPLE_FILE.fullmatch(file.name)}
    if "step" not in kinds.values():
        return None
    if "range" in kinds.values():  # A run writes these files only if its `step-` files are incomplete.
        warn_rank0(f"{entry} holds only a few samples of each step. output.samples=all writes all of them.")
    if path.is_dir():
        return [str(file) for file in files if kinds.get(file) == "step"]
    # A pattern may also match the user's own files, which stay.
    return [str(file) for file in files if file.is_file() and kinds.get(file, "step") == "step"]


def read_stored_tokens(row: dict[str, Any]) -> StoredTokens | None:
    """Returns None for a row that is not tokenized."""
    if row.get("prompt_ids") and row.get("response_ids") not in (None, ""):
        return _read_sample(row)
    if row.get("input_ids"):
        return _read_input_ids(row)
    return None


def _read_sample(row: dict[str, Any]) -> StoredTokens:
    prompt_ids = _read_integers(row, "prompt_ids")
    response_ids = _read_integers(row, "response_ids")
    response_mask = _read_mask(row, "response_mask", len(response_ids))
    prompt_text = row.get("prompt")
    response_text = row.get("response")
    return StoredTokens(
        ids=prompt_ids + response_ids,
        loss_mask=[False] * len(prompt_ids) + response_mask,
        forks=_read_forks(row, len(prompt_ids), response_mask),
        prompt_length=len(prompt_ids),
        prompt_text=prompt_text if isinstance(prompt_text, str) else None,
        response_text=response_text if isinstance(response_text, str) else None,
        is_unfinished=row.get("finished") is False,
    )


def _read_forks(row: dict[str, Any], prompt_length: int, response_mask: list[bool]) -> tuple[Fork, ...]:
    cell = decode_cell(row.get("forks")) or []
    invalid = UserError(f"forks does not fit the row's tokens: {short_repr(cell)}.")
    if not isinstance(cell, list):
        raise invalid
    forks = []
    previous = Fork(0, prompt_length)
    for pair in cell:
        if not (isinstance(pair, list) and len(pair) == 2 and all(type(number) is int for number in pair)):
            raise invalid
        fork = Fork(*pair)
        context_length = previous.prefix_length + fork.start - previous.start
        if not previous.start <= fork.start < len(response_mask) or response_mask[fork.start]:
            raise invalid
        if not 0 <= fork.prefix_length <= context_length:
            raise invalid
        forks.append(Fork(prompt_length + fork.start, fork.prefix_length))
        previous = fork
    return tuple(forks)


def _read_input_ids(row: dict[str, Any]) -> StoredTokens:
    ids = _read_integers(row, "input_ids")
    loss_mask = np.ones(len(ids), bool)
    is_token = np.array(_read_mask(row, "attention_mask", len(ids)), bool)  # False for padding
    for column in ("completion_mask", "assistant_masks"):
        loss_mask &= np.array(_read_mask(row, column, len(ids)), bool)
    if row.get("labels"):
        labels = np.array(_read_integers(row, "labels", minimum=IGNORED_LABEL))
        if len(labels) != len(ids) or ((labels != ids) & (labels != IGNORED_LABEL)).any():
            raise UserError(f"each of the labels must be its token of input_ids, or {IGNORED_LABEL}.")
        loss_mask &= labels != IGNORED_LABEL
    return StoredTokens(np.array(ids)[is_token].tolist(), loss_mask[is_token].tolist())


def _read_integers(row: dict[str, Any], column: str, minimum: int = 0) -> list[int]:
    values = decode_cell(row[column])
    is_integers = isinstance(values, list) and set(map(type, values)) <= {int, bool}
    if not is_integers or min(values, default=0) < minimum or max(values, default=0) > MAX_ID:
        raise UserError(
            f"{column} must be a list of whole numbers from {minimum} on, not {short_repr(values)}."
        )
    return values


def _read_mask(row: dict[str, Any], column: str, length: int) -> list[bool]:
    """A missing mask selects every token."""
    if row.get(column) in (None, ""):
        return [True] * length
    mask = _read_integers(row, column)
    if len(mask) != length:
        raise UserError(f"{column} has {len(mask)} entries for {length} tokens.")
    return list(map(bool, mask))


def check_tokenizer(stored: StoredTokens, tokenizer: PreTrainedTokenizerBase, vocab_size: int | None) -> None:
    """Refuses ids that mean another text to this tokenizer than to the one that made them."""
    advice = "Use a model with the tokenizer that made the ids, or remove the columns of ids to use the text."
    largest_id = max(stored.ids, default=0)
    if vocab_size is not None and largest_id >= vocab_size:
        raise UserError(f"the row has the id {largest_id}, but the model has {vocab_size} tokens. {advice}")

    def refusal(column: str, text: str, ids: list[int]) -> UserError:
        return UserError(
            f"the {column} is {short_repr(text)}, but the tokenizer of {tokenizer.name_or_path} reads "
            f"its ids as {short_repr(tokenizer.decode(ids))}. {advice}"
        )

    prompt_ids = stored.ids[: stored.prompt_length]
    if stored.prompt_text is not None and not _is_prompt_of(stored.prompt_text, prompt_ids, tokenizer):
        raise refusal("prompt", stored.prompt_text, prompt_ids)
    # With forks, the stored text is only that of the last context.
    if stored.response_text is not None and not stored.forks:
        ids = stored.ids[stored.prompt_length :]
        decoded = (tokenizer.decode(ids, skip_special_tokens=skip) for skip in (True, False))
        if stored.response_text not in decoded:
            raise refusal("response", stored.response_text, ids)


def _is_prompt_of(text: str, ids: list[int], tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the ids decode to the end of the text, apart from whitespace.

    The ids may have a BOS token that the text lacks, and an episode may have cut their beginning.
    """
    if ids[:1] == [tokenizer.bos_token_id]:
        ids = ids[1:]
    decoded = "".join(str(tokenizer.decode(ids)).split()).lstrip("\ufffd")
    if "".join(text.split()).endswith(decoded):
        return True
    # A tokenizer may lose characters, for example by changing them to its unknown token.
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)[-len(ids) :] == ids
