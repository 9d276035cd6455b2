"""Reads each step's metrics, warns of the usual silent failures, and decides when the run must halt."""

import logging
from typing import Any

from shardline.config.quantization import GAP_ALLOWANCE
from shardline.config.schema import Config

logger = logging.getLogger("shardline")

QUIET_STEPS = 50  # The same warning is not repeated within this many steps.
MAX_TRUNCATED_SHARE = 0.5
MIN_ENTROPY_SHARE = 0.2  # Of the first step's entropy.
MAX_LOG_PROB_GAP = 0.05  # Between engine and trainer, as a mean per token.

Metrics = dict[str, float]


class Health:
    """Reviews the metrics of one step after another.

    A user's loop may lack some metrics, and the checks that need them are then skipped.
    """

    def __init__(self, config: Config) -> None:
        self.kl = config.kl
        self.rollout = config.rollout
        self.max_bad_updates = config.train.max_bad_updates
        self.has_teacher = bool(config.teacher.path)
        self.needs_advantages = not config.teacher.top_k  # That kind of teacher acts through the loss.
        self.first_entropy: float | None = None
        # The step since which every step has had a high KL or non-finite gradients. None while all is well.
        self.trouble_since: int | None = None
        self.warned_at: dict[str, int] = {}  # The step at which each kind of warning was last given.

    def good_until(self, step: int) -> int:
        """Returns the last step, up to this one, whose checkpoint dates from before the trouble.

        When old checkpoints are removed, one that is no newer than this step is kept to fall back on.
        """
        if self.trouble_since is None:
            return step
        # A step's metrics describe the weights that the previous step produced, so that one is suspect too.
        return self.trouble_since - 2

    def review(self, step: int, metrics: Metrics) -> str | None:
        """Logs warnings. Returns the reason for which the run must halt, or None."""
        if self.first_entropy is None and metrics.get("actor/entropy", 0) > 0:
            self.first_entropy = metrics["actor/entropy"]
        warnings = self._sample_warnings(metrics) | self._update_warnings(metrics)
        for kind, warning in warnings.items():
            if step - self.warned_at.get(kind, -QUIET_STEPS) >= QUIET_STEPS:
                self.warned_at[kind] = step
                logger.warning("Step %d: %s", step, warning)

        kl = metrics.get("actor/ref_kl", 0.0)
        bad_updates = metrics["training/nonfinite_in_a_row"]
        if bad_updates > 0 or _exceeds(kl, self.kl.warn) or _exceeds(kl, self.kl.halt):
            self.trouble_since = self.trouble_since or step
        else:
            self.trouble_since = None

        if bad_updates >= self.max_bad_updates:
            return (
                f"{bad_updates:.0f} updates in a row had a non-finite gradient and were skipped "
                "(train.max_bad_updates). Lower actor.lr or critic.lr, try model.dtype=float32, and check "
                "the size of the scores and any advantage or loss of your own."
            )
        if _exceeds(kl, self.kl.halt):
            return (
                f"The KL to the reference is {kl:.3g} per token, above kl.halt ({self.kl.halt:g}). Lower "
                "actor.lr or raise kl.coef. If the samples still read well, raise kl.halt."
            )
        return None

    def _sample_warnings(self, metrics: Metrics) -> dict[str, str]:
        warnings = {}
        best_score = metrics.get("critic/score/max")
        # With a teacher, the model learns whatever the scores are.
        if best_score is not None and best_score == metrics["critic/score/min"] and not self.has_teacher:
            warnings["scores"] = (
                f"every response scored {best_score:g}, so the scores teach nothing. Read the run's "
                "samples: the reward may miss the answer, or the task is too hard or too easy."
            )
        elif (
            self.needs_advantages
            and metrics.get("critic/advantages/max") == metrics.get("critic/advantages/min") == 0
        ):
            warnings["groups"] = (
                "the responses to each prompt all scored alike, so every advantage is 0. Raise "
                "rollout.samples_per_prompt or rollout.temperature, or set algorithm.filter_groups=score."
            )
        truncated = metrics.get("response_length/clip_ratio", 0)
        if truncated > MAX_TRUNCATED_SHARE and not self.rollout.ignore_eos:
            warnings["length"] = (
                f"{truncated:.0%} of the responses were cut off at {self.rollout.max_new_tokens} tokens, so "
                "the reward sees unfinished text. Raise rollout.max_new_tokens, or check the chat template."
            )
        entropy = metrics.get("actor/entropy")
        if self.first_entropy and entropy is not None and entropy < MIN_ENTROPY_SHARE * self.first_entropy:
            warnings["entropy"] = (
                f"the entropy has collapsed from {self.first_entropy:.3g} to {entropy:.3g}: the model has "
                "nearly stopped exploring. Lower actor.lr, or raise kl.coef or algorithm.entropy_bonus."
            )
        return warnings

    def _update_warnings(self, metrics: Metrics) -> dict[str, str]:
        warnings = {}
        gap = metrics.get("training/rollout_logprob_gap/mean", 0)
        if gap > MAX_LOG_PROB_GAP + GAP_ALLOWANCE[self.rollout.quantization]:
            advice = (
                "Set algorithm.importance=token, and check rollout.sglang or rollout.vllm for quantization."
            )
            if self.rollout.quantization:
                advice = "Remove rollout.quantization, which may be too coarse for this model."
            warnings["gap"] = (
                f"engine and trainer are drifting apart: their log-probs differ by {gap:.3g} per token. "
                f"{advice}"
            )
        kl = metrics.get("actor/ref_kl", 0.0)
        if _exceeds(kl, self.kl.warn):
            warnings["kl"] = (
                f"the KL to the reference is {kl:.3g} per token, above kl.warn ({self.kl.warn:g}). Read the "
                "run's samples; if they are getting worse, lower actor.lr or raise kl.coef."
            )
        if metrics.get("actor/early_stop"):
            warnings["early stop"] = (
                "the policy moved further than kl.early_stop allows, so the step's remaining updates were "
                "skipped. If actor/early_stop is often 1, lower actor.lr."
            )
        for role in ("actor", "critic"):
            skipped = metrics.get(f"{role}/nonfinite_updates")
            if skipped:
                warnings[role] = f"skipped {skipped:.0f} of the {role}'s updates for a non-finite gradient."
        return warnings

    def state_dict(self) -> dict[str, Any]:
        return {"first_entropy": self.first_entropy, "trouble_since": self.trouble_since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_entropy = state["first_entropy"]
        self.trouble_since = state["trouble_since"]


def _exceeds(kl: float, limit: float | None) -> bool:
    return limit is not None and kl > limit
