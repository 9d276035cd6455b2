"""Fuses the elementwise work between matrix products with torch.compile.

Functions are compiled with dynamic shapes, so one compilation serves any number of tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from shardline.compat import private_api

Compilable = Callable[..., Any]


@dataclass(frozen=True)
class Fusion:
    """Decides whether a function runs compiled or eagerly."""

    enabled: bool = False
    # If true, code that fails to compile runs eagerly after torch's warning. Otherwise the error is raised.
    forgiving: bool = False

    def apply(self, function: Compilable, tokens: int) -> Compilable:
        """Returns the form of `function` to call on an input of `tokens` tokens."""
        # torch.compile specializes on sizes 0 and 1, so those would need compilations of their own.
        if self.enabled and tokens > 1:
            return partial(self._call_compiled, function)
        return function

    def _call_compiled(self, function: Compilable, /, *args: Any, **kwargs: Any) -> Any:
        with private_api.compiler_settings(self.forgiving):
            return _compiled(function)(*args, **kwargs)


def call_as_one_graph(function: Compilable, /, *args: Any, backend: Any = "inductor") -> Any:
    """Calls `function` compiled, with the settings for decoding: one compilation serves all sizes, even 1.

    It raises one of `private_api.compiler_errors()` if the function cannot be compiled as a single graph.
    """
    with private_api.compiler_settings(forgiving=False, decoding=True):
        return _compiled(function, backend=backend, fullgraph=True)(*args)


def compiler_failure(device: torch.device) -> str | None:
    """Returns why torch.compile cannot build a kernel on this machine, or None if it can.

    A common cause is that Triton finds no C compiler.
    """
    try:
        compiled = Fusion(enabled=True).apply(_square_plus_one, tokens=8)
        compiled(torch.ones(8, device=device))
    except Exception as error:
        return str(error).strip().partition("\n")[0]
    return None


def _square_plus_one(x: torch.Tensor) -> torch.Tensor:
    return x * x + 1


@cache
def _compiled(function: Compilable, **arguments: Any) -> Compilable:
    # The compiled code must round wherever eager code does. Otherwise passes with and without gradients,
    # which are fused differently, would not give a probability ratio of 1 on equal weights.
    return torch.compile(function, dynamic=True, options={"emulate_precision_casts": True}, **arguments)
