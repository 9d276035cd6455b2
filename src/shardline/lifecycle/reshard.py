"""The engine as a training loop sees it, and the call that gives it the actor's weights."""

from typing import Protocol

from shardline.errors import UserError
from shardline.lifecycle.stand_ins import is_stand_in, not_a_training_rank
from shardline.model.offload import Offloader
from shardline.parallel.shards import Shard
from shardline.training.actor import Actor
from shardline.training.step import Phases


class ReshardTarget(Protocol):
    """What a reshard needs of an `Engine`. With `rollout.ranks`, the sampling ranks stand in its place."""

    def update_weights(self, shards: list[Shard]) -> int: ...

    def sleep(self) -> None: ...


class RolloutEngine:
    """`run.engine`. It is asleep at the start of every step, and `shardline.reshard` wakes it."""

    def __init__(self, backend: ReshardTarget, offloader: Offloader, phases: Phases) -> None:
        self.backend = backend  # The SGLang, vLLM or torch engine. This attribute is not a public interface.
        self.policy_version: int | None = None  # The actor's version in the engine, or None while it sleeps.
        self._offloader = offloader
        self._phases = phases

    @property
    def is_awake(self) -> bool:
        """Whether the engine has the actor's weights and can sample."""
        return self.policy_version is not None

    def wake_up(self, actor: Actor) -> None:
        """This is what `shardline.reshard(actor, engine)` calls."""
        with self._phases.enter("update_weights"):
            self._offloader.onload(actor.sharded)
            received_bytes = self.backend.update_weights(actor.sharded.shards())
            self._phases.timer.count("perf/reshard_bytes", received_bytes)
            self.policy_version = actor.version

    def sleep(self) -> None:
        """Frees the engine's KV cache and weights, so that the models have the device. Collective."""
        if self.is_awake:
            with self._phases.enter("gen"):  # The time counts toward generation.
                self.backend.sleep()
                self.policy_version = None


def reshard(actor: Actor, engine: RolloutEngine | None) -> None:
    """Wakes the engine and copies the actor's current weights into it.

    The trainer and the engine may divide the weights among the ranks in different ways, and this call
    converts between the two. It is collective. Call it in every step, before `run.rollout()`.
    """
    if is_stand_in(engine):
        raise not_a_training_rank("shardline.reshard")
    if engine is None:
        raise UserError("This run has no engine to reshard to, because its train.method is not rl.")
    if not (isinstance(actor, Actor) and isinstance(engine, RolloutEngine)):
        raise UserError("Call shardline.reshard(run.actor, run.engine), with the arguments in that order.")
    engine.wake_up(actor)
