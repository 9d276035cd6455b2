"""Shows a run's progress on standard error."""

import os
import sys
from contextlib import ExitStack
from typing import TextIO

from tqdm import tqdm

# By their label in the bar.
SHOWN_METRICS = {"score": "critic/score/mean", "kl": "actor/ref_kl", "loss": "train/loss"}
VALIDATION_PREFIXES = ("val-core/", "val/")  # Of RL, and of the supervised methods.
MAX_AUXILIARY_RESULTS = 12  # A run with many data sources would otherwise fill the screen.


class ProgressBar:
    """Draws one progress bar on a terminal. A log file gets one plain line per step instead."""

    def __init__(self, completed_steps: int, total_steps: int | None) -> None:
        self._cleanup = ExitStack()
        self._on_terminal = sys.stderr.isatty()
        stream: TextIO
        if self._on_terminal:
            stream = sys.stderr
            prefix = "step {n}/{total} {bar} "
        else:
            # tqdm still estimates the time and formats the line, but `update` prints it.
            stream = self._cleanup.enter_context(open(os.devnull, "w"))  # noqa: SIM115
            prefix = "step {n}/{total}: "
        self._bar = tqdm(
            initial=completed_steps,
            total=total_steps,
            file=stream,
            bar_format=prefix + "{elapsed} spent, {remaining} left{postfix}",
            dynamic_ncols=self._on_terminal,
            mininterval=0,
            miniters=1,
        )
        self._cleanup.callback(self._bar.close)

    def update(self, step: int, metrics: dict[str, float]) -> None:
        """Prints the step's validation results, if it has any, and advances the bar."""
        results = _validation_results(metrics)
        if results:
            tqdm.write("\n  ".join([f"Validation at step {step}:", *results]), file=sys.stderr)
        if step == 0:
            self._bar.reset()  # The first validation must not count toward the estimated time left.
            return

        readings = [
            f"{label} {metrics[name]:.3f}" for label, name in SHOWN_METRICS.items() if name in metrics
        ]
        self._bar.set_postfix_str(", ".join(readings), refresh=False)
        self._bar.update(step - self._bar.n)
        if not self._on_terminal:
            print(self._bar, file=sys.stderr)

    def close(self) -> None:
        self._cleanup.close()


def _validation_results(metrics: dict[str, float]) -> list[str]:
    """Returns the core metrics, followed by the other means and by the counts that are not 0."""
    core = [name for name in metrics if name.startswith(VALIDATION_PREFIXES)]
    auxiliary = [
        name
        for name, value in metrics.items()
        if name.startswith("val-aux/") and not name.endswith(("/min", "/max")) and (value or "/mean" in name)
    ]
    lines = [f"{name} {metrics[name]:.3f}" for name in core + auxiliary[:MAX_AUXILIARY_RESULTS]]
    if len(auxiliary) > MAX_AUXILIARY_RESULTS:
        lines.append(f"and {len(auxiliary) - MAX_AUXILIARY_RESULTS} more in metrics.jsonl")
    return lines
