"""Decides what a run does when it opens its folder: resume, start again, or report that it is finished.

`Run` makes an `Opening` and gives it to the job. The job claims the folder with `RunFolder`, which carries
out any restart. If `is_finished` then holds, the job may raise `AlreadyFinished`, which `Run` catches.
"""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

from shardline.checkpoint import archive
from shardline.checkpoint.changes import NO_HISTORY, RunHistory, read_run_history
from shardline.checkpoint.folder import RunFolder
from shardline.checkpoint.restart import Restart
from shardline.config.schema import Config
from shardline.config.user_objects import Result
from shardline.monitor.jsonl import read_lines
from shardline.parallel.mesh import Mesh
from shardline.runtime.agreement import run_on_all_ranks, run_on_rank0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opening:
    """The options for opening the run folder. They are not in the config, so they are never saved."""

    restart: Restart | None = None  # None without --restart.
    # Whether a finished run raises `AlreadyFinished`. False for a user's loop, which may need the models.
    skips_finished_run: bool = False

    def history(self, config: Config) -> RunHistory:
        """Reads the checkpoint format, engine and data with which the run has trained so far. Collective.

        It is called before a restart has moved the old run aside, so it must not read that run.
        """
        if self.restart and self.restart.starts_anew:
            return NO_HISTORY
        return run_on_rank0(lambda: read_run_history(Path(config.output.dir)))


class AlreadyFinished(Exception):
    """Ends the start-up of a run that has no steps left. All ranks raise it, before any model loads."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def is_finished(folder: RunFolder, mesh: Mesh) -> bool:
    """Whether the last step is saved and exported. Collective."""
    last_step = folder.config.train.steps
    newest_saved_step = max(folder.resumable_steps, default=None)
    if newest_saved_step != last_step:
        return False
    if not run_on_rank0(lambda: _is_exported(folder)):
        return False
    checkpoint = archive.checkpoint_path(folder.path, last_step)
    try:
        run_on_all_ranks(lambda: archive.verify(checkpoint, mesh.rank, mesh.size))
    except archive.Damaged:
        return False  # Resuming then repeats the last steps, which replaces the checkpoint.
    return True


def _is_exported(folder: RunFolder) -> bool:
    """Whether `model/` holds the export of the last step.

    It could be left from before `train.steps` was raised, so the run's last event has to confirm the step.
    """
    events_file = folder.path / "events.jsonl"
    needed = [events_file, folder.path / "metrics.jsonl", folder.path / "model" / "config.json"]
    if folder.config.actor.lora.enabled:
        needed.append(folder.path / "adapter")
    if not all(path.exists() for path in needed):
        return False
    last_step = folder.config.train.steps
    last_events = read_lines(events_file)[-1:]
    return any(event.get("kind") == "finished" and event.get("step") == last_step for event in last_events)


def conclude(folder: Path, last_step: int, has_trained: bool) -> Result:
    """Tells the user that the run is finished and what to do next, and returns its result. Collective.

    `has_trained` is false if the run was already finished when this command started.
    """
    model = folder / "model"
    if has_trained:
        message = f"Finished after step {last_step}. The model is in {model}."
    else:
        message = (
            f"This run is already finished, so nothing was trained. The model of step {last_step} is in "
            f"{model}.\n"
            "To start again, add --restart to the command. In a script of your own, pass restart=True to "
            "shardline.train or shardline.Run. The old run is moved aside and kept.\n"
            "To train further, raise train.steps or train.data_passes."
        )
    log.info(f"{message}\nTo see the run: shardline report {shlex.quote(str(folder))}")
    last_lines = run_on_rank0(lambda: read_lines(folder / "metrics.jsonl")[-1:])
    return Result(model, folder, last_lines[0] if last_lines else {})
