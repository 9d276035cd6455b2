"""What a rank of `rollout.ranks` does in place of the training loop: it serves the training ranks."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shardline.config.schema import Config
from shardline.config.sides import sampler_config
from shardline.config.user_objects import Result, UserObjects
from shardline.data.curriculum import training_stream
from shardline.engine.start import with_chosen_engine
from shardline.errors import UserError
from shardline.lifecycle.opening import Opening
from shardline.lifecycle.sampler import BatchOrder, LocalSampler
from shardline.lifecycle.startup import Inputs, load_models, start_sampling
from shardline.model.kernel_report import with_working_fusion
from shardline.model.probe.checks import check_models
from shardline.parallel.mesh import Mesh
from shardline.plugins import source_digests
from shardline.rollout.batch_file import ScoredBatch
from shardline.runtime.heartbeat import Interrupted
from shardline.runtime.supervisor import OtherSideFailed, Supervisor
from shardline.split import messages
from shardline.split.groups import launcher_variables
from shardline.split.link import SamplerLink
from shardline.split.status import POLL_SECONDS
from shardline.split.weights import WeightReceiver


class SamplingJob:
    """This rank's engine, rewards and agents. It starts in step with `SplitJob` on the training ranks."""

    def __init__(
        self,
        config: Config,
        user_objects: UserObjects,
        supervisor: Supervisor,
        built_in_loop: bool,
        opening: Opening,
    ) -> None:
        self.supervisor = supervisor
        self.link = SamplerLink(supervisor, config.rollout.ranks)
        self.result: Result | None = None  # Set once the training ranks have exported the model.
        self.has_served = False
        self._has_new_weights = False  # Whether the staged weights are newer than the engine's.
        try:
            self._start(config, user_objects, built_in_loop, opening)
        except Exception as error:
            if self.link.status.outcome:  # The training ranks have failed first.
                self._follow_outcome()
            self.link.status.report_failure(error)
            self.link.status.close()
            raise

    def _start(
        self, config: Config, user_objects: UserObjects, built_in_loop: bool, opening: Opening
    ) -> None:
        cleanup = self.supervisor.cleanup
        config = check_models(config)
        side_config = sampler_config(config)
        self.mesh = mesh = Mesh(side_config.parallel, self.supervisor.heartbeat)
        self.link.job.traffic = mesh.traffic  # Only the mesh's records are read and cleared by the timer.
        self._log = _collect_log(cleanup) if mesh.is_rank0 else _LogCollector()
        history = opening.history(config)
        self.inputs = inputs = Inputs(config, mesh, cleanup, user_objects, training=True, history=history)
        if built_in_loop:
            inputs.require_reward()
        self.config = config = inputs.config
        code_digests = source_digests(inputs.agent.code if inputs.agent else [])
        facts = messages.InputFacts(inputs.train.fingerprint, code_digests)
        self.link.reply(messages.Reply(facts, self._log.take()))
        if self.link.status.outcome:
            raise Interrupted

        side_config = with_working_fusion(sampler_config(config), mesh)
        side_config = with_chosen_engine(side_config, mesh, history.engine, inputs.images)
        loaded = load_models(side_config, mesh, training=True, images=inputs.images, only_samples=True)
        self._stream = training_stream(inputs.train, config.seed, config.data)
        with launcher_variables(self.link.side):
            self._components = start_sampling(inputs, side_config, loaded, cleanup, self._stream)
        self._sampler = LocalSampler(inputs, self._components.rollouts, self._stream, loaded.timer)
        self._weights = WeightReceiver(
            self.link.job,
            int(config.rollout.bucket_mb * 2**20),
            mesh,
            mesh.device_kind.compute_dtype(config.model.dtype),
        )
        self._reply(messages.EngineFacts(side_config.rollout, inputs.scorer.weights))

    def steps(self) -> Iterator[int]:
        """This is `run.steps()`, which yields no step here."""
        if self.has_served:
            raise UserError("run.steps() can be called only once. Make a new Run to train again.")
        self.serve()
        yield from ()

    def serve(self) -> None:
        """Carries out commands until the training ranks end the run, and then ends it in the same way."""
        self.has_served = True
        self.supervisor.interruptible = False  # From here on, a signal lets the training ranks save.
        while True:
            self.mesh.heartbeat.phase = "waiting for the training ranks"
            command: messages.Command | None = self.link.wait_for_command()
            if command is None:
                break
            for update in command.streak_updates:
                self._sampler.update_curriculum(update)
            if isinstance(command.task, messages.ReceiveWeights):
                # An error is not caught here: the training ranks would be stuck in the reshard, and could
                # not save, so the job must end at once.
                with self._components.timer.phase("update_weights"):
                    self._components.timer.count("perf/reshard_bytes", self._weights.receive())
                self._has_new_weights = True
                continue
            try:
                self._sampler.begin_step(command.completed_steps, command.epoch)
                self._reply(self._carry_out(command.task))
            except Interrupted:
                break
            except Exception as error:
                self.link.status.report_failure(error)
                break
        self._follow_outcome()

    def _carry_out(self, task: messages.Task) -> ScoredBatch | None:
        sampler = self._sampler
        if isinstance(task, messages.Restore):
            self._stream.load_state_dict(task.state.stream)
            sampler.load_state_dict(task.state.in_flight)
            return None
        if isinstance(task, messages.Score):
            batch = task.unscored.batch
            if self.inputs.images:
                task.unscored.add_images_to(self.inputs.images)
            return ScoredBatch(batch, sampler.score(batch), task.unscored.epoch)

        if self._has_new_weights:
            with self._components.timer.phase("update_weights"):
                received_bytes = self._components.engine.update_weights(self._weights.shards)
                self._components.timer.count("perf/reshard_bytes", received_bytes)
            self._has_new_weights = False
        if isinstance(task, messages.SampleAhead):
            sampler.start_batch(BatchOrder(task.step, task.version))
            return sampler.finish_batch()
        if isinstance(task, messages.Sample):
            batch = sampler.rollout(task.tables)
            metrics = sampler.score_if_rewarded(batch)
            return sampler.to_scored_batch(batch, metrics, from_own_rows=task.tables is not None)
        return sampler.to_scored_batch(*sampler.validate())

    def _reply(self, result: messages.EngineFacts | ScoredBatch | None) -> None:
        self._sampler.end_step()
        usage = self._components.timer.phase_usage()  # As a collective, it proves that all ranks are done.
        if self.mesh.is_rank0:
            state = messages.SamplerState(self._stream.state_dict(), self._sampler.state_dict())
            self.link.reply(messages.Reply(result, self._log.take(), state, usage))

    def _follow_outcome(self) -> None:
        """Waits for the training ranks, which may be saving, and then ends the run as they have.

        It returns if they have finished the run, and otherwise raises.
        """
        status = self.link.status
        while status.outcome is None and status.is_connected:
            time.sleep(POLL_SECONDS)
        outcome = status.outcome
        if outcome is None:  # The store has died with its torchrun, which the training ranks notice too.
            self.supervisor.leave_with_other_side(exit_status=None)
        if outcome.exit_status is not None:
            self.supervisor.leave_with_other_side(outcome.exit_status)
        if outcome.error:
            raise outcome.error
        if outcome.crashed:
            raise OtherSideFailed
        self.result = outcome.result


class _LogCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: list[messages.LogLine] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(messages.LogLine(record.levelno, self.format(record)))

    def take(self) -> list[messages.LogLine]:
        lines = self._lines
        self._lines = []
        return lines


def _collect_log(cleanup: ExitStack) -> _LogCollector:
    """Diverts this rank's log, which would otherwise be silent, until the run ends."""
    log = logging.getLogger("shardline")
    collector = _LogCollector()
    cleanup.callback(setattr, log, "handlers", log.handlers)
    cleanup.callback(setattr, log, "propagate", log.propagate)
    cleanup.callback(log.setLevel, log.level)
    log.handlers = [collector]
    log.propagate = False
    log.setLevel(logging.INFO)
    return collector


@contextmanager
def serving_on_exit(job: SamplingJob) -> Iterator[None]:
    """Serves at the end of the `with shardline.Run(...)` block if the script never called `run.steps()`."""
    yield
    if not job.has_served:
        job.serve()
