"""From a scored batch to updated models.

Every rank holds the same batch and gets the same outputs, so nothing here needs a collective of its own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardline.algorithm.kl import adapt_coefficient, estimate_kl
from shardline.algorithm.ragged import discounted_sums, on_last_token, sequence_sums, whiten
from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.errors import StepFailed, UserError
from shardline.model.sharded import ShardedModel
from shardline.plugins import user_traceback
from shardline.training.actor import ActorUpdates
from shardline.training.critic import CriticUpdates
from shardline.training.formulas import load_formulas
from shardline.training.summary import summarize
from shardline.training.updates import Metrics, token_columns, token_mean


class Learner:
    def __init__(self, config: Config, actor: ShardedModel, critic: ShardedModel | None) -> None:
        kl = config.kl
        self.config, self.kl_coef = config, kl.coef
        self.kl_in_reward = config.uses_reference and kl.placement == "reward"
        self.advantage, loss = load_formulas(config)
        self.actor = ActorUpdates(config, actor, loss)
        self.critic = CriticUpdates(config, critic) if critic else None
        self.steppers = {"actor": self.actor.stepper}
        if self.critic:
            self.steppers["critic"] = self.critic.stepper

        # A step's only update computes the same log-probs and values as these passes would.
        self.needs_values = config.updates_per_step > 1
        reads = self.advantage.reads & {"old_log_probs", "entropy"}
        self.needs_old_log_probs = config.needs_old_log_probs or bool(reads)
        if config.algorithm.old_logprobs == "engine" and self.needs_old_log_probs:
            raise UserError(
                f"{self.advantage.title} reads {min(reads)}, so it needs algorithm.old_logprobs=trainer."
            )

    def assign_rewards(self, batch: Batch) -> None:
        assert batch.scores is not None
        if self.config.algorithm.old_logprobs == "engine":
            batch.old_log_probs = batch.sampler_log_probs
        batch.rewards = on_last_token(batch.scores.float(), batch.lengths)
        for index, sample in enumerate(batch.samples):  # a step's reward moves to the end of its own turn
            for token, reward in sample.episode.steps if sample.episode else ():
                rewards = batch.rewards[batch.token_slice(range(index, index + 1))]
                rewards[-1] -= reward
                rewards[token] += reward
        self.totals = batch.scores.float()  # not the rewards' sum, which would make an empty response's 0
        if self.kl_in_reward:
            batch.rewards -= batch.by_chunks(lambda chunk: self.kl_coef * self._kl(chunk))
            self.totals = self.totals - self.kl_coef * self._kl_sums(batch)

    def assign_advantages(self, batch: Batch) -> None:
        algorithm, self.figures = self.config.algorithm, {}
        if algorithm.advantage == "gae":  # the critic has left it there
            assert batch.advantages is not None
            batch.advantages = whiten(batch.advantages)
        elif algorithm.advantage == "reinforce_plus_plus":
            batch.returns = batch.by_chunks(
                lambda chunk: discounted_sums(token_columns(chunk)["rewards"], chunk.lengths, algorithm.gamma)
            )
            batch.advantages = whiten(batch.returns)
        else:
            samples = dict(
                scores=batch.scores, totals=self.totals, groups=batch.groups, lengths=batch.lengths
            )
            samples |= self._parts(batch) if algorithm.advantage == "gdpo" else {}
            try:
                advantages, figures = self.advantage(token_columns(batch) | samples, batch.tokens)
            except Exception as error:
                if self.critic or self.advantage.built_in:  # a critic has been updated by now
                    raise
                failure = f"{self.advantage.title} failed.\n{user_traceback(error)}"
                raise StepFailed(error if isinstance(error, UserError) else failure) from None
            batch.advantages = advantages.detach().float()
            self.figures = {f"actor/{name}": token_mean(figure) for name, figure in figures.items()}
            if batch.returns is None:
                batch.returns = batch.advantages
        if batch.teacher_log_probs is not None and batch.old_log_probs is not None:
            lead = batch.teacher_log_probs - batch.old_log_probs
            self.figures["teacher/kl"] = -token_mean(lead)
            if most := self.config.teacher.clamp:
                lead.clamp_(-most, most)
            batch.advantages = lead.mul_(self.config.teacher.coef).add_(batch.advantages)

    def _parts(self, batch: Batch) -> dict[str, Any]:
        """Each reward's scores and weight. What else is in the totals, such as a penalty, is one more."""
        assert batch.reward_parts is not None and batch.reward_extras is not None
        keys, weights = self.config.algorithm.gdpo_keys, self.config.algorithm.gdpo_weights
        rows, names = (
            (batch.reward_extras, keys) if keys else (batch.reward_parts, tuple(batch.reward_parts[0]))
        )
        if unknown := [name for name in names if not any(name in row for row in rows)]:
            raise StepFailed(f"algorithm.gdpo_keys names {unknown[0]}, which no reward function returned.")
        parts = torch.tensor([[float(row.get(name) or 0) for row in rows] for name in names]).view(
            -1, len(rows)
        )
        if keys:
            return {"parts": parts, "part_weights": torch.tensor(weights or [1.0] * len(keys))}
        given = iter(self.config.reward.weights or ())
        factors = torch.tensor(
            [1.0 if name in ("model", "environment") else next(given, 1.0) for name in names]
        )
        rest = self.totals - factors @ parts
        rest = rest.masked_fill(rest.abs() < 1e-5 * (1 + self.totals.abs()), 0)  # rounding is no reward
        return {"parts": torch.cat([parts, rest[None]]), "part_weights": torch.cat([factors, torch.ones(1)])}

    def finish_step(self, batch: Batch) -> Metrics:
        """Describes the batch, and adapts the KL coefficient now that the step has used it."""
        kl = self.config.kl
        metrics = self.figures | summarize(batch, self.totals, self.config.data.max_prompt_tokens)
        metrics["training/nonfinite_in_a_row"] = max(each.bad_in_a_row for each in self.steppers.values())
        if self.config.uses_reference:
            observed = token_mean((self._kl_sums(batch) / batch.lengths)[batch.lengths > 0])
            metrics["actor/kl_coef"] = self.kl_coef
            if self.kl_in_reward:
                metrics["actor/reward_kl_penalty"] = observed
                metrics["actor/reward_kl_penalty_coeff"] = self.kl_coef
            if kl.target is not None and math.isfinite(observed):
                self.kl_coef = adapt_coefficient(self.kl_coef, observed, kl.target, len(batch), kl.horizon)
        return metrics

    def _kl(self, batch: Batch) -> Tensor:
        assert batch.old_log_probs is not None and batch.ref_log_probs is not None
        return estimate_kl(batch.old_log_probs, batch.ref_log_probs, self.config.kl.chosen_estimator)

    def _kl_sums(self, batch: Batch) -> Tensor:
        chunks = map(batch.select, batch.chunks())
        return torch.cat([sequence_sums(self._kl(chunk), chunk.lengths) for chunk in chunks])

    def state_dict(self) -> dict[str, Any]:
        return {
            "kl_coef": self.kl_coef,
            "configured_kl_coef": self.config.kl.coef,
            "nonfinite_in_a_row": {role: stepper.bad_in_a_row for role, stepper in self.steppers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An adapted coefficient carries on, unless the user has since changed `kl.coef` or fixed it."""
        if self.config.kl.target is not None and state["configured_kl_coef"] == self.config.kl.coef:
            self.kl_coef = state["kl_coef"]
        for role, stepper in self.steppers.items():
            stepper.bad_in_a_row = state["nonfinite_in_a_row"].get(role, 0)
