"""Calls a compiled block's generated C++ code directly. It does for a CPU what a CUDA graph does for a GPU.

torch.compile checks its assumptions and collects the inputs anew at every call. In a decode step on a CPU,
that takes as long as the small operators that compiling has removed. But steps of the same shape give a block
the same tensor objects for its weights, its cache and the index tables. Only the tensors that the model
passes to the block are new, such as the hidden states and the rotary embeddings.

The first step of a shape therefore goes through torch.compile, and records the call of the generated code:

    generated([weight_1, ..., keys, values, tables, hidden, cos, sin])

Later steps put their own `hidden`, `cos` and `sin` into that list, and call the same function.

A replay checks nothing, so a recorded call must be dropped before any of its other inputs is replaced. It is
kept in the step's `DecodeBuffers`, which ensures that:

- Tables: a new batch of the same shape overwrites them in place. Another shape gets new buffers.
- Cache: pages move in place. `DecodeRunner.reset_graphs` drops the buffers before a pool is resized.
- Weights: they change only between calls of `TorchEngine.run`, and each call has its own `DecodeRunner`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline.compat import private_api

GeneratedCode = Callable[[list[Any]], list[Any]]  # It empties the list of inputs that it is given.


class GeneratedCall(NamedTuple):
    """One call of the code that Inductor has generated."""

    function: GeneratedCode
    inputs: list[Any]
    outputs: list[Any]


class Slot(NamedTuple):
    """An input of the generated code that is new in every step."""

    position: int  # in the inputs of the generated code
    argument: int  # in the block's `tensor_arguments`


class RecordedCall(NamedTuple):
    """A block's call of its generated code. It holds the weights, cache and tables by reference."""

    function: GeneratedCode
    inputs: list[Tensor | None]  # None in each slot
    slots: list[Slot]

    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        arguments = tensor_arguments(args, kwargs)
        inputs = self.inputs.copy()
        for position, argument in self.slots:
            inputs[position] = arguments[argument]
        return self.function(inputs)[0]


_watched_calls: ContextVar[list[GeneratedCall]] = ContextVar("watched_calls")


def backend(graph: Any, example_inputs: list[Any], options: dict[str, Any]) -> Any:
    """A backend for torch.compile. Its code must be called within `watch_generated_code`."""
    return private_api.compile_to_cpp(graph, example_inputs, options, wrap=lambda code: partial(_call, code))


def _call(function: GeneratedCode, inputs: list[Any]) -> list[Any]:
    original_inputs = inputs.copy()
    outputs = function(inputs)
    _watched_calls.get().append(GeneratedCall(function, original_inputs, list(outputs)))
    return outputs


@contextmanager
def watch_generated_code() -> Iterator[list[GeneratedCall]]:
    """Collects the calls of code that `backend` has compiled."""
    calls: list[GeneratedCall] = []
    token = _watched_calls.set(calls)
    try:
        yield calls
    finally:
        _watched_calls.reset(token)


def record(
    calls: list[GeneratedCall], args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> RecordedCall | None:
    """Returns how to repeat a block's call, or None if the block must go through torch.compile in every step.

    A replay runs no Python code of the block. The block must therefore have made exactly one call of
    generated code, and have returned that call's only output.

    Args:
        calls: The calls of generated code that the block has made.
        args: The block's positional arguments.
        kwargs: The block's keyword arguments.
        output: What the block has returned.
    """
    if len(calls) != 1 or not all(_is_plain(value) for value in (*args, *kwargs.values())):
        return None
    (call,) = calls
    if len(call.outputs) != 1 or call.outputs[0] is not output:
        return None

    argument_by_id = {id(tensor): index for index, tensor in enumerate(tensor_arguments(args, kwargs))}
    inputs: list[Tensor | None] = []
    slots = []
    for position, value in enumerate(call.inputs):
        if id(value) in argument_by_id:
            slots.append(Slot(position, argument_by_id[id(value)]))
            inputs.append(None)
        elif isinstance(value, Tensor):
            inputs.append(value)
        else:
            # A symbolic size. The generated code takes only tensors, and would convert it at every call.
            inputs.append(torch.tensor(value))
    if not any(slot.argument == 0 for slot in slots):  # The code was given a copy of the hidden states.
        return None
    return RecordedCall(call.function, inputs, slots)


def tensor_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors among a block's arguments, including those in tuples."""
    tensors = []
    for value in (*args, *kwargs.values()):
        if type(value) is tuple:
            tensors += [item for item in value if isinstance(item, Tensor)]
        elif value is not None and isinstance(value, Tensor):
            tensors.append(value)
    return tensors


def _is_plain(value: Any) -> bool:
    """Whether `tensor_arguments` finds every tensor in this argument. It would miss those in a dict or list.

    Numbers and strings are assumed to be the same in all steps of one shape.
    """
    items = value if type(value) is tuple else (value,)
    return all(isinstance(item, Tensor | int | float | str | None) for item in items)
