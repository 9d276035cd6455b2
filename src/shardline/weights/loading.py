"""Reads each rank's slices of a checkpoint, from memory-mapped files."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.quantizers import AutoHfQuantizer

from shardline.errors import UserError
from shardline.parallel.shards import Shard, shard_of
from shardline.weights.building import ModelParts, empty_model, model_config
from shardline.weights.formats import Format

WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors*"]
DEQUANTIZED = ("mxfp4", "fp8")  # the methods that transformers can undo as it loads


def model_folder(path: str, patterns: list[str] = WEIGHT_FILES) -> Path:
    """The folder itself, or a hub model's folder with these files downloaded."""
    return Path(path if Path(path).is_dir() else snapshot_download(path, allow_patterns=patterns))


def _weight_files(path: str) -> list[Path]:
    folder = model_folder(path)
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        raise UserError(f"{path} has no model.safetensors. Load it in transformers and save it again.")
    return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]


def quantization(config: Any) -> dict[str, Any]:
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    return dict(next(filter(None, found), {}))


class StoredModel:
    """A model's folder, read as `from_pretrained` would read it."""

    def __init__(self, path: str, classifier: bool = False) -> None:
        self.path, self.classifier, self.config = path, classifier, model_config(path)
        self.files: dict[str, Any] = {}
        for file in _weight_files(path):
            try:
                opened = safe_open(file, "pt")
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read {file}: {error}") from error
            self.files.update(dict.fromkeys(opened.keys(), opened))
        quantizer = None
        if settings := quantization(self.config):
            quantizer = AutoHfQuantizer.from_config(settings | {"dequantize": True}, pre_quantized=True)
        self.format = Format(empty_model(self.config, torch.float32, None, classifier), self.files, quantizer)
        names = defaultdict(list)
        for name, parameter in self.format.model.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        self.aliases = {name: group for group in names.values() for name in group}

    def tensor(self, key: str) -> Tensor:
        return self.files[key].get_tensor(key)

    @cached_property
    def head_apart(self) -> bool:
        """Whether the files hold a head of its own, though the config ties it to the embedding."""
        head = self.format.model.get_output_embeddings()
        name = next((name for name, each in self.format.model.named_modules() if each is head), "")
        recipes = [self.format.recipes.get(alias) for alias in self.aliases.get(f"{name}.weight", ())]
        keys = [next(iter(recipe.sources.values()))[0] for recipe in recipes if recipe]
        return len(keys) == 2 and not torch.equal(*map(self.tensor, keys))

    def untrained(self, loss_mask: Collection[str]) -> dict[str, tuple[int, Callable[[], Tensor]]]:
        """The stored tensors that make none of these, such as a tower's, with their sizes and readers."""
        made = {alias for name in loss_mask for alias in self.aliases.get(name, [name])}
        recipes = [recipe for name, recipe in self.format.recipes.items() if name not in made]
        keys = [key for recipe in recipes for keys in recipe.sources.values() for key in keys]
        # A layer for multi-token prediction is no part of transformers' model, but servers use it.
        keys += [key for key in self.format.foreign if "mtp" in key and not self.format.quantizer]
        return {
            key: (math.prod(self.files[key].get_slice(key).get_shape()), partial(self.tensor, key))
            for key in keys
        }

    def empty(self, dtype: torch.dtype, attention: str | None) -> ModelParts:
        parts = ModelParts(empty_model(self.config, dtype, attention, self.classifier))
        if self.head_apart:
            parts.head.weight = nn.Parameter(torch.empty_like(parts.head.weight))
        return parts

    def fill(
        self,
        tensors: dict[str, Tensor],
        optional: Collection[str] = (),
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        """Fills this rank's slices. `optional` ones that are absent become zero."""
        for name, tensor in tensors.items():
            beat()
            known = [each for each in (name, *self.aliases.get(name, ())) if each in self.format.recipes]
            heads = [each for each in (name, name.replace("score.", "classifier.")) if each in self.files]
            if known:
                self._fill(shard_of(known[0], tensor))
            elif heads:
                self._copy(shard_of(heads[0], tensor))
            elif name in optional:
                shard_of(name, tensor).tensor.zero_()
            else:
                raise UserError(f"The weights of {self.path} lack {name}. Is it the right kind of model?")

    def _fill(self, shard: Shard) -> None:
        if (pieces := self.format.pieces(shard)) is not None:
            for piece in pieces:
                self._copy(piece)
        elif shard.tensor.numel():
            try:
                whole = self.format.convert(self.format.recipes[shard.name], self.tensor)[shard.name]
            except (RuntimeError, ValueError, KeyError) as error:
                raise UserError(f"transformers cannot make {shard.name} of {self.path}: {error}") from error
            self._check_shape(shard, whole.shape)
            shard.tensor.copy_(whole[shard.slices])

    def _copy(self, shard: Shard) -> None:
        source = self.files[shard.name].get_slice(shard.name)
        self._check_shape(shard, source.get_shape())
        if shard.tensor.numel():
            shard.tensor.copy_(source[shard.slices] if shard.shape else self.tensor(shard.name))

    def _check_shape(self, shard: Shard, shape: Collection[int]) -> None:
        if tuple(shape) != shard.shape:
            raise UserError(f"{shard.name} in {self.path} has shape {list(shape)}, not {list(shard.shape)}.")
