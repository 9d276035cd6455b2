"""Users' own agents: each episode runs one in a worker, against a chat endpoint on the loopback address."""

import asyncio
import json
import secrets
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, cast

from shardline.agent.tools import OutOfTime, as_reward, by_keyword, time_limit
from shardline.agent.trajectory import EpisodeSteps, Trajectory, WaitForCalls
from shardline.config.schema import AgentConfig
from shardline.errors import StepFailed, UserError
from shardline.rendering.renderer import Message
from shardline.runtime.worker_pool import CallResult, WorkerLimits, WorkerPool

Answer = tuple[int, dict[str, Any]]  # a status and a body


def _refusal(message: str, code: str = "invalid_request", status: int = 400) -> Answer:
    return status, {"error": {"message": message, "type": "invalid_request_error", "code": code}}


class _Line:
    """One episode's events in their order: its agent's requests, and then its agent's end."""

    def __init__(self) -> None:
        self.lock, self.answers = threading.Lock(), deque[Future[Answer]]()
        self.events, self.written, self.read = dict[int, Future[CallResult]](), 0, 0

    def put(self, outcome: CallResult, answer: Future[Answer] | None = None) -> None:
        with self.lock:
            self.answers.extend([answer] if answer else [])
            self.written += 1
            event = self.events.setdefault(self.written, Future())
        event.set_result(outcome)

    def next(self) -> Future[CallResult]:
        with self.lock:
            self.read += 1
            return self.events.setdefault(self.read, Future())

    def answer(self, answer: Answer) -> None:
        if self.answers:
            self.answers.popleft().set_result(answer)


class _Handler(BaseHTTPRequestHandler):
    server: Any

    def do_POST(self) -> None:
        status, body = self._answer()
        with suppress(OSError):  # the agent has gone
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content := json.dumps(body).encode())))
            self.end_headers()
            self.wfile.write(content)

    def _answer(self) -> Answer:
        line = self.server.lines.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if not line:
            return _refusal("This key belongs to no episode that is under way.", "invalid_api_key", 401)
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if not self.path.endswith("/chat/completions"):
            return _refusal("Only chat.completions is served.", status=404)
        try:
            request = _read_request(json.loads(body))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            return _refusal(f"The request cannot be served: {error}")
        line.put(CallResult({"request": request}), answer := Future[Answer]())
        return answer.result()

    def log_message(self, *_: Any) -> None:
        """Not a line for every request."""


def _read_request(body: dict[str, Any]) -> dict[str, Any]:
    if body.get("stream") or (body.get("n") or 1) != 1 or not body["messages"]:
        raise ValueError("it must have messages, n=1 and stream=False.")
    messages = []
    for message in body["messages"]:
        message, content = (
            {key: x for key, x in message.items() if x is not None},
            message.get("content") or "",
        )
        message["content"] = (
            content if isinstance(content, str) else "".join(part["text"] for part in content)
        )
        message["role"] = {"developer": "system"}.get(message["role"], message["role"])
        for call in message.get("tool_calls", ()):
            with suppress(ValueError, TypeError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        messages.append(message)
    stop, most = body.get("stop") or [], body.get("max_completion_tokens") or body.get("max_tokens")
    stop = [str(each) for each in ([stop] if isinstance(stop, str) else stop) if each]
    tools = [
        {"type": "function", "function": {"name": "", **tool["function"]}} for tool in body.get("tools") or ()
    ]
    return {"messages": messages, "tools": tools, "most": most and max(1, int(most)), "stop": stop}


def _completion(message: Message, finished: bool, prompt_tokens: int, tokens: int) -> Answer:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    reason = "tool_calls" if calls else "stop" if finished else "length"
    return 200, {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": "policy",
        "choices": [
            {"index": 0, "message": message | {"tool_calls": calls or None}, "finish_reason": reason}
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
        },
    }


class OwnAgent:
    def __init__(self, config: AgentConfig, function: Callable[..., Any]) -> None:
        try:
            import openai.resources.chat  # once, before the workers are forked
        except ImportError:
            raise UserError("agent.function needs the client: pip install openai.") from None
        self.config, self.function, self.openai = config, function, openai
        self.workers = WorkerPool(self._run, WorkerLimits(1 << 20, float("inf")))
        self.server = cast(Any, ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        self.server.socket.listen(4096)
        self.server.lines = {}
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def _run(self, order: tuple[int, str, dict[str, Any]]) -> dict[str, Any]:
        """In a worker. The agent has `agent.timeout` from each answer to its next request."""
        port, key, row = order

        async def asking(_: Any) -> None:
            signal.setitimer(signal.ITIMER_REAL, 0)

        async def answered(_: Any) -> None:
            signal.setitimer(signal.ITIMER_REAL, self.config.timeout)

        async def drive() -> Any:
            hooks: Any = {"request": [asking], "response": [answered]}
            # No proxy, and no certificates to load for plain HTTP.
            http = self.openai.DefaultAsyncHttpxClient(trust_env=False, verify=False, event_hooks=hooks)
            address = f"http://127.0.0.1:{port}/v1"
            async with self.openai.AsyncOpenAI(
                base_url=address, api_key=key, timeout=None, max_retries=0, http_client=http
            ) as client:
                return await by_keyword(self.function, row, client)

        try:
            with time_limit(self.config.timeout):
                result = asyncio.run(drive())
        except OutOfTime:
            return {"timed_out": True}
        except self.openai.BadRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return {}
        return {"score": as_reward(result, "the agent") if isinstance(result, int | float) else None}

    def run_episode(self, scene: Trajectory, index: int, row: dict[str, Any]) -> EpisodeSteps:
        key, line = secrets.token_urlsafe(24), _Line()
        self.server.lines[key] = line
        self.workers.submit((self.server.server_port, key, row)).add_done_callback(
            lambda run: line.put(run.result())
        )
        try:
            while request := ((event := (yield WaitForCalls([line.next()]))[0]).value or {}).get("request"):
                line.answer((yield from self._serve(scene, request)))
        finally:
            del self.server.lines[key]
            while line.answers:
                line.answer(_refusal("The episode has ended.", "context_length_exceeded"))
        if event.error:
            raise StepFailed(f"agent.function failed on row {scene.prompt.row}.\n{event.error}")
        if not scene.episode.turns:  # it asked nothing, so there is nothing to train on
            scene.open(scene.prompt.content, [])
        scene.episode.score = event.value.get("score")
        scene.episode.timeouts += bool(event.value.get("timed_out"))
        return scene.sample(index)

    def _serve(self, scene: Trajectory, request: dict[str, Any]) -> Any:
        if scene.episode.turns >= self.config.max_turns:
            return _refusal("The episode has had agent.max_turns turns.", "context_length_exceeded")
        if scene.episode.turns:
            scene.conversation.follow(request["messages"], request["tools"])
        else:
            scene.open(request["messages"], request["tools"])
        if scene.room <= 0:
            scene.finished = False
            return _refusal("The episode has used all its tokens.", "context_length_exceeded")
        before = len(scene.conversation.context)
        reply = yield from scene.take_turn(request["most"], tuple(request["stop"]))
        scene.episode.errors += sum(bool(call.error) for call in reply.calls)
        return _completion(
            scene.conversation.messages[-1], scene.finished, before, len(scene.conversation.context) - before
        )

    def close(self) -> None:
        self.workers.close()
        self.server.shutdown()
        self.server.server_close()
