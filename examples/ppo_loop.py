"""KL-penalized PPO with a critic, as a loop that you can copy and change.

    torchrun --nproc_per_node=2 examples/ppo_loop.py [config.yaml] [key.path=value ...] [--restart]

Every rank runs this script and holds the same batch. With ppo.yaml it trains exactly as the built-in loop
does, on any parallel layout, and the same command resumes a stopped run.
"""

import sys

import shardline
from shardline.algorithm import advantages, losses
from shardline.algorithm.ragged import whiten


def train(config, restart=False):
    with shardline.Run(config, restart=restart) as run:
        actor, critic, reference, engine = run.actor, run.critic, run.reference, run.engine
        gamma = run.config.algorithm.gamma
        lam = run.config.algorithm.lam

        for _ in run.steps():  # This resumes, logs, validates, saves and finally exports the actor.
            # Sample: the engine gets the actor's weights, and then has the device to itself.
            shardline.reshard(actor, engine)
            actor.offload()
            batch = run.rollout()
            engine.sleep()

            # Evaluate the sampled tokens. Each of these columns has one number per token.
            batch["ref_log_probs"] = reference.log_probs(batch)
            batch["old_log_probs"] = actor.log_probs(batch)
            batch["values"] = critic.values(batch)

            # A response's score goes on its last token, and every token pays for its KL to the reference.
            kl = batch["old_log_probs"] - batch["ref_log_probs"]
            rewards = batch.token_rewards(run.score(batch)) - run.kl_coef * kl
            gae = advantages.raw_gae(rewards, batch["values"], batch["lengths"], gamma, lam)
            batch["returns"] = batch["values"] + gae
            batch["advantages"] = whiten(gae)

            # Update. A loss gets the columns and the settings that its parameters name.
            for model, loss in ((critic, losses.value_loss), (actor, losses.ppo)):
                model.onload()
                for _ in range(run.config.algorithm.epochs):
                    for minibatch in batch.minibatches(prompts=run.config.train.prompts_per_update):
                        run.log(model.forward_backward(minibatch, loss))
                        run.log(model.optim_step())


if __name__ == "__main__":
    arguments = [argument for argument in sys.argv[1:] if argument != "--restart"]
    files = [argument for argument in arguments if "=" not in argument]
    overrides = [argument for argument in arguments if "=" in argument]
    train(shardline.load_config(files or "ppo.yaml", overrides), restart="--restart" in sys.argv)
