"""The critic's updates in one step."""

from torch import Tensor

from shardline.algorithm.advantages import raw_gae
from shardline.algorithm.losses import value_loss
from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.model.sharded import ShardedModel
from shardline.training.updates import Columns, Metrics, Stepper, Update, mini_batches, token_columns


class CriticUpdates:
    def __init__(self, config: Config, model: ShardedModel) -> None:
        self.config, self.model = config, model
        self.stepper = Stepper(model, config.critic, config.train.max_bad_updates)

    def run(self, batch: Batch, step: int) -> Metrics:
        """Leaves in the batch the values from before the first update, their returns, and GAE unwhitened."""
        self.stepper.begin(step, self.config.train.steps)
        if batch.values is not None:
            self._assign_targets(batch)
        for part in mini_batches(batch, self.config):
            self.stepper.record(self._backward(part))
            if not self.stepper.apply():
                break
        return self.stepper.metrics("critic")

    def _assign_targets(self, batch: Batch) -> None:
        assert batch.values is not None
        batch.advantages = batch.by_chunks(lambda chunk: self._gae(token_columns(chunk), chunk.lengths))
        batch.returns = batch.values + batch.advantages

    def _backward(self, batch: Batch) -> Metrics:
        update = Update(batch, self.config)

        def loss(samples: list[int], values: Tensor) -> Tensor:
            columns = update.micro_batch(samples, values.device)
            if batch.values is None:  # the step's only update stands in for the values pass
                columns["values"] = values.detach()
                columns["returns"] = columns["values"] + self._gae(columns, columns["lengths"])
            return self._terms(values, columns)["vf_loss"]

        values = self.model.backward(batch, loss)
        if batch.values is None:
            batch.values = values
            self._assign_targets(batch)
            update.columns = token_columns(batch)
        return update.average(lambda tokens, columns: self._terms(values[tokens], columns))

    def _terms(self, values: Tensor, columns: Columns) -> Columns:
        clip = self.config.algorithm.value_clip
        losses, figures = value_loss(values, columns["values"], columns["returns"], clip)
        return {"vf_loss": (columns["weights"] * losses).sum(), **figures, "vpred_mean": values}

    def _gae(self, columns: Columns, lengths: Tensor) -> Tensor:
        algorithm = self.config.algorithm
        return raw_gae(columns["rewards"], columns["values"], lengths, algorithm.gamma, algorithm.lam)
