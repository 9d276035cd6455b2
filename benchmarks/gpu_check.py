"""Checks the CUDA paths against plain references, then times a GRPO step beside padded transformers.

It needs no network, uses all the machine's GPUs, and SGLang if installed. It exits with 1 if a check fails.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from kit import correctness
from kit.baseline import baseline_steps
from kit.ranks import Failed, on_ranks, run_steps
from kit.synthetic import grpo_config, parameters, save_model, save_prompts

from shardline.config.engines import NAMES, why_missing
from shardline.config.schema import Config
from shardline.plan import gpus
from shardline.plan.anatomy import anatomies
from shardline.plan.estimate import Estimate
from shardline.plan.fitting import choose
from shardline.plan.planner import GB
from shardline.plan.speed import Speed, synthetic_samples
from shardline.runtime import device

STEPS = 3  # the first warms up
TRAINER_BYTES, BASELINE_BYTES = 20, 32  # per parameter, with some room for activations
TARGET_MFU, TARGET_SPEED = 0.5, 2
LARGEST_GAP = 0.1  # between the engine's and the trainer's log-probs, on average
Metrics = dict[str, float]


class Check:
    def __init__(self, small: bool, minutes: float, folder: Path) -> None:
        self.small, self.folder, self.deadline = small, folder, time.monotonic() + 60 * minutes
        self.gpus = torch.cuda.device_count()
        self.ranks = self.gpus or 2
        self.shapes = ["small"] if small else ["Qwen2.5-0.5B", "Qwen2.5-1.5B", "Qwen2.5-7B"]
        self.gpu = gpus.identify(torch.cuda.get_device_name(0) if self.gpus else "H100")
        self.failures: list[str] = []

    def attempt(self, what: str, ranks: int, function: Callable[..., Any], *args: Any) -> list[Any]:
        """The ranks' results, or none: a failure is noted, and the check goes on."""
        try:
            if (left := self.deadline - time.monotonic()) <= 0:
                raise Failed("out of time; raise --minutes")
            return on_ranks(ranks, function, *args, seconds=left)
        except Failed as failure:
            print(f"FAIL {what}: {failure}", flush=True)
            self.failures.append(what)
            return []

    def judge(self, what: str, error: float, bound: float) -> None:
        print(f"{'ok  ' if error <= bound else 'FAIL'} {what}: {error:.2g} (at most {bound:.2g})", flush=True)
        self.failures += [] if error <= bound else [what]

    def model(self, name: str, shape: str, **changes: Any) -> str | None:
        saved = self.attempt(f"making {name}", 1, partial(save_model, **changes), self.folder / name, shape)
        return saved[0] if saved else None

    def correctness(self) -> None:
        """Four layers of real width, the last two with a sliding window."""
        window = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 2}
        if not (path := self.model("short", self.shapes[0], num_hidden_layers=4, **window)):
            return
        names = "attention", "training", "offload", "sampling"
        runs: list[tuple[Any, ...]] = [(1, getattr(correctness, name), path) for name in names]
        if self.ranks > 1:
            runs.append((self.ranks, correctness.training, path, 2 - self.ranks % 2))
        for ranks, check, *args in runs:
            for same in zip(
                *self.attempt(check.__name__, ranks, correctness.findings, check, *args), strict=True
            ):
                self.judge(
                    *max(same, key=lambda finding: (not finding.error <= finding.bound, finding.error))
                )

    def speed(self, shape: str) -> None:
        size = parameters(shape)
        memory = torch.cuda.get_device_properties(0).total_memory if self.gpus else float("inf")
        if size * TRAINER_BYTES > self.ranks * memory:
            print(f"\n{shape} is skipped: it does not fit on {self.ranks} GPU(s).")
            return
        if not (path := self.model(shape, shape)):
            return
        prompts, length = (2, 16) if self.small else (32, 256)  # per rank
        lengths = [length // 2 + length * (i % prompts) // prompts for i in range(prompts * self.ranks)]
        common = {
            "data.train": save_prompts(self.folder / "prompts.jsonl", lengths),
            "rollout.samples_per_prompt": 8,
            "rollout.max_new_tokens": length,
            "rollout.engine": "torch",
        }
        runs = {"shardline": (self.ranks, run_steps, {})}
        for engine, title in NAMES.items():
            if self.gpus and not why_missing(engine, gpu=True):
                runs[f"shardline with {title}"] = (self.ranks, run_steps, {"rollout.engine": engine})
        if size * BASELINE_BYTES <= memory:
            runs["padded transformers"] = (1, baseline_steps, {})
        results, predicted = {}, {}
        for name, (ranks, function, settings) in runs.items():
            own = {"train.prompts_per_step": prompts * ranks, "output.dir": f"{path}/{name}"}
            config = grpo_config(path, common | own | settings)
            if records := self.attempt(f"{shape}, {name}", ranks, function, config, STEPS):
                timed = records[0][1:]
                results[name] = {
                    key: median(step[key] for step in timed) for key in timed[0] if key in timed[-1]
                }
                results[name]["ranks"] = ranks
                if function is run_steps:
                    gap = max(step["training/rollout_logprob_gap/mean"] for step in timed)
                    self.judge(f"{shape}, {name}: engine against trainer", gap, LARGEST_GAP)
                    predicted = prediction(config, ranks, self.gpu, lengths) if self.gpu else {}
        shutil.rmtree(path)
        if "shardline" in results:
            print(f"\n{shape}: per rank, {prompts} prompts of about {length} tokens, 8 responses of {length}")
            print(table(results), flush=True)
            if self.gpu:
                print(f"\nMeasured, and predicted for {self.gpu.name}:")
                for phase, seconds in predicted.items():
                    measured = (f"{name} {each[f'timing_s/{phase}']:.3g} s" for name, each in results.items())
                    print(f"  {phase}: {', '.join(measured)}, predicted {seconds:.3g} s", flush=True)


def prediction(config: Config, ranks: int, gpu: gpus.Gpu, prompt_lengths: list[int]) -> Metrics:
    """Each phase's seconds, by the speed plan."""
    estimate = Estimate(config, anatomies(config), ranks, gpu.memory_gb * GB, device.GPU)
    group = [config.rollout.max_new_tokens] * config.rollout.samples_per_prompt
    samples = synthetic_samples(int(mean(prompt_lengths)), [group] * len(prompt_lengths))
    phases = Speed(estimate, choose(estimate), gpu).phases(samples)
    return {phase: time.seconds for phase, time in phases.items()}


def table(results: dict[str, Metrics]) -> str:
    """MFU counts the arithmetic that the step needs, with each prompt once, for every row alike."""
    ours, baseline = results["shardline"], results.get("padded transformers")
    flops = {
        "gen": ours["flops/reference"],
        "ref": ours["flops/reference"],
        "update_actor": ours["flops/actor"],
    }
    heads = ["Trainer", "Step, s", "Tokens/s per rank", "Sampling", "Reference", "Update", "Peak GiB"]
    rows, verdicts = [heads, ["---"] * len(heads)], []
    for name, metrics in results.items():
        step, seconds = metrics["timing_s/step"], {phase: metrics[f"timing_s/{phase}"] for phase in flops}
        mfu = {phase: flops[phase] / seconds[phase] / ours["matmul_peak"] for phase in flops}
        rate = metrics["perf/total_num_tokens"] / step / metrics["ranks"]
        phases = [f"{seconds[phase]:.2f} s, MFU {mfu[phase]:.1%}" for phase in flops]
        rows.append(
            [name, f"{step:.2f}", f"{rate:,.0f}", *phases, f"{metrics['perf/max_memory_allocated_gb']:.1f}"]
        )
        if metrics is not baseline:
            verdicts.append(f"{name}: update MFU {mfu['update_actor']:.0%} (target {TARGET_MFU:.0%})")
            if baseline:
                speed = baseline["timing_s/step"] / step
                verdicts[-1] += f", {speed:.2f} times the baseline's speed (target {TARGET_SPEED})"
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *verdicts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a small model; without a GPU, two CPU ranks")
    parser.add_argument("--minutes", type=float, default=9.5, help="whatever is left then counts as failed")
    options = parser.parse_args()
    if not options.small and not torch.cuda.is_available():
        parser.error("there is no GPU; --small runs the same script on the CPU")
    with tempfile.TemporaryDirectory() as folder:
        check = Check(options.small, options.minutes, Path(folder))
        device = torch.cuda.get_device_name(0) if check.gpus else "CPU"
        print(f"{check.ranks} rank(s) on {device}, torch {torch.__version__}", flush=True)
        check.correctness()
        for shape in check.shapes:
            check.speed(shape)
    if check.failures:
        sys.exit(f"\nFailed: {'; '.join(check.failures)}")
    print("\nEvery check passed.")


if __name__ == "__main__":
    main()
