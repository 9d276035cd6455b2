"""Keeps idle models in host memory, and brings each to the device for its phase."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardline.compat import private_api
from shardline.config.models import stays_on_device
from shardline.model.sharded import ShardedModel
from shardline.runtime.device import empty_cache, synchronize

HOST = torch.device("cpu")


class Offloader:
    """An offloaded model is made of ordinary host tensors, so checkpoints and the export work on it.

    Where the device is the CPU, a move is a copy: it saves nothing, but takes the same path.
    """

    def __init__(self, models: Iterable[ShardedModel], enabled: bool) -> None:
        owners = [model for model in models if not model.spec.shares_base_with]
        self.owners = {model.base: model for model in owners}
        movable = (
            each for each in owners if enabled and not stays_on_device(each.spec, each.config, each.mesh.size)
        )
        self.models = [model for model in movable if model.role not in model.config.memory.offload_layers]
        self.enabled = enabled
        self.present = list(self.models)
        self.seconds = {"offload": 0.0, "onload": 0.0}
        self.bytes = {"offload": 0, "onload": 0}
        self._vacate()

    @contextmanager
    def onloaded(self, model: ShardedModel, optimizer: bool = False, stay: bool = False) -> Iterator[None]:
        """The model is on the device, alone, within this block.

        With `stay`, its parameters remain until another model comes, which saves a round trip if none does.
        """
        model = self.owners.get(model.base, model)
        self._vacate(keep=model)
        if model not in self.models:
            yield
            return
        if model not in self.present:
            self._move_module(model, "onload")
            self.present.append(model)
        if optimizer:
            self._move_optimizer(model, "onload")
        yield  # after an error the job ends, and moving anything could only hide the cause
        if optimizer:
            self._move_optimizer(model, "offload")
        if not stay:
            self._vacate()

    def metrics(self) -> dict[str, float]:
        """This rank's time and bytes since the last call."""
        metrics: dict[str, float] = {}
        for way in self.bytes if self.enabled else ():
            metrics |= {f"timing_s/{way}": self.seconds[way], f"perf/{way}_bytes": self.bytes[way]}
            self.seconds[way], self.bytes[way] = 0.0, 0
        return metrics

    def _vacate(self, keep: ShardedModel | None = None) -> None:
        for model in [model for model in self.present if model is not keep]:
            self._move_module(model, "offload")
            if model.mesh.device != HOST:  # a checkpoint may have created the state beside the parameters
                self._move_optimizer(model, "offload")
            self.present.remove(model)

    def _move_module(self, model: ShardedModel, way: str) -> None:
        with self._timed(model, way):
            private_api.replace_tensors(
                model.module, lambda tensor: self._moved(tensor, model.mesh.device, way)
            )

    def _move_optimizer(self, model: ShardedModel, way: str) -> None:
        if model.optimizer is None or model.adapter:  # an adapter is small, and stays
            return
        fused = model.optimizer.defaults.get("fused")  # else the step count belongs on the host
        with self._timed(model, way):
            for state in model.optimizer.state.values():
                for name, tensor in state.items():
                    if name != "step" or fused:
                        state[name] = self._moved(tensor, model.mesh.device, way)

    def _moved(self, tensor: Tensor, device: torch.device, way: str) -> Tensor:
        target = HOST if way == "offload" else device
        if device != HOST and tensor.device == target:
            return tensor
        # A non-blocking copy to the host lands in pinned memory (`pin_out` in torch's `_to_copy`).
        moved = tensor.to(target, non_blocking=True, copy=True)
        if way == "offload":
            synchronize(device)  # FSDP2 reads the copy at once, to pad an uneven shard
        self.bytes[way] += (moved.to_local() if isinstance(moved, DTensor) else moved).nbytes
        return moved

    @contextmanager
    def _timed(self, model: ShardedModel, way: str) -> Iterator[None]:
        synchronize(model.mesh.device)
        start = time.perf_counter()
        yield
        synchronize(model.mesh.device)
        if way == "offload":
            empty_cache(model.mesh.device)  # SGLang's memory saver cannot use what torch has cached
        self.seconds[way] += time.perf_counter() - start
