"""The groups that a step leaves unfinished, as every rank and a checkpoint hold them."""

import base64
import zlib
from typing import Any, NamedTuple

import numpy as np

from shardline.data.batch import Prompt
from shardline.engine.interface import Response
from shardline.runtime.worker_pool import CallResult

MOST_WAITS = 2  # steps
ARRAYS = {"ids": "<i4", "log_probs": "<f4", "kept": "<i4"}


class Record(NamedTuple):
    """Of a flight."""

    log: list[Any]
    pending: Response


class OpenGroup(NamedTuple):
    prompt: Prompt
    records: list[Record]  # one per sample, or none if it is new
    waits: int = 0

    def to_json(self) -> dict[str, Any]:
        records = [[_dump(entry) for entry in (*record.log, record.pending)] for record in self.records]
        prompt = self.prompt
        return {
            "position": prompt.position,
            "crc": zlib.crc32(prompt.ids.data),
            "waits": self.waits,
            "records": records,
        }

    @staticmethod
    def from_json(saved: dict[str, Any], prompt: Prompt, mask_width: int) -> "OpenGroup":
        """One whose row has been mended starts anew, and so does one whose sampling masks no longer fit."""
        entries = [list(map(_load, record)) for record in saved["records"]]
        turns = [
            each for record in entries for each in record if isinstance(each, Response) and len(each.ids)
        ]
        widths = {0 if each.sampling_mask is None else each.sampling_mask.shape[1] for each in turns}
        same = saved["crc"] == zlib.crc32(prompt.ids.data) and widths <= {mask_width}
        return OpenGroup(prompt, [Record(each[:-1], each[-1]) for each in entries if same], saved["waits"])


def _dump(entry: Any) -> Any:
    if not isinstance(entry, Response):
        return [list(outcome) for outcome in entry]
    saved: dict[str, Any] = {"finished": (entry.finish_reason == "stop")}
    for name, kind in ARRAYS.items():
        if (array := getattr(entry, "sampling_mask" if name == "kept" else name)) is not None:
            saved[name] = base64.b64encode(array.astype(kind).tobytes()).decode()
    return saved


def _load(entry: Any) -> Any:
    if isinstance(entry, list):
        return [CallResult(*outcome) for outcome in entry]
    ids, log_probs, kept = (
        np.frombuffer(base64.b64decode(entry.get(name, "")), kind).copy() for name, kind in ARRAYS.items()
    )
    return Response(
        0,
        ids,
        log_probs,
        "stop" if entry["finished"] else "abort",
        kept.reshape(len(ids), -1) if len(kept) else None,
    )
