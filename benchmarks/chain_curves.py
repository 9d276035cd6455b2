"""Plots the held-out scores of the recipe chain, from the folder that holds its three runs:

python benchmarks/chain_curves.py runs docs/images/recipe_chain.png
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


@dataclass(frozen=True)
class Panel:
    title: str
    run: str  # The name of the run's folder.
    metrics: dict[str, str]  # By their labels in the legend.
    shows_shares: bool = False


PANELS = [
    Panel("1. SFT: loss", "sft", {"held out": "val/loss", "training": "train/loss"}),
    Panel(
        "2. Reward model: pairs ranked correctly",
        "reward_model",
        {"held out": "val/accuracy", "training": "accuracy"},
        shows_shares=True,
    ),
    Panel(
        "3. PPO: the reward model's score",
        "ppo_reward_model",
        {"held out": "val-aux/default/reward/mean@1", "training": "critic/score/mean"},
    ),
    Panel(
        "3. PPO: replies that pass the rule",
        "ppo_reward_model",
        {"held out": "val-core/default/acc/mean@1", "training": "reward/acc"},
        shows_shares=True,
    ),
]


def draw(panel: Panel, runs: Path, axes: Axes) -> None:
    lines = (runs / panel.run / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    for label, metric in panel.metrics.items():
        logged = [row for row in rows if metric in row]
        if not logged:
            raise SystemExit(f"{runs / panel.run} has not logged {metric}.")
        steps = [row["step"] for row in logged]
        values = [row[metric] for row in logged]
        if label == "held out":
            axes.plot(steps, values, "o-", label=label)
        else:
            axes.plot(steps, values, color="silver", zorder=1, label=label)
    axes.set(title=panel.title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if panel.shows_shares:
        axes.set_ylim(-0.03, 1.03)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder with sft, reward_model and ppo_reward_model")
    parser.add_argument("image", type=Path, help="the file to write")
    options = parser.parse_args()

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    all_axes = figure.subplots(2, 2).flatten()
    for panel, axes in zip(PANELS, all_axes, strict=True):
        draw(panel, options.runs, axes)
    all_axes[0].legend()
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
