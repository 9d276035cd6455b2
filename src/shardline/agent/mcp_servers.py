"""Tools from MCP servers, through the official SDK. A rank holds one connection to each."""

import asyncio
import os
import shlex
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from importlib.util import find_spec
from typing import Any

from shardline.errors import UserError
from shardline.rendering.tool_calls import Schema, ToolCall
from shardline.runtime.worker_pool import CallResult

CONNECT_SECONDS = 60


class Servers:
    def __init__(self, addresses: Sequence[str], timeout: float) -> None:
        if not find_spec("mcp"):
            raise UserError("agent.servers needs the MCP SDK: pip install 'mcp>=2'.")
        self.timeout, self.schemas, self.clients = timeout, list[Schema](), dict[str, Any]()
        ready = Future[None]()
        self.thread = threading.Thread(target=asyncio.run, args=[self._hold(addresses, ready)], daemon=True)
        self.thread.start()
        ready.result()

    async def _hold(self, addresses: Sequence[str], ready: Future[None]) -> None:
        """The SDK wants a connection to be closed by the task that opened it."""
        self.loop, self.closing, address = asyncio.get_running_loop(), asyncio.Event(), ""
        try:
            async with AsyncExitStack() as stack, asyncio.timeout(CONNECT_SECONDS) as limit:
                for address in addresses:
                    await self._connect(address, stack)
                limit.reschedule(None)
                ready.set_result(None)
                await self.closing.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not ready.done():
                ready.set_exception(UserError(f"Cannot use the MCP server {address!r}: {error!r}"))

    async def _connect(self, address: str, stack: AsyncExitStack) -> None:
        from mcp import Client, StdioServerParameters

        target: Any = address
        if not address.startswith(("http://", "https://")):
            command, *arguments = shlex.split(address)
            target = StdioServerParameters(command=command, args=arguments, env=dict(os.environ))
        client, cursor = await stack.enter_async_context(Client(target)), None
        while True:
            page = await client.list_tools(cursor=cursor)
            for tool in page.tools:
                described = {
                    "name": tool.name,
                    "description": tool.description or "",
                    "parameters": tool.input_schema,
                }
                self.schemas.append({"type": "function", "function": described})
                self.clients[tool.name] = client
            if not (cursor := page.next_cursor):
                return

    def submit(self, call: ToolCall) -> Future[CallResult]:
        """Its outcome is like that of a worker's call."""
        return asyncio.run_coroutine_threadsafe(self._call(call), self.loop)

    async def _call(self, call: ToolCall) -> CallResult:
        try:
            async with asyncio.timeout(self.timeout):
                result = await self.clients[call.name].call_tool(call.name, call.arguments)
        except TimeoutError:
            return CallResult({"timed_out": True})
        except Exception as error:
            return CallResult({"value": {"error": f"{type(error).__name__}: {error}"}})
        text = "\n".join(part.text for part in result.content if hasattr(part, "text"))
        return CallResult({"value": {"error" if result.is_error else "text": text}})

    def close(self) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self.loop.call_soon_threadsafe(self.closing.set)
        self.thread.join(10)
