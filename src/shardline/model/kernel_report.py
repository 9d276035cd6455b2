"""Tries the fast kernels at start-up, and tells the user what the run computes with."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from shardline.config.schema import Config
from shardline.errors import UserError
from shardline.model.kernels import flash
from shardline.model.kernels.fusion import compiler_failure
from shardline.model.sharded import ShardedModel
from shardline.parallel.mesh import Mesh
from shardline.runtime.device import device_name, why_gpus_idle
from shardline.weights.loading import quantization

log = logging.getLogger(__name__)


def with_working_fusion(config: Config, mesh: Mesh) -> Config:
    """Collective. It comes before the memory plan, which counts on less memory with fused kernels."""
    if not config.model.fuses(mesh.kind.fast_path):
        return config
    failure = next(filter(None, mesh.all_gather_object(compiler_failure(mesh.device))), None)
    if not failure:
        return config
    if config.model.fuses(False):
        raise UserError(f"model.fused needs torch.compile, which fails here: {failure}")
    log.warning("The run goes without fused kernels, as torch.compile fails here: %s", failure)
    return replace(config, model=replace(config.model, fused=False))


def prepare_kernels(mesh: Mesh, models: Sequence[ShardedModel], engine: str) -> None:
    """Collective. The policy comes first."""
    policy, widths = models[0].base, {width for model in models for width in _flash_widths(model)}
    if widths and policy.fusion.enabled:
        flash.activate_newest(mesh.device, widths)
    kernel = flash.kernel_name() if _flash_widths(models[0]) else "in chunks"
    kernel = kernel if policy.capabilities.supports_packing else "the model's own"
    names, kernels, idle = zip(
        *mesh.all_gather_object((device_name(mesh.device), kernel, why_gpus_idle(mesh.device))), strict=True
    )
    log.info(
        "Running on %s in %s. Engine: %s. Attention: %s. Fused kernels: %s.",
        " and ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)),
        str(policy.dtype).removeprefix("torch."),
        engine,
        " and ".join(dict.fromkeys(kernels)),
        "on" if policy.fusion.enabled else "off",
    )
    for path, base in {model.path: model.base for model in models if model.spec.head != "classes"}.items():
        log.info(
            f"{path} runs in {base.capabilities}."
            if base.capabilities.supports_packing
            else f"{path} runs {base.capabilities}."
        )
        if method := quantization(base.hf_config).get("quant_method"):
            log.info(f"{path} is stored in {method}, and was dequantized as it loaded.")
    if reason := next(filter(None, idle), None):
        log.warning("There are NVIDIA GPUs here, but the run is on the CPUs: %s", reason)


def _flash_widths(model: ShardedModel) -> list[int]:
    softcap = getattr(model.base.parts.config, "attn_logit_softcapping", None)
    widths = model.flop_counter.head_widths if model.base.capabilities.supports_packing else ()
    return [width for width in widths if flash.serves(model.mesh.device, model.dtype, width, softcap)]
