"""Maps the tensors of a checkpoint to those of a model, by transformers' own conversion rules.

A tensor's name in a checkpoint is called its *key* here, and its name in the model its *name*. Often the two
are equal, or differ by a renaming. But a Qwen3-MoE checkpoint, for example, has a matrix for each expert and
projection, whereas the model has one tensor for all of them:

    experts.0.gate_proj.weight, experts.0.up_proj.weight,
    experts.1.gate_proj.weight, experts.1.up_proj.weight, ...   ->   experts.gate_up_proj

Renamings, and stacks of experts like this one, can be undone with views (`pieces`), so each rank
reads only its own slices. Any other conversion runs on whole tensors (`CheckpointFormat.convert`).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from shardline.parallel.shards import Shard
from shardline.weights.building import stored_tensors


@dataclass(eq=False)
class Recipe:
    """How some tensors of a checkpoint make one or more tensors of the model."""

    # The name of the first tensor that it makes.
    name: str
    # transformers' `WeightConverter`, or None if the tensor is at most renamed.
    converter: Any
    # The keys of the checkpoint's tensors, by the converter's pattern that they match, or under None.
    sources: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))

    def source_keys(self) -> list[str]:
        return [key for keys in self.sources.values() for key in keys]


class CheckpointFormat:
    """A checkpoint's format: for each tensor of a model, the `Recipe` that makes it from the checkpoint.

    Args:
        model: A transformers model, which needs no weights.
        stored: The keys of the checkpoint. The default is those that `save_pretrained` would write.
        quantizer: transformers' quantizer, if the checkpoint has to be dequantized.
    """

    def __init__(self, model: Any, stored: Iterable[str] | None = None, quantizer: Any = None) -> None:
        self.model = model
        self.quantizer = quantizer
        self.recipes: dict[str, Recipe] = {}  # by the name in the model
        self.unexpected_keys: list[str] = []  # keys that the model has no tensor for
        if stored is None:
            stored = self.revert({name: tensor.to("meta") for name, tensor in stored_tensors(model).items()})

        rules = get_model_conversion_mapping(model, hf_quantizer=quantizer)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings: Any = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        converter_by_pattern: dict[str | None, Any] = {}
        for converter in converters:
            converter_by_pattern |= dict.fromkeys(converter.source_patterns, converter)

        state_dict = model.state_dict()
        for key in sorted(stored, key=dot_natural_key):  # expert 2 sorts before expert 10
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state_dict)
            if name in state_dict:
                self._add_source(name, key, pattern, converter_by_pattern.get(pattern))
            elif key in state_dict:  # it was saved in the model's own format
                self._add_source(key, key, pattern=None, converter=None)
            else:
                self.unexpected_keys.append(key)

    def _add_source(self, name: str, key: str, pattern: str | None, converter: Any) -> None:
        recipe = self.recipes.setdefault(name, Recipe(name, converter))
        recipe.sources[pattern].append(key)
        if recipe.converter:
            # A converter that splits a tensor makes several, and `name` is only the first.
            first_target, *other_targets = recipe.converter.target_patterns
            for target in other_targets:
                self.recipes[name.replace(first_target, target)] = recipe

    def pieces(self, shard: Shard) -> list[Shard] | None:
        """Cuts a shard of a model's tensor into views that are shards of the checkpoint's tensors.

        Returns None if views cannot express the conversion.
        """
        recipe = self.recipes[shard.name]
        if recipe.converter is None:
            key = recipe.sources[None][-1]  # if several keys are renamed to one name, the last counts
            return [Shard(key, shard.shape, shard.offsets, shard.tensor, shard.lora_factors)]
        if len(shard.shape) != 3 or not _only_stacks_experts(recipe.converter):
            return None
        patterns = [pattern for pattern in recipe.converter.source_patterns if pattern in recipe.sources]
        keys_by_projection = [recipe.sources[pattern] for pattern in patterns]
        num_experts = shard.shape[0]
        if any(len(keys) != num_experts for keys in keys_by_projection):
            return None
        return _split_experts(shard, keys_by_projection)

    def convert(self, recipe: Recipe, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Makes the whole tensors of a recipe. `read` returns the checkpoint's tensor for a key."""
        converter = deepcopy(recipe.converter)  # a converter holds the tensors that are added to it
        for pattern, keys in recipe.sources.items():
            for key in keys:
                converter.add_tensor(recipe.name, key, pattern, partial(read, key))
        results = converter.convert(recipe.name, self.model, self.model.config, self.quantizer)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def revert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Converts whole tensors of the model to those that `save_pretrained` would write."""
        return revert_weight_conversion(self.model, tensors)


def _only_stacks_experts(converter: Any) -> bool:
    """Whether a converter stacks the experts along dim 0, and then at most joins projections along dim 1."""
    first, *others = converter.operations
    if not isinstance(first, MergeModulelist) or first.dim != 0:
        return False
    return all(type(operation) is Concatenate and operation.dim == 1 for operation in others)


def _split_experts(shard: Shard, keys_by_projection: list[list[str]]) -> list[Shard]:
    """Cuts a shard of [experts, projections * rows, columns] into shards of [rows, columns] matrices."""
    _, total_rows, num_columns = shard.shape
    num_rows = total_rows // len(keys_by_projection)
    first_expert, first_row, first_column = shard.offsets
    pieces = []
    for local_expert in range(len(shard.tensor)):
        for projection, keys in enumerate(keys_by_projection):
            # The row of the shard at which this projection starts. It is negative if that lies earlier.
            start = projection * num_rows - first_row
            local_rows = slice(max(start, 0), max(start + num_rows, 0))
            tensor, update = shard.cut((local_expert, local_rows, slice(None)))
            if tensor.numel():
                key = keys[first_expert + local_expert]
                offsets = (max(-start, 0), first_column)
                pieces.append(Shard(key, (num_rows, num_columns), offsets, tensor, update))
    return pieces
