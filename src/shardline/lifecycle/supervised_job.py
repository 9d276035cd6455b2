"""Starts the components of a run that trains on rows of its data: SFT, DPO or a reward model."""

from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects
from shardline.data.batch import Batch
from shardline.errors import UserError
from shardline.lifecycle.job import TrainingJob
from shardline.runtime.supervisor import Supervisor
from shardline.training.step import Metrics


class SupervisedJob(TrainingJob):
    def __init__(self, config: Config, user_objects: UserObjects, supervisor: Supervisor) -> None:
        raise UserError(f"train.method={config.train.method} cannot be trained yet.")

    def next_batch(self) -> Batch:
        raise NotImplementedError

    def summarize_step(self, batch: Batch) -> Metrics:
        raise NotImplementedError

    def validate(self) -> tuple[None, Metrics]:
        raise NotImplementedError
