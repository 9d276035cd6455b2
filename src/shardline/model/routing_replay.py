"""Routing replay: the engine records which experts each token used, and the trainer uses the same ones.

Rounding can make the routers of the engine and of the trainer choose different experts for a token, and
then the two compute different policies. Replay takes that difference away.

The record is called `routed_experts`. It is an int16 table of [tokens, layers * top_k], in which experts are
counted from 1. With two layers and a top-k of 2,

    [3, 1, 2, 4]    the token used experts 2 and 0 in the first layer, and 1 and 3 in the second
    [0, 0, 0, 0]    the token's experts are unknown, so the trainer's routers choose for themselves

A dense layer has columns too, which are never read.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardline.model.probe.capabilities import Capabilities
from shardline.model.probe.tiny_model import random_model, tiny_model_context
from shardline.parallel.expert import expert_modules
from shardline.weights.building import ModelParts


class _ExpertLayer(NamedTuple):
    """A block that has experts."""

    layer: int  # the index of the block
    block: nn.Module
    experts_name: str  # the name of the experts' module within the block, such as "mlp.experts"

    @property
    def experts(self) -> Any:
        return self.block.get_submodule(self.experts_name)

    @property
    def routing_module(self) -> Any:
        """The module in whose forward pass the experts are chosen.

        This is the parent of the experts, or else, if they sit directly in the block, the block's `router`.
        A block that has neither gets a module that is never called, and `can_replay` refuses the model.
        """
        parent_name = self.experts_name.rpartition(".")[0]
        if parent_name:
            return self.block.get_submodule(parent_name)
        return getattr(self.block, "router", nn.Module())


def _expert_layers(parts: ModelParts) -> Iterator[_ExpertLayer]:
    for layer, block in enumerate(parts.blocks):
        for experts_name in expert_modules(block):
            yield _ExpertLayer(layer, block, experts_name)


class RoutingRecorder:
    """Records which experts a model chose in its latest forward pass."""

    def __init__(self, parts: ModelParts) -> None:
        self.layers = len(parts.blocks)
        self.chosen: dict[int, Tensor] = {}  # by layer: [tokens, top_k], with experts counted from 0
        for expert_layer in _expert_layers(parts):
            hook = partial(self._record, expert_layer.layer)
            expert_layer.experts.register_forward_pre_hook(hook, with_kwargs=True)

    def _record(self, layer: int, _: nn.Module, args: Any, kwargs: Any) -> None:
        # transformers calls the experts with (hidden_states, top_k_index, top_k_weights).
        arguments = (*args, *kwargs.values())
        self.chosen[layer] = arguments[1]

    def routed_experts(self) -> Tensor:
        """Returns the `routed_experts` table of the latest forward pass."""
        dense_layer_filler = torch.zeros_like(next(iter(self.chosen.values())))
        columns = [self.chosen.get(layer, dense_layer_filler) for layer in range(self.layers)]
        return (torch.cat(columns, 1) + 1).short()


class _OverrideTopK(TorchFunctionMode):
    """Makes a router's call of `topk` return the recorded experts.

    Only the choice is replaced. The router's own scores for those experts are returned with it, so the
    router still gets its gradient.
    """

    def __init__(self, routed_experts: Tensor, num_experts: int) -> None:
        self.routed_experts = routed_experts  # [tokens, top_k] for one layer, counted from 1
        self.num_experts = num_experts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        # A router may call `topk` for other purposes too, such as choosing groups of experts.
        scores = args[0]
        if scores.shape[-1] != self.num_experts or result.indices.numel() != self.routed_experts.numel():
            return result
        recorded = self.routed_experts.reshape(result.indices.shape)
        indices = torch.where(recorded > 0, recorded - 1, result.indices)
        return torch.return_types.topk((scores.gather(-1, indices), indices))


class RoutingReplay:
    """Makes a model's routers follow `routed_experts`, which the caller sets before each forward pass."""

    def __init__(self, parts: ModelParts) -> None:
        self.routed_experts: Tensor | None = None  # one row per token; None lets the routers choose
        self.num_layers = len(parts.blocks)
        for expert_layer in _expert_layers(parts):
            module = expert_layer.routing_module
            num_experts = len(expert_layer.experts.down_proj)
            forward = partial(self._forward, expert_layer.layer, num_experts, module.forward)
            module.forward = torch.compiler.disable(forward)

    def _forward(self, layer: int, num_experts: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.routed_experts is None:
            return forward(*args, **kwargs)
        by_layer = self.routed_experts.unflatten(1, (self.num_layers, -1))  # [tokens, layers, top_k]
        with _OverrideTopK(by_layer[:, layer].long(), num_experts):
            return forward(*args, **kwargs)

    def bound(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a version of `forward` that always uses the current `routed_experts`.

        Activation checkpointing needs this, because other packs may run before a block is recomputed.
        """
        routed_experts = self.routed_experts

        def forward_with_same_experts(*args: Any, **kwargs: Any) -> Any:
            self.routed_experts = routed_experts
            return forward(*args, **kwargs)

        return forward_with_same_experts


@torch.no_grad()
def can_replay(capabilities: Capabilities) -> bool:
    """Tests on the model's tiny copy whether one sequence can be forced to use the experts of another."""
    if capabilities.tiny_config is None:
        return False
    with tiny_model_context(capabilities.tiny_config):
        parts = random_model(capabilities.tiny_config, "eager")
        if not list(_expert_layers(parts)):
            return False
        recorder = RoutingRecorder(parts)
        replay = RoutingReplay(parts)
        input_ids = torch.arange(3, 20)[None]
        parts.model(input_ids=input_ids, use_cache=False)
        replay.routed_experts = recorder.routed_experts()
        parts.model(input_ids=input_ids + 20, use_cache=False)
        return torch.equal(recorder.routed_experts(), replay.routed_experts)
