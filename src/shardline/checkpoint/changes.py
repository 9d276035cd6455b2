"""Compares a run with its newest checkpoint, and decides from which steps it may resume.

A run *halts* when it stops itself because one of `HALT_LIMITS` was reached. Its last checkpoint then records
the reason as "halt", and the last step from before the problem as "good_until".
"""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardline.checkpoint import archive
from shardline.compat.checkpoints import has_row_checksums, upgrade_state
from shardline.config.load import to_dotted_dict
from shardline.config.schema import Config
from shardline.data.prompts import PromptSet
from shardline.errors import UserError
from shardline.runtime.agreement import differences
from shardline.runtime.supervisor import HALT_ADVICE, Halted

# Settings that start with one of these change the prompts' text. The data's fingerprint covers only the rows.
PROMPT_SETTINGS = ("data.format", "data.system", "data.template")

# These limits halt a run. If the user changes only them, the run continues from where it halted.
HALT_LIMITS = {"kl.halt", "train.max_bad_updates"}

# Changing these settings cannot fix what made a run halt.
UNRELATED_TO_HALT = re.compile(
    r"(output|parallel|memory)\.|model\.fused|train\.(steps|data_passes|max_tokens)|kl\.warn|rollout\.ranks"
    r"|debug"
)

# A run may resume on edited data if the changed rows are within the larger of these two limits, and are
# fewer than half of all rows.
MAX_CHANGED_ROWS = 20
MAX_CHANGED_SHARE = 0.05

log = logging.getLogger("shardline")


class RunHistory(NamedTuple):
    """What a resumed run must keep from its earlier steps."""

    first_format: int  # the checkpoint format in which the run began
    engine: str | None  # None for a new run, and "auto" if the checkpoint does not say
    data_fingerprint: str | None  # of the training prompts, or None for a new run


NO_HISTORY = RunHistory(archive.FORMAT, engine=None, data_fingerprint=None)  # of a new run


class DataChange(NamedTuple):
    description: str
    is_minor: bool  # so few rows changed that the run may continue


def newest_state(run: Path) -> dict[str, Any] | None:
    """Returns the state of the newest checkpoint whose `state.json` is intact."""
    for step in archive.saved_steps(run):
        with suppress(archive.Damaged):
            return upgrade_state(archive.read_state(archive.checkpoint_path(run, step)))
    return None


def read_run_history(run: Path) -> RunHistory:
    state = newest_state(run)
    if state is None:
        return NO_HISTORY
    return RunHistory(state["first_format"], state["engine"], state["data"])


def resumable_steps(
    config: Config,
    prompts: PromptSet,
    model_fingerprints: Mapping[str, str],
    code_fingerprints: Mapping[str, str],
) -> list[int]:
    """Returns the steps from which the run may resume, newest first, and logs what has changed.

    Raises a UserError if the folder holds a different run, and `Halted` if the run would only halt again.
    """
    run = Path(config.output.dir)
    steps = archive.saved_steps(run)
    state = newest_state(run)
    if state is None:
        return steps  # every checkpoint is damaged, which the attempt to load them will report

    changes = _changed_settings(state, config) | _edited_files(state, code_fingerprints)
    same_prompts = not any(key.startswith(PROMPT_SETTINGS) for key in changes)
    if state["data"] != prompts.fingerprint:
        data_change = _compare_rows(archive.checkpoint_path(run, state["step"]), prompts)
        changes["the prompts"] = data_change.description
        same_prompts = same_prompts and data_change.is_minor
    listing = "".join(f"\n  {key}: {change}" for key, change in changes.items())

    replaced = _replaced_models(state, model_fingerprints)
    if "train.method" in changes:
        replaced.append("method")
    if "model.train_vision" in changes:  # A checkpoint holds the tower only if it is trained.
        replaced.append("set of trained weights")
    if not same_prompts:
        replaced.append("set of prompts")
    if replaced:
        raise UserError(
            f"{run} holds a run with another {' and '.join(replaced)}. To start a new run, add --restart "
            "(restart=True in Python) or change output.dir. "
            f"What has changed:{listing or ' the files of the model, but no setting.'}"
        )
    if state["halt"]:
        steps = _steps_after_halt(run, steps, state, changes)
    if steps and steps[0] > config.train.steps:
        raise UserError(
            f"{run} is at step {steps[0]}, past train.steps ({config.train.steps}). "
            "Raise train.steps, or start a new run with --restart or another output.dir."
        )
    if listing:
        log.warning("This has changed since step %d:%s", state["step"], listing)
    return steps


def _changed_settings(state: dict[str, Any], config: Config) -> dict[str, str]:
    # A setting that is newer than the checkpoint had its default value.
    old_settings = to_dotted_dict(Config()) | state["config"]
    changed = differences(old_settings, to_dotted_dict(config))
    return {key: f"{old} -> {new}" for key, (old, new) in changed.items()}


def _edited_files(state: dict[str, Any], fingerprints: Mapping[str, str]) -> dict[str, str]:
    return dict.fromkeys(_changed_keys(state["code"], fingerprints), "edited")


def _replaced_models(state: dict[str, Any], fingerprints: Mapping[str, str]) -> list[str]:
    return [f"{role} model" for role in _changed_keys(state["models"], fingerprints)]


def _changed_keys(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """A key that was added or removed does not count as changed."""
    return [key for key in old if key in new and new[key] != old[key]]


def _compare_rows(checkpoint: Path, prompts: PromptSet) -> DataChange:
    """Compares the checksums of the data's rows with those in the checkpoint."""
    if not has_row_checksums(checkpoint):
        return DataChange("other rows", is_minor=False)
    old = np.fromfile(checkpoint / archive.ROWS, "<u4")
    new = prompts.checksums

    if len(old) == len(new):
        new_rows = np.flatnonzero(old != new)
        num_changed = len(new_rows)
        description = f"{num_changed:,} of {len(new):,} rows differ"
    else:
        new_rows = np.flatnonzero(~np.isin(new, old))
        num_removed = int(np.count_nonzero(~np.isin(old, new)))
        num_changed = max(len(new_rows), num_removed, abs(len(old) - len(new)))
        description = f"{len(new):,} rows in place of {len(old):,}, so the rest of this pass has a new order"
    if len(new_rows):
        description += f" (first: {prompts.place(new_rows[0])})"

    limit = max(MAX_CHANGED_ROWS, MAX_CHANGED_SHARE * len(old))
    return DataChange(description, is_minor=num_changed <= limit and 2 * num_changed < len(old))


def _steps_after_halt(
    run: Path, steps: list[int], state: dict[str, Any], changes: Mapping[str, str]
) -> list[int]:
    """Returns the steps from which a halted run may resume, given what the user has changed."""
    possible_fixes = {key for key in changes if not UNRELATED_TO_HALT.match(key)}
    if not possible_fixes:
        raise Halted(
            f"{run} halted after step {state['step']} and its settings have not changed. "
            f"{state['halt']}\n{HALT_ADVICE}"
        )
    if possible_fixes <= HALT_LIMITS:
        return steps
    healthy_steps = [step for step in steps if step <= state["good_until"]]
    log.warning(
        "The run had halted, so it goes back to step %d, before the problem began.",
        max(healthy_steps, default=0),
    )
    return healthy_steps
