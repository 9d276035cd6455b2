"""Chooses the samples that are worth keeping, and writes them to the run's `samples/` folder.

A step writes up to four files, such as `step-000007.jsonl`, with one line per sample:

    step-        the samples whose rows come first in the dataset, to compare prompts across epochs
    range-       five samples from the lowest score to the highest
    failed-      failed episodes, which the other files would include only by chance
    validation-  all samples of a validation

In a run with vision, a line lists the digests of its images, and `images/` has small copies of those in the
first three kinds of file.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardline.config.schema import OutputConfig
from shardline.data.batch import Batch
from shardline.data.image_store import ImageStore
from shardline.data.samples import Sample
from shardline.monitor.jsonl import Line, evenly_spaced, store_lines
from shardline.parallel.mesh import Mesh

FILE_KINDS = ("step", "range", "failed", "validation")


class SampleWriter:
    """Writes the files under `samples/`."""

    def __init__(self, output: OutputConfig, tokenizer: Any, keep_special_tokens: bool) -> None:
        self.folder = Path(output.dir) / "samples"
        self.max_samples = None if output.samples == "all" else output.samples
        self.tokenizer = tokenizer
        self.keep_special_tokens = keep_special_tokens
        self.folder.mkdir(parents=True, exist_ok=True)

    def discard_after(self, step: int) -> None:
        """Deletes the files of later steps. Files that the user has put in the folder stay."""
        for path in self.folder.glob("*-*.jsonl"):
            kind, _, number = path.stem.partition("-")
            if kind in FILE_KINDS and number.isdecimal() and int(number) > step:
                path.unlink()

    def write_training(self, step: int, batch: Batch) -> list[Line]:
        """Writes a selection of the step's samples, and returns the lines of the `step-` file."""
        chosen = choose_samples(batch, self.max_samples)
        lines = {kind: self._write(kind, step, batch, indices) for kind, indices in chosen.items()}
        return lines["step"]

    def write_validation(self, step: int, batch: Batch) -> None:
        self._write("validation", step, batch, range(len(batch)))

    def _write(self, kind: str, step: int, batch: Batch, indices: Iterable[int]) -> list[Line]:
        lines = sample_lines(batch, indices, self.tokenizer, self.keep_special_tokens)
        if lines:
            store_lines(self.folder / f"{kind}-{step:06d}.jsonl", "w", lines)
        return lines


def sample_lines(
    batch: Batch, indices: Iterable[int], tokenizer: Any, keep_special_tokens: bool
) -> list[Line]:
    """Returns these samples of the batch as the lines of a samples file."""
    scores = _scores(batch)
    lines = []
    for index in indices:
        visible_ids = batch.samples[index].visible_ids
        response = tokenizer.decode(visible_ids, skip_special_tokens=not keep_special_tokens)
        lines.append(_line(batch, scores, index, response))
    return lines


def _line(batch: Batch, scores: Tensor | None, index: int, response: str) -> Line:
    sample = batch.samples[index]
    line = {
        "row": sample.prompt.row,
        "sample": sample.index,
        "prompt": sample.prompt.text,
        "response": response,
        "prompt_ids": sample.prompt.ids.tolist(),
        "response_ids": sample.ids.tolist(),
        "score": None if scores is None else scores[index].item(),
        "finished": sample.finish_reason == "stop",
        "extras": batch.reward_extras[index] if batch.reward_extras else {},
    }
    if "policy_versions" in batch:
        tokens = batch.token_slice(range(index, index + 1))
        line["policy_versions"] = batch["policy_versions"][tokens].tolist()
    if sample.prompt.images:
        line["images"] = [image.digest for image in sample.prompt.images]
    if sample.images:
        line["response_images"] = [image.digest for image in sample.images]
    if batch.reward_parts and len(batch.reward_parts[index]) > 1:
        line["rewards"] = batch.reward_parts[index]
    return line | _episode_fields(sample) | _failure_fields(sample)


def choose_samples(batch: Batch, max_samples: int | None) -> dict[str, list[int]]:
    """Returns the indices of the samples for each of a training step's files."""
    samples = batch.samples
    by_row = sorted(range(len(batch)), key=lambda i: (samples[i].prompt.row, samples[i].index))
    chosen = {"step": by_row[:max_samples]}

    scores = _scores(batch)
    if 0 < len(chosen["step"]) < len(batch) and scores is not None:
        chosen["range"] = evenly_spaced(scores.argsort(stable=True).tolist())

    failed = [index for index in by_row if _failure_fields(samples[index])]
    # Exceptions come first, because they point to bugs.
    failed.sort(key=lambda index: not _failure_fields(samples[index])["raised"])
    return chosen | {"failed": failed[:max_samples]}


def gather_sample_images(output: OutputConfig, batch: Batch, store: ImageStore, mesh: Mesh) -> set[str]:
    """Brings rank 0 the images of the samples that it writes, and returns their digests. Collective."""
    chosen = choose_samples(batch, None if output.samples == "all" else output.samples)
    samples = [batch.samples[index] for indices in chosen.values() for index in indices]
    digests = {image.digest for sample in samples for image in (*sample.prompt.images, *sample.images)}
    store.fetch(digests if mesh.is_rank0 else (), mesh)
    return digests


def _scores(batch: Batch) -> Tensor | None:
    """Returns the scores as a tensor. A user's loop may have set them as a list, or not at all."""
    scores = batch.get("scores")
    if isinstance(scores, list):
        return torch.tensor(scores, dtype=torch.float64)
    return scores


def _episode_fields(sample: Sample) -> Line:
    if sample.episode is None or sample.loss_mask is None:
        return {}
    fields: Line = {
        "response_mask": sample.loss_mask.astype(int).tolist(),
        "messages": sample.episode.messages,
    }
    if sample.forks:
        fields["forks"] = [list(fork) for fork in sample.forks]
    return fields


def _failure_fields(sample: Sample) -> Line:
    """Returns no fields unless the sample is a failed episode."""
    if sample.episode is None or sample.episode.error is None:
        return {}
    return {"error": sample.episode.error, "raised": sample.episode.raised}
