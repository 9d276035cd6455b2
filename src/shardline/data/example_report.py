"""Counts the supervised rows that are left out, cut or changed, and tells the user about them."""

from typing import NamedTuple

import numpy as np

from shardline.data.example_encoder import ExampleEncoder, Finding
from shardline.data.example_loading import TokenizedRows
from shardline.errors import UserError
from shardline.text import warn_rank0


class RowCounts(NamedTuple):
    """What became of the rows. Each row that is left out is counted for one reason."""

    total: int = 0
    used: int = 0
    cut: int = 0  # used, but shortened to data.max_tokens
    dropped: int = 0  # left out, because they are longer than data.max_tokens
    nothing_to_train: int = 0  # left out: no token gets a loss, the answers are the same, or calls are lost
    filtered: int = 0  # left out by data.min_score or by their label


def count_rows(rows: TokenizedRows) -> RowCounts:
    is_used = rows.facts["num_tokens"] > 0
    is_overlong = rows.has(Finding.OVERLONG)
    is_useless = rows.has(Finding.NOTHING_TO_TRAIN | Finding.SAME_ANSWERS | Finding.LOST_CALLS)
    return RowCounts(
        total=len(is_used),
        used=int(is_used.sum()),
        cut=int((is_overlong & is_used).sum()),
        dropped=int((is_overlong & ~is_used & ~is_useless).sum()),
        nothing_to_train=int(is_useless.sum()),
        filtered=int(rows.has(Finding.LOW_SCORE | Finding.UNDESIRABLE).sum()),
    )


def report_rows(rows: TokenizedRows, encoder: ExampleEncoder) -> None:
    """Warns of each kind of finding. Raises UserError if the run cannot start."""
    config = encoder.config
    options = encoder.options
    longest = int(rows.facts["uncut_length"].max())
    too_long = f"are longer than data.max_tokens={options.max_tokens} (longest: {longest:,} tokens)"
    if config.overlong == "error" and rows.has(Finding.OVERLONG).any():
        summary = _describe(rows, Finding.OVERLONG, too_long)
        raise UserError(f"{summary} Raise the limit, or choose another data.overlong.")

    outcome = "dropped" if config.overlong == "drop" else "cut"
    if outcome == "cut" and rows.images:
        outcome = "cut, or dropped if they have images"
    descriptions = {
        Finding.LOW_SCORE: f"score less than data.min_score={options.min_score}, and are left out",
        Finding.UNDESIRABLE: "have the label false, and are left out",
        Finding.OVERLONG: f"{too_long}, and are {outcome}",
        Finding.NOTHING_TO_TRAIN: "have no answer to train on, or lose it in the cut, and are left out",
        Finding.SAME_ANSWERS: "have the same tokens in chosen and rejected, and are left out",
        Finding.UNFINISHED: "are samples that a length limit cut off, so they train no stop token",
        Finding.UNKNOWN_ROLE: "have a message with an unknown role, which gets no loss",
        Finding.LOST_THINKING: "have thinking that the chat template leaves out, so it is not trained",
        Finding.LOST_CALLS: "have tool calls that the chat template does not write, and are left out",
    }
    if encoder.prompt_encoder.uses_chat_template:
        descriptions[Finding.PLAIN_PROMPT] = (
            "are plain text, which gets no chat template unless you set data.template=chat"
        )
    warnings = [
        _describe(rows, finding, description)
        for finding, description in descriptions.items()
        if rows.has(finding).any()
    ]
    if not rows.facts["num_tokens"].any():
        names = ", ".join(entry.name for entry in rows.summary.entries)
        raise UserError(f"No row of {names} can be used. {' '.join(warnings)}")
    for warning in warnings:
        warn_rank0(warning)


def _describe(rows: TokenizedRows, finding: Finding, description: str) -> str:
    affected = np.flatnonzero(rows.has(finding))
    first = rows.located[int(affected[0])].location
    return f"{len(affected):,} of {len(rows.facts):,} rows {description}. The first is {first}."
