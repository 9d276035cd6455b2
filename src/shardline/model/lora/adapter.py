"""LoRA on any layout: a role's low-rank updates to a frozen body.

Factors are float32 and split like the weights that they change over tensor and expert ranks. FSDP2 never sees
them: the other ranks hold copies, and add up their gradients once per update.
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
from shardline.model.base import NEW_HEAD, BaseModel
from shardline.model.lora.peft_format import DOWN, UP, Target, adapter_plan
from shardline.parallel.collectives import ALONE, Group
from shardline.parallel.shards import Shard, local, shard_of
from shardline.parallel.tensor import planned_styles, split
from shardline.weights.building import ModelParts, empty_model, materialize
from shardline.weights.loading import StoredModel


class Factors(nn.Module):
    def __init__(self, target: Target, rank: int, scale: float) -> None:
        super().__init__()
        self.target, self.scale, self.summed_over = target, scale, ALONE
        self.down = nn.Parameter(torch.empty(*target.experts, rank, target.inputs, device="meta"))
        self.up = nn.Parameter(torch.empty(*target.experts, target.outputs, rank, device="meta"))

    def matrices(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return local(self.down).to(dtype), (self.scale * local(self.up)).to(dtype)

    def add_to(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        down, up = self.matrices(x.dtype)
        narrow = F.linear(x, down)
        return layer(x) + F.linear(self.summed_over.sum(narrow) if self.summed_over.size > 1 else narrow, up)

    @torch.no_grad()
    def update_of(self, shard: Shard) -> tuple[Tensor, Tensor]:
        """The rows of one factor and the columns of the other that make this piece's update."""
        down, up = self.matrices(torch.float32)
        *experts, ins_or_outs, outs_or_ins = shard.slices
        outputs, inputs = (outs_or_ins, ins_or_outs) if self.target.transposed else (ins_or_outs, outs_or_ins)

        def part(factor: Tensor, whole: Tensor, wanted: tuple[slice | None, ...]) -> Tensor:
            pairs = zip(wanted, shard_of("", whole).offsets, strict=True)
            return factor[tuple(slice(s.start - at, s.stop - at) if s else slice(None) for s, at in pairs)]

        down, up = (
            part(down, self.down, (*experts, None, inputs)),
            part(up, self.up, (*experts, outputs, None)),
        )
        return (down.mT, up.mT) if self.target.transposed else (up, down)


class Adapter(nn.Module):
    def __init__(self, spec: ModelSpec, base: BaseModel, seed: int) -> None:
        super().__init__()
        assert spec.adapter
        self.base, mesh, held = base, base.mesh, base.tensors()
        plan = self.plan = adapter_plan(spec, ModelParts(empty_model(base.hf_config, torch.float32, None)))
        scale = plan.alpha / plan.rank
        self.factors = {
            name: Factors(each, plan.rank, scale) for name, each in plan.targets.items() if name in held
        }
        if mesh.any(not self.factors):
            raise UserError(
                f"{spec.role}.lora.targets leave a pipeline stage nothing to train. Name more layers."
            )
        self.layers = nn.ModuleList(self.factors.values())
        self.score: Any = (
            base.value_head("meta") if spec.head == "values" and base.module.stage.last else None
        )
        self.partial_gradients = self._lay_out()
        materialize(self, mesh.device)
        self.requires_grad_(spec.optimizer is not None)

        given = plan.from_peft(spec.adapter.path) if spec.adapter.path else {}
        for name, parameter in self.tensors().items():
            shard = shard_of(name, parameter)
            whole = given[name] if name in given else _first_values(shard, f"{seed} {spec.role} {name}")
            shard.tensor.copy_(whole[shard.slices])
        if self.score:
            StoredModel(spec.path).fill(dict(self.score.named_parameters("score")), NEW_HEAD)

    def _lay_out(self) -> list[tuple[Group, list[str]]]:
        """Splits the factors. Returns the groups of ranks, each with the gradients that it must add up."""
        mesh, parts = self.base.mesh, self.base.parts
        styles = planned_styles(parts.backbone) if mesh.tensor.size > 1 else {}
        dense, routed, tensor = [*NEW_HEAD] * bool(self.score), list[str](), list[str]()
        for name, factors in self.factors.items():
            both, style = [name + DOWN, name + UP], styles.get(name[len(parts.prefix) + 1 : -len(".weight")])
            (routed if factors.target.experts else dense).extend(both)
            if factors.target.experts:
                if axes := tuple(axis for axis in ("expert", "tensor") if mesh.experts[axis].size() > 1):
                    split(factors, "down", 0, mesh.experts[axes])
                    split(factors, "up", 0, mesh.experts[axes])
            elif style == "colwise":
                split(factors, "up", 0, mesh.weights["tensor"])
                tensor.append(name + DOWN)
            elif style == "rowwise":
                split(factors, "down", 1, mesh.weights["tensor"])
                factors.summed_over = mesh.tensor
            elif name in self.base.tensor_partial:
                tensor += both
        copies = [(Group.along(mesh.experts, axis, mesh.traffic), routed) for axis in ("shard", "replicate")]
        return [(mesh.data, dense), (mesh.sequence, dense), *copies, (mesh.tensor, tensor)]

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = dict(self.score.named_parameters("score")) if self.score else {}
        for name, factors in self.factors.items():
            tensors |= {name + DOWN: factors.down, name + UP: factors.up}
        return tensors

    def merged(self, shards: list[Shard]) -> list[Shard]:
        """The body's shards with their updates, which whoever reads them adds slice by slice."""
        return [
            replace(shard, update=self.factors[shard.name].update_of(shard))
            if shard.name in self.factors
            else shard
            for shard in shards
        ]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this block the body computes with this adapter."""
        with ExitStack() as stack:
            for name, factors in self.factors.items():
                owner, _, key = name.rpartition(".")
                if factors.target.experts:
                    self.base.dispatchers[owner].factors[key] = factors
                    stack.callback(self.base.dispatchers[owner].factors.clear)
                else:
                    layer = self.base.parts.model.get_submodule(owner)
                    stack.callback(setattr, layer, "forward", layer.forward)
                    vars(layer)["adaptation"] = factors, layer.forward
                    layer.forward = MethodType(_adapted, layer)
            yield


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """A method, since torch.compile knows a partial by its identity, and would start anew for each layer."""
    factors, plain = layer.adaptation
    return factors.add_to(plain, x)


def _first_values(shard: Shard, key: str) -> Tensor:
    """As in PEFT: the first factor starts like a linear layer, and the second at zero."""
    if not shard.name.endswith(DOWN):
        return torch.zeros(()).expand(shard.shape)
    bound, generator = shard.shape[-1] ** -0.5, torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return torch.empty(shard.shape).uniform_(-bound, bound, generator=generator)
