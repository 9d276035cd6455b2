"""`rollout.lag`: the batches that have been sampled and scored for later steps.

Version k is the actor's weights after step k. In step n, version n - 1 samples the batch of step n + lag.
With a lag of 2:

    step   samples the batches of steps   with version   trains on a batch from version   then queued
    1      1, 2 and 3                     0              0                                2, 3
    2      4                              1              0                                3, 4
    3      5                              2              0                                4, 5
    4      6                              3              1                                5, 6

This order is the same whether the new batch is sampled before the step's update or, on other ranks, during
it. A checkpoint holds the queue, and the last steps fill it too, so a run can always be continued exactly.

A batch is *unfinished* from the moment that the sampling ranks start it until the training ranks receive it.
The sampling ranks can fail or be stopped in that time, after the step has updated the actor. Only the
previous weights can then sample the batch again. A copy of those is therefore kept for every unfinished
batch, and goes into the checkpoint if the batch never arrives.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline.checkpoint import archive
from shardline.checkpoint.saving import Attachments, FileWriters
from shardline.data.batch import Batch
from shardline.data.stream import PromptStream
from shardline.lifecycle.sampler import BatchOrder, Sampler
from shardline.model.sharded import ShardedModel
from shardline.parallel.shards import local
from shardline.rollout.batch_file import ScoredBatch, read_batches, write_batches
from shardline.rollout.versions import VERSIONS_COLUMN, staleness_metrics
from shardline.training.step import Metrics

WEIGHTS_PREFIX = "sampling/"  # Of the names under which a checkpoint holds an unfinished batch's weights.

log = logging.getLogger(__name__)


class UnfinishedBatch(NamedTuple):
    order: BatchOrder
    weights: dict[str, Tensor]  # A host copy of this rank's shards of what training changes in the actor.


class RolloutQueue:
    """Every training rank holds the whole queue. Its methods are collective."""

    def __init__(self, lag: int, sampler: Sampler, actor: ShardedModel, stream: PromptStream) -> None:
        self.lag = lag
        self.batches: deque[ScoredBatch] = deque()
        self.unfinished: UnfinishedBatch | None = None
        self._sampler = sampler
        self._actor = actor
        self._stream = stream
        self._num_saved_batches = 0  # In the checkpoint that is being loaded.

    @property
    def is_in_use(self) -> bool:
        """A run that is resumed without a lag still trains on the batches of its checkpoint."""
        return self.lag > 0 or bool(self.batches)

    def take(self, step: int) -> ScoredBatch:
        """Returns the step's batch, and starts a later one. The engine must have the previous step's weights.

        If the run has been resumed with a smaller lag, it samples nothing until the queue is short enough.
        """
        while len(self.batches) <= self.lag:  # The step's own batch, and `lag` more.
            order = BatchOrder(step + len(self.batches), version=step - 1)
            self._sampler.start_batch(order)
            if self._sampler.works_in_background and len(self.batches) == self.lag:
                self.unfinished = UnfinishedBatch(order, _copy_weights(self._actor))
                break
            self.batches.append(self._sampler.finish_batch())
        return self.batches.popleft()

    def collect(self) -> None:
        """Waits for the batch that is being sampled, if there is one, and queues it."""
        if self.unfinished:
            self.batches.append(self._sampler.finish_batch())
            self.unfinished = None

    @contextmanager
    def weights_of_unfinished_batch(self) -> Iterator[BatchOrder]:
        """Gives the actor the weights with which a resumed run must sample its unfinished batch."""
        assert self.unfinished is not None
        log.info("Sampling the batch of step %d again, which was not finished.", self.unfinished.order.step)
        current_weights = _copy_weights(self._actor)
        _set_weights(self._actor, self.unfinished.weights)
        try:
            yield self.unfinished.order
        finally:
            _set_weights(self._actor, current_weights)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        order = self.unfinished.order._asdict() if self.unfinished else None
        return {"batches": len(self.batches), "unfinished": order}

    def attachments(self) -> Attachments:
        files: FileWriters = {}
        if self.batches:
            files[archive.QUEUE] = partial(write_batches, list(self.batches))
        return Attachments(files, self._named_weights())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._num_saved_batches = state["batches"]
        # After a resume with a smaller lag, the unfinished batch's prompts simply come later.
        if state["unfinished"] and state["batches"] < self.lag:
            buffers = _copy_weights(self._actor)  # `load_attachments` reads the saved weights into them.
            self.unfinished = UnfinishedBatch(BatchOrder(**state["unfinished"]), buffers)

    def load_attachments(self, folder: Path, reader: archive.Reader) -> None:
        if self._num_saved_batches:
            self.batches = deque(read_batches(folder / archive.QUEUE, self._stream.at))
        if self.unfinished:
            reader.load(self._named_weights())

    def _named_weights(self) -> dict[str, Tensor]:
        weights = self.unfinished.weights if self.unfinished else {}
        return {WEIGHTS_PREFIX + name: tensor for name, tensor in weights.items()}


def for_training(scored: ScoredBatch, current_version: int) -> tuple[Batch, Metrics]:
    """Returns a queued batch with its stale tokens marked, and its metrics.

    The batch is a copy, because the last checkpoint's snapshot still refers to the original.
    """
    batch = Batch(list(scored.batch.samples))
    for name, (values, per) in scored.batch.columns.items():
        batch.add(name, values.clone() if isinstance(values, Tensor) else list(values), per)
    batch.off_policy_mask = batch[VERSIONS_COLUMN] < current_version
    metrics = scored.metrics | staleness_metrics(batch, current_version)
    metrics["rollout/stale_tokens"] = int(batch["off_policy_mask"].sum())
    return batch, metrics


def _copy_weights(actor: ShardedModel) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in actor.trainable_tensors().items()}


@torch.no_grad()
def _set_weights(actor: ShardedModel, weights: dict[str, Tensor]) -> None:
    for name, tensor in actor.trainable_tensors().items():
        local(tensor).copy_(local(weights[name]))
