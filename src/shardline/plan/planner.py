"""The plan: resolves every `auto` that concerns memory, and answers `--plan`. It reads no weights."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from shardline.config.checks import SIZES
from shardline.config.resources import Resources
from shardline.config.schema import Config, LoraConfig
from shardline.errors import UserError
from shardline.model.probe.checks import check_models
from shardline.plan.anatomy import anatomies
from shardline.plan.estimate import Estimate, Phases, peak, total
from shardline.plan.fitting import MOST_RANKS, ROOMY, choose, find_layout
from shardline.plan.gpus import Gpu, identify
from shardline.plan.speed import Speed, full_length_samples
from shardline.runtime.device import CPU, GPU, DeviceKind, capacity

GB = 2**30
FULL = 0.92  # of the device: more does not fit
SUGGESTED_RANK = 32
PURPOSES = ("weights", "optimizer", "gradients", "gathered", "activations", "KV cache")

log = logging.getLogger(__name__)


def plan_resources(
    config: Config, ranks: int, device_bytes: int, kind: DeviceKind, training: bool = True
) -> Resources:
    estimate = Estimate(config, anatomies(config, training), ranks, device_bytes, kind)
    resources = choose(estimate)
    needed = peak(estimate.phases(resources))
    if needed > FULL * device_bytes:
        message = "At full length this run needs about %.1f GB a rank, of %.1f. --plan shows what would fit."
        log.warning(message, needed / GB, device_bytes / GB)
    return resources


def describe_plan(config: Config, ranks: int, device_bytes: int | None, gpu: Gpu | None = None) -> str:
    """The plan for GPUs of this size or kind, or else for this machine. A known kind adds its speed."""
    config = check_models(config)
    if gpu:
        device_bytes = device_bytes or gpu.memory_gb * GB
    elif not device_bytes and torch.cuda.is_available():
        gpu, device_bytes = identify(torch.cuda.get_device_name()), capacity(torch.device("cuda"))
    kind = GPU if device_bytes else CPU
    device_bytes = device_bytes or capacity(torch.device("cpu")) // ranks
    estimate = Estimate(config, anatomies(config), ranks, device_bytes, kind)
    resources = choose(estimate)
    phases = estimate.phases(resources)
    fullest = max(phases, key=lambda name: total(phases[name]))
    share = peak(phases) / device_bytes
    verdict = "It fits" + ", with little to spare" * (share > ROOMY) if share <= FULL else "It does not fit"
    lines = [
        f"Plan for {ranks} x {device_bytes / GB:.3g} GB ({kind.name}), with "
        f"prompts of {config.data.max_prompt_tokens} and responses of {config.response_tokens} tokens",
        *(
            f"  {role}: {model.spec.path}, {model.parameters / 1e9:.3g}B parameters"
            + f", the {model.spec.shares_base_with}'s own" * bool(model.spec.shares_base_with)
            + f", and {model.adapter / 1e6:.3g}M in an adapter" * bool(model.adapter)
            for role, model in estimate.models.items()
        ),
        "",
        "Estimated GB on the fullest rank:",
        *_table(phases),
        "",
        f"{verdict}: {fullest} takes {peak(phases) / GB:.1f} GB, {share:.0%} of the device, with",
        *_settings(estimate, resources),
        *_recomputation(estimate, resources),
        f"Offloading and saving take {estimate.host(resources) / GB:.1f} GB of host memory a rank.",
    ]
    if gpu:
        lines += ["", *_speed(estimate, resources, gpu)]
    if share > ROOMY:
        found = find_layout(estimate)
        lines += ["", *_advice(estimate, found)]
        lines += [] if found and found.ranks == ranks else _with_lora(estimate)
    return "\n".join(lines)


def _table(phases: Phases) -> list[str]:
    rows = [["phase", "model", *PURPOSES, "total"]]
    for name, usage in phases.items():
        owners = list(dict.fromkeys(owner for (owner, _), size in usage.items() if size))
        for owner in owners:
            sizes = [usage.get((owner, purpose), 0) for purpose in PURPOSES]
            sizes.append(total(usage) if owner == owners[-1] else 0)
            rows.append(
                [name * (owner == owners[0]), owner, *(f"{size / GB:.2f}" if size else "" for size in sizes)]
            )
    return [
        (f"  {row[0]:<16}{row[1]:<10}" + "".join(f"{cell:>12}" for cell in row[2:])).rstrip() for row in rows
    ]


def _settings(estimate: Estimate, resources: Resources) -> list[str]:
    """As overrides for the command line."""
    parallel, flags = estimate.config.parallel, ("offload", "recompute", "keep_gathered")
    values = {flag: str(getattr(resources, flag)).lower() for flag in flags}
    if resources.fitting_tokens:
        values["recompute"] = "auto"
    return [
        "  " + " ".join(f"parallel.{size}={getattr(parallel, size)}" for size in SIZES),
        f"  train.max_tokens_per_rank={resources.max_tokens}"
        f" train.max_tokens_no_grad={resources.max_tokens_no_grad}",
        "  " + " ".join(f"memory.{flag}={value}" for flag, value in values.items()),
        f"  rollout.tensor_parallel={estimate.config.rollout.tensor_parallel}"
        f" rollout.memory_fraction={resources.engine_fraction:.3g}",
    ]


def _recomputation(estimate: Estimate, resources: Resources) -> list[str]:
    if not resources.fitting_tokens:
        return []
    longest = max(estimate.longest, min(resources.max_tokens, estimate.update_tokens))
    return [
        f"Packs of over {resources.fitting_tokens[0]} tokens a rank recompute blocks: "
        f"{resources.recomputed_share(longest):.0%} of them at {longest} tokens."
    ]


def _speed(estimate: Estimate, resources: Resources, gpu: Gpu) -> list[str]:
    phases = Speed(estimate, resources, gpu).phases(full_length_samples(estimate.config))
    return [
        f"Predicted for {gpu.name}, not measured: counted FLOPs at {gpu.matmul_rate / 1e12:.0f} TFLOP/s, "
        f"counted bytes at {gpu.memory_rate / 1e12:.2g} TB/s.",
        f"  {'phase':<16}{'seconds':>10}{'MFU':>8}",
        *(f"  {name:<16}{time.seconds:>10.1f}{time.mfu(gpu):>8.0%}" for name, time in phases.items()),
        f"  {'step':<16}{sum(time.seconds for time in phases.values()):>10.1f}",
    ]


def _advice(estimate: Estimate, found: Estimate | None) -> list[str]:
    if found is None:
        return [f"No layout on up to {MOST_RANKS} such ranks leaves a fifth of the device free."]
    resources = choose(found)
    where = "these ranks" if found.ranks == estimate.ranks else f"{found.ranks} ranks"
    needed = peak(found.phases(resources))
    rollout, was = found.config.rollout, estimate.config.rollout
    changed = [key for key in ("release", "expert_parallel") if getattr(rollout, key) != getattr(was, key)]
    return [
        f"On {where}, this would take {needed / GB:.1f} GB:",
        *_settings(found, resources),
        *(f"  rollout.{key}={str(getattr(rollout, key)).lower()}" for key in changed),
    ]


def _with_lora(estimate: Estimate) -> list[str]:
    """Only where no layout of these ranks has room for training all weights."""
    config, found = estimate.config, None
    roles = [role for role, model in estimate.models.items() if model.spec.trains_weights]
    if not roles:
        return []
    sections: dict[str, Any] = {
        role: replace(getattr(config, role), lora=LoraConfig(SUGGESTED_RANK)) for role in roles
    }
    settings = [f"{role}.lora.rank={SUGGESTED_RANK}" for role in roles]
    config = replace(config, **sections)
    for engine in dict.fromkeys([config.rollout.engine, "torch"]):  # the torch engine can share the weights
        trial = replace(config, rollout=replace(config.rollout, engine=engine))  # type: ignore[arg-type]
        with suppress(UserError):  # the model may have nothing to adapt
            adapted = Estimate(trial, anatomies(trial), estimate.ranks, estimate.device_bytes, estimate.kind)
            found = find_layout(adapted, most_ranks=estimate.ranks)
        if found:
            resources = choose(found)
            settings += ["rollout.engine=torch"] * (engine != config.rollout.engine)
            return [
                f"With LoRA, these ranks would do, at {peak(found.phases(resources)) / GB:.1f} GB:",
                f"  {' '.join(settings)}",
                *_settings(found, resources),
            ]
    return []
