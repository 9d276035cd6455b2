"""The slow way to the learner's updates: plain transformers, a sequence at a time, nothing skipped."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from shardline.algorithm import advantages, covariance, losses
from shardline.algorithm.kl import estimate_kl


def _trained(sample):
    return slice(None) if sample.loss_mask is None else sample.loss_mask


class PlainLearner:
    """Keeps the gradient and the loss of each update, by role."""

    def __init__(self, config):
        self.config, self.algorithm = config, config.algorithm
        self.actor = AutoModelForCausalLM.from_pretrained(config.model.path).eval()
        self.critic = AutoModelForCausalLM.from_pretrained(config.model.path).eval()
        del self.critic.lm_head
        self.critic.score = nn.Linear(self.actor.config.hidden_size, 1)
        nn.init.zeros_(self.critic.score.weight)
        nn.init.zeros_(self.critic.score.bias)
        self.optimizers = {
            role: torch.optim.AdamW(getattr(self, role).parameters(), lr=getattr(config, role).lr)
            for role in ("actor", "critic")
        }
        self.gradients, self.losses = {"actor": [], "critic": []}, {"actor": [], "critic": []}

    def states(self, model, batch):
        for sample in batch.samples:
            ids = torch.tensor([[*sample.prompt.ids, *sample.ids]])
            yield model.model(ids).last_hidden_state[0, len(sample.prompt.ids) - 1 : -1][_trained(sample)]

    def policy(self, batch):
        every = self.actor.lm_head(torch.cat(list(self.states(self.actor, batch)))).log_softmax(-1)
        tokens = [int(token) for sample in batch.samples for token in sample.ids[_trained(sample)]]
        return every[range(len(tokens)), tokens], -(every.exp() * every).sum(-1)

    def values(self, batch):
        return self.critic.score(torch.cat(list(self.states(self.critic, batch))))[:, 0]

    def aggregate(self, tokens, batch):
        rows = [row for row in tokens.split(batch.lengths.tolist()) if len(row)]
        return {
            "token-mean": tokens.mean(),
            "seq-mean-token-sum": tokens.sum() / len(rows),
            "seq-mean-token-mean": sum(row.mean() for row in rows) / len(rows),
            "seq-mean-token-sum-norm": tokens.sum() / len(rows) / self.config.rollout.max_new_tokens,
        }[self.algorithm.aggregation]

    def step(self, batch):
        self.prepare(batch)
        groups = list(dict.fromkeys(batch.groups.tolist()))
        size = self.config.train.prompts_per_update or len(groups)
        for start in list(range(0, len(groups), size)) * self.algorithm.epochs:
            chosen = groups[start : start + size]
            part = batch.select([i for i, group in enumerate(batch.groups.tolist()) if group in chosen])
            if self.config.uses_critic:
                tokens, _ = losses.value_loss(
                    self.values(part), part.values, part.returns, self.algorithm.value_clip
                )
                self.update("critic", self.aggregate(tokens, part))
            self.update("actor", *self.actor_loss(part))

    @torch.no_grad()
    def prepare(self, batch):
        algorithm, kl, lengths = self.algorithm, self.config.kl, batch.lengths
        batch.old_log_probs, batch.entropy = self.policy(batch)
        batch.values = self.values(batch)
        rewards = -kl.coef * (kl.placement == "reward") * (batch.old_log_probs - batch.ref_log_probs)
        rows = rewards.split(lengths.tolist())
        totals = batch.scores + torch.stack([row.sum() for row in rows])
        for row, score in zip(rows, batch.scores, strict=True):
            row[-1:] += score
        for_gae = rewards, batch.values, lengths, algorithm.gamma, algorithm.lam
        batch.returns = batch.values + advantages.raw_gae(*for_gae)
        batch.advantages = {
            "gae": advantages.gae(*for_gae),
            "grpo": advantages.grpo(totals, batch.groups, lengths, algorithm.divide_by_std),
            "rloo": advantages.rloo(totals, batch.groups, lengths),
            "reinforce_plus_plus": advantages.reinforce_plus_plus(rewards, lengths, algorithm.gamma),
        }[algorithm.advantage]
        _, self.importance_mean = self.importance(batch)

    def importance(self, batch):
        log_ratios, algorithm = batch.old_log_probs - batch.sampler_log_probs, self.algorithm
        return losses.importance_weights(
            log_ratios, batch.lengths, algorithm.importance, algorithm.importance_cap
        )

    def actor_loss(self, batch):
        algorithm, kl = self.algorithm, self.config.kl
        new, entropy = self.policy(batch)
        common, clips = (
            (new, batch.old_log_probs, batch.advantages),
            (algorithm.clip_low, algorithm.clip_high),
        )
        if algorithm.loss == "ppo":
            tokens, _ = losses.ppo(*common, *clips, algorithm.dual_clip)
        elif algorithm.loss == "gspo":
            tokens, _ = losses.gspo(*common, batch.lengths, *clips)
        elif algorithm.loss == "kl_cov":
            picked = covariance.pick_kl_cov(new, batch.advantages, algorithm.cov_ratio)
            moved = (new - batch.old_log_probs).abs() > 1e-5  # rounding alone gives the penalty no direction
            tokens, _ = losses.kl_cov(*common, picked & moved, algorithm.kl_cov_coef)
        else:
            bounds = algorithm.cov_ratio, algorithm.clip_cov_min, algorithm.clip_cov_max
            picked = covariance.pick_clip_cov(*common, torch.zeros_like(new), *clips, *bounds)
            tokens, _ = losses.clip_cov(*common, picked, *clips)
        if algorithm.importance != "none":
            tokens = (
                tokens
                * self.importance(batch)[0]
                / (self.importance_mean if algorithm.importance_normalize else 1)
            )
        others = kl.coef * (kl.placement == "loss") * estimate_kl(new, batch.ref_log_probs, "k3")
        return self.aggregate(tokens, batch), self.aggregate(
            others - algorithm.entropy_bonus * entropy, batch
        )

    def update(self, role, loss, others=0):
        model = getattr(self, role)
        model.zero_grad()
        (loss + others).backward()
        self.gradients[role].append({name: weight.grad.clone() for name, weight in model.named_parameters()})
        self.losses[role].append(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), getattr(self.config, role).max_grad_norm)
        self.optimizers[role].step()
