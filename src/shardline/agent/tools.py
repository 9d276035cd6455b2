"""Finds a run's tools, and checks the policy's calls against their schemas."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from transformers.utils import get_json_schema

from shardline.compat import verl_tools
from shardline.errors import UserError
from shardline.plugins import load_function
from shardline.rendering.types import Schema, ToolCall
from shardline.text import short_repr

# The JSON types that each declared type accepts, besides null. In Python, a bool is a number.
ACCEPTED_TYPES = {
    "string": ["string"],
    "integer": ["integer", "boolean"],
    "number": ["number", "boolean"],
    "boolean": ["boolean"],
    "array": ["array"],
    "object": ["object"],
}
REJECTS_ANY_VALUE: dict[str, Any] = {"not": {}}


class ToolRegistry:
    """The tools that every episode has, apart from those of MCP servers.

    Tools that are `given` from Python replace those that `specs` name.
    """

    def __init__(self, specs: Sequence[str], given: Sequence[Any]) -> None:
        tools = list(given)
        if not tools:
            for spec in specs:
                tools += verl_tools.load(spec) or [load_function(spec)]
        self.schemas = [schema_of(tool) for tool in tools]
        self.tools = {tool_name(schema): tool for schema, tool in zip(self.schemas, tools, strict=True)}


def tool_name(schema: Schema) -> str:
    return schema["function"]["name"]


def schema_of(function: Callable[..., Any]) -> Schema:
    """Returns the schema that a tool declares, or derives one from its type hints and docstring."""
    try:
        return getattr(function, "tool_schema", None) or get_json_schema(function)
    except Exception as error:
        raise UserError(
            f"The tool {getattr(function, '__qualname__', function)} needs a type for each argument, "
            f"and a docstring that describes each under 'Args:'. {error}"
        ) from None


def find_call_error(call: ToolCall, schemas: list[Schema]) -> str | None:
    """Returns what is wrong with a call, in words for the policy, or None if the call can run."""
    if call.error:
        return call.error
    names = [tool_name(schema) for schema in schemas]
    if call.name not in names:
        return f"There is no tool {short_repr(call.name)}. The tools are: {', '.join(names)}."

    parameters = schemas[names.index(call.name)]["function"].get("parameters") or {}
    validator = argument_validator()(_outer_schema(parameters, call))
    error = next(validator.iter_errors(call.arguments), None)
    if error is None:
        return None
    if error.validator == "required":
        missing = [name for name in error.validator_value if name not in call.arguments]
        return f"{call.name} needs the argument {missing[0]}."
    argument = error.path[0]
    properties = parameters.get("properties", {})
    if argument not in properties:
        return (
            f"{call.name} has no argument {short_repr(argument)}. It has: {', '.join(properties) or 'none'}."
        )
    return f"The argument {argument} of {call.name} must be of type {properties[argument]['type']}."


def _outer_schema(parameters: dict[str, Any], call: ToolCall) -> dict[str, Any]:
    """Reduces a tool's schema to the names and outer types of a call's arguments.

    Enums, bounds and the items of lists are left to the tool, which may well accept more than it declares.
    Null passes for any argument, because schemas from type hints do not always say where it is allowed.
    """
    declared = parameters.get("properties", {})
    properties = {}
    for argument in call.arguments:
        if argument not in declared:
            if not parameters.get("additionalProperties"):
                properties[argument] = REJECTS_ANY_VALUE
        elif isinstance(declared[argument], dict):
            accepted = ACCEPTED_TYPES.get(str(declared[argument].get("type")))
            if accepted:
                properties[argument] = {"type": [*accepted, "null"]}
    return {"required": list(parameters.get("required") or ()), "properties": properties}


@cache
def argument_validator() -> Any:
    """Returns jsonschema's validator class, changed to refuse 2.0 as an integer, as Python's `range` does."""
    try:
        from jsonschema import Draft202012Validator, validators
    except ImportError:
        raise UserError("Tools need the package jsonschema: pip install jsonschema.") from None

    type_checker = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    return validators.extend(Draft202012Validator, type_checker=type_checker)
