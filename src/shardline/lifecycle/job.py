"""What a run consists of whatever its method is, and how it resumes from its run folder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from shardline.checkpoint.folder import RunFolder
from shardline.checkpoint.saving import Checkpoints, Stateful
from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects
from shardline.data.batch import Batch
from shardline.data.stream import IndexStream
from shardline.lifecycle.opening import AlreadyFinished, Opening, conclude, is_finished
from shardline.lifecycle.roles import Roles
from shardline.lifecycle.startup import LoadedModels
from shardline.monitor.events import Events
from shardline.monitor.health import Health
from shardline.monitor.logger import RunLogger
from shardline.parallel.mesh import Mesh
from shardline.runtime.roll_call import RollCall
from shardline.runtime.supervisor import Supervisor
from shardline.training.step import Metrics, Phases, StepRecord


class TrainingJob(ABC):
    """This rank's components of a run. The supervisor's `cleanup` closes them.

    `RLJob` and `SupervisedJob` start the components of their methods. Each calls `_open_folder`,
    `_start_phases` and `_resume`, in that order. `StepLoop` calls the public methods.
    """

    config: Config
    inputs: Any  # It has the `tokenizer`, and the `train` and `validation` data.
    stream: IndexStream
    components: LoadedModels
    roles: Roles

    def __init__(
        self, config: Config, user_objects: UserObjects, supervisor: Supervisor, opening: Opening
    ) -> None:
        self.supervisor = supervisor
        self.opening = opening
        self.callbacks = user_objects.callbacks
        self.mesh = Mesh(config.parallel, supervisor.heartbeat)
        self.events = supervisor.cleanup.enter_context(closing(Events()))

    def _open_folder(self, code_digests: Mapping[str, str]) -> None:
        """Claims the run folder. A resumed run warns if the files in `code_digests` have changed."""
        folder = RunFolder(self.config, self.mesh, self.inputs.train, code_digests, self.opening.restart)
        self.folder = self.supervisor.cleanup.enter_context(closing(folder))
        if self.opening.skips_finished_run and is_finished(folder, self.mesh):
            raise AlreadyFinished(conclude(folder.path, self.config.train.steps, has_trained=False))

    def _start_phases(self) -> None:
        cleanup = self.supervisor.cleanup
        self.roll_call = cleanup.enter_context(closing(RollCall(self.supervisor.heartbeat)))
        self.phases = cleanup.enter_context(closing(Phases(self.components.timer, self.roll_call)))

    def _resume(self, method_states: Mapping[str, Stateful], engine_name: str) -> None:
        """Loads the newest checkpoint, if there is one, and opens the logs after its step."""
        cleanup = self.supervisor.cleanup
        self.health = Health(self.config)
        # Checkpoints store the states under these keys, so renaming one would break resuming.
        states: dict[str, Stateful] = {"prompts": self.stream, "learner": self.roles, "health": self.health}
        states.update(method_states)
        models = self.components.models.values()
        checkpoints = Checkpoints(self.folder, self.mesh, models, states, engine_name)
        self.checkpoints = cleanup.enter_context(closing(checkpoints))
        self.completed_steps = self.checkpoints.resume()
        self.phases.step = StepRecord(self.completed_steps + 1)

        logger = RunLogger(self.config, self.mesh, self.inputs.tokenizer, self.completed_steps)
        self.logger = cleanup.enter_context(closing(logger))
        if self.mesh.is_rank0:
            self.events.open(self.folder.path, self.completed_steps)

    def before_first_step(self) -> None:  # noqa: B027 - a method need not do anything here
        """Runs before the first step of this process, unless no step is left."""

    def begin_step(self) -> None:  # noqa: B027
        """Runs before the loop's body."""

    def end_step(self) -> None:  # noqa: B027
        """Runs after the loop's body."""

    def sampler_failure(self) -> Exception | None:
        """Returns the error of a rank that only samples, if one has failed. Collective."""
        return None

    def resource_metrics(self, batch: Batch) -> Metrics:
        """Returns the step's time, memory and progress through the data. Collective."""
        metrics: Metrics = {}
        for model in self.roles.trained:
            metrics |= model.sharded.router_metrics()
        metrics["training/epoch"] = self.stream.epoch
        metrics |= self.components.offloader.metrics()
        return metrics | self.components.timer.metrics(batch, self.components.models.values())

    @abstractmethod
    def summarize_step(self, batch: Batch) -> Metrics:
        """Returns the metrics that describe the step's batch. It is called once for each finished step."""

    @abstractmethod
    def validate(self) -> tuple[Batch | None, Metrics]:
        """Returns the samples of a validation, if it draws any, and its metrics."""
