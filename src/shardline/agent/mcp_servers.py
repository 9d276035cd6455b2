"""Tools from MCP servers, through the official SDK.

Each rank has one worker that holds a connection to every server and makes all calls side by side. The servers
that it starts therefore end with the rank, like any process that a tool starts.
"""

import asyncio
import json
import os
import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from enum import Enum, auto
from importlib.util import find_spec
from typing import Any

from shardline.agent.images import ImageCollector, with_files
from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.types import Schema, ToolCall
from shardline.runtime.worker_pool import WorkerPool
from shardline.runtime.worker_protocol import CallResult, PoolOptions

CONNECT_SECONDS = 60
DISCONNECT_SECONDS = 10


class _Command(Enum):
    LIST_TOOLS = auto()
    DISCONNECT = auto()


class McpServers:
    """Connects to the servers, each of which is a command line or a URL, and lists their tools."""

    def __init__(self, addresses: Sequence[str], timeout: float, takes_images: bool = False) -> None:
        if not find_spec("mcp"):
            raise UserError("agent.servers needs the MCP SDK: pip install 'mcp>=2'.")
        options = PoolOptions(timeout, max_workers=1, async_calls=sys.maxsize)
        self.worker = WorkerPool(_Connections(addresses, takes_images), options)
        try:
            self.schemas = self._list_tools(addresses)
        except BaseException:
            self.worker.close()
            raise

    def submit(self, call: ToolCall) -> Future[CallResult]:
        """Starts a call. Its result has the same shape as that of a `CallTool` command."""
        return self.worker.submit(call)

    def close(self) -> None:
        self.worker.submit(_Command.DISCONNECT, timeout=DISCONNECT_SECONDS).result()
        self.worker.close()

    def _list_tools(self, addresses: Sequence[str]) -> list[Schema]:
        result = self.worker.submit(_Command.LIST_TOOLS, timeout=CONNECT_SECONDS).result()
        if isinstance(result.value, list):
            return result.value
        if isinstance(result.value, str):  # The worker says why a server cannot be used.
            raise UserError(result.value)
        problem = result.error or f"They did not all answer within {CONNECT_SECONDS} seconds."
        raise UserError(f"Cannot use the MCP servers {', '.join(map(repr, addresses))}. {problem}")


class _Connections:
    """The worker's side. It connects at its first call, so a worker that replaces it connects again."""

    def __init__(self, addresses: Sequence[str], takes_images: bool) -> None:
        self.addresses = addresses
        self.takes_images = takes_images
        self.schemas: list[Schema] = []
        self.clients: dict[str, Any] = {}  # By tool name.
        self.error: str | None = None  # Why a server cannot be used.
        self.connection_task: asyncio.Task[None] | None = None
        self.ready = asyncio.Event()
        self.closing = asyncio.Event()

    async def __call__(self, command: ToolCall | _Command) -> Any:
        if command is _Command.DISCONNECT:
            self.closing.set()
            if self.connection_task:
                await self.connection_task
            return None
        if self.connection_task is None:
            self.connection_task = asyncio.create_task(self._hold_connections())
        await self.ready.wait()
        if isinstance(command, ToolCall):
            images = ImageCollector(folder=None) if self.takes_images else None
            reply = {"value": await self._call_tool(command, images)}
            return with_files(reply, images.files) if images else reply
        return self.error or self.schemas

    async def _hold_connections(self) -> None:
        """Keeps the connections open. The SDK requires the task that opens a connection to close it."""
        address = ""
        try:
            async with AsyncExitStack() as stack:
                for address in self.addresses:
                    await self._connect(address, stack)
                self.ready.set()
                await self.closing.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.error = f"Cannot use the MCP server {address!r}: {error!r}"
            self.ready.set()

    async def _connect(self, address: str, stack: AsyncExitStack) -> None:
        from mcp import Client, StdioServerParameters

        target: Any = address
        if not address.startswith(("http://", "https://")):
            command, *arguments = shlex.split(address)
            target = StdioServerParameters(command=command, args=arguments, env=dict(os.environ))
        client = await stack.enter_async_context(Client(target))
        cursor = None
        while True:
            page = await client.list_tools(cursor=cursor)
            for tool in page.tools:
                function = {
                    "name": tool.name,
                    "description": tool.description or "",
                    "parameters": tool.input_schema,
                }
                self.schemas.append({"type": "function", "function": function})
                self.clients[tool.name] = client
            cursor = page.next_cursor
            if not cursor:
                return

    async def _call_tool(self, call: ToolCall, images: ImageCollector | None) -> dict[str, str]:
        if self.error:
            return {"error": self.error}
        try:
            result = await self.clients[call.name].call_tool(call.name, call.arguments)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
        if result.is_error:
            return {"error": _result_text(result, None)}
        return {"text": _result_text(result, images)}


def _result_text(result: Any, images: ImageCollector | None) -> str:
    """Returns the text of a `CallToolResult`. Structured content only stands in for missing text."""
    lines = [_image_tag(block, images) or image_tags.defuse(_block_text(block)) for block in result.content]
    has_text = any(block.type == "text" and block.text for block in result.content)
    if result.structured_content is not None and not has_text:  # A server's text repeats this content.
        lines.append(image_tags.defuse(json.dumps(result.structured_content, ensure_ascii=False)))
    return "\n".join(lines)


def _image_tag(block: Any, images: ImageCollector | None) -> str | None:
    """Returns None unless the block is an image that the policy can see."""
    content = block.resource if block.type == "resource" else block
    data = getattr(content, "data", None) or getattr(content, "blob", None)
    if images is None or not data or not (content.mime_type or "").startswith("image/"):
        return None
    try:
        return images.tag({"base64": data})
    except UserError as error:
        return f"[The result has an image that cannot be shown: {error}]"


def _block_text(block: Any) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri})"
    content = block.resource if block.type == "resource" else block
    if hasattr(content, "text"):
        return content.text
    # The server is not the user's code to fix, so the policy is told what it cannot see.
    return f"[The result has {content.mime_type or 'binary'} content, which cannot be shown as text.]"
