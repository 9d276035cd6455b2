"""Gives the arguments of a tool call the types that the tool's schema declares."""

from typing import Any

from shardline.rendering import strict_json
from shardline.rendering.types import Schema

JSON_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Jinja prints these spellings


def convert_arguments(arguments: dict[str, Any], parameters: Schema, unquoted: bool) -> dict[str, Any]:
    """Converts the arguments that arrived as text, where the schema asks for another type.

    `unquoted` says that the call's format writes the number 7 and the string "7" alike, as XML does. Such
    a value gets another type whenever the schema allows one that fits. A string that the model put in
    quotes is converted only if the schema allows no string. A value that cannot be converted stays text.
    """
    properties = parameters.get("properties")
    if not isinstance(properties, dict):
        return arguments
    converted = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, str):
            allowed = _allowed_types(properties.get(name), parameters, set())
            converted[name] = _convert(value, allowed, unquoted)
    return converted


def _convert(text: str, allowed: set[str], unquoted: bool) -> Any:
    if allowed <= {"string"} or ("string" in allowed and not unquoted):
        return text
    try:
        value = strict_json.loads(PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    if "string" not in allowed:
        return value
    type_name = JSON_TYPE_NAMES[type(value)]
    fits = type_name in allowed or (type_name == "integer" and "number" in allowed)
    return value if fits and type_name != "string" else text


def _allowed_types(schema: Any, root: Schema, visited: set[str]) -> set[str]:
    """Returns the JSON types that a schema names, through unions and references. `visited` ends cycles."""
    if not isinstance(schema, dict):
        return set()
    allowed = _own_types(schema)
    for keyword in ("anyOf", "oneOf", "allOf"):
        for alternative in _as_list(schema.get(keyword)):
            allowed |= _allowed_types(alternative, root, visited)
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference not in visited:
        visited.add(reference)
        allowed |= _allowed_types(_resolve(reference, root), root, visited)
    if allowed and schema.get("nullable"):  # how transformers writes an optional type
        allowed.add("null")
    return allowed


def _own_types(schema: Schema) -> set[str]:
    declared = {name for name in _as_list(schema.get("type")) if isinstance(name, str)}
    if declared:
        return declared
    choices = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    return {JSON_TYPE_NAMES.get(type(choice), "string") for choice in choices}


def _resolve(reference: str, root: Schema) -> Any:
    """Follows a reference within the tool's own schema, such as #/$defs/Point."""
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
