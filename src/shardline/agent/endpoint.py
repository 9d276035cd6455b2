"""Serves OpenAI's chat completions on the loopback address, for the agents of one rank.

This is the only module that knows HTTP and the API. See channel.py for what lies behind it.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import ModuleType
from typing import Any, NamedTuple

from shardline.agent.channel import Channel, Refusal, RefusalReason, TurnReply, TurnRequest
from shardline.errors import UserError
from shardline.rendering.types import Message

FindChannel = Callable[[str], Channel | None]  # By API key.
ERROR_CODES = {
    RefusalReason.INVALID_REQUEST: "invalid_request",
    RefusalReason.LIMIT_REACHED: "context_length_exceeded",
}


def import_client() -> ModuleType:
    try:
        import openai.resources.chat
    except ImportError:
        raise UserError("agent.function needs the client: pip install openai.") from None
    return openai


def open_client(port: int, api_key: str) -> Any:
    """Returns the `AsyncOpenAI` client that an agent gets as its first argument."""
    openai = import_client()
    # It uses no proxy, and plain HTTP needs no certificates to be loaded.
    http_client = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
    base_url = f"http://127.0.0.1:{port}/v1"
    return openai.AsyncOpenAI(
        base_url=base_url, api_key=api_key, timeout=None, max_retries=0, http_client=http_client
    )


class Endpoint:
    """The HTTP server, which runs in background threads until it is closed."""

    def __init__(self, find_channel: FindChannel) -> None:
        self._server = _Server(find_channel)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 4096

    def __init__(self, find_channel: FindChannel) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.find_channel = find_channel


class _HttpResponse(NamedTuple):
    status: int
    body: dict[str, Any]


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        response = self._respond()
        content = json.dumps(response.body).encode()
        with suppress(OSError):  # The agent has gone.
            self.send_response(response.status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        """Keeps the server from printing a line for every request."""

    def _respond(self) -> _HttpResponse:
        channel = self.server.find_channel(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if not channel:
            return _error("This key does not belong to a live episode.", "invalid_api_key", 401)
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if not self.path.endswith("/chat/completions"):
            return _error("Only chat.completions is served.", status=404)
        try:
            request = _read_request(json.loads(body))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            return _error(f"The request cannot be served: {error}")
        answer = channel.ask(request).result()
        if isinstance(answer, Refusal):
            return _error(answer.message, ERROR_CODES[answer.reason])
        return _HttpResponse(200, _completion(answer))


def _error(message: str, code: str = "invalid_request", status: int = 400) -> _HttpResponse:
    return _HttpResponse(
        status, {"error": {"message": message, "type": "invalid_request_error", "code": code}}
    )


def _read_request(body: dict[str, Any]) -> TurnRequest:
    if body.get("stream") or body.get("n") not in (None, 0, 1) or not body["messages"]:
        raise ValueError("it must have messages, n=1 and stream=False.")
    messages = [_read_message(message) for message in body["messages"]]
    functions = [tool["function"] for tool in body.get("tools") or ()]
    tools = [{"type": "function", "function": {"name": "", **function}} for function in functions]
    max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
    if max_tokens:
        max_tokens = max(1, int(max_tokens))
    return TurnRequest(messages, tools, max_tokens, _read_stop(body.get("stop")))


def _read_stop(stop: Any) -> list[str]:
    strings = [stop] if isinstance(stop, str) else stop
    return [str(string) for string in strings or () if string]


def _read_message(fields: dict[str, Any]) -> Message:
    message = {key: value for key, value in fields.items() if value is not None}
    content = fields.get("content") or ""
    message["content"] = content if isinstance(content, str) else "".join(part["text"] for part in content)
    if message["role"] == "developer":
        message["role"] = "system"
    for call in message.get("tool_calls", ()):
        with suppress(ValueError, TypeError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def _completion(reply: TurnReply) -> dict[str, Any]:
    calls = []
    for call in reply.message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        calls.append(call | {"function": function})
    finish_reason = "length" if reply.truncated else "stop"
    if calls:
        finish_reason = "tool_calls"
    message = reply.message | {"tool_calls": calls or None}
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": "policy",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": len(reply.context_ids),
            "completion_tokens": len(reply.ids),
            "total_tokens": len(reply.context_ids) + len(reply.ids),
        },
    }
