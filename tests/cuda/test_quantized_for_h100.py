"""The quantized layers build for an H100: Triton's kernels around the 8-bit products."""

import pytest
import torch
from h100_compiler import compile_for_h100

from shardline.compat import private_api
from shardline.engine.builtin.quantized_kernels import choose_kernel
from shardline.engine.builtin.quantized_layers import QuantizedHead, QuantizedLinear
from shardline.weights.quantization import MatrixSource
from support.ranks import on_ranks
from support.rehearsal import rehearse

DEVICE = torch.device("cpu")  # which the rehearsal treats as a GPU
SECONDS = 900


def run_layer(layer, x):
    return layer(x)


@torch.no_grad()
def compile_layers():
    rehearse()
    compiler = compile_for_h100()
    torch.manual_seed(0)
    weight = torch.randn(67, 256).bfloat16()  # Its rows have to be padded.
    for quantization, kind in (("int8", QuantizedLinear), ("fp8", QuantizedLinear), ("int8", QuantizedHead)):
        compiler.reset()
        matrix = choose_kernel(quantization, DEVICE, 512)(*weight.shape)
        layer = kind([MatrixSource("weight", tuple(weight.shape))], matrix, None, torch.bfloat16, DEVICE)
        for row_slice in layer.slices(weight.numel()):
            row_slice.consume(weight[row_slice.rows])

        compiled = torch.compile(run_layer, dynamic=True, fullgraph=True)
        kernel_counts = []
        for num_rows in (4, 100):
            x = torch.randn(1, num_rows, 256).bfloat16()
            with private_api.compiler_settings(forgiving=False):
                output = compiled(layer, x)
            exact = x.float() @ weight.float().T
            assert (output - exact).norm() < 0.05 * exact.norm()
            kernel_counts.append(compiler.kernels["run_layer"]["forward"])
        assert 0 < kernel_counts[0] == kernel_counts[1], "one compilation serves few rows and many"


@pytest.mark.timeout(SECONDS)
def test_int8_and_fp8_layers_and_the_head():
    on_ranks(1, compile_layers, timeout=SECONDS)
