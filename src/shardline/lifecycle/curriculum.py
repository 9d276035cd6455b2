"""Tells the stream of `data.curriculum` how each step's groups have scored, and saves what it has learned.

The streaks (see `data/curriculum.py`) change only at the start of a step, by the outcomes of the step before.
Whatever is sampled during a step therefore sees the same streaks, on whichever ranks and whenever it is
sampled. That includes an unfinished batch of `rollout.lag`, which a resume samples before its first step.
"""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.checkpoint import archive
from shardline.checkpoint.saving import Attachments
from shardline.data.batch import Batch
from shardline.data.curriculum import RULES, CurriculumStream, GroupOutcome, Streak, StreakUpdate
from shardline.errors import UserError
from shardline.lifecycle.sampler import Sampler
from shardline.rollout.manager import FIRST_OWN_POSITION
from shardline.training.step import Metrics

log = logging.getLogger(__name__)


class Curriculum:
    """Every training rank has one, and all of them hold the same state."""

    def __init__(self, stream: CurriculumStream, sampler: Sampler, filters_groups: bool) -> None:
        self._stream = stream
        self._sampler = sampler
        self._filters_groups = filters_groups  # The filter then reports all outcomes to the stream itself.
        self._outcomes: list[GroupOutcome] = []  # Of the last step. The streaks do not include them yet.

    def begin_step(self) -> None:
        update = self._stream.update_for(self._stream.filter_outcomes + self._outcomes)
        self._sampler.update_curriculum(update)
        self._outcomes = []

    def end_step(self, batches: Sequence[Batch]) -> Metrics:
        """Notes the outcomes of the step's batches from the stream, and returns the step's metrics."""
        outcomes = []
        uniform_scores = []
        for batch in batches:
            if batch.scores is None:
                raise UserError(
                    "data.curriculum needs the score of every sample from run.rollout(). Set reward.function "
                    'or reward.model, or set batch["scores"] in your loop.'
                )
            scores = batch.scores.tolist()
            for members in batch.group_members():
                distinct_scores = {scores[index] for index in members}
                is_uniform = len(distinct_scores) == 1
                position = batch.samples[members[0]].prompt.position
                outcomes.append(GroupOutcome(position, is_uniform, max(distinct_scores)))
                if is_uniform:
                    uniform_scores.append(scores[members[0]])
        if not self._filters_groups:
            self._outcomes = outcomes

        metrics = _streak_metrics(self._stream.streaks)
        if outcomes:
            metrics["curriculum/uniform_groups"] = len(uniform_scores) / len(outcomes)
        if uniform_scores:
            metrics["curriculum/uniform_score"] = fmean(uniform_scores)
        return metrics

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {
            "outcomes": [list(outcome) for outcome in self._outcomes],
            "best_score": self._stream.best_score,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._outcomes = [GroupOutcome(*outcome) for outcome in state["outcomes"]]
        self._stream.best_score = state["best_score"]

    def attachments(self) -> Attachments:
        """The streaks get a file of their own, because there may be millions."""
        write = partial(Path.write_bytes, data=self._stream.streaks.tobytes())
        return Attachments({archive.CURRICULUM: write}, tensors={})

    def load_attachments(self, folder: Path, reader: archive.Reader) -> None:
        if not (folder / archive.CURRICULUM).exists():
            return  # The run has had no curriculum so far.
        streaks = np.fromfile(folder / archive.CURRICULUM, np.uint8)
        old_checksums = np.fromfile(folder / archive.ROWS, "<u4")
        new_checksums = self._stream.prompts.checksums
        # Restoring the streaks would discard the filter's outcomes, which the next step has yet to apply.
        self._outcomes = self._stream.filter_outcomes + self._outcomes
        if not np.array_equal(old_checksums, new_checksums):
            streaks = _streaks_of_edited_data(streaks, old_checksums, new_checksums)
            self._outcomes = []  # Their positions may now hold other prompts.
        self._sampler.update_curriculum(StreakUpdate(slice(None), streaks, self._stream.best_score))


def is_from_stream(batch: Batch) -> bool:
    """False for a batch of `run.rollout(rows)`."""
    return len(batch) > 0 and batch.samples[0].prompt.position < FIRST_OWN_POSITION


def warn_if_no_prompt_repeats(num_sampled: int, num_prompts: int) -> None:
    if num_sampled <= num_prompts:
        log.warning(
            f"data.curriculum skips a prompt only after it has seen that prompt's scores, but this run "
            f"samples {num_sampled:,} of {num_prompts:,} prompts, so none comes up twice."
        )


def _streak_metrics(streaks: NDArray[np.uint8]) -> Metrics:
    num_reduced = 0
    prompts_per_pass = 0.0
    for streak, rule in RULES.items():
        count = int(np.count_nonzero(streaks == streak.value))
        prompts_per_pass += count / rule.period
        if rule.period > 1:
            num_reduced += count
    return {
        "curriculum/reduced_prompts": num_reduced / len(streaks),
        "curriculum/sampled_share": prompts_per_pass / len(streaks),
    }


def _streaks_of_edited_data(
    streaks: NDArray[np.uint8], old_checksums: NDArray[np.uint32], new_checksums: NDArray[np.uint32]
) -> NDArray[np.uint8]:
    """An unchanged row keeps its streak wherever it has moved, and a new or edited row is unseen."""
    new_streaks = np.full(len(new_checksums), Streak.UNSEEN, np.uint8)
    for streak in np.unique(streaks):
        new_streaks[np.isin(new_checksums, old_checksums[streaks == streak])] = streak
    return new_streaks
