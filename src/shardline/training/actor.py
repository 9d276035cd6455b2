"""The actor's updates in one step."""

from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.model.sharded import ShardedModel
from shardline.training.formulas import Formula
from shardline.training.objective import Objective
from shardline.training.sparse import backward_where_moving
from shardline.training.summary import describe_policy
from shardline.training.updates import Metrics, Stepper, mini_batches

EARLY_STOP_MARGIN = 1.5


class ActorUpdates:
    def __init__(self, config: Config, model: ShardedModel, loss: Formula) -> None:
        self.config, self.model, self.loss = config, model, loss
        self.stepper = Stepper(model, config.actor, config.train.max_bad_updates)

    def run(self, batch: Batch, step: int, kl_coef: float) -> Metrics:
        """Leaves the log-probs and entropy from before the first update in the batch."""
        config, model, stepper = self.config, self.model, self.stepper
        if step <= (warmup := config.algorithm.critic_warmup):
            if batch.entropy is None:
                batch.old_log_probs, batch.entropy = model.forward(batch, entropy=True)
            return {"actor/updates": 0}
        stepper.begin(step - warmup, config.train.steps - warmup)
        objective, strayed, seen = Objective(config, self.loss, batch, step, kl_coef), False, Metrics()

        for number, samples in enumerate(mini_batches(batch, config)):
            objective.focus(samples, number, model)
            policy = backward_where_moving(model, objective)
            if batch.old_log_probs is None:  # the step's only update stands in for the old pass
                batch.old_log_probs, batch.entropy = policy
            elif number == 0 and batch.entropy is None:  # the old log-probs are the engine's
                seen = describe_policy(samples, *policy)
            stepper.record(metrics := objective.metrics(policy))
            if strayed := metrics["approx_kl"] > EARLY_STOP_MARGIN * (config.kl.early_stop or float("inf")):
                model.zero_grad()
                break
            if not stepper.apply():
                break

        stepper.record({"early_stop": float(strayed), **objective.clip})
        return seen | stepper.metrics("actor")
