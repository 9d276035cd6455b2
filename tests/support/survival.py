"""A run with every kind of state in play, and ways to disturb and compare it."""

import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardline import Run, trainer
from shardline.checkpoint import archive
from shardline.loops import rl
from support.runs import board, read_metrics, read_samples, tiny_config

STATEFUL = {
    "train.steps": 6,
    "train.prompts_per_step": 6,  # so that steps straddle the passes over the prompts
    "train.prompts_per_update": 3,
    "kl.target": 0.005,
    "kl.horizon": 24,
    "actor.warmup": 2,
    "actor.schedule": "cosine",
    "output.save_every": 1,
}
SAMPLE_FIELDS = ("row", "sample", "response_ids", "response_mask", "score")


def stateful_config(model, folder, overrides=None):
    return tiny_config(model, folder, {**STATEFUL, **(overrides or {})})


def killed_in_step_three(loop, config):
    """Runs `loop(config)`, and kills the rank once step 3 has its batch and step 2 is saved."""
    method_name = "next_batch" if config.is_supervised else "rollout"
    get_batch = getattr(Run, method_name)

    def get_batch_then_die(run):
        batch = get_batch(run)
        if run._job.completed_steps == 2:
            run._job.checkpoints.wait()
            run._job.roll_call.check()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    setattr(Run, method_name, get_batch_then_die)
    loop(config)


def train_disturbed(config, step, disturb):
    """Calls `disturb(run)` on each rank as `step` begins."""
    undisturbed = rl.train_step

    def disturbed(run, number):
        if number == step:
            disturb(run)
        return undisturbed(run, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rl, "train_step", disturbed)
        trainer.train(config)


def train_until(config, step):
    """Is asked to stop in the middle of `step`."""
    with pytest.raises(SystemExit) as leaving:
        train_disturbed(config, step, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
    assert leaving.value.code == 0


def saved_tensors(checkpoint):
    reader = archive.Reader(checkpoint)
    tensors = {
        key: torch.empty(kind.size, dtype=kind.properties.dtype) for key, kind in reader.tensors.items()
    }
    reader.load(tensors)
    return tensors


def names(run):
    return sorted(path.name for path in (Path(run) / "checkpoints").iterdir())


def final_weights(run):
    files = sorted(Path(run, "model").glob("*.safetensors"))
    assert files, f"{run} has no final model"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def training_metrics(line):
    """The metrics that must not depend on the layout, the machine or a resume."""
    return {
        name: value
        for name, value in line.items()
        if not name.startswith(("timing_s/", "perf/", "val-", "rollout/idle")) and "/router/" not in name
    }


def assert_same_run(run, unbroken, tolerance=0.0):
    """Compares the samples, every metric of training and the final weights. Each step must appear once."""
    samples, expected_samples = (
        [[[sample.get(key) for key in SAMPLE_FIELDS] for sample in step] for step in read_samples(folder)]
        for folder in (run, unbroken)
    )
    assert samples == expected_samples and samples and all(samples)

    lines, expected_lines = (
        [line for line in read_metrics(folder) if line["step"]] for folder in (run, unbroken)
    )
    steps = list(range(1, len(samples) + 1))
    assert [line["step"] for line in lines] == steps
    for line, expected in zip(lines, expected_lines, strict=True):
        close = pytest.approx(training_metrics(expected), rel=tolerance, abs=tolerance)
        assert training_metrics(line) == close, line["step"]
    if Path(run, "tensorboard").exists():
        assert [step for step, _ in board(run, "critic/score/mean")] == steps

    # Adam turns a rounding error in a gradient near zero into a step as large as any other. So a few weights
    # may differ, but all of them together must agree.
    weights, expected_weights = final_weights(run), final_weights(unbroken)
    assert weights.keys() == expected_weights.keys()
    flat, expected_flat = (
        torch.cat([each[name].flatten() for name in weights]) for each in (weights, expected_weights)
    )
    assert (flat - expected_flat).norm() <= tolerance * expected_flat.norm()
