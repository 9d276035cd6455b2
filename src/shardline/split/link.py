"""Carries commands from the training ranks to the sampling ranks, and their replies back.

A message is a broadcast, but no rank enters one before a counter in the job's store says that the other side
is ready for it. Until then it polls, and so can notice a signal or a failure:

    training ranks                           sampling ranks
    send()      commands += 1                wait_for_command() sees it
                the command is broadcast to all ranks
    ... train ...                            ... sample ...
                                             reply()   replies += 1
    receive()   sees it, fetches += 1        the first sampling rank sees it
                the reply is broadcast to the training ranks

A barrier precedes each broadcast. Unlike the broadcast, it can be abandoned if the store dies.

The training ranks send a command only after they have received the last reply, so the sampling ranks are
idle then. They need nothing from the sampling ranks to save a checkpoint or to end the run.
"""

import math
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shardline.compat import private_api
from shardline.parallel.mesh import Communicator
from shardline.runtime.agreement import run_on_all_ranks
from shardline.runtime.device import claim_device
from shardline.runtime.heartbeat import Interrupted
from shardline.runtime.supervisor import COLLECTIVE_TIMEOUT, Supervisor
from shardline.split.groups import as_default_group
from shardline.split.status import SharedStatus

COMMANDS = "commands"
REPLIES = "replies"
FETCHES = "fetches"

# A waiting rank pauses for this share of the time that it has waited so far, within the two bounds.
PAUSE_SHARE = 0.02
MAX_PAUSE_SECONDS = 0.02
MIN_PAUSE_SECONDS_PER_RANK = 1e-4  # So the store gets at most 10,000 requests a second from all ranks.
BARRIER_SECONDS = 2.0  # Once the store is gone, a rank waits this long in a barrier before it gives up.


class Link:
    """What both sides share. All ranks create it together, and from then on the default group is their side.

    Attributes:
        job: All ranks of both sides.
        side: The ranks of this rank's side, by their numbers in the job.
    """

    def __init__(self, supervisor: Supervisor, num_sampling_ranks: int) -> None:
        cleanup = supervisor.cleanup
        self.heartbeat = supervisor.heartbeat
        self.job = Communicator(dist.group.WORLD, claim_device())
        self._first_sampler = self.job.size - num_sampling_ranks
        samples = self.job.rank >= self._first_sampler
        self.side = range(self._first_sampler, self.job.size) if samples else range(self._first_sampler)

        # The store may outlive a run or a restart of the ranks, so each run has keys of its own.
        prefix = f"split/{self.job.all_gather_object(uuid.uuid4().hex)[0]}"
        self._store = dist.PrefixStore(prefix, private_api.default_store())
        if self.job.is_rank0:
            SharedStatus.create_keys(self._store)
        self.job.any(False)  # As a barrier, so that no rank reads the keys before they exist.

        self._command_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        reply_ranks = list(range(self._first_sampler + 1))
        # This group has the job's backends, although it uses only gloo. If a script has made the job's group
        # with `device_id`, the ranks that are left out call ncclCommSplit, and the members must do so too.
        self._reply_group = dist.new_group(reply_ranks, timeout=COLLECTIVE_TIMEOUT)
        side_store = dist.PrefixStore(f"side-{self.side.start}", self._store)
        cleanup.enter_context(as_default_group(self.side, side_store, self.job.device))
        self.status = cleanup.enter_context(closing(SharedStatus(self._store, supervisor, samples)))
        self._num_commands = 0
        self._num_replies = 0

    def _increment(self, counter: str) -> None:
        """Adds 1 for the whole side, so only its first rank writes."""
        if self.job.rank == self.side.start:
            with self.status.using_store():
                self._store.add(counter, 1)

    def _wait_for(self, counter: str, count: int, give_up: Callable[[], bool]) -> bool:
        """Returns whether the counter has reached `count` before `give_up()` became true."""
        for _ in self._pauses():
            with self.status.using_store():
                if self._store.add(counter, 0) >= count:
                    return True
            if give_up() or not self.status.is_connected:
                break
        return False

    def _barrier(self, group: Any) -> bool:
        """Waits for all ranks of the group, and returns whether they have arrived.

        They do so at once, unless the store dies before some of them have read the counter.
        """
        all_reduce = dist.all_reduce(torch.zeros(1), group=group, async_op=True)
        deadline = math.inf
        for _ in self._pauses():
            if all_reduce.is_completed():
                all_reduce.wait()
                return True
            if not self.status.is_connected:
                deadline = min(deadline, time.monotonic() + BARRIER_SECONDS)
            if time.monotonic() > deadline:
                break
        return False

    def _pauses(self) -> Iterator[None]:
        """Yields at once, and then again after each pause."""
        start = time.monotonic()
        while True:
            yield
            pause = min(PAUSE_SHARE * (time.monotonic() - start), MAX_PAUSE_SECONDS)
            time.sleep(max(pause, MIN_PAUSE_SECONDS_PER_RANK * self.job.size))


class TrainerLink(Link):
    """The training ranks' end. Its methods are collective among them."""

    # Set once a reply has failed to come. The sampling ranks then take no further command.
    _error: Exception | None = None

    def send(self, command: Any) -> None:
        """Gives rank 0's command to the sampling ranks, which must be idle."""
        if self._error:
            raise self._error
        self._increment(COMMANDS)
        if not self._barrier(self._command_group):
            self._give_up()
        _broadcast(pickle.dumps(command) if self.job.is_rank0 else b"", self._command_group, sender=0)

    def receive(self) -> Any:
        """Waits for the next reply.

        Raises:
            Interrupted: The job is about to be killed.
            Exception: A sampling rank has failed, and this is its error.
        """
        if self._error:
            raise self._error
        self._num_replies += 1
        is_ready = self._wait_for(REPLIES, self._num_replies, lambda: self.heartbeat.shutdown_requested)
        if not all(run_on_all_ranks(lambda: is_ready)):
            self._give_up()
        self._increment(FETCHES)
        if not self._barrier(self._reply_group):
            self._give_up()
        return pickle.loads(_broadcast(b"", self._reply_group, self._first_sampler))

    def _give_up(self) -> NoReturn:
        self._error = self.sampler_failure() or Interrupted()
        raise self._error

    def sampler_failure(self) -> Exception | None:
        """Returns the error of a sampling rank, if any training rank has heard of one."""
        failures: list[Exception | None] = [None] * len(self.side)
        dist.all_gather_object(failures, self.status.failure)
        return next((failure for failure in failures if failure is not None), None)


class SamplerLink(Link):
    """The sampling ranks' end."""

    def wait_for_command(self) -> Any:
        """Returns the next command, or None once the run has ended."""
        self._num_commands += 1
        is_announced = self._wait_for(COMMANDS, self._num_commands, self._run_has_ended)
        if not (is_announced and self._barrier(self._command_group)):
            return None
        return pickle.loads(_broadcast(b"", self._command_group, sender=0))

    def reply(self, message: Any) -> None:
        """Sends the first sampling rank's message. The other sampling ranks must be known to be idle."""
        if self.job.rank != self._first_sampler:
            return
        data = pickle.dumps(message)
        self._num_replies += 1
        self._increment(REPLIES)
        is_wanted = self._wait_for(FETCHES, self._num_replies, self._run_has_ended)
        if is_wanted and self._barrier(self._reply_group):
            _broadcast(data, self._reply_group, self._first_sampler)

    def _run_has_ended(self) -> bool:
        return self.status.outcome is not None


def _broadcast(data: bytes, group: Any, sender: int) -> bytearray:
    """Returns the sender's bytes. They travel in host memory, and so over gloo."""
    size = torch.tensor(len(data))
    dist.broadcast(size, group=group, group_src=sender)
    buffer = bytearray(data) if group.rank() == sender else bytearray(int(size))
    dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), group=group, group_src=sender)
    return buffer
