"""All tuning for CPUs: threads, memory, and matrix products. On a GPU, each function takes the plain way.

torch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships in the same
wheel and uses it. On Intel's, MKL is the faster, except in decoding. Where oneDNN has no bfloat16, torch
falls back on loops that are up to a hundred times slower than widening the operands to float32.
"""

import ctypes
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline.compat.private_api import has_onednn, norms, onednn_has_bfloat16, onednn_layout, onednn_linear
from shardline.runtime.device import is_gpu, local_ranks

_ALLOWED = has_onednn() and os.environ.get("SHARDLINE_ONEDNN") != "0"
REPACK_WEIGHTS = _ALLOWED and torch.backends.cpu.get_cpu_capability() == "AVX512"
USE_ONEDNN = REPACK_WEIGHTS and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")
SWAP_OPERANDS = _ALLOWED and torch.backends.cpu.get_cpu_capability() == "AVX2"
WIDEN_BFLOAT16 = not onednn_has_bfloat16()
FEW_ROWS, FEWEST_ROWS = range(2, 33), range(2, 5)  # for the fewest, MKL is faster than oneDNN
SMALLEST_WEIGHT = 1 << 16  # below it, oneDNN's set-up costs more than it saves

Kernel = Callable[[Tensor], Tensor]


def share_cores(device: torch.device) -> None:
    if device.type != "cpu" or local_ranks() == 1:
        return
    # torchrun sets OMP_NUM_THREADS=1 for several ranks, which leaves the other cores idle.
    if os.environ.get("OMP_NUM_THREADS", "1") == "1":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_ranks()))
    # gloo's threads spin on a lock while its holder is preempted. Under this policy waking threads wait
    # their turn instead, which makes small collectives several times faster on busy cores.
    with suppress(OSError, AttributeError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_freed_memory(device: torch.device) -> None:
    """On CPU ranks, has glibc reuse large blocks, as CUDA's allocator does.

    It would give each of FSDP2's buffers back to the kernel, and fault the pages in again for the next.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def squared_norms(tensors: list[Tensor]) -> Tensor:
    if is_gpu(tensors[0].device):
        return torch.stack(list(norms(tensors))).square()
    # A CPU's float32 norm loses digits over millions of elements, by an amount that depends on the layout.
    parts = (tensor.flatten().split(1 << 18) for tensor in tensors)
    return torch.stack([torch.stack([part.square().sum() for part in each]).sum() for each in parts])


def _by_onednn(weight: Tensor) -> bool:
    return USE_ONEDNN and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_WEIGHT


def _widened(weight: Tensor) -> bool:
    return WIDEN_BFLOAT16 and weight.dtype == torch.bfloat16


def _float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _widened(weight):
        return _product(x.float(), weight.float(), _float(bias)).to(x.dtype)
    return (onednn_linear if USE_ONEDNN else F.linear)(x, weight, bias)


class _CpuLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, weight)
        return _product(x, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        if x is None:
            return _product(grad, weight.T), None, None
        rows, x = grad.flatten(0, -2).contiguous(), x.flatten(0, -2).contiguous()
        # GPT-2 stores its weights transposed, and a gradient should lie as its weight does.
        weight_grad = _product(rows.T, x.T) if weight.is_contiguous() else _product(x.T, rows.T).T
        return _product(grad, weight.T), weight_grad, rows.sum(0) if ctx.needs_input_grad[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the faster route."""
    if torch.compiler.is_compiling() or is_gpu(x.device) or x.numel() == 0:
        return F.linear(x, weight, bias)
    if not (_by_onednn(weight) or _widened(weight)):
        return F.linear(x, weight, bias)
    return _CpuLinear.apply(x, weight, bias) if torch.is_grad_enabled() else _product(x, weight, bias)


def float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For logits, without gradients. In bfloat16 a logit of 40 would be off by up to 0.125."""
    if x.dtype == torch.float32 or not is_gpu(x.device):
        return linear(x.float(), weight.float(), _float(bias))
    output = torch.mm(x.flatten(0, -2), weight.T, out_dtype=torch.float32).unflatten(0, x.shape[:-1])
    return output if bias is None else output.add_(bias)


def repacks(weight: Tensor) -> bool:
    """Whether decoding makes a copy of this weight."""
    return REPACK_WEIGHTS and not is_gpu(weight.device) and not _widened(weight)


def _decode_kernel(weight: Tensor, bias: Tensor | None, float32: bool = False) -> Kernel:
    """A CPU's product for a few rows at a time, with a weight that stays as it is."""
    if float32 and weight.dtype != torch.float32:
        kernel = _decode_kernel(weight.float(), _float(bias))
        return lambda x: kernel(x.float())
    if repacks(weight):  # into oneDNN's own layout, to which it would convert it at every token
        return partial(onednn_linear, weight=onednn_layout(weight, rows=16), bias=bias)
    swaps = SWAP_OPERANDS and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_WEIGHT
    return partial(_swapped if swaps and weight.is_contiguous() else linear, weight=weight, bias=bias)


def _swapped(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For AVX2. Both libraries rearrange their second operand, so that should be the small one."""
    rows = x.reshape(-1, x.shape[-1])
    if (count := rows.shape[0]) not in FEW_ROWS:
        return F.linear(x, weight, bias)
    product = torch.mm(weight, rows.t()) if count in FEWEST_ROWS else onednn_linear(weight, rows)
    output = product.t().contiguous().view(*x.shape[:-1], -1)
    return output if bias is None else output.add_(bias)


def _linear_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]


def _matrix_of(module: Any) -> Tensor:
    return module.weight.T if type(module) is Conv1D else module.weight


def use_training_kernels(model: nn.Module, device: torch.device) -> None:
    for module in () if is_gpu(device) else _linear_modules(model):
        module.forward = MethodType(_training_forward, module)  # a partial would be compiled for each layer


def _training_forward(layer: Any, x: Tensor) -> Tensor:
    return linear(x, _matrix_of(layer), layer.bias)


def use_decoding_kernels(model: Any, head: Any, embedding: Tensor, exclusive: bool) -> None:
    """The logits come out in float32, as the trainer's do.

    `exclusive`: only their layers read the weights, so one that a kernel has copied can be freed.
    """
    if head in _linear_modules(model):
        head.forward = partial(float32_linear, weight=head.weight, bias=head.bias)
    for module in () if is_gpu(embedding.device) else _linear_modules(model):
        module.forward = partial(
            _first_call, module, module is head, exclusive and module.weight is not embedding
        )


def _first_call(module: Any, float32: bool, frees: bool, x: Tensor) -> Tensor:
    """Only now is it known that the layer is called, and its weight not read by another."""
    with torch.inference_mode(False), torch.no_grad():
        module.forward = _decode_kernel(_matrix_of(module), module.bias, float32)
        if frees and repacks(module.weight):
            module.weight.data = module.weight.new_empty(0)
    return module.forward(x)


def drop_kernels(model: nn.Module) -> None:
    for module in _linear_modules(model):
        vars(module).pop("forward", None)
