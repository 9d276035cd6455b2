"""Saves the last finished step when a run ends early, on a signal or on any exception.

That step can be saved as long as no model has been updated since. Everything else that the unfinished
step has changed, such as the position in the prompts, is saved as `Checkpoints.take_snapshot` copied it when
the last step finished.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from shardline.errors import StepFailed, UserError
from shardline.lifecycle.steps import StepLoop
from shardline.runtime.device import is_gpu
from shardline.runtime.heartbeat import Interrupted


@contextmanager
def keeping_finished_steps(loop: StepLoop) -> Iterator[None]:
    """Encloses the body of the `with shardline.Run(...)` block, and handles a `break` or an exception."""
    try:
        with _saving_on_errors(loop), _naming_sampler_failures(loop), loop.step_timer:
            yield
            if loop.started and loop.result is None:
                loop.leave_loop_early()
    except Exception as error:
        loop.job.events.end("failed", str(error) if isinstance(error, UserError) else repr(error))
        raise


@contextmanager
def _naming_sampler_failures(loop: StepLoop) -> Iterator[None]:
    """A failure on a sampling rank interrupts the training ranks as a signal does."""
    try:
        yield
    except Interrupted:
        failure = loop.job.sampler_failure()
        if failure:
            raise failure from None
        raise


@contextmanager
def _saving_on_errors(loop: StepLoop) -> Iterator[None]:
    job = loop.job
    try:
        yield
    except Interrupted:  # All ranks have dropped the step, because the job is about to be killed.
        if job.phases.step.weights_changed:
            raise UserError(
                f"The job was stopped while step {job.phases.step.number} sampled after an update, so it "
                f"cannot be saved. The same command resumes after step {job.checkpoints.latest}."
            ) from None
        loop.stop_requested = job.supervisor.should_stop()
        _save_now(loop)
        loop.finish_run()  # This raises SystemExit, since a stop has been requested.
    except (Exception, SystemExit) as error:
        note = _save_after(error, loop)
        if isinstance(error, StepFailed):
            raise UserError(f"{str(error).rstrip()}\n{note}".rstrip()) from None
        if note and isinstance(error, UserError):
            error.args = (f"{str(error).rstrip()}\n{note}",)
        elif note:
            error.add_note(note)
        raise


def _save_after(error: BaseException, loop: StepLoop) -> str:
    """Saves if that is possible. Returns a sentence about it for the error message, or an empty string."""
    job = loop.job
    has_last_steps_weights = job.completed_steps > 0 and not job.phases.step.weights_changed
    can_save = has_last_steps_weights and not _device_may_hang(loop)
    needs_save = can_save and job.completed_steps > job.checkpoints.latest
    if not needs_save and not isinstance(error, StepFailed):
        return ""  # The job can end at once, without waiting for the other ranks.
    all_ranks_know = job.roll_call.report_failure(error)  # Saving is collective.
    if not all_ranks_know or not can_save:
        return ""
    try:
        _save_now(loop)
    except UserError as save_error:
        return "" if save_error is error else str(save_error)
    return f"Step {job.completed_steps} is saved. Fix the error and run the same command to resume."


def _device_may_hang(loop: StepLoop) -> bool:
    """A pass that was broken off can leave NCCL kernels waiting, and a save would wait behind them."""
    job = loop.job
    in_pass = any(model.in_pass for model in job.components.models.values())
    return in_pass and job.mesh.size > 1 and is_gpu(job.mesh.device)


def _save_now(loop: StepLoop) -> None:
    if loop.job.completed_steps > loop.job.checkpoints.latest:
        loop.save()
    loop.job.checkpoints.wait()
