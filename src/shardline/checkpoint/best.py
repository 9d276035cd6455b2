"""Keeps a copy of the actor from the step with the best validation result."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path

from shardline.checkpoint.export import export_model, gather_adapter_files
from shardline.errors import StepFailed
from shardline.model.sharded import ShardedModel
from shardline.runtime.agreement import run_on_rank0
from shardline.text import did_you_mean

RECORD_FILE = "best.json"

log = logging.getLogger(__name__)


def keep_if_best(actor: ShardedModel, metric: str, step: int, metrics: Mapping[str, float]) -> None:
    """Exports the actor to `best/` if `metric` is better than ever before. All ranks must call this.

    Higher is better, except for a metric whose name ends in "loss" or "kl".

    The value to beat is stored in `best/` itself, and so is the adapter of a run with LoRA. The folder is
    replaced as a whole, so its parts agree after any kill and resume.
    """
    if metric not in metrics:
        raise StepFailed(
            f"output.best is {metric!r}, but validation gives only: {', '.join(metrics)}."
            f"{did_you_mean(metric, metrics)}"
        )
    folder = Path(actor.settings.run_folder) / "best"
    sign = -1 if metric.endswith(("loss", "kl")) else 1
    best_value = run_on_rank0(lambda: _read_best_value(folder, metric))
    if sign * metrics[metric] > (-math.inf if best_value is None else sign * best_value):
        record = {"step": step, "metric": metric, "value": metrics[metric]}
        extra_files = {RECORD_FILE: json.dumps(record, indent=2).encode()}
        if actor.adapter:
            for name, content in gather_adapter_files(actor).items():
                extra_files[f"adapter/{name}"] = content
        export_model(actor, folder, extra_files)
        log.info("Step %d has the best %s so far. Its model is in %s.", step, metric, folder)


def _read_best_value(folder: Path, metric: str) -> float | None:
    """Returns None if the folder has no readable record of this metric."""
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
        if record["metric"] == metric:
            return float(record["value"])
    except (OSError, ValueError, KeyError):
        pass
    return None
