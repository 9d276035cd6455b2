"""Exports a model as a Hugging Face folder, or its adapter as a PEFT folder.

`export_model` and `export_adapter` gather the weights from the ranks of a live run. `export_checkpoint` reads
them from a checkpoint, in a single process.
"""

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

from shardline.checkpoint import archive
from shardline.checkpoint.description import describe, edit_config
from shardline.checkpoint.saved_model import SavedModel
from shardline.checkpoint.writer import AtomicFolder, ModelWriter
from shardline.errors import UserError
from shardline.model.lora.peft_format import TEXT_ONLY_FOLDER, adapter_files
from shardline.model.sharded import ShardedModel
from shardline.parallel.shards import local_shards, shard_of
from shardline.runtime.agreement import run_on_rank0
from shardline.weights.building import ModelParts, empty_model
from shardline.weights.formats import CheckpointFormat
from shardline.weights.loading import StoredModel
from shardline.weights.reshard import whole_tensors

BUCKET_BYTES = 64 * 2**20  # how much rank 0 receives at a time

log = logging.getLogger(__name__)


def export_model(model: ShardedModel, out: Path, extra_files: Mapping[str, bytes] = {}) -> None:
    """Writes the model, with any adapter merged in, and then replaces `out`. All ranks must call this."""
    mesh = model.mesh
    shards = model.shards()
    if model.adapter and model.adapter.score:
        shards += local_shards(model.adapter.score.named_parameters("score"))
    mesh.heartbeat.enter_phase("export")

    source = StoredModel(model.path)
    parts = source.empty(torch.float32, None, vision=model.base.vision is not None)
    weight_format = CheckpointFormat(parts.model)
    names_on_any_rank = set().union(*mesh.all_gather_object({shard.name for shard in shards}))
    if model.spec.is_trained_reward_model:
        names_on_any_rank |= _lm_head_names(parts)
    writer = ModelWriter(out, model.dtype, weight_format, source.untrained(names_on_any_rank))

    pieces = [piece for shard in shards for piece in writer.stored_pieces(shard)]
    sizes = {}
    for rank_sizes in mesh.all_gather_object({piece.name: math.prod(piece.shape) for piece in pieces}):
        sizes.update(rank_sizes)
    writer.plan_files(sizes)

    run_on_rank0(lambda: writer.begin({**describe(model), **extra_files}))
    for file, names in writer.files.items():
        mesh.heartbeat.enter_phase("export")
        file_pieces = [piece for piece in pieces if piece.name in names]
        tensors = dict(whole_tensors(file_pieces, mesh, BUCKET_BYTES, only_rank=0))
        run_on_rank0(partial(writer.write_weights, file, tensors))
    run_on_rank0(writer.finish)


def _lm_head_names(parts: ModelParts) -> set[str]:
    """Returns the weights that a reward model has replaced by its score head, and that are not copied."""
    return {name for name, _ in parts.head.named_parameters(parts.head_name)}


def export_adapter(model: ShardedModel, out: Path) -> None:
    """Writes the model's adapter as a folder that PEFT loads. All ranks must call this."""
    files = gather_adapter_files(model)
    run_on_rank0(lambda: _write_adapter(files, out))


def gather_adapter_files(model: ShardedModel) -> dict[str, bytes]:
    """Returns the files of a PEFT folder on rank 0, and nothing on the others. All ranks must call this."""
    assert model.adapter
    shards = local_shards(model.adapter.tensors().items())
    factors = dict(whole_tensors(shards, model.mesh, BUCKET_BYTES, only_rank=0))
    if not model.mesh.is_rank0:
        return {}
    return adapter_files(model.adapter.plan, factors, model.path)


def export_checkpoint(
    checkpoint: Path,
    out: Path,
    role: str = "actor",
    dtype: str | None = None,
    adapter: bool = False,
    beat: Callable[[], None] = lambda: None,
) -> None:
    """Exports one model of a checkpoint, or with `adapter` only its adapter. It needs no ranks and no GPU.

    `checkpoint` may also be a run folder, which stands for its newest checkpoint. `beat` is called before
    each tensor, to tell a watchdog that the export is making progress.
    """
    checkpoint = _find_checkpoint(checkpoint)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Name a new or empty folder.")
    model = SavedModel(checkpoint, role)
    if adapter:
        _export_saved_adapter(model, out)
    else:
        _export_saved_model(model, out, getattr(torch, dtype) if dtype else model.hf_config.dtype, beat)


def _find_checkpoint(path: Path) -> Path:
    steps = archive.saved_steps(path)
    if steps:
        path = archive.checkpoint_path(path, steps[0])
    if not (path / archive.STATE).exists() and not (path / archive.CHECKSUMS).exists():
        raise UserError(f"{path} is neither a checkpoint nor a run folder that has one.")
    return path


def _export_saved_adapter(model: SavedModel, out: Path) -> None:
    if model.role != "actor" or model.adapter_plan is None:
        raise UserError(
            f"--adapter needs an actor that was trained with LoRA. Export this {model.role} without it."
        )
    factors = {name: model.read_saved(name) for name in model.saved}
    _write_adapter(adapter_files(model.adapter_plan, factors, model.source_path), out)


def _export_saved_model(model: SavedModel, out: Path, dtype: torch.dtype, beat: Callable[[], None]) -> None:
    sizes = model.weight_sizes()
    source = model.source
    copied_tensors = {}
    if source:
        left_out = set() if model.has_lm_head else _lm_head_names(source.empty(torch.float32, None))
        copied_tensors = source.untrained(sizes.keys() | left_out)
    weight_format = CheckpointFormat(empty_model(model.hf_config, torch.float32, None))
    writer = ModelWriter(
        out, dtype, weight_format, copied_tensors, is_token_classifier=model.role == "critic"
    )
    writer.plan_files(sizes)

    config = edit_config(model.files["config.json"], {"dtype": str(dtype).removeprefix("torch.")})
    writer.begin(model.files | {"config.json": config})
    for file, names in writer.files.items():
        tensors = {}
        for name in names - copied_tensors.keys():
            beat()
            for piece in writer.stored_pieces(shard_of(name, model.read_weight(name))):
                tensors[piece.name] = piece.tensor
        writer.write_weights(file, tensors)
    writer.finish()


def _write_adapter(files: Mapping[str, bytes], out: Path) -> None:
    folder = AtomicFolder(out)
    folder.create(files)
    folder.publish()
    if (out / TEXT_ONLY_FOLDER).is_dir():
        log.warning(
            "The model has a tower, so peft needs the adapter that matches its class: %s for "
            "AutoModelForMultimodalLM, or %s for AutoModelForCausalLM.",
            out,
            out / TEXT_ONLY_FOLDER,
        )
