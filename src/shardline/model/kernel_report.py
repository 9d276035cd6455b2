"""Tests the fast kernels at start-up, and logs which devices and kernels the run uses."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardline.config.schema import Config
from shardline.errors import UserError
from shardline.model.kernels import flash
from shardline.model.kernels.fusion import compiler_failure
from shardline.model.sharded import ShardedModel
from shardline.parallel.mesh import Mesh
from shardline.runtime.device import device_name, why_gpus_idle
from shardline.weights.loading import quantization

log = logging.getLogger(__name__)


class _RankReport(NamedTuple):
    """What one rank computes with."""

    device_name: str
    attention_kernel: str
    idle_gpu_reason: str | None  # why the rank is on the CPU although its machine has GPUs


def with_working_fusion(config: Config, mesh: Mesh) -> Config:
    """Returns the config with `model.fused` turned off if torch.compile fails on any rank.

    If the user asked for fused kernels explicitly, that failure is an error. All ranks must call this, and
    they must do so before the memory plan, which expects fused kernels to need less memory.
    """
    if not config.model.fuses(mesh.device_kind.fast_path):
        return config
    failure = _first_message(mesh.all_gather_object(compiler_failure(mesh.device)))
    if not failure:
        return config
    explicitly_requested = config.model.fuses(by_default=False)
    if explicitly_requested:
        raise UserError(
            f"model.fused needs torch.compile, which fails on this machine: {failure}\n"
            "Fix the compiler, or set model.fused=false."
        )
    log.warning("Fused kernels are turned off, because torch.compile fails on this machine: %s", failure)
    return replace(config, model=replace(config.model, fused=False))


def prepare_kernels(mesh: Mesh, models: Sequence[ShardedModel], engine: str) -> None:
    """Selects the flash attention kernel, and logs how the run computes.

    All ranks must call this. The first of `models` must be the actor.
    """
    actor = models[0]
    head_dims = {head_dim for model in models for head_dim in _flash_head_dims(model)}
    if head_dims and actor.base.fusion.enabled:
        flash.activate_newest(mesh.device, head_dims)

    report = _RankReport(device_name(mesh.device), _attention_kernel(actor), why_gpus_idle(mesh.device))
    reports: list[_RankReport] = mesh.all_gather_object(report)
    _log_devices_and_kernels(reports, actor, engine)
    _log_models(models)
    idle_gpu_reason = _first_message(report.idle_gpu_reason for report in reports)
    if idle_gpu_reason:
        log.warning("This machine has NVIDIA GPUs, but the run is using its CPUs: %s", idle_gpu_reason)


def _log_devices_and_kernels(reports: list[_RankReport], actor: ShardedModel, engine: str) -> None:
    device_counts = Counter(report.device_name for report in reports)
    distinct_kernels = dict.fromkeys(report.attention_kernel for report in reports)
    log.info(
        "Running on %s in %s. Engine: %s. Attention: %s. Fused kernels: %s.",
        " and ".join(f"{count} x {name}" for name, count in device_counts.items()),
        str(actor.base.dtype).removeprefix("torch."),
        engine,
        " and ".join(distinct_kernels),
        "on" if actor.base.fusion.enabled else "off",
    )


def _log_models(models: Sequence[ShardedModel]) -> None:
    """Logs how each language model is run, once for all roles that load the same path."""
    base_by_path = {model.path: model.base for model in models if model.spec.head != "classes"}
    for path, base in base_by_path.items():
        log.info("Model `%s`: %s", path, base.capabilities.describe())
        method = quantization(base.hf_config).get("quant_method")
        if method:
            log.info("Model `%s`: its %s weights were dequantized while loading.", path, method)


def _attention_kernel(model: ShardedModel) -> str:
    if not model.base.capabilities.supports_packing:
        return "the model's own"
    if _flash_head_dims(model):
        return flash.kernel_name()
    return "in chunks"


def _flash_head_dims(model: ShardedModel) -> list[int]:
    """Returns the head sizes of those layers of a model that use flash attention."""
    if not model.base.capabilities.supports_packing:
        return []
    softcap = getattr(model.base.parts.config, "attn_logit_softcapping", None)
    return [
        head_dim
        for head_dim in model.flop_counter.head_dims
        if flash.is_supported(model.mesh.device, model.dtype, head_dim, softcap)
    ]


def _first_message(messages: Iterable[str | None]) -> str | None:
    return next(filter(None, messages), None)
