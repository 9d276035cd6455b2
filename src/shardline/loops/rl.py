"""One step of PPO, GRPO and their relatives. The config decides which of its parts run.

    with shardline.Run(config) as run:
        for step in run.steps():
            train_step(run, step)

`run.advantage.inputs` names the columns that the advantage function reads. Those that cost extra work are
computed only if it names them.

A step can have tens of millions of tokens. `batch.by_chunks` computes a per-token column piece by piece, so
that its temporary tensors stay small.
"""

from collections.abc import Iterator

import shardline
from shardline import Batch, Run
from shardline.algorithm import advantages, losses
from shardline.algorithm.kl import estimate_kl
from shardline.algorithm.ragged import discounted_sums

EARLY_STOP_MARGIN = 1.5  # The updates stop when the approximate KL passes this multiple of kl.early_stop.


def train_step(run: Run, step: int) -> Batch:
    config = run.config
    actor = run.actor
    engine = run.engine
    assert engine is not None

    # Sample. Reward functions start in the background as soon as a group has finished.
    shardline.reshard(actor, engine)
    actor.offload()
    batch = run.rollout()
    engine.sleep()

    # Compute the log-probs of the sampled tokens under each model, while the reward functions run. If
    # nothing reads `old_log_probs` before the actor's only update, that update sets the column.
    if run.reference:
        batch["ref_log_probs"] = run.reference.log_probs(batch)
    if run.teacher:
        ask_teacher(run, batch)
    if config.algorithm.old_logprobs == "engine":
        batch["old_log_probs"] = batch["sampler_log_probs"]
    elif "sum_pi_squared" in run.advantage.inputs:  # The optimal token baseline
        batch["old_log_probs"], batch["entropy"], batch["sum_pi_squared"] = actor.token_statistics(batch)
    elif config.needs_old_log_probs or run.advantage.inputs & {"old_log_probs", "entropy"}:
        batch["old_log_probs"], batch["entropy"] = actor.log_probs_and_entropy(batch)

    # Turn the scores into rewards, and the rewards into advantages.
    batch["scores"] = run.score(batch)
    with run.timer("adv"):
        assign_rewards(run, batch)
    if run.critic:
        update_critic(run, batch)
    with run.timer("adv"):
        assign_advantages(run, batch)

    # Update the actor.
    actor.onload()
    if step > config.algorithm.critic_warmup:
        update_actor(run, batch)
    elif "entropy" not in batch:
        # Only the critic learns, so the actor has made no pass in this step. This pass logs the entropy, and
        # the KL metrics read its result.
        batch["old_log_probs"] = actor.log_probs(batch)
    return batch


def ask_teacher(run: Run, batch: Batch) -> None:
    """Sets the teacher's log-probs. With `teacher.top_k`, also sets its k most likely ids at each token."""
    teacher = run.teacher
    assert teacher is not None
    if not run.config.teacher.top_k:
        batch["teacher_log_probs"] = teacher.log_probs(batch)
        return
    result = teacher.top_k(batch)
    batch["teacher_log_probs"] = result.log_probs
    batch["teacher_top_ids"] = result.top_ids
    batch["teacher_top_log_probs"] = result.top_log_probs


def assign_rewards(run: Run, batch: Batch) -> None:
    """Sets `rewards` per token and `totals` per sample: the scores, minus the KL penalty if there is one."""
    batch["rewards"] = batch.token_rewards(batch["scores"])
    batch["totals"] = batch["scores"].float()
    if run.reference and run.config.kl.placement == "reward":
        estimator = run.config.kl.chosen_estimator
        kl = batch.by_chunks(
            lambda chunk: estimate_kl(chunk["old_log_probs"], chunk["ref_log_probs"], estimator)
        )
        batch["totals"] = batch["totals"] - run.kl_coef * batch.sum_per_sample(kl)
        batch["rewards"] -= kl.mul_(run.kl_coef)


def update_critic(run: Run, batch: Batch) -> None:
    """Trains the critic. Sets `values` from before its update, and the `returns` that it is trained on."""
    critic = run.critic
    assert critic is not None
    if run.config.updates_per_step == 1:
        # A single update computes the same values as a separate pass would, so it sets `values` itself.
        run.log(critic.forward_backward(batch, losses.gae_value_loss))
        run.log(critic.optim_step())
        assign_returns(run, batch)
        return

    batch["values"] = critic.values(batch)
    assign_returns(run, batch)
    for minibatch in minibatches(run, batch):
        run.log(critic.forward_backward(minibatch, losses.value_loss))
        run.log(critic.optim_step())
        if critic.diverged:
            break


def assign_returns(run: Run, batch: Batch) -> None:
    """Sets the critic's targets, and keeps the unwhitened GAE so that `advantages.gae` can reuse it."""
    gamma = run.config.algorithm.gamma
    lam = run.config.algorithm.lam
    with run.timer("update_critic"):
        batch["raw_advantages"] = batch.by_chunks(
            lambda chunk: advantages.raw_gae(chunk["rewards"], chunk["values"], chunk["lengths"], gamma, lam)
        )
        batch["returns"] = batch["values"] + batch["raw_advantages"]


def assign_advantages(run: Run, batch: Batch) -> None:
    """Applies `algorithm.advantage`. Adds the teacher's term, unless `teacher.top_k` puts it in the loss."""
    algorithm = run.config.algorithm
    gamma = algorithm.gamma
    if algorithm.importance != "none" and "importance_weights" in run.advantage.inputs:
        # These are for the optimal token baseline. The actor computes the weights of the loss by itself.
        batch["importance_weights"], _ = losses.importance_weights(
            batch["old_log_probs"] - batch["sampler_log_probs"],
            batch["lengths"],
            algorithm.importance,
            algorithm.importance_cap,
            algorithm.importance_floor,
        )
    if not run.critic and "returns" in run.advantage.inputs:  # REINFORCE++
        batch["returns"] = batch.by_chunks(
            lambda chunk: discounted_sums(chunk["rewards"], chunk["lengths"], gamma)
        )
    batch["advantages"] = run.advantage(batch)
    if "raw_advantages" in batch:
        del batch["raw_advantages"]  # Frees its memory before the actor's update.
    if "returns" not in batch:
        batch["returns"] = batch["advantages"]  # Without a critic, verl logs the advantages as returns.
    if run.teacher and not run.config.teacher.top_k:
        teacher = run.config.teacher
        batch["advantages"] = advantages.with_teacher(
            batch["advantages"],
            batch["old_log_probs"],
            batch["teacher_log_probs"],
            teacher.coef,
            teacher.clamp,
        )


def update_actor(run: Run, batch: Batch) -> None:
    """Makes one update per mini-batch, until the policy has moved further than `kl.early_stop` allows."""
    actor = run.actor
    max_kl = EARLY_STOP_MARGIN * (run.config.kl.early_stop or float("inf"))
    stopped_early = False
    for minibatch in minibatches(run, batch):
        metrics = actor.forward_backward(minibatch)  # Without a second argument, it uses algorithm.loss.
        run.log(metrics)
        if metrics["actor/approx_kl"] > max_kl:
            actor.zero_grad()
            stopped_early = True
            break
        run.log(actor.optim_step())
        if actor.diverged:
            break
    run.log({"actor/early_stop": float(stopped_early)})


def minibatches(run: Run, batch: Batch) -> Iterator[Batch]:
    for _ in range(run.config.algorithm.epochs):
        yield from batch.minibatches(prompts=run.config.train.prompts_per_update)
