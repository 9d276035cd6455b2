"""The training loop: the only file that knows the order of the phases."""

import gc
import logging
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from torch import Tensor

from shardline.assembly import Inputs, assemble
from shardline.checkpoint import archive
from shardline.checkpoint.best import keep_if_best
from shardline.checkpoint.changes import run_so_far
from shardline.checkpoint.export import export_adapter, export_model
from shardline.checkpoint.folder import RunFolder
from shardline.checkpoint.saving import Checkpoints
from shardline.config.schema import Config
from shardline.config.user_objects import NO_USER_OBJECTS, Result, UserObjects
from shardline.data.batch import Batch
from shardline.data.stream import PromptStream
from shardline.engine.start import prepare_environment
from shardline.errors import StepFailed, UserError
from shardline.model.probe.checks import check_models
from shardline.model.sharded import ShardedModel
from shardline.monitor.events import Events
from shardline.monitor.health import Health
from shardline.monitor.jsonl import read_lines
from shardline.monitor.logger import RunLogger
from shardline.parallel.mesh import Mesh
from shardline.plugins import source_digests, user_traceback
from shardline.runtime.agreement import run_on_all_ranks, run_on_rank0
from shardline.runtime.heartbeat import Interrupted
from shardline.runtime.supervisor import Supervisor, supervised
from shardline.training.formulas import load_formulas
from shardline.training.gap import check_gap
from shardline.training.learner import Learner
from shardline.training.updates import Metrics, token_mean

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, config: Config, mesh: Mesh, stack: ExitStack, given: UserObjects = NO_USER_OBJECTS
    ) -> None:
        """Cheap checks come first, so that they fail before any model loads. `stack` closes the rest."""
        self.events = stack.enter_context(closing(Events()))
        config, formulas = check_models(config), load_formulas(config)
        first_format, engine = run_on_rank0(lambda: run_so_far(Path(config.output.dir)))
        inputs = Inputs(config, mesh, stack, given, training=True, format_1=first_format == 1)
        config = self.config = inputs.config
        self.mesh, self.validation, self.callbacks = mesh, inputs.validation, given.callbacks
        self.stream = PromptStream(inputs.train, config.seed, config.data.shuffle, config.data.weights)
        theirs = [*inputs.functions.values(), *(formula.function for formula in formulas)]
        code = source_digests(theirs + (inputs.agent.code if inputs.agent else []))
        self.folder = stack.enter_context(closing(RunFolder(config, mesh, inputs.train, code)))

        self.models, self.offloader, self.sampler = assemble(inputs, mesh, stack, True, engine, self.stream)
        self.actor, self.engine, self.clock = self.models["actor"], self.sampler.engine, self.sampler.clock
        self.learner, self.health = Learner(config, self.actor, self.models.get("critic")), Health(config)
        parts = {"prompts": self.stream, "learner": self.learner, "health": self.health}
        parts["in_flight"] = self.sampler
        self.checkpoints = Checkpoints(self.folder, mesh, self.models.values(), parts)
        stack.callback(self.checkpoints.close)
        self.done = self.checkpoints.resume()
        self.first_step = self.done + 1
        self.place = self.stream.position, self.sampler.carried  # after the steps that are done
        self.run_logger = stack.enter_context(closing(RunLogger(config, mesh, inputs.tokenizer, self.done)))
        if mesh.is_rank0:
            self.events.open(self.folder.path, self.done)

    def step(self, step: int) -> tuple[Batch, Metrics]:
        actor, critic, reference = self.actor, self.models.get("critic"), self.models.get("reference")
        learner, onloaded = self.learner, self.offloader.onloaded
        phase, droppable = self.clock.phase, self._droppable_phase

        self.refresh_engine()
        self.sampler.scorer.enter_step(step - 1, self.stream.epoch)
        batch = self.sampler.rollout()  # reward functions run on in the background
        with droppable("gen"):
            self.engine.sleep()
        if reference:
            with droppable("ref"), onloaded(reference):
                batch.ref_log_probs = reference.forward(batch).log_probs
        if teacher := self.models.get("teacher"):
            with droppable("teacher"), onloaded(teacher):
                batch.teacher_log_probs = teacher.forward(batch).log_probs
        if learner.needs_old_log_probs:
            with droppable("old_log_prob"), onloaded(actor, stay=True):
                batch.old_log_probs, batch.entropy = actor.forward(batch, entropy=True)
        if step == self.first_step:
            with droppable("gen"), onloaded(actor, stay=True):
                check_gap(self.config, actor, batch, resumed=step > 1)
        with droppable("reward"):
            metrics = self.sampler.score(batch)
        if critic and learner.needs_values:
            with droppable("values"), onloaded(critic, stay=True):
                batch.values = critic.forward(batch)
        with phase("adv"):
            learner.assign_rewards(batch)
        if critic and learner.critic:
            with phase("update_critic"), onloaded(critic, optimizer=True):
                metrics |= learner.critic.run(batch, step)
        with phase("adv"):
            learner.assign_advantages(batch)
        with phase("update_actor"), onloaded(actor, optimizer=True, stay=True):
            metrics |= learner.actor.run(batch, step, learner.kl_coef)
        with phase("adv"):
            return batch, metrics | learner.finish_step(batch)

    @contextmanager
    def _droppable_phase(self, name: str) -> Iterator[None]:
        """A phase before the first update. If time is short, the step ends with it."""
        with self.clock.phase(name):
            yield
            if self.mesh.any(self.mesh.heartbeat.shutdown_requested):
                raise Interrupted

    def refresh_engine(self) -> None:
        with self.clock.phase("update_weights"), self.offloader.onloaded(self.actor):
            self.clock.count("perf/reshard_bytes", self.engine.update_weights(self.actor.shards()))

    def validate(self, step: int) -> tuple[Batch, Metrics]:
        with self.clock.phase("testing"):
            self.refresh_engine()
            batch, metrics = self.sampler.validate(self.validation)
            self.engine.sleep()
            if teacher := self.models.get("teacher"):
                metrics["val-core/teacher/kl"] = token_mean(
                    self._log_probs(self.actor, batch) - self._log_probs(teacher, batch)
                )
            if best := self.config.output.best:
                keep_if_best(self.actor, best, step, metrics)
        return batch, metrics

    def _log_probs(self, model: ShardedModel, batch: Batch) -> Tensor:
        with self.offloader.onloaded(model):
            return model.forward(batch).log_probs

    def run(self, supervisor: Supervisor) -> Result:
        supervisor.interruptible = False  # from here on, a signal leads to a save
        supervisor.watchdog.on_failure = lambda text: self.events.end("failed", text)
        try:
            halt = self._train(supervisor)
            self.checkpoints.wait()
            if halt or self.stopping:
                self.events.end("halted" if halt else "stopped", halt or "")
                supervisor.leave(self.done, halt)
            export_model(self.actor, self.folder.path / "model")
            if self.actor.adapter:
                export_adapter(self.actor, self.folder.path / "adapter")
        except Exception as error:
            self.events.end("failed", str(error) if isinstance(error, UserError) else repr(error))
            raise
        self.events.end("finished")
        folder = self.folder.path
        log.info(
            f"Finished after step {self.done}. The model is in {folder / 'model'}.\n"
            f"To see the run: shardline report {shlex.quote(str(folder))}"
        )
        lines = run_on_rank0(lambda: read_lines(folder / "metrics.jsonl")[-1:])
        return Result(folder / "model", folder, lines[0] if lines else {})

    def _train(self, supervisor: Supervisor) -> str | None:
        """Leaves the last finished step saved, however it ends. Returns why the run must halt, if it must."""
        output, last = self.config.output, self.config.train.steps
        halt, ends, self.stopping = None, self.done >= last, False
        try:
            if self.validation and output.validate_first and self.done == 0:
                validated, metrics = self.validate(0)
                self._log(0, metrics, None, validated)
            while not ends:
                halt, metrics = self._take_step(self.done + 1)
                self.stopping = supervisor.should_stop()
                ends = bool(halt or self.stopping or self._call_back(metrics)) or self.done == last
                if ends or _due(self.done, output.save_every):
                    self._save(halt)
        except (Interrupted, StepFailed) as error:
            # The dropped step has changed only the place in the prompts.
            (self.stream.position, self.sampler.carried), self.stopping = self.place, supervisor.should_stop()
            try:
                if self.done > self.checkpoints.latest:
                    self._save()
                self.checkpoints.wait()
            except UserError as unsaved:
                raise UserError(f"{error}\n{unsaved}".strip()) from None
            if isinstance(error, StepFailed):
                saved = f"\nStep {self.done} is saved. Mend that, and the same command goes on from there."
                raise UserError(str(error).rstrip() + saved * bool(self.done)) from None
        return halt

    def _take_step(self, step: int) -> tuple[str | None, Metrics]:
        """Trains, validates if that is due, and logs. Returns why the run must halt, and the metrics."""
        validates = step == self.config.train.steps or _due(step, self.config.output.validate_every)
        self.events.step, validated, failure = step, None, None
        with self.clock.step(step):
            batch, metrics = self.step(step)
            self.done, self.place = step, (self.stream.position, self.sampler.carried)
            try:
                if self.validation and validates:
                    validated, results = self.validate(step)
                    metrics |= results
            except Interrupted:
                log.warning("Step %d goes without its validation, to save in time.", step)
            except StepFailed as error:
                failure = error
        for model in self.checkpoints.models.values():
            metrics |= model.router_metrics()
        metrics["training/epoch"] = self.stream.epoch
        metrics |= self.offloader.metrics() | self.clock.metrics(batch, self.models.values())
        halt = self.health.review(step, metrics)
        self._log(step, metrics, batch, validated)
        if failure and not halt:
            raise failure
        return halt, metrics

    def _log(self, step: int, metrics: Metrics, batch: Batch | None, validated: Batch | None) -> None:
        def write() -> None:
            with archive.writing(f"the metrics and samples in {self.folder.path}", kind=StepFailed):
                self.run_logger.write(step, metrics, batch, validated)

        run_on_rank0(write)

    def _call_back(self, metrics: Metrics) -> bool:
        def call() -> bool:
            try:
                return any([callback(self.done, dict(metrics)) for callback in self.callbacks])  # noqa: C419
            except Exception as error:
                raise StepFailed(
                    f"A callback failed after step {self.done}.\n{user_traceback(error)}"
                ) from None

        return any(run_on_all_ranks(call))

    def _save(self, halt: str | None = None) -> None:
        with self.clock.phase("save_checkpoint"):
            self.checkpoints.save(self.done, good_until=self.health.good_until(self.done), halt=halt)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def train(config: Config, given: UserObjects = NO_USER_OBJECTS) -> Result:
    prepare_environment(config.rollout)
    with supervised(config) as supervisor:
        result = Trainer(config, Mesh(config.parallel, supervisor.heartbeat), supervisor.cleanup, given).run(
            supervisor
        )
    gc.collect()  # the models hold reference cycles, and the caller may need their memory
    return result
