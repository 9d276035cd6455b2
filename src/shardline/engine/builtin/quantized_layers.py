"""The modules that replace a model's linear layers under `rollout.quantization`.

Each token's input is rounded to 8 bits with a scale of its own, so no token affects another. The forward
passes of the linear layers are plain tensor code around one product, and torch.compile can trace them.
`weights/quantization.py` explains the scales and the rotation.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardline.compat import private_api
from shardline.engine.builtin.quantized_kernels import QuantizedMatrix
from shardline.runtime.device import is_gpu
from shardline.weights.quantization import (
    MatrixSource,
    RowSlice,
    rotate,
    rotation_for,
    row_scales,
    split_rows,
)

MAX_TOKENS = 4096  # A longer input is split, to limit the memory of a product's 32-bit temporaries.
# The statistics of the head's columns come from about this many evenly spaced slices, of this many rows each.
HEAD_SAMPLE_SLICES = 16
HEAD_SAMPLE_SLICE_ROWS = 64
MIN_COLUMN_SCALE = 0.01  # relative to the mean column, because the sample may miss a column's large rows


class QuantizedLinear(nn.Module):
    """Stands in for `nn.Linear` or GPT-2's `Conv1D`. It can run only after a weight update.

    An update passes each of the layer's `slices` to `_quantize`. The last one completes the matrix.

    Args:
        sources: Where the actor keeps the weight. Several sources are concatenated by rows.
        matrix: Stores the quantized weight, and multiplies by it.
        bias: The replaced layer's bias, which stays an ordinary parameter.
        dtype: The dtype that the model computes in.
        device: The engine's device.
    """

    def __init__(
        self,
        sources: list[MatrixSource],
        matrix: QuantizedMatrix,
        bias: nn.Parameter | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.sources = sources
        self.in_features = sources[0].in_features
        self.out_features = matrix.out_features
        self.matrix = matrix
        self.bias = bias
        # Some models read the dtype or the device of a layer from its weight.
        self.weight = torch.empty(0, dtype=dtype, device=device)

        self.rotation: Tensor | None = None
        if not matrix.dtype.is_floating_point:  # fp8 keeps its relative precision beside an outlier.
            self.rotation = rotation_for(self.in_features, dtype if is_gpu(device) else torch.float32, device)

        # The rows that have arrived during a weight update, until the matrix is whole.
        self._new_values = torch.empty(0)
        self._new_scales = torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        if not torch.compiler.is_compiling() and len(rows) > MAX_TOKENS:
            chunks = [self.forward(chunk) for chunk in rows.split(MAX_TOKENS)]
            return torch.cat(chunks).reshape(*x.shape[:-1], self.out_features)
        output = self._product(rows)
        if self.bias is not None:
            output = output + self.bias
        return output.to(x.dtype).reshape(*x.shape[:-1], self.out_features)

    def _product(self, rows: Tensor) -> Tensor:
        """Quantizes [tokens, in_features] and multiplies it by the matrix, without the bias."""
        if self.rotation is not None:
            rows = rotate(rows.to(self.rotation.dtype), self.rotation)
        rows = rows.float().contiguous()
        scales = row_scales(rows, self.matrix.max_input)
        return self.matrix(rows / scales, scales)

    def slices(self, max_numel: int) -> list[RowSlice]:
        """Returns the slices of the weight that this layer must be given, in order, in each update."""
        slices = []
        offset = 0
        for source in self.sources:
            for rows in split_rows(source, max_numel):
                own_rows = range(offset + rows.start, offset + rows.stop)
                slices.append(RowSlice(source, rows, partial(self._quantize, own_rows)))
            offset += source.out_features
        return slices

    def _quantize(self, rows: range, weight: Tensor) -> None:
        if rows.start == 0:
            self._new_values = weight.new_empty(self.out_features, self.in_features, dtype=self.matrix.dtype)
            self._new_scales = weight.new_empty(self.out_features, dtype=torch.float32)

        weight = weight.float()
        if self.rotation is not None:
            weight = rotate(weight, self.rotation.float() / len(self.rotation))
        scales = row_scales(weight, self.matrix.max_weight)
        values = weight / scales
        if not self.matrix.dtype.is_floating_point:
            values.round_()
        self._new_values[rows.start : rows.stop] = values
        self._new_scales[rows.start : rows.stop] = scales[:, 0]

        if rows.stop == self.out_features:
            self.matrix.store(self._new_values, self._new_scales)
            self._drop_new_rows()

    def free(self) -> None:
        self.matrix.free()
        self._drop_new_rows()

    def _drop_new_rows(self) -> None:
        self._new_values = torch.empty(0)
        self._new_scales = torch.empty(0)


@dataclass
class _Uncollected:
    """The latest input of a `MergedLinear`, and the parts of its output that have not been asked for yet."""

    input: Tensor | None = None
    outputs: dict[int, Tensor] = field(default_factory=dict)


class MergedLinear(QuantizedLinear):
    """Computes layers that read the same input, such as the queries, keys and values, in one product.

    The model still calls each layer by itself, through a `MergedPart`. The first call computes all the
    outputs, and the other calls collect theirs. A call with any other input simply computes them again.
    """

    def __init__(
        self, sources: list[MatrixSource], matrix: QuantizedMatrix, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(sources, matrix, None, dtype, device)
        self.sizes = tuple(source.out_features for source in sources)
        self.uncollected = _Uncollected()

    def part(self, index: int, x: Tensor) -> Tensor:
        uncollected = self.uncollected
        if uncollected.input is not x or index not in uncollected.outputs:
            uncollected.input = x
            uncollected.outputs = dict(enumerate(self.forward(x).split(self.sizes, -1)))
        output = uncollected.outputs.pop(index)
        if not uncollected.outputs:
            uncollected.input = None
        return output

    def free(self) -> None:
        super().free()
        self.uncollected = _Uncollected()


class MergedPart(nn.Module):
    """Stands in for the layer that is number `index` of a `MergedLinear`."""

    def __init__(self, merged: MergedLinear, index: int, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.merged = merged
        self.index = index
        self.in_features = merged.in_features
        self.out_features = merged.sizes[index]
        self.bias = bias
        self.weight = merged.weight

    def forward(self, x: Tensor) -> Tensor:
        output = self.merged.part(self.index, x)
        return output.contiguous() if self.bias is None else output + self.bias


class QuantizedHead(QuantizedLinear):
    """The output layer. Its logits are float32, as the trainer's are.

    The last hidden state can have huge channels, whose columns of the weight are nearly constant. In GPT-2
    they are 400 times the typical channel, which is too much for the rotation. So each column is
    standardized before it is quantized, and the input makes up for that:

        x @ weight.T  ==  (x * column_scales) @ ((weight - column_means) / column_scales).T + x @ column_means

    This holds for any means and scales, so a sample of the rows is enough to estimate them. `slices` asks for
    that sample first, and then for the whole matrix.
    """

    column_means: Tensor  # [in_features]
    column_scales: Tensor  # [in_features]

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).float()
        logits = self._product(rows * self.column_scales) + (rows * self.column_means).sum(-1, keepdim=True)
        if self.bias is not None:
            logits = logits + self.bias
        return logits.reshape(*x.shape[:-1], self.out_features)

    def slices(self, max_numel: int) -> list[RowSlice]:
        (source,) = self.sources
        row_ranges = split_rows(source, min(max_numel, HEAD_SAMPLE_SLICE_ROWS * self.in_features))
        sampled_ranges = row_ranges[:: max(1, len(row_ranges) // HEAD_SAMPLE_SLICES)]
        sample = [RowSlice(source, rows, partial(self._add_to_sample, rows)) for rows in sampled_ranges]
        return sample + super().slices(max_numel)

    def _add_to_sample(self, rows: range, weight: Tensor) -> None:
        if rows.start == 0:
            self._sample: list[Tensor] = []
        self._sample.append(weight.to(torch.float32, copy=True))

    def _quantize(self, rows: range, weight: Tensor) -> None:
        if rows.start == 0:
            deviations, self.column_means = torch.std_mean(torch.cat(self._sample), dim=0, correction=0)
            self._sample = []
            relative = (deviations / deviations.mean()).nan_to_num(1.0)  # Equal rows give 0 / 0.
            self.column_scales = relative.clamp_min(MIN_COLUMN_SCALE)
        super()._quantize(rows, (weight - self.column_means).div_(self.column_scales))


@torch.compiler.disable  # The sizes depend on the routing.
def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The forward pass of a stack of experts, whose matrices are in `quantized_up` and `quantized_down`.

    It reads the routing on the host, so it suits only a CPU. The inputs are [tokens, hidden_size],
    [tokens, top_k] and [tokens, top_k].
    """
    outputs = hidden_states.new_zeros(*top_k_index.shape, hidden_states.shape[-1])
    for expert in top_k_index.unique().tolist():
        tokens, choices = torch.where(top_k_index == expert)
        rows = experts.quantized_up[expert](hidden_states[tokens])
        if experts.has_bias:
            up_bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
            rows = rows + up_bias[expert]
        rows = private_api.apply_gate(experts, rows) if experts.has_gate else experts.act_fn(rows)
        rows = experts.quantized_down[expert](rows)
        if experts.has_bias:
            rows = rows + experts.down_proj_bias[expert]
        outputs[tokens, choices] = rows
    return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
