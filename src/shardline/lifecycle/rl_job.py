"""Starts the components of an RL run, and does what only RL needs between its steps."""

from pathlib import Path

from shardline.checkpoint.changes import read_run_history
from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects
from shardline.data.batch import Batch
from shardline.data.stream import PromptStream
from shardline.lifecycle.job import TrainingJob
from shardline.lifecycle.reshard import RolloutEngine
from shardline.lifecycle.roles import Roles
from shardline.lifecycle.startup import Components, Inputs, start_components
from shardline.model.probe.checks import check_models
from shardline.plugins import source_digests
from shardline.runtime.agreement import run_on_rank0
from shardline.runtime.supervisor import Supervisor
from shardline.training.advantage import AdvantageEstimator
from shardline.training.functions import check_functions_of_built_in_loop, load_advantage, load_loss
from shardline.training.gap import GapCheck
from shardline.training.step import Metrics
from shardline.training.summary import batch_metrics
from shardline.training.teacher import check_sources


class RLJob(TrainingJob):
    """A run that samples.

    The cheap checks come first, so that they fail before any model loads. For the `built_in_loop`, they
    also cover its reward, advantage and loss. A user's loop may compute those itself.
    """

    inputs: Inputs
    stream: PromptStream
    components: Components

    def __init__(
        self, config: Config, user_objects: UserObjects, supervisor: Supervisor, built_in_loop: bool
    ) -> None:
        super().__init__(config, user_objects, supervisor)
        cleanup = supervisor.cleanup

        config = check_models(config)
        advantage = load_advantage(config)
        loss = load_loss(config)
        if built_in_loop:
            check_functions_of_built_in_loop(config)
        history = run_on_rank0(lambda: read_run_history(Path(config.output.dir)))
        inputs = Inputs(config, self.mesh, cleanup, user_objects, training=True, history=history)
        if built_in_loop:
            inputs.require_reward()
        check_sources(config.teacher, inputs.train, inputs.validation)
        self.inputs = inputs
        self.config = config = inputs.config
        self.stream = PromptStream(inputs.train, config.seed, config.data.shuffle, config.data.weights)

        user_code = [*inputs.reward_functions.values(), advantage.function, loss.function]
        if inputs.agent:
            user_code += inputs.agent.code
        self._open_folder(source_digests(user_code))

        self.components = components = start_components(inputs, cleanup, self.stream, history.engine)
        self._start_phases()
        has_checkpoint = bool(self.folder.resumable_steps)
        gap_check = GapCheck(components.rollout_config, config.algorithm.importance != "none", has_checkpoint)
        self.roles = Roles(config, components, self.phases, loss, gap_check)
        self.engine = RolloutEngine(components.engine, components.offloader, self.phases)
        self.advantage = AdvantageEstimator(advantage, config.algorithm, inputs.scorer.weights, self.phases)
        self._resume({"in_flight": components.rollouts}, components.rollout_config.engine)

    def begin_step(self) -> None:
        self.inputs.scorer.enter_step(self.completed_steps, self.stream.epoch)

    def end_step(self) -> None:
        self.engine.sleep()  # Every step starts alike, whether or not the run was resumed before it.
        self.components.rollouts.end_step()

    def summarize_step(self, batch: Batch) -> Metrics:
        """Also adapts the KL coefficient."""
        metrics = batch_metrics(batch, self.config.data.max_prompt_tokens) if len(batch) else {}
        # A loop that filters its rollouts may have computed log-probs only for what it trained on.
        for candidate in (batch, self.phases.step.first_actor_batch):
            if candidate and "old_log_probs" in candidate and "ref_log_probs" in candidate:
                return self.roles.kl.end_step(candidate) | metrics
        return metrics

    def validate(self) -> tuple[Batch, Metrics]:
        roles = self.roles
        offloader = self.components.offloader
        self.engine.wake_up(roles.actor)
        offloader.offload_all()
        batch, metrics = self.components.rollouts.validate(self.inputs.validation)
        self.engine.sleep()
        if roles.teacher:
            metrics |= roles.teacher.validation_metrics(batch)
        return batch, metrics
