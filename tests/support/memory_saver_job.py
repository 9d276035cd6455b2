"""A program that uses the real torch_memory_saver as SGLang does, and then exits normally.

It needs no GPU: the test supplies empty CUDA libraries, and torch's memory pool is replaced by a stand-in.
With the argument `bare` it hooks the saver itself, and otherwise it lets shardline do so.
"""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch_memory_saver import torch_memory_saver

from shardline.engine.sglang.memory_saver import install_memory_saver


class PluggableAllocator:
    def __init__(self, library, malloc_name, free_name):
        self.free = getattr(ctypes.CDLL(library), free_name)

    def allocator(self):
        return self


class MemPool:
    """Like `torch.cuda.MemPool`, it returns its cached blocks to its allocator when it is destroyed."""

    def __init__(self, allocator):
        self.free = allocator.free

    def __del__(self):
        self.free(None, 0, 0, None)


def main():
    torch.version.cuda = "12.0"
    torch.cuda.memory.CUDAPluggableAllocator = PluggableAllocator
    device_module = SimpleNamespace(MemPool=MemPool, use_mem_pool=nullcontext, current_device=int)
    torch.get_device_module = lambda: device_module

    if sys.argv[1] == "bare":
        torch_memory_saver.hook_mode = "torch"
    else:
        install_memory_saver()
    with torch_memory_saver.region("weights"):
        print("The run has finished.")


if __name__ == "__main__":
    main()
