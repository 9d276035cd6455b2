"""The teacher of on-policy distillation: one frozen model, or one for each data source."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.config.schema import TeacherConfig
from shardline.data.batch import Batch
from shardline.data.prompts import PromptSet
from shardline.errors import StepFailed, UserError
from shardline.model.extra_outputs import MAX_TOP_K_NUMBERS, TeacherKl, TopK
from shardline.model.offload import Offloader
from shardline.model.sharded import ShardedModel
from shardline.text import did_you_mean, warn_rank0
from shardline.training.step import Metrics, Phases
from shardline.training.summary import mean_or_zero


class TeacherTopK(NamedTuple):
    """What `teacher.top_k` returns."""

    log_probs: Tensor  # [tokens]: the log-probs of the sampled tokens.
    top_ids: Tensor  # [tokens, k]: the most likely ids, in descending order.
    top_log_probs: Tensor  # [tokens, k]: the log-probs of those ids.


class Teacher:
    """`run.teacher`: the frozen model that distillation learns from. All its methods are collective.

    If `teacher.path` names a model for each data source, each sample goes to the model of its source.
    """

    def __init__(
        self,
        models: Sequence[ShardedModel],
        actor: ShardedModel,
        settings: TeacherConfig,
        offloader: Offloader,
        phases: Phases,
    ) -> None:
        self._models = models
        self._actor = actor
        self._settings = settings
        self._offloader = offloader
        self._phases = phases

    @property
    def sharded(self) -> ShardedModel:
        """The first model's shards on this rank. This attribute is not a public interface."""
        return self._models[0]

    def log_probs(self, batch: Batch) -> Tensor:
        """Returns the log-prob of each sampled token at the sampling temperature, without gradients."""
        log_probs = torch.zeros(batch.tokens)
        with self._phases.enter("teacher"):
            for model, samples in self._samples_by_model(batch):
                self._offloader.onload(model)
                if len(samples) == len(batch):
                    return model.forward(batch).log_probs
                log_probs[batch.token_index(samples)] = model.forward(_samples_of(batch, samples)).log_probs
        return log_probs

    def top_k(self, batch: Batch) -> TeacherTopK:
        """Like `log_probs`, and also returns the `teacher.top_k` most likely ids at each token."""
        k = self._settings.top_k
        if not k:
            raise UserError("teacher.top_k(batch) needs the setting teacher.top_k to be above 0.")
        extra = TopK(k, num_ids=self._actor.base.parts.vocab_size)
        max_tokens_per_pass = MAX_TOP_K_NUMBERS // extra.count
        result = TeacherTopK(
            log_probs=torch.zeros(batch.tokens),
            top_ids=torch.zeros(batch.tokens, k, dtype=torch.int32),
            top_log_probs=torch.zeros(batch.tokens, k),
        )
        with self._phases.enter("teacher"):
            for model, samples in self._samples_by_model(batch):
                self._offloader.onload(model)
                for piece in _split_by_tokens(batch, samples, max_tokens_per_pass):
                    output = model.forward(_samples_of(batch, piece), extra=extra)
                    tokens = batch.token_index(piece)
                    result.log_probs[tokens] = output.log_probs
                    result.top_ids[tokens] = output.top_ids
                    result.top_log_probs[tokens] = output.top_log_probs
        return result

    def offload(self) -> None:
        """Moves the models to host memory, if `memory.offload` is on."""
        with self._phases.timer.phase("update_weights"):
            for model in self._models:
                self._offloader.offload(model)

    def onload(self) -> None:
        """Moves the first model to the device. Each of the others follows when its samples are computed."""
        with self._phases.timer.phase("teacher"):
            self._offloader.onload(self._models[0])

    def validation_metrics(self, batch: Batch) -> Metrics:
        """Compares the actor with the teacher, on those of the validation samples that have one."""
        batch = batch.select(
            torch.tensor([self._has_model(sample.prompt.source) for sample in batch.samples])
        )
        if not len(batch):
            return {}
        settings = self._settings
        extra = None
        if settings.top_k:
            teacher_log_probs, top_ids, top_log_probs = self.top_k(batch)
            extra = TeacherKl(top_ids, top_log_probs, settings.min_log_prob, settings.clamp)
        else:
            teacher_log_probs = self.log_probs(batch)
        self._offloader.onload(self._actor)
        output = self._actor.forward(batch, extra=extra)
        metrics = {"val-core/teacher/kl": mean_or_zero(output.log_probs - teacher_log_probs)}
        if extra:
            metrics["val-core/teacher/top_k_kl"] = mean_or_zero(output.teacher_kl)
        return metrics

    def _has_model(self, source: str) -> bool:
        return self._settings.path_for(source) is not None

    def _samples_by_model(self, batch: Batch) -> Iterator[tuple[ShardedModel, list[int]]]:
        """Yields each model that has samples in the batch, with their indices."""
        sources = [sample.prompt.source for sample in batch.samples]
        for sample, source in zip(batch.samples, sources, strict=True):
            if not self._has_model(source):
                raise StepFailed(f"Row {sample.prompt.row}: {_no_teacher(source, self._settings)}")
        paths = [self._settings.path_for(source) for source in sources]
        for model in self._models:
            samples = [index for index, path in enumerate(paths) if path == model.path]
            if samples:
                yield model, samples


def check_sources(settings: TeacherConfig, training: PromptSet, validation: PromptSet) -> None:
    """Refuses a training row that has no teacher. The rows are read only if `teacher.path` is a mapping."""
    if not settings.sources:
        return
    used = set()
    for index, record in enumerate(training.records()):
        if record.source not in settings.sources:
            raise UserError(f"{training.place(index)}: {_no_teacher(record.source, settings)}")
        used.add(record.source)
    unused = [source for source in settings.sources if source not in used]
    if unused:
        warn_rank0(f"teacher.path has a model for {', '.join(unused)}, but data.train has no such rows.")
    num_without = sum(record.source not in settings.sources for record in validation.records())
    if num_without:
        warn_rank0(f"{num_without} validation rows have no teacher, so val-core/teacher/kl leaves them out.")


def _no_teacher(source: str, settings: TeacherConfig) -> str:
    known = ", ".join(settings.sources)
    if not source:
        return f"it has no data source, by which teacher.path picks one of {known}. Check data.source_key."
    hint = did_you_mean(source, settings.sources)
    return f"teacher.path has no model for its data source {source!r}, only for {known}.{hint}"


def _samples_of(batch: Batch, indices: list[int]) -> Batch:
    return Batch([batch.samples[index] for index in indices])


def _split_by_tokens(batch: Batch, samples: list[int], max_tokens: int) -> list[list[int]]:
    """Splits the indices `samples`, in order, into pieces of about `max_tokens` sampled tokens."""
    piece_numbers = batch.lengths[samples].cumsum(0) // max_tokens
    _, sizes = piece_numbers.unique_consecutive(return_counts=True)
    return [piece.tolist() for piece in torch.tensor(samples).split(sizes.tolist())]
