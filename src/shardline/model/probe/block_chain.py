"""Finds out whether a model's blocks form a simple chain, which pipeline parallelism needs.

A pipeline stage sends only the hidden states to the next stage. That is enough if the model runs as

    embeddings -> block 0 -> block 1 -> ... -> last block -> final norm

and each module reads nothing that depends on weights, apart from the output of the module before it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardline.compat import private_api
from shardline.weights.building import ModelParts


class ModuleCall(NamedTuple):
    """One call of a module in a forward pass."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def record_calls(parts: ModelParts) -> list[ModuleCall]:
    """Returns a list to which later forward passes append their calls.

    It records the blocks, and those other children of the backbone that have weights.
    """
    calls: list[ModuleCall] = []

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls.append(ModuleCall(module, args, kwargs, output))

    modules = list(parts.blocks)
    for child in parts.backbone.children():
        if child is not parts.blocks and list(child.parameters()):
            modules.append(child)
    for module in modules:
        module.register_forward_hook(record, with_kwargs=True)
    return calls


def is_simple_chain(parts: ModelParts, calls: list[ModuleCall]) -> bool:
    """Judges the `calls` of one forward pass over a single token, which must have run with gradients."""
    chain = _without_leading_embeddings(calls)
    blocks = list(parts.blocks)
    if [call.module for call in chain[: len(blocks)]] != blocks:
        return False
    if not _covers_all_parameters(parts.backbone, calls):
        return False
    previous_output = None
    for call in chain:
        if not _only_transforms_hidden_states(call, parts.config.hidden_size):
            return False
        if previous_output is not None and not torch.equal(call.args[0], previous_output):
            return False
        previous_output = call.output
    return True


def _without_leading_embeddings(calls: list[ModuleCall]) -> list[ModuleCall]:
    for index, call in enumerate(calls):
        if not isinstance(call.module, nn.Embedding):
            return calls[index:]
    return calls


def _covers_all_parameters(backbone: nn.Module, calls: list[ModuleCall]) -> bool:
    """Returns whether every parameter of the backbone belongs to a module that was called."""
    called_parameters = {id(parameter) for call in calls for parameter in call.module.parameters()}
    return len(called_parameters) == len(list(backbone.parameters()))


def _only_transforms_hidden_states(call: ModuleCall, hidden_size: int) -> bool:
    """Returns whether a call maps its first argument to hidden states, and reads no other activations."""
    if not call.args or isinstance(call.module, nn.Embedding):
        return False
    if not isinstance(call.output, Tensor) or call.output.shape != (1, 1, hidden_size):
        return False
    for argument in (*call.args[1:], *call.kwargs.values()):
        if isinstance(argument, Mapping):
            argument = dict(argument)  # torch looks for tensors inside a dict, but not inside every mapping
        # Masks and rotary embeddings need no gradient, and every stage can compute them for itself.
        for leaf in private_api.leaves([argument]):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                return False
    return True
