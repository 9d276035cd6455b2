"""Loads verl's tools, whether or not verl is installed.

verl has two kinds: `BaseTool` classes that a YAML file lists, and functions marked with `@function_tool`.
"""

import inspect
import uuid
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import yaml
from transformers.utils import get_json_schema

from shardline.compat import verl_modules
from shardline.errors import UserError
from shardline.plugins import load_function, load_module, user_traceback
from shardline.text import open_text

PYDANTIC_MODEL_NAMES = (
    "ToolResponse",
    "OpenAIFunctionToolSchema",
    "OpenAIFunctionSchema",
    "OpenAIFunctionParametersSchema",
    "OpenAIFunctionPropertySchema",
)


class _PydanticModel(dict[str, Any]):
    """Stands in for verl's pydantic models. A field that was not given reads as None."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self.get(name)
        return _PydanticModel(value) if type(value) is dict else value

    def model_dump(self, **_: Any) -> dict[str, Any]:
        fields = {}
        for key, value in self.items():
            if isinstance(value, dict):
                fields[key] = _PydanticModel(value).model_dump()
            elif value is not None:
                fields[key] = value
        return fields

    @classmethod
    def model_validate(cls, fields: dict[str, Any]) -> "_PydanticModel":
        return cls(fields)


class _BaseTool:
    """Stands in for `verl.tools.base_tool.BaseTool`."""

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config = config
        self.tool_schema = tool_schema
        if not tool_schema:
            self.tool_schema = self.get_openai_tool_schema()
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, Any]:
        return instance_id or uuid.uuid4().hex, _PydanticModel()

    async def release(self, instance_id: str, **_: Any) -> None:
        """The base class holds nothing to release."""


class _Declaration(NamedTuple):
    name: str
    schema: Any  # None if it is to be derived from the function's docstring.


def _function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Stands in for verl's `@function_tool`, which may be written with or without arguments."""

    def declare(function: Any) -> Any:
        function.declared_tool = _Declaration(name if isinstance(name, str) else function.__name__, schema)
        return function

    return declare(name) if callable(name) else declare


def provide_classes() -> None:
    """Makes the modules that verl's tool files import, unless verl is installed. Call it before `load`."""
    verl_modules.provide(
        {
            "verl.tools.base_tool": {"BaseTool": _BaseTool},
            "verl.tools.schemas": dict.fromkeys(PYDANTIC_MODEL_NAMES, _PydanticModel),
            "verl.tools.function_tool": {"function_tool": _function_tool},
            "verl.utils.rollout_trace": {"rollout_trace_op": lambda function: function},
        }
    )


class VerlResult(NamedTuple):
    content: Any
    reward: float | None


class VerlTool:
    """Wraps either an instance of a `BaseTool` class or a `@function_tool` function."""

    def __init__(self, schema: Any, tool: Any = None, function: Callable[..., Any] | None = None) -> None:
        if type(schema) is not dict:  # A pydantic model, or its stand-in, which is a subclass of dict.
            schema = schema.model_dump(exclude_unset=True, exclude_none=True)
        self.tool_schema = schema
        self.tool = tool
        self.function = function

    async def run(self, arguments: dict[str, Any], extra_info: dict[str, Any]) -> VerlResult:
        """Makes one call. The row's `extra_info` may hold more arguments for a `BaseTool`."""
        if self.function:
            result = self.function(**arguments)
            if inspect.isawaitable(result):
                result = await result
        else:
            result = await self._run_base_tool(arguments, extra_info)
        # A tool returns its response alone, or a tuple that begins with the response and a reward.
        values = result if isinstance(result, tuple) else (result,)
        response, reward, *_ = (*values, None)  # The reward is None if the tool gives none.
        return VerlResult(_content_of(response), None if reward is None else float(reward))

    async def _run_base_tool(self, arguments: dict[str, Any], extra_info: dict[str, Any]) -> Any:
        tools_kwargs = extra_info.get("tools_kwargs") or {}
        kwargs = tools_kwargs.get(self.tool_schema["function"]["name"]) or {}
        created = await self.tool.create(create_kwargs=kwargs.get("create_kwargs") or {})
        instance_id = created[0] if isinstance(created, tuple) else created
        try:
            return await self.tool.execute(instance_id, arguments, **(kwargs.get("execute_kwargs") or {}))
        finally:
            await self.tool.release(instance_id)


def _content_of(response: Any) -> Any:
    """Returns a `ToolResponse`'s text, or a list of content blocks if it has images or videos too."""
    if not hasattr(response, "text"):
        return response
    blocks = []
    for kind in ("image", "video"):
        blocks += [{"type": kind, kind: item} for item in getattr(response, kind, None) or ()]
    if not blocks:
        return response.text
    return [*blocks, {"type": "text", "text": response.text or ""}]


def load(spec: str) -> list[VerlTool]:
    """Loads the tools of a YAML file, or of a Python file that is named without a function.

    For any other entry of `agent.tools` it returns an empty list.
    """
    if spec.endswith(".py"):
        return _load_function_tools(spec)
    if not spec.endswith((".yaml", ".yml")):
        return []
    try:
        with open_text(Path(spec).expanduser()) as file:
            tools = [_load_base_tool(entry) for entry in yaml.safe_load(file)["tools"]]
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot load verl's tools from {spec}.\n{user_traceback(error)}") from None
    if not tools:
        raise UserError(f"{spec} lists no tools.")
    return tools


def _load_base_tool(entry: dict[str, Any]) -> VerlTool:
    config = entry.get("config") or {}
    if str(config.get("type", "native")).lower() != "native":
        raise UserError(f"{entry['class_name']} is not a native tool. List MCP servers in agent.servers.")
    schema = entry.get("tool_schema")
    if schema:
        schema = resolve_name("verl.tools.schemas").OpenAIFunctionToolSchema.model_validate(schema)
    class_spec = ":".join(entry["class_name"].rsplit(".", 1))  # "module.Class" becomes "module:Class".
    tool_class = load_function(class_spec)
    tool = tool_class(config=config, tool_schema=schema)
    return VerlTool(tool.tool_schema, tool)


def _load_function_tools(spec: str) -> list[VerlTool]:
    verls_loader = getattr(resolve_name("verl.tools.function_tool"), "load_function_tools_from_path", None)
    if verls_loader:  # Only an installed verl has it.
        return [VerlTool(tool.tool_schema, function=tool.fn) for tool in verls_loader(spec)]
    tools = []
    for function in vars(load_module(spec, spec)).values():
        declaration = getattr(function, "declared_tool", None)
        if isinstance(declaration, _Declaration):
            tool = VerlTool(declaration.schema or get_json_schema(function), function=function)
            tool.tool_schema["function"]["name"] = declaration.name
            tools.append(tool)
    if not tools:
        raise UserError(f"{spec} declares no @function_tool. Name a plain function as {spec}:name.")
    return tools
