"""Keeps idle models in host memory, so that one model at a time has the device."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardline.compat import private_api
from shardline.model.sharded import ShardedModel
from shardline.runtime.device import empty_cache, synchronize

HOST = torch.device("cpu")

Direction = Literal["offload", "onload"]


class Offloader:
    """Moves models between the device and the host. If it is not `enabled`, its methods do nothing.

    An offloaded model consists of ordinary host tensors, so it can still be saved and exported. If the
    device is the CPU, a move is a copy. That saves no memory, but it runs the same code as on a GPU.
    The models whose roles are in `resident` are never moved.
    """

    def __init__(self, models: Iterable[ShardedModel], enabled: bool, resident: Collection[str] = ()) -> None:
        self.enabled = enabled
        # With LoRA, several roles share one base model. Moving any of them moves the role that owns it.
        self.owners = {model.base: model for model in models if not model.spec.shares_base_with}
        self.movable = [model for model in self.owners.values() if enabled and model.role not in resident]
        self.on_device = list(self.movable)
        self.optimizers_on_device: list[ShardedModel] = []
        self.seconds = {"offload": 0.0, "onload": 0.0}
        self.bytes = {"offload": 0, "onload": 0}
        self.offload_all()

    def onload(self, model: ShardedModel, optimizer: bool = False) -> None:
        """Offloads all other models, and moves this one to the device.

        Its optimizer state goes to the device if `optimizer` is set, and to the host otherwise.
        """
        owner = self.owners[model.base]
        for other in [other for other in self.on_device if other is not owner]:
            self.offload(other)
        if owner not in self.movable:
            return
        if owner not in self.on_device:
            self._move_module(owner, "onload")
            self.on_device.append(owner)
        if not optimizer:
            self.offload_optimizer(owner)
        elif owner not in self.optimizers_on_device:
            self._move_optimizer(owner, "onload")
            self.optimizers_on_device.append(owner)

    def offload(self, model: ShardedModel) -> None:
        """Moves the model's weights, gradients and optimizer state to the host."""
        owner = self.owners[model.base]
        if owner not in self.on_device:
            return
        self.offload_optimizer(owner)
        self._move_module(owner, "offload")
        self.on_device.remove(owner)
        # Saving a checkpoint may have created state on the device, which `optimizers_on_device` omits.
        if owner.mesh.device != HOST:
            self._move_optimizer(owner, "offload")

    def offload_optimizer(self, model: ShardedModel) -> None:
        owner = self.owners[model.base]
        if owner in self.optimizers_on_device:
            self._move_optimizer(owner, "offload")
            self.optimizers_on_device.remove(owner)

    def offload_all(self) -> None:
        for model in list(self.on_device):
            self.offload(model)

    def metrics(self) -> dict[str, float]:
        """Returns this rank's time and bytes since the last call."""
        metrics: dict[str, float] = {}
        if self.enabled:
            for direction in self.bytes:
                metrics[f"timing_s/{direction}"] = self.seconds[direction]
                metrics[f"perf/{direction}_bytes"] = self.bytes[direction]
                self.seconds[direction] = 0.0
                self.bytes[direction] = 0
        return metrics

    def _move_module(self, model: ShardedModel, direction: Direction) -> None:
        device = model.mesh.device
        with self._timed(device, direction):
            private_api.replace_tensors(model.module, lambda tensor: self._move(tensor, device, direction))

    def _move_optimizer(self, model: ShardedModel, direction: Direction) -> None:
        if model.optimizer is None or model.adapter:  # An adapter's state is small, and stays on the device.
            return
        with self._timed(model.mesh.device, direction):
            for state in model.optimizer.state.values():
                for name, tensor in state.items():  # Fused AdamW keeps its step count on the device too.
                    state[name] = self._move(tensor, model.mesh.device, direction)

    def _move(self, tensor: Tensor, device: torch.device, direction: Direction) -> Tensor:
        target = HOST if direction == "offload" else device
        if device != HOST and tensor.device == target:
            return tensor
        # A non-blocking copy to the host lands in pinned memory (`pin_out` in torch's `_to_copy`).
        moved = tensor.to(target, non_blocking=True, copy=True)
        if direction == "offload":
            synchronize(device)  # FSDP2 reads the copy at once, to pad an uneven shard.
        self.bytes[direction] += (moved.to_local() if isinstance(moved, DTensor) else moved).nbytes
        return moved

    @contextmanager
    def _timed(self, device: torch.device, direction: Direction) -> Iterator[None]:
        synchronize(device)
        start = time.perf_counter()
        yield
        synchronize(device)
        if direction == "offload":
            empty_cache(device)  # The engine cannot use memory that torch's allocator has cached.
        self.seconds[direction] += time.perf_counter() - start
