"""Lets a library that was written to own its process run inside a rank, without disturbing the trainer."""

import ctypes
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from shardline.runtime.device import synchronize


@contextmanager
def engine_context(device: torch.device) -> Iterator[None]:
    """Wrap a call into the library.

    The device is synchronized before and after, because the library's CUDA streams and the trainer's do not
    wait for each other. On a CPU `torch.compile` is turned off, since it costs more time than it saves.
    """
    compiler_stance = "default" if device.type == "cuda" else "force_eager"
    synchronize(device)
    with torch.no_grad(), torch.compiler.set_stance(compiler_stance):
        yield
    synchronize(device)


@contextmanager
def preserve_process_state(device: torch.device) -> Iterator[None]:
    """Undo what a library changes as it starts: random seeds, log handlers, thread count and TF32."""
    python_random_state = random.getstate()
    numpy_random_state = np.random.get_state()
    num_threads = torch.get_num_threads()
    matmul_precision = torch.get_float32_matmul_precision()
    log_handlers = list(logging.root.handlers)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_random_state)
        np.random.set_state(numpy_random_state)
        torch.set_num_threads(num_threads)
        torch.set_float32_matmul_precision(matmul_precision)
        logging.root.handlers[:] = log_handlers


@contextmanager
def patch_attribute(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute for the duration of the block."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def keep_alive_forever(instance: object) -> None:
    """Prevent `instance`, and all that it refers to, from being destroyed, even at interpreter shutdown.

    A module-level variable would not do, because Python clears those when it exits.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
