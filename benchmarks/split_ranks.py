"""Compares one training rank and one sampling rank with two colocated ranks, when tools are slow.

A small random Qwen2 is trained with PPO on episodes of 1 to 6 turns. The delay of each call is log-normal, so
a step's slowest episode takes several times as long as its median one. A first run without delays measures
the step of the split's training rank. The delays are then scaled so that, on average, a step's slowest
episode takes as long as that.
"""

import logging
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from kit.ranks import on_ranks
from kit.synthetic import save_model

import shardline

EPISODES_PER_STEP = 16
MAX_TURNS = 6
TOKENS_PER_TURN = 4
WARM_UP_STEPS = 2  # These start the workers and fill the queue, and are not measured.
MEASURED_STEPS = 10
CARRY_OVERS = (0.0, 0.5, 1.0)
SPLIT = {"rollout.lag": 1, "rollout.ranks": 1}

Metrics = dict[str, float]


def unscaled_delays(episode: int) -> list[float]:
    """Returns the delay after each of an episode's turns. After any turn, it goes on with a chance of 0.6."""
    generator = random.Random(episode)
    delays = [generator.lognormvariate(0, 1)]
    while len(delays) < MAX_TURNS and generator.random() < 0.6:
        delays.append(generator.lognormvariate(0, 1))
    return delays


def episode_delays(step: int) -> list[float]:
    """Returns the total delay of each episode of a step, in a run without carry-over."""
    first = (step - 1) * EPISODES_PER_STEP
    return [sum(unscaled_delays(episode)) for episode in range(first, first + EPISODES_PER_STEP)]


class SlowTools:
    def reset(self, episode: int, scale: float) -> None:
        self.delays = [scale * delay for delay in unscaled_delays(episode)]

    def step(self, response: str) -> tuple[str, float, bool]:
        time.sleep(self.delays.pop(0))
        return "theresultofacall", len(response) / 10, not self.delays


def train_on_rank(settings: dict[str, Any], scale: float) -> list[Metrics]:
    torch.set_num_threads(1)
    logging.getLogger("shardline").setLevel(logging.ERROR)
    letters = random.Random(0)
    rows = [
        {"prompt": "".join(letters.choices("abcdefgh", k=24)), "episode": episode, "scale": scale}
        for episode in range(1000)
    ]
    steps: list[Metrics] = []
    shardline.train(
        settings, data=rows, environment=SlowTools, callbacks=[lambda _, metrics: steps.append(metrics)]
    )
    return steps[WARM_UP_STEPS:]


def run(model: str, folder: Path, overrides: dict[str, Any], scale: float, steps: int) -> list[Metrics]:
    settings = {
        "model.path": model,
        "data.shuffle": False,
        "rollout.max_new_tokens": TOKENS_PER_TURN,
        "rollout.ignore_eos": True,
        "agent": {"max_turns": MAX_TURNS, "max_tokens": 256, "episodes_per_process": 64},
        "algorithm.epochs": 2,
        "parallel.shard": 1,  # For so small a model, replicas are the fastest layout.
        "train": {"steps": WARM_UP_STEPS + steps, "prompts_per_step": EPISODES_PER_STEP},
        "output": {"dir": tempfile.mkdtemp(dir=folder), "trackers": []},
    }
    return on_ranks(2, train_on_rank, settings | overrides, scale)[0]


class Sides(NamedTuple):
    """The seconds of each side's own work in a step, without sending weights and batches."""

    trainer: float
    sampler: float


def sides_of(step: Metrics) -> Sides:
    return Sides(
        trainer=step["perf/trainer_busy_s"] - step["timing_s/update_weights"],
        sampler=step["perf/sampler_s/gen"] + step["perf/sampler_s/reward"],
    )


def tokens_per_second(steps: list[Metrics]) -> float:
    tokens = sum(step["response_length/mean"] * EPISODES_PER_STEP for step in steps)
    return tokens / sum(step["timing_s/step"] for step in steps)


def describe_split(steps: list[Metrics]) -> str:
    seconds = fmean(step["timing_s/step"] for step in steps)
    sides = [sides_of(step) for step in steps]
    trainer = fmean(side.trainer for side in sides)
    sampler = fmean(side.sampler for side in sides)
    return (
        f"Training takes {trainer:.2f} s and sampling {sampler:.2f} s. A step takes "
        f"{seconds / fmean(map(max, sides)):.2f} times its own slower side, and "
        f"{seconds / max(trainer, sampler):.2f} times the slower of the two means."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = save_model(folder / "model", "small", num_hidden_layers=2)
        without_delays = run(model, folder, SPLIT, scale=0.0, steps=4)
        trainer_seconds = fmean(sides_of(step).trainer for step in without_delays)
        measured_steps = range(WARM_UP_STEPS + 1, WARM_UP_STEPS + MEASURED_STEPS + 1)
        slowest = fmean(max(episode_delays(step)) for step in measured_steps)
        typical = fmean(median(episode_delays(step)) for step in measured_steps)
        scale = trainer_seconds / slowest
        print(
            f"The split's training rank takes {trainer_seconds:.2f} s a step, and so do the delays of a "
            f"step's slowest episode. Those of its median episode take {scale * typical:.2f} s.",
            flush=True,
        )

        best = {"colocated": 0.0, "split": 0.0}
        for carry_over in CARRY_OVERS:
            for placement, overrides in (("colocated", {}), ("split", SPLIT)):
                overrides = overrides | {"rollout.carry_over": carry_over}
                steps = run(model, folder, overrides, scale, MEASURED_STEPS)
                speed = tokens_per_second(steps)
                best[placement] = max(best[placement], speed)
                seconds = fmean(step["timing_s/step"] for step in steps)
                line = f"{placement}, carry_over={carry_over}: {speed:.0f} tokens/s, {seconds:.2f} s a step."
                print(line, describe_split(steps) if placement == "split" else "", flush=True)
    print(
        f"The best split trains {best['split'] / best['colocated']:.2f} times as fast as the best colocated."
    )


if __name__ == "__main__":
    main()
