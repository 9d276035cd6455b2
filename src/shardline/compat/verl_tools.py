"""verl's tools: its YAML list of `BaseTool` classes and its `function_tool` files, with or without verl."""

import uuid
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml
from transformers.utils import get_json_schema

from shardline.compat import verl_modules
from shardline.errors import UserError
from shardline.plugins import load_function, load_module, user_traceback
from shardline.text import open_text

RECORDS = "ToolResponse", *(f"OpenAIFunction{kind}Schema" for kind in ("Tool", "", "Parameters", "Property"))


class _Record(dict[str, Any]):
    """Stands in for verl's pydantic models."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Record(found) if type(found := self.get(name)) is dict else found

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return {
            key: _Record(x).model_dump() if isinstance(x, dict) else x
            for key, x in self.items()
            if x is not None
        }

    @classmethod
    def model_validate(cls, fields: dict[str, Any]) -> "_Record":
        return cls(fields)


class _BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, Any]:
        return instance_id or uuid.uuid4().hex, _Record()

    async def release(self, instance_id: str, **_: Any) -> None:
        """Nothing is held by default."""


def _function_tool(name: Any = None, *, schema: Any = None) -> Any:
    def declare(function: Any) -> Any:
        function.declared_tool = name if isinstance(name, str) else function.__name__, schema
        return function

    return declare(name) if callable(name) else declare


def provide_classes() -> None:
    verl_modules.provide(
        {
            "verl.tools.base_tool": {"BaseTool": _BaseTool},
            "verl.tools.schemas": dict.fromkeys(RECORDS, _Record),
            "verl.tools.function_tool": {"function_tool": _function_tool},
            "verl.utils.rollout_trace": {"rollout_trace_op": lambda function: function},
        }
    )


class VerlTool:
    def __init__(self, schema: Any, tool: Any = None, function: Callable[..., Any] | None = None) -> None:
        self.tool_schema = (
            schema if type(schema) is dict else schema.model_dump(exclude_unset=True, exclude_none=True)
        )
        self.tool, self.function = tool, function

    async def run(self, arguments: dict[str, Any], extra: dict[str, Any]) -> tuple[Any, float | None]:
        """The text and the reward. `extra` is the row's extra_info."""
        if self.function:
            result = self.function(**arguments)
            result = await result if hasattr(result, "__await__") else result
        else:
            given = (extra.get("tools_kwargs") or {}).get(self.tool_schema["function"]["name"]) or {}
            made = await self.tool.create(create_kwargs=given.get("create_kwargs") or {})
            instance = made[0] if isinstance(made, tuple) else made
            try:
                result = await self.tool.execute(instance, arguments, **given.get("execute_kwargs") or {})
            finally:
                await self.tool.release(instance)
        response, reward, *_ = (*result, None) if isinstance(result, tuple) else (result, None)
        return getattr(response, "text", response), None if reward is None else float(reward)


def load(spec: str) -> list[VerlTool]:
    """Of a YAML file, or of a Python file that is named without a function. Nothing for any other entry."""
    if spec.endswith(".py"):
        return _declared(spec)
    if not spec.endswith((".yaml", ".yml")):
        return []
    try:
        with open_text(Path(spec).expanduser()) as file:
            tools = [_listed(entry) for entry in yaml.safe_load(file)["tools"]]
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot load verl's tools from {spec}.\n{user_traceback(error)}") from None
    if not tools:
        raise UserError(f"{spec} lists no tools.")
    return tools


def _listed(entry: dict[str, Any]) -> VerlTool:
    if str((config := entry.get("config") or {}).get("type", "native")).lower() != "native":
        raise UserError(f"{entry['class_name']} is no native tool. MCP servers go in agent.servers.")
    schema, schemas = entry.get("tool_schema"), resolve_name("verl.tools.schemas")
    kind = load_function(":".join(entry["class_name"].rsplit(".", 1)))
    tool = kind(config=config, tool_schema=schema and schemas.OpenAIFunctionToolSchema.model_validate(schema))
    return VerlTool(tool.tool_schema, tool)


def _declared(spec: str) -> list[VerlTool]:
    if real := getattr(resolve_name("verl.tools.function_tool"), "load_function_tools_from_path", None):
        return [VerlTool(tool.tool_schema, function=tool.fn) for tool in real(spec)]
    tools = []
    for function in vars(load_module(spec, spec)).values():
        if isinstance(declared := getattr(function, "declared_tool", None), tuple):
            tools.append(VerlTool(declared[1] or get_json_schema(function), function=function))
            tools[-1].tool_schema["function"]["name"] = declared[0]
    if not tools:
        raise UserError(f"{spec} declares no @function_tool. Name a plain function as {spec}:name.")
    return tools
