"""The 8-bit matrices of `rollout.quantization`, with one class for each of torch's kernels.

    device   format   class                kernel
    GPU      fp8      Fp8Matrix            torch's scaled product, with a scale for each row of both operands
    GPU      int8     Int8Matrix           torch's int8 product
    CPU      int8     OneDnnMatrix         oneDNN
    CPU      int8     FbgemmMatrix         FBGEMM, for long responses on a CPU without int8 dot products
    CPU      int8     FoldedFbgemmMatrix   the same, for a matrix that FBGEMM would pad too much

Without int8 dot products (VNNI or AMX), an x86 processor adds each pair of products in 16 bits, and the sum
saturates silently. The weights then use only 7 bits, so that it always fits: 2 * 255 * 63 < 2 ** 15.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardline.compat import private_api
from shardline.errors import UserError
from shardline.runtime.device import device_name, is_gpu
from shardline.weights.fbgemm_layout import BLOCK_COLUMNS, fbgemm_layout, stored_row_bytes

INT8_MAX = 127
INT7_MAX = 63
FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
FP8_CAPABILITY = (8, 9)

ALIGNMENT = 16  # The GPU kernels need both sizes of a matrix to be a multiple of this.
INT8_PADDING_ROWS = 16  # The GPU's int8 kernel needs more input rows than this.
ZERO_POINT = 128  # The CPU kernels take unsigned inputs, in which this value stands for 0.
TYPICAL_BATCH_SIZE = 16  # oneDNN chooses a layout for this many input rows. Any other number works too.


class QuantizedMatrix(nn.Module):
    """An [out_features, in_features] matrix in 8 bits, with a scale for each row.

    The caller scales each row of the weight to +-`max_weight`, and each token's input to +-`max_input`.
    """

    dtype = torch.int8
    max_input: float = INT8_MAX

    def __init__(self, out_features: int, max_weight: float = INT8_MAX) -> None:
        super().__init__()
        self.out_features = out_features
        self.max_weight = max_weight
        self.nbytes = 0  # of the stored values and scales

    def store(self, values: Tensor, scales: Tensor) -> None:
        """Takes the whole matrix: its values in `dtype`, and its [out_features] scales in float32."""
        raise NotImplementedError

    def free(self) -> None:
        raise NotImplementedError

    def forward(self, inputs: Tensor, input_scales: Tensor) -> Tensor:
        """Rounds the inputs to 8 bits, and returns `(inputs * input_scales) @ matrix.T`.

        `inputs` is [rows, in_features] and within +-`max_input`. `input_scales` is [rows, 1]. Both are
        float32.
        """
        raise NotImplementedError


class _PlainMatrix(QuantizedMatrix):
    """A matrix that is an ordinary tensor, padded with rows of zeros to a multiple of `ALIGNMENT`."""

    def store(self, values: Tensor, scales: Tensor) -> None:
        num_padding = -len(values) % ALIGNMENT
        if num_padding:
            values = F.pad(values.view(torch.int8), (0, 0, 0, num_padding)).view(self.dtype)
            scales = F.pad(scales, (0, num_padding))
        self.values = values
        self.scales = scales
        self.nbytes = values.nbytes + scales.nbytes

    def free(self) -> None:
        self.values = torch.empty(0)
        self.scales = torch.empty(0)


class Int8Matrix(_PlainMatrix):
    def forward(self, inputs: Tensor, input_scales: Tensor) -> Tensor:
        # Padding every input, and not only a short one, lets one compiled graph serve all batch sizes.
        padded = F.pad(inputs.round().to(torch.int8), (0, 0, 0, INT8_PADDING_ROWS))
        sums = private_api.int8_mm(padded, self.values.T)[: inputs.shape[0], : self.out_features]
        return sums * self.scales[: self.out_features] * input_scales


class Fp8Matrix(_PlainMatrix):
    dtype = FP8
    max_input = FP8_MAX

    def __init__(self, out_features: int) -> None:
        super().__init__(out_features, FP8_MAX)

    def forward(self, inputs: Tensor, input_scales: Tensor) -> Tensor:
        output = private_api.fp8_mm(inputs.to(FP8), self.values.T, input_scales, self.scales[None])
        return output[:, : self.out_features]


class _PackedMatrix(QuantizedMatrix):
    """A matrix that a CPU library has *packed*, which means copied into its own memory layout.

    Such a matrix cannot be an input of a compiled graph. The graph gets `handle` instead, with which the
    operator `shardline::packed_product` looks the matrix up. One graph thus serves any layer and any weights.
    """

    def __init__(self, out_features: int, max_weight: float) -> None:
        super().__init__(out_features, max_weight)
        self.packed: Any = None
        self.handle = torch.tensor([id(self)])
        _MATRICES_BY_HANDLE[id(self)] = self

    def free(self) -> None:
        self.packed = None

    def forward(self, inputs: Tensor, input_scales: Tensor) -> Tensor:
        encoded = self.encode(inputs)
        if torch.compiler.is_compiling():
            return torch.ops.shardline.packed_product(encoded, self.handle, self.out_features) * input_scales
        return self.multiply(encoded).mul_(input_scales)

    def encode(self, inputs: Tensor) -> Tensor:
        """Returns the inputs in the form that `multiply` takes."""
        return inputs

    def multiply(self, encoded: Tensor) -> Tensor:
        raise NotImplementedError


class OneDnnMatrix(_PackedMatrix):
    def store(self, values: Tensor, scales: Tensor) -> None:
        self.packed = private_api.onednn_pack(values, scales, rows=TYPICAL_BATCH_SIZE)
        self.nbytes = self.packed.nbytes

    def encode(self, inputs: Tensor) -> Tensor:
        return (inputs + (ZERO_POINT + 0.5)).to(torch.uint8)  # The cast truncates, so the 0.5 rounds.

    def multiply(self, encoded: Tensor) -> Tensor:
        return private_api.onednn_product(encoded, ZERO_POINT, self.packed)


class FbgemmMatrix(_PackedMatrix):
    def store(self, values: Tensor, scales: Tensor) -> None:
        self.packed = private_api.fbgemm_pack(values, scales)
        num_rows, num_columns = values.shape
        self.nbytes = num_rows * stored_row_bytes(num_columns)

    def multiply(self, encoded: Tensor) -> Tensor:
        return private_api.fbgemm_product(encoded, ZERO_POINT, self.packed)


class FoldedFbgemmMatrix(_PackedMatrix):
    """A matrix in two parts: its whole blocks of columns, and its tail. See `weights/fbgemm_layout.py`.

    The tail is cut into `folds` groups of consecutive rows, which are stored side by side. Each token then
    becomes `folds` input rows, each of which is zero outside one group's columns. With two folds:

        [[x, 0],  @  [A, B].T  ==  [[x @ A.T],
         [0, x]]                    [x @ B.T]]
    """

    def __init__(self, out_features: int, max_weight: float, folds: int) -> None:
        super().__init__(out_features, max_weight)
        self.folds = folds
        self.group_rows = math.ceil(out_features / folds)
        self.identity = torch.eye(folds, dtype=torch.float32, device="cpu")[:, :, None]

    def store(self, values: Tensor, scales: Tensor) -> None:
        tail_start = values.shape[1] // BLOCK_COLUMNS * BLOCK_COLUMNS
        tail = F.pad(values[:, tail_start:], (0, 0, 0, self.folds * self.group_rows - self.out_features))
        folded_tail = torch.cat(tail.split(self.group_rows), dim=1)
        # A stored row of the tail has several scales, so `multiply` applies them instead of FBGEMM.
        self.packed = _FoldedWeight(
            blocks=private_api.fbgemm_pack(values[:, :tail_start].contiguous(), scales),
            tail=private_api.fbgemm_pack(folded_tail, scales.new_ones(self.group_rows)),
            tail_start=tail_start,
            scales=scales,
        )
        tail_bytes = self.group_rows * stored_row_bytes(folded_tail.shape[1]) + scales.nbytes
        self.nbytes = self.out_features * stored_row_bytes(tail_start) + tail_bytes

    def multiply(self, encoded: Tensor) -> Tensor:
        weight = self.packed
        output = private_api.fbgemm_product(encoded[:, : weight.tail_start], ZERO_POINT, weight.blocks)
        # [tokens, folds, folds, tail columns] -> [tokens, folds, folds * tail columns]
        tail_inputs = (encoded[:, None, None, weight.tail_start :] * self.identity).flatten(2)
        tail_sums = private_api.fbgemm_product(tail_inputs, ZERO_POINT, weight.tail).flatten(1)
        # `addcmul_` could round differently from one batch size to another.
        return output.add_(tail_sums[:, : self.out_features].mul_(weight.scales))


class _FoldedWeight(NamedTuple):
    blocks: Any
    tail: Any
    tail_start: int  # the index of the tail's first column
    scales: Tensor


_MATRICES_BY_HANDLE: WeakValueDictionary[int, _PackedMatrix] = WeakValueDictionary()


def _packed_product(encoded: Tensor, handle: Tensor, out_features: int) -> Tensor:
    return _MATRICES_BY_HANDLE[int(handle)].multiply(encoded)


def _packed_product_shape(encoded: Tensor, handle: Tensor, out_features: int) -> Tensor:
    return encoded.new_empty(encoded.shape[0], out_features, dtype=torch.float32)


# An operator that is defined this way costs less to call than one from `torch.library.custom_op`.
_OPERATORS = torch.library.Library("shardline", "FRAGMENT")
_OPERATORS.define("packed_product(Tensor encoded, Tensor handle, SymInt out_features) -> Tensor")
_OPERATORS.impl("packed_product", _packed_product, "CPU")
_OPERATORS.impl("packed_product", _packed_product_shape, "Meta")

MatrixFactory = Callable[[int, int], QuantizedMatrix]  # takes `out_features` and `in_features`


def require_kernels(quantization: str, device: torch.device) -> None:
    """Raises a `UserError` if the device cannot multiply in this format."""
    if not is_gpu(device):
        if quantization == "fp8":
            raise UserError("rollout.quantization=fp8 needs a GPU. On a CPU, set rollout.quantization=int8.")
        if not _is_exact(OneDnnMatrix, INT7_MAX):
            raise UserError(
                "rollout.quantization=int8 needs oneDNN's int8 kernels, which this build of torch lacks for "
                "this CPU. Remove the setting."
            )
    elif quantization == "fp8":
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < FP8_CAPABILITY:
            raise UserError(
                "rollout.quantization=fp8 needs a GPU with compute capability 8.9 or higher, and the "
                f"{device_name(device)} has {major}.{minor}. Set rollout.quantization=int8."
            )


def choose_kernel(quantization: str, device: torch.device, max_response_tokens: int) -> MatrixFactory:
    """Returns a function that creates an empty matrix, with the best kernel for its shape on this device."""
    require_kernels(quantization, device)

    def new_matrix(out_features: int, in_features: int) -> QuantizedMatrix:
        if is_gpu(device):
            return Fp8Matrix(out_features) if quantization == "fp8" else Int8Matrix(out_features)
        if has_int8_dot_products():
            return OneDnnMatrix(out_features, INT8_MAX)
        layout = fbgemm_layout(in_features, max_response_tokens)
        if layout is None or not _is_exact(FbgemmMatrix, INT7_MAX):
            return OneDnnMatrix(out_features, INT7_MAX)
        if layout.folds == 1:
            return FbgemmMatrix(out_features, INT7_MAX)
        return FoldedFbgemmMatrix(out_features, INT7_MAX, layout.folds)

    return new_matrix


def has_int8_dot_products() -> bool:
    """Whether oneDNN adds int8 products in 32 bits.

    This runs a product instead of reading the CPU's flags, because ONEDNN_MAX_CPU_ISA can overrule them.
    """
    return _is_exact(OneDnnMatrix, INT8_MAX)


@cache
def _is_exact(kind: type[_PackedMatrix], max_weight: int) -> bool:
    """Whether the kernel exists, and adds up the largest possible products without saturating."""
    size = 64
    matrix = kind(size, max_weight)
    try:
        matrix.store(torch.full((size, size), max_weight, dtype=torch.int8), torch.ones(size))
        output = matrix(torch.full((size, size), float(INT8_MAX)), torch.ones(size, 1))
    except (AttributeError, RuntimeError):  # This build of torch lacks the operators, or a kernel for them.
        return False
    return bool((output == size * INT8_MAX * max_weight).all())
