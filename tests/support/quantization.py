"""Quantization to so many levels that only a real fault, and not the rounding, changes the log-probs."""

from unittest import mock

import torch

from shardline.engine.builtin import quantized
from shardline.engine.builtin.quantized_kernels import QuantizedMatrix

LEVELS = 2**24


class FineMatrix(QuantizedMatrix):
    dtype = torch.int32

    def __init__(self, out_features, in_features):
        super().__init__(out_features, max_weight=LEVELS)

    def store(self, values, scales):
        self.dequantized = values * scales[:, None]

    def free(self):
        self.dequantized = None

    def forward(self, inputs, input_scales):
        return (inputs * input_scales) @ self.dequantized.T


def without_rounding():
    """An engine that starts in this context goes through every step of quantization but the kernel."""
    return mock.patch.object(quantized, "choose_kernel", return_value=FineMatrix)
