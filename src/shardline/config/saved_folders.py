"""Tells apart the folders that a user may name as a model. It imports no torch.

An evaluation accepts all of them. Everything else needs a Hugging Face model, because a run reads its models
again when it resumes or exports, and by then a checkpoint may have been deleted.
"""

import json
import os
import shlex
from enum import Enum
from pathlib import Path

from shardline.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"


class FolderKind(Enum):
    MODEL = "model"  # This includes Hub names, and anything that is not recognized.
    ADAPTER = "adapter"
    CHECKPOINT = "checkpoint"
    RUN = "run"


def folder_kind(folder: Path) -> FolderKind:
    """Decides by the names of the files. Full weights win over an adapter that is saved beside them."""
    if any(folder.glob("model*.safetensors")):
        return FolderKind.MODEL
    if _is_checkpoint(folder):
        return FolderKind.CHECKPOINT
    if (folder / ADAPTER_CONFIG).is_file():
        return FolderKind.ADAPTER
    if (folder / "config.json").is_file():
        return FolderKind.MODEL
    has_run_files = any((folder / name).exists() for name in ("run.lock", "metrics.jsonl", "evaluations"))
    if has_run_files or any(folder.glob("checkpoints/step-*")):
        return FolderKind.RUN
    return FolderKind.MODEL


def _is_checkpoint(folder: Path) -> bool:
    """Two of the three files are enough, so that a damaged checkpoint is reported as one."""
    return sum((folder / name).is_file() for name in ("state.json", "SHA256SUMS", ".metadata")) >= 2


def intended_folder(path: str) -> Path:
    """Returns the path, or its parent if it is a checkpoint's `actor/` or a run's `checkpoints/`."""
    folder = Path(path)
    if folder.name == "actor" and _is_checkpoint(folder.parent):
        return folder.parent
    # A run folder may itself be named `checkpoints`. The one inside a run is not recognized, and so is MODEL.
    if (
        folder.name == "checkpoints"
        and folder_kind(folder) is FolderKind.MODEL
        and any(folder.glob("step-*"))
    ):
        return folder.parent
    return folder


def adapter_base(folder: Path) -> str | None:
    """Returns the model on which an adapter was trained, if its config names one."""
    try:
        base = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return base if isinstance(base, str) and base else None


def require_model(path: str) -> None:
    """Raises a `UserError` that says what to use instead, if the path is an adapter, checkpoint or run."""
    if not os.path.isdir(path):
        return
    folder = intended_folder(path)
    kind = folder_kind(folder)
    if kind is FolderKind.MODEL:
        return
    export = f"Run `shardline export {shlex.quote(str(folder))} OUT`, and use the folder OUT."
    if kind is FolderKind.CHECKPOINT:
        problem = f"{path} is a checkpoint, not a model. {export}"
    elif kind is FolderKind.ADAPTER:
        problem = f"{path} is a LoRA adapter, not a model. {_adapter_remedy(folder)}"
    elif (folder / "model").is_dir():
        problem = f"{path} is a run folder, not a model. Use its final model, {folder / 'model'}."
    elif any(folder.glob("checkpoints/step-*[0-9]")):
        problem = f"{path} is the folder of an unfinished run, not a model. {export}"
    else:
        raise UserError(f"{path} is the folder of a run that has not saved a model or a checkpoint yet.")
    raise UserError(f"{problem} Only --validate takes such a folder directly, as model.path.")


def _adapter_remedy(folder: Path) -> str:
    base = adapter_base(folder) or "BASE_MODEL"
    merged = merged_model_of(folder) or "a copy that peft has merged"
    return (
        f"To train it further, set model.path={base} actor.lora.path={folder}. As a reference, a teacher or "
        f"a reward model, use {merged}."
    )


def merged_model_of(adapter: Path) -> Path | None:
    """Returns the model that a run has exported together with this adapter, if it is still there.

    The model of `RUN/adapter` is `RUN/model`, and the model of `RUN/best/adapter` is `RUN/best`.
    """
    parent = adapter.parent
    if adapter.name != "adapter":
        return None
    if (parent / "best.json").is_file():
        return parent
    if folder_kind(parent) is FolderKind.RUN and (parent / "model").is_dir():
        return parent / "model"
    return None


def require_adapter(path: str) -> None:
    """Raises a `UserError` that says what to use instead, if the path is a checkpoint or a run folder."""
    if not os.path.isdir(path):
        return
    folder = intended_folder(path)
    kind = folder_kind(folder)
    if kind is FolderKind.RUN and (folder / "adapter").is_dir():
        raise UserError(f"{path} is a run folder, not an adapter. Use its adapter, {folder / 'adapter'}.")
    if kind in (FolderKind.RUN, FolderKind.CHECKPOINT):
        raise UserError(
            f"{path} is a {kind.value} folder, not an adapter. Run "
            f"`shardline export {shlex.quote(str(folder))} OUT --adapter`, and use the folder OUT."
        )
