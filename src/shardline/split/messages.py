"""The commands of the training ranks, and the replies of the sampling ranks.

The sampling ranks send two replies as they start: `InputFacts`, and then `EngineFacts`. After that, every
command but `ReceiveWeights` gets one.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shardline.config.schema import RolloutConfig
from shardline.data.curriculum import StreakUpdate
from shardline.monitor.timer import PhaseUsage
from shardline.rollout.batch_file import ScoredBatch


class ReceiveWeights(NamedTuple):
    """Announces a reshard of the actor's weights, which all ranks of both sides enter next."""


class Restore(NamedTuple):
    """Resumes from a checkpoint."""

    state: "SamplerState"


class Sample(NamedTuple):
    """Samples and scores a batch for the current step."""

    tables: Mapping[str, Iterable[Any]] | None  # The user's own rows, or None for the next prompts.


class SampleAhead(NamedTuple):
    """Samples and scores the next prompts for a later step. The fields are those of a `BatchOrder`."""

    step: int
    version: int


class Score(NamedTuple):
    """Scores samples that the user's loop has made or changed."""

    unscored: ScoredBatch


class Validate(NamedTuple):
    """Samples and scores the validation prompts."""


Task = ReceiveWeights | Restore | Sample | SampleAhead | Score | Validate


class Command(NamedTuple):
    task: Task
    # Reward functions read these two as `trainer_state`.
    completed_steps: int
    epoch: int
    streak_updates: Sequence[StreakUpdate] = ()  # For `data.curriculum`. They apply before the task.


class SamplerState(NamedTuple):
    """What a checkpoint holds of the sampling ranks. The training ranks keep a copy, and so save alone."""

    stream: dict[str, Any]  # The position in the prompts.
    in_flight: dict[str, Any]  # The groups that `rollout.carry_over` has paused.


class InputFacts(NamedTuple):
    """What the training ranks need to know before they claim the run folder."""

    data_fingerprint: str
    code_digests: dict[str, str]  # Of the files that define the tools, the environments or the agent.


class EngineFacts(NamedTuple):
    """Is sent once the engines have started."""

    rollout_config: RolloutConfig  # Here, `engine: auto` has been resolved.
    reward_weights: dict[str, float]


class LogLine(NamedTuple):
    level: int
    text: str


class Reply(NamedTuple):
    result: InputFacts | EngineFacts | ScoredBatch | None
    log: list[LogLine]  # Rank 0 prints these, and records the warnings for the report.
    state: SamplerState | None = None
    usage: PhaseUsage | None = None  # Since the last reply.
