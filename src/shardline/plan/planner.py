"""The entry points of the plan: one for the start of a run, and one for `--plan`."""

import logging

import torch

from shardline.config.resources import Resources
from shardline.config.schema import Config
from shardline.errors import UserError
from shardline.model.probe.checks import check_models
from shardline.plan import formatting
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate, Phases, peak, total
from shardline.plan.fitting import MAX_FRACTION, TARGET_FRACTION, choose
from shardline.plan.formatting import GB
from shardline.plan.gpus import Gpu, identify
from shardline.plan.host_memory import live_episodes, node_bytes
from shardline.plan.layout_search import MAX_RANKS, SUGGESTED_LORA_RANK, find_layout, find_layout_with_lora
from shardline.plan.placement import Placement, Side, compare
from shardline.plan.sides import SamplerEstimate, TrainerEstimate
from shardline.plan.step_samples import Expectations, step_samples
from shardline.runtime.device import CPU, GPU, DeviceKind, capacity, local_world_size

log = logging.getLogger(__name__)


def plan_resources(
    config: Config,
    ranks: int,
    device_bytes: int,
    kind: DeviceKind,
    training: bool = True,
    only_samples: bool = False,
) -> Resources:
    """Resolves every memory setting that is `auto`, and warns if the run may not fit.

    With `rollout.ranks`, it plans for one side: for `ranks` that either train or `only_samples`.
    """
    estimate_class = MemoryEstimate
    if config.rollout.ranks:
        estimate_class = SamplerEstimate if only_samples else TrainerEstimate
    estimate = estimate_class(config, model_sizes(config, training), ranks, device_bytes, kind)
    resources = choose(estimate)
    peak_bytes = peak(estimate.phases(resources))
    if peak_bytes > MAX_FRACTION * device_bytes:
        log.warning(
            "With %s at full length, this run needs about %.1f GB per rank, and a device has %.1f GB. "
            "Add --plan to the command to see what would fit.",
            "rows" if config.is_supervised else "responses",
            peak_bytes / GB,
            device_bytes / GB,
        )
    if config.agent.enabled and not isinstance(estimate, TrainerEstimate):
        _warn_if_episodes_do_not_fit(estimate, resources, training)
    return resources


def _warn_if_episodes_do_not_fit(estimate: MemoryEstimate, resources: Resources, training: bool) -> None:
    episodes = live_episodes(estimate, training)
    needed_bytes = node_bytes(estimate, resources, episodes, local_world_size())
    available_bytes = capacity(torch.device("cpu")) * local_world_size()
    if needed_bytes <= available_bytes:
        return
    remedy = "Raise agent.episodes_per_process or lower agent.concurrency."
    if training and estimate.config.rollout.carry_over:
        remedy += " With rollout.carry_over, paused episodes stay alive whatever agent.concurrency is."
    log.warning(
        "This run may need %.1f GB of host memory, and this node has %.1f GB. "
        "Each engine keeps up to %d episodes alive, which take %.1f GB. %s",
        needed_bytes / GB,
        available_bytes / GB,
        episodes.num_episodes,
        episodes.host_bytes / GB,
        remedy,
    )


def describe_plan(
    config: Config,
    ranks: int,
    device_bytes: int | None,
    gpu: Gpu | None = None,
    expectations: Expectations | None = None,
) -> str:
    """Returns the text of `--plan`.

    The plan is for GPUs of the given size or kind. With neither, it is for this machine. If the kind of GPU
    is known, the plan also predicts the speed, and compares colocated ranks with splits.
    """
    expectations = expectations or Expectations()
    config = check_models(config)
    if gpu:
        device_bytes = device_bytes or gpu.memory_gb * GB
    elif not device_bytes and torch.cuda.is_available():
        gpu = identify(torch.cuda.get_device_name())
        device_bytes = capacity(torch.device("cuda"))
    kind = GPU if device_bytes else CPU
    device_bytes = device_bytes or capacity(torch.device("cpu")) // ranks

    if expectations != Expectations() and (config.is_supervised or not gpu):
        raise UserError(
            "--mean-response and --tool-seconds change only the predicted speed of sampling, "
            "so they need --gpu and a run that samples."
        )

    run = Placement(config, model_sizes(config), ranks, device_bytes, kind)
    paragraphs = [formatting.heading(run)]
    for side in run.sides:
        paragraphs += _memory(side)
    if gpu:
        paragraphs += _speed(run, gpu, expectations)
    for side in run.sides:
        if side.peak_bytes > TARGET_FRACTION * device_bytes:
            paragraphs.append(_advice(side.estimate))
    return "\n\n".join("\n".join(lines) for lines in paragraphs)


def _memory(side: Side) -> list[list[str]]:
    estimate, resources = side
    phases = estimate.phases(resources)
    where = "the fullest rank"
    if estimate.config.rollout.ranks:
        where = f"the fullest of {estimate.ranks} {_name_of_ranks(estimate)}"
    settings = [
        _verdict(phases, estimate.device_bytes),
        *formatting.overrides(estimate, resources),
        *formatting.recomputation(estimate, resources),
        *formatting.host_memory(estimate, resources),
    ]
    return [formatting.memory_table(phases, where), settings]


def _speed(run: Placement, gpu: Gpu, expectations: Expectations) -> list[list[str]]:
    samples = step_samples(run.config, run.sides[0].estimate.group, expectations)
    step = run.step_time(gpu, samples, expectations.tool_seconds)
    paragraphs = [formatting.speed_table(step, gpu, expectations)]
    if run.ranks > 1 and not run.config.is_supervised:
        paragraphs.append(formatting.placement_table(compare(run, gpu, samples, expectations.tool_seconds)))
    return paragraphs


def _name_of_ranks(estimate: MemoryEstimate) -> str:
    if not estimate.config.rollout.ranks:
        return "ranks"
    return "training ranks" if estimate.trains else "sampling ranks"


def _verdict(phases: Phases, device_bytes: float) -> str:
    fullest_phase = max(phases, key=lambda name: total(phases[name]))
    peak_bytes = peak(phases)
    fraction = peak_bytes / device_bytes
    if fraction > MAX_FRACTION:
        verdict = "It does not fit"
    elif fraction > TARGET_FRACTION:
        verdict = "It fits, with little to spare"
    else:
        verdict = "It fits"
    return f"{verdict}: {fullest_phase} takes {peak_bytes / GB:.1f} GB, {fraction:.0%} of the device, with"


def _advice(estimate: MemoryEstimate) -> list[str]:
    """Suggests a layout that fits. It also suggests LoRA if no layout fits the ranks that the run has."""
    found = find_layout(estimate)
    name = _name_of_ranks(estimate)
    if found is None:
        no_layout = f"No layout on up to {MAX_RANKS} such {name} leaves a fifth of the device free."
        return [no_layout, *_lora_advice(estimate)]

    resources = choose(found)
    where = f"these {name}" if found.ranks == estimate.ranks else f"{found.ranks} {name}"
    lines = [f"On {where}, this would take {peak(found.phases(resources)) / GB:.1f} GB:"]
    lines += formatting.overrides(found, resources)
    for key in ("release", "expert_parallel"):
        value = getattr(found.config.rollout, key)
        if not isinstance(estimate, TrainerEstimate) and value != getattr(estimate.config.rollout, key):
            lines.append(f"  rollout.{key}={str(value).lower()}")
    if found.ranks != estimate.ranks:
        lines += _lora_advice(estimate)
    return lines


def _lora_advice(estimate: MemoryEstimate) -> list[str]:
    found = find_layout_with_lora(estimate)
    if found is None:
        return []
    trained_roles = [role for role, model in estimate.models.items() if model.spec.trains_weights]
    changes = [f"{role}.lora.rank={SUGGESTED_LORA_RANK}" for role in trained_roles]
    if found.config.rollout.engine != estimate.config.rollout.engine:
        changes.append(f"rollout.engine={found.config.rollout.engine}")
    resources = choose(found)
    return [
        f"With LoRA, these ranks would do, at {peak(found.phases(resources)) / GB:.1f} GB:",
        f"  {' '.join(changes)}",
        *formatting.overrides(found, resources),
    ]
