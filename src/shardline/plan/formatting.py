"""The parts of the text that `--plan` prints. Each function returns a list of lines."""

from shardline.config.layout import SIZES
from shardline.config.resources import Resources
from shardline.plan.estimate import MemoryEstimate, Phases, total
from shardline.plan.gpus import Gpu
from shardline.plan.host_memory import live_episodes
from shardline.plan.placement import MIN_GAIN, Candidate, Placement, StepTime, recommend
from shardline.plan.step_samples import Expectations

GB = 2**30
PURPOSES = ("weights", "optimizer", "gradients", "gathered", "activations", "KV cache")


def heading(run: Placement) -> list[str]:
    """Names the devices, the sequence lengths and the models."""
    estimate = run.sides[0].estimate
    group = estimate.group
    lengths = f"prompts of {group.prompt_tokens} and responses of {group.response_tokens} tokens"
    if estimate.config.train.method == "sft":
        lengths = f"rows of {group.sequence_tokens} tokens (data.max_tokens)"
    elif estimate.config.is_supervised:
        lengths = f"pairs of twice {group.sequence_tokens // 2} tokens (data.max_tokens)"
    devices = f"{run.ranks} x {estimate.device_bytes / GB:.3g} GB ({estimate.kind.name})"
    lines = [f"Plan for {devices}, with {lengths}"]
    for role, model in run.models.items():
        line = f"  {role}: {model.spec.path}, {model.parameters / 1e9:.3g}B parameters"
        if model.spec.sources:
            line += f", for {' and '.join(model.spec.sources)}"
        if model.spec.shares_base_with:
            line += f", shared with the {model.spec.shares_base_with}"
        if model.adapter_parameters:
            line += f", and {model.adapter_parameters / 1e6:.3g}M in an adapter"
        if model.tower:
            state = "trained" if model.tower.is_trained else "frozen"
            line += f", and {model.tower.parameters / 1e6:.3g}M in a {state} vision tower"
        lines.append(line)
    return lines


def memory_table(phases: Phases, where: str = "the fullest rank") -> list[str]:
    """Has one row for each phase and owner. The last row of a phase also shows the phase's total."""
    lines = [f"Estimated GB on {where}:", _memory_row("phase", "model", [*PURPOSES, "total"])]
    for name, usage in phases.items():
        owners = list(dict.fromkeys(owner for (owner, _), num_bytes in usage.items() if num_bytes))
        for owner in owners:
            sizes = [usage.get((owner, purpose), 0) for purpose in PURPOSES]
            if owner == owners[-1]:
                sizes.append(total(usage))
            cells = [f"{num_bytes / GB:.2f}" if num_bytes else "" for num_bytes in sizes]
            lines.append(_memory_row(name if owner == owners[0] else "", owner, cells))
    return lines


def _memory_row(phase: str, owner: str, cells: list[str]) -> str:
    columns = "".join(f"{cell:>12}" for cell in cells)
    return f"  {phase:<16}{owner:<10}{columns}".rstrip()


def overrides(estimate: MemoryEstimate, resources: Resources) -> list[str]:
    """Lists the layout and the memory settings in a form that can be pasted into a command."""
    config = estimate.config
    recompute = "auto" if resources.fitting_tokens else resources.recompute
    memory = f"memory.offload={resources.offload} memory.recompute={recompute}"
    memory += f" memory.keep_gathered={resources.keep_gathered}"
    lines = [
        "  " + " ".join(f"parallel.{size}={getattr(config.parallel, size)}" for size in SIZES),
        f"  train.max_tokens_per_rank={resources.max_tokens}"
        f" train.max_tokens_no_grad={resources.max_tokens_no_grad}",
        f"  {memory.lower()}",
    ]
    if not estimate.trains:
        lines = []
    if estimate.has_engine:
        lines.append(
            f"  rollout.tensor_parallel={config.rollout.tensor_parallel}"
            f" rollout.memory_fraction={resources.engine_fraction:.3g}"
        )
    return lines


def recomputation(estimate: MemoryEstimate, resources: Resources) -> list[str]:
    """Says which packs recompute blocks, if that depends on their length."""
    if not resources.fitting_tokens:
        return []
    longest_pack = max(estimate.sequence_tokens, min(resources.max_tokens, estimate.update_tokens))
    return [
        f"Packs of over {resources.fitting_tokens[0]} tokens per rank recompute blocks: "
        f"{resources.recomputed_share(longest_pack):.0%} of the blocks at {longest_pack} tokens."
    ]


def host_memory(estimate: MemoryEstimate, resources: Resources) -> list[str]:
    rank_bytes = estimate.host_bytes(resources)
    purposes = "Offloading and saving" if estimate.trains else "Offloaded and staged weights"
    lines = [f"{purposes} take {rank_bytes / GB:.1f} GB of host memory per rank."]
    agent = estimate.config.agent
    if agent.enabled and estimate.has_engine:
        episodes = live_episodes(estimate)
        lines += [
            f"Up to {episodes.num_episodes} live episodes take another {episodes.host_bytes / GB:.1f} GB "
            "of host memory per engine, with",
            f"  agent.concurrency={agent.concurrency}"
            f" agent.episodes_per_process={agent.episodes_per_process}",
        ]
    return lines


def speed_table(step: StepTime, gpu: Gpu, expectations: Expectations) -> list[str]:
    lines = [
        f"Predicted for {gpu.name}, not measured: counted FLOPs at {gpu.matmul_rate / 1e12:.0f} TFLOP/s, "
        f"counted bytes at {gpu.memory_rate / 1e12:.2g} TB/s.",
    ]
    if expectations.mean_response:
        lines.append(
            f"Responses have {expectations.mean_response} tokens on average, "
            f"with a log-normal spread of {expectations.spread:g}."
        )
    lines.append(f"  {'phase':<16}{'seconds':>10}{'MFU':>8}")
    for name, time in step.phases.items():
        lines.append(f"  {name:<16}{time.seconds:>10.1f}{time.mfu(gpu):>8.0%}")
    lines.append(f"  {'step':<16}{step.seconds:>10.1f}")
    if step.overlaps:
        lines[-1] += "  (the two sides overlap)"
    return lines


def placement_table(candidates: list[Candidate]) -> list[str]:
    """Has one row for each value of `rollout.ranks`, and ends with the recommendation."""
    if not any(candidate.sampling_ranks for candidate in candidates):
        return ["No split of these ranks suits the parallel sizes."]
    step_seconds = {row.sampling_ranks: row.step.seconds for row in candidates if row.step}
    lines = [
        "Colocated against split with a lag, in predicted seconds:",
        _placement_row("rollout.ranks", ["peak GB", "sampling", "training", "step", "speed-up"]),
    ]
    for sampling_ranks, peak_bytes, step in candidates:
        cells = [f"{peak_bytes / GB:.1f}"]
        if step is None:
            cells.append("  does not fit")
        else:
            times = (step.sampling_seconds, step.training_seconds, step.seconds)
            cells += [f"{seconds:.1f}" for seconds in times]
            if 0 in step_seconds:
                cells.append(f"{step_seconds[0] / step.seconds:.2f}")
        lines.append(_placement_row(str(sampling_ranks or "0 (colocated)"), cells))
    return [*lines, _recommendation(step_seconds)]


def _placement_row(name: str, cells: list[str]) -> str:
    return f"  {name:<16}" + "".join(f"{cell:>10}" for cell in cells)


def _recommendation(step_seconds: dict[int, float]) -> str:
    best = recommend(step_seconds)
    if best is None:
        return "None of these fits with these settings."
    if best == 0:
        return f"Recommended: rollout.ranks=0. No split that fits is {MIN_GAIN:g} times as fast."
    settings = f"Recommended: rollout.lag=1 rollout.ranks={best}"
    if 0 not in step_seconds:
        return f"{settings}. These settings do not work on colocated ranks."
    return f"{settings}, which is {step_seconds[0] / step_seconds[best]:.2f} times as fast as colocated."
