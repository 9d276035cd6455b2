"""Variable-length flash attention on a GPU, with the newest version of the kernel that works there."""

import inspect
import logging
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention
from torch.nn.attention.varlen import varlen_attn

from shardline.compat import private_api
from shardline.data.packed_images import TwoWaySpans
from shardline.data.packing import Pack
from shardline.data.sequences import TokenSequence
from shardline.runtime.device import is_gpu

# The kernels to try in place of FlashAttention 2, fastest first, by the GPU's major compute capability.
NEWER_KERNELS = {9: ("FA3", "FA4"), 10: ("FA4",)}
SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # false in torch 2.11
MAX_HEAD_DIM = 256
UNLIMITED_WINDOW = -1

# Positional arguments of torch's own flash attention operators.
_DROPOUT = 0.0
_IS_CAUSAL = True
_RETURN_DEBUG_MASK = False

log = logging.getLogger(__name__)


class _SegmentBounds(NamedTuple):
    """Where the segments of a pack begin and end, in the order of the kernels' arguments."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def is_supported(device: torch.device, dtype: torch.dtype, head_dim: int, softcap: float | None) -> bool:
    """Returns whether flash attention can compute a layer with these properties."""
    if not is_gpu(device) or dtype == torch.float32 or softcap:
        return False
    return head_dim % 8 == 0 and head_dim <= MAX_HEAD_DIM


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack | TwoWaySpans,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
    causal: bool = True,
) -> Tensor:
    """Computes attention for each segment of a pack.

    `query` is [sum(seqlens_q), heads, head_dim]. `key` and `value` are [sum(seqlens_k), kv_heads, head_dim],
    already gathered by `pack.key_indices`. The kernel aligns its causal mask to the bottom right, so the
    queries of a segment belong to the last of its keys. Without `causal`, a query sees all later keys of its
    segment, and there must be no sinks.
    """
    window_left = window - 1 if window else UNLIMITED_WINDOW
    if not SUPPORTS_GQA:
        heads_per_kv_head = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(heads_per_kv_head, 1)
        value = value.repeat_interleave(heads_per_kv_head, 1)
    bounds = _SegmentBounds(pack.cu_seqlens_q, pack.cu_seqlens_k, max(pack.seqlens_q), max(pack.seqlens_k))
    query = query.contiguous()
    key = key.contiguous()
    value = value.contiguous()

    if sinks is not None:
        kernel_options = {"scale": scale, "window_size_left": window_left, "window_size_right": 0}
        return _AttentionWithSinks.apply(query, key, value, sinks, bounds, kernel_options)
    window_right = 0 if causal else UNLIMITED_WINDOW
    options: dict[str, Any] = {"scale": scale, "window_size": (window_left, window_right)}
    if SUPPORTS_GQA:
        options["enable_gqa"] = True
    output: Any = varlen_attn(query, key, value, *bounds, **options)
    return output


class _AttentionWithSinks(torch.autograd.Function):
    """Flash attention with one extra logit per head, which the kernels themselves do not offer.

    A sink only enlarges the denominator of the softmax, so the forward pass rescales the kernel's output.
    The backward kernel rebuilds the softmax from the log-sum-exp (LSE) of each query. Given an LSE that
    includes the sink, it returns the right gradients for the queries, keys and values.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        bounds: _SegmentBounds,
        kernel_options: dict[str, Any],
    ) -> Tensor:
        forward_kernel, _ = private_api.flash_kernels()
        output, lse, *rng_state, _ = forward_kernel(
            query, key, value, *bounds, _DROPOUT, _IS_CAUSAL, _RETURN_DEBUG_MASK, **kernel_options
        )
        lse_with_sinks = torch.logaddexp(lse, sinks.float()[:, None])  # [heads, tokens]
        non_sink_probability = (lse - lse_with_sinks).exp().T[..., None]  # [tokens, heads, 1]
        output = (output * non_sink_probability).to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse_with_sinks, sinks)
        ctx.rng_state = rng_state
        ctx.bounds = bounds
        ctx.kernel_options = kernel_options
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse_with_sinks, sinks = ctx.saved_tensors
        _, backward_kernel = private_api.flash_kernels()
        grad_dot_output = (output_grad.float() * output).sum(-1).T  # [heads, tokens]
        sink_probability = (sinks.float()[:, None] - lse_with_sinks).exp()  # [heads, tokens]
        sinks_grad = -(sink_probability * grad_dot_output).sum(1)
        query_grad, key_grad, value_grad = backward_kernel(
            output_grad.contiguous(),
            query,
            key,
            value,
            output,
            lse_with_sinks,
            *ctx.bounds,
            _DROPOUT,
            _IS_CAUSAL,
            *ctx.rng_state,
            **ctx.kernel_options,
        )
        return query_grad, key_grad, value_grad, sinks_grad.to(sinks.dtype), None, None


def kernel_name() -> str:
    """Returns the name of the active kernel, such as "FlashAttention 3"."""
    short_name = attention.current_flash_attention_impl() or "FA2"
    return short_name.replace("FA", "FlashAttention ")


def activate_newest(device: torch.device, head_dims: Collection[int]) -> None:
    """Switches torch to the fastest installed version of flash attention that gives correct results.

    torch ships FlashAttention 2, and offers later versions if their packages are installed. A later version
    is used only if it agrees with FlashAttention 2 for all of `head_dims`. If the user's script has already
    activated a version, that choice is left alone.
    """
    if attention.current_flash_attention_impl():
        return
    expected = _run_self_test(device, head_dims)
    major_capability, _ = torch.cuda.get_device_capability(device)
    for name in NEWER_KERNELS.get(major_capability, ()):
        try:
            attention.activate_flash_attention_impl(name)
            torch.testing.assert_close(_run_self_test(device, head_dims), expected, atol=0.1, rtol=0.05)
            return
        except ImportError:
            continue
        except Exception as error:
            log.warning("%s is installed, but is not used because it failed a start-up test: %s", name, error)
            attention.restore_flash_attention_impl()


@torch.enable_grad()
def _run_self_test(device: torch.device, head_dims: Collection[int]) -> list[Tensor]:
    """Returns the active kernel's outputs and gradients for two responses to one prompt.

    The inputs are the same in every call. Each head size runs with and without a sliding window.
    """
    prompt = np.zeros(40, np.int32)
    pack = Pack([TokenSequence(prompt, np.zeros(length, np.int32)) for length in (149, 8)], device)
    num_keys = sum(pack.seqlens_k)
    generator = torch.Generator().manual_seed(0)

    def random_tensor(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator).to(device, torch.bfloat16).requires_grad_()

    results = []
    for head_dim in head_dims:
        for window in (None, 20):
            query = random_tensor(pack.length, 4, head_dim)
            key = random_tensor(num_keys, 2, head_dim)
            value = random_tensor(num_keys, 2, head_dim)
            output_grad = random_tensor(pack.length, 4, head_dim)
            output = attend(query, key, value, pack, head_dim**-0.5, window)
            results.append(output.detach())
            results.extend(torch.autograd.grad(output, [query, key, value], output_grad))
    return results
