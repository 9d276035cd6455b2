"""All tuning for CPUs: threads, memory and matrix products. On a GPU, the functions use plain torch.

Which library multiplies fastest depends on the processor:

- torch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships in the same
  wheel and does use it.
- On Intel processors, MKL is faster, except in decoding.
- Where oneDNN has no bfloat16, torch falls back on loops that are up to a hundred times slower than
  converting the operands to float32.

Set SHARDLINE_ONEDNN=0 to leave float32 products to torch.
"""

import ctypes
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline.compat.private_api import has_onednn, norms, onednn_has_bfloat16, onednn_layout, onednn_linear
from shardline.runtime.device import is_gpu, local_world_size

_ONEDNN_ALLOWED = has_onednn() and os.environ.get("SHARDLINE_ONEDNN") != "0"
# Decoding copies each weight into oneDNN's own layout.
REPACK_WEIGHTS = _ONEDNN_ALLOWED and torch.backends.cpu.get_cpu_capability() == "AVX512"
# `linear` gives large float32 products to oneDNN.
USE_ONEDNN = REPACK_WEIGHTS and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")
# Decoding computes `(weight @ x.T).T` in place of `x @ weight.T`.
SWAP_OPERANDS = _ONEDNN_ALLOWED and torch.backends.cpu.get_cpu_capability() == "AVX2"
# bfloat16 products are computed in float32.
WIDEN_BFLOAT16 = not onednn_has_bfloat16()

SWAPPED_ROWS = range(2, 33)  # the numbers of input rows for which the operands are swapped
SWAPPED_ROWS_ON_MKL = range(2, 5)  # among those, the numbers for which MKL is faster than oneDNN
SMALLEST_WEIGHT = 1 << 16  # With fewer elements than this, oneDNN's set-up costs more than it saves.
NORM_CHUNK_ELEMENTS = 1 << 18

# The parameters of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # It takes the arguments of `F.linear`.


class _DecodeKernel(NamedTuple):
    """How a linear layer multiplies while the engine decodes."""

    function: Kernel
    weight: Tensor  # the layer's own, or a copy in another dtype or layout
    bias: Tensor | None


def share_cores(device: torch.device) -> None:
    """Divides the node's cores among its CPU ranks."""
    if device.type != "cpu" or local_world_size() == 1:
        return
    # torchrun sets OMP_NUM_THREADS=1 for several ranks, which leaves the other cores idle.
    if os.environ.get("OMP_NUM_THREADS", "1") == "1":
        torch.set_num_threads(max(1, _usable_cores() // local_world_size()))
    # gloo's threads spin on a lock while its holder is preempted. Under this policy, a thread that wakes up
    # waits for its turn instead, which makes small collectives several times faster on busy cores.
    with suppress(OSError, AttributeError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def keep_freed_memory(device: torch.device) -> None:
    """Makes glibc reuse large freed blocks on a CPU rank, as CUDA's allocator does.

    By default, glibc gives gradients, activations and FSDP2's buffers back to the kernel, and the next ones
    fault the pages in again.
    """
    if device.type == "cpu" and _has_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never shrink the heap.
        libc.mallopt(_M_MMAP_MAX, 0)  # Take large blocks from the heap too.


def return_freed_memory() -> None:
    """Gives the memory that glibc holds for reuse back to the kernel."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def squared_norms(tensors: list[Tensor]) -> Tensor:
    """Returns the squared L2 norm of each tensor, as [len(tensors)]."""
    if is_gpu(tensors[0].device):
        return torch.stack(list(norms(tensors))).square()
    return torch.stack([_squared_norm_in_chunks(tensor) for tensor in tensors])


def _squared_norm_in_chunks(tensor: Tensor) -> Tensor:
    # A CPU's float32 norm loses digits over millions of elements, by an amount that depends on the layout.
    chunks = tensor.flatten().split(NORM_CHUNK_ELEMENTS)
    return torch.stack([chunk.square().sum() for chunk in chunks]).sum()


def _is_large_float32(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and weight.numel() >= SMALLEST_WEIGHT


def _needs_widening(weight: Tensor) -> bool:
    return WIDEN_BFLOAT16 and weight.dtype == torch.bfloat16


def _to_float32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _linear_no_grad(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `x @ weight.T + bias`. It may use oneDNN's operator, which has no gradient."""
    if _needs_widening(weight):
        return _linear_no_grad(x.float(), weight.float(), _to_float32(bias)).to(x.dtype)
    if USE_ONEDNN:
        return onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)


class _CpuLinear(torch.autograd.Function):
    """Makes `_linear_no_grad` differentiable, and uses it for the backward products too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_trainable = any(ctx.needs_input_grad[1:])  # A frozen layer need not keep its input.
        ctx.save_for_backward(x if is_trainable else None, weight)
        # The result may be a view, which autograd would not allow the caller to change in place.
        return _linear_no_grad(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        if x is None:
            return _linear_no_grad(grad, weight.T), None, None
        grad_rows = grad.flatten(0, -2).contiguous()  # [rows, out_features]
        x = x.flatten(0, -2).contiguous()  # [rows, in_features]
        # A gradient should have the memory layout of its weight, and GPT-2 stores its weights transposed.
        if weight.is_contiguous():
            weight_grad = _linear_no_grad(grad_rows.T, x.T)
        else:
            weight_grad = _linear_no_grad(x.T, grad_rows.T).T
        input_grad = _linear_no_grad(grad, weight.T)
        bias_grad = grad_rows.sum(0) if ctx.needs_input_grad[2] else None
        return input_grad, weight_grad, bias_grad


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear` with the library that is fastest on this processor.

    Under torch.compile it is plain `F.linear`, which neither uses oneDNN's operator nor widens bfloat16.
    """
    if is_gpu(x.device):
        return F.linear(x, weight, bias)
    if torch.compiler.is_compiling() and _needs_widening(weight):
        return F.linear(x.float(), weight.float(), _to_float32(bias)).to(x.dtype)
    if torch.compiler.is_compiling() or x.numel() == 0:
        return F.linear(x, weight, bias)
    prefers_onednn = USE_ONEDNN and _is_large_float32(weight)
    if not (prefers_onednn or _needs_widening(weight)):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled():
        return _CpuLinear.apply(x, weight, bias)
    return _linear_no_grad(x, weight, bias)


def float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear` with a float32 result. Use it only where no gradient is needed.

    It is meant for logits: in bfloat16, a logit of 40 would be off by up to 0.125.
    """
    if x.dtype == torch.float32 or not is_gpu(x.device):
        return linear(x.float(), weight.float(), _to_float32(bias))
    output = torch.mm(x.flatten(0, -2), weight.T, out_dtype=torch.float32).unflatten(0, x.shape[:-1])
    return output if bias is None else output.add_(bias)


def repacks(weight: Tensor) -> bool:
    """Returns whether decoding works on a copy of this weight, in oneDNN's layout."""
    return REPACK_WEIGHTS and not is_gpu(weight.device) and not _needs_widening(weight)


def _install_decode_kernel(module: Any, in_float32: bool, usual_rows: int) -> None:
    """Gives a linear layer the fastest CPU kernel for a few rows. Its weight must not change after this."""
    weight = _linear_weight(module)
    bias = module.bias
    if in_float32:
        weight = weight.float()
        bias = _to_float32(bias)
    kernel: Kernel = linear
    if repacks(weight):  # Otherwise oneDNN would convert the weight at every token.
        kernel = onednn_linear
        weight = onednn_layout(weight, rows=16)
    elif _swaps_operands(weight):
        # The two differ only when compiled: the first then calls MKL, and the second oneDNN.
        kernel = _swapped_linear_for_few_rows if usual_rows < SWAPPED_ROWS_ON_MKL.stop else _swapped_linear
    module.decode_kernel = _DecodeKernel(kernel, weight, bias)
    module.forward = MethodType(_decode_forward, module)


def _decode_forward(layer: Any, x: Tensor) -> Tensor:
    kernel, weight, bias = layer.decode_kernel
    return kernel(x.to(weight.dtype), weight, bias)


def add_lora_to_decoding(layer: Any, lora_b: Tensor, lora_a: Tensor) -> None:
    """Makes a linear layer add a LoRA update to its output, until `drop_kernels` is called."""
    layer.decode_lora = (lora_b, lora_a)
    layer.forward = MethodType(_lora_forward, layer)


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    lora_b, lora_a = layer.decode_lora
    multiply = _swapped_linear if _swaps_operands(layer.weight) else linear
    return multiply(x, layer.weight, layer.bias) + F.linear(F.linear(x, lora_a), lora_b)


def _swaps_operands(weight: Tensor) -> bool:
    return (
        SWAP_OPERANDS and not is_gpu(weight.device) and _is_large_float32(weight) and weight.is_contiguous()
    )


def _swapped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, compiled_on_mkl: bool = False) -> Tensor:
    """A linear function for AVX2. MKL and oneDNN rearrange their second operand, so it gets the small one.

    Uncompiled, it picks the library by the number of rows. One compilation must serve any number of rows, so
    compiled code always calls oneDNN, or with `compiled_on_mkl` always MKL.
    """
    rows = x.reshape(-1, x.shape[-1])  # [rows, in_features]
    num_rows = rows.shape[0]
    if torch.compiler.is_compiling():
        on_mkl = compiled_on_mkl
    elif num_rows in SWAPPED_ROWS:
        on_mkl = num_rows in SWAPPED_ROWS_ON_MKL
    else:
        return F.linear(x, weight, bias)
    transposed = torch.mm(weight, rows.t()) if on_mkl else onednn_linear(weight, rows)  # [out_features, rows]
    output = transposed.t().contiguous().view(*x.shape[:-1], -1)
    return output if bias is None else output.add_(bias)


def _swapped_linear_for_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _swapped_linear(x, weight, bias, compiled_on_mkl=True)


def _linear_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]


def _linear_weight(module: Any) -> Tensor:
    """Returns the weight as [out_features, in_features]. GPT-2's Conv1D stores it transposed."""
    return module.weight.T if type(module) is Conv1D else module.weight


def use_training_kernels(model: nn.Module, device: torch.device) -> None:
    """On a CPU, makes the model's linear layers call `linear`."""
    if is_gpu(device):
        return
    for module in _linear_modules(model):
        # With a partial in place of a method, torch.compile would compile every layer anew.
        module.forward = MethodType(_training_forward, module)


def _training_forward(layer: Any, x: Tensor) -> Tensor:
    return linear(x, _linear_weight(layer), layer.bias)


def use_decoding_kernels(model: Any, head: Any, embedding: Tensor, exclusive: bool, usual_rows: int) -> None:
    """Prepares the model's linear layers for decoding, until `drop_kernels` is called.

    Args:
        model: The model that samples.
        head: Its output layer. The logits come out in float32 on any device, as the trainer's do.
        embedding: The weight of its input embedding, which the head may share.
        exclusive: Whether each weight is read only by its own layer. If so, a weight is freed once its
            kernel has made a copy.
        usual_rows: The number of rows that most decode steps have. Compiled code picks its kernel by it.
    """
    if head in _linear_modules(model):
        head.forward = partial(float32_linear, weight=head.weight, bias=head.bias)
    if is_gpu(embedding.device):
        return
    for module in _linear_modules(model):
        in_float32 = module is head
        may_free_weight = exclusive and module.weight is not embedding
        module.forward = partial(_install_kernel_and_run, module, in_float32, may_free_weight, usual_rows)


def _install_kernel_and_run(
    module: Any, in_float32: bool, may_free_weight: bool, usual_rows: int, x: Tensor
) -> Tensor:
    """Makes a layer's kernel on its first call, and runs it.

    Making it earlier could free the weight of a layer that is never called, and that another module reads.
    This first call changes the module, so it must not happen in compiled code.
    """
    with torch.inference_mode(False), torch.no_grad():
        _install_decode_kernel(module, in_float32, usual_rows)
        if may_free_weight and repacks(module.weight):
            module.weight.data = module.weight.new_empty(0)
    return module.forward(x)


def drop_kernels(model: nn.Module) -> None:
    """Restores the linear layers' own forward methods, and frees the kernels' copies of the weights."""
    for module in _linear_modules(model):
        for name in ("forward", "decode_kernel", "decode_lora"):
            vars(module).pop(name, None)
