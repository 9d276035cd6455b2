"""What `run.steps()` does before and after the body of each step, and at the end of the run."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from shardline.checkpoint import archive
from shardline.checkpoint.best import keep_if_best
from shardline.checkpoint.export import export_adapter, export_model
from shardline.config.user_objects import Result
from shardline.data.batch import Batch
from shardline.data.image_store import ImageStore
from shardline.errors import StepFailed, UserError
from shardline.lifecycle.job import TrainingJob
from shardline.lifecycle.opening import conclude
from shardline.monitor.samples import gather_sample_images
from shardline.monitor.thumbnails import write_thumbnails
from shardline.plugins import user_traceback
from shardline.runtime.agreement import run_on_all_ranks
from shardline.runtime.heartbeat import Interrupted
from shardline.split.status import SamplerCrashed
from shardline.training.step import Metrics, StepRecord

log = logging.getLogger(__name__)


class StepLoop:
    """Runs `begin_step`, the user's loop body and `_finish_step` for each step, and then `finish_run`."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self.started = False  # Whether the iteration over `run.steps()` has begun.
        self.result: Result | None = None  # Set once the final model has been exported.
        self.halt_reason: str | None = None  # Set if the run stops itself because training has gone wrong.
        self.stop_requested = False  # Set if a signal has asked the job to stop.
        self._had_steps_left = job.completed_steps < job.config.train.steps
        self.step_timer = ExitStack()  # Times and profiles the step in progress.

    def steps(self, user_state: Mapping[str, Any]) -> Iterator[int]:
        """Yields the number of each remaining step. The caller trains between one yield and the next."""
        job = self.job
        if self.started:
            raise UserError("run.steps() can be called only once. Make a new Run to train again.")
        job.checkpoints.add_user_objects(user_state)
        self.started = True
        job.supervisor.interruptible = False  # From here on, a signal leads to a save.
        job.supervisor.watchdog.on_failure = lambda text: job.events.end("failed", text)

        if job.inputs.validation and job.config.output.validate_first and job.completed_steps == 0:
            validation_batch, metrics = self._validate(0)
            self._write_logs(0, metrics, None, validation_batch)
        is_last = job.completed_steps >= job.config.train.steps
        if not is_last:
            job.before_first_step()
        while not is_last:
            yield self.begin_step()
            is_last = self._finish_step()
        self.finish_run()

    def leave_loop_early(self) -> None:
        """Ends a run whose loop was left by `break`. The last step counts only if it has updated a model."""
        job = self.job
        if job.phases.in_step and job.phases.step.weights_changed:
            for model in job.roles.trained:
                model.zero_grad()
            self._finish_step()
        if job.completed_steps > job.checkpoints.latest:
            self.save()
        self.finish_run()

    def begin_step(self) -> int:
        job = self.job
        step = job.completed_steps + 1
        job.events.step = step
        job.phases.in_step = True
        job.begin_step()
        self.step_timer.enter_context(job.components.timer.step(step))
        return step

    def _finish_step(self) -> bool:
        """Validates, logs and saves, as far as each is due. Returns whether this was the last step."""
        job = self.job
        output = job.config.output
        step = job.phases.step.number
        batch, metrics = self.commit_step()

        validation_batch = None
        # After these errors the step itself is sound, so it is logged before they are raised.
        error = job.sampler_failure()
        validation_is_due = step == job.config.train.steps or _is_due(step, output.validate_every)
        if job.inputs.validation and validation_is_due and not error:
            try:
                validation_batch, validation_metrics = self._validate(step)
                metrics |= validation_metrics
            except Interrupted:
                log.warning("Step %d is not validated, so that it can be saved in time.", step)
            except (StepFailed, SamplerCrashed) as validation_error:
                error = validation_error
        self.step_timer.close()

        metrics |= job.resource_metrics(batch)
        self.halt_reason = job.health.review(step, metrics)
        job.checkpoints.update_snapshot("health")
        sampled_batch = None if job.config.is_supervised else batch  # Rows of the data are not written out.
        self._write_logs(step, metrics, sampled_batch, validation_batch)
        if error and not self.halt_reason:
            raise error

        self.stop_requested = job.supervisor.should_stop()
        must_stop = bool(self.halt_reason or self.stop_requested)
        is_last = must_stop or self._run_callbacks(step, metrics) or step == job.config.train.steps
        if is_last or _is_due(step, output.save_every):
            self.save()
        return is_last

    def commit_step(self) -> tuple[Batch, Metrics]:
        """Marks the step as finished, so that it can be saved. Returns its samples and its metrics."""
        job = self.job
        record = job.phases.step
        job.end_step()
        metrics = record.averaged_metrics()
        for model in job.roles.trained:
            metrics |= model.end_step()
        metrics["training/nonfinite_in_a_row"] = max(model.nonfinite_in_a_row for model in job.roles.trained)

        # This phase's roll call keeps a step from counting if another rank has failed in it.
        with job.phases.enter("adv", can_drop_step=False):
            batch = _step_batch(record)
            metrics = job.summarize_step(batch) | metrics  # What the loop has logged takes precedence.
            job.checkpoints.take_snapshot()

        job.completed_steps = record.number
        job.phases.step = StepRecord(record.number + 1)
        job.phases.in_step = False
        return batch, metrics

    def _validate(self, step: int) -> tuple[Batch | None, Metrics]:
        job = self.job
        with job.components.timer.phase("testing"):
            batch, metrics = job.validate()
            if job.config.output.best:
                keep_if_best(job.roles.actor.sharded, job.config.output.best, step, metrics)
        return batch, metrics

    def _write_logs(
        self, step: int, metrics: Metrics, batch: Batch | None, validation_batch: Batch | None
    ) -> None:
        job = self.job
        images: ImageStore | None = job.inputs.images
        digests: set[str] = set()
        if images and batch:
            digests = gather_sample_images(job.config.output, batch, images, job.mesh)
        # If rank 0 raises here, the other ranks learn of it in the roll call, and all of them can save.
        if job.mesh.is_rank0:
            with archive.writing(f"the metrics and samples in {job.folder.path}", kind=StepFailed):
                job.logger.write(step, metrics, batch, validation_batch)
                if images:
                    write_thumbnails(job.folder.path / "samples", digests, images)
        job.roll_call.check()

    def _run_callbacks(self, step: int, metrics: Metrics) -> bool:
        """Returns whether a callback on any rank wants to end the run."""

        def run_all() -> bool:
            try:
                results = [callback(step, dict(metrics)) for callback in self.job.callbacks]
                return any(results)
            except Exception as error:
                raise StepFailed(f"A callback failed after step {step}.\n{user_traceback(error)}") from None

        return any(run_on_all_ranks(run_all))

    def save(self) -> None:
        """Starts to save the last finished step."""
        job = self.job
        with job.components.timer.phase("save_checkpoint"):
            good_until = job.health.good_until(job.completed_steps)
            job.checkpoints.save(job.completed_steps, good_until, self.halt_reason)
            if job.config.debug:  # A tool could change the working directory while the files are written.
                job.checkpoints.wait()

    def finish_run(self) -> None:
        """Exports the final model. If the run was stopped or has halted, `supervisor.leave` raises."""
        job = self.job
        job.phases.in_step = False
        job.checkpoints.wait()
        if self.halt_reason or self.stop_requested:
            job.events.end("halted" if self.halt_reason else "stopped", self.halt_reason or "")
            job.supervisor.leave(job.completed_steps, self.halt_reason)

        folder = job.folder.path
        actor = job.roles.actor.sharded
        export_model(actor, folder / "model")
        if actor.adapter:
            export_adapter(actor, folder / "adapter")
        job.events.end("finished")
        self.result = conclude(folder, job.completed_steps, has_trained=self._had_steps_left)


def _step_batch(record: StepRecord) -> Batch:
    """Returns all samples of a step. A loop that trains on samples of its own may have no rollout."""
    if len(record.rollouts) > 1:
        return Batch.join(record.rollouts)
    if record.rollouts:
        return record.rollouts[0]
    return record.first_actor_batch or Batch([])


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
