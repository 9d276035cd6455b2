"""Counts the bytes that a pass reads and writes outside matrix products and attention, at any width.

The model takes the GPU's branches, as in the tests' rehearsal. Unfused operators are counted by their
operands, and fused kernels by the buffers that Inductor schedules for them on this CPU. Matrix products
and attention are not computed, so a 7B model's width costs little.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor import config as inductor
from torch._inductor.output_code import CompiledFxGraph
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kit.synthetic import grpo_config, model_config, random_batch
from shardline.config.resources import Resources
from shardline.parallel.mesh import Mesh
from shardline.runtime import device
from shardline.weights.building import materialize
from support.models import sharded
from support.rehearsal import rehearse

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm}
FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.resize_}
GATHERS = {aten.embedding, aten.index_select, aten.index, aten.gather}  # read only what they return
SCATTERS = {aten.scatter_, aten.scatter_add_, aten.index_put_, aten.index_add_}  # touch only what they get
OVERWRITES = {aten.copy_, aten.fill_, aten.zero_, aten.zeros_like, aten.ones_like, aten.new_zeros}
VOCABULARY_BLOCK = 5632  # of a pack of 12,000 tokens on a GPU; it divides Qwen2.5-7B's vocabulary
PROMPT = 1 / 16  # of a response's length


def _bytes(tensors: Any) -> int:
    """What is only broadcast is read once."""
    found = [leaf for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor)]
    return sum(x[tuple(slice(None if stride else 1) for stride in x.stride())].nbytes for x in found)


class ByteCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.total = self.scheduled = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = function.overloadpacket, kwargs or {}
        if kind in PRODUCTS:
            dtype = next((each for each in args if isinstance(each, torch.dtype)), args[0].dtype)
            left, right = [each for each in args if isinstance(each, torch.Tensor)][-2:]
            return (
                kwargs["out"] if "out" in kwargs else left.new_zeros(len(left), right.shape[1], dtype=dtype)
            )
        result = function(*args, **kwargs)
        if function.namespace != "aten" or function.is_view or kind in FREE:
            return result
        if kind in GATHERS:
            self.total += 2 * _bytes(result) + _bytes(args[1:])
        elif kind in SCATTERS:
            self.total += 2 * _bytes(args[1:])
        else:
            self.total += _bytes(args[kind in OVERWRITES :]) + _bytes(result)
        return result

    def count_fused(self, run: Any) -> None:
        """A graph's bytes are known when it is compiled, for the sizes of its first call."""
        build, call = CompiledFxGraph.__init__, CompiledFxGraph.__call__

        def schedule(nodes: list[Any]) -> list[Any]:
            self.scheduled = sum(
                node.get_read_write_buffers_sizes() for node in nodes if not node.is_extern()
            )
            return nodes

        def built(graph: Any, *args: Any, **kwargs: Any) -> None:
            build(graph, *args, **kwargs)
            graph.moves = self.scheduled

        def called(graph: Any, *args: Any) -> Any:
            self.total += graph.moves
            return call(graph, *args)

        torch.compiler.reset()
        with (
            inductor.patch(_post_fusion_custom_pass=schedule, fx_graph_cache=False),
            patch.multiple(CompiledFxGraph, __init__=built, __call__=called),
            self,
        ):
            run()


def bytes_per_token(folder: Path, shape: str, fused: bool, **changes: Any) -> dict[str, float]:
    """Of one block forward, the same backward, and all that is outside the blocks in both directions.
    Also what one block keeps for its backward pass.

    Each is the difference between two packs, so that what goes by the weights drops out.
    """
    rehearse()
    lengths, layers, totals, kept = (128, 256), (1, 2), {}, {}
    model_config(shape, num_hidden_layers=2, **changes).save_pretrained(folder)
    config = grpo_config(str(folder), {"model.fused": fused, "model.dtype": "bfloat16"})
    mesh = Mesh(config.parallel)
    # In the compute type and with gradients: the passes of a trained model, without FSDP2's copies.
    model = sharded("reference", str(folder), config, mesh, Resources(), weights=False)
    materialize(model.module, mesh.device)
    model.module.requires_grad_()
    blocks = model.module.backbone.layers
    for length in lengths:
        batch = random_batch([(int(PROMPT * length), [length + 1] * 2)], model.base.parts.vocab_size)
        counter, tokens = ByteCounter(), int((2 + PROMPT) * length)

        def run(batch: Any = batch, counter: ByteCounter = counter, tokens: int = tokens) -> None:
            for count in layers:
                model.module.backbone.layers = blocks[:count]
                model.module.zero_grad()

                def loss(_: Any, outputs: Any, count: int = count) -> torch.Tensor:
                    totals[tokens, count, "forward"], counter.total = counter.total, 0
                    return outputs[0].sum()

                def keep(tensor: torch.Tensor) -> torch.Tensor:
                    kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                    return tensor

                counter.total = 0
                kept.clear()
                with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                    model.run_pass(batch.sequences, loss, entropy=False)
                totals[tokens, count, "kept"] = sum(kept.values())
                totals[tokens, count, "backward"] = counter.total

        with patch.object(
            device, "GPU", replace(device.GPU, logits_per_chunk=VOCABULARY_BLOCK * batch.tokens)
        ):
            counter.count_fused(run)

    short, long = sorted({tokens for tokens, *_ in totals})

    def slope(count: int, way: str) -> float:
        return (totals[long, count, way] - totals[short, count, way]) / (long - short)

    block = {f"block {way}": slope(2, way) - slope(1, way) for way in ("forward", "backward", "kept")}
    return block | {f"rest {way}": slope(1, way) - block[f"block {way}"] for way in ("forward", "backward")}
