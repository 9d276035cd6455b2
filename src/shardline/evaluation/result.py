"""What `shardline.evaluate` returns. It imports no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. It is the same on all ranks."""

    metrics: dict[str, float]  # The validation metrics, and their standard errors under `<name>/stderr`.
    # Every response, as in `samples.jsonl`. The supervised methods sample nothing, so their list is empty.
    samples: list[dict[str, Any]] = field(repr=False)
    folder: Path  # Where the metrics and the responses are saved.
