"""The rows of a supervised run, as batches in the same form as a rollout's.

An SFT row is a group of one sample. A preference pair is a group of two, the chosen answer and then the
rejected one. Both have the same `Prompt`, so a pack computes it once.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from shardline.config.schema import DataConfig
from shardline.data.batch import Batch
from shardline.data.example_encoder import ExampleEncoder, ExampleOptions, Finding
from shardline.data.example_loading import ReadRows, TokenizedRows, encode_rows, read_rows
from shardline.data.example_report import RowCounts, count_rows, report_rows
from shardline.data.image_store import ImageStore
from shardline.data.prompts import Ranks
from shardline.data.samples import Prompt, Sample
from shardline.data.sources import ReadOptions
from shardline.rendering.masked_tokens import MaskedTokens, common_prefix_length
from shardline.rendering.scoring import ScoringFormat
from shardline.rendering.types import Fork, images_within, shared_with_images
from shardline.text import warn_rank0


class ExampleSet:
    """The usable rows of data.train or data.validation.

    As in a `PromptSet`, a *row* counts all records of the files, and an *index* only those in use.
    """

    def __init__(self, encoder: ExampleEncoder, rows: TokenizedRows | None = None) -> None:
        self.encoder = encoder.prompt_encoder  # the same attribute as a `PromptSet`'s
        self.kind = encoder.options.kind
        self.counts = count_rows(rows) if rows else RowCounts()
        self._example_encoder = encoder
        self._tokenized = rows
        self._row_by_index = np.flatnonzero(rows.facts["num_tokens"] if rows else []).astype(np.int32)

    def __len__(self) -> int:
        return len(self._row_by_index)

    @property
    def max_sample_tokens(self) -> int:
        """The tokens of the longest sample, with its prompt. With forks, that can exceed data.max_tokens."""
        return int(self._tokenized.facts["num_tokens"].max()) if self._tokenized else 0

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the rows in use, whatever the name, the format and the encoding of their files."""
        digest = self._tokenized.summary.digest if self._tokenized else ""
        return hashlib.sha256(digest.encode() + self._row_by_index.tobytes()).hexdigest()

    @property
    def checksums(self) -> NDArray[np.uint32]:
        """The checksum of each row in use."""
        return (
            self._tokenized.summary.checksums[self._row_by_index]
            if self._tokenized
            else np.zeros(0, np.uint32)
        )

    @cached_property
    def entries(self) -> list[range]:
        """The indices that come from each path that data.train or data.validation lists."""
        end_rows = [entry.end for entry in self._tokenized.summary.entries] if self._tokenized else []
        end_indices = np.searchsorted(self._row_by_index, end_rows).tolist()
        return [range(start, end) for start, end in pairwise([0, *end_indices])]

    def share_with(self, finding: Finding) -> float:
        """Returns the fraction of the rows in use that have this finding."""
        if not self._tokenized:
            return 0.0
        return float(np.mean(self._tokenized.has(finding)[self._row_by_index]))

    @cached_property
    def undeclared_stop_id(self) -> int | None:
        """The token that ends the trained turns, if the model's configs do not list it as a stop token."""
        if self.kind == "scored_pairs" or not self.encoder.uses_chat_template:
            return None
        token = self._example_encoder.transcripts.turn_finder.undeclared_stop
        if token is None or not len(self) or self.share_with(Finding.PLAIN_TEXT) == 1:
            return None
        return self.encoder.tokenizer.get_added_vocab()[token]

    @property
    def scoring_format(self) -> dict[str, Any]:
        """What an exported reward model's config records, so that it reads the same text in an RL run."""
        return ScoringFormat(
            plain_text=self.share_with(Finding.PLAIN_TEXT) > 0.5,
            tools=self.share_with(Finding.HAS_TOOLS) > 0,
            template_args=self.encoder.config.template_args,
        )._asdict()

    def place(self, index: int) -> str:
        """Returns the file and the line of a row, for messages."""
        assert self._tokenized
        return self._tokenized.located[int(self._row_by_index[index])].location

    def batch(self, indices: Sequence[int], first_position: int = 0) -> Batch:
        """Returns one group for each index. Pairs have the column `margin`, with one entry per sample.

        The groups are numbered from `first_position`, which is the first row's position in the data stream.
        """
        samples: list[Sample] = []
        margins: list[float] = []
        for position, index in enumerate(indices, first_position):
            assert self._tokenized
            row = int(self._row_by_index[index])
            located = self._tokenized.located[row]
            answers = self._tokenized.example(row).answers
            prompt = Prompt(position, row, answers[0].ids, source=located.source, file=self._file_name(row))
            samples += _group(prompt, answers)
            margins += [located.row.margin] * len(answers)
        batch = Batch(samples)
        if self.kind != "sft":
            batch.add("margin", torch.tensor(margins), per="sample")
        return batch

    def _file_name(self, row: int) -> str:
        """Returns the name of a row's entry of data.train or data.validation, or "" if there is only one."""
        entries = self._tokenized.summary.entries if self._tokenized else []
        if len(entries) < 2:
            return ""
        return next(Path(entry.name).name for entry in entries if row < entry.end)


def _group(prompt: Prompt, answers: tuple[MaskedTokens, ...]) -> list[Sample]:
    """Splits a row's tokens into the prompt that its answers share, and a sample for each answer."""
    first = answers[0]
    num_shared = min(
        min(answer.prompt_length, common_prefix_length(first.ids, answer.ids)) for answer in answers
    )
    num_shared = shared_with_images(num_shared, first.images, answers[-1].images)
    prompt = replace(prompt, ids=first.ids[:num_shared], images=images_within(first.images, 0, num_shared))
    samples = []
    for index, answer in enumerate(answers):
        if not num_shared:  # Two plain texts may differ from their first token on, but a prompt needs one.
            prompt = replace(prompt, ids=answer.ids[:1])
        start = len(prompt.ids)
        loss_mask = answer.loss_mask[start:]
        forks = tuple(Fork(fork.start - start, fork.prefix_length) for fork in answer.forks)
        images = answer.images[len(prompt.images) :]
        samples.append(
            Sample(prompt, index, answer.ids[start:], loss_mask=loss_mask, forks=forks, images=images)
        )
    return samples


def load_examples(
    paths: Sequence[str],
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    mesh: Ranks,
    options: ExampleOptions,
    reading: ReadOptions | None = None,
    store: ImageStore | None = None,
) -> ExampleSet:
    """Reads, tokenizes and checks the rows. All ranks must call it, and a fault is raised on all.

    Without a `store`, rows with images are refused.
    """
    rows = read_rows(paths, config, options, mesh, reading or ReadOptions(), takes_images=store is not None)
    return tokenize_examples(rows, config, tokenizer, options, store)


def tokenize_examples(
    read: ReadRows | None,
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    options: ExampleOptions,
    store: ImageStore | None,
) -> ExampleSet:
    """The second half of `load_examples`, once it is known whether the run has vision. Collective."""
    encoder = ExampleEncoder(config, tokenizer, options, store.processor if store else None)
    if read is None:
        return ExampleSet(encoder)
    if store and read.images:
        store.add_source(read.images)
    rows = encode_rows(read, encoder)
    report_rows(rows, encoder)
    examples = ExampleSet(encoder, rows)
    if examples.undeclared_stop_id is not None:
        token = tokenizer.decode([examples.undeclared_stop_id])
        warn_rank0(
            f"The chat template ends a turn with {token}, so that token is trained, but it is not among the "
            f"stop tokens of {tokenizer.name_or_path}. The trained model needs it as an eos_token_id."
        )
    return examples
