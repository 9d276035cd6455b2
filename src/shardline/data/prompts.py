"""The prompts of a run: read once per node, shared through a mapped file, and tokenized on use."""

import hashlib
import os
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from shardline.config.schema import DataConfig
from shardline.data.image_file_set import ImageFileSet, ImageFileWriter, ImageIndex
from shardline.data.image_rows import with_image_tags
from shardline.data.image_store import ImageStore
from shardline.data.nulls import NullRule, message_without_padding
from shardline.data.record_file import RecordFile, RecordIndex, RecordWriter
from shardline.data.records import LocatedRecord, Record, read_records, tool_schemas
from shardline.data.samples import Prompt
from shardline.data.sources import ReadOptions, open_tables
from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.image_lengths import LengthMeter
from shardline.rendering.tokenizer import garbled_form, preserves_ordinary_text
from shardline.rendering.types import Content, Schema, as_messages, map_strings
from shardline.text import short_repr, warn_rank0

TOKENIZER_BATCH = 256  # prompts that are tokenized in one call
MAX_CHECKED_PROMPTS = 256  # on which a doubtful tokenizer is tried


class Ranks(Protocol):
    """The part of `Mesh` that loading needs."""

    rank: int
    size: int

    def all_gather_object(self, item: Any) -> list[Any]: ...


class TemplateInput(NamedTuple):
    content: Content
    tools: list[Schema] | None


class OverlongRows(NamedTuple):
    rows: NDArray[np.intp]
    max_length: int  # in tokens


class NodeFiles(NamedTuple):
    """The temporary files that a node's first rank has written."""

    records: RecordIndex
    images: ImageIndex | None


class PromptSet:
    """The prompts of data.train or data.validation.

    A *row* counts all records of the files. An *index* counts only the prompts in use, so the two differ
    once overlong prompts have been dropped.
    """

    def __init__(
        self, encoder: PromptEncoder, records: RecordFile | None = None, images: ImageFileSet | None = None
    ) -> None:
        self.encoder = encoder
        self.images = images  # None if no row has an image.
        self._records = records
        self._rows = np.arange(records.index.num_rows if records else 0, dtype=np.int32)  # by index
        # Earlier releases rendered the nulls that Arrow adds (see nulls.py). Their runs may go on doing so.
        self._keeps_arrow_nulls = encoder.format_1

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def fingerprint(self) -> str:
        """Identifies the rows in use, whatever the name, the format and the encoding of their files."""
        return self._fingerprint_of(self._rows)

    @property
    def checksums(self) -> NDArray[np.uint32]:
        """The checksum of each prompt's row."""
        return self._records.index.checksums[self._rows] if self._records else np.zeros(0, np.uint32)

    @property
    def columns(self) -> set[str]:
        return self._records.index.columns if self._records else set()

    @cached_property
    def entries(self) -> list[range]:
        """The indices that come from each entry of data.train or data.validation."""
        end_rows = [entry.end for entry in self._records.index.entries] if self._records else []
        end_indices = np.searchsorted(self._rows, end_rows).tolist()
        return [range(start, end) for start, end in pairwise([0, *end_indices])]

    def records(self) -> Iterator[Record]:
        """Yields the rows in use, without rendering or tokenizing them."""
        for row in self._rows:
            yield self._read(row).record

    def place(self, index: int) -> str:
        """Returns the file and the line of a prompt, for messages."""
        return self._read(self._rows[index]).location

    def prompt(self, index: int, position: int) -> Prompt:
        """Renders and tokenizes a prompt. `position` is its place in the prompt stream."""
        encoder = self.encoder
        row = int(self._rows[index])
        located = self._read(row)
        content, tools = self._input_with_instructions(located)
        text = encoder.render(content, tools)
        try:
            [ids] = encoder.encode([text])
        except UserError as error:  # The processor may refuse the size of an image.
            raise UserError(f"{located.location}: {error}") from None
        if not ids:
            raise UserError(f"{located.location}: the tokenizer makes no tokens of the prompt.")
        images = encoder.locate_images(ids, text)
        text = encoder.readable(text)
        if len(ids) > encoder.config.max_prompt_tokens:
            if images:  # It would have been dropped, if the processor had counted its tokens correctly.
                raise UserError(f"{located.location}: the prompt is longer than data.max_prompt_tokens.")
            ids = encoder.truncate(ids)
            text = str(encoder.tokenizer.decode(ids[len(encoder.bos) :]))
        return Prompt(
            position=position,
            row=row,
            ids=np.array(ids, np.int32),
            text=text,
            content=image_tags.readable_content(content) if images else content,
            answer=located.record.answer,
            source=located.record.source,
            extra=located.record.extra,
            file=self._file_name(row),
            tools=tools,
            images=images,
            tagged_content=content if images else None,
        )

    def prepare(self, mesh: Ranks, resumed_fingerprint: str | None, store: ImageStore | None) -> None:
        """Finishes what `read_prompts` began, once it is known whether the run has vision. Collective."""
        if store:
            encoder = self.encoder
            self.encoder = PromptEncoder(encoder.config, encoder.tokenizer, encoder.format_1, store.processor)
            if self.images:
                store.add_source(self.images)
        if self._records is None:
            return
        self.apply_length_limit(mesh, resumed_fingerprint)
        if not self.encoder.format_1:  # such a run has already trained with its tokenizer, unchecked
            self.check_tokenizer()

    def check_tokenizer(self) -> None:
        """Refuses a tokenizer that garbles the prompts, since the model and the rewards would read nonsense.

        A tokenizer that knows only the words of its task is fine.
        """
        tokenizer = self.encoder.tokenizer
        if preserves_ordinary_text(tokenizer):
            return
        stride = 1 + len(self) // MAX_CHECKED_PROMPTS
        for row in self._rows[::stride]:
            located = self._read(row)
            for message in as_messages(self._input_with_instructions(located).content):
                text = image_tags.readable(message["content"] or "", " ")
                garbled = garbled_form(tokenizer, text)
                if garbled is not None:
                    raise UserError(
                        f"{located.location}: the tokenizer of {tokenizer.name_or_path} does not give its "
                        f"text back: {short_repr(text)} becomes {short_repr(garbled)}. Check tokenizer.json, "
                        "and tokenizer_class in tokenizer_config.json."
                    )

    def apply_length_limit(self, mesh: Ranks, resumed_fingerprint: str | None) -> None:
        """Drops, reports or refuses the overlong prompts, as data.overlong says. All ranks call it once.

        A resumed run must drop the same rows as before. If only rendering Arrow's nulls gives those rows,
        the run began under a release that rendered them, and it goes on rendering them.
        """
        overlong = self._find_overlong(mesh)
        rows_changed = resumed_fingerprint and self._fingerprint_after_limit(overlong) != resumed_fingerprint
        if rows_changed and not self._keeps_arrow_nulls:
            self._keeps_arrow_nulls = True  # on trial, because `_find_overlong` reads it
            overlong_with_nulls = self._find_overlong(mesh)
            fingerprint_with_nulls = self._fingerprint_after_limit(overlong_with_nulls)
            self._keeps_arrow_nulls = fingerprint_with_nulls == resumed_fingerprint
            if self._keeps_arrow_nulls:
                overlong = overlong_with_nulls
        if not len(overlong.rows):
            return

        config = self.encoder.config
        summary = (
            f"{len(overlong.rows):,} of {len(self):,} prompts are longer than "
            f"data.max_prompt_tokens={config.max_prompt_tokens}, template included "
            f"(first: {self._read(overlong.rows[0]).location}; longest: {overlong.max_length:,} tokens)."
        )
        remaining_rows = self._rows_after_limit(overlong)
        if config.overlong == "error" or not len(remaining_rows):
            raise UserError(f"{summary} Raise the limit, or choose another data.overlong.")
        outcome = "dropped" if len(remaining_rows) + len(overlong.rows) == len(self) else "cut"
        if outcome == "cut" and len(remaining_rows) < len(self):
            outcome += f", except that the {len(self) - len(remaining_rows):,} with images are dropped"
        warn_rank0(f"{summary} They are {outcome}.")
        self._rows = remaining_rows

    def _find_overlong(self, mesh: Ranks) -> OverlongRows:
        """The ranks divide the prompts that may be overlong among them, and tokenize those."""
        assert self._records
        candidates = np.flatnonzero(np.unpackbits(self._records.index.may_be_overlong))
        if self.encoder.images:  # The bounds were computed before the processor and its template were known.
            candidates = np.arange(self._records.index.num_rows)
        try:
            outcome: Any = self._lengths_of(np.array_split(candidates, mesh.size)[mesh.rank])
        except UserError as error:
            outcome = error
        outcomes = mesh.all_gather_object(outcome)
        _raise_first_error(outcomes)
        lengths = np.concatenate(outcomes)
        is_overlong = lengths > self.encoder.config.max_prompt_tokens
        return OverlongRows(candidates[is_overlong], int(lengths.max(initial=0)))

    def _lengths_of(self, rows: NDArray[np.intp]) -> NDArray[np.int32]:
        lengths = array("i")
        if self.encoder.images:
            meter = LengthMeter(self.encoder, self.encoder.config.max_prompt_tokens)
            for row in rows:
                located = self._read(row)
                try:
                    text = self.encoder.render(*self._input_with_instructions(located))
                    lengths.append(meter.length(text))
                    if text.endswith("@@"):  # This may be the end of a tag.
                        self._check_last_token(text)
                except UserError as error:  # The template or the processor may refuse an image.
                    raise UserError(f"{located.location}: {error}") from None
            return np.asarray(lengths)
        for start in range(0, len(rows), TOKENIZER_BATCH):
            batch = rows[start : start + TOKENIZER_BATCH]
            texts = [self.encoder.render(*self._input_with_instructions(self._read(row))) for row in batch]
            lengths.extend(map(len, self.encoder.encode(texts)))
        return np.asarray(lengths)

    def _check_last_token(self, text: str) -> None:
        assert self.encoder.images
        if self.encoder.encode([text])[0][-1] == self.encoder.images.placeholder_id:
            raise UserError("the prompt ends with an image. Some text must follow it, or a chat template's.")

    def _rows_after_limit(self, overlong: OverlongRows) -> NDArray[np.int32]:
        if self.encoder.config.overlong == "drop":
            return np.delete(self._rows, overlong.rows)  # Until now, each row has been its own index.
        if self.images:  # A cut could go through an image.
            with_images = [
                row for row in overlong.rows if image_tags.images_in(self._read(row).record.content)
            ]
            return np.delete(self._rows, with_images)
        return self._rows

    def _fingerprint_after_limit(self, overlong: OverlongRows) -> str:
        return self._fingerprint_of(self._rows_after_limit(overlong))

    def _fingerprint_of(self, rows: NDArray[np.int32]) -> str:
        digest = self._records.index.digest if self._records else ""
        return hashlib.sha256(digest.encode() + rows.tobytes()).hexdigest()

    def _read(self, row: int | np.integer) -> LocatedRecord:
        assert self._records
        return self._records.read(int(row))

    def _input_with_instructions(self, located: LocatedRecord) -> TemplateInput:
        content, tools = _template_input(located, self.encoder, self._keeps_arrow_nulls)
        if self.encoder.images:
            own_images = self.images or ()
            if not all(image.digest in own_images for image in image_tags.images_in(content)):
                content = map_strings(content, image_tags.defuse)  # The text only looks like a tag.
        return TemplateInput(self.encoder.add_instructions(content), tools)

    def _file_name(self, row: int) -> str:
        """Returns the name of a row's entry of data.train or data.validation, or "" if there is only one."""
        entries = self._records.index.entries if self._records else []
        if len(entries) < 2:
            return ""
        return next(Path(entry.name).name for entry in entries if row < entry.end)


def _template_input(located: LocatedRecord, encoder: PromptEncoder, keep_arrow_nulls: bool) -> TemplateInput:
    """Returns a record's prompt and tools, without Arrow's nulls unless the run keeps those.

    The nulls stay in the record itself, so that its fingerprint is the one that existing checkpoints hold.
    """
    content = located.record.content
    if located.padded_messages and not keep_arrow_nulls:
        content = [
            message_without_padding(message) if len(message) > 2 else message  # 2: only a role and content
            for message in as_messages(content)
        ]
    if encoder.format_1 or not located.record.extra:
        return TemplateInput(content, None)

    rule = NullRule.EVERYWHERE if located.padded_columns else NullRule.EXCEPT_VALUES
    if keep_arrow_nulls:
        rule = NullRule.OUTSIDE_LISTS
    return TemplateInput(content, tool_schemas(located.record.extra, encoder.config.tools_key, rule))


def load_prompts(
    paths: Sequence[str],
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    mesh: Ranks,
    reading: ReadOptions | None = None,
    store: ImageStore | None = None,
) -> PromptSet:
    """Reads and checks the prompts. All ranks must call it, and a fault in the data is raised on all.

    Without a `store`, rows with images are refused.
    """
    options = reading or ReadOptions()
    prompts = read_prompts(paths, config, tokenizer, mesh, options, takes_images=store is not None)
    prompts.prepare(mesh, options.resumed_fingerprint, store)
    return prompts


def read_prompts(
    paths: Sequence[str],
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    mesh: Ranks,
    options: ReadOptions,
    takes_images: bool,
) -> PromptSet:
    """The first half of `load_prompts`, which shows whether the data has images. `prepare` must follow."""
    encoder = PromptEncoder(config, tokenizer, options.format_1)
    if not paths:
        return PromptSet(encoder)

    with (
        tempfile.NamedTemporaryFile(prefix="shardline-prompts-") as file,
        tempfile.NamedTemporaryFile(prefix="shardline-images-") as image_file,
    ):
        outcome: NodeFiles | UserError | None = None
        if mesh.rank == 0 or os.environ.get("LOCAL_RANK", "0") == "0":
            try:
                images = ImageFileWriter(image_file, takes_images)
                outcome = NodeFiles(_write_records(paths, encoder, options, file, images), images.finish())
            except UserError as error:
                outcome = error
            except OSError as error:
                outcome = UserError(f"Cannot write the prompts to {file.name}: {error}. Set TMPDIR.")
        files = _files_of_this_node(mesh.all_gather_object(outcome), mesh.rank, paths)
        image_set = ImageFileSet(files.images) if files.images else None
        prompts = PromptSet(encoder, RecordFile(files.records), image_set)
        # Once every rank has mapped the files, they can be deleted, so a killed job leaves nothing behind.
        mesh.all_gather_object(None)
    return prompts


def _raise_first_error(outcomes: list[Any]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, UserError):
            raise outcome


def _files_of_this_node(outcomes: list[Any], rank: int, paths: Sequence[str]) -> NodeFiles:
    """Checks what each node's first rank has read. `outcomes` holds None for all other ranks."""
    _raise_first_error(outcomes)
    files_by_writer = {writer: files for writer, files in enumerate(outcomes) if files}
    for writer, files in files_by_writer.items():
        if files.records.digest != files_by_writer[0].records.digest:
            raise UserError(f"The nodes of ranks 0 and {writer} see different data in {', '.join(paths)}.")
    # The ranks of a node are consecutive, so this node's writer is the nearest one at or below this rank.
    return files_by_writer[max(writer for writer in files_by_writer if writer <= rank)]


def _write_records(
    paths: Sequence[str],
    encoder: PromptEncoder,
    options: ReadOptions,
    file: IO[bytes],
    images: ImageFileWriter,
) -> RecordIndex:
    config = encoder.config
    writer = RecordWriter(file, config)
    for entry in paths:
        for table in open_tables(entry, config, options):
            if not options.format_1:
                table = with_image_tags(table, [config.prompt_key], config, images)
            for located in read_records(table, config, options.format_1):
                try:
                    content, tools = _template_input(located, encoder, keep_arrow_nulls=options.format_1)
                    encoder.refuse_templated_text(content)
                    length_bound = encoder.length_bound(content, tools)
                    if options.check and not options.format_1:
                        options.check(located.record.source, located.record.answer)
                except UserError as error:
                    raise UserError(f"{located.location}: {error}") from None
                writer.add(located, may_be_overlong=length_bound > config.max_prompt_tokens)
        writer.end_entry(entry)
    return writer.finish()
