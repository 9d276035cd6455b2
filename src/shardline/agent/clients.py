"""Connects an agent to the endpoint: through the `client` that it takes, or through environment variables."""

import json
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from importlib import import_module
from types import ModuleType
from typing import Any

from shardline.agent.endpoint.keys import CLAIM_PATH, HOST, worker_address, worker_key
from shardline.errors import UserError

# An agent finds the user's own values under this prefix, for example to call a hosted judge.
ORIGINAL_PREFIX = "SHARDLINE_ORIGINAL_"
TRACING_SWITCH = "OPENAI_AGENTS_DISABLE_TRACING"
# LangChain, LiteLLM or the official clients would prefer these to the variables that point to the policy.
OVERRIDING_VARIABLES = (
    "OPENAI_API_BASE",
    "OPENAI_PROXY",
    "ANTHROPIC_API_BASE",
    "ANTHROPIC_API_URL",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_PROXY",
)


def import_client() -> ModuleType:
    try:
        import openai.resources.chat
    except ImportError:
        raise UserError("An agent.function that takes a client needs it: pip install openai.") from None
    return openai


def preload_clients() -> None:
    """Imports what the agent's clients would otherwise import on first use, in every worker anew."""
    for name in ("openai", "anthropic"):
        if name in sys.modules:
            with suppress(ImportError):
                import_module(f"{name}.resources")


def open_client(port: int, api_key: str) -> Any:
    """Returns the `AsyncOpenAI` client for an agent's `client` parameter."""
    openai = import_client()
    # It uses no proxy, and plain HTTP needs no certificates to be loaded.
    http_client = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
    base_url = f"http://{HOST}:{port}/v1"
    return openai.AsyncOpenAI(
        base_url=base_url, api_key=api_key, timeout=None, max_retries=0, http_client=http_client
    )


def disable_trace_uploads() -> None:
    """Turns the OpenAI Agents SDK's traces off through its API, unless the user has set `TRACING_SWITCH`."""
    tracing = sys.modules.get("agents.tracing")
    if TRACING_SWITCH not in os.environ and hasattr(tracing, "set_tracing_disabled"):
        tracing.set_tracing_disabled(True)  # type: ignore[union-attr]


class PolicyEnvironment:
    """The environment variables with which clients find the policy. It is created in the rank."""

    def __init__(self, port: int, run_key: str) -> None:
        self.port = port
        self.run_key = run_key
        self._user_values = dict(os.environ)
        self._worker_pid: int | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Sets the variables for a while, to import the agent and fork the workers."""
        variables = self._endpoint_variables(self.run_key) | self._proxy_and_tracing_variables()
        _set_variables(variables)
        try:
            yield
        finally:
            _set_variables({name: self._user_values.get(name) for name in variables})

    def start_episode(self, episode_key: str) -> None:
        """Runs in a worker, and directs the requests of all its clients to this episode."""
        pid = os.getpid()
        if self._worker_pid != pid:
            self._worker_pid = pid
            _connect_from(worker_address(pid), (HOST, self.port))
        _set_variables(self._endpoint_variables(worker_key(self.run_key, pid)))

        with closing(HTTPConnection(HOST, self.port)) as connection:
            headers = {"Authorization": f"Bearer {episode_key}"}
            connection.request("POST", CLAIM_PATH, json.dumps({"pid": pid}), headers)
            if connection.getresponse().status != 200:
                raise RuntimeError("The episode was abandoned before its agent started.")

    def _endpoint_variables(self, key: str) -> dict[str, str | None]:
        """Returns the variables that name the endpoint, and the user's values for them. None unsets one."""
        variables: dict[str, str | None] = {
            "OPENAI_BASE_URL": f"http://{HOST}:{self.port}/v1",
            "OPENAI_API_KEY": key,
            "ANTHROPIC_BASE_URL": f"http://{HOST}:{self.port}",
            "ANTHROPIC_API_KEY": key,
            **dict.fromkeys(OVERRIDING_VARIABLES),
        }
        return variables | {ORIGINAL_PREFIX + name: self._user_values.get(name) for name in variables}

    def _proxy_and_tracing_variables(self) -> dict[str, str | None]:
        """Returns the variables that keep requests from proxies, and traces from being uploaded."""
        user_values = self._user_values
        variables: dict[str, str | None] = {TRACING_SWITCH: user_values.get(TRACING_SWITCH, "1")}
        for name in ("no_proxy", "NO_PROXY"):  # Programs differ in which of the two they read.
            hosts = user_values.get(name) or user_values.get(name.swapcase())
            if hosts != "*":
                hosts = f"{hosts},{HOST}" if hosts else HOST
            variables[name] = hosts
        return variables


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _connect_from(source_address: str, endpoint: tuple[str, int]) -> None:
    """Gives this process's connections to the endpoint a source address. See endpoint/keys.py for why.

    An audit hook sees every `socket.connect`, so this works whichever Python HTTP library the agent uses.
    """

    def bind_before_connect(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and arguments[1] == endpoint:
            client_socket: socket.socket = arguments[0]
            with suppress(OSError):  # It is bound already.
                client_socket.bind((source_address, 0))

    sys.addaudithook(bind_before_connect)
