"""Routing replay: an engine records the experts that each token took, and the trainer takes the same.

A token's routes are one row: for each layer in turn, the numbers of its experts, counted from 1. A row of
zeros is unknown, and leaves the choice to the router.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardline.model.probe.capabilities import Capabilities
from shardline.model.probe.tiny_model import random_model, trying_out
from shardline.parallel.expert import expert_modules
from shardline.weights.building import ModelParts


def _expert_layers(parts: ModelParts) -> Iterator[tuple[int, nn.Module, str]]:
    for layer, block in enumerate(parts.blocks):
        yield from ((layer, block, name) for name in expert_modules(block))


class RoutingRecorder:
    """Sees which experts a model's passes choose."""

    def __init__(self, parts: ModelParts) -> None:
        self.layers, self.chosen = len(parts.blocks), dict[int, Tensor]()
        for layer, block, name in _expert_layers(parts):
            block.get_submodule(name).register_forward_pre_hook(partial(self._see, layer), with_kwargs=True)

    def _see(self, layer: int, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.chosen[layer] = (*args, *kwargs.values())[1]

    def last(self) -> Tensor:
        """A row for each token of the last pass."""
        dense = torch.zeros_like(next(iter(self.chosen.values())))
        return (torch.cat([self.chosen.get(layer, dense) for layer in range(self.layers)], 1) + 1).short()


class _Choosing(TorchFunctionMode):
    """Replaces a router's choice. Its weights for those experts, and their gradients, stay its own."""

    def __init__(self, given: Tensor, experts: int) -> None:
        self.given, self.experts = given, experts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].shape[-1] != self.experts:
            return result
        if result.indices.numel() != self.given.numel():
            return result
        given = self.given.reshape(result.indices.shape)
        indices = torch.where(given > 0, given - 1, result.indices)
        return torch.return_types.topk((args[0].gather(-1, indices), indices))


class RoutingReplay:
    """Makes a model's routers follow `routed_experts`, which has a row for each token of the pass."""

    def __init__(self, parts: ModelParts) -> None:
        self.routed_experts: Tensor | None = None
        self.layers = len(parts.blocks)
        for layer, block, name in _expert_layers(parts):
            owner, count = name.rpartition(".")[0], len(block.get_parameter(f"{name}.down_proj"))
            router = block.get_submodule(owner) if owner else getattr(block, "router", nn.Module())
            router.forward = torch.compiler.disable(partial(self._forward, layer, count, router.forward))

    def _forward(self, layer: int, experts: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.routed_experts is None:
            return forward(*args, **kwargs)
        with _Choosing(self.routed_experts.unflatten(1, (self.layers, -1))[:, layer].long(), experts):
            return forward(*args, **kwargs)

    def bound(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """To the present routes: other packs may run before a block is recomputed."""
        routed_experts = self.routed_experts

        def run(*args: Any, **kwargs: Any) -> Any:
            self.routed_experts = routed_experts
            return forward(*args, **kwargs)

        return run


@torch.no_grad()
def can_replay(capabilities: Capabilities) -> bool:
    """Whether the model's small copy takes the routes of other tokens when it is told to."""
    if capabilities.tiny_config is None:
        return False
    with trying_out(capabilities.tiny_config):
        parts, ids = random_model(capabilities.tiny_config, "eager"), torch.arange(3, 20)[None]
        if not list(_expert_layers(parts)):
            return False
        recorder, replay = RoutingRecorder(parts), RoutingReplay(parts)
        parts.model(input_ids=ids, use_cache=False)
        replay.routed_experts = recorder.last()
        parts.model(input_ids=ids + 20, use_cache=False)
        return torch.equal(recorder.last(), replay.routed_experts)
