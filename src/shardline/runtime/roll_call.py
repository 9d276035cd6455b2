"""Lets the ranks learn of an exception on any one of them, while they can still save a checkpoint.

Saving takes all ranks. If only one rank raises, the others would go on to their next collective and hang
there. So every rank calls `check` before each phase, and a rank that has raised calls `report_failure`
instead. Both are the same all-reduce, on a process group that nothing else uses:

    rank 0:  phase -> check() raises OtherRankFailed  -> save
    rank 1:  phase -> raises -> report_failure(error) -> save

If the other ranks are already stuck inside a phase, `report_failure` gives up and nothing is saved.
"""

import time
import traceback
from contextlib import suppress

import torch
import torch.distributed as dist

from shardline.errors import StepFailed, UserError
from shardline.runtime.heartbeat import Heartbeat
from shardline.runtime.supervisor import COLLECTIVE_TIMEOUT

WAIT_SECONDS = 10.0  # A failed rank waits this long for the others to reach their next phase.


class OtherRankFailed(RuntimeError):
    """Raised on the ranks that did nothing wrong. Its message has the failed rank's traceback."""


class RollCall:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        self.group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self.all_ranks_know_of_failure = False
        self.abandoned = False  # True once an all-reduce has been left unfinished.

    def check(self) -> bool:
        """Raises if another rank has failed. Returns whether any rank was told to shut down. Collective."""
        flags = torch.tensor([0, int(self.heartbeat.shutdown_requested)])  # [has failed, must shut down]
        dist.all_reduce(flags, group=self.group)
        failed_ranks, shutdown_requests = flags.tolist()
        if failed_ranks:
            raise self._exchange_errors(None)
        return bool(shutdown_requests)

    def report_failure(self, error: BaseException) -> bool:
        """Tells the other ranks of this rank's error. Returns whether all of them heard of it in time."""
        if self.all_ranks_know_of_failure:
            return True
        self.abandoned = True
        with suppress(RuntimeError):  # gloo raises this if another rank has died
            flags = torch.tensor([1, 0])  # as in `check`
            all_reduce = dist.all_reduce(flags, group=self.group, async_op=True)
            deadline = time.monotonic() + WAIT_SECONDS
            while not all_reduce.is_completed() and time.monotonic() < deadline:
                time.sleep(0.01)
            if all_reduce.is_completed():
                all_reduce.wait()
                self._exchange_errors(_error_for_other_ranks(error))
                self.abandoned = False
        return self.all_ranks_know_of_failure

    def _exchange_errors(self, own_error: Exception | None) -> Exception:
        """Returns the error of the lowest rank that has failed."""
        errors = [own_error] * dist.get_world_size()
        dist.all_gather_object(errors, own_error, group=self.group)
        self.all_ranks_know_of_failure = True
        return next(error for error in errors if error is not None)

    def close(self) -> None:
        if not self.abandoned:  # Destroying the group would wait for the unfinished all-reduce.
            dist.destroy_process_group(self.group)


def _error_for_other_ranks(error: BaseException) -> Exception:
    """Turns an error into text, because a user's exception may not survive pickling."""
    if isinstance(error, UserError):
        return StepFailed(str(error))
    details = "".join(traceback.format_exception(error)).rstrip()
    return OtherRankFailed(f"Rank {dist.get_rank()} raised an exception.\n{details}")
