"""What a run records about the step in progress, and the scope in which each public phase runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from shardline.data.batch import Batch
from shardline.errors import UserError
from shardline.monitor.timer import PhaseTimer
from shardline.runtime.heartbeat import Interrupted
from shardline.runtime.roll_call import RollCall

Metrics = dict[str, float]


@dataclass
class StepRecord:
    """Everything that one step has done so far."""

    number: int  # Steps are counted from 1.
    rollouts: list[Batch] = field(default_factory=list)  # From `run.rollout` or `run.next_batch`.
    first_actor_batch: Batch | None = None  # The first batch that the actor was trained on.
    weights_changed: bool = False  # Once this is set, the previous step can no longer be saved.
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def log(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.logged[name].append(value)

    def averaged_metrics(self) -> Metrics:
        """Returns the mean of each metric. A count or a learning rate that never varied is kept exactly."""
        return {
            name: values[0] if len(set(values)) == 1 else sum(values) / len(values)
            for name, values in self.logged.items()
        }


class Phases:
    """Times each phase of a step, such as a rollout or an update.

    A phase starts with a roll call: an all-reduce in which the ranks learn whether one of them has failed or
    must shut down. All ranks therefore leave a step at the same point, and can save together.
    """

    def __init__(self, timer: PhaseTimer, roll_call: RollCall) -> None:
        self.timer = timer
        self.roll_call = roll_call
        self.step = StepRecord(number=1)
        self.in_step = False  # True while the body of the `for` loop over `run.steps()` runs.
        self.closed = False

    @contextmanager
    def enter(self, name: str, can_drop_step: bool = True) -> Iterator[None]:
        """Runs a block under the timer `timing_s/<name>`. Collective.

        It raises instead if another rank has failed. It raises `Interrupted` if the job is about to be
        killed and the step can still be dropped, so that the previous step is saved in time.
        """
        if self.closed:
            raise UserError("This run has ended. Call its phases inside the `with shardline.Run(...)` block.")
        with self.timer.phase(name):
            shutdown_requested = self.roll_call.check()
            if shutdown_requested and can_drop_step and not self.step.weights_changed:
                raise Interrupted
            yield

    def close(self) -> None:
        self.closed = True
