"""The endpoint's HTTP server: routes, keys, limits and errors."""

import asyncio
import json
import logging
import socket
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from aiohttp import web

from shardline.agent.channel import Answer, Channel, Refusal, RefusalReason, TurnRequest
from shardline.agent.endpoint.api import (
    MODEL_NAME,
    ApiRequest,
    EpisodeStore,
    Event,
    Json,
    PolicyInfo,
    openai_error,
)
from shardline.agent.endpoint.chat import ChatRequest
from shardline.agent.endpoint.fields import ApiError, parse_body
from shardline.agent.endpoint.keys import CLAIM_PATH, HOST, FindChannel, KeyRing
from shardline.agent.endpoint.messages import MessagesRequest, anthropic_error
from shardline.agent.endpoint.responses import ResponsesRequest
from shardline.errors import UserError

# Tokenizing takes far more memory than the text does, so a body is limited to what a context can hold.
MIN_BODY_LIMIT = 2**20
BODY_BYTES_PER_TOKEN = 16  # Several times what ordinary text needs, to leave room for JSON's syntax.
BODY_BYTES_FOR_IMAGES = 128 * 2**20
BACKLOG = 4096  # All of a step's agents may connect at once.
RETRY_HEADER = "X-Stainless-Retry-Count"  # OpenAI's and Anthropic's clients send it.

TURN_PATHS: dict[str, type[ApiRequest]] = {
    "/chat/completions": ChatRequest,
    "/responses": ResponsesRequest,
    "/messages": MessagesRequest,
}
COUNT_PATHS: dict[str, type[ApiRequest]] = {
    "/responses/input_tokens": ResponsesRequest,
    "/messages/count_tokens": MessagesRequest,
}
ERROR_CODES = {
    RefusalReason.INVALID_REQUEST: "invalid_request",
    RefusalReason.LIMIT_REACHED: "context_length_exceeded",
}

log = logging.getLogger(__name__)
# aiohttp answers malformed HTTP with status 400, and would also log a traceback for it.
_silent_log = logging.Logger("aiohttp", logging.CRITICAL)


@dataclass
class _EpisodeState:
    store: EpisodeStore = field(default_factory=EpisodeStore)
    # A client's retry of the last request gets the same answer.
    last_request: TurnRequest | None = None
    last_answer: Future[Answer] | None = None


class Endpoint:
    """The HTTP server, which runs in a background thread until it is closed."""

    def __init__(self, find_channel: FindChannel, policy: PolicyInfo) -> None:
        self.policy = policy
        self.keys = KeyRing(find_channel)
        self.max_body_bytes = max(MIN_BODY_LIMIT, BODY_BYTES_PER_TOKEN * policy.max_context_tokens)
        if policy.takes_images:
            self.max_body_bytes += BODY_BYTES_FOR_IMAGES
        self._episodes: WeakKeyDictionary[Channel, _EpisodeState] = WeakKeyDictionary()
        self._warned_of_overrides = False

        listener = socket.create_server((HOST, 0), backlog=BACKLOG)
        self.port: int = listener.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True)
        self._thread.start()
        self._runner = asyncio.run_coroutine_threadsafe(self._start(listener), self._loop).result()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, listener: socket.socket) -> web.AppRunner:
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            application, access_log=None, logger=_silent_log, auto_decompress=False, shutdown_timeout=0.1
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        return runner

    async def _stop(self) -> None:
        await self._runner.cleanup()
        # The cleanup misses handlers that still wait for a turn although their client has hung up.
        handlers = asyncio.all_tasks() - {asyncio.current_task()}
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers, return_exceptions=True)

    async def _handle(self, request: web.Request) -> web.Response:
        path = request.path.rstrip("/")
        while path.startswith("/v1/"):  # Clients disagree on whether the base URL ends in /v1.
            path = path.removeprefix("/v1")
        try:
            return await self._route(request, path)
        except ApiError as api_error:
            error = api_error
        except Exception as bug:
            log.exception("The endpoint failed to serve a request.")
            error = ApiError(f"The endpoint failed: {bug!r}", status=500, code="server_error")
        is_anthropic = path.startswith("/messages") or "anthropic-version" in request.headers
        body = anthropic_error(error) if is_anthropic else openai_error(error)
        # Without this header, the official clients would repeat a request that got status 500.
        return web.json_response(body, status=error.status, headers={"X-Should-Retry": "false"})

    async def _route(self, request: web.Request, path: str) -> web.Response:
        key = self._api_key_of(request)
        channel = self.keys.find_channel(key, request.remote or HOST)

        lists_models = request.method == "GET" and path.split("/")[1:2] == ["models"]
        if lists_models and (channel or key == self.keys.run_key):  # An agent may list them at import.
            return self._list_models(path)
        if channel is None:
            raise ApiError("This key does not belong to a live episode.", status=401, code="invalid_api_key")

        if request.method != "POST":
            raise _not_found(request)
        if path in TURN_PATHS:
            return await self._take_turn(request, TURN_PATHS[path], channel)
        if path in COUNT_PATHS:
            return await self._count_tokens(request, COUNT_PATHS[path], channel)
        if path == CLAIM_PATH:
            body = parse_body(await self._read_body(request, channel))
            self.keys.claim(key, body.require("pid", int))
            return web.json_response({})
        raise _not_found(request)

    def _api_key_of(self, request: web.Request) -> str:
        """Returns the request's key.

        Anthropic's client may send the user's own token in `Authorization` besides our key in `X-Api-Key`.
        `X-Api-Key` therefore wins if it holds the run key or a worker's key.
        """
        anthropic_key = request.headers.get("X-Api-Key", "")
        if anthropic_key.startswith(self.keys.run_key):
            return anthropic_key
        return request.headers.get("Authorization", anthropic_key).removeprefix("Bearer ")

    async def _take_turn(self, request: web.Request, api: type[ApiRequest], channel: Channel) -> web.Response:
        episode = self._episodes.setdefault(channel, _EpisodeState())
        body = parse_body(await self._read_body(request, channel))
        api_request = api(body, self.policy, episode.store)
        turn_request = api_request.read()
        self._warn_of_overrides(api_request.overridden)

        # A client whose own timeout has passed asks again. It must get the turn that is already under way.
        is_retry = request.headers.get(RETRY_HEADER, "0") != "0" and turn_request == episode.last_request
        if not is_retry or episode.last_answer is None:
            episode.last_request = turn_request
            episode.last_answer = channel.ask(turn_request)
        answer = await asyncio.wrap_future(episode.last_answer)
        if isinstance(answer, Refusal):
            raise ApiError(answer.message, code=ERROR_CODES[answer.reason])

        episode.store.has_turns = True
        completion = api_request.complete(turn_request, answer)
        reply_body = api_request.write(completion)
        if api_request.streams:
            events = api_request.stream(reply_body)
            return web.Response(text=_format_events(events), content_type="text/event-stream")
        return web.json_response(reply_body)

    async def _count_tokens(
        self, request: web.Request, api: type[ApiRequest], channel: Channel
    ) -> web.Response:
        episode = self._episodes.setdefault(channel, _EpisodeState())
        # `has_turns` stays false, so that messages that end with the assistant's can be counted at any time.
        store = EpisodeStore(histories=episode.store.histories, items=episode.store.items)
        body = parse_body(await self._read_body(request, channel))
        turn_request = api(body, self.policy, store).read()
        try:
            reply_body: Json = {"input_tokens": self.policy.count_tokens(turn_request)}
        except UserError as error:
            raise ApiError(str(error)) from None
        if api is ResponsesRequest:
            reply_body["object"] = "response.input_tokens"
        return web.json_response(reply_body)

    def _list_models(self, path: str) -> web.Response:
        """Answers with the fields of OpenAI, vLLM and Anthropic. Any name means the policy."""
        name = path.removeprefix("/models").removeprefix("/")
        model = {
            "id": name or MODEL_NAME,
            "object": "model",
            "created": 0,
            "owned_by": "shardline",
            "max_model_len": self.policy.max_context_tokens,
            "type": "model",
            "display_name": MODEL_NAME,
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
            "max_input_tokens": self.policy.max_context_tokens,
        }
        page = {"object": "list", "data": [model], "has_more": False}
        page |= {"first_id": MODEL_NAME, "last_id": MODEL_NAME}
        response = web.json_response(model if name else page)
        response.force_close()  # The forked workers would all share a connection that was opened at import.
        return response

    async def _read_body(self, request: web.Request, channel: Channel) -> bytes:
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise ApiError("Content-Encoding is not supported. Send the body uncompressed.")
        self._check_size(request.content_length or 0, channel)
        body = bytearray()
        try:
            async for chunk in request.content.iter_any():
                body += chunk
                self._check_size(len(body), channel)
        except ApiError:
            raise
        except Exception as error:  # The client has hung up, or its chunks are malformed.
            raise ApiError(f"The body could not be read: {error}") from None
        return bytes(body)

    def _check_size(self, num_bytes: int, channel: Channel) -> None:
        channel.last_request_too_large = num_bytes > self.max_body_bytes
        if channel.last_request_too_large:
            message = f"The body has more than {self.max_body_bytes:,} bytes, too many for the context."
            raise ApiError(message, status=413, code="context_length_exceeded")

    def _warn_of_overrides(self, names: list[str]) -> None:
        if names and not self._warned_of_overrides:
            self._warned_of_overrides = True
            log.warning(
                f"The agent's requests set {', '.join(names[:8])}. The policy is always sampled with the "
                "run's rollout settings, so these and other sampling settings in requests have no effect."
            )


def _not_found(request: web.Request) -> ApiError:
    served = ", ".join(f"POST /v1{path}" for path in TURN_PATHS | COUNT_PATHS)
    message = f"{request.method} {request.path} is not served. These are: {served} and GET /v1/models."
    return ApiError(message, status=404, code="not_found")


def _format_events(events: Iterable[Event]) -> str:
    lines = []
    for event in events:
        if event.name:
            lines.append(f"event: {event.name}\n")
        data = event.data if isinstance(event.data, str) else json.dumps(event.data)
        lines.append(f"data: {data}\n\n")
    return "".join(lines)
