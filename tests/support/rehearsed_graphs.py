"""CUDA graphs on a CPU: a replay runs the captured operators on the captured tensors, and no Python."""

from contextlib import ExitStack
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
READ_ON_THE_HOST = {
    aten._local_scalar_dense.default,
    aten.nonzero.default,
    aten.bincount.default,
    aten.item.default,
}
_forbidding = ExitStack()


def _refuse(*_):
    raise RuntimeError("called a synchronizing CUDA operation")


class _NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _refuse() if function in READ_ON_THE_HOST else function(*args, **(kwargs or {}))


def forbid_waiting(mode):
    """`torch.cuda.set_sync_debug_mode`."""
    _forbidding.close()
    if mode == "error":
        _forbidding.enter_context(_NoWaiting())
        _forbidding.enter_context(mock.patch.object(torch.Tensor, "tolist", _refuse))


def as_one_kernel(compiled_function):
    """A real graph captures the kernels of compiled code. This one cannot, so it records the call."""

    def call(*args, **kwargs):
        mode = _get_current_dispatch_mode()
        with _disable_current_modes():
            result = compiled_function(*args, **kwargs)
        if isinstance(mode, RehearsedGraph):
            mode.calls.append((compiled_function, args, kwargs, tree_leaves(result)))
        return result

    return call


class RehearsedGraph(_NoWaiting):
    replays = 0

    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.overwritten = [], []
        self.__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = super().__torch_dispatch__(function, types, args, kwargs)
        self.calls.append((function, args, kwargs or {}, tree_leaves(result)))
        return result

    def capture_end(self):
        """A capture computes nothing."""
        self.__exit__(None, None, None)
        while self.overwritten:
            tensor, before = self.overwritten.pop()
            tensor.copy_(before)

    def replay(self):
        RehearsedGraph.replays += 1
        fresh = {}
        for function, args, kwargs, captured in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: fresh.get(id(x), x), (args, kwargs))
            fresh.update(zip(map(id, captured), tree_leaves(function(*args, **kwargs)), strict=True))
