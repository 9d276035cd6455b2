"""Writes the scored batches that wait in a run's queue to a checkpoint, and reads them back.

The file holds only tensors, numbers, strings and containers, so loading it runs no code. A record, such as a
`Sample`, is stored as a dict of its fields, which are therefore part of the checkpoint format:

    {"record": "Fork", "fields": {"start": 12, "prefix_length": 7}}

An object that several samples share, such as their prompt, is stored once and is shared again after loading.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.agent.function_agent import FunctionEpisode
from shardline.data.batch import Batch
from shardline.data.image_store import ImageStore
from shardline.data.samples import Episode, Prompt, Sample
from shardline.data.sequences import RoutedExperts
from shardline.rendering.types import Fork, ImageRef

RECORDS = {
    kind.__name__: kind for kind in (Prompt, Sample, Episode, FunctionEpisode, Fork, ImageRef, RoutedExperts)
}
# These fields of a prompt can hold objects of any type, so they are read from the data again.
FIELDS_FROM_DATA = ("answer", "extra")


@dataclass(frozen=True)
class ScoredBatch:
    """The result of one rollout, which a later step trains on. Nothing changes it once it is made."""

    batch: Batch
    metrics: dict[str, float]  # Of its sampling and its rewards. The step that trains on it logs them.
    epoch: int  # The prompt stream's, after this batch.
    image_files: dict[str, bytes] = field(default_factory=dict)  # By digest, if they are not in the data.

    def add_images_to(self, store: ImageStore) -> None:
        """Lets this rank's store serve the batch's images, for as long as its samples are alive."""
        store.add_files(self.image_files)
        for sample in self.batch.samples:
            store.retain(sample.prompt, image_digests(sample))
        store.release()


def image_digests(sample: Sample) -> list[str]:
    return [image.digest for image in (*sample.prompt.images, *sample.images)]


def write_batches(batches: Sequence[ScoredBatch], path: Path) -> None:
    encoder = _Encoder()
    entries = []
    for scored in batches:
        columns = {name: (values, per) for name, (values, per) in scored.batch.columns.items()}
        entry = {
            "samples": scored.batch.samples,
            "columns": columns,
            "metrics": scored.metrics,
            "epoch": scored.epoch,
            "image_files": {
                digest: np.frombuffer(file, np.uint8) for digest, file in scored.image_files.items()
            },
        }
        entries.append(encoder.encode(entry))
    with path.open("wb") as file:  # Given a path, torch would hide the cause of a failed write.
        torch.save(entries, file)


def read_batches(path: Path, prompt_at: Callable[[int], Prompt]) -> list[ScoredBatch]:
    """`prompt_at` returns the data's prompt at a position of the stream."""
    decoder = _Decoder(prompt_at)
    batches = []
    for encoded in torch.load(path, map_location="cpu", weights_only=True):
        entry = decoder.decode(encoded)
        batch = Batch(entry["samples"])
        for name, (values, per) in entry["columns"].items():
            batch.add(name, values, per)
        image_files = {digest: array.tobytes() for digest, array in entry["image_files"].items()}
        batches.append(ScoredBatch(batch, entry["metrics"], entry["epoch"], image_files))
    return batches


class _Encoder:
    """Turns objects into plain data. Every dict in the result has a key that says what it stands for."""

    def __init__(self) -> None:
        # By the object's id. The object is kept too, so that no other can get the same id.
        self._encoded: dict[int, tuple[Any, Any]] = {}

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor):
            return value
        if id(value) not in self._encoded:
            self._encoded[id(value)] = (value, self._encode_object(value))
        return self._encoded[id(value)][1]

    def _encode_object(self, value: Any) -> Any:
        if type(value) in RECORDS.values():
            names = [each.name for each in fields(value)] if is_dataclass(value) else value._fields
            if isinstance(value, Prompt):
                names = [name for name in names if name not in FIELDS_FROM_DATA]
            encoded_fields = {name: self.encode(getattr(value, name)) for name in names}
            return {"record": type(value).__name__, "fields": encoded_fields}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": torch.from_numpy(value.copy())}
        if isinstance(value, np.generic):
            return self.encode(value.item())
        if isinstance(value, dict):
            return {"dict": [(self.encode(key), self.encode(item)) for key, item in value.items()]}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self.encode(item) for item in value)
        return str(value)  # Such as a date in a message. After scoring, only the logs read it.


class _Decoder:
    def __init__(self, prompt_at: Callable[[int], Prompt]) -> None:
        self._prompt_at = prompt_at
        self._decoded: dict[int, Any] = {}  # By the id of the encoded dict, which the caller keeps alive.

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self.decode(item) for item in value)
        if not isinstance(value, dict):
            return value
        if id(value) not in self._decoded:
            self._decoded[id(value)] = self._decode_dict(value)
        return self._decoded[id(value)]

    def _decode_dict(self, value: dict[str, Any]) -> Any:
        if "array" in value:
            return value["array"].numpy()
        if "dict" in value:
            return dict(self.decode(value["dict"]))
        decoded_fields = {name: self.decode(item) for name, item in value["fields"].items()}
        if value["record"] == "Prompt":
            return replace(self._prompt_at(decoded_fields["position"]), **decoded_fields)
        return RECORDS[value["record"]](**decoded_fields)
