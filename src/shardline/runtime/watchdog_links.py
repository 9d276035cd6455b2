"""The connections between the ranks' watchdogs and the coordinator on rank 0. They carry JSON messages.

Rank 0 listens on a free port, and broadcasts its address and a random token over the process group. Each of
the other ranks connects and sends the token and its rank. A connection without the token is dropped.
"""

import json
import os
import secrets
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from shardline.errors import UserError

_TOKEN_LENGTH = 32  # hexadecimal digits
_RANK_LENGTH = 8  # decimal digits

# With these, the kernel gives up on a node that leaves a probe or a message unanswered for 15 seconds.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 3,
    "TCP_KEEPINTVL": 3,
    "TCP_KEEPCNT": 4,
    "TCP_USER_TIMEOUT": 15_000,  # Keep-alive probes are sent only while no message is under way.
    "TCP_NODELAY": 1,
}


def connect(rank: int, world_size: int) -> tuple[Connection, dict[Connection, int]]:
    """Connects every rank to the coordinator. All ranks must call it.

    Returns:
        This rank's link to the coordinator, and the coordinator's links with the rank that each leads to.
        The latter are empty except on rank 0.
    """
    if rank != 0:
        return _connect_to_rank0(rank), {}
    rank_end, coordinator_end = socket.socketpair()
    links = {Connection(coordinator_end.detach()): 0}
    if world_size > 1:
        _accept_other_ranks(links, world_size)
    for link in links:
        os.register_at_fork(after_in_child=link.close)  # A child's copy would hide the death of rank 0.
    return Connection(rank_end.detach()), links


def _connect_to_rank0(rank: int) -> Connection:
    invitation: list[Any] = [None, None, None]
    dist.broadcast_object_list(invitation, src=0)
    host, port, token = invitation
    try:
        connection = socket.create_connection((host, port), timeout=60)
    except OSError as error:
        raise UserError(f"Rank {rank} cannot reach rank 0 at {host}, port {port}: {error}") from None
    greeting = token + str(rank).zfill(_RANK_LENGTH)
    connection.sendall(greeting.encode())
    return _with_keep_alive(connection)


def _accept_other_ranks(links: dict[Connection, int], world_size: int) -> None:
    """Invites the other ranks, and adds their connections to `links`."""
    is_single_node = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)
    token = secrets.token_hex(_TOKEN_LENGTH // 2)
    dual_stack = not is_single_node and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack else socket.AF_INET
    bind_host = "127.0.0.1" if is_single_node else ""
    server = socket.create_server(
        (bind_host, 0), family=family, backlog=world_size, dualstack_ipv6=dual_stack
    )
    with server:
        host = bind_host or os.environ.get("MASTER_ADDR") or socket.gethostname()
        port = server.getsockname()[1]
        dist.broadcast_object_list([host, port, token], src=0)
        server.settimeout(90)
        while len(links) < world_size:
            connection, _ = server.accept()
            connection.settimeout(10)
            with suppress(OSError), connection, connection.makefile("rb") as stream:
                greeting = stream.read(_TOKEN_LENGTH + _RANK_LENGTH)
                if greeting[:_TOKEN_LENGTH] == token.encode():
                    rank = int(greeting[_TOKEN_LENGTH:])
                    links[_with_keep_alive(connection.dup())] = rank


def _with_keep_alive(connection: socket.socket) -> Connection:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):  # Not every platform has them all.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connection.detach())


def send(link: Any, message: Any) -> None:
    """Sends a message. A lost peer is ignored here, because the next `receive` reports it."""
    with suppress(OSError):
        link.send_bytes(json.dumps(message).encode())


def receive(link: Any) -> Any:
    """Returns the next message, or None if the peer is gone."""
    try:
        return json.loads(link.recv_bytes())
    except (EOFError, OSError):
        return None
