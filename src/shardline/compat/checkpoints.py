"""Lets the rest of the code treat a checkpoint of an older format like a current one.

Format 1 differs from format 2 in these ways:

- Its `state.json` has no `first_format`, `engine` or `code` (the fingerprints of the user's source files).
- It has no `rows.crc32`, so it resumes only on unchanged data.
- It tied the output head to the embedding whenever the model's config said so, even if the model's files held
  a separate head.

A run that began in format 1 also keeps that release's way of reading prompts. `first_format` carries this
fact into the run's later checkpoints.
"""

from pathlib import Path
from typing import Any

from shardline.checkpoint import archive


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a `state.json` with the keys that its format lacked filled in."""
    defaults = {
        "first_format": state["format"],
        # Format 1 recorded only the setting, which may be "auto", and not the engine that was chosen.
        "engine": state["config"].get("rollout.engine", "auto"),
        "code": {},
    }
    return defaults | state


def has_row_checksums(checkpoint: Path) -> bool:
    return (checkpoint / archive.ROWS).is_file()


def tied_tensor_name(name: str, head_name: str, embedding_name: str) -> str:
    """Returns the name under which format 1 saved a tensor of an output head that it had tied."""
    return name.replace(head_name, embedding_name)
