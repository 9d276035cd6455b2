"""Times a GRPO step on each engine, beside a padded transformers loop and the speed plan's prediction."""

import shutil
from dataclasses import dataclass
from functools import partial
from statistics import mean, median

import torch

from kit.baseline import baseline_steps
from kit.checker import Checker
from kit.ranks import run_steps
from kit.report import at_most
from kit.synthetic import grpo_config, parameters, save_model, save_prompts
from shardline.config.schema import Config
from shardline.engine.start import prepare_environment
from shardline.plan import gpus
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate
from shardline.plan.fitting import choose
from shardline.plan.planner import GB
from shardline.plan.speed import Speed, synthetic_samples
from shardline.runtime import device

STEPS = 3  # the first one warms up
SAMPLES_PER_PROMPT = 8
# Bytes per parameter, with some allowance for activations.
TRAINER_BYTES = 20
BASELINE_BYTES = 32
TARGET_MFU = 0.5
TARGET_SPEEDUP = 2
MAX_LOG_PROB_GAP = 0.1  # between the engine and the trainer, on average
BASELINE = "padded transformers"
# The metric that counts each phase's FLOPs. Sampling needs as many as the reference's forward pass.
PHASE_FLOPS = {"gen": "flops/reference", "ref": "flops/reference", "update_actor": "flops/actor"}

Metrics = dict[str, float]


@dataclass(frozen=True)
class Workload:
    model_path: str
    prompts_path: str
    prompt_lengths: list[int]  # for all ranks
    prompts_per_rank: int
    response_length: int

    def config(self, engine: str, ranks: int) -> Config:
        settings = {
            "data.train": self.prompts_path,
            "rollout.engine": engine,
            "rollout.samples_per_prompt": SAMPLES_PER_PROMPT,
            "rollout.max_new_tokens": self.response_length,
            "train.prompts_per_step": self.prompts_per_rank * ranks,
            "output.dir": f"{self.model_path}/{engine}",
        }
        return grpo_config(self.model_path, settings)


@dataclass(frozen=True)
class Timing:
    name: str
    ranks: int
    steps: list[Metrics]  # without the warm-up

    def median(self, metric: str) -> float:
        return median(step[metric] for step in self.steps)


def time_steps(checker: Checker, shape: str, engines: list[str]) -> None:
    """Adds a section to the report. Timings for which there is no memory or time left are skipped."""
    num_parameters = parameters(shape)
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory if checker.num_gpus else float("inf")
    if num_parameters * TRAINER_BYTES > checker.num_ranks * gpu_bytes:
        checker.report.skip(f"timing {shape}", f"it does not fit on {checker.num_ranks} GPU(s)")
        return
    workload = _save_workload(checker, shape)
    if workload is None:
        return

    timings = []
    for engine in engines:
        name = f"shardline with {engine}"
        with checker.isolated(f"{shape}, {name}", optional=True) as log:
            config = workload.config(engine, checker.num_ranks)
            steps = checker.run_on_ranks(log, checker.num_ranks, partial(_trainer_steps, config))
            timings.append(Timing(name, checker.num_ranks, steps[1:]))
            gap = max(step["training/rollout_logprob_gap/mean"] for step in steps[1:])
            checker.report.add(at_most(f"{shape}, {name}: engine against trainer", gap, MAX_LOG_PROB_GAP))

    baseline = None
    if timings and num_parameters * BASELINE_BYTES <= gpu_bytes:
        with checker.isolated(f"{shape}, {BASELINE}", optional=True) as log:
            steps = checker.run_on_ranks(log, 1, partial(baseline_steps, workload.config("torch", 1), STEPS))
            baseline = Timing(BASELINE, 1, steps[1:])

    if timings:
        checker.report.add_section(f"Speed of {shape}", _describe(workload, timings, baseline))
        gpu = gpus.identify(torch.cuda.get_device_name(0) if checker.num_gpus else "H100")
        if gpu:
            comparison = _compare_with_plan(workload, timings, gpu)
            checker.report.add_section(f"{shape} beside the plan for {gpu.name}", comparison)
    shutil.rmtree(workload.model_path)


def _save_workload(checker: Checker, shape: str) -> Workload | None:
    prompts_per_rank = 2 if shape == "small" else 32
    length = 16 if shape == "small" else 256
    # A rank's prompts range from half of `length` to one and a half times it.
    lengths = [length // 2 + length * index // prompts_per_rank for index in range(prompts_per_rank)]
    lengths *= checker.num_ranks
    with checker.isolated(f"timing {shape}", optional=True) as log:
        model_path = checker.run_on_ranks(log, 1, partial(save_model, checker.folder / shape, shape))
        prompts_path = save_prompts(checker.folder / "prompts.jsonl", lengths)
        return Workload(model_path, prompts_path, lengths, prompts_per_rank, length)
    return None


def _trainer_steps(config: Config) -> list[Metrics]:
    prepare_environment(config.rollout)
    return run_steps(config, STEPS)


def _describe(workload: Workload, timings: list[Timing], baseline: Timing | None) -> str:
    """Returns a Markdown table, and how each engine compares with the targets."""

    def mfu(timing: Timing, phase: str) -> float:
        """Every row counts the same FLOPs: those that the step needs, with each prompt computed once."""
        flops = timings[0].median(PHASE_FLOPS[phase])
        return flops / timing.median(f"timing_s/{phase}") / timings[0].median("matmul_peak")

    lines = [
        f"Each rank takes {workload.prompts_per_rank} prompts of about {workload.response_length} tokens, "
        f"with {SAMPLES_PER_PROMPT} responses of {workload.response_length}.",
        "",
        "| Trainer | Step, s | Tokens/s per rank | Sampling | Reference | Update | Peak GiB |",
        "|---|---|---|---|---|---|---|",
    ]
    for timing in [*timings, baseline] if baseline else timings:
        step_seconds = timing.median("timing_s/step")
        tokens_per_second = timing.median("perf/total_num_tokens") / step_seconds / timing.ranks
        cells = [timing.name, f"{step_seconds:.2f}", f"{tokens_per_second:,.0f}"]
        for phase in PHASE_FLOPS:
            cells.append(f"{timing.median(f'timing_s/{phase}'):.2f} s, MFU {mfu(timing, phase):.1%}")
        cells.append(f"{timing.median('perf/max_memory_allocated_gb'):.1f}")
        lines.append(f"| {' | '.join(cells)} |")

    lines.append("")
    for timing in timings:
        verdict = f"- {timing.name}: update MFU {mfu(timing, 'update_actor'):.0%} (target {TARGET_MFU:.0%})"
        if baseline:
            speedup = baseline.median("timing_s/step") / timing.median("timing_s/step")
            verdict += f", {speedup:.2f} times the baseline's speed (target {TARGET_SPEEDUP})"
        lines.append(verdict)
    return "\n".join(lines)


def _compare_with_plan(workload: Workload, timings: list[Timing], gpu: gpus.Gpu) -> str:
    ranks = timings[0].ranks
    config = workload.config("torch", ranks)
    estimate = MemoryEstimate(config, model_sizes(config), ranks, gpu.memory_gb * GB, device.GPU)
    response_lengths = [[workload.response_length] * SAMPLES_PER_PROMPT] * len(workload.prompt_lengths)
    samples = synthetic_samples(int(mean(workload.prompt_lengths)), response_lengths)
    lines = []
    for phase, predicted in Speed(estimate, choose(estimate), gpu).phases(samples).items():
        measured = [f"{timing.name} {timing.median(f'timing_s/{phase}'):.3g} s" for timing in timings]
        lines.append(f"- {phase}: {', '.join(measured)}, predicted {predicted.seconds:.3g} s")
    return "\n".join(lines)
