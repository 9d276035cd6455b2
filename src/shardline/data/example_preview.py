"""Shows supervised rows as the model will read them, for --preview. Brackets mark the trained tokens."""

from itertools import groupby

import numpy as np
from transformers import PreTrainedTokenizerBase

from shardline.data.batch import Batch
from shardline.data.examples import ExampleSet
from shardline.data.samples import Sample
from shardline.text import escape_control_codes

OPEN = "⟦"
CLOSE = "⟧"
ANSWER_NAMES = ("chosen", "rejected")
FORK_CONTEXT_TOKENS = 12  # how many of the shared tokens are repeated before a fork


def describe_examples(train: ExampleSet, validation: ExampleSet, indices: list[int]) -> str:
    """Returns the counts of the rows, followed by the training rows that have these indices."""
    lines = [_describe_counts(train, "train")]
    if validation.counts.total:
        lines.append(_describe_counts(validation, "validate"))
    if train.kind == "scored_pairs":
        lines.append(f"The score is read at the token between {OPEN} and {CLOSE}, unless that is padding.")
    else:
        lines.append(f"The tokens between {OPEN} and {CLOSE} get a loss.")
    for index in indices:
        lines += _describe_row(train, train.place(index), train.batch([index]))
    return escape_control_codes("\n".join(lines))


def _describe_counts(examples: ExampleSet, purpose: str) -> str:
    counts = examples.counts
    details = {
        "cut to data.max_tokens": counts.cut,
        "dropped as too long": counts.dropped,
        "with nothing to train": counts.nothing_to_train,
        "left out by score or label": counts.filtered,
    }
    listed = "".join(f", {count:,} {name}" for name, count in details.items() if count)
    return f"{counts.used:,} of {counts.total:,} rows to {purpose} on{listed}."


def _describe_row(examples: ExampleSet, place: str, batch: Batch) -> list[str]:
    lines = []
    for sample, num_trained in zip(batch.samples, batch.lengths.tolist(), strict=True):
        facts = f"{len(sample.prompt.ids) + len(sample.ids):,} tokens"
        if examples.kind != "scored_pairs":
            facts += f", {num_trained:,} with a loss"
        name = place if examples.kind == "sft" else f"{place}, {ANSWER_NAMES[sample.index]}"
        lines += ["", f"--- {name}: {facts}", *marked_text(sample, examples.encoder.tokenizer)]
    return lines


def marked_text(sample: Sample, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Returns a sample's text with brackets around the trained tokens, and a line before each fork."""
    assert sample.loss_mask is not None
    prompt_length = len(sample.prompt.ids)
    ids = [*sample.prompt.ids.tolist(), *sample.ids.tolist()]
    loss_mask = np.pad(sample.loss_mask, (prompt_length, 0)).tolist()
    ends = [*(prompt_length + fork.start for fork in sample.forks), len(ids)]

    context = ids[: ends[0]]
    lines = [_with_brackets(context, loss_mask[: ends[0]], tokenizer)]
    for fork, end in zip(sample.forks, ends[1:], strict=True):
        start = prompt_length + fork.start
        kept = context[: fork.prefix_length]
        context = kept + ids[start:end]
        shown = kept[-FORK_CONTEXT_TOKENS:]
        text = _with_brackets(shown + ids[start:end], [False] * len(shown) + loss_mask[start:end], tokenizer)
        lines.append(f"--- The template rewrites the history after its first {len(kept):,} tokens:")
        lines.append(text if shown == kept else f"...{text}")
    return lines


def _with_brackets(ids: list[int], loss_mask: list[bool], tokenizer: PreTrainedTokenizerBase) -> str:
    def decode(some_ids: list[int]) -> str:
        return str(tokenizer.decode(some_ids, clean_up_tokenization_spaces=False))

    parts = []
    start = 0
    for is_trained, run in groupby(loss_mask):
        end = start + len(list(run))
        # Some tokenizers drop the space that begins a text, so a run is decoded behind the token before it.
        before = ids[max(0, start - 1) : start]
        text = decode(before + ids[start:end]).removeprefix(decode(before))
        parts.append(f"{OPEN}{text}{CLOSE}" if is_trained else text)
        start = end
    return "".join(parts)
