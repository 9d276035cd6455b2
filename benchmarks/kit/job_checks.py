"""Checks of whole jobs, started with torchrun and ended by a normal shutdown, as a user's are.

Starting an engine is slow, so two jobs cover everything. The first trains a LoRA adapter on episodes with
carry-over. The second resumes a copy of that run from its middle checkpoint, and must repeat its samples.
"""

import json
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import yaml
from safetensors.torch import load_file

from kit.checker import Checker
from kit.ranks import Failed
from kit.report import Finding, at_least, at_most

KIT = Path(__file__).resolve().parent
TRAIN_SCRIPT = KIT.parents[1] / "train.py"
STEPS = 4
RESUME_AFTER = 2  # the step whose checkpoint the second job starts from
MAX_TURNS = 4
# An engine that missed an adapter with this KL would be off by about 0.25 in the mean log-prob.
MIN_KL = 0.05
MAX_LOG_PROB_GAP = 0.05
# In bfloat16, a draw near a tie can depend on what else is in the engine's batch.
MIN_REPEATED_SHARE_ON_GPU = 0.5


def check_jobs(checker: Checker, model_path: str, engine: str) -> None:
    folder = checker.folder / f"{engine}-jobs"
    folder.mkdir()
    config = _write_config(folder, model_path, engine, checker.num_ranks)
    unbroken = folder / "unbroken"
    resumed = folder / "resumed"

    with checker.isolated(f"{engine}, job") as log:
        status = run_job(checker, config, unbroken, log)
        checker.report.add(Finding(f"{engine}, job: exit status", status == 0, str(status)))
        for finding in _check_run(unbroken, f"{engine}, job"):
            checker.report.add(finding)

    with checker.isolated(f"{engine}, resume") as log:
        _copy_until_checkpoint(unbroken, resumed)
        status = run_job(checker, config, resumed, log)
        checker.report.add(Finding(f"{engine}, resume: exit status", status == 0, str(status)))
        for finding in _check_resumed_run(resumed, unbroken, f"{engine}, resume", checker.num_gpus > 0):
            checker.report.add(finding)


def _write_config(folder: Path, model_path: str, engine: str, num_ranks: int) -> Path:
    words = ["cat", "dog", "bird", "fish", "horse"]
    rows = [{"prompt": words[row % len(words)], "turns": 1 + row % MAX_TURNS} for row in range(64)]
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "model": {"path": model_path},
        "data": {"train": str(prompts), "max_prompt_tokens": 16, "shuffle": False},
        "rollout": {
            "engine": engine,
            "samples_per_prompt": 4,
            "max_new_tokens": 6,
            "temperature": _logit_spread(model_path),  # so that the limits suit models of any width
            "max_sequences": 32,
            "ignore_eos": True,
            "carry_over": 0.5,
        },
        "agent": {"environment": f"{KIT / 'vowel_game.py'}:VowelGame", "max_tokens": 96},
        "algorithm": {"advantage": "grpo"},
        "kl": {"placement": "loss"},
        "actor": {"lr": 1e-2, "lora": {"rank": 8}},
        "train": {"steps": STEPS, "prompts_per_step": max(4, num_ranks)},
        "output": {"save_every": RESUME_AFTER, "samples": "all"},
    }
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def _logit_spread(model_path: str) -> float:
    """Returns the standard deviation of a random model's logits."""
    model = json.loads((Path(model_path) / "config.json").read_text())
    return model["initializer_range"] * model["hidden_size"] ** 0.5


def run_job(checker: Checker, config: Path, run: Path, log: Path) -> int:
    """Returns torchrun's exit status."""
    seconds = checker.time_limit()
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={checker.num_ranks}"]
    torchrun += ["--master_addr=127.0.0.1", f"--master_port={_free_port()}"]
    command = [*torchrun, str(TRAIN_SCRIPT), "--config", str(config), f"output.dir={run}"]
    with open(log, "a") as output:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        return int(process.wait(seconds))
    except psutil.TimeoutExpired:
        raise Failed(f"not finished after {seconds:.0f} s") from None
    finally:
        _kill_with_descendants(process)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _kill_with_descendants(process: psutil.Process) -> None:
    """torchrun puts each rank in a session of its own, so killing a process group would miss them."""
    if not process.is_running():
        return
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _copy_until_checkpoint(run: Path, copy: Path) -> None:
    """Makes the folder that the run would have left if it had been killed before its last checkpoint."""
    if not (run / "checkpoints" / f"step-{RESUME_AFTER:06d}").exists():
        raise Failed("the first job left no checkpoint to resume from")
    last_outputs = shutil.ignore_patterns(f"step-{STEPS:06d}", "model", "adapter")
    shutil.copytree(run, copy, ignore=last_outputs)


def _check_run(run: Path, name: str) -> Iterator[Finding]:
    steps = read_lines(run / "metrics.jsonl")

    def highest(metric: str) -> float:
        return max(step[metric] for step in steps)

    yield at_least(f"{name}: steps", len(steps), STEPS)
    yield at_least(f"{name}: turns of the longest episode", highest("num_turns/max"), MAX_TURNS)
    yield at_least(f"{name}: carried-over tokens in a step", highest("rollout/stale_tokens"), 1)
    yield at_least(f"{name}: KL by which LoRA moved the policy", highest("actor/ref_kl"), MIN_KL)
    gap = highest("training/rollout_logprob_gap/mean")
    yield at_most(f"{name}: engine against trainer", gap, MAX_LOG_PROB_GAP)
    adapter = load_file(run / "adapter" / "adapter_model.safetensors")
    num_faulty = sum(not (tensor.any() and tensor.isfinite().all()) for tensor in adapter.values())
    yield at_most(f"{name}: zero or non-finite tensors in the exported adapter", num_faulty, 0)


def _check_resumed_run(resumed: Path, unbroken: Path, name: str, on_gpu: bool) -> Iterator[Finding]:
    resumed_steps = read_lines(resumed / "metrics.jsonl")
    unbroken_steps = read_lines(unbroken / "metrics.jsonl")
    # The metrics include timings, so a step that ran again differs from its first run.
    rerun = [step["step"] for step in resumed_steps if step not in unbroken_steps]
    expected = list(range(RESUME_AFTER + 1, STEPS + 1))
    yield Finding(f"{name}: steps that ran", rerun == expected, f"{rerun} (expected {expected})")

    # On a GPU only the first step compares, because one changed sample changes the weights of the next.
    repeated = []
    for step in expected[:1] if on_gpu else expected:
        pairs = zip(_read_samples(resumed, step), _read_samples(unbroken, step), strict=True)
        repeated += [sample == original for sample, original in pairs]
    min_share = MIN_REPEATED_SHARE_ON_GPU if on_gpu else 1
    yield at_least(f"{name}: share of episodes that repeat the unbroken run's", fmean(repeated), min_share)


def _read_samples(run: Path, step: int) -> list[tuple[int, list[int]]]:
    samples = read_lines(run / "samples" / f"step-{step:06d}.jsonl")
    return [(sample["row"], sample["response_ids"]) for sample in samples]


def read_lines(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        raise Failed(f"the job wrote no {path.name}")
    return [json.loads(line) for line in path.read_text().splitlines()]
