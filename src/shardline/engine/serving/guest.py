"""Keeps an engine that was written to own its process from disturbing the trainer in it."""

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
def engines_turn(device: torch.device) -> Iterator[None]:
    """Its streams know nothing of the trainer's. On a CPU, its helpers are not worth compiling."""
    synchronize(device)
    with torch.no_grad(), torch.compiler.set_stance("default" if device.type == "cuda" else "force_eager"):
        yield
    synchronize(device)


@contextmanager
def trainer_state_kept(device: torch.device) -> Iterator[None]:
    """An engine's start reseeds the generators, sets up logging and torch's threads, and may allow TF32."""
    python, numpy, threads = random.getstate(), np.random.get_state(), torch.get_num_threads()
    handlers, precision = list(logging.root.handlers), torch.get_float32_matmul_precision()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision(precision)
    logging.root.handlers[:] = handlers


@contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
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
