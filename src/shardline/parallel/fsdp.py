"""FSDP2, set up so that gradients are summed in float32 over all ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard

from shardline.compat import private_api
from shardline.parallel.expert import expert_modules
from shardline.parallel.mesh import Mesh


class FSDPUnits:
    """One model's FSDP2 units. It has none where there is nothing to gather, cast, reduce or offload."""

    def __init__(
        self, root: nn.Module, blocks: Sequence[nn.Module], mesh: Mesh, dtype: torch.dtype, on_host: bool
    ) -> None:
        self.mesh = mesh
        self.units: list[Any] = []
        weight = max(root.parameters(), key=lambda parameter: parameter.requires_grad)
        owners = [id(parameter) for block in blocks for parameter in block.parameters()]
        blocks = blocks if len(owners) == len(set(owners)) else []  # a shared weight needs one unit
        replicas, shards = mesh.weights.size(1), mesh.weights.size(2)
        if not (shards > 1 or weight.dtype != dtype or on_host or (replicas > 1 and weight.requires_grad)):
            return
        self.options: dict[str, Any] = {
            "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(mesh.device.type == "cuda") if on_host else OffloadPolicy(),
        }
        layers = []
        for group in _neighbours(blocks, mesh.config.min_group_parameters):
            apart = expert_modules(nn.ModuleList(group)) if mesh.config.expert > 1 else {}
            experts = [self._shard([module], mesh.experts) for module in apart.values()]
            layers.append([self._shard(group, mesh.weights), *experts])
        self.root = self._shard([root], mesh.weights)  # embedding and head together: they may be tied

        for earlier, later in pairwise([[self.root], *layers]):
            if mesh.config.forward_prefetch:
                earlier[0].set_modules_to_forward_prefetch(later)
            if not mesh.config.backward_prefetch:
                for unit in {*earlier, *later}:  # naming itself turns off FSDP2's default
                    unit.set_modules_to_backward_prefetch([unit])
            elif len(earlier) > 1:  # the default looks one unit ahead, which is only half a block
                later[0].set_modules_to_backward_prefetch(earlier)

    def _shard(self, modules: list[nn.Module], layout: DeviceMesh) -> Any:
        shards = layout["shard"].size()

        def placement(parameter: nn.Parameter) -> Shard:
            # There may be fewer experts than ranks, so their matrices are cut instead.
            return Shard(1 if parameter.ndim == 3 and parameter.shape[1] % shards == 0 else 0)

        ranks = layout["replicate", "shard"] if layout["replicate"].size() > 1 else layout["shard"]
        fully_shard(modules, mesh=ranks, shard_placement_fn=placement, **self.options)
        unit: Any = modules[0]
        unit.set_gradient_divide_factor(1.0)  # losses already divide by global counts
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum
        self.mesh.traffic.watch(unit, layout["replicate"].size())
        self.units.append(unit)
        return unit

    @contextmanager
    def gathering(self, once: bool) -> Iterator[None]:
        """Around a pass. With `once`, weights stay gathered from its first micro-batch to its last."""
        for unit in self.units:
            unit.set_reshard_after_forward(not once and unit is not self.root, recurse=False)
        yield
        for unit in self.units:
            unit.reshard()

    def reduce_in_next_backward(self, reduce: bool) -> None:
        """If not, whole gradients add up on each rank, beside the gathered weights."""
        for unit in self.units:
            unit.set_requires_gradient_sync(reduce, recurse=False)
            unit.set_reshard_after_backward(reduce, recurse=False)

    @property
    def can_abandon_pass(self) -> bool:
        return not self.units or hasattr(FSDPModule, "reset_iter_state")  # from torch 2.13

    def abandon_pass(self) -> None:
        """Forgets a pass that an error broke off."""
        if self.units:
            self.root.reset_iter_state()
        for unit in self.units:
            private_api.drop_gathered_gradients(unit)


def _neighbours(blocks: Sequence[nn.Module], least: int) -> list[list[nn.Module]]:
    """Runs of blocks that hold at least `least` parameters each, but for the last."""
    groups: list[list[nn.Module]] = []
    size = least
    for block in blocks:
        if size >= least:
            groups, size = [*groups, []], 0
        groups[-1].append(block)
        size += sum(parameter.numel() for parameter in block.parameters())
    return groups
