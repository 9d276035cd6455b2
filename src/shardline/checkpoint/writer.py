"""Writes a model as a Hugging Face folder, one file of weights at a time."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from shardline.checkpoint import archive
from shardline.errors import StepFailed
from shardline.model.lora.peft_format import SETTINGS
from shardline.parallel.shards import Shard
from shardline.weights.formats import Format

FILE_PARAMETERS = 10**9  # in one file, and so in memory at once
UNCONVERTED = "unconverted:"


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


class NewFolder:
    """Appears under its name only once it is whole."""

    def __init__(self, out: Path) -> None:
        self.out = out.resolve()
        self.folder = self.out.with_name(f"{self.out.name}.new{archive.PARTIAL}")

    def attempt(self, action: Callable[..., None], *arguments: object) -> None:
        try:
            with archive.writing(
                str(self.out), "The checkpoints are untouched: mend that and try again.", StepFailed
            ):
                action(*arguments)
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def begin(self, description: Mapping[str, bytes], others: Mapping[str, bytes] = {}) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        # With an adapter's settings in it, transformers would take a merged model for an adapter.
        write_files(
            {name: description[name] for name in description if name != SETTINGS} | dict(others), self.folder
        )

    def publish(self) -> None:
        if self.out.exists():
            archive.remove(self.out)
        archive.publish(self.folder, self.out)


class ModelWriter(NewFolder):
    """`carried` has the source's tensors that are exported as they are, with their sizes and readers."""

    def __init__(
        self,
        out: Path,
        dtype: torch.dtype,
        form: Format,
        carried: Mapping[str, tuple[int, Callable[[], Tensor]]],
    ) -> None:
        super().__init__(out)
        self.dtype, self.form, self.carried = dtype, form, carried
        self.head = "classifier." if form.model.config.model_type == "gpt2" else "score."
        self.weight_map: dict[str, str] = {}
        self.bytes = 0

    def pieces(self, shard: Shard) -> list[Shard]:
        """Under their stored names. One that takes more than slicing is marked, and converted when whole."""
        if shard.name not in self.form.recipes:
            return [replace(shard, name=re.sub(r"^score\.", self.head, shard.name))]
        found = self.form.pieces(shard)
        return [replace(shard, name=UNCONVERTED + shard.name)] if found is None else found

    def plan(self, sizes: dict[str, int]) -> None:
        """Tensors that are converted together stay in one file."""
        sizes, units = sizes | {name: size for name, (size, _) in self.carried.items()}, defaultdict(list)
        for name in sorted(sizes):
            recipe = self.form.recipes.get(name.removeprefix(UNCONVERTED))
            units[recipe.name if recipe else name].append(name)
        groups: list[set[str]] = []
        room = 0
        for names in units.values():
            if (size := sum(sizes[name] for name in names)) > room or not groups:
                groups.append(set())
                room = FILE_PARAMETERS
            groups[-1].update(names)
            room -= size
        pattern = "model.safetensors" if len(groups) == 1 else "model-{:05}-of-{:05}.safetensors"
        self.files = {pattern.format(number, len(groups)): group for number, group in enumerate(groups, 1)}

    def add(self, file: str, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            # Vectors cost nothing in float32, and a router's bias needs it.
            tensors[name] = (
                tensor.to(self.dtype) if tensor.ndim > 1 and tensor.is_floating_point() else tensor
            )
        marked = [name for name in tensors if name.startswith(UNCONVERTED)]
        stored = (
            self.form.revert({name.removeprefix(UNCONVERTED): tensors.pop(name) for name in marked}) | tensors
        )
        stored |= {name: self.carried[name][1]() for name in self.files[file] & self.carried.keys()}
        self.weight_map |= dict.fromkeys(stored, file)
        self.bytes += sum(tensor.nbytes for tensor in stored.values())
        save_file(
            {name: each.contiguous() for name, each in stored.items()}, self.folder / file, {"format": "pt"}
        )
        shutil.copymode(self.folder / "config.json", self.folder / file)  # safetensors writes it private

    def finish(self) -> None:
        if len(self.files) > 1:
            index = {"metadata": {"total_size": self.bytes}, "weight_map": self.weight_map}
            (self.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        self.publish()
