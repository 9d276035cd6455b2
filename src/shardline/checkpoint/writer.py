"""Writes a model as a Hugging Face folder, holding only one file of weights in memory at a time.

A model's tensors in memory can differ from those in its files. For example, transformers stacks a layer's
experts into one tensor when it loads them. The writer undoes this, so the folder looks like the original:

    writer = ModelWriter(out, dtype, weight_format, copied_tensors={})
    pieces = [piece for shard in shards for piece in writer.stored_pieces(shard)]
    writer.plan_files({piece.name: math.prod(piece.shape) for piece in pieces})
    writer.begin(describe(model))
    for file, names in writer.files.items():
        writer.write_weights(file, {name: ... for name in names})  # whole tensors
    writer.finish()
"""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from shardline.checkpoint import archive
from shardline.errors import StepFailed
from shardline.model.lora import peft_format
from shardline.parallel.shards import Shard
from shardline.weights.formats import CheckpointFormat

MAX_PARAMETERS_PER_FILE = 10**9

# A name with this prefix marks a tensor that can be converted to its stored form only when it is whole.
UNCONVERTED = "unconverted:"


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


class AtomicFolder:
    """A folder that is written under a temporary name, and replaces `destination` once it is complete."""

    def __init__(self, destination: Path) -> None:
        self.destination = destination.resolve()
        self.path = self.destination.with_name(f"{self.destination.name}.new{archive.PARTIAL}")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Reports a disk's error plainly, and deletes the unfinished folder after any error."""
        remedy = "The checkpoints are untouched. Fix the cause and try again."
        try:
            with archive.writing(str(self.destination), remedy, StepFailed):
                yield
        except BaseException:
            shutil.rmtree(self.path, ignore_errors=True)
            raise

    def create(self, files: Mapping[str, bytes]) -> None:
        with self.writing():
            shutil.rmtree(self.path, ignore_errors=True)  # left by an export that was killed
            write_files(files, self.path)

    def publish(self) -> None:
        with self.writing():
            if self.destination.exists():
                archive.remove(self.destination)
            archive.publish(self.path, self.destination)


class ModelWriter:
    """Writes one Hugging Face folder. Every rank may plan the files, but only one process writes them.

    `copied_tensors` holds the original model's tensors that are exported unchanged, such as a vision tower's.
    It maps each stored name to the tensor's number of elements and a function that reads it.
    """

    def __init__(
        self,
        destination: Path,
        dtype: torch.dtype,
        weight_format: CheckpointFormat,
        copied_tensors: Mapping[str, tuple[int, Callable[[], Tensor]]],
        is_token_classifier: bool = False,
    ) -> None:
        self.is_token_classifier = is_token_classifier
        self.folder = AtomicFolder(destination)
        self.dtype = dtype
        self.weight_format = weight_format
        self.copied_tensors = copied_tensors
        self.files: dict[str, set[str]] = {}  # the names of the tensors in each file
        self._weight_map: dict[str, str] = {}  # the file of each tensor that has been written
        self._total_bytes = 0

    def stored_pieces(self, shard: Shard) -> list[Shard]:
        """Splits a shard into views under their names in the files, or marks it as `UNCONVERTED`."""
        if shard.name not in self.weight_format.recipes:  # A value head is no part of the language model.
            # Of the token classifiers, GPT-2's has its own name for the value head.
            is_gpt2 = self.is_token_classifier and self.weight_format.model.config.model_type == "gpt2"
            name = re.sub(r"^score\.", "classifier.", shard.name) if is_gpt2 else shard.name
            return [replace(shard, name=name)]
        pieces = self.weight_format.pieces(shard)
        if pieces is None:
            return [replace(shard, name=UNCONVERTED + shard.name)]
        return pieces

    def plan_files(self, sizes: Mapping[str, int]) -> None:
        """Assigns tensors to `files`, given their numbers of elements. The copied tensors are added."""
        sizes = dict(sizes)
        for name, (size, _) in self.copied_tensors.items():
            sizes[name] = size

        # Tensors that are converted together must be in the same file.
        groups = defaultdict(list)
        for name in sorted(sizes):
            recipe = self.weight_format.recipes.get(name.removeprefix(UNCONVERTED))
            groups[recipe.name if recipe else name].append(name)

        file_contents: list[set[str]] = []
        file_size = 0
        for names in groups.values():
            group_size = sum(sizes[name] for name in names)
            if not file_contents or file_size + group_size > MAX_PARAMETERS_PER_FILE:
                file_contents.append(set())
                file_size = 0
            file_contents[-1].update(names)
            file_size += group_size

        self.files = {
            _file_name(number, len(file_contents)): names for number, names in enumerate(file_contents, 1)
        }

    def begin(self, files: Mapping[str, bytes]) -> None:
        """Creates the folder with the files other than the weights."""
        # transformers would take a merged model for an adapter if it found an adapter's config beside it.
        self.folder.create({name: files[name] for name in files if name != peft_format.CONFIG_FILE})

    def write_weights(self, file: str, tensors: dict[str, Tensor]) -> None:
        """Writes one file from whole tensors. It empties `tensors` as it goes, to limit the peak memory."""
        with self.folder.writing():
            stored = self._convert(tensors)
            for name in self.files[file] & self.copied_tensors.keys():
                _, read_tensor = self.copied_tensors[name]
                stored[name] = read_tensor()
            self._weight_map.update(dict.fromkeys(stored, file))
            self._total_bytes += sum(tensor.nbytes for tensor in stored.values())

            path = self.folder.path / file
            save_file({name: tensor.contiguous() for name, tensor in stored.items()}, path, {"format": "pt"})
            # safetensors makes the file readable only by its owner.
            shutil.copymode(self.folder.path / "config.json", path)

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Moves the tensors into a new dict, in the export's dtype and in their stored form."""
        converted = {}
        unconverted = {}
        for name in list(tensors):
            tensor = tensors.pop(name)
            # Vectors stay in float32, which costs little and which a router's bias needs.
            if tensor.ndim > 1 and tensor.is_floating_point():
                tensor = tensor.to(self.dtype)
            if name.startswith(UNCONVERTED):
                unconverted[name.removeprefix(UNCONVERTED)] = tensor
            else:
                converted[name] = tensor
        return self.weight_format.revert(unconverted) | converted

    def finish(self) -> None:
        """Writes the index if there are several files, and gives the folder its final name."""
        if len(self.files) > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._weight_map}
            with self.folder.writing():
                (self.folder.path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        self.folder.publish()


def _file_name(number: int, num_files: int) -> str:
    if num_files == 1:
        return "model.safetensors"
    return f"model-{number:05}-of-{num_files:05}.safetensors"
