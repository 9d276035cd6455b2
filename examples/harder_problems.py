"""Teaches a small model to add, with a loop that writes longer sums as the score rises.

    torchrun --nproc_per_node=2 examples/harder_problems.py [key.path=value ...] [--restart]

The loop makes up each step's problems and passes them to `run.rollout(rows)`. Its level of difficulty is
saved with every checkpoint, so the same command resumes a stopped run exactly. It does not use the
built-in `data.curriculum`, which chooses among fixed prompts.
"""

import random
import re
import sys
from statistics import fmean

import shardline
from shardline.algorithm import advantages, losses

SETTINGS = [
    "model.path=HuggingFaceTB/SmolLM2-135M",
    "rollout.samples_per_prompt=8",
    "rollout.max_new_tokens=8",
    "algorithm.advantage=grpo",
    "kl.coef=0",
    "actor.lr=2e-5",
    "train.steps=40",
    "train.prompts_per_step=8",
    "output.dir=runs/harder_problems",
]
# The sums get one more digit when the mean score of the last WINDOW_STEPS steps reaches PASS_SCORE.
PASS_SCORE = 0.7
WINDOW_STEPS = 3


class Difficulty:
    """The number of digits in each term, and the latest scores at that level."""

    def __init__(self):
        self.digits = 1
        self.recent_scores = []

    def update(self, score):
        self.recent_scores = [*self.recent_scores, score][-WINDOW_STEPS:]
        if len(self.recent_scores) == WINDOW_STEPS and fmean(self.recent_scores) >= PASS_SCORE:
            self.digits += 1
            self.recent_scores = []

    def state_dict(self):
        return {"digits": self.digits, "recent_scores": self.recent_scores}

    def load_state_dict(self, state):
        self.digits = state["digits"]
        self.recent_scores = state["recent_scores"]


def make_problems(count, digits, seed):
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        first = generator.randrange(10 ** (digits - 1), 10**digits)
        second = generator.randrange(10 ** (digits - 1), 10**digits)
        rows.append({"prompt": f"2 + 2 = 4\n{first} + {second} =", "answer": str(first + second)})
    return rows


def first_number_is_right(solution_str, ground_truth):
    number = re.search(r"\d+", solution_str)
    return float(number is not None and number[0] == ground_truth)


def train(config, reward=first_number_is_right, restart=False):
    difficulty = Difficulty()
    # A run needs data, which it checks at start-up. This loop never samples these rows.
    first_rows = make_problems(config.train.prompts_per_step, digits=1, seed=0)

    with shardline.Run(config, reward, data=first_rows, restart=restart) as run:
        for step in run.steps(state={"difficulty": difficulty}):
            # Seeding by the step gives the same problems on every rank, and after a resume.
            rows = make_problems(config.train.prompts_per_step, difficulty.digits, f"{config.seed} {step}")

            shardline.reshard(run.actor, run.engine)
            run.actor.offload()
            batch = run.rollout(rows)
            run.engine.sleep()

            scores = run.score(batch)
            batch["advantages"] = advantages.grpo(
                scores, batch["groups"], batch["lengths"], divide_by_std=True
            )
            run.actor.onload()
            run.log(run.actor.forward_backward(batch, losses.plain))
            run.log(run.actor.optim_step())

            run.log({"difficulty/digits": difficulty.digits})
            difficulty.update(scores.mean().item())


if __name__ == "__main__":
    overrides = [argument for argument in sys.argv[1:] if argument != "--restart"]
    train(shardline.load_config(None, [*SETTINGS, *overrides]), restart="--restart" in sys.argv)
