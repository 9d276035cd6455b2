"""Watches each step's metrics, warns of the usual silent failures, and says when the run must stop."""

import logging
from typing import Any

from shardline.config.schema import Config

logger = logging.getLogger("shardline")

QUIET_STEPS = 50  # before the same warning is given again
CUT_OFF_SHARE = 0.5
ENTROPY_SHARE = 0.2  # of the first step's
LOG_PROB_GAP = 0.05  # mean per token


class Health:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.first_entropy: float | None = None
        self.trouble_since: int | None = None
        self.warned_at: dict[str, int] = {}

    def good_until(self, step: int) -> int:
        """The last step, up to this one, whose checkpoint comes from before the trouble."""
        # A step's metrics describe the weights that the step before it left behind.
        return step if self.trouble_since is None else self.trouble_since - 2

    def review(self, step: int, metrics: dict[str, float]) -> str | None:
        """Why the run must stop, if it must."""
        if self.first_entropy is None and metrics["actor/entropy"] > 0:
            self.first_entropy = metrics["actor/entropy"]
        for kind, warning in self._warnings(metrics).items():
            if step - self.warned_at.get(kind, -QUIET_STEPS) >= QUIET_STEPS:
                self.warned_at[kind] = step
                logger.warning("Step %d: %s", step, warning)

        limits, kl = self.config.kl, metrics.get("actor/ref_kl", 0.0)
        bad = metrics["training/nonfinite_in_a_row"]
        troubled = bad > 0 or _above(kl, limits.warn) or _above(kl, limits.halt)
        self.trouble_since = (self.trouble_since or step) if troubled else None
        if bad >= self.config.train.max_bad_updates:
            return (
                f"{bad:.0f} updates in a row had a non-finite gradient and were skipped "
                "(train.max_bad_updates). Lower actor.lr or critic.lr, try model.dtype=float32, and check "
                "the size of the scores and any advantage or loss of your own."
            )
        if _above(kl, limits.halt):
            return (
                f"The KL to the reference is {kl:.3g} per token, above kl.halt ({limits.halt:g}). Lower "
                "actor.lr or raise kl.coef. If the samples still read well, raise kl.halt."
            )
        return None

    def _warnings(self, metrics: dict[str, float]) -> dict[str, str]:
        rollout, found = self.config.rollout, {}
        taught = self.config.teacher.path  # a teacher teaches whatever the scores are
        if metrics["critic/score/max"] == metrics["critic/score/min"] and not taught:
            found["scores"] = (
                f"every response scored {metrics['critic/score/max']:g}, so the scores teach nothing. Read "
                "the run's samples: the reward may miss the answer, or the task is too hard or too easy."
            )
        elif metrics.get("critic/advantages/max") == metrics.get("critic/advantages/min") == 0:
            found["groups"] = (
                "the responses to each prompt all scored alike, so every advantage is 0. Raise "
                "rollout.samples_per_prompt or rollout.temperature, or set algorithm.filter_groups=score."
            )
        if (share := metrics["response_length/clip_ratio"]) > CUT_OFF_SHARE and not rollout.ignore_eos:
            found["length"] = (
                f"{share:.0%} of the responses were cut off at {rollout.max_new_tokens} tokens, so the "
                "reward sees unfinished text. Raise rollout.max_new_tokens, or check the chat template."
            )
        if self.first_entropy and (entropy := metrics["actor/entropy"]) < ENTROPY_SHARE * self.first_entropy:
            found["entropy"] = (
                f"the entropy has collapsed from {self.first_entropy:.3g} to {entropy:.3g}: the model has "
                "nearly stopped exploring. Lower actor.lr, or raise kl.coef or algorithm.entropy_bonus."
            )
        if (gap := metrics["training/rollout_logprob_gap/mean"]) > LOG_PROB_GAP:
            found["gap"] = (
                f"engine and trainer are drifting apart: their log-probs differ by {gap:.3g} per token. "
                "Set algorithm.importance=token, and check rollout.sglang or rollout.vllm for quantisation."
            )
        if _above(kl := metrics.get("actor/ref_kl", 0.0), limit := self.config.kl.warn):
            found["kl"] = (
                f"the KL to the reference is {kl:.3g} per token, above kl.warn ({limit:g}). Read the "
                "run's samples; if they are getting worse, lower actor.lr or raise kl.coef."
            )
        if metrics.get("actor/early_stop"):
            found["early stop"] = (
                "the policy moved further than kl.early_stop allows, so the step's remaining updates were "
                "skipped. If actor/early_stop is often 1, lower actor.lr."
            )
        for role in ("actor", "critic"):
            if count := metrics.get(f"{role}/nonfinite_updates"):
                found[role] = f"skipped {count:.0f} of the {role}'s updates for a non-finite gradient."
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"first_entropy": self.first_entropy, "trouble_since": self.trouble_since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_entropy, self.trouble_since = state["first_entropy"], state["trouble_since"]


def _above(kl: float, limit: float | None) -> bool:
    return limit is not None and kl > limit
