"""Runs one validation with the components that a training run would use, and saves its results."""

import gc
import logging
import os
import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shardline.checkpoint import archive
from shardline.checkpoint.export import export_checkpoint
from shardline.config.load import to_yaml
from shardline.config.schema import Config
from shardline.config.sides import without_split
from shardline.config.user_objects import NO_USER_OBJECTS, UserObjects
from shardline.data.batch import Batch
from shardline.data.image_store import ImageStore
from shardline.engine.start import prepare_environment
from shardline.errors import UserError
from shardline.evaluation.folder import EXPORT_FOLDER, clean_up, create_folder, save_results
from shardline.evaluation.result import Evaluation
from shardline.evaluation.source import ModelSource, check_method, find_source, with_source
from shardline.lifecycle.startup import Inputs, start_components
from shardline.lifecycle.supervised_inputs import SupervisedInputs
from shardline.lifecycle.supervised_job import Validator, load_supervised_models, supervised_roles
from shardline.model.probe.checks import check_models
from shardline.monitor.evaluation_records import NUM_SHOWN_PROMPTS, format_metrics
from shardline.monitor.jsonl import Line
from shardline.monitor.samples import sample_lines
from shardline.monitor.thumbnails import write_thumbnails
from shardline.parallel.mesh import Mesh
from shardline.rollout.validation import validation_errors
from shardline.runtime.agreement import run_on_all_ranks, run_on_rank0
from shardline.runtime.roll_call import RollCall
from shardline.runtime.supervisor import supervised
from shardline.training.step import Phases

log = logging.getLogger(__name__)

MetricsCallback = Callable[[dict[str, float]], None]


class _Results(NamedTuple):
    metrics: dict[str, float]
    samples: list[Line]
    num_rows: int  # The number of prompts, or of supervised rows.
    data_fingerprint: str


def evaluate(
    config: Config, user_objects: UserObjects = NO_USER_OBJECTS, on_metrics: MetricsCallback | None = None
) -> Evaluation:
    """Evaluates `model.path` on `data.validation`. The config has been checked already. Collective.

    `on_metrics` gets the metrics on every rank, before they are saved and their table is logged.
    """
    evaluation = _evaluate(config, user_objects, on_metrics)
    gc.collect()  # The models hold reference cycles, and the caller may need their memory.
    return evaluation


def _evaluate(
    given_config: Config, user_objects: UserObjects, on_metrics: MetricsCallback | None
) -> Evaluation:
    config = without_split(given_config)  # Nothing trains, so `rollout.ranks` does not apply.
    if not config.is_supervised:
        prepare_environment(config.rollout)
    with supervised(config) as supervisor:  # This handles signals and failures, for every `train.method`.
        mesh = Mesh(config.parallel, supervisor.heartbeat)
        # Rank 0 decides for all, because a run that is still training may save a checkpoint at any time.
        source = run_on_rank0(lambda: find_source(config.model.path))
        check_method(source, config.train.method)
        folder = run_on_rank0(lambda: create_folder(config.output.dir, source.name))
        if mesh.is_rank0:
            supervisor.cleanup.callback(clean_up, folder)

        log.info(f"Evaluating {source.describe()}.")
        model_path = _export(source, folder, mesh) if source.is_checkpoint else source.path
        config = with_source(config, source, model_path)
        if config.actor.lora.path and not source.adapter:
            log.info(
                f"The adapter {config.actor.lora.path} is applied to it, because actor.lora.path is set."
            )
        # Components keep notes in `output.dir`, such as a smaller micro-batch after running out of memory.
        # A run that trains in that folder must not read them.
        config = replace(config, output=replace(config.output, dir=str(folder)))
        config = check_models(config, training=False)
        validate = _validate_supervised if config.is_supervised else _validate_rl
        results = validate(config, user_objects, mesh, supervisor.cleanup)
        if on_metrics:
            on_metrics(results.metrics)

        summary = {
            "model": source.path,
            "adapter": config.actor.lora.path,
            "step": source.step,
            "rows": results.num_rows,
            "data": results.data_fingerprint,
        }
        config_text = to_yaml(given_config)
        run_on_rank0(lambda: save_results(folder, results.metrics, results.samples, config_text, summary))
        log.info(
            f"Results on {results.num_rows:,} rows of data.validation (± one standard error):\n"
            f"{format_metrics(results.metrics)}\n"
            f"They are saved in {folder}.\n"
            f"To compare evaluations: shardline report {shlex.quote(str(folder.parent))}"
        )
    return Evaluation(results.metrics, results.samples, folder)


def _export(source: ModelSource, folder: Path, mesh: Mesh) -> str:
    """Turns a checkpoint into a model, which every engine and layout can then load as usual. Collective."""
    out = folder / EXPORT_FOLDER
    mesh.heartbeat.enter_phase("export")
    run_on_rank0(lambda: export_checkpoint(Path(source.path), out, beat=mesh.heartbeat.beat))

    def check_visible() -> None:
        if not out.is_dir():
            raise UserError(
                f"Rank {mesh.rank} cannot see {out}. To evaluate a checkpoint on several nodes, put "
                "output.dir on a file system that they share."
            )

    run_on_all_ranks(check_visible)
    mesh.heartbeat.enter_phase("start-up")
    return os.path.abspath(out)


def _validate_supervised(
    config: Config, user_objects: UserObjects, mesh: Mesh, cleanup: ExitStack
) -> _Results:
    """Computes the loss and metrics of SFT, DPO or a reward model. Nothing is sampled."""
    inputs = SupervisedInputs(config, mesh, user_objects, training=False)
    loaded = load_supervised_models(inputs, mesh, training=False)
    roll_call = cleanup.enter_context(closing(RollCall(mesh.heartbeat)))
    roles = supervised_roles(config, loaded, Phases(loaded.timer, roll_call))
    metrics = Validator(inputs, roles).metrics(standard_errors=True)
    return _Results(metrics, [], len(inputs.validation), inputs.validation.fingerprint)


def _validate_rl(config: Config, user_objects: UserObjects, mesh: Mesh, cleanup: ExitStack) -> _Results:
    """Samples responses with the engine, and scores them with the rewards."""
    inputs = Inputs(config, mesh, cleanup, user_objects, training=False)
    inputs.require_reward()
    components = start_components(inputs, cleanup, stream=None)  # There are no training prompts.
    components.engine.update_weights(components.models["actor"].shards())
    batch, metrics = components.rollouts.validate(inputs.validation)
    if inputs.images:
        _save_thumbnails(batch, inputs.images, Path(config.output.dir), mesh)

    lines = sample_lines(batch, range(len(batch)), inputs.tokenizer, config.reward.special_tokens)
    for line, sample in zip(lines, batch.samples, strict=True):
        line["data_source"] = sample.prompt.source or "default"
        line["ground_truth"] = sample.prompt.answer
    return _Results(
        metrics | validation_errors(batch), lines, len(inputs.validation), inputs.validation.fingerprint
    )


def _save_thumbnails(batch: Batch, images: ImageStore, folder: Path, mesh: Mesh) -> None:
    """Saves the images of the responses that the report shows. Collective."""
    shown = [batch.samples[members[0]] for members in batch.group_members()[:NUM_SHOWN_PROMPTS]]
    digests = {image.digest for sample in shown for image in (*sample.prompt.images, *sample.images)}
    images.fetch(digests if mesh.is_rank0 else (), mesh)

    def write() -> None:
        with archive.writing(f"the evaluation's images in {folder}"):
            write_thumbnails(folder, digests, images)

    run_on_rank0(write)
