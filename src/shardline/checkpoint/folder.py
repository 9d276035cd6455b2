"""Claims the run folder, and prepares it for a new or a resumed run.

A run that is refused leaves the folder as it was. A run that starts never deletes earlier results: it moves
them to `earlier/`, or renames checkpoints to end in `.damaged` or `.abandoned`.
"""

import logging
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from shardline.checkpoint import archive
from shardline.checkpoint.changes import resumable_steps
from shardline.checkpoint.fingerprints import role_fingerprint
from shardline.checkpoint.lock import RunLock
from shardline.checkpoint.restart import Restart, move_run_aside
from shardline.config.load import to_yaml
from shardline.config.models import ModelSpec, model_specs
from shardline.config.schema import Config
from shardline.data.prompts import PromptSet
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.runtime.agreement import check_same_on_all_ranks, run_on_all_ranks, run_on_rank0

CONFIG_FILE = "config.yaml"
EXPORTS = ("model", "best", "adapter")
# A folder that holds one of these is refused unless a run wrote it.
MAIN_RESULTS = ("metrics.jsonl", "samples", "tensorboard", "model")
# These move to `earlier/` along with the main results.
OTHER_RESULTS = ("best", "adapter", "events.jsonl")

log = logging.getLogger("shardline")


class _Claim(NamedTuple):
    """What rank 0 tells the other ranks once it has claimed the folder."""

    lock_owner: str
    model_fingerprints: dict[str, str]
    resumable_steps: list[int]


class RunFolder:
    """The run's `output.dir`, locked until `close`. All ranks must construct it together.

    Attributes:
        code: The fingerprints of the user's Python files, by file name.
        models: The fingerprints of the trained models, by role.
        resumable_steps: The steps from which the run may resume, newest first.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        prompts: PromptSet,
        code: Mapping[str, str],
        restart: Restart | None = None,
    ) -> None:
        self.config = config
        self.path = Path(config.output.dir)
        self.prompts = prompts
        self.code = code
        self._restart = restart
        self._lock = RunLock(self.path)
        check_same_on_all_ranks("data", {"fingerprint of data.train": prompts.fingerprint})
        try:
            claim = run_on_rank0(self._claim)
            run_on_all_ranks(lambda: self._confirm_shared(claim.lock_owner, mesh))
        except BaseException:
            self.close()
            raise
        self.models = claim.model_fingerprints
        self.resumable_steps = claim.resumable_steps

    def _claim(self) -> _Claim:
        """Checks and locks the folder, on rank 0.

        A folder without checkpoints is prepared for the new run here. A folder with checkpoints is changed
        only later, by `set_aside_after`, because the run is still refused if none of them can be loaded.
        """
        specs = model_specs(self.config).values()
        self._check_inputs_are_not_overwritten(specs)
        fingerprints = {str(spec.role): role_fingerprint(spec) for spec in specs if spec.optimizer}
        if self._restart and self._restart.starts_anew:
            move_run_aside(self.config)

        # This is decided first, because taking the lock creates the lock file.
        has_checkpoints = bool(archive.saved_steps(self.path))
        written_by_run = has_checkpoints or self._lock.path.exists()
        results = self._existing(MAIN_RESULTS)
        if results and not written_by_run and not (self.path / CONFIG_FILE).exists():
            raise UserError(
                f"{self.path} is no run folder, yet holds {', '.join(results)}, which the run would "
                "overwrite. Change output.dir."
            )
        if not has_checkpoints:
            self._warn_of_verl_checkpoints()

        with archive.writing(f"the run folder {self.path} (output.dir)"):
            owner = self._lock.acquire()
            if self._restart:
                self._restart.record(self.path)
            # The previous owner may have saved a checkpoint just before it released the lock.
            if archive.saved_steps(self.path):
                steps = resumable_steps(self.config, self.prompts, fingerprints, self.code)
                return _Claim(owner, fingerprints, steps)
            self._set_aside_earlier_results(results, written_by_run)
            self._take_over()
        return _Claim(owner, fingerprints, resumable_steps=[])

    def _confirm_shared(self, lock_owner: str, mesh: Mesh) -> None:
        # Rank 0 must not read the file: closing a second descriptor would release its lock.
        if not mesh.is_rank0:
            self._lock.confirm_visible(lock_owner, mesh.rank)

    def _existing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if (self.path / name).exists()]

    def _check_inputs_are_not_overwritten(self, specs: Iterable[ModelSpec]) -> None:
        inputs = []
        for spec in specs:
            inputs.append(Path(spec.path).resolve())
            if spec.adapter and spec.adapter.path:
                inputs.append(Path(spec.adapter.path).resolve())
        for name in EXPORTS:
            if any(path.is_relative_to(self.path.resolve() / name) for path in inputs):
                raise UserError(
                    f"The run would overwrite its own starting point, {self.path / name}. Change output.dir."
                )

    def _warn_of_verl_checkpoints(self) -> None:
        checkpoints = list(self.path.glob("global_step_*"))
        if checkpoints:
            newest = max(checkpoints, key=lambda path: (len(path.name), path))
            log.warning(
                "%s is verl's checkpoint, and is not resumed. To start from its weights, convert its actor "
                "to a Hugging Face folder with verl's model_merger, and set model.path to that folder.",
                newest,
            )

    def _set_aside_earlier_results(self, results: list[str], written_by_run: bool) -> None:
        """In a folder without a checkpoint, moves the files of a finished or different run to `earlier/`."""
        config_file = self.path / CONFIG_FILE
        if not config_file.exists():
            return
        config_differs = config_file.read_bytes() != self._config_text().encode()
        # A config.yaml that no run wrote is the user's own, and is worth keeping even without results.
        worth_keeping = bool(results) or not written_by_run
        finished = "model" in results
        if not finished and not (config_differs and worth_keeping):
            return  # The same run starts again, or the earlier run left nothing but its config.

        names = [CONFIG_FILE, *results]
        if written_by_run:
            names += self._existing(OTHER_RESULTS)
        earlier = archive.unused_path(str(self.path / "earlier"))
        earlier.mkdir()
        for name in reversed(names):  # the config moves last, so that a kill here leaves a run folder
            (self.path / name).rename(earlier / name)
        log.warning(
            "%s has no checkpoint, so the run starts from step 1. The earlier files are now in %s.",
            self.path,
            earlier,
        )

    def _config_text(self) -> str:
        return f"# prompts: {self.prompts.fingerprint}\n{to_yaml(self.config)}"

    def _take_over(self) -> None:
        """Writes this run's config. It is called once the run can no longer be refused."""
        self._lock.keep_owner()
        partial = self.path / f"{CONFIG_FILE}{archive.PARTIAL}"
        partial.write_text(self._config_text(), encoding="utf-8")
        partial.replace(self.path / CONFIG_FILE)

    def set_aside_after(self, step: int, damaged: Collection[int]) -> None:
        """Renames the checkpoints after `step`, so that the run can save those steps again.

        `damaged` holds the steps whose checkpoints failed verification. Only unfinished saves are deleted.
        """
        with archive.writing(str(self.path)):
            self._take_over()
            for partial in self.path.glob(f"checkpoints/step-*{archive.PARTIAL}"):
                shutil.rmtree(partial)

            metrics_file = self.path / "metrics.jsonl"
            later_steps = [saved for saved in archive.saved_steps(self.path) if saved > step]
            # The newest checkpoint records any halt. It is renamed last, so a kill here cannot lose that.
            for later_step in sorted(later_steps):
                checkpoint = archive.checkpoint_path(self.path, later_step)
                if later_step in damaged:
                    checkpoint.rename(archive.unused_path(f"{checkpoint}.damaged"))
                    continue
                if metrics_file.exists():
                    shutil.copy(metrics_file, checkpoint)  # the run's own file will be cut back to `step`
                checkpoint.rename(archive.unused_path(f"{checkpoint}.abandoned"))

    def close(self) -> None:
        self._lock.release()
