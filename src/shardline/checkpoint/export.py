"""Exports a model or its adapter, from the ranks or from a checkpoint."""

import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from shardline.checkpoint import archive
from shardline.checkpoint.description import describe, edited
from shardline.checkpoint.folder import model_fingerprint
from shardline.checkpoint.writer import ModelWriter, NewFolder
from shardline.errors import UserError
from shardline.model.lora.peft_format import DOWN, SETTINGS, UP, WEIGHTS, AdapterPlan, adaptable
from shardline.model.sharded import ShardedModel
from shardline.parallel.shards import held_shards, shard_of
from shardline.runtime.agreement import run_on_rank0
from shardline.weights.building import ModelParts, empty_model, model_config, stored_tensors
from shardline.weights.formats import Format
from shardline.weights.loading import StoredModel
from shardline.weights.reshard import whole_tensors

BUCKET_BYTES = 1 << 26


def export_model(model: ShardedModel, out: Path, notes: Mapping[str, bytes] = {}) -> None:
    """Collective. Replaces `out` once the new folder is whole."""
    mesh, shards = model.mesh, model.shards()
    mesh.heartbeat.enter("export")
    source = StoredModel(model.path)
    form = Format(source.empty(torch.float32, None).model)
    held = set().union(*mesh.all_gather_object({shard.name for shard in shards}))
    export = ModelWriter(out, model.dtype, form, source.untrained(held))
    shards = [piece for shard in shards for piece in export.pieces(shard)]
    sizes = mesh.all_gather_object({shard.name: math.prod(shard.shape) for shard in shards})
    export.plan({name: size for part in sizes for name, size in part.items()})
    run_on_rank0(lambda: export.attempt(export.begin, {**describe(model), **notes}))
    for file, names in export.files.items():
        mesh.heartbeat.enter("export")
        wanted = [shard for shard in shards if shard.name in names]
        tensors = dict(whole_tensors(wanted, mesh, BUCKET_BYTES, only_rank=0))
        run_on_rank0(partial(export.attempt, export.add, file, tensors))
        tensors.clear()
    run_on_rank0(lambda: export.attempt(export.finish))


def export_adapter(model: ShardedModel, out: Path) -> None:
    """Collective. A folder that PEFT loads."""
    assert model.adapter
    plan, shards = model.adapter.plan, held_shards(model.adapter.tensors().items())
    tensors = dict(whole_tensors(shards, model.mesh, BUCKET_BYTES, only_rank=0))
    run_on_rank0(lambda: _write_adapter(plan, plan.settings(model.path), tensors, out))


def _write_adapter(plan: AdapterPlan, settings: bytes, tensors: Mapping[str, Tensor], out: Path) -> None:
    folder = NewFolder(out)
    folder.attempt(
        folder.begin, {}, {SETTINGS: settings, WEIGHTS: save(plan.to_peft(tensors), {"format": "pt"})}
    )
    folder.attempt(folder.publish)


def export_checkpoint(
    checkpoint: Path, out: Path, role: str = "actor", dtype: str | None = None, adapter: bool = False
) -> None:
    """Needs one process and no device. A run folder stands for its newest checkpoint."""
    if steps := archive.saved_steps(checkpoint):
        checkpoint = archive.checkpoint_path(checkpoint, steps[0])
    if not any((checkpoint / name).exists() for name in (archive.STATE, archive.SUMS)):
        raise UserError(f"{checkpoint} is neither a checkpoint nor a run folder that has one.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Name a new or empty folder.")
    if role not in (state := archive.read_state(checkpoint))["models"]:
        raise UserError(f"{checkpoint} has no {role}, only: {', '.join(state['models'])}.")
    archive.verify(checkpoint)

    folder, reader, prefix = checkpoint / role, archive.Reader(checkpoint), f"{role}/weights/"
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    saved = {key.removeprefix(prefix): kind for key, kind in reader.tensors.items() if key.startswith(prefix)}
    config = model_config(str(folder))
    model = empty_model(config, torch.float32, None)
    everything, parts = stored_tensors(model), ModelParts(model)

    def read(name: str) -> Tensor:
        tensor = torch.empty(saved[name].size, dtype=saved[name].properties.dtype)
        reader.load({prefix + name: tensor})
        return tensor

    lora = json.loads(files.get(SETTINGS, b"null"))
    targets = {name: target for name, target in adaptable(parts).items() if name + UP in saved}
    if adapter:
        if not lora or role != "actor":
            raise UserError(f"--adapter needs an actor that was trained with LoRA, and this {role} is none.")
        plan = AdapterPlan(lora["r"], lora["lora_alpha"], targets)
        return _write_adapter(plan, files[SETTINGS], {name: read(name) for name in saved}, out)

    sizes = {name: kind.size.numel() for name, kind in saved.items() if not name.endswith((DOWN, UP))}
    head = () if role == "actor" else f"{parts.head_name}."
    needs_source = any(name not in saved and not name.startswith(head) for name in everything)
    source = _source(state, role) if needs_source else None
    if lora:
        sizes |= {
            name: each.numel() for name, each in stored_tensors(model).items() if not name.startswith(head)
        }

    def whole(name: str) -> Tensor:
        if name in saved or not source:
            return read(name)
        source.fill({name: (tensor := torch.empty(everything[name].shape, dtype=everything[name].dtype))})
        if name in targets:
            update = lora["lora_alpha"] / lora["r"] * read(name + UP) @ read(name + DOWN)
            tensor += update.mT if targets[name].transposed else update
        return tensor

    kind = getattr(torch, dtype) if dtype else config.dtype
    files["config.json"] = edited(files["config.json"], {"dtype": str(kind).removeprefix("torch.")})
    form = Format(empty_model(config, torch.float32, None))
    export = ModelWriter(out, kind, form, source.untrained(sizes) if source and role == "actor" else {})
    export.plan(sizes)
    export.attempt(export.begin, files)
    for file, names in export.files.items():
        pieces = (export.pieces(shard_of(name, whole(name))) for name in names if name not in export.carried)
        export.attempt(export.add, file, {piece.name: piece.tensor for some in pieces for piece in some})
    export.attempt(export.finish)


def _source(state: dict[str, Any], role: str) -> StoredModel:
    """A checkpoint holds only what was trained. Towers, and the weights under an adapter, come from here."""
    path = (role == "critic" and state["config"].get("critic.path")) or state["config"]["model.path"]
    try:
        if state["models"][role].startswith(model_fingerprint(path)):
            return StoredModel(path)
        problem = "It has changed since."
    except UserError as error:
        problem = str(error)
    raise UserError(f"The export needs the weights that were not trained, from {path}. {problem}")
