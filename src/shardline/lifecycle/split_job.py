"""An RL run on the training ranks of `rollout.ranks`. `sampling_job.py` is the other side."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardline.checkpoint.changes import RunHistory
from shardline.config.schema import Config
from shardline.config.user_objects import Result, UserObjects
from shardline.data.batch import Batch
from shardline.errors import StepFailed, UserError
from shardline.lifecycle.opening import Opening
from shardline.lifecycle.remote_sampler import RemoteSampler, receive_reply
from shardline.lifecycle.rl_job import RLJob, Sampling
from shardline.lifecycle.startup import PromptInputs, load_models
from shardline.model.kernel_report import prepare_kernels, with_working_fusion
from shardline.runtime.heartbeat import Interrupted
from shardline.runtime.supervisor import Halted, Supervisor
from shardline.split.link import TrainerLink
from shardline.split.messages import EngineFacts, InputFacts
from shardline.split.status import Outcome, SamplerCrashed
from shardline.training.step import Metrics

log = logging.getLogger(__name__)


class SplitJob(RLJob):
    """Has the models, but no engine, rewards or agent. Both sides load their models at the same time."""

    sampler: RemoteSampler

    def __init__(
        self,
        config: Config,
        user_objects: UserObjects,
        supervisor: Supervisor,
        built_in_loop: bool,
        opening: Opening,
        link: TrainerLink,
    ) -> None:
        self._link = link
        num_training_ranks = len(link.side)
        log.info(f"Ranks that train: {num_training_ranks}. Ranks that sample: {config.rollout.ranks}.")
        if not config.rollout.lag:
            log.warning("With rollout.lag=0, the training and the sampling ranks take turns. Set it to 1.")
        super().__init__(config, user_objects, supervisor, built_in_loop, opening)

    def _start_inputs(
        self, config: Config, user_objects: UserObjects, history: RunHistory, built_in_loop: bool
    ) -> dict[str, str]:
        self.inputs = PromptInputs(config, self.mesh, user_objects, training=True, history=history)
        facts = receive_reply(self._link).result
        assert isinstance(facts, InputFacts)
        if facts.data_fingerprint != self.inputs.train.fingerprint:
            raise UserError(
                "All nodes need the same data, but the sampling ranks read other rows of data.train."
            )
        return facts.code_digests

    def _start_sampling(self, history: RunHistory) -> Sampling:
        config = with_working_fusion(self.config, self.mesh)
        self.components = load_models(config, self.mesh, training=True, images=self.inputs.images)
        self._link.job.traffic = self.mesh.traffic  # The metrics then include what crosses to the other side.
        bucket_bytes = int(config.rollout.bucket_mb * 2**20)
        sampler = RemoteSampler(
            self._link, self.components.timer, self.stream, self.inputs.images, bucket_bytes
        )
        facts: EngineFacts = sampler.receive_at_start_up()
        prepare_kernels(self.mesh, list(self.components.models.values()), facts.rollout_config.engine)
        return Sampling(
            sampler, engine=sampler, rollout_config=facts.rollout_config, reward_weights=facts.reward_weights
        )

    def _make_room_for_engine(self) -> None:
        """The engines are on other devices."""

    def end_step(self) -> None:
        super().end_step()
        self.roll_call.check()  # A rank that has failed in the step's body would miss the wait.
        # The step can be saved without the new batch. `StepLoop` finds the signal or the failure again once
        # it has logged the step, and ends the run.
        with suppress(Interrupted, StepFailed, SamplerCrashed):
            self.queue.collect()

    def sampler_failure(self) -> Exception | None:
        return self._link.sampler_failure()

    def resource_metrics(self, batch: Batch) -> Metrics:
        metrics = super().resource_metrics(batch)
        return metrics | self.sampler.metrics(metrics["timing_s/step"])


@contextmanager
def reporting_outcome(
    link: TrainerLink, supervisor: Supervisor, result: Callable[[], Result | None]
) -> Iterator[None]:
    """Encloses the run on the training ranks, and tells the sampling ranks how it has ended."""
    try:
        yield
    except BaseException as error:
        link.status.report_outcome(_outcome_of(error, supervisor))
        raise
    if link.job.is_rank0:
        link.status.report_outcome(Outcome(result=result()))


def _outcome_of(error: BaseException, supervisor: Supervisor) -> Outcome:
    if isinstance(error, UserError):
        kind = Halted if isinstance(error, Halted) else UserError
        return Outcome(error=kind(str(error)))
    if isinstance(error, SystemExit) and supervisor.stop_signal:
        return Outcome(exit_status=error.code if isinstance(error.code, int) else 0)
    return Outcome(crashed=True)
