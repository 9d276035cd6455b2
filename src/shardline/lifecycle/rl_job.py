"""Starts the components of an RL run, and does what only RL needs between its steps."""

from typing import NamedTuple

from shardline.checkpoint.changes import RunHistory
from shardline.checkpoint.saving import Stateful
from shardline.config.quantization import warn_if_quantization_is_uncorrected
from shardline.config.schema import Config, RolloutConfig
from shardline.config.user_objects import UserObjects
from shardline.data.batch import Batch
from shardline.data.curriculum import CurriculumStream, training_stream
from shardline.data.stream import PromptStream
from shardline.errors import UserError
from shardline.lifecycle.curriculum import Curriculum, is_from_stream, warn_if_no_prompt_repeats
from shardline.lifecycle.job import TrainingJob
from shardline.lifecycle.opening import Opening
from shardline.lifecycle.reshard import ReshardTarget, RolloutEngine
from shardline.lifecycle.roles import Roles
from shardline.lifecycle.rollout_queue import RolloutQueue, for_training
from shardline.lifecycle.sampler import LocalSampler, Sampler, Tables
from shardline.lifecycle.startup import Inputs, PromptInputs, start_components
from shardline.model.probe.checks import check_models
from shardline.plugins import source_digests
from shardline.rollout.batch_file import ScoredBatch
from shardline.runtime.supervisor import Supervisor
from shardline.training.advantage import AdvantageEstimator
from shardline.training.functions import check_functions_of_built_in_loop, load_advantage, load_loss
from shardline.training.gap import GapCheck
from shardline.training.step import Metrics
from shardline.training.summary import batch_metrics
from shardline.training.teacher import check_sources


class Sampling(NamedTuple):
    """The part of a run that samples, whether it is on this rank or on others."""

    sampler: Sampler
    engine: ReshardTarget
    rollout_config: RolloutConfig  # Here, `engine: auto` has been resolved.
    reward_weights: dict[str, float]  # By the reward's name.


class RLJob(TrainingJob):
    """A run that samples. Its ranks take turns to sample and to train, unless it is a `SplitJob`.

    Two counts are called a version. `actor.version` and the `policy_version` of an engine or a batch count
    optimizer updates since this process started. The queue and the column `policy_versions` count steps.

    The cheap checks come first, so that they fail before any model loads. For the `built_in_loop`, they
    also cover its reward, advantage and loss. A user's loop may compute those itself.
    """

    inputs: PromptInputs
    stream: PromptStream
    sampler: Sampler

    def __init__(
        self,
        config: Config,
        user_objects: UserObjects,
        supervisor: Supervisor,
        built_in_loop: bool,
        opening: Opening,
    ) -> None:
        super().__init__(config, user_objects, supervisor, opening)
        config = check_models(config)
        warn_if_quantization_is_uncorrected(config)
        advantage = load_advantage(config)
        loss = load_loss(config)
        if built_in_loop:
            check_functions_of_built_in_loop(config)
        history = opening.history(config)
        agent_digests = self._start_inputs(config, user_objects, history, built_in_loop)
        inputs = self.inputs
        check_sources(config.teacher, inputs.train, inputs.validation)
        self.config = config = inputs.config
        self.stream = training_stream(inputs.train, config.seed, config.data)

        user_code = [*inputs.reward_functions.values(), advantage.function, loss.function]
        self._open_folder(source_digests(user_code) | agent_digests)

        sampling = self._start_sampling(history)
        components = self.components
        self._start_phases()
        has_checkpoint = bool(self.folder.resumable_steps)
        has_correction = config.algorithm.importance != "none"
        self._gap_check = GapCheck(sampling.rollout_config, has_correction, has_checkpoint)
        self.roles = Roles(config, components, self.phases, loss, self._gap_check)
        self.sampler = sampling.sampler
        self.engine = RolloutEngine(sampling.engine, components.offloader, self.phases)
        self.has_rewards = bool(sampling.reward_weights)
        self.advantage = AdvantageEstimator(advantage, config.algorithm, sampling.reward_weights, self.phases)
        self.queue = RolloutQueue(config.rollout.lag, self.sampler, components.models["actor"], self.stream)
        self._updates_at_step_start = 0
        self._epoch_of_queued_batch: int | None = None  # Set if this step's batch has come from the queue.
        self._curriculum = self._start_curriculum(built_in_loop)
        states: dict[str, Stateful] = {"curriculum": self._curriculum} if self._curriculum else {}
        states |= {"in_flight": self.sampler, "queue": self.queue}
        self._resume(states, sampling.rollout_config.engine)

    def _start_inputs(
        self, config: Config, user_objects: UserObjects, history: RunHistory, built_in_loop: bool
    ) -> dict[str, str]:
        """Sets `inputs`, and returns the digests of the files that define the agent."""
        cleanup = self.supervisor.cleanup
        inputs = Inputs(config, self.mesh, cleanup, user_objects, training=True, history=history)
        if built_in_loop:
            inputs.require_reward()
        self.inputs = inputs
        return source_digests(inputs.agent.code if inputs.agent else [])

    def _start_sampling(self, history: RunHistory) -> Sampling:
        """Sets `components`, which has the models, and starts the engine."""
        inputs = self.inputs
        assert isinstance(inputs, Inputs)
        components = start_components(inputs, self.supervisor.cleanup, self.stream, history.engine)
        self.components = components
        sampler = LocalSampler(inputs, components.rollouts, self.stream, components.timer)
        return Sampling(sampler, components.engine, components.rollout_config, inputs.scorer.weights)

    def _start_curriculum(self, built_in_loop: bool) -> Curriculum | None:
        if not isinstance(self.stream, CurriculumStream):
            return None
        config = self.config
        filters_groups = bool(config.algorithm.filter_groups)
        # In the other cases, the number of steps does not tell whether a prompt comes up twice.
        if built_in_loop and not filters_groups and not config.data.weights:
            warn_if_no_prompt_repeats(
                config.train.steps * config.train.prompts_per_step, self.stream.num_rows
            )
        return Curriculum(self.stream, self.sampler, filters_groups)

    def before_first_step(self) -> None:
        """Samples the batch that was unfinished when the run was saved, if there is one."""
        if not self.queue.unfinished:
            return
        with self.queue.weights_of_unfinished_batch() as order:
            self.engine.wake_up(self.roles.actor)
            self._make_room_for_engine()
            self.sampler.start_batch(order)
            self.queue.collect()
            self.engine.sleep()

    def begin_step(self) -> None:
        self.sampler.begin_step(self.completed_steps, self.stream.epoch)
        if self._curriculum:
            self._curriculum.begin_step()
        self._updates_at_step_start = self.roles.actor.version
        self._epoch_of_queued_batch = None

    def rollout(self, tables: Tables | None) -> Batch:
        """This is `run.rollout`."""
        if self.config.rollout.lag:
            self._check_rollout_with_lag(tables)
        if not self.engine.is_awake:
            raise UserError(
                "The engine is asleep. Call shardline.reshard(run.actor, run.engine) before run.rollout()."
            )
        with self.phases.enter("gen"):
            self._make_room_for_engine()
        if tables is None and self.queue.is_in_use:
            batch = self._take_queued_batch()
        else:
            batch = self.sampler.rollout(tables)
        # For a queued batch, this makes the current weights its "old" policy, against which a loss clips.
        batch.policy_version = self.engine.policy_version
        self.phases.step.rollouts.append(batch)
        return batch

    def _check_rollout_with_lag(self, tables: Tables | None) -> None:
        if tables is not None:
            raise UserError(
                "run.rollout(rows) cannot work with rollout.lag, which samples a step's prompts before the "
                "step begins. Pass the rows as the run's data, or set rollout.lag=0."
            )
        has_updated = self.roles.actor.version != self._updates_at_step_start
        if not self.phases.in_step or self.phases.step.rollouts or has_updated:
            raise UserError(
                "With rollout.lag, call run.rollout() at most once in each step of run.steps(), and before "
                "the actor's first update in it. For more samples, raise train.prompts_per_step."
            )

    def _make_room_for_engine(self) -> None:
        self.components.offloader.offload_all()  # The memory plan gives the device to the engine now.

    def _take_queued_batch(self) -> Batch:
        scored = self.queue.take(self.phases.step.number)
        batch, metrics = self._for_training(scored)
        self.phases.step.log(metrics)
        self._epoch_of_queued_batch = scored.epoch

        gap_check = self._gap_check
        if not gap_check.done and not gap_check.substitute_batch and batch["off_policy_mask"].all():
            gap_check.substitute_batch = self._batch_from_current_weights(scored)
        return batch

    def _batch_from_current_weights(self, step_batch: ScoredBatch) -> Batch | None:
        """Waits for the batch that this step samples for a later one, and returns a copy of it.

        The check of the engine needs tokens from the actor's current weights, and after a resume no other
        batch has any. Returns None if the step samples nothing, because the queue is longer than the lag.
        """
        self.queue.collect()
        newest, _ = self._for_training(self.queue.batches[-1] if self.queue.batches else step_batch)
        newest.policy_version = self.engine.policy_version
        return None if newest["off_policy_mask"].all() else newest

    def _for_training(self, scored: ScoredBatch) -> tuple[Batch, Metrics]:
        if self.inputs.images:
            scored.add_images_to(self.inputs.images)
        return for_training(scored, current_version=self.completed_steps)

    def end_step(self) -> None:
        self.engine.sleep()  # Every step starts alike, whether or not the run was resumed before it.
        if self._curriculum:
            self.phases.step.log(self._curriculum.end_step(self._scored_batches_from_stream()))
        self.sampler.end_step()

    def _scored_batches_from_stream(self) -> list[Batch]:
        """Sampling ranks score every batch, even if the loop never asks. Other layouts must do the same."""
        batches = [batch for batch in self.phases.step.rollouts if is_from_stream(batch)]
        for batch in batches:
            if batch.scores is None and self.has_rewards:
                with self.phases.enter("reward"):
                    self.sampler.score(batch)
        return batches

    def resource_metrics(self, batch: Batch) -> Metrics:
        metrics = super().resource_metrics(batch)
        if self._epoch_of_queued_batch is not None:  # The stream itself is ahead of the step.
            metrics["training/epoch"] = self._epoch_of_queued_batch
        return metrics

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
        self.engine.wake_up(roles.actor)
        self._make_room_for_engine()
        batch, metrics = self.sampler.validate()
        self.engine.sleep()
        if roles.teacher:
            metrics |= roles.teacher.validation_metrics(batch)
        return batch, metrics
