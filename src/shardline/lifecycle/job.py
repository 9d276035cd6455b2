"""Starts everything that a training run consists of, and resumes it from its run folder."""

from contextlib import closing
from pathlib import Path

from shardline.checkpoint.changes import read_run_history
from shardline.checkpoint.folder import RunFolder
from shardline.checkpoint.saving import Checkpoints, Stateful
from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects
from shardline.data.stream import PromptStream
from shardline.lifecycle.roles import Roles
from shardline.lifecycle.startup import Inputs, start_components
from shardline.model.probe.checks import check_models
from shardline.monitor.events import Events
from shardline.monitor.health import Health
from shardline.monitor.logger import RunLogger
from shardline.parallel.mesh import Mesh
from shardline.plugins import source_digests
from shardline.runtime.agreement import run_on_rank0
from shardline.runtime.roll_call import RollCall
from shardline.runtime.supervisor import Supervisor
from shardline.training.advantage import AdvantageEstimator
from shardline.training.functions import check_functions_of_built_in_loop, load_advantage, load_loss
from shardline.training.step import Phases, StepRecord


class TrainingJob:
    """This rank's components of a run. The supervisor's `cleanup` closes them.

    The cheap checks come first, so that they fail before any model loads. For the `built_in_loop`, they
    also cover its reward, advantage and loss. A user's loop may compute those itself.
    """

    def __init__(
        self, config: Config, user_objects: UserObjects, supervisor: Supervisor, built_in_loop: bool
    ) -> None:
        cleanup = supervisor.cleanup
        self.supervisor = supervisor
        self.callbacks = user_objects.callbacks
        self.mesh = mesh = Mesh(config.parallel, supervisor.heartbeat)
        self.events = cleanup.enter_context(closing(Events()))

        config = check_models(config)
        advantage = load_advantage(config)
        loss = load_loss(config)
        if built_in_loop:
            check_functions_of_built_in_loop(config)
        history = run_on_rank0(lambda: read_run_history(Path(config.output.dir)))
        self.inputs = inputs = Inputs(config, mesh, cleanup, user_objects, training=True, history=history)
        if built_in_loop:
            inputs.require_reward()
        self.config = config = inputs.config
        self.stream = PromptStream(inputs.train, config.seed, config.data.shuffle, config.data.weights)

        # A resumed run warns if the files that define these functions have changed.
        user_code = [*inputs.reward_functions.values(), advantage.function, loss.function]
        if inputs.agent:
            user_code += inputs.agent.code
        self.folder = cleanup.enter_context(
            closing(RunFolder(config, mesh, inputs.train, source_digests(user_code)))
        )

        self.components = components = start_components(inputs, cleanup, self.stream, history.engine)
        self.roll_call = cleanup.enter_context(closing(RollCall(supervisor.heartbeat)))
        self.phases = cleanup.enter_context(closing(Phases(components.timer, self.roll_call)))
        has_checkpoint = bool(self.folder.resumable_steps)
        self.roles = Roles(config, components, self.phases, loss, resumed=has_checkpoint)
        self.advantage = AdvantageEstimator(advantage, config.algorithm, inputs.scorer.weights, self.phases)
        self.health = Health(config)

        # Checkpoints store the states under these keys, so renaming one would break resuming.
        saved: dict[str, Stateful] = {
            "prompts": self.stream,
            "learner": self.roles,
            "health": self.health,
            "in_flight": components.rollouts,
        }
        self.checkpoints = cleanup.enter_context(
            closing(
                Checkpoints(
                    self.folder, mesh, components.models.values(), saved, components.rollout_config.engine
                )
            )
        )
        self.completed_steps = self.checkpoints.resume()
        self.phases.step = StepRecord(self.completed_steps + 1)
        self.logger = cleanup.enter_context(
            closing(RunLogger(config, mesh, inputs.tokenizer, self.completed_steps))
        )
        if mesh.is_rank0:
            self.events.open(self.folder.path, self.completed_steps)
