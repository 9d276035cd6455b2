"""The prompts of a run: read once per node, shared through memory mapping, tokenised when they are used."""

import hashlib
import mmap
import os
import pickle
import tempfile
import zlib
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from shardline.config.schema import DataConfig
from shardline.data.batch import Prompt
from shardline.data.records import Record, read_records, tool_schemas
from shardline.data.sources import ReadOptions, tables
from shardline.errors import UserError
from shardline.rendering.encoder import PromptEncoder
from shardline.text import warn_rank0

BLOCK = 16  # rows that are stored together


class Ranks(Protocol):
    rank: int
    size: int

    def all_gather_object(self, item: Any) -> list[Any]: ...


class RowFile(NamedTuple):
    """What a node's first rank tells the others about the file of rows that it wrote."""

    file: str
    digest: str
    rows: int
    offsets: NDArray[np.int64]  # of the blocks, and of the end
    may_be_long: NDArray[np.uint8]  # one bit per row
    checksums: NDArray[np.uint32]  # of each row, to tell a resumed run which have changed
    entries: list[tuple[str, int]]  # for each entry of the config's list, the rows up to its end
    columns: set[str]  # that any row has


class PromptSet:
    def __init__(self, encoder: PromptEncoder, rows: RowFile | None = None) -> None:
        self.encoder, self._file = encoder, rows
        self._rows = np.arange(rows.rows if rows else 0, dtype=np.int32)
        if rows:
            with open(rows.file, "rb") as file:
                self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def fingerprint(self) -> str:
        """Of the rows in use, whatever their file's name, format and encoding."""
        digest = self._file.digest if self._file else ""
        return hashlib.sha256(digest.encode() + self._rows.tobytes()).hexdigest()

    @property
    def checksums(self) -> NDArray[np.uint32]:
        return self._file.checksums[self._rows] if self._file else np.zeros(0, np.uint32)

    @property
    def columns(self) -> set[str]:
        return self._file.columns if self._file else set()

    @cached_property
    def entries(self) -> list[range]:
        """The indices that each entry of the config's list gave."""
        ends = np.searchsorted(self._rows, [end for _, end in self._file.entries] if self._file else [])
        return [range(*pair) for pair in pairwise([0, *ends.tolist()])]

    def place(self, index: int) -> str:
        return self._place(int(self._rows[index]))

    def prompt(self, index: int, position: int) -> Prompt:
        encoder, row = self.encoder, int(self._rows[index])
        content, answer, source, extra = self._read(row)[2]
        content, tools = encoder.add_instructions(content), _tools(encoder, extra)
        text = encoder.render(content, tools)
        [ids] = encoder.encode([text])
        if not ids:
            raise UserError(f"{self._place(row)}: the tokenizer makes no tokens of the prompt.")
        if len(ids) > encoder.config.max_prompt_tokens:
            ids = encoder.cut(ids)
            text = str(encoder.tokenizer.decode(ids[len(encoder.bos) :]))
        entries = self._file.entries if self._file else []
        file = next(Path(name).name for name, end in entries if row < end) if len(entries) > 1 else ""
        return Prompt(
            position, row, np.array(ids, np.int32), text, content, answer, source, extra, file, tools
        )

    def _read(self, row: int) -> tuple[str, int, Record]:
        assert self._file
        start, end = self._file.offsets[row // BLOCK : row // BLOCK + 2]
        return pickle.loads(self._memory[start:end])[row % BLOCK]  # written by this job, moments ago

    def _place(self, row: int) -> str:
        label, line, _ = self._read(row)
        return f"{label} {line}"

    def _settle_overlong(self, mesh: Ranks) -> None:
        """The ranks share out the prompts that could be too long, and tokenise them."""
        assert self._file
        encoder, config, total = self.encoder, self.encoder.config, len(self)
        doubtful = np.flatnonzero(np.unpackbits(self._file.may_be_long))
        mine, limit = np.array_split(doubtful, mesh.size)[mesh.rank], config.max_prompt_tokens
        lengths = array("i")
        for start in range(0, len(mine), 256):
            records = (self._read(row)[2] for row in mine[start : start + 256])
            texts = [
                encoder.render(encoder.add_instructions(each[0]), _tools(encoder, each[3]))
                for each in records
            ]
            lengths.extend(map(len, encoder.encode(texts)))
        measured = np.concatenate(mesh.all_gather_object(np.asarray(lengths)))
        overlong = doubtful[measured > limit]
        if not len(overlong):
            return
        summary = (
            f"{len(overlong):,} of {total:,} prompts are longer than data.max_prompt_tokens={limit}, "
            f"template included (first: {self._place(overlong[0])}; longest: {measured.max():,} tokens)."
        )
        if config.overlong == "error" or (config.overlong == "drop" and len(overlong) == total):
            raise UserError(f"{summary} Raise the limit, or choose another data.overlong.")
        warn_rank0(f"{summary} They are {'dropped' if config.overlong == 'drop' else 'cut'}.")
        if config.overlong == "drop":
            self._rows = np.delete(self._rows, overlong)


def _tools(encoder: PromptEncoder, extra: dict[str, Any]) -> list[dict[str, Any]] | None:
    return None if encoder.format_1 else tool_schemas(extra, encoder.config)


def load_prompts(
    paths: Sequence[str],
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    mesh: Ranks,
    reading: ReadOptions | None = None,
) -> PromptSet:
    """Collective. A fault in the files is raised on every rank."""
    reading = reading or ReadOptions()
    encoder = PromptEncoder(config, tokenizer, reading.format_1)
    if not paths:
        return PromptSet(encoder)
    with tempfile.NamedTemporaryFile(prefix="shardline-prompts-") as file:
        outcome: RowFile | UserError | None = None
        if mesh.rank == 0 or os.environ.get("LOCAL_RANK", "0") == "0":
            try:
                outcome = _store(paths, encoder, reading, file)
            except UserError as error:
                outcome = error
            except OSError as error:
                outcome = UserError(f"Cannot write the prompts to {file.name}: {error}. Set TMPDIR.")
        outcomes = mesh.all_gather_object(outcome)
        for refusal in filter(lambda each: isinstance(each, UserError), outcomes):
            raise refusal
        stored = {rank: rows for rank, rows in enumerate(outcomes) if rows}
        if differing := [rank for rank, rows in stored.items() if rows.digest != stored[0].digest]:
            raise UserError(
                f"The nodes of ranks 0 and {differing[0]} see different data in {', '.join(paths)}."
            )
        prompts = PromptSet(encoder, stored[max(rank for rank in stored if rank <= mesh.rank)])
        mesh.all_gather_object(
            None
        )  # once all have mapped the file its name can go, so that a kill leaves nothing
    prompts._settle_overlong(mesh)
    return prompts


def _store(paths: Sequence[str], encoder: PromptEncoder, reading: ReadOptions, file: IO[bytes]) -> RowFile:
    config, digest, offsets = encoder.config, hashlib.sha256(), array("q", [0])
    may_be_long, checksums, entries, columns = bytearray(), array("I"), [], set[str]()

    def rows() -> Iterator[tuple[str, int, Record]]:
        for entry in paths:
            for table in tables(entry, config, reading):
                for line, record in read_records(table, config, reading.format_1):
                    content, answer, source, extra = record
                    try:
                        encoder.refuse_templated_text(content)
                        may_be_long.append(
                            encoder.length_bound(content, _tools(encoder, extra)) > config.max_prompt_tokens
                        )
                        if reading.check and not reading.format_1:
                            reading.check(source, answer)
                    except UserError as error:
                        raise UserError(f"{table.label} {line}: {error}") from None
                    columns.update(
                        extra, [config.answer_key] * (answer is not None), [config.source_key] * bool(source)
                    )
                    yield table.label, line, record
            entries.append((entry, len(may_be_long)))

    remaining = rows()
    while block := list(islice(remaining, BLOCK)):
        written = [ascii(record).encode() for _, _, record in block]
        digest.update(b"[%b]" % b", ".join(written))
        checksums.extend(map(zlib.crc32, written))
        offsets.append(offsets[-1] + file.write(pickle.dumps(block)))
    file.flush()
    bits = np.packbits(np.frombuffer(may_be_long, dtype=np.uint8))
    arrays = np.asarray(offsets), bits, np.asarray(checksums)
    return RowFile(file.name, digest.hexdigest(), len(may_be_long), *arrays, entries, set(map(str, columns)))
