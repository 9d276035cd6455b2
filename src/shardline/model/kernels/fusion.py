"""Fuses the elementwise work between matrix products with torch.compile, once for packs of any length."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from shardline.compat import private_api

Compilable = Callable[..., Any]


@dataclass(frozen=True)
class Fusion:
    enabled: bool = False
    forgiving: bool = False  # what does not compile then runs unfused, after torch's warning

    def apply(self, function: Compilable, tokens: int) -> Compilable:
        """The form of `function` to call on so many tokens. Sizes of 0 and 1 would be compiled apart."""
        return partial(self._call, function) if self.enabled and tokens > 1 else function

    def _call(self, function: Compilable, /, *args: Any, **kwargs: Any) -> Any:
        with private_api.compiler_settings(self.forgiving):
            return _compiled(function)(*args, **kwargs)


def compiler_failure(device: torch.device) -> str | None:
    """Why torch.compile cannot make a kernel on this machine. Triton, for one, needs a C compiler."""
    try:
        Fusion(enabled=True).apply(_trial, tokens=8)(torch.ones(8, device=device))
    except Exception as error:
        return str(error).strip().partition("\n")[0]
    return None


def _trial(x: torch.Tensor) -> torch.Tensor:
    return x * x + 1


@cache
def _compiled(function: Compilable) -> Compilable:
    """It rounds wherever unfused code does, so that passes with and without gradients give a ratio of 1."""
    return torch.compile(function, dynamic=True, options={"emulate_precision_casts": True})
