"""Clamps the time step `dt` of Mamba-2 layers during decoding, as transformers does during training.

A layer computes `dt = softplus(projection + dt_bias)` for each head and token, where `projection` is part of
the output of `in_proj`. On a whole sequence, transformers clamps `dt` to the layer's `time_step_limit`. When
it decodes one token from the cache it does not, so the engine and the trainer would compute different
log-probs. Nemotron-H and Zamba2 always have a lower limit. Other Mamba-2 models take theirs from the config.

A hook cannot reach `dt`, but it can clamp the projection. Softplus is increasing, so the effect is the same.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

NO_LIMITS = (0.0, math.inf)


@contextmanager
def limited_time_steps(model: nn.Module) -> Iterator[None]:
    """Applies the limits inside the context, during which the model's weights must not change."""
    with ExitStack() as hooks:
        layer: Any
        for layer in model.modules():
            if tuple(getattr(layer, "time_step_limit", None) or NO_LIMITS) != NO_LIMITS:
                lowest, highest = _projection_limits(layer)
                hook = partial(_clamp_projection, lowest=lowest, highest=highest)
                hooks.enter_context(layer.in_proj.register_forward_hook(hook))
        yield


def _projection_limits(layer: Any) -> Tensor:
    """Returns the values of the projection that give the lowest and the highest time step, as [2, heads]."""
    bias = layer.dt_bias.detach().float()  # [heads]
    limits = bias.new_tensor(layer.time_step_limit).clamp(min=0)
    before_softplus = limits + torch.log(-torch.expm1(-limits))  # The inverse of softplus.
    projection_limits = before_softplus[:, None] - bias
    if hasattr(layer, "mup_vector"):  # Falcon-H1 multiplies the projection by these positive factors.
        projection_limits /= layer.mup_vector.flatten()[-len(bias) :]
    return projection_limits


def _clamp_projection(
    _layer: nn.Module, _inputs: Any, output: Tensor, lowest: Tensor, highest: Tensor
) -> None:
    """Clamps `output` in place. It is [sequences, tokens, features], and ends with one feature per head."""
    if output.shape[1] == 1:  # transformers itself clamps longer inputs
        time_steps = output[..., -len(lowest) :]
        time_steps.copy_(time_steps.float().clamp(lowest, highest))
