"""`rollout.quantization`: replaces the layers of the engine's model, and updates their weights.

`model/quantizable.py` lists the matrices. In each weight update, `weights/quantization.py` fetches their rows
from the actor, the modules of `quantized_layers.py` round them to 8 bits, and the classes of
`quantized_kernels.py` store the result and multiply by it.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import nn

from shardline.engine.builtin.quantized_kernels import choose_kernel
from shardline.engine.builtin.quantized_layers import (
    MergedLinear,
    MergedPart,
    QuantizedHead,
    QuantizedLinear,
    experts_forward,
)
from shardline.model.quantizable import Quantizable
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.weights.building import ModelParts
from shardline.weights.quantization import MatrixSource, SlicedResharder

log = logging.getLogger(__name__)

# Sibling layers that read the same input share one product. For a small batch, calling a kernel and
# quantizing its input cost as much as a small product itself.
MERGED_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class QuantizedWeights:
    """The quantized matrices of the torch engine. The constructor changes the model in place.

    The replaced weights are no longer parameters of the model. Everything that still is one, such as a bias
    or an embedding that the head is tied to, is left to the engine's ordinary reshard.

    Args:
        parts: The engine's model.
        quantizable: The weights to quantize.
        quantization: "int8" or "fp8".
        mesh: The ranks that take part in a weight update.
        dtype: The dtype that the model computes in.
        bucket_bytes: The size of the buffer through which the actor's unquantized rows arrive.
        max_response_tokens: The length limit of a response, on which the best CPU kernel depends.
    """

    def __init__(
        self,
        parts: ModelParts,
        quantizable: Quantizable,
        quantization: str,
        mesh: Mesh,
        dtype: torch.dtype,
        bucket_bytes: int,
        max_response_tokens: int,
    ) -> None:
        self.numel = quantizable.numel
        self.dtype = dtype
        self.device = mesh.device
        self.new_matrix = choose_kernel(quantization, mesh.device, max_response_tokens)

        model = parts.model
        single_layers = dict(quantizable.linears)
        for names in _mergeable_siblings(quantizable.linears):
            self._merge(model, {name: single_layers.pop(name) for name in names})
        for name, source in single_layers.items():
            model.set_submodule(name, self._new_linear(source, model.get_submodule(name).bias))
        for name, stacks in quantizable.experts.items():
            self._replace_experts(model.get_submodule(name), *stacks)
        if quantizable.head:
            self._replace_head(parts, quantizable.head, max_response_tokens)

        self.layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
        max_numel = bucket_bytes // dtype.itemsize
        slices = [row_slice for layer in self.layers for row_slice in layer.slices(max_numel)]
        self.resharder = SlicedResharder(mesh, slices, dtype, bucket_bytes)
        if mesh.is_rank0:
            self._report(quantization, quantizable)

    def _new_linear(self, source: MatrixSource, bias: Any = None) -> QuantizedLinear:
        matrix = self.new_matrix(source.out_features, source.in_features)
        return QuantizedLinear([source], matrix, bias, self.dtype, self.device)

    def _merge(self, model: Any, sources: dict[str, MatrixSource]) -> None:
        siblings = list(sources.values())
        matrix = self.new_matrix(sum(source.out_features for source in siblings), siblings[0].in_features)
        merged = MergedLinear(siblings, matrix, self.dtype, self.device)
        for index, name in enumerate(sources):
            model.set_submodule(name, MergedPart(merged, index, model.get_submodule(name).bias))

    def _replace_experts(self, experts: nn.Module, up: MatrixSource, down: MatrixSource) -> None:
        """Replaces the two [experts, ...] parameters with a `QuantizedLinear` for each expert.

        The module itself stays, because it has the biases, the activation and routing replay's hook.
        """
        for attribute, stack in (("quantized_up", up), ("quantized_down", down)):
            layers = [self._new_linear(replace(stack, expert=index)) for index in range(stack.shape[0])]
            setattr(experts, attribute, nn.ModuleList(layers))
            delattr(experts, stack.name.rpartition(".")[2])
        experts.forward = MethodType(experts_forward, experts)

    def _replace_head(self, parts: ModelParts, source: MatrixSource, max_response_tokens: int) -> None:
        # The head is int8 under fp8 too. The fp8 kernel rounds its results to bfloat16, in which a logit
        # of 40 would be off by up to 0.125.
        matrix = choose_kernel("int8", self.device, max_response_tokens)(
            source.out_features, source.in_features
        )
        head = QuantizedHead([source], matrix, parts.head.bias, self.dtype, self.device)
        if parts.tied:
            # The reshard matches parameters by name, and the actor may list the tied embedding under the
            # head's name. The head never multiplies by this weight.
            head.weight = parts.head.weight
        parts.model.set_submodule(parts.head_name, head)
        parts.head = head

    def _report(self, quantization: str, quantizable: Quantizable) -> None:
        log.info("The engine quantizes %s weights to %s.", f"{self.numel:,}", quantization)
        for reason, names in quantizable.skipped.items():
            log.warning(
                "rollout.quantization does not quantize %s or modules like it (%d in all): %s.",
                names[0],
                len(names),
                reason,
            )

    @property
    def nbytes(self) -> int:
        """The memory of the matrices and their scales after an update."""
        return sum(layer.matrix.nbytes for layer in self.layers)

    def update(self, shards: list[Shard]) -> int:
        """Quantizes the actor's weights, and returns the number of bytes received. Collective."""
        return self.resharder.run(shards)

    def free(self) -> None:
        for layer in self.layers:
            layer.free()


def _mergeable_siblings(linears: dict[str, MatrixSource]) -> Iterator[list[str]]:
    """Yields the names of each set of layers that `MERGED_SIBLINGS` describes."""
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in linears):
        for siblings in MERGED_SIBLINGS:
            names = [f"{parent}.{sibling}" for sibling in siblings]
            if all(name in linears for name in names):
                input_sizes = {linears[name].in_features for name in names}
                if len(input_sizes) == 1:
                    yield names
