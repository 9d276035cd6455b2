"""Replays the decode step as a CUDA graph, which saves about a thousand kernel launches per token."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache

import torch


class Graphs:
    """Captures one CUDA graph for each shape of the decode step. The graphs share one memory pool.

    Args:
        compiles: Whether the first step may compile code. The compiler waits for the GPU while it folds
            constants and tunes kernels, which must not be mistaken for a step that cannot be captured.
    """

    def __init__(self, compiles: bool = False) -> None:
        self.may_compile = compiles
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.capturable = True  # False once the model has been seen to read a tensor on the host

    def repeat(self, step: Callable[[], None], shape: Hashable, times: int) -> None:
        """Runs `step` `times` times. The step must keep its inputs and outputs at fixed addresses.

        Steps with an equal `shape` share one graph, so it must include every setting that changes their work.
        """
        if self.may_compile:
            step()
            times -= 1
            self.may_compile = False
        if times > 0 and self.capturable and shape not in self.graphs:
            stream = _side_stream(torch.cuda.current_device())
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                # This is also the warm-up that a capture needs, and it counts as the first step.
                self.capturable = _runs_without_synchronizing(step)
                if self.capturable:
                    times -= 1
                    self.graphs[shape] = self._capture(step)
            torch.cuda.current_stream().wait_stream(stream)

        run_step = self.graphs[shape].replay if shape in self.graphs else step
        for _ in range(times):
            run_step()

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # A capture allocates from its own pool, and the allocator cannot release cached blocks while one
        # is running. Release them now: the KV cache from before a resize, the pools of discarded graphs
        # and the warm-up's activations. `torch.cuda.graph` does the same, but it also releases the cached
        # pinned host memory, which a decode step never needs.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, keep calling CUDA during the capture.
        graph.capture_begin(self.memory_pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
        return graph


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Returns the same stream every time, because cuBLAS keeps a workspace for each stream that it sees."""
    return torch.cuda.Stream(device)


def _runs_without_synchronizing(step: Callable[[], None]) -> bool:
    """Runs the step, but abandons it and returns False if it makes the host wait for the GPU.

    Some models read a tensor on the host, for their experts or for dynamic RoPE. They cannot be captured.
    """
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True
