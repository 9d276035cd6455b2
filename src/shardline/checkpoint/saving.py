"""Saving in the background, and resuming on any layout."""

import json
import logging
import shutil
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shardline import __version__
from shardline.checkpoint import archive
from shardline.checkpoint.description import describe
from shardline.checkpoint.folder import RunFolder
from shardline.checkpoint.writer import write_files
from shardline.config.load import dotted
from shardline.errors import UserError
from shardline.model.sharded import ShardedModel
from shardline.parallel.mesh import Mesh
from shardline.runtime.agreement import run_on_all_ranks, run_on_rank0
from shardline.runtime.supervisor import COLLECTIVE_TIMEOUT

log = logging.getLogger("shardline")


class Checkpoints:
    """Saves the trained models, and each part's `state_dict`, which is JSON and the same on all ranks."""

    def __init__(
        self, folder: RunFolder, mesh: Mesh, models: Iterable[ShardedModel], parts: Mapping[str, Any]
    ) -> None:
        self.folder, self.config, self.mesh, self.parts = folder, folder.config, mesh, parts
        self.models: dict[str, ShardedModel] = {model.role: model for model in models if model.optimizer}
        self.latest = 0  # the step last loaded or saved
        self._thread: threading.Thread | None = None
        # Config and tokenizer go into each checkpoint, so that it can be exported anywhere.
        self._descriptions = {role: describe(model) for role, model in self.models.items() if mesh.is_rank0}
        # The writer's collectives must not mix with the step's.
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)

    def resume(self) -> int:
        """Loads the newest whole checkpoint that the run folder allows. Returns its step, or 0."""
        damaged: dict[int, str] = {}
        done = 0
        for step in self.folder.candidates:
            path = archive.checkpoint_path(self.folder.path, step)
            try:
                state = self._verify(path)
            except archive.Damaged as error:
                damaged[step] = str(error)
                continue
            self._load(path, state)
            done = self.latest = step
            break
        if damaged and not done:
            raise UserError(
                "No checkpoint can be resumed.\n"
                + "".join(f"  {message}\n" for message in damaged.values())
                + "Restore one from a copy, or move the checkpoints folder away to start from step 1."
            )
        for message in damaged.values():
            log.warning("%s It is passed over and renamed to end in .damaged.", message)
        run_on_rank0(lambda: self.folder.set_aside_after(done, damaged))
        if done:
            log.info("Resuming after step %d.", done)
        return done

    def _verify(self, path: Path) -> dict[str, Any]:
        state = run_on_rank0(lambda: archive.read_state(path))
        run_on_all_ranks(lambda: archive.verify(path, self.mesh.rank, self.mesh.size))
        return state

    def _load(self, path: Path, state: dict[str, Any]) -> None:
        reader = archive.Reader(path)
        for role, model in self.models.items():
            if role not in state["models"]:
                log.warning("The checkpoint has no %s, so a new one starts here.", role)
                continue
            tensors = model.state()
            wanted = {f"{role}/{name}": tensor for name, tensor in tensors.items()}
            reader.load({name: tensor for name, tensor in wanted.items() if name in reader.tensors})
            parts = model.base.parts
            for name in wanted.keys() - reader.tensors.keys():  # format 1 tied a head that was stored apart
                reader.load({name.replace(parts.head_name, parts.embedding_name): wanted[name]})
            model.restore(tensors)
        for name, part in self.parts.items():  # what is newer than the checkpoint keeps its default
            part.load_state_dict(part.state_dict() | state["parts"].get(name, {}))

    def save(self, step: int, good_until: int | None = None, halt: str | None = None) -> None:
        """Returns once the state is copied to host memory. Steps after `good_until` were in trouble."""
        self.wait()
        self.latest = step
        tensors = {
            f"{role}/{name}": tensor.detach().to("cpu", copy=True)
            for role, model in self.models.items()
            for name, tensor in model.state().items()
        }
        state = {
            "shardline": __version__,
            "step": step,
            "good_until": step if good_until is None else good_until,
            "halt": halt,
            "parts": json.loads(json.dumps({name: part.state_dict() for name, part in self.parts.items()})),
            "first_format": 1 if self.folder.prompts.encoder.format_1 else archive.FORMAT,
            "engine": self.models["actor"].config.rollout.engine,  # never auto
            "data": self.folder.prompts.fingerprint,
            "code": self.folder.code,
            "models": {role: self.folder.models[role] for role in self.models},
            "config": dotted(self.config),
        }
        self._thread = threading.Thread(target=self._write, args=(tensors, state), daemon=True)
        self._thread.start()

    def _write(self, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        final = archive.checkpoint_path(self.folder.path, state["step"])
        partial = final.with_name(final.name + archive.PARTIAL)
        try:
            try:
                dcp.save(tensors, storage_writer=archive.Writer(partial), process_group=self._group)
            except dcp.CheckpointException as error:
                cause, _ = next(iter(error.failures.values()))
                with archive.writing(str(partial)):
                    raise (cause if isinstance(cause, OSError | UserError) else error) from None
            tensors.clear()
            own = list(partial.glob(f"__{self.mesh.rank}_*"))
            sums = run_on_all_ranks(lambda: {file.name: archive.digest(file) for file in own}, self._group)
            run_on_rank0(lambda: self._commit(partial, final, state, sums), self._group)
        except BaseException as error:
            if isinstance(error, UserError):
                if self.mesh.is_rank0:
                    shutil.rmtree(partial, ignore_errors=True)
                error = UserError(
                    f"Step {state['step']} was not saved. {error} Earlier checkpoints are untouched: "
                    "mend that and run the same command again."
                )
            self.mesh.heartbeat.failure = error, "save_checkpoint"

    def _commit(self, partial: Path, final: Path, state: dict[str, Any], sums: list[dict[str, str]]) -> None:
        with archive.writing(str(partial)):
            for role, files in self._descriptions.items():
                write_files(files, partial / role)
            self.folder.prompts.checksums.astype("<u4").tofile(partial / archive.ROWS)
            archive.seal(partial, state, {name: value for part in sums for name, value in part.items()})
            archive.publish(partial, final)
        # A step's KL shows what the step before it did, so the next step may yet condemn this one.
        trusted = min(state["good_until"], state["step"] - bool(self.config.kl.halt))
        steps = archive.saved_steps(self.folder.path)
        sound = next((step for step in steps if step <= trusted), None)
        for step in steps[self.config.output.keep :]:
            if step != sound:
                try:
                    archive.remove(archive.checkpoint_path(self.folder.path, step))
                except OSError as error:
                    log.warning("An old checkpoint stays: %s", error)

    def wait(self) -> None:
        """Returns when the last save is whole."""
        if self._thread:
            self._thread.join()
            self._thread = None
        self.mesh.heartbeat.enter("save_checkpoint")  # raises what the writer met

    def close(self) -> None:
        """Gives a save that is under way a little time, since the run may be ending on an error."""
        if self._thread:
            self._thread.join(10)
        if self._group and not (self._thread and self._thread.is_alive()):
            dist.destroy_process_group(self._group)
            self._group = None
