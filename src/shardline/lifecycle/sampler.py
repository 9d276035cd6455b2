"""What an RL run asks of the ranks that sample, and how a rank does that work itself."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from shardline.data.batch import Batch
from shardline.data.curriculum import CurriculumStream, StreakUpdate
from shardline.data.image_store import ImageStore
from shardline.data.stream import PromptStream
from shardline.lifecycle.startup import Inputs
from shardline.monitor.timer import PhaseTimer
from shardline.parallel.mesh import Mesh
from shardline.rollout.batch_file import ScoredBatch, image_digests
from shardline.rollout.manager import RolloutManager
from shardline.training.step import Metrics

Tables = Mapping[str, Iterable[Any]]  # Rows from the user's script, by a name for messages.


class BatchOrder(NamedTuple):
    """Asks for a batch that will wait in the queue."""

    step: int  # The step that will train on it.
    version: int  # The engine has the actor's weights after this step.


class Sampler(Protocol):
    """Samples and scores, on this rank's own engine or on the sampling ranks. All methods are collective."""

    works_in_background: bool  # Whether `start_batch` returns before the batch is ready.

    def begin_step(self, completed_steps: int, epoch: int) -> None:
        """Sets the `trainer_state` that reward functions read."""

    def update_curriculum(self, update: StreakUpdate) -> None:
        """Changes the streaks of `data.curriculum` for everything that is sampled from now on."""

    def rollout(self, tables: Tables | None) -> Batch:
        """Samples a batch for the current step: for the next prompts, or for the user's own rows."""

    def score(self, batch: Batch) -> Metrics:
        """Fills the batch's scores unless it has them, and returns the metrics of its rollout."""

    def start_batch(self, order: BatchOrder) -> None:
        """Starts to sample and score the next prompts for a later step."""

    def finish_batch(self) -> ScoredBatch:
        """Waits for the batch that `start_batch` has started."""

    def validate(self) -> tuple[Batch, Metrics]: ...

    def end_step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """Returns the groups that are carried over, as of the last batch that has been finished."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class LocalSampler:
    """The `Sampler` of a rank that has an engine."""

    works_in_background = False

    def __init__(self, inputs: Inputs, rollouts: RolloutManager, stream: PromptStream, timer: PhaseTimer):
        self._inputs = inputs
        self._rollouts = rollouts
        self._stream = stream
        self._timer = timer
        self._started_batch: ScoredBatch | None = None

    def begin_step(self, completed_steps: int, epoch: int) -> None:
        self._inputs.scorer.enter_step(completed_steps, epoch)

    def update_curriculum(self, update: StreakUpdate) -> None:
        assert isinstance(self._stream, CurriculumStream)
        self._stream.apply(update)

    def rollout(self, tables: Tables | None) -> Batch:
        if tables is None:
            return self._rollouts.rollout()
        with self._timer.phase("gen"):
            own_prompts = self._inputs.load_prompts(tuple(tables), tables)
            for reward in self._inputs.scorer.functions:
                reward.function.add_columns(own_prompts.columns)
        return self._rollouts.rollout(own_prompts)

    def score(self, batch: Batch) -> Metrics:
        with self._timer.phase("reward"):
            return self._rollouts.score(batch)

    def start_batch(self, order: BatchOrder) -> None:
        # A reward that follows a schedule must see the step that trains on its scores, as without a lag.
        trainer_state = self._inputs.scorer.trainer_state
        current_step = trainer_state.global_step
        current_epoch = trainer_state.epoch
        self.begin_step(order.step - 1, self._stream.epoch)
        batch = self._rollouts.rollout(version=order.version)
        self._started_batch = self.to_scored_batch(batch, self.score_if_rewarded(batch))
        self.begin_step(current_step, current_epoch)

    def finish_batch(self) -> ScoredBatch:
        scored = self._started_batch
        assert scored is not None
        self._started_batch = None
        return scored

    def score_if_rewarded(self, batch: Batch) -> Metrics:
        """Scores the batch, unless the user's loop has to do that because the run has no rewards.

        A run with `algorithm.advantage=none` needs no reward, so its batches are always scored here.
        """
        inputs = self._inputs
        has_scores = inputs.scorer.rewards or inputs.config.algorithm.advantage == "none"
        return self.score(batch) if has_scores else {}

    def to_scored_batch(self, batch: Batch, metrics: Metrics, from_own_rows: bool = False) -> ScoredBatch:
        """Puts a scored batch into a form that a checkpoint can hold, and that the training ranks can use."""
        for sample in batch.samples:
            if sample.episode:
                sample.episode.environment = None  # This copy was for the rewards, and can hold any object.
        image_files = gather_image_files(
            batch, self._inputs.images, self._inputs.mesh, include_data=from_own_rows
        )
        return ScoredBatch(batch, metrics, self._stream.epoch, image_files)

    def validate(self) -> tuple[Batch, Metrics]:
        return self._rollouts.validate(self._inputs.validation)

    def end_step(self) -> None:
        self._rollouts.end_step()

    def state_dict(self) -> dict[str, Any]:
        return self._rollouts.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rollouts.load_state_dict(state)


def gather_image_files(
    batch: Batch, store: ImageStore | None, mesh: Mesh, include_data: bool
) -> dict[str, bytes]:
    """Returns the files of the batch's images on the first rank, which saves or sends them. Collective.

    Every rank can read the images of the data files, so those are left out unless `include_data` is set.
    """
    if store is None:
        return {}
    digests = {digest for sample in batch.samples for digest in image_digests(sample)}
    wanted = sorted(digest for digest in digests if include_data or not store.is_in_data(digest))
    if not mesh.is_rank0:
        wanted = []
    store.fetch(wanted, mesh)
    return {digest: store.file(digest) for digest in wanted}
