"""The state of a user's own objects, as `run.steps(state=...)` saves and restores it."""

import io
import logging
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardline.errors import UserError

# What unpickling a NumPy array or scalar of a numeric type calls.
NUMPY_GLOBALS: list[Any] = [
    bytes,
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.float32(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"},
]

log = logging.getLogger(__name__)


def check_objects(objects: Any) -> None:
    if not isinstance(objects, Mapping):
        raise UserError('run.steps(state=...) takes a dict of named objects, such as {"buffer": buffer}.')
    for name, value in objects.items():
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise UserError(
                f"run.steps(state=...) cannot save {name!r}: a {type(value).__name__} has no methods "
                "state_dict() and load_state_dict(state)."
            )


def serialize(objects: Mapping[str, Any]) -> bytes:
    """Returns a copy of the objects' states. It raises now if a resumed run could not load them."""
    states = {name: value.state_dict() for name, value in objects.items()}
    buffer = io.BytesIO()
    try:
        torch.save(states, buffer)
        _deserialize(buffer.getvalue())
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise UserError(
            f"The state of {', '.join(map(repr, objects))} cannot be saved. A state_dict() may hold only "
            "tensors, NumPy arrays, numbers, strings and None, in lists, tuples, sets and dicts, because "
            f"loading a checkpoint never runs code from it.\n{error}"
        ) from None
    return buffer.getvalue()


def restore(objects: Mapping[str, Any], serialized: bytes | None) -> None:
    states = _deserialize(serialized) if serialized else {}
    for name, value in objects.items():
        if name in states:
            value.load_state_dict(states[name])
        else:
            log.warning("The checkpoint has no state for %r, so that object starts afresh.", name)
    for name in states.keys() - objects.keys():
        log.warning(
            "The checkpoint has a state for %r, but run.steps(state=...) was given no such object.", name
        )


def _deserialize(serialized: bytes) -> dict[str, Any]:
    with torch.serialization.safe_globals(NUMPY_GLOBALS):
        return torch.load(io.BytesIO(serialized), map_location="cpu", weights_only=True)
