"""Reads and tokenizes the rows of a supervised run at start-up.

The first rank of each node reads the files. All ranks of the node then share out the tokenizing, so that a
step only has to look its tokens up.
"""

import hashlib
import json
import math
import tempfile
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.config.schema import DataConfig
from shardline.data.columns import ABSENT, get_column
from shardline.data.example_encoder import Example, ExampleEncoder, ExampleOptions, Finding
from shardline.data.example_rows import (
    CONVERSATION_COLUMNS,
    KEY_COLUMNS,
    ExampleRow,
    read_example_row,
    read_number,
)
from shardline.data.image_file_set import ImageFileSet, ImageFileWriter, ImageIndex
from shardline.data.image_rows import with_image_tags
from shardline.data.node_files import MappedList, Node
from shardline.data.prompts import Ranks
from shardline.data.record_file import EntryEnd
from shardline.data.rows import NumberedRows
from shardline.data.sources import ReadOptions, Table, open_tables
from shardline.data.stored_tokens import training_sample_files
from shardline.errors import UserError


class LocatedRow(NamedTuple):
    row: ExampleRow
    location: str  # the file and the line, for messages
    source: str  # the column data.source_key
    score: float | None  # None without data.min_score, and in rows to which it does not apply


class RowSummary(NamedTuple):
    """What the rank that read the files tells the others."""

    digest: str  # of all rows
    checksums: NDArray[np.uint32]  # [rows], which tell a resumed run which rows have changed
    entries: list[EntryEnd]
    images: ImageIndex | None


class ReadRows(NamedTuple):
    """Rows that are read but not tokenized.

    These are separate steps because the rows' images decide whether the run has vision, and tokenizing
    depends on that.
    """

    node: Node
    summary: RowSummary
    located: MappedList[LocatedRow]
    images: ImageFileSet | None  # None if no row has an image.


# What every rank knows about each row without reading it. A row that is left out has no tokens.
ROW_FACTS = np.dtype(
    [
        ("findings", np.int32),
        ("uncut_length", np.int32),  # of its longest context
        ("num_tokens", np.int32),  # of its longer answer, with the prompt and all forks
    ]
)


@dataclass(frozen=True)
class TokenizedRows:
    """All rows of data.train or data.validation, including those that are left out."""

    summary: RowSummary
    facts: NDArray[Any]  # [rows] of ROW_FACTS
    located: MappedList[LocatedRow]
    examples_by_rank: list[MappedList[Example]]  # Of n local ranks, rank r tokenized rows r, r + n, ...
    images: ImageFileSet | None

    def example(self, row: int) -> Example:
        index, local_rank = divmod(row, len(self.examples_by_rank))
        return self.examples_by_rank[local_rank][index]

    def has(self, findings: Finding) -> NDArray[np.bool_]:
        """[rows]: whether a row has any of the findings."""
        return (self.facts["findings"] & int(findings)) != 0


def read_rows(
    paths: Sequence[str],
    config: DataConfig,
    options: ExampleOptions,
    mesh: Ranks,
    reading: ReadOptions,
    takes_images: bool,
) -> ReadRows | None:
    """Returns None without `paths`. All ranks must call this, and a fault in the data is raised on all."""
    if not paths:
        return None
    node = Node(mesh)
    key_columns: tuple[str, ...] = KEY_COLUMNS
    if "." in config.prompt_key:  # A table holds a nested column as JSON under its outer name.
        key_columns += (config.prompt_key.partition(".")[0],)
    reading = replace(reading, other_key_columns=key_columns)
    with tempfile.NamedTemporaryFile(prefix="shardline-images-") as image_file:
        reader = _RowReader(config, options, reading, ImageFileWriter(image_file, takes_images))
        located = node.share(reader.read(paths) if node.local_rank == 0 else ())[0]
        summary = node.gather(reader.summary)[0]
        images = ImageFileSet(summary.images) if summary.images else None
        digests = mesh.all_gather_object(summary.digest)  # After this, every rank has mapped the file.
    if len(set(digests)) > 1:
        raise UserError(f"The nodes see different data in {', '.join(paths)}.")
    return ReadRows(node, summary, located, images)


def encode_rows(rows: ReadRows, encoder: ExampleEncoder) -> TokenizedRows:
    """All ranks must call this, and a fault in the data is raised on all."""
    node = rows.node
    located = rows.located
    local_rows = range(node.local_rank, len(located), len(node.ranks))
    local_facts = np.zeros(len(local_rows), ROW_FACTS)

    def local_examples() -> Iterator[Example]:
        for index, row in enumerate(local_rows):
            example = _encode(located[row], encoder)
            num_tokens = max((len(answer.ids) for answer in example.answers), default=0)
            local_facts[index] = (example.findings, example.uncut_length, num_tokens)
            yield example

    examples_by_rank = node.share(local_examples())
    facts = np.zeros(len(located), ROW_FACTS)
    for local_rank, rank_facts in enumerate(node.gather(lambda: local_facts)):
        facts[local_rank :: len(node.ranks)] = rank_facts
    return TokenizedRows(rows.summary, facts, located, examples_by_rank, rows.images)


def _encode(located: LocatedRow, encoder: ExampleEncoder) -> Example:
    # A run's scores are float32, in which a reward of 0.7 is a little less than 0.7.
    if located.score is not None and np.float32(located.score) < np.float32(encoder.options.min_score):
        return Example((), Finding.LOW_SCORE)
    if located.row.is_undesirable:
        return Example((), Finding.UNDESIRABLE)
    try:
        example = encoder.encode(located.row)
    except UserError as error:
        raise UserError(f"{located.location}: {error}") from None
    if located.score is None:
        return example
    return example._replace(findings=example.findings | Finding.HAS_SCORE)


def _refuse_samples_with_images(table: Table) -> NumberedRows:
    for number, row in table.rows:
        is_sample = isinstance(row, dict) and row.get("prompt_ids") is not None
        if is_sample and (row.get("images") or row.get("response_images")):
            raise UserError(
                f"{table.location_prefix} {number}: the sample had images, of which a run keeps only small "
                "copies. It cannot be trained on."
            )
        yield number, row


@dataclass
class _RowReader:
    config: DataConfig
    options: ExampleOptions
    reading: ReadOptions
    images: ImageFileWriter
    digest: Any = field(default_factory=hashlib.sha256)
    checksums: array = field(default_factory=lambda: array("I"))
    entries: list[EntryEnd] = field(default_factory=list)

    def read(self, paths: Sequence[str]) -> Iterator[LocatedRow]:
        for entry in paths:
            is_in_memory = entry in self.reading.given  # A script passed these rows.
            sample_files = None if is_in_memory else training_sample_files(entry)
            for name in sample_files or [entry]:
                for table in open_tables(name, self.config, self.reading):
                    yield from self._read_table(self._with_image_tags(table))
            self.entries.append(EntryEnd(entry, len(self.checksums)))

    def summary(self) -> RowSummary:
        return RowSummary(
            self.digest.hexdigest(), np.asarray(self.checksums), self.entries, self.images.finish()
        )

    def _with_image_tags(self, table: Table) -> Table:
        config = self.config
        answer_keys = ("completion", "response", config.answer_key, "chosen", "rejected", "text")
        text_keys = dict.fromkeys((config.prompt_key, *CONVERSATION_COLUMNS, *answer_keys))
        table = table._replace(rows=_refuse_samples_with_images(table))
        return with_image_tags(table, list(text_keys), config, self.images)

    def _read_table(self, table: Table) -> Iterator[LocatedRow]:
        num_earlier_rows = len(self.checksums)
        for number, cells in table.rows:
            location = f"{table.location_prefix} {number}"
            try:
                row = read_example_row(cells, self.options.kind, self.config, table.padded)
                if row is None:
                    continue
                score = self._read_score(cells)
                source = get_column(cells, self.config.source_key)
                _refuse_lone_surrogates(row)
                self._add_to_fingerprint(row)
            except UserError as error:
                raise UserError(f"{location}: {error}") from None
            source_name = "" if source is ABSENT or source is None else str(source).strip()
            yield LocatedRow(row, location, source_name, score)
        if len(self.checksums) == num_earlier_rows:
            raise UserError(f"{table.name} holds no rows.")

    def _read_score(self, cells: Any) -> float | None:
        if self.options.min_score is None:
            return None
        score = get_column(cells, "score")
        if score is ABSENT or score in (None, ""):
            is_sample = get_column(cells, "response_ids") not in (ABSENT, None, "")
            return -math.inf if is_sample else None  # An unscored sample is left out, and other rows stay.
        return read_number(score, "score")

    def _add_to_fingerprint(self, row: ExampleRow) -> None:
        # Checkpoints hold these sums. Fields at their defaults are left out, so that new ones can be added.
        defaults = ExampleRow._field_defaults
        fields = {name: value for name, value in row._asdict().items() if value != defaults[name]}
        if row.stored:
            fields["stored"] = (row.stored.ids, row.stored.loss_mask, list(map(tuple, row.stored.forks)))
        serialized = ascii(fields).encode()
        self.digest.update(serialized)
        self.checksums.append(zlib.crc32(serialized))


def _refuse_lone_surrogates(row: ExampleRow) -> None:
    """JSON can hold half of a surrogate pair, which no tokenizer accepts."""
    try:
        json.dumps(row._replace(stored=None), ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the row holds half a character, {error.object[error.start]!r}.") from None
