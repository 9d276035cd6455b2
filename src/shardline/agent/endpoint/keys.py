"""Finds the episode that a request belongs to, from its API key.

An agent that takes a `client` sends its episode's key. An agent that builds its own client may use it for
many episodes, so its key names the worker process instead. Before each episode, the worker claims it: it
posts its process id to `CLAIM_PATH` with the episode's key. A key therefore has one of three forms:

    <episode key>         that episode
    <run key>.<pid>       the episode that this worker has claimed last
    <run key>             the same, for the worker that the connection's source address names

The last form is for a client that is made at import. That happens once, before the workers are forked, so
all of them have the same key. Each worker therefore connects from a loopback address of its own.
"""

import secrets
from collections.abc import Callable
from ipaddress import IPv4Address

from shardline.agent.channel import Channel

HOST = "127.0.0.1"
CLAIM_PATH = "/shardline/claim"
# A worker's address is this plus its process id. Linux's ids have at most 22 bits, so the sum is in 127/8.
FIRST_WORKER_ADDRESS = IPv4Address("127.64.0.0")

FindChannel = Callable[[str], Channel | None]  # By episode key.


def worker_key(run_key: str, pid: int) -> str:
    return f"{run_key}.{pid}"


def worker_address(pid: int) -> str:
    return str(FIRST_WORKER_ADDRESS + pid)


class KeyRing:
    """The keys of one endpoint."""

    def __init__(self, find_channel: FindChannel) -> None:
        self.run_key = f"sk-{secrets.token_urlsafe(24)}"
        self._find_channel = find_channel
        self._episode_keys: dict[str, str] = {}  # By worker key.

    def claim(self, episode_key: str, pid: int) -> None:
        self._episode_keys[worker_key(self.run_key, pid)] = episode_key

    def find_channel(self, key: str, source_address: str) -> Channel | None:
        if key == self.run_key:
            pid = int(IPv4Address(source_address)) - int(FIRST_WORKER_ADDRESS)
            key = worker_key(self.run_key, pid)
        return self._find_channel(self._episode_keys.get(key, key))
