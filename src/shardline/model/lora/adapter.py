"""Holds one role's LoRA factors and applies them to a frozen base model, on any parallel layout.

The factors are float32. They are split over tensor and expert ranks like the weights that they change. FSDP2
never sees them: all other ranks hold copies, and sum their gradients once per update.

Several roles can share one base model, because an adapter changes it only inside `Adapter.applied`:

    with actor_adapter.applied():
        ...  # the base model computes as the actor
    ...      # here it computes as the reference
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardline.config.models import ModelSpec
from shardline.errors import UserError
from shardline.model.base import VALUE_HEAD_NAMES, BaseModel
from shardline.model.lora.peft_format import SavedAdapter, adapter_plan
from shardline.model.lora.plan import DOWN_SUFFIX, UP_SUFFIX
from shardline.model.lora.targets import Target, layer_name
from shardline.parallel.collectives import ALONE, Group
from shardline.parallel.shards import Shard, local, shard_of
from shardline.parallel.tensor import planned_styles, split
from shardline.text import warn_rank0
from shardline.weights.building import ModelParts, empty_model, materialize
from shardline.weights.loading import StoredModel


class LoraFactors(nn.Module):
    """The two factors that add `scale * up @ down` to one weight."""

    def __init__(self, target: Target, rank: int, scale: float) -> None:
        super().__init__()
        self.target = target
        self.scale = scale
        # In a row-parallel layer, each rank of this group computes a partial sum of `x @ down.T`.
        self.reduce_group = ALONE
        experts = [target.num_experts] if target.num_experts else []
        self.down = nn.Parameter(torch.empty(*experts, rank, target.in_features, device="meta"))
        self.up = nn.Parameter(torch.empty(*experts, target.out_features, rank, device="meta"))

    def matrices(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns this rank's slices of `down` and of `scale * up`."""
        down = local(self.down).to(dtype)
        up = (self.scale * local(self.up)).to(dtype)
        return down, up

    def adapt(self, base_forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Returns a linear layer's output with the low-rank update added."""
        down, up = self.matrices(x.dtype)
        low_rank = F.linear(x, down)  # [..., rank]
        output = base_forward(x)
        if self.reduce_group.size > 1:
            low_rank = self.reduce_group.all_reduce(low_rank)
        return output + F.linear(low_rank, up)

    @torch.no_grad()
    def update_for(self, shard: Shard) -> tuple[Tensor, Tensor]:
        """Returns two matrices whose product is the update of this shard of the weight."""
        *experts, rows, columns = shard.slices
        inputs = rows if self.target.transposed else columns
        outputs = columns if self.target.transposed else rows

        down, up = self.matrices(torch.float32)
        down = down[_local_index(self.down, (*experts, None, inputs))]  # [..., rank, shard's inputs]
        up = up[_local_index(self.up, (*experts, outputs, None))]  # [..., shard's outputs, rank]
        if self.target.transposed:
            return down.mT, up.mT
        return up, down


def _local_index(parameter: Tensor, index: tuple[slice | None, ...]) -> tuple[slice, ...]:
    """Turns slices of a whole parameter into slices of this rank's part. None selects a whole dimension."""
    offsets = shard_of("", parameter).offsets
    return tuple(
        slice(None) if span is None else slice(span.start - offset, span.stop - offset)
        for span, offset in zip(index, offsets, strict=True)
    )


class Adapter(nn.Module):
    """The trained part of a role that uses LoRA: this pipeline stage's factors, and a critic's value head."""

    def __init__(self, spec: ModelSpec, base: BaseModel, seed: int) -> None:
        super().__init__()
        self.base = base
        # The plan covers the whole model, of which `base` may hold only one pipeline stage.
        whole_model = ModelParts(empty_model(base.hf_config, torch.float32, None))
        self.plan = adapter_plan(spec, whole_model)

        stage_weights = base.tensors()
        self.factors = {
            name: LoraFactors(target, self.plan.rank_of(name), self.plan.scale_of(name))
            for name, target in self.plan.targets.items()
            if name in stage_weights
        }
        if base.mesh.any(not self.factors):
            raise UserError(
                f"{spec.role}.lora.targets leave a pipeline stage nothing to train. Name more layers."
            )
        self.layers = nn.ModuleList(self.factors.values())  # registers the factors as submodules
        has_value_head = spec.head == "values" and base.module.stage.is_last
        self.score: Any = base.value_head(spec) if has_value_head else None

        # Each group of ranks is paired with the names of the tensors whose gradients it must sum.
        self.partial_gradients = self._parallelize()
        materialize(self, base.mesh.device)
        self.requires_grad_(spec.optimizer is not None)
        self._initialize(spec, whole_model, seed)

    def _parallelize(self) -> list[tuple[Group, list[str]]]:
        """Splits the factors like their weights, and returns which gradients each group must sum."""
        mesh = self.base.mesh
        parts = self.base.parts
        styles = planned_styles(parts.backbone) if mesh.tensor.size > 1 else {}

        dense_names = [name for name, _ in self.score.named_parameters("score")] if self.score else []
        expert_names: list[str] = []
        tensor_partial_names: list[str] = []  # each tensor rank computes a part of these gradients
        for name, factors in self.factors.items():
            factor_names = [name + DOWN_SUFFIX, name + UP_SUFFIX]
            if factors.target.num_experts:
                expert_names += factor_names
                self._split_by_expert(factors)
                continue

            dense_names += factor_names
            style = styles.get(layer_name(name).removeprefix(f"{parts.backbone_name}."))
            if style == "colwise":  # The outputs are split, so each rank sees only part of `down`'s effect.
                split(factors, "up", 0, mesh.weights["tensor"])
                tensor_partial_names.append(name + DOWN_SUFFIX)
            elif style == "rowwise":  # `up` comes after the sum, so each rank has its whole gradient.
                split(factors, "down", 1, mesh.weights["tensor"])
                factors.reduce_group = mesh.tensor
            elif name in self.base.partial_gradient_names:
                tensor_partial_names += factor_names

        return [
            (mesh.data, dense_names),
            (mesh.sequence, dense_names),
            (Group.along(mesh.experts, "shard", mesh.traffic), expert_names),
            (Group.along(mesh.experts, "replicate", mesh.traffic), expert_names),
            (mesh.tensor, tensor_partial_names),
        ]

    def _split_by_expert(self, factors: LoraFactors) -> None:
        expert_mesh = self.base.mesh.experts
        axes = tuple(axis for axis in ("expert", "tensor") if expert_mesh[axis].size() > 1)
        if axes:
            split(factors, "down", 0, expert_mesh[axes])
            split(factors, "up", 0, expert_mesh[axes])

    def _initialize(self, spec: ModelSpec, whole_model: ModelParts, seed: int) -> None:
        """Fills this rank's slices from the saved adapter or from the seed, alike on every layout."""
        assert spec.adapter
        saved_factors = {}
        if spec.adapter.path:
            saved = SavedAdapter(spec.adapter.path, whole_model)
            saved_factors = saved.read_factors()
            if spec.optimizer and saved.config.fields.get("lora_dropout"):
                warn_rank0(
                    f"The adapter {spec.adapter.path} sets lora_dropout, but it is trained without dropout, "
                    "so that the policy that is updated is the policy that sampled."
                )

        for name, parameter in self.tensors().items():
            shard = shard_of(name, parameter)
            if name in saved_factors:
                values = saved_factors[name]
            else:
                values = _initial_values(shard, seed_text=f"{seed} {spec.role} {name}")
            shard.tensor.copy_(values[shard.slices])
        if self.score:
            StoredModel(spec.path).fill(dict(self.score.named_parameters("score")), VALUE_HEAD_NAMES)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the parameters under the names that checkpoints use."""
        tensors: dict[str, Tensor] = {}
        if self.score:
            tensors.update(self.score.named_parameters("score"))
        for name, factors in self.factors.items():
            tensors[name + DOWN_SUFFIX] = factors.down
            tensors[name + UP_SUFFIX] = factors.up
        return tensors

    def merged(self, shards: list[Shard]) -> list[Shard]:
        """Attaches the updates to the base model's shards. A reader adds them in, one slice at a time."""
        merged_shards = []
        for shard in shards:
            if shard.name in self.factors:
                shard = replace(shard, lora_factors=self.factors[shard.name].update_for(shard))
            merged_shards.append(shard)
        return merged_shards

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Makes the base model compute with this adapter until the block ends."""
        with ExitStack() as undo:
            for name, factors in self.factors.items():
                module_name, _, parameter_name = name.rpartition(".")
                if factors.target.num_experts:
                    dispatcher = self.base.dispatchers[module_name]
                    dispatcher.factors[parameter_name] = factors
                    undo.callback(dispatcher.factors.clear)
                else:
                    layer = self.base.parts.model.get_submodule(module_name)
                    undo.callback(setattr, layer, "forward", layer.forward)
                    vars(layer)["adaptation"] = (factors, layer.forward)
                    layer.forward = MethodType(_adapted_forward, layer)
            yield


def _adapted_forward(layer: Any, x: Tensor) -> Tensor:
    """Replaces a linear layer's forward method.

    This is a method rather than a `partial`, because torch.compile recognises a `partial` by its identity and
    would compile again for each layer.
    """
    factors, base_forward = layer.adaptation
    return factors.adapt(base_forward, x)


def _initial_values(shard: Shard, seed_text: str) -> Tensor:
    """Returns a whole new tensor. As in PEFT, `down` starts like a linear layer, and the rest at zero."""
    if not shard.name.endswith(DOWN_SUFFIX):
        return torch.zeros(()).expand(shard.shape)
    bound = shard.shape[-1] ** -0.5
    generator = torch.Generator().manual_seed(zlib.crc32(seed_text.encode()))
    return torch.empty(shard.shape).uniform_(-bound, bound, generator=generator)
