"""Finds the weights that an evaluation's `model.path` names, and points the config at them.

model.path       what is evaluated
a model          that model
an adapter       its base model with the adapter
a checkpoint     a temporary export of its actor
a run folder     its final model, or its newest checkpoint if it has not finished
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from shardline.checkpoint import archive
from shardline.config.saved_folders import (
    ADAPTER_CONFIG,
    FolderKind,
    adapter_base,
    folder_kind,
    intended_folder,
    merged_model_of,
)
from shardline.config.schema import Config, LoraConfig
from shardline.config.syntax import flatten
from shardline.errors import UserError
from shardline.model.lora.peft_format import adapter_folder
from shardline.monitor.jsonl import read_lines
from shardline.text import warn_rank0
from shardline.weights.building import model_config


@dataclass(frozen=True)
class ModelSource:
    """Where the evaluated weights come from."""

    name: str  # A short name, which the evaluation's folder gets.
    path: str  # A model's folder or Hub name, or a checkpoint.
    is_checkpoint: bool = False
    adapter: str | None = None  # An adapter to apply to the model.
    step: int | None = None  # The training step of the weights, if it is known.
    # The settings of the run that trained the weights, by dotted key, if they are known.
    run_settings: dict[str, Any] = field(default_factory=dict)

    def describe(self) -> str:
        if self.adapter:
            return f"{self.path} with the adapter {self.adapter}"
        return self.path


def find_source(path: str) -> ModelSource:
    """Looks up `model.path` by the table at the top of this module. It loads no weights."""
    if not os.path.isdir(path):
        return _hub_source(path)
    folder = intended_folder(path)
    kind = folder_kind(folder)
    if kind is FolderKind.RUN:
        return _run_source(folder)
    if kind is FolderKind.CHECKPOINT:
        return _checkpoint_source(folder)
    if kind is FolderKind.MODEL:
        return _model_source(path)
    # The folder is an adapter. If a run exported it, prefer the merged model of the same weights, which also
    # has the run's chat template, stop tokens and any score head.
    merged = merged_model_of(folder)
    if merged:
        return replace(_model_source(str(merged)), name=_short_name(folder))
    return _adapter_source(path, folder)


def _hub_source(name: str) -> ModelSource:
    """Tries the name as a model, and then as an adapter. If it is neither, raises the model's error."""
    try:
        model_config(name)
    except UserError as model_error:
        try:
            folder = adapter_folder(name)
        except UserError:
            raise model_error from None
        if not (folder / ADAPTER_CONFIG).is_file():
            raise model_error
        return _adapter_source(name, folder)
    return ModelSource(Path(name).name, name)


def _model_source(path: str) -> ModelSource:
    folder = Path(os.path.abspath(path))
    is_in_run = folder.name in ("model", "best") and folder_kind(folder.parent) is FolderKind.RUN
    return ModelSource(
        _short_name(folder), path, run_settings=_run_settings(folder.parent) if is_in_run else {}
    )


def _adapter_source(path: str, folder: Path) -> ModelSource:
    base = adapter_base(folder)
    remedy = f"Name its base model yourself: model.path=BASE_MODEL actor.lora.path={path}"
    if base is None:
        raise UserError(f"The {ADAPTER_CONFIG} of the adapter {path} names no base model. {remedy}")
    try:
        model_config(base)
    except UserError as error:
        raise UserError(
            f"Cannot load {base}, the base model of the adapter {path}. {error}\n{remedy}"
        ) from None
    return ModelSource(_short_name(Path(path)), base, adapter=path)


def _checkpoint_source(checkpoint: Path) -> ModelSource:
    state = archive.read_state(checkpoint)
    return ModelSource(
        _short_name(checkpoint),
        str(checkpoint),
        is_checkpoint=True,
        step=state["step"],
        run_settings=state["config"],
    )


def _run_source(run: Path) -> ModelSource:
    """Returns the run's final model, or its newest checkpoint if it has not finished.

    `model/` alone does not show that a run has finished: a run that was given more steps keeps the old one.
    """
    newest_step = max(archive.saved_steps(run), default=None)
    model = run / "model"
    if model.is_dir() and (newest_step is None or _has_finished(run)):
        return ModelSource(_short_name(run), str(model), step=newest_step, run_settings=_run_settings(run))
    if newest_step is None:
        raise UserError(
            f"The run in {run} has not saved a model or a checkpoint yet. Wait for its first checkpoint "
            "(output.save_every), or leave model.path as it is to evaluate the model that it starts from."
        )
    return _checkpoint_source(archive.checkpoint_path(run, newest_step))


def _has_finished(run: Path) -> bool:
    with suppress(OSError):  # The oldest run folders (checkpoint format 1) have no events.jsonl.
        kinds = [event.get("kind") for event in read_lines(run / "events.jsonl")]
        starts_and_ends = [kind for kind in kinds if kind != "warning"]
        return starts_and_ends[-1:] == ["finished"]
    return False


def _run_settings(run: Path) -> dict[str, Any]:
    """Returns the settings of the run's `config.yaml` by dotted key, or none if it cannot be read."""
    with suppress(OSError, yaml.YAMLError):
        tree = yaml.safe_load((run / "config.yaml").read_bytes())
        if isinstance(tree, dict):
            return dict(flatten(tree, ()))
    return {}


def _short_name(folder: Path) -> str:
    """Returns a folder's name. A folder inside a run gets the run's name first, as in `grpo-step-000008`."""
    folder = Path(os.path.abspath(folder))
    for run in folder.parents[:2]:
        inner = folder.relative_to(run).parts
        if inner[0] in ("checkpoints", "model", "best", "adapter") and folder_kind(run) is FolderKind.RUN:
            return "-".join([run.name, *(part for part in inner if part != "checkpoints")])
    return folder.name


def with_source(config: Config, source: ModelSource, model_path: str) -> Config:
    """Returns the config that evaluates `source`. `model_path` is its model, or its checkpoint's export."""
    config = replace(config, model=replace(config.model, path=model_path))
    run_start_adapter = source.run_settings.get(
        "actor.lora.path"
    )  # The adapter that the run trained further.
    if source.adapter:
        config = _with_lora(config, LoraConfig(path=source.adapter))
        template = Path(source.adapter, "chat_template.jinja")  # TRL saves it beside an adapter.
        if config.data.template in ("auto", "chat") and template.is_file():
            config = replace(config, data=replace(config.data, template=str(template)))
    elif _is_same_path(config.actor.lora.path, run_start_adapter):
        config = _with_lora(config, LoraConfig())  # The weights contain that adapter already.
    if config.train.method == "dpo" and not config.kl.reference:
        config = replace(config, kl=replace(config.kl, reference=_dpo_reference(source)))
    return config


def check_method(source: ModelSource, method: str) -> None:
    """Refuses to evaluate a reward model under any other `train.method`."""
    if source.run_settings.get("train.method") == "reward_model" and method != "reward_model":
        raise UserError(
            f"{source.path} is a reward model, which cannot write text. Evaluate it with "
            "train.method=reward_model, or use it as reward.model."
        )


def _with_lora(config: Config, lora: LoraConfig) -> Config:
    return replace(config, actor=replace(config.actor, lora=lora))


def _is_same_path(first: str | None, second: str | None) -> bool:
    return bool(first and second and os.path.realpath(first) == os.path.realpath(second))


def _dpo_reference(source: ModelSource) -> str | None:
    """Returns the reference that the weights were trained against, or None if it is unknown.

    Without `kl.reference`, DPO's reference is `model.path`, which here is the trained model itself.
    """
    if source.adapter:
        return source.path
    settings = source.run_settings
    if settings.get("train.method") != "dpo":
        warn_rank0(
            "The model is its own reference, so DPO's margins are all 0. To compare it with the model that "
            "it was trained from, set kl.reference."
        )
        return None
    if settings.get("kl.reference"):
        return str(settings["kl.reference"])
    if settings.get("actor.lora.path"):
        raise UserError(
            f"The reference of this DPO run was {settings['model.path']} with the adapter "
            f"{settings['actor.lora.path']}. Set kl.reference to a model into which that adapter is merged."
        )
    return str(settings["model.path"])
