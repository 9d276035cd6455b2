"""Keeps the actor as it was at its best validation."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from shardline.checkpoint.export import export_model
from shardline.errors import StepFailed
from shardline.model.sharded import ShardedModel
from shardline.runtime.agreement import run_on_rank0
from shardline.text import did_you_mean

NOTE = "best.json"

log = logging.getLogger(__name__)


def keep_if_best(actor: ShardedModel, name: str, step: int, metrics: Mapping[str, float]) -> None:
    """Collective. The value to beat lies in the folder itself, so it holds through any kill and resume."""
    if name not in metrics:
        raise StepFailed(
            f"output.best is {name!r}, but validation gives only: {', '.join(metrics)}."
            f"{did_you_mean(name, metrics)}"
        )
    folder = Path(actor.config.output.dir) / "best"
    if metrics[name] > run_on_rank0(lambda: _value_to_beat(folder, name)):
        note = json.dumps({"step": step, "metric": name, "value": metrics[name]}, indent=2)
        export_model(actor, folder, {NOTE: note.encode()})
        log.info(f"Step {step} has the best {name} so far, and is kept in {folder}.")


def _value_to_beat(folder: Path, name: str) -> float:
    with suppress(OSError, ValueError, KeyError):
        if (note := json.loads((folder / NOTE).read_bytes()))["metric"] == name:
            return float(note["value"])
    return float("-inf")
