"""Reads the JSON of a request, so that every mistake becomes an error that names its field."""

import json
import math
from typing import Any, NoReturn

from shardline.rendering.strict_json import MAX_DEPTH, replace_surrogates
from shardline.text import short_repr

# A request may repeat the policy's most deeply nested call. The extra levels are for the JSON around it.
MAX_NESTING = MAX_DEPTH + 16
TYPE_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
}


class ApiError(Exception):
    """The endpoint answers with this error, in the shape of the request's API."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str = "invalid_request"
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


class Fields:
    """A JSON object that remembers which of its fields have been read. A null field counts as absent.

    Every read also validates, so callers often discard the result: `fields.get("name", str)` alone checks a
    field's type and keeps `refuse_unread` from refusing it.

    Args:
        value: The object. Any other value raises `ApiError`.
        path: Where the object is in the request, such as `messages[2]`. It is empty for the whole body.
    """

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'The body'} must be an object, not {short_repr(value)}.", path or None)
        self.path = path
        self.values = {name: item for name, item in value.items() if item is not None}
        self._unread = set(self.values)

    def get(self, name: str, *types: type) -> Any:
        """Returns a field that has one of these types, or None if it is absent."""
        self._unread.discard(name)
        value = self.values.get(name)
        if value is not None and type(value) not in types:
            expected = " or ".join(TYPE_NAMES[kind] for kind in types)
            self.refuse(name, f"must be {expected}, not {short_repr(value)}")
        return value

    def require(self, name: str, *types: type) -> Any:
        if name not in self.values:
            self.refuse(name, "is required")
        return self.get(name, *types)

    def child(self, name: str) -> "Fields":
        """Returns a field that is an object. An absent field gives an empty object."""
        return Fields(self.get(name, dict) or {}, self.path_of(name))

    def children(self, name: str) -> list["Fields"]:
        """Returns a field that is an array of objects. An absent field gives an empty list."""
        items = self.get(name, list) or []
        return [Fields(item, f"{self.path_of(name)}[{index}]") for index, item in enumerate(items)]

    def choice(self, name: str, *supported: Any, reason: str = "") -> Any:
        """Returns a field, or None if it is absent. Any value but the supported ones is refused.

        Without `supported` values, the field must be absent. `reason` explains a refusal to the client.
        """
        self._unread.discard(name)
        value = self.values.get(name)
        if value is not None and value not in supported:
            reason = reason or f"It can be {' or '.join(map(json.dumps, supported))}"
            self.refuse(name, f"cannot be {short_repr(value)}. {reason}")
        return value

    def accept(self, *names: str) -> list[str]:
        """Marks fields as read, and returns the paths of those that are present."""
        self._unread.difference_update(names)
        return [self.path_of(name) for name in names if name in self.values]

    def refuse_unread(self) -> None:
        """Refuses any unread field, so that none is silently ignored. An empty array or object may pass."""
        for name in sorted(self._unread):
            if self.values[name] not in ([], {}):
                self.refuse(name, "is not supported by the endpoint that serves the policy")

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise ApiError(f"{self.path_of(name)} {problem}.", self.path_of(name))

    def path_of(self, name: str) -> str:
        return _join(self.path, name)


def parse_body(body: bytes) -> Fields:
    """Parses a request's body. It refuses what would fail later in a tokenizer or in the samples file."""
    try:
        value = json.loads(body)
    except RecursionError:
        raise ApiError(f"The body is nested more than {MAX_NESTING} levels deep.") from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    _check_value(value, "", MAX_NESTING)
    return Fields(value)


def _check_value(value: Any, path: str, levels_left: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ApiError(f"{path or 'The body'} must be a finite number.", path)
    if isinstance(value, str) and replace_surrogates(value) != value:
        raise ApiError(f"{path or 'The body'} is not valid Unicode: it holds half of a surrogate pair.", path)
    if isinstance(value, dict | list) and not levels_left:
        raise ApiError(f"The body is nested more than {MAX_NESTING} levels deep, at {path[:80]}.")
    if isinstance(value, list):
        for index, item in enumerate(value):
            _check_value(item, f"{path}[{index}]", levels_left - 1)
    elif isinstance(value, dict):
        for name, item in value.items():
            _check_value(name, path, levels_left)
            _check_value(item, _join(path, name), levels_left - 1)


def _join(path: str, name: str) -> str:
    name = name[:64]  # A client can send a name of any length.
    return f"{path}.{name}" if path else name
