"""Variable-length flash attention on a GPU, by the newest kernel that works there."""

import inspect
import logging
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention
from torch.nn.attention.varlen import varlen_attn

from shardline.compat import private_api
from shardline.data.batch import TokenSequence
from shardline.data.packing import Pack
from shardline.runtime.device import is_gpu

NEWER_KERNELS = {9: ("FA3", "FA4"), 10: ("FA4",)}  # by compute capability, the fastest first
GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11

log = logging.getLogger(__name__)


def serves(device: torch.device, dtype: torch.dtype, width: int, softcap: float | None) -> bool:
    return is_gpu(device) and dtype != torch.float32 and width % 8 == 0 and width <= 256 and not softcap


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The kernel aligns its mask to the bottom right, so a segment's queries are the last of its keys."""
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if GROUPS_HEADS:
        options["enable_gqa"] = True
    else:
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    bounds = pack.cu_seqlens_q, pack.cu_seqlens_k, max(pack.seqlens_q), max(pack.seqlens_k)
    inputs: Any = query.contiguous(), key.contiguous(), value.contiguous()
    if sinks is not None:
        left, right = options["window_size"]
        settings = {"scale": scale, "window_size_left": left, "window_size_right": right}
        return _WithSinks.apply(*inputs, sinks, bounds, settings)
    output: Any = varlen_attn(inputs[0], inputs[1], inputs[2], *bounds, **options)
    return output


class _WithSinks(torch.autograd.Function):
    """The backward kernel rebuilds the softmax from the log-sum-exps, so it gets those with the sinks in."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, bounds: Any, settings: Any
    ) -> Tensor:
        kernel, _ = private_api.flash_kernels()
        output, totals, *ctx.randomness, _ = kernel(query, key, value, *bounds, 0.0, True, False, **settings)
        with_sinks = torch.logaddexp(totals, sinks.float()[:, None])
        output = (output * (totals - with_sinks).exp().T[..., None]).to(query.dtype)
        ctx.save_for_backward(query, key, value, output, with_sinks, sinks)
        ctx.bounds, ctx.settings = bounds, settings
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, output, totals, sinks), (_, kernel) = ctx.saved_tensors, private_api.flash_kernels()
        arguments = *inputs, output, totals, *ctx.bounds, 0.0, True, *ctx.randomness
        pulls = (grad.float() * output).sum(-1).T
        sinks_grad = -((sinks.float()[:, None] - totals).exp() * pulls).sum(1)
        return *kernel(grad.contiguous(), *arguments, **ctx.settings), sinks_grad.to(sinks.dtype), None, None


def kernel_name() -> str:
    return (attention.current_flash_attention_impl() or "FA2").replace("FA", "FlashAttention ")


def activate_newest(device: torch.device, widths: Collection[int]) -> None:
    """torch ships FlashAttention 2, and offers later ones if their packages are installed.

    One is taken only if it agrees with torch's own on heads of these widths. A script's own choice stands.
    """
    if attention.current_flash_attention_impl():
        return
    expected = _trial(device, widths)
    for name in NEWER_KERNELS.get(torch.cuda.get_device_capability(device)[0], ()):
        try:
            attention.activate_flash_attention_impl(name)
            torch.testing.assert_close(_trial(device, widths), expected, atol=0.1, rtol=0.05)
            return
        except ImportError:
            continue
        except Exception as error:
            log.warning("%s is installed, but failed its trial and is not used: %s", name, error)
            attention.restore_flash_attention_impl()


@torch.enable_grad()
def _trial(device: torch.device, widths: Collection[int]) -> list[Tensor]:
    """Outputs and gradients for two responses to one prompt, with and without a window."""
    ids, generator, results = np.zeros(150, np.int32), torch.Generator().manual_seed(0), []
    pack = Pack([TokenSequence(ids[:40], ids[:length]) for length in (149, 8)], device)
    for width in widths:
        for window in (None, 20):
            shapes = (pack.length, 4), (sum(pack.seqlens_k), 2), (sum(pack.seqlens_k), 2), (pack.length, 4)
            query, key, value, push = (
                torch.randn(*shape, width, generator=generator).to(device, torch.bfloat16).requires_grad_()
                for shape in shapes
            )
            output = attend(query, key, value, pack, width**-0.5, window)
            results += [output.detach(), *torch.autograd.grad(output, [query, key, value], push)]
    return results
