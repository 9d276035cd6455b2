"""Reads each rank's slices of a checkpoint from memory-mapped safetensors files."""

import json
import math
from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.quantizers import AutoHfQuantizer

from shardline.config.saved_folders import require_model
from shardline.errors import UserError
from shardline.parallel.shards import Shard, shard_of
from shardline.weights.building import ModelParts, empty_model, model_config, parameter_aliases
from shardline.weights.formats import CheckpointFormat

WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors*"]
DEQUANTIZED = ("mxfp4", "fp8")  # the quantization methods that transformers can undo while it loads


def model_folder(path: str, patterns: list[str] = WEIGHT_FILES) -> Path:
    """Returns a model's local folder. For a hub model, it first downloads the files that match."""
    if Path(path).is_dir():
        return Path(path)
    return Path(snapshot_download(path, allow_patterns=patterns))


def _weight_files(path: str) -> list[Path]:
    folder = model_folder(path)
    single_file = folder / "model.safetensors"
    if single_file.exists():
        return [single_file]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        require_model(path)
        raise UserError(f"{path} has no model.safetensors. Load it in transformers and save it again.")
    file_names = set(json.loads(index.read_text())["weight_map"].values())
    return [folder / name for name in sorted(file_names)]


def _open_weight_files(path: str) -> dict[str, Any]:
    """Returns the open file that holds each tensor, by the tensor's key."""
    files: dict[str, Any] = {}
    for file in _weight_files(path):
        try:
            handle = safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {file}: {error}") from error
        files.update(dict.fromkeys(handle.keys(), handle))
    return files


def quantization(config: Any) -> dict[str, Any]:
    """Returns a checkpoint's quantization settings, which are empty if it is not quantized."""
    for section in (config, config.get_text_config()):
        settings = getattr(section, "quantization_config", None)
        if settings:
            return dict(settings)
    return {}


class StoredModel:
    """A checkpoint, read as `from_pretrained` would read it, but one slice at a time.

    As in `formats.py`, a tensor has a *key* in the checkpoint and a *name* in the model.

    Example:

        stored = StoredModel("Qwen/Qwen3-0.6B")
        model = stored.empty(torch.float32, attention=None).model
        materialize(model, device)          # shard the model first, to load only this rank's slices
        stored.fill(stored_tensors(model))
    """

    def __init__(self, path: str, classifier: bool = False) -> None:
        self.path = path
        self.classifier = classifier
        self.config = model_config(path)
        self.files = _open_weight_files(path)

        quantizer = None
        settings = quantization(self.config)
        if settings:
            quantizer = AutoHfQuantizer.from_config(settings | {"dequantize": True}, pre_quantized=True)
        model = empty_model(self.config, torch.float32, None, classifier)
        self.format = CheckpointFormat(model, self.files, quantizer)

        # For each parameter's name, all names of that parameter. The files may hold a tied one under any.
        self.aliases: dict[str, list[str]] = {}
        for names in parameter_aliases(model):
            self.aliases |= dict.fromkeys(names, names)

    def tensor(self, key: str) -> Tensor:
        """Reads a whole tensor of the checkpoint."""
        return self.files[key].get_tensor(key)

    @cached_property
    def has_untied_head(self) -> bool:
        """Whether the files hold a head that differs from the embedding, although the config ties them."""
        model = self.format.model
        head = model.get_output_embeddings()
        head_name = next((name for name, module in model.named_modules() if module is head), "")
        keys = []
        for name in self.aliases.get(f"{head_name}.weight", ()):
            if name in self.format.recipes:
                keys.append(self.format.recipes[name].source_keys()[0])
        return len(keys) == 2 and not torch.equal(self.tensor(keys[0]), self.tensor(keys[1]))

    def untrained(self, trained_names: Collection[str]) -> dict[str, tuple[int, Callable[[], Tensor]]]:
        """Finds the checkpoint's tensors that an export must copy unchanged, such as a vision tower's.

        Returns, by key, each tensor's number of elements and a function that reads it.
        """
        trained: set[str] = set()
        for name in trained_names:
            trained.update(self.aliases.get(name, [name]))
        keys = []
        for name, recipe in self.format.recipes.items():
            if name not in trained:
                keys += recipe.source_keys()
        if not self.format.quantizer:
            # transformers' models have no layer for multi-token prediction, but inference servers use it.
            keys += [key for key in self.format.unexpected_keys if "mtp" in key]
        return {key: (self._numel(key), partial(self.tensor, key)) for key in keys}

    def _numel(self, key: str) -> int:
        return math.prod(self.files[key].get_slice(key).get_shape())

    def empty(self, dtype: torch.dtype, attention: str | None, vision: bool = False) -> ModelParts:
        """Builds the model on the meta device. It has its vision tower only with `vision`."""
        parts = ModelParts(empty_model(self.config, dtype, attention, self.classifier), vision)
        if self.has_untied_head:  # untie the head from the embedding
            parts.head.weight = nn.Parameter(torch.empty_like(parts.head.weight))
        return parts

    def fill(
        self,
        tensors: dict[str, Tensor],
        optional: Collection[str] = (),
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        """Copies the checkpoint's values into this rank's slices of the tensors.

        Args:
            tensors: Plain tensors or DTensors, by their name in the model.
            optional: The names of tensors that are set to zero if the checkpoint lacks them.
            beat: Called before each tensor, to tell the watchdog that the rank is making progress.
        """
        for name, tensor in tensors.items():
            beat()
            recipe_name = _first_in(self.format.recipes, name, *self.aliases.get(name, ()))
            # A value head is no part of the language model, so it has no recipe. GPT-2 calls it "classifier".
            head_key = _first_in(self.files, name, name.replace("score.", "classifier."))
            if recipe_name is not None:
                self._fill_by_recipe(shard_of(recipe_name, tensor))
            elif head_key is not None:
                self._copy_slice(shard_of(head_key, tensor))
            elif name in optional:
                shard_of(name, tensor).tensor.zero_()
            else:
                raise UserError(f"The weights of {self.path} lack {name}. Is it the right kind of model?")

    def _fill_by_recipe(self, shard: Shard) -> None:
        pieces = self.format.pieces(shard)
        if pieces is not None:
            for piece in pieces:
                self._copy_slice(piece)
        elif shard.tensor.numel():
            try:
                whole = self.format.convert(self.format.recipes[shard.name], self.tensor)[shard.name]
            except (RuntimeError, ValueError, KeyError) as error:
                raise UserError(
                    f"transformers cannot make {shard.name} from the weights of {self.path}: {error}"
                ) from error
            self._check_shape(shard, whole.shape)
            shard.tensor.copy_(whole[shard.slices])

    def _copy_slice(self, shard: Shard) -> None:
        """Fills a shard whose name is a key of the checkpoint."""
        source = self.files[shard.name].get_slice(shard.name)
        self._check_shape(shard, source.get_shape())
        if not shard.shape:  # a scalar cannot be sliced
            shard.tensor.copy_(self.tensor(shard.name))
        elif shard.tensor.numel():
            shard.tensor.copy_(source[shard.slices])

    def _check_shape(self, shard: Shard, shape: Collection[int]) -> None:
        if tuple(shape) != shard.shape:
            raise UserError(
                f"{shard.name} in {self.path} has shape {list(shape)}, not {list(shard.shape)}. "
                "Check that config.json belongs to these weights."
            )


def _first_in(container: Collection[str], *names: str) -> str | None:
    return next((name for name in names if name in container), None)
