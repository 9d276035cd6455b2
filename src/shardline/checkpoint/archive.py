"""Defines the files of a checkpoint, and writes and verifies them safely.

A checkpoint is a folder such as `checkpoints/step-000050`:

    __0_0.distcp, ..., .metadata   the tensors, as torch's distributed checkpoint (DCP)
    state.json                     the step, the config and all state other than tensors
    rows.crc32                     a checksum of each row of the training data
    user_state.pt                  the state of the user's own objects, if there are any
    queue.pt                       with rollout.lag, the batches that have been sampled for later steps
    curriculum.bin                 with data.curriculum, one byte for each prompt
    actor/, critic/                each model's config and tokenizer files
    SHA256SUMS                     the checksums of all other files

It is written under a name that ends in `.partial`. `seal` then adds the state and the checksums, and
`publish` renames the folder. A folder with the final name is therefore always complete.
"""

import errno
import hashlib
import json
import os
import pickle
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from shardline.errors import UserError

FORMAT = 2  # the version that is written; compat/checkpoints.py handles older ones

STATE = "state.json"
ROWS = "rows.crc32"
USER_STATE = "user_state.pt"
QUEUE = "queue.pt"
CURRICULUM = "curriculum.bin"
CHECKSUMS = "SHA256SUMS"
METADATA = ".metadata"
PARTIAL = ".partial"  # the suffix of a folder that is being written or removed

_CHECKPOINT_NAME = re.compile(r"step-(\d{6}|[1-9]\d{6,})")


class Damaged(UserError):
    """A file of a checkpoint is missing, unreadable or changed."""


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06}"


def saved_steps(run: Path) -> list[int]:
    """Returns the steps of the run folder's checkpoints, newest first."""
    matches = (_CHECKPOINT_NAME.fullmatch(path.name) for path in run.glob("checkpoints/step-*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def digest(file: Path) -> str:
    """Returns the SHA-256 of a file in hexadecimal."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def seal(folder: Path, state: dict[str, Any], known_checksums: dict[str, str]) -> None:
    """Writes `state.json`, and then the checksums of every file in the folder.

    `known_checksums` holds those that the ranks have computed for their own files, which are not read again.
    """
    (folder / STATE).write_text(json.dumps({"format": FORMAT, **state}, indent=1) + "\n")
    names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    checksums = {name: digest(folder / name) for name in names if name not in known_checksums}
    checksums.update(known_checksums)
    (folder / CHECKSUMS).write_text("".join(f"{checksum}  {name}\n" for name, checksum in checksums.items()))


def publish(partial: Path, final: Path) -> None:
    """Gives a finished folder or file its final name, once all of its content is on the disk."""
    for path in (*partial.rglob("*"), partial):
        _fsync(path)
    partial.rename(final)
    _fsync(final.parent)


def remove(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a kill leaves nothing that looks complete."""
    partial = folder.with_name(folder.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    folder.rename(partial)
    shutil.rmtree(partial, ignore_errors=True)


def unused_path(preferred: str) -> Path:
    """Returns `preferred`, or if that is taken, the first free one of `preferred-2`, `preferred-3`, ..."""
    path = preferred
    number = 1
    while os.path.lexists(path):
        number += 1
        path = f"{preferred}-{number}"
    return Path(path)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems do not support it
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(what: str, remedy: str = "", kind: type[UserError] = UserError) -> Iterator[None]:
    """Turns a full or read-only disk into an error of type `kind`, however deeply torch has wrapped it."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError | SafetensorError):
            cause = cause.__context__
        if cause is None:
            raise
        raise kind(f"Cannot write {what}: {cause}. {remedy}".strip()) from None


@contextmanager
def _reading(folder: Path, name: str) -> Iterator[None]:
    """Turns a failure to read a file into `Damaged`. A lack of permission is not damage."""
    try:
        yield
    except FileNotFoundError:
        raise Damaged(f"{folder} is damaged: {name} is missing.") from None
    except PermissionError as error:
        raise UserError(f"Cannot read the checkpoint: {error}") from None
    except UserError:
        raise
    except Exception as error:
        raise Damaged(f"{folder} is damaged: {name} cannot be read ({error}).") from None


def _read_checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    with _reading(folder, CHECKSUMS):
        for line in (folder / CHECKSUMS).read_text().splitlines():
            checksum, name = line.split("  ", 1)
            checksums[name] = checksum
    return checksums


def _verify_files(folder: Path, names: Iterable[str]) -> None:
    checksums = _read_checksums(folder)
    for name in names:
        with _reading(folder, name):
            if digest(folder / name) != checksums.get(name):
                raise Damaged(f"{folder} is damaged: {name} does not match its checksum.")


def read_state(folder: Path) -> dict[str, Any]:
    """Returns the verified content of `state.json`."""
    with _reading(folder, STATE):
        state = json.loads((folder / STATE).read_bytes())
        # This comes before the checksum, because a newer format may store checksums differently.
        if state["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {state['format']}, but this version of shardline reads formats up to "
                f"{FORMAT}. Upgrade shardline."
            )
    _verify_files(folder, [STATE])
    return state


def verify(folder: Path, rank: int = 0, world_size: int = 1) -> None:
    """Raises `Damaged` unless this rank's share of the files matches the checksums."""
    _verify_files(folder, [METADATA])
    # A file that will be loaded is checked even if a damaged list of checksums leaves it out.
    names = {chunk.relative_path for chunk in Reader(folder).metadata.storage_data.values()}
    names.update(name for name in (USER_STATE, QUEUE) if (folder / name).exists())
    names.update(_read_checksums(folder))
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise Damaged(f"{folder} is damaged: it refers to files outside itself.")
    _verify_files(folder, sorted(names)[rank::world_size])


_DTYPE_NAMES = [name for name, value in vars(torch).items() if isinstance(value, torch.dtype)]

# What the descriptions of tensors are made of. DCP's `BytesStorageMetadata` is left out on purpose, because
# DCP would unpickle the entry that it describes without any restriction.
_METADATA_GLOBALS = {
    "torch": ["Size", *_DTYPE_NAMES],
    "torch.serialization": ["_get_layout"],
    "torch.distributed.checkpoint.filesystem": ["_StorageInfo"],
    "torch.distributed.checkpoint.metadata": [
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
    ],
}


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles DCP's `.metadata` without running any code that the file might ask for."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    """Reads a checkpoint's tensors. `tensors` maps their names to DCP's descriptions of them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with _reading(folder, METADATA), (folder / METADATA).open("rb") as stream:
            self.metadata = _MetadataUnpickler(stream).load()
            self.tensors = dict(self.metadata.state_dict_metadata)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Fills this rank's slices of these tensors, whichever layout wrote them. It runs no collective."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # DCP warns about `no_dist`
            dcp.load(dict(tensors), storage_reader=self, no_dist=True)


class Writer(dcp.FileSystemWriter):
    """Writes a checkpoint's tensors in the form that `Reader` accepts."""

    def __init__(self, folder: Path) -> None:
        # Copying ahead would open a CUDA context on GPU 0.
        super().__init__(folder, per_thread_copy_ahead=0)

    def storage_meta(self) -> None:
        """Returns nothing, because DCP's own record would put a pickled path into the metadata."""

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        # The error is translated here, because its context is lost when DCP sends it to the other ranks.
        with writing(str(self.path)):
            return super().write_data(*args, **kwargs)
