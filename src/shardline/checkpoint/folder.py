"""The run folder: who may use it, and whether a config may go on from its checkpoints."""

import errno
import fcntl
import hashlib
import itertools
import logging
import os
import shutil
import socket
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from shardline.checkpoint import archive
from shardline.checkpoint.changes import resumable_steps
from shardline.config.load import to_yaml
from shardline.config.models import ModelSpec, model_specs
from shardline.config.schema import Config
from shardline.data.prompts import PromptSet
from shardline.errors import UserError
from shardline.model.lora.peft_format import WEIGHTS, adapter_folder
from shardline.parallel.mesh import Mesh
from shardline.runtime.agreement import confirm_same, run_on_all_ranks, run_on_rank0
from shardline.weights.building import model_config
from shardline.weights.loading import model_folder

LOCK = "run.lock"
RESULTS = ("metrics.jsonl", "samples", "tensorboard", "model")
OTHER_RESULTS = ("best", "adapter", "events.jsonl")

log = logging.getLogger("shardline")


class RunFolder:
    def __init__(self, config: Config, mesh: Mesh, prompts: PromptSet, code: Mapping[str, str]) -> None:
        """`code` holds the fingerprints of the user's files."""
        self.config, self.path, self.prompts, self.code = config, Path(config.output.dir), prompts, code
        self._lock: IO[str] | None = None
        self._earlier_owner: str | None = None
        confirm_same("data", {"fingerprint of data.train": prompts.fingerprint})
        try:
            owner, self.models, self.candidates = run_on_rank0(self._claim)
            run_on_all_ranks(lambda: None if mesh.is_rank0 else self._confirm_shared(owner, mesh.rank))
        except BaseException:
            self.close()
            raise

    def _claim(self) -> tuple[str, dict[str, str], list[int]]:
        """Rank 0's part. Returns the lock's text, each model's fingerprint, and the steps to resume from."""
        specs = model_specs(self.config).values()
        starts = [path for spec in specs for path in (spec.path, spec.adapter and spec.adapter.path) if path]
        for name in ("model", "best", "adapter"):
            if any(Path(path).resolve().is_relative_to(self.path.resolve() / name) for path in starts):
                raise UserError(
                    f"The run would overwrite its own start, {self.path / name}. Change output.dir."
                )
        models = {
            str(spec.role): model_fingerprint(spec.path) + _adapter_mark(spec)
            for spec in specs
            if spec.optimizer
        }
        steps = archive.saved_steps(self.path)
        results = [name for name in RESULTS if (self.path / name).exists()]
        ours = bool(steps) or (self.path / LOCK).exists()
        if results and not ours and not (self.path / "config.yaml").exists():
            raise UserError(
                f"{self.path} is no run folder, yet holds {', '.join(results)}. Change output.dir."
            )

        if not steps and (
            theirs := sorted(self.path.glob("global_step_*"), key=lambda path: (len(path.name), path))
        ):
            log.warning(
                f"{theirs[-1]} is verl's checkpoint, and is not resumed. To start from its weights, make a "
                "Hugging Face folder of its actor with verl's model_merger, and set model.path to that."
            )
        with archive.writing(f"the run folder {self.path} (output.dir)"):
            owner, file = self._take_lock(), self.path / "config.yaml"
            if archive.saved_steps(self.path):
                return owner, models, resumable_steps(self.config, self.prompts, models, self.code)
            if file.exists():
                changed = file.read_bytes() != self._config_text().encode()
                if "model" in results or (changed and (results or not ours)):
                    others = [name for name in OTHER_RESULTS if ours and (self.path / name).exists()]
                    self._move_to_earlier([file.name, *results, *others])
            self._adopt()
        return owner, models, []

    def _config_text(self) -> str:
        return f"# prompts: {self.prompts.fingerprint}\n{to_yaml(self.config)}"

    def _adopt(self) -> None:
        """Until this, a refusal leaves the folder as it was."""
        partial, self._earlier_owner = self.path / f"config.yaml{archive.PARTIAL}", None
        partial.write_text(self._config_text(), encoding="utf-8")
        partial.replace(self.path / "config.yaml")

    def _take_lock(self) -> str:
        """The kernel holds the lock, so it ends with the process however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self._lock = (self.path / LOCK).open("a+")
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                lock.seek(0)
                raise UserError(
                    f"{self.path} is in use by another run ({lock.read()}). Stop it, or change output.dir."
                ) from None
            log.warning("%s cannot be locked (%s): start only one run on it.", self.path, error.strerror)
        owner = f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T')}"
        lock.seek(0)
        self._earlier_owner = lock.read()
        lock.truncate(0)
        lock.write(owner)
        lock.flush()
        os.fsync(lock.fileno())
        return owner

    def _confirm_shared(self, owner: str, rank: int) -> None:
        for _ in range(20):  # a network file system may lag
            with suppress(OSError):
                self.path.mkdir(parents=True, exist_ok=True)  # drops a cached "not there"
                if (self.path / LOCK).read_text() == owner:
                    return
            time.sleep(0.5)
        raise UserError(
            f"Rank {rank} on {socket.gethostname()} does not see the {self.path} that rank 0 sees. "
            "output.dir must be on a file system that all nodes share."
        )

    def set_aside_after(self, step: int, damaged: Collection[int]) -> None:
        """Clears the way for the steps after this one. Only unfinished saves are deleted."""
        with archive.writing(str(self.path)):
            self._adopt()
            for partial in self.path.glob(f"checkpoints/step-*{archive.PARTIAL}"):
                shutil.rmtree(partial)
            later = [other for other in archive.saved_steps(self.path) if other > step]
            for other in reversed(later):  # a halted one last, so that a kill here forgets no halt
                path = archive.checkpoint_path(self.path, other)
                if other not in damaged and (self.path / "metrics.jsonl").exists():
                    shutil.copy(self.path / "metrics.jsonl", path)  # the run's own will be cut back
                path.rename(_unused(f"{path}.{'damaged' if other in damaged else 'abandoned'}"))

    def _move_to_earlier(self, names: list[str]) -> None:
        target = _unused(str(self.path / "earlier"))
        target.mkdir()
        for name in reversed(names):
            (self.path / name).rename(target / name)
        log.warning(
            "%s has no checkpoint, so the run starts anew. Its files are now in %s.", self.path, target
        )

    def close(self) -> None:
        if self._lock:
            with suppress(OSError), self._lock:
                if self._earlier_owner is not None:
                    self._lock.truncate(0)
                    self._lock.write(self._earlier_owner)
            self._lock = None


def _unused(path: str) -> Path:
    names = itertools.chain([path], (f"{path}-{number}" for number in itertools.count(2)))
    return Path(next(name for name in names if not os.path.lexists(name)))


def _adapter_mark(spec: ModelSpec) -> str:
    """What must stay the same of an adapter for its checkpoint to fit."""
    if not (lora := spec.adapter):
        return ""
    if lora.path:
        return f" with the adapter {archive.digest(adapter_folder(lora.path) / WEIGHTS)}"
    return f" with LoRA {lora.rank} {lora.alpha or 2.0 * lora.rank} {lora.targets} {lora.exclude}"


def model_fingerprint(path: str) -> str:
    """Tells models apart wherever they lie, by their config and 64 samples of each weight file."""
    model_config(path)  # names a wrong path, and fetches a hub model's config
    folder = model_folder(path)
    total = hashlib.sha256((folder / "config.json").read_bytes())
    for file in sorted(folder.glob("*.safetensors")):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(size // 64, 4096)):
                stream.seek(start)
                total.update(stream.read(4096))
    return total.hexdigest()
