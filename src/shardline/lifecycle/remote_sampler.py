"""The sampling ranks of `rollout.ranks`, as a training rank sees them."""

import logging
import time
from collections import Counter
from typing import Any

from shardline.data.batch import Batch
from shardline.data.curriculum import CurriculumStream, StreakUpdate
from shardline.data.image_store import ImageStore
from shardline.data.stream import PromptStream
from shardline.lifecycle.sampler import BatchOrder, Tables, gather_image_files
from shardline.monitor.timer import GIB, PhaseTimer
from shardline.parallel.shards import Shard
from shardline.rollout.batch_file import ScoredBatch
from shardline.split import messages
from shardline.split.link import TrainerLink
from shardline.split.weights import WeightSender
from shardline.training.step import Metrics

log = logging.getLogger("shardline")


class RemoteSampler:
    """Implements `Sampler` by sending commands, and stands in for the engine in a reshard.

    `stream` only follows the sampling ranks' own stream, so that a checkpoint has its position.
    """

    works_in_background = True

    def __init__(
        self,
        link: TrainerLink,
        timer: PhaseTimer,
        stream: PromptStream,
        images: ImageStore | None,
        bucket_bytes: int,
    ) -> None:
        self._link = link
        self._timer = timer
        self._mesh = timer.mesh
        self._stream = stream
        self._images = images
        self._weight_sender = WeightSender(link.job, bucket_bytes)
        self._in_flight: dict[str, Any] = {}
        self._completed_steps = 0
        self._epoch = 0
        self._streak_updates: list[StreakUpdate] = []  # They travel with the next command.
        self._is_sampling_ahead = False  # Whether the reply to `start_batch` has yet to be received.
        self._batch_ahead: ScoredBatch | None = None  # That reply, until `finish_batch` returns it.
        self._rollout_metrics: dict[Batch, Metrics] = {}  # For the batches that `score` has not seen.
        # These three cover the time since the last call of `metrics`.
        self._wait_seconds = 0.0
        self._sampler_seconds: Counter[str] = Counter()
        self._sampler_peak_bytes = 0.0

    # The engine

    def update_weights(self, shards: list[Shard]) -> int:
        """Sends the weights. The bytes that the sampling ranks receive come with their next reply."""
        self._send(messages.ReceiveWeights())
        self._weight_sender.send(shards)
        return 0

    def sleep(self) -> None:
        """The engines have their devices to themselves, and stay awake."""

    # The sampler

    def begin_step(self, completed_steps: int, epoch: int) -> None:
        self._completed_steps = completed_steps
        self._epoch = epoch

    def update_curriculum(self, update: StreakUpdate) -> None:
        assert isinstance(self._stream, CurriculumStream)
        self._stream.apply(update)
        self._streak_updates.append(update)

    def rollout(self, tables: Tables | None) -> Batch:
        if tables is not None:  # Rows may come from a generator, which cannot be pickled.
            tables = {name: list(rows) for name, rows in tables.items()}
        scored = self._request_batch(messages.Sample(tables))
        self._rollout_metrics[scored.batch] = scored.metrics
        return scored.batch

    def score(self, batch: Batch) -> Metrics:
        if batch in self._rollout_metrics:
            return self._rollout_metrics.pop(batch)
        if batch.scores is not None:
            return {}
        unscored = Batch(batch.samples)
        image_files = gather_image_files(unscored, self._images, self._mesh, include_data=True)
        scored = self._request_batch(messages.Score(ScoredBatch(unscored, {}, self._epoch, image_files)))
        batch.columns.update(scored.batch.columns)
        return scored.metrics

    def start_batch(self, order: BatchOrder) -> None:
        self._send(messages.SampleAhead(order.step, order.version))
        self._is_sampling_ahead = True

    def finish_batch(self) -> ScoredBatch:
        self._wait_until_idle()
        scored = self._batch_ahead
        assert scored is not None
        self._batch_ahead = None
        return scored

    def validate(self) -> tuple[Batch, Metrics]:
        scored = self._request_batch(messages.Validate())
        return scored.batch, scored.metrics

    def end_step(self) -> None:
        self._rollout_metrics.clear()

    def state_dict(self) -> dict[str, Any]:
        return self._in_flight

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The stream must have been restored before."""
        self._send(messages.Restore(messages.SamplerState(self._stream.state_dict(), state)))
        self.receive_at_start_up()

    def metrics(self, step_seconds: float) -> Metrics:
        """Returns how long each side has worked and waited since the last call. Collective."""
        wait_seconds = sum(self._mesh.all_gather_object(self._wait_seconds)) / self._mesh.size
        sampler_seconds = sum(self._sampler_seconds.values())
        metrics = {
            "perf/trainer_busy_s": max(0.0, step_seconds - wait_seconds),
            "perf/trainer_wait_s": wait_seconds,
            "perf/sampler_busy_s": sampler_seconds,
            "perf/sampler_wait_s": max(0.0, step_seconds - sampler_seconds),
            "perf/sampler_max_memory_allocated_gb": self._sampler_peak_bytes / GIB,
        }
        metrics |= {f"perf/sampler_s/{phase}": seconds for phase, seconds in self._sampler_seconds.items()}
        self._wait_seconds = 0.0
        self._sampler_seconds = Counter()
        self._sampler_peak_bytes = 0.0
        return metrics

    # Commands and replies

    def receive_at_start_up(self) -> Any:
        """Waits for the next reply, and returns its result. The time counts toward no step."""
        return self._accept(receive_reply(self._link))

    def _receive(self) -> Any:
        start = time.perf_counter()
        with self._timer.phase("wait_for_rollout"):
            reply = receive_reply(self._link)
        self._wait_seconds += time.perf_counter() - start
        if reply.usage:
            self._sampler_seconds.update(reply.usage.seconds)
            self._sampler_peak_bytes = max(self._sampler_peak_bytes, reply.usage.peak_bytes)
            self._timer.count("perf/reshard_bytes", reply.usage.reshard_bytes)
        return self._accept(reply)

    def _accept(self, reply: messages.Reply) -> Any:
        if reply.state:
            self._stream.load_state_dict(reply.state.stream)
            self._in_flight = reply.state.in_flight
        return reply.result

    def _send(self, task: messages.Task) -> None:
        self._wait_until_idle()
        self._link.send(messages.Command(task, self._completed_steps, self._epoch, self._streak_updates))
        self._streak_updates = []

    def _wait_until_idle(self) -> None:
        if self._is_sampling_ahead:
            self._batch_ahead = self._receive()
            self._is_sampling_ahead = False

    def _request_batch(self, task: messages.Task) -> ScoredBatch:
        self._send(task)
        scored: ScoredBatch = self._receive()
        if self._images:
            scored.add_images_to(self._images)
        return scored


def receive_reply(link: TrainerLink) -> messages.Reply:
    """Waits for the next reply, and logs what the sampling ranks had to say."""
    reply: messages.Reply = link.receive()
    for line in reply.log:
        log.log(line.level, "%s", line.text)
    return reply
