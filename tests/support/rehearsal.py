"""Makes a CPU rank take the GPU's branches, with stand-ins for the kernels and calls that only CUDA has.

The stand-ins refuse what the real ones refuse, and round where they round. Nothing undoes `rehearse`, so
call it in a process of its own.
"""

import time
from contextlib import nullcontext
from functools import cache, partial
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn import attention

from shardline.engine.builtin import graphs, quantized_kernels
from shardline.model.kernels import flash, fusion
from shardline.runtime import device
from support.rehearsed_graphs import RehearsedGraph, as_one_kernel, forbid_waiting

NAME, MEMORY = "rehearsed H100", 80 * 2**30
KERNELS = torch.library.Library("aten", "IMPL")


def _softmax_attention(query, key, value, bias, scale):
    """[..., head, token, width], in float32."""
    key, value = (x.float().repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query.float() @ key.mT * scale + bias
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def _check_flash(query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k):
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16, "flash attention has no float32"
    assert query.shape[-1] == value.shape[-1] <= 256 and query.shape[-1] % 8 == 0
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    for bounds, tensor, longest in ((cu_seqlens_q, query, max_q), (cu_seqlens_k, key, max_k)):
        assert bounds.dtype == torch.int32 and bounds[-1] == len(tensor) and bounds.diff().max() <= longest


def _segments(cu_seqlens_q, cu_seqlens_k, causal, window_size_left=None, window_size_right=None, **_):
    """Yields each segment's queries, keys and bias. The kernel aligns the last query with the last key."""
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        count, seen = queries[1] - queries[0], keys[1] - keys[0]
        back = torch.arange(seen - count, seen)[:, None] - torch.arange(seen)
        ahead = 0 if causal else seen if window_size_right in (None, -1) else window_size_right
        hidden = (back < -ahead) | (back > (seen if window_size_left in (None, -1) else window_size_left))
        yield slice(*queries), slice(*keys), torch.zeros(count, seen).masked_fill(hidden, -torch.inf)


def flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
    _check_flash(query, key, value, cu_q, cu_k, max_q, max_k)
    output, lse = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for rows, columns, bias in _segments(cu_q, cu_k, causal, **window):
        q, k, v = (x.transpose(0, 1) for x in (query[rows], key[columns], value[columns]))
        attended, lse[:, rows] = _softmax_attention(q, k, v, bias, scale)
        output[rows] = attended.transpose(0, 1)
    return output, lse, torch.empty(2), torch.empty(0), torch.empty(0)


def flash_backward(
    grad, query, key, value, output, lse, cu_q, cu_k, max_q, max_k, dropout, causal, *_, scale, **window
):
    """Computes the gradients from the saved output and log-sum-exps, as the real kernel does."""
    _check_flash(query, key, value, cu_q, cu_k, max_q, max_k)
    grads, sharing = [torch.empty_like(x) for x in (query, key, value)], query.shape[1] // key.shape[1]
    for rows, columns, bias in _segments(cu_q, cu_k, causal, **window):
        q, g, o = (x[rows].transpose(0, 1).float() for x in (query, grad, output))
        k, v = (x[columns].transpose(0, 1).float().repeat_interleave(sharing, 0) for x in (key, value))
        weights = (q @ k.mT * scale + bias - lse[:, rows, None]).exp()
        scores = weights * (g @ v.mT - (g * o).sum(-1, keepdim=True)) * scale
        grads[0][rows] = (scores @ k).transpose(0, 1)
        for whole, part in zip(grads[1:], (scores.mT @ q, weights.mT @ g), strict=True):
            whole[columns] = part.unflatten(0, (-1, sharing)).sum(1).transpose(0, 1)
    return tuple(grads)


def _efficient_attention(query, key, value, bias, with_lse, dropout=0.0, causal=False, *, scale):
    assert bias.dtype == query.dtype and bias.shape == (*query.shape[:3], key.shape[2])
    assert query.shape[1] == key.shape[1], "the kernel has no grouped heads"
    assert all(stride % 8 == 0 for stride in bias.stride()[:3]) and bias.stride(3) == 1, "a misaligned bias"
    output, lse = _softmax_attention(query, key, value, bias, scale)
    padded = torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
    output = output.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)  # the real kernel's layout
    no_random_state = torch.empty((), dtype=torch.long)
    return output, padded.contiguous(), no_random_state, no_random_state.clone()


def _mm_with_dtype(left, right, dtype):
    assert left.dtype == right.dtype == torch.bfloat16 and dtype == torch.float32
    return left.float() @ right.float()


def _int8_mm(left, right):
    assert left.dtype == right.dtype == torch.int8
    assert len(left) > 16 and right.shape[0] % 8 == right.shape[1] % 8 == 0, "a shape that the kernel refuses"
    assert left.is_contiguous() and right.T.is_contiguous(), "a layout that cuBLAS may refuse"
    return (left.double() @ right.double()).int()


def _fp8_mm(left, right, row_scales, column_scales, bias=None, scale_result=None, out_dtype=None):
    assert left.dtype == right.dtype == torch.float8_e4m3fn and out_dtype == torch.bfloat16
    assert right.shape[0] % 16 == right.shape[1] % 16 == 0, "a shape that the kernel refuses"
    assert left.is_contiguous() and right.T.is_contiguous(), "a layout that the kernel refuses"
    assert row_scales.shape == (len(left), 1) and column_scales.shape == (1, right.shape[1])
    assert all(each.dtype == torch.float32 and each.is_contiguous() for each in (row_scales, column_scales))
    return (left.float() @ right.float() * row_scales * column_scales).bfloat16()


def _widened(kernel, keys, *args, out=None, **kwargs):
    """A GPU adds up bfloat16 products in float32. So does this, and far faster than most CPUs' own kernel."""
    if args[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *args, **kwargs, **({} if out is None else {"out": out}))
    assert all(tensor.dtype == torch.bfloat16 for tensor in args)
    result = (torch.mm if len(args) == 2 else torch.addmm)(*(tensor.float() for tensor in args), **kwargs)
    return result.bfloat16() if out is None else out.resize_as_(result).copy_(result)


class _Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.at = time.perf_counter()

    def elapsed_time(self, later):
        return 1e3 * (later.at - self.at)


def _not_installed():
    raise ModuleNotFoundError


def skip_code_generation():
    """Fused code is traced, guarded and split into forward and backward as usual, then run unfused."""

    def compiled(function, **arguments):
        return torch.compile(function, dynamic=True, **(arguments | {"backend": "aot_eager"}))

    fusion._compiled = cache(compiled)


@cache
def rehearse():
    device.GPU_TYPES.add("cpu")
    fusion.call_as_one_graph = as_one_kernel(fusion.call_as_one_graph)
    KERNELS.impl("_flash_attention_forward", flash_forward, "CPU")
    KERNELS.impl("_flash_attention_backward", flash_backward, "CPU")
    KERNELS.impl("_scaled_dot_product_efficient_attention", _efficient_attention, "CPU")
    KERNELS.impl("mm.dtype", _mm_with_dtype, "CPU")
    KERNELS.impl("_int_mm", _int8_mm, "CPU", allow_override=True)
    KERNELS.impl("_scaled_mm", _fp8_mm, "CPU", allow_override=True)
    for name in ("mm", "mm.out", "addmm", "addmm.out"):
        own = torch.library.get_kernel(f"aten::{name}", "CPU")
        KERNELS.impl(name, partial(_widened, own), "CPU", with_keyset=True, allow_override=True)
    for name in ("FA3", "FA4"):
        attention.register_flash_attention_impl(name, register_fn=_not_installed)

    stream = SimpleNamespace(wait_stream=lambda _: None)
    results = {
        "get_device_name": NAME,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(total_memory=MEMORY),
        "memory_stats": {"num_alloc_retries": 0},
        "max_memory_allocated": 0,
        "current_device": 0,
        "current_stream": stream,
        "stream": nullcontext(),
        **dict.fromkeys(["synchronize", "empty_cache", "reset_peak_memory_stats", "graph_pool_handle"]),
    }
    cuda = SimpleNamespace(
        **{name: partial(lambda result, *_: result, result) for name, result in results.items()},
        is_available=lambda: False,
        Stream=lambda _: stream,
        Event=_Event,
        CUDAGraph=RehearsedGraph,
        set_sync_debug_mode=forbid_waiting,
    )
    _show_to_shardline(cuda)
    return cuda


def _show_to_shardline(cuda):
    """torch itself keeps the real `torch.cuda`, or its compiler would go looking for the device."""

    class Torch:
        def __getattr__(self, name):
            return cuda if name == "cuda" else getattr(torch, name)

    for module in (device, flash, graphs, quantized_kernels):
        module.torch = Torch()
