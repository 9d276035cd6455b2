"""One step of training a reward model on preference pairs."""

from shardline import Run
from shardline.algorithm import supervised


def train_step(run: Run, step: int) -> None:
    batch = run.next_batch()  # Each group is a pair: the chosen answer, then the rejected one.
    for minibatch in batch.minibatches(prompts=run.config.train.prompts_per_update):
        run.log(run.actor.forward_backward(minibatch, supervised.reward_model))
        run.log(run.actor.optim_step())
