"""Ends the whole job when a rank fails, dies or stalls, and says why once.

Every rank keeps a TCP connection to a coordinator thread on rank 0. The kernel closes it when the rank is
killed and probes it when the node goes silent, so nothing here waits on a collective.
"""

import faulthandler
import json
import math
import os
import secrets
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn

import psutil
import torch.distributed as dist

from shardline.errors import UserError
from shardline.runtime.heartbeat import Heartbeat
from shardline.text import escape_control_codes

CRASHED = 1
GRACE = 5.0  # seconds for the other ranks to run into the same error
PATIENCE = 15.0  # seconds for rank 0's verdict, and then for closing down
TICK = 0.5


class Report(NamedTuple):
    status: int = 0
    text: str = ""  # what went wrong, if anything
    left: bool = False  # the rank's main thread has left the run
    where: str = ""  # its phase and stack
    idle: float | None = None  # seconds since its last sign of progress


class Watchdog:
    def __init__(self, timeout: float, heartbeat: Heartbeat) -> None:
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        self.heartbeat, self.interval = heartbeat, min(timeout / 10, 10)  # between reports of progress
        self.deadline, self.overdue = math.inf, Report()
        self.status = 0
        self.on_failure: Callable[[str], None] = lambda text: None  # on rank 0, whichever rank has failed
        self._sending = threading.Lock()
        self._others = psutil.Process().children(recursive=True)  # the caller's own: not ours to end
        self._link, links = _connect(self.rank, self.size)
        os.register_at_fork(after_in_child=self._link.close)  # a child's copy would hide our death
        self._threads = [threading.Thread(target=self._watch, daemon=True)]
        if self.rank == 0:
            self._threads.append(
                threading.Thread(
                    target=_coordinator, args=(links, timeout, self.interval, self._announce), daemon=True
                )
            )
        for thread in self._threads:
            thread.start()

    def report(self, report: Report) -> None:
        """Tells the coordinator. Unless every rank soon leaves the run, a failure ends this process."""
        if report.text and self.size > 1 and self.deadline == math.inf:
            self.overdue, self.deadline = report, time.monotonic() + PATIENCE
        with self._sending:
            _send(self._link, report)

    def verdict(self) -> int:
        """The job's exit status. Returns only if every rank has left the run."""
        for thread in self._threads:
            thread.join()
        self._link.close()
        faulthandler.cancel_dump_traceback_later()
        return self.status

    def _announce(self, text: str) -> None:
        add_assistant_turn(text)
        if text:
            self.on_failure(text)

    def _watch(self) -> None:
        told = heard = time.monotonic()
        speaks = self.rank == 1 or os.environ.get("LOCAL_RANK") == "0"  # for rank 0, once on each node
        while True:
            # A rank stuck in C code with the GIL stops this thread too, but not faulthandler's.
            faulthandler.dump_traceback_later(self.timeout + self.interval + 4, exit=True, file=2)
            if not self._link.poll(TICK):
                now = time.monotonic()
                if now > self.deadline:
                    self._end(self.overdue.status, f"Rank 0 does not answer. {self.overdue.text}")
                if now > heard + self.timeout + PATIENCE:
                    self._end(CRASHED, "The run has stalled: rank 0 does not answer." if speaks else "")
                if now > told + self.interval:
                    told = now
                    self.report(Report(idle=now - self.heartbeat.last))
                continue
            heard, message = time.monotonic(), _receive(self._link)
            if message is None:
                self._end(CRASHED, _killed("Rank 0") if speaks else "")
            elif message == "where":
                frame = sys._current_frames()[threading.main_thread().ident or 0]
                stack = "".join(traceback.format_stack(frame))
                self.report(Report(where=f"in {self.heartbeat.phase}:\n{stack}"))
            elif message != "heard":
                self.status, run_on_all_ranks = message
                if not run_on_all_ranks:
                    self._end(self.status)
                if self.status and self.size > 1:
                    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)
                return

    def _end(self, status: int, text: str = "") -> NoReturn:
        add_assistant_turn(text)
        for process in set(psutil.Process().children(recursive=True)).difference(self._others):
            with suppress(psutil.Error):
                process.kill()
        os._exit(status)


def _coordinator(
    links: dict[Any, int], timeout: float, interval: float, announce: Callable[[str], None]
) -> None:
    """Waits until all ranks have left the run or it is in trouble, prints the cause, and tells them all."""
    left: set[int] = set()
    places: dict[int, str] = {}
    cause, deadline, moved = Report(), math.inf, time.monotonic()
    stall = Report(CRASHED, f"The run has stalled: no rank has moved for {timeout:g} s (parallel.timeout).")
    while max(len(left), len(places)) < len(links) and time.monotonic() < deadline:
        for link in wait(list(links), TICK):
            rank, message = links[link], _receive(link)
            if message is None:
                # A death makes the others' collectives fail, and their news may come just before it.
                if not cause.text or (rank not in left and time.monotonic() < deadline - GRACE + 1):
                    cause = Report(CRASHED, _killed(f"Rank {rank}"))
                deadline = 0
                continue
            report = Report(*message)
            if report.idle is not None:
                moved = max(moved, time.monotonic() - report.idle)
                _send(link, "heard")
            if report.left:
                left.add(rank)
            if report.where:
                places[rank] = report.where
            if report.text and not cause.text:
                cause, deadline = report, time.monotonic() + GRACE
        if not cause.text and time.monotonic() > moved + timeout + interval + TICK:
            cause, deadline = stall, time.monotonic() + GRACE
            for link in links:
                _send(link, "where")
    announce(cause.text + (_whereabouts(places, len(links)) if cause is stall else ""))
    for link in reversed(links):  # rank 0 last: this thread ends with it
        _send(link, (cause.status, len(left) == len(links)))
        link.close()


def _killed(who: str) -> str:
    return f"{who} died without an error: it was killed, ran out of host memory, or lost its node."


def _whereabouts(places: dict[int, str], size: int) -> str:
    """Ranks with the same stack are listed together. The smallest group, likely the culprit, is first."""
    groups = defaultdict(list)
    for rank in range(size):
        groups[places.get(rank, "does not answer.")].append(str(rank))
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    return "".join(f"\nRank {', '.join(ranks)} {where}" for where, ranks in ordered)


def _connect(rank: int, size: int) -> tuple[Connection, dict[Connection, int]]:
    """This rank's link to the coordinator and, on rank 0, the coordinator's links to all ranks."""
    invitation: list[Any] = [None, None, None]
    if rank != 0:
        dist.broadcast_object_list(invitation, src=0)
        host, port, token = invitation
        try:
            connection = socket.create_connection((host, port), timeout=60)
        except OSError as error:
            raise UserError(f"Rank {rank} cannot reach rank 0 at {host}, port {port}: {error}") from None
        connection.sendall(f"{token}{rank:08}".encode())
        return _kept_alive(connection), {}
    ours, theirs = socket.socketpair()
    links = {Connection(theirs.detach()): 0}
    if size > 1:
        local, token = os.environ.get("LOCAL_WORLD_SIZE") == str(size), secrets.token_hex(16)
        both = not local and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        address = "127.0.0.1" if local else ""
        with socket.create_server((address, 0), family=family, backlog=size, dualstack_ipv6=both) as server:
            host = address or os.environ.get("MASTER_ADDR") or socket.gethostname()
            dist.broadcast_object_list([host, server.getsockname()[1], token], src=0)
            server.settimeout(90)
            while len(links) < size:
                connection, _ = server.accept()
                connection.settimeout(10)
                with suppress(OSError), connection, connection.makefile("rb") as stream:
                    if (greeting := stream.read(40))[:32] == token.encode():
                        links[_kept_alive(connection.dup())] = int(greeting[32:])
    for link in links:
        os.register_at_fork(after_in_child=link.close)
    return Connection(ours.detach()), links


def _kept_alive(connection: socket.socket) -> Connection:
    """The kernel gives up on a node that leaves a probe or a message unanswered for 15 seconds."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probes = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 4}  # only sent while nothing is under way
    for name, value in {**probes, "TCP_USER_TIMEOUT": 15_000, "TCP_NODELAY": 1}.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connection.detach())


def _send(link: Any, message: Any) -> None:
    with suppress(OSError):  # the reading side deals with a lost peer
        link.send_bytes(json.dumps(message).encode())


def _receive(link: Any) -> Any:
    """The next message, or None if the peer is gone."""
    try:
        return json.loads(link.recv_bytes())
    except (EOFError, OSError):
        return None


def add_assistant_turn(text: str) -> None:
    """Prints in one piece, below any progress bar."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if text:
        with suppress(OSError, ValueError):
            sys.stderr.write(f"\nshardline: {escape_control_codes(text.rstrip())}\n")
            sys.stderr.flush()
