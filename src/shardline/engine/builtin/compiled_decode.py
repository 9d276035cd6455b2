"""Runs the transformer blocks of a decode step through torch.compile.

A decode step multiplies a few rows by each weight, and between those products it calls thousands of small
operators. Compiling replaces the small operators with a few fused kernels per block.

The unit of compilation is one block, because compiling a whole model takes many minutes. The block's weights
and its part of the KV cache are inputs of the compiled code, and the numbers of rows and pages are symbolic.
One compilation therefore serves all blocks of the same kind, all versions of the weights and all batches.

Each call through torch.compile spends time in Python, to check that the compiled code applies. On a GPU, the
CUDA graph skips that work. On a CPU, `block_replay.py` does. Prefill and extend passes are not compiled.
"""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardline.compat import private_api
from shardline.config.schema import Config
from shardline.engine.builtin import block_replay
from shardline.engine.builtin.decode import DecodeInputs, DecodeMode
from shardline.model.kernels import fusion
from shardline.runtime.device import DeviceKind, is_gpu

log = logging.getLogger(__name__)

# On a CPU, compiling saves about 0.7 ms in each call of a block. It takes about 20 seconds the first time,
# and several seconds once torch has cached the result. A run with this many calls repays that time.
MIN_BLOCK_CALLS = 50_000
# A shallower model spends much of its step outside the blocks, and has less to gain.
MIN_BLOCKS = 8


def should_compile(config: Config, device_kind: DeviceKind, num_blocks: int) -> bool:
    """Applies `model.fused` to the decode step. On a CPU, `auto` compiles only if the run is long enough."""
    if config.algorithm.routing_replay:  # Its hooks store each layer's experts in Python.
        return False
    block_calls = num_blocks * config.response_tokens * config.train.steps
    repays = num_blocks >= MIN_BLOCKS and block_calls >= MIN_BLOCK_CALLS
    return config.model.fuses(by_default=device_kind.fast_path or repays)


class CompiledBlocks:
    """Replaces the `forward` method of each block with one that runs compiled code in decode steps.

    A block that cannot be compiled as one graph, for example because its experts read a tensor on the host,
    runs uncompiled for the rest of the engine's life. So do all blocks that have the same kinds of layers.
    The same happens when a block needs a compilation beyond the limit in `private_api.compiler_settings`.
    """

    def __init__(self, blocks: list[nn.Module], device: torch.device) -> None:
        log.info("The torch engine will compile its decode step. Set model.fused=false to skip that.")
        self.on_gpu = is_gpu(device)
        self.uncompilable: set[frozenset[type]] = set()
        self.kinds: set[frozenset[type]] = set()
        for block in blocks:
            layer_types = frozenset(type(layer) for layer in block.modules())
            self.kinds.add(layer_types)
            block.forward = partial(self._forward, block, layer_types)

    @property
    def in_use(self) -> bool:
        """Whether any block is compiled, or may still be."""
        return self.kinds != self.uncompilable

    def _forward(self, block: nn.Module, layer_types: frozenset[type], /, *args: Any, **kwargs: Any) -> Any:
        mode = kwargs.get("forward_mode")
        if not isinstance(mode, DecodeMode) or layer_types in self.uncompilable:
            return type(block).forward(block, *args, **kwargs)
        del kwargs["forward_mode"]

        # Attention advances `next_layer`, but a compiled block never sees this `mode`, so we advance it here.
        layer = mode.next_layer
        recorded_call = mode.recorded_calls.get(layer)
        if recorded_call:
            mode.next_layer += 1
            return recorded_call.replay(args, kwargs)

        try:
            output = self._run_compiled(block, mode, args, kwargs)
        except private_api.compiler_errors() as error:
            # The compiler fails before any of the block has run, so the block can start again.
            self.uncompilable.add(layer_types)
            reason = str(error).strip().partition("\n")[0]
            log.info("The torch engine could not compile %s for decoding: %s", type(block).__name__, reason)
            return type(block).forward(block, *args, forward_mode=mode, **kwargs)
        mode.next_layer += 1
        return output

    def _run_compiled(
        self, block: nn.Module, mode: DecodeMode, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        layer = mode.next_layer
        # The block sees its own layer as the only one, so the compiled code contains no layer number.
        inputs = mode.inputs._replace(caches=mode.inputs.caches[layer : layer + 1])
        if self.on_gpu:
            return fusion.call_as_one_graph(_run_block, block, inputs, args, kwargs)

        with block_replay.watch_generated_code() as calls:
            backend = block_replay.backend
            output = fusion.call_as_one_graph(_run_block, block, inputs, args, kwargs, backend=backend)
        recorded_call = block_replay.record(calls, args, kwargs, output)
        if recorded_call:
            mode.recorded_calls[layer] = recorded_call
        return output


def _run_block(block: nn.Module, inputs: DecodeInputs, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the block's own code. This is the function that gets compiled."""
    # The kernels are much faster if the sizes that never change are known.
    for tensor in block_replay.tensor_arguments(args, kwargs):
        is_features = tensor.is_floating_point() or tensor.is_complex()  # M-RoPE's positions are 3-D too.
        if is_features and tensor.ndim == 3:  # [1, rows, features]
            private_api.mark_static(tensor, dims=(0, 2))
    for cache in inputs.caches[0]:
        private_api.mark_static(cache.keys, dims=(1, 2, 3))
        private_api.mark_static(cache.values, dims=(1, 2, 3))

    mode = DecodeMode(inputs, recorded_calls={})
    output: Tensor = type(block).forward(block, *args, forward_mode=mode, **kwargs)
    if mode.next_layer != 1:  # torch.compile reports this as a failure to compile, so the block falls back.
        raise ValueError("A compiled block must have exactly one attention layer.")
    return output
