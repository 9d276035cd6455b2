"""One step of direct preference optimization."""

from shardline import Run
from shardline.algorithm import supervised


def train_step(run: Run, step: int) -> None:
    assert run.reference is not None
    batch = run.next_batch()  # Each group is a pair: the chosen answer, then the rejected one.
    batch["ref_log_probs"] = run.reference.log_probs(batch)
    for minibatch in batch.minibatches(prompts=run.config.train.prompts_per_update):
        run.log(run.actor.forward_backward(minibatch, supervised.dpo))
        run.log(run.actor.optim_step())
