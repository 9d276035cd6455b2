"""Steps of the built-in loop, without the logs, checkpoints and export that a whole run would write."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardline import Batch, Config, Run
from shardline.config.user_objects import NO_USER_OBJECTS, UserObjects
from shardline.loops.rl import train_step


@contextmanager
def unsaved_run(config: Config, user_objects: UserObjects = NO_USER_OBJECTS) -> Iterator[Run]:
    with Run._for_built_in_loop(config, user_objects) as run:
        yield run


def timed_step(run: Run) -> tuple[Batch, dict[str, float]]:
    """Returns the step's batch and metrics, which here include each model's FLOPs."""
    loop = run._step_loop
    with loop.step_timer:
        train_step(run, loop.begin_step())
        batch, metrics = loop.commit_step()
    loop.job.checkpoints.latest = loop.job.completed_steps  # Not even an error saves a model.
    components = loop.job.components
    metrics |= {f"flops/{role}": model.flop_counter.flops for role, model in components.models.items()}
    metrics["matmul_peak"] = components.timer.peak_flops
    return batch, metrics | loop.job.resource_metrics(batch)
