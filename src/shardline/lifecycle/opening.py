"""How a run treats what its folder already holds: it resumes, starts again, or finds nothing left to do."""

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
    """The choices about the run folder that are not settings, and are therefore never saved."""

    restart: Restart | None = None  # None without --restart.
    # Whether a finished run raises `AlreadyFinished`. A user's loop may still want the models.
    skips_finished_run: bool = False

    def history(self, config: Config) -> RunHistory:
        """Returns what the run must keep from its earlier steps. Collective."""
        if self.restart and self.restart.starts_anew:
            return NO_HISTORY
        return run_on_rank0(lambda: read_run_history(Path(config.output.dir)))


class AlreadyFinished(Exception):
    """Ends the start-up on all ranks, before any model loads."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def is_finished(folder: RunFolder, mesh: Mesh) -> bool:
    """Whether the last step is saved and exported. Collective."""
    last_step = folder.config.train.steps
    if folder.resumable_steps[:1] != [last_step] or not run_on_rank0(lambda: _is_exported(folder)):
        return False
    checkpoint = archive.checkpoint_path(folder.path, last_step)
    try:
        run_on_all_ranks(lambda: archive.verify(checkpoint, mesh.rank, mesh.size))
    except archive.Damaged:
        return False  # Resuming then repeats the last steps, which replaces the checkpoint.
    return True


def _is_exported(folder: RunFolder) -> bool:
    """`model/` could be from a shorter run, so the event that follows the export has to confirm it."""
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
    """Tells the user that the run is finished and what to do next, and returns its result. Collective."""
    model = folder / "model"
    if has_trained:
        message = f"Finished after step {last_step}. The model is in {model}."
    else:
        message = (
            f"This run is already finished, so nothing was trained. The model of step {last_step} is in "
            f"{model}.\n"
            "To start again, add --restart, or restart=True in Python. The old run is moved aside and kept.\n"
            "To train further, raise train.steps or train.data_passes."
        )
    log.info(f"{message}\nTo see the run: shardline report {shlex.quote(str(folder))}")
    last_lines = run_on_rank0(lambda: read_lines(folder / "metrics.jsonl")[-1:])
    return Result(model, folder, last_lines[0] if last_lines else {})
