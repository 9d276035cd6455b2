"""One step of supervised fine-tuning."""

from shardline import Run
from shardline.algorithm import supervised


def train_step(run: Run, step: int) -> None:
    batch = run.next_batch()
    for minibatch in batch.minibatches(prompts=run.config.train.prompts_per_update):
        run.log(run.actor.forward_backward(minibatch, supervised.sft))
        run.log(run.actor.optim_step())
