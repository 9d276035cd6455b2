"""Makes a Mamba-2 layer keep to its limits on the time step while it decodes.

Such a layer computes one time step per head and token, as `softplus(projection + dt_bias)`. Over a whole
sequence, as in the trainer, transformers clamps it to the layer's `time_step_limit`. Its code for one cached
token does not, so the engine would sample from another model than the one that is trained. Nemotron-H and
Zamba2 always have a lower limit, and the other families have the limits that their config names.

Softplus is increasing, so clamping the projection has the same effect, and a hook can do that.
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
    before_softplus = limits + torch.log(-torch.expm1(-limits))
    projection_limits = before_softplus[:, None] - bias
    if hasattr(layer, "mup_vector"):  # Falcon-H1 multiplies the projection by these positive factors.
        projection_limits /= layer.mup_vector.flatten()[-len(bias) :]
    return projection_limits


def _clamp_projection(
    _layer: nn.Module, _inputs: Any, output: Tensor, lowest: Tensor, highest: Tensor
) -> None:
    """`output` is [sequences, tokens, features], and its last features are the heads' time steps."""
    if output.shape[1] == 1:  # transformers itself clamps longer inputs
        time_steps = output[..., -len(lowest) :]
        time_steps.copy_(time_steps.float().clamp(lowest, highest))
