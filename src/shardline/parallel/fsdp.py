"""FSDP2, set up so that gradients are summed in float32 over all ranks.

A unit is a set of modules whose weights FSDP2 gathers in one collective. Every group of neighbouring blocks
is a unit. Under expert parallelism, the experts of a block are a unit of their own, because they are sharded
over fewer ranks. The root unit holds everything else.
"""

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
    """Applies FSDP2 to a model, and controls its units.

    A model that has nothing to gather, cast, reduce or offload gets no units. The methods then do nothing.

    Args:
        root: The whole model.
        blocks: The transformer blocks on this rank, in the order in which they run.
        mesh: The ranks to shard over.
        dtype: The dtype to compute in.
        on_host: Whether the shards stay in host memory.
    """

    def __init__(
        self, root: nn.Module, blocks: Sequence[nn.Module], mesh: Mesh, dtype: torch.dtype, on_host: bool
    ) -> None:
        self.mesh = mesh
        self.units: list[Any] = []
        if not _needs_fsdp(root, mesh, dtype, on_host):
            return
        if _share_parameters(blocks):
            blocks = []  # All users of a weight must be in one unit, so the root takes every block.
        self._precision_policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        self._offload_policy = OffloadPolicy()
        if on_host:
            self._offload_policy = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda")

        block_groups = _group_blocks(blocks, mesh.config.min_group_parameters)
        units_by_group = [self._shard_block_group(group) for group in block_groups]
        # The embedding and the head are both in the root, because they may be tied.
        self.root = self._shard([root], mesh.weights)
        self._set_prefetching([[self.root], *units_by_group])

    def _shard_block_group(self, blocks: list[nn.Module]) -> list[Any]:
        """Returns the unit of these blocks, followed by the units of their experts."""
        expert_units = []
        if self.mesh.config.expert > 1:  # FSDP2 needs inner units to be made first.
            for experts in expert_modules(nn.ModuleList(blocks)).values():
                expert_units.append(self._shard([experts], self.mesh.experts))
        return [self._shard(blocks, self.mesh.weights), *expert_units]

    def _shard(self, modules: list[nn.Module], layout: DeviceMesh) -> Any:
        """Makes the modules one unit, and returns it."""
        num_shards = layout["shard"].size()
        num_replicas = layout["replicate"].size()

        def placement(parameter: nn.Parameter) -> Shard:
            # Experts are stacked as [experts, rows, columns]. There may be fewer experts than ranks, so their
            # matrices are split instead.
            if parameter.ndim == 3 and parameter.shape[1] % num_shards == 0:
                return Shard(1)
            return Shard(0)

        fully_shard(
            modules,
            mesh=layout["replicate", "shard"] if num_replicas > 1 else layout["shard"],
            shard_placement_fn=placement,
            mp_policy=self._precision_policy,
            offload_policy=self._offload_policy,
        )
        unit: Any = modules[0]
        unit.set_gradient_divide_factor(1.0)  # losses already divide by global counts
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum
        self.mesh.traffic.watch(unit, num_replicas)
        self.units.append(unit)
        return unit

    def _set_prefetching(self, units_by_group: list[list[Any]]) -> None:
        """Tells each group of units which neighbouring group to gather while it computes."""
        config = self.mesh.config
        for earlier, later in pairwise(units_by_group):
            if config.forward_prefetch:
                earlier[0].set_modules_to_forward_prefetch(later)
            if not config.backward_prefetch:
                for unit in {*earlier, *later}:  # A unit that names itself turns off FSDP2's default.
                    unit.set_modules_to_backward_prefetch([unit])
            elif len(earlier) > 1:  # The default looks one unit ahead, which may be only the experts.
                later[0].set_modules_to_backward_prefetch(earlier)

    @contextmanager
    def gathering(self, once: bool) -> Iterator[None]:
        """Wraps a pass over several micro-batches, and frees the gathered weights after it.

        With `once`, the weights stay gathered from the first micro-batch to the last.
        """
        for unit in self.units:
            unit.set_reshard_after_forward(not once and unit is not self.root, recurse=False)
        yield
        for unit in self.units:
            unit.reshard()

    def reduce_in_next_backward(self, reduce: bool) -> None:
        """Sets whether the next backward pass reduces the gradients and frees the gathered weights.

        If it does not, unsharded gradients accumulate on each rank, beside the gathered weights.
        """
        for unit in self.units:
            unit.set_requires_gradient_sync(reduce, recurse=False)
            unit.set_reshard_after_backward(reduce, recurse=False)

    @property
    def can_abandon_pass(self) -> bool:
        """Whether `abandon_pass` works. FSDP2 supports it from torch 2.13."""
        return not self.units or hasattr(FSDPModule, "reset_iter_state")

    def abandon_pass(self) -> None:
        """Resets FSDP2 after an error has interrupted a pass, so that the pass can be run again."""
        if self.units:
            self.root.reset_iter_state()
        for unit in self.units:
            private_api.drop_gathered_gradients(unit)


def _needs_fsdp(model: nn.Module, mesh: Mesh, dtype: torch.dtype, on_host: bool) -> bool:
    # This picks the first trainable parameter, or the first of all if the model is frozen.
    weight = max(model.parameters(), key=lambda parameter: parameter.requires_grad)
    num_replicas = mesh.weights.size(1)  # The axes are pipeline, replicate, shard and tensor.
    num_shards = mesh.weights.size(2)
    reduces_over_replicas = num_replicas > 1 and weight.requires_grad
    return num_shards > 1 or weight.dtype != dtype or on_host or reduces_over_replicas


def _share_parameters(blocks: Sequence[nn.Module]) -> bool:
    parameter_ids = [id(parameter) for block in blocks for parameter in block.parameters()]
    return len(parameter_ids) != len(set(parameter_ids))


def _group_blocks(blocks: Sequence[nn.Module], min_parameters: int) -> list[list[nn.Module]]:
    """Groups neighbouring blocks so that every group but the last has at least `min_parameters`."""
    groups: list[list[nn.Module]] = []
    group_parameters = 0
    for block in blocks:
        if not groups or group_parameters >= min_parameters:
            groups.append([])
            group_parameters = 0
        groups[-1].append(block)
        group_parameters += sum(parameter.numel() for parameter in block.parameters())
    return groups
