"""Whether a run may go on from a checkpoint, and what has changed since."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from shardline.checkpoint import archive
from shardline.config.load import dotted
from shardline.config.schema import Config
from shardline.data.prompts import PromptSet
from shardline.errors import UserError
from shardline.runtime.agreement import differences
from shardline.runtime.supervisor import AFTER_HALT, Halted

WORDING = ("data.format", "data.system", "data.template")  # the fingerprint covers only the rows
LIMITS = {"kl.halt", "train.max_bad_updates"}  # changing only these accepts a halted run as it is
NO_REMEDY = re.compile(
    r"(output|parallel|memory)\.|model\.fused|train\.(steps|data_passes|max_tokens)|kl\.warn"
)
FEW_ROWS, FEW_SHARE = 20, 0.05  # may be mended: whichever is more, but under half

log = logging.getLogger("shardline")


def newest_state(run: Path) -> dict[str, Any] | None:
    """Of the newest checkpoint whose state can be read."""
    for step in archive.saved_steps(run):
        with suppress(archive.Damaged):
            return archive.read_state(archive.checkpoint_path(run, step))
    return None


def run_so_far(run: Path) -> tuple[int, str | None]:
    """The format in which the run in this folder began, and its engine, which is "auto" if unknown."""
    if not (state := newest_state(run)):
        return archive.FORMAT, None
    engine = state.get("engine") or state["config"].get("rollout.engine", "auto")
    return state.get("first_format", state["format"]), engine


def resumable_steps(
    config: Config, prompts: PromptSet, models: Mapping[str, str], code: Mapping[str, str]
) -> list[int]:
    """Newest first. `models` and `code` hold fingerprints."""
    run = Path(config.output.dir)
    steps, state = archive.saved_steps(run), newest_state(run)
    if not state:
        return steps  # resuming names the damage
    changed = differences(dotted(Config()) | state["config"], dotted(config))  # a newer key had its default
    changes = {key: f"{old} -> {new}" for key, (old, new) in changed.items()}
    changes |= {file: "edited" for file, old in state.get("code", {}).items() if code.get(file, old) != old}
    unlike = [f"{role} model" for role, old in state["models"].items() if models.get(role, old) != old]
    if state["data"] != prompts.fingerprint:
        changes["the prompts"], few = _changed_rows(archive.checkpoint_path(run, state["step"]), prompts)
    if any(key.startswith(WORDING) for key in changed) or ("the prompts" in changes and not few):
        unlike.append("set of prompts")
    listing = "".join(f"\n  {key}: {change}" for key, change in changes.items())
    if unlike:
        raise UserError(
            f"{run} holds a run with another {' and '.join(unlike)}. Change output.dir to start "
            f"a new run. What has changed:{listing or ' no setting, so the files.'}"
        )
    if state["halt"]:
        steps = _after_halt(run, steps, state, {key for key in changes if not NO_REMEDY.match(key)})
    if steps and steps[0] > config.train.steps:
        raise UserError(f"{run} is at step {steps[0]}, past train.steps ({config.train.steps}).")
    if listing:
        log.warning("This has changed since step %d:%s", state["step"], listing)
    return steps


def _changed_rows(checkpoint: Path, prompts: PromptSet) -> tuple[str, bool]:
    """What happened to the rows, and whether that is a mending of the same data."""
    if not (checkpoint / archive.ROWS).is_file():
        return "other rows", False
    old, new = np.fromfile(checkpoint / archive.ROWS, "<u4"), prompts.checksums
    if len(old) == len(new):
        added = np.flatnonzero(old != new)
        count, said = len(added), f"{len(added):,} of {len(new):,} rows differ"
    else:
        added, removed = np.flatnonzero(~np.isin(new, old)), np.count_nonzero(~np.isin(old, new))
        count = max(len(added), int(removed), abs(len(old) - len(new)))
        said = f"{len(new):,} rows in place of {len(old):,}, so the rest of this pass has a new order"
    first = f" (first: {prompts.place(added[0])})" if len(added) else ""
    return said + first, count <= max(FEW_ROWS, FEW_SHARE * len(old)) and 2 * count < len(old)


def _after_halt(run: Path, steps: list[int], state: dict[str, Any], remedies: set[str]) -> list[int]:
    if not remedies:
        raise Halted(
            f"{run} halted after step {state['step']} and its settings have not changed. "
            f"{state['halt']}\n{AFTER_HALT}"
        )
    if remedies <= LIMITS:
        return steps
    sound = [step for step in steps if step <= state["good_until"]]
    log.warning(
        "The run had halted. It goes back to step %d, from before the trouble.", max(sound, default=0)
    )
    return sound
