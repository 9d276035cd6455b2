"""Saves checkpoints in the background, and resumes from them on any layout."""

import functools
import json
import logging
import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shardline import __version__
from shardline.checkpoint import archive, user_state
from shardline.checkpoint.description import describe
from shardline.checkpoint.folder import RunFolder
from shardline.checkpoint.writer import write_files
from shardline.compat.checkpoints import tied_tensor_name
from shardline.config.load import to_dotted_dict
from shardline.errors import UserError
from shardline.model.sharded import ShardedModel
from shardline.parallel.mesh import Mesh
from shardline.runtime.agreement import run_on_all_ranks, run_on_rank0
from shardline.runtime.supervisor import COLLECTIVE_TIMEOUT

CLOSE_SECONDS = 10  # A run that ends on an error waits this long for a save that is in progress.

FileWriters = dict[str, Callable[[Path], object]]  # By a file's name: a function that writes it to a path.

log = logging.getLogger("shardline")


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Attachments(NamedTuple):
    """The part of a component's state that is too large for JSON. It must not change afterwards."""

    files: FileWriters  # Rank 0 calls them.
    tensors: Mapping[str, Tensor]  # By name: this rank's shard, in host memory.


@runtime_checkable
class HasAttachments(Protocol):
    def attachments(self) -> Attachments: ...

    def load_attachments(self, folder: Path, reader: archive.Reader) -> None:
        """Is called after `load_state_dict`."""


class Checkpoints:
    """Saves the trained models and the state of the run's `components`, such as the prompt stream.

    A component's state is JSON, and is the same on all ranks. It is copied by `take_snapshot` when a step
    finishes, and `save` writes that copy. A later step that fails halfway therefore leaves no trace in it.

    Call `resume` first, and then `add_user_objects` if there are any. After each step, call `take_snapshot`
    before `save`. `wait` blocks until the checkpoint is on the disk.
    """

    def __init__(
        self,
        folder: RunFolder,
        mesh: Mesh,
        models: Iterable[ShardedModel],
        components: Mapping[str, Stateful],
        engine_name: str,
    ) -> None:
        self.folder = folder
        self.mesh = mesh
        self.models: dict[str, ShardedModel] = {model.role: model for model in models if model.optimizer}
        self.components = components
        self.engine_name = engine_name  # A resumed run keeps this engine.
        self.latest = 0  # The step that was last loaded or saved.
        self._user_objects: Mapping[str, Stateful] = {}
        self._snapshot: dict[str, Any] = {}
        self._attachments: dict[str, Attachments] = {}  # These belong to the snapshot too.
        self._user_snapshot: bytes | None = None
        self._thread: threading.Thread | None = None
        # Each checkpoint holds the models' configs and tokenizers, so that it can be exported anywhere.
        self._descriptions = {role: describe(model) for role, model in self.models.items() if mesh.is_rank0}
        # The writer thread's collectives must not mix with those of the next step.
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)

    def resume(self) -> int:
        """Loads the newest undamaged checkpoint that the run folder allows. Returns its step, or 0."""
        damaged: dict[int, str] = {}
        for step in self.folder.resumable_steps:
            path = archive.checkpoint_path(self.folder.path, step)
            try:
                state = self._verify(path)
            except archive.Damaged as error:
                damaged[step] = str(error)
                continue
            self._load(path, state)
            self.latest = step
            break
        if damaged and not self.latest:
            raise UserError(
                "No checkpoint can be resumed.\n"
                + "".join(f"  {message}\n" for message in damaged.values())
                + "Restore one from a copy, or add --restart to start from step 1."
            )
        for message in damaged.values():
            log.warning("%s It is skipped, and renamed to end in .damaged.", message)
        run_on_rank0(lambda: self.folder.set_aside_after(self.latest, damaged))
        if self.latest:
            log.info("Resuming after step %d.", self.latest)
        return self.latest

    def _verify(self, path: Path) -> dict[str, Any]:
        state = run_on_rank0(lambda: archive.read_state(path))
        run_on_all_ranks(lambda: archive.verify(path, self.mesh.rank, self.mesh.size))
        return state

    def _load(self, path: Path, state: dict[str, Any]) -> None:
        reader = archive.Reader(path)
        for role, model in self.models.items():
            if role in state["models"]:
                _load_model(reader, model)
            else:
                log.warning("The checkpoint has no %s, so a new one starts here.", role)
        for name, component in self.components.items():
            # A key that is newer than the checkpoint keeps its initial value.
            component.load_state_dict(component.state_dict() | state["parts"].get(name, {}))
            if isinstance(component, HasAttachments):
                component.load_attachments(path, reader)
        if (path / archive.USER_STATE).exists():
            self._user_snapshot = (path / archive.USER_STATE).read_bytes()

    def add_user_objects(self, objects: Mapping[str, Stateful]) -> None:
        """Restores a user's objects from the resumed checkpoint, and includes them in later ones."""
        user_state.check_objects(objects)
        if self.latest:
            user_state.restore(objects, self._user_snapshot)
        self._user_objects = objects
        self.take_snapshot()  # A state that cannot be saved is then refused before the first step.

    def take_snapshot(self) -> None:
        """Copies the state of all components and of the user's objects, for `save` to write."""
        self._user_snapshot = user_state.serialize(self._user_objects) if self._user_objects else None
        for name in self.components:
            self.update_snapshot(name)

    def update_snapshot(self, name: str) -> None:
        """Copies the state of one component again, and leaves the rest of the snapshot as it is."""
        component = self.components[name]
        self._snapshot[name] = json.loads(json.dumps(component.state_dict()))
        if isinstance(component, HasAttachments):
            self._attachments[name] = component.attachments()

    def save(self, step: int, good_until: int | None = None, halt: str | None = None) -> None:
        """Copies the models to host memory, and returns while a thread writes the checkpoint. Collective.

        `good_until` is the last step from before the KL or the gradients went wrong. `halt` is the reason
        for which the run has stopped itself, if it has.
        """
        self.wait()
        self.latest = step
        tensors = {
            f"{role}/{name}": tensor.detach().to("cpu", copy=True)
            for role, model in self.models.items()
            for name, tensor in model.state().items()
        }
        files: FileWriters = {}
        for attachments in self._attachments.values():
            tensors.update(attachments.tensors)
            files.update(attachments.files)
        if self._user_snapshot:
            files[archive.USER_STATE] = functools.partial(Path.write_bytes, data=self._user_snapshot)
        state = {
            "shardline": __version__,
            "step": step,
            "good_until": step if good_until is None else good_until,
            "halt": halt,
            "parts": dict(self._snapshot),  # The states of the components.
            # A run that began in format 1 keeps reading and rendering its prompts as that format did.
            "first_format": 1 if self.folder.prompts.encoder.format_1 else archive.FORMAT,
            "engine": self.engine_name,
            "data": self.folder.prompts.fingerprint,
            "code": self.folder.code,
            "models": {role: self.folder.models[role] for role in self.models},
            "config": to_dotted_dict(self.folder.config),
        }
        arguments = (tensors, state, files)
        self._thread = threading.Thread(target=self._write_or_report, args=arguments, daemon=True)
        self._thread.start()

    def _write_or_report(self, tensors: dict[str, Tensor], state: dict[str, Any], files: FileWriters) -> None:
        """Runs in the writer thread. The main thread raises any error from here in its next phase."""
        final = archive.checkpoint_path(self.folder.path, state["step"])
        partial = final.with_name(final.name + archive.PARTIAL)
        try:
            checksums = self._write_tensors(tensors, partial)
            run_on_rank0(lambda: self._commit(partial, final, state, checksums, files), self._group)
        except UserError as error:
            if self.mesh.is_rank0:
                shutil.rmtree(partial, ignore_errors=True)
            failure = UserError(
                f"Step {state['step']} was not saved. {error} Earlier checkpoints are untouched. "
                "Fix the problem and run the same command again."
            )
            self.mesh.heartbeat.failure = (failure, "save_checkpoint")
        except BaseException as error:
            self.mesh.heartbeat.failure = (error, "save_checkpoint")

    def _write_tensors(self, tensors: dict[str, Tensor], partial: Path) -> dict[str, str]:
        """Writes this rank's shards, and returns the checksums of all ranks' files."""
        try:
            dcp.save(tensors, storage_writer=archive.Writer(partial), process_group=self._group)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            with archive.writing(str(partial)):  # This turns an OSError into a UserError.
                raise (cause if isinstance(cause, OSError | UserError) else error) from None
        tensors.clear()  # This frees the host copy of the models.
        own_files = list(partial.glob(f"__{self.mesh.rank}_*"))
        by_rank = run_on_all_ranks(
            lambda: {file.name: archive.digest(file) for file in own_files}, self._group
        )
        return {name: checksum for checksums in by_rank for name, checksum in checksums.items()}

    def _commit(
        self,
        partial: Path,
        final: Path,
        state: dict[str, Any],
        checksums: dict[str, str],
        files: FileWriters,
    ) -> None:
        """On rank 0: adds the small files, and renames the folder so that it counts as a checkpoint."""
        with archive.writing(str(partial)):
            for role, description in self._descriptions.items():
                write_files(description, partial / role)
            for name, write in files.items():
                write(partial / name)
            self.folder.prompts.checksums.astype("<u4").tofile(partial / archive.ROWS)
            archive.seal(partial, state, checksums)
            archive.publish(partial, final)
        self._remove_old_checkpoints(state["step"], state["good_until"])

    def _remove_old_checkpoints(self, newest_step: int, good_until: int) -> None:
        """Keeps the newest `output.keep`, and also the newest one that a halted run could go back to."""
        config = self.folder.config
        if config.kl.halt:  # A step's KL shows what the step before it did, so the newest is not yet proven.
            good_until = min(good_until, newest_step - 1)
        steps = archive.saved_steps(self.folder.path)
        fallback = next((step for step in steps if step <= good_until), None)
        for step in steps[config.output.keep :]:
            if step != fallback:
                try:
                    archive.remove(archive.checkpoint_path(self.folder.path, step))
                except OSError as error:
                    log.warning("An old checkpoint could not be removed: %s", error)

    def wait(self) -> None:
        """Returns when the last save is complete, and raises if it has failed."""
        if self._thread:
            self._thread.join()
            self._thread = None
        self.mesh.heartbeat.enter_phase("save_checkpoint")  # This raises the writer thread's error.

    def close(self) -> None:
        """Waits briefly for a save in progress, and frees the process group unless the save still uses it."""
        if self._thread:
            self._thread.join(CLOSE_SECONDS)
        still_writing = self._thread and self._thread.is_alive()
        if self._group and not still_writing:
            dist.destroy_process_group(self._group)
            self._group = None


def _load_model(reader: archive.Reader, model: ShardedModel) -> None:
    tensors = model.state()
    targets = {f"{model.role}/{name}": tensor for name, tensor in tensors.items()}
    reader.load({name: tensor for name, tensor in targets.items() if name in reader.tensors})
    # Format 1 tied the output head to the embedding even if the model stored it separately.
    parts = model.base.parts
    for name in targets.keys() - reader.tensors.keys():
        reader.load({tied_tensor_name(name, parts.head_name, parts.embedding_name): targets[name]})
    model.restore(tensors)
