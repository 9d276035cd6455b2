"""The groups that a partial rollout carries over to the next round, and their form in a checkpoint.

Every rank holds the same records, and nothing changes a record once it is made. In a checkpoint, an episode
is a JSON list of its history followed by its unfinished turn. A list within it holds call results, and an
object holds a turn, with its arrays in base64:

    [[[{"value": "a reset's text"}, "", false]], {"finished": true, "ids": "...", "log_probs": "..."}, ...]

The keys are part of the checkpoint format, so some differ from the fields that they hold: "waits" is
`times_carried`, "kept" is the sampling mask, and "crc" is a checksum of token ids and images.
"""

import base64
import copy
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.data.samples import Prompt
from shardline.engine.interface import Response
from shardline.rendering.types import ImageRef, TokenIds
from shardline.rollout.versions import VersionSpan
from shardline.runtime.worker_protocol import CallResult


class RecordedTurn(NamedTuple):
    """The tokens that the policy generated in one turn."""

    response: Response
    # The checksum of the tokens that the model had read. Checkpoints of earlier releases do not have it.
    context_checksum: int | None = None


class RecordedCalls(NamedTuple):
    """The results of tool or environment calls that an episode waited for together."""

    results: list[CallResult]


HistoryEntry = RecordedTurn | RecordedCalls


class EpisodeRecord(NamedTuple):
    """Everything that is needed to replay an episode, on any rank."""

    history: tuple[HistoryEntry, ...]  # What the episode has received so far, in order.
    partial_turn: RecordedTurn  # The start of its next turn, which may have no tokens.

    @property
    def num_tokens(self) -> int:
        """The number of tokens that the policy has sampled."""
        return sum(len(response.ids) for response in responses_in([*self.history, self.partial_turn]))


@dataclass(frozen=True)
class GroupState:
    """A group that has not been trained on yet."""

    prompt: Prompt
    records: Sequence[EpisodeRecord] = ()  # One for each sample, or none if the group starts from its prompt.
    times_carried: int = 0  # The number of rounds that have ended without selecting it.
    # For each record, which weights sampled its tokens. Only a run that queues its batches keeps track.
    versions: Sequence[tuple[VersionSpan, ...]] = ()

    def version_spans(self, index: int, current_version: int) -> tuple[VersionSpan, ...]:
        """Returns the versions of the recorded tokens of one sample."""
        if index >= len(self.records):
            return ()
        if self.versions:
            return self.versions[index]
        # The run has been resumed with a lag, and had none when it made the record.
        return (VersionSpan(max(0, current_version - 1), self.records[index].num_tokens),)

    def sampling_mask_widths(self) -> set[int]:
        """Returns the widths of the sampling masks of all recorded tokens. Tokens without a mask give 0."""
        widths = set()
        for record in self.records:
            for response in responses_in([*record.history, record.partial_turn]):
                if len(response.ids):
                    widths.add(0 if response.sampling_mask is None else response.sampling_mask.shape[1])
        return widths

    def to_json(self) -> dict[str, Any]:
        """Returns JSON that shares nothing with the group. The prompt is saved as its stream position."""
        return {
            "position": self.prompt.position,
            "crc": checksum(self.prompt.ids, self.prompt.images),
            "waits": self.times_carried,
            "records": [_record_to_json(record) for record in self.records],
            "versions": [[list(span) for span in spans] for spans in self.versions],
        }

    @staticmethod
    def from_json(saved: dict[str, Any], prompt: Prompt) -> "GroupState":
        records = [_record_from_json(entries) for entries in saved["records"]]
        versions = [tuple(VersionSpan(*span) for span in spans) for spans in saved.get("versions", [])]
        return GroupState(prompt, records, saved["waits"], versions)


def responses_in(history: Iterable[HistoryEntry]) -> list[Response]:
    return [entry.response for entry in history if isinstance(entry, RecordedTurn)]


def checksum(ids: TokenIds, images: Iterable[ImageRef] = ()) -> int:
    digests = "".join(image.digest for image in images)
    return zlib.crc32(digests.encode(), zlib.crc32(ids.data))


def _record_to_json(record: EpisodeRecord) -> list[Any]:
    entries: list[Any] = []
    for entry in (*record.history, record.partial_turn):
        if isinstance(entry, RecordedTurn):
            entries.append(_turn_to_json(entry))
        else:
            entries.append([copy.deepcopy(list(result)) for result in entry.results])
    return entries


def _record_from_json(entries: list[Any]) -> EpisodeRecord:
    history: list[HistoryEntry] = []
    for entry in entries[:-1]:
        if isinstance(entry, list):
            history.append(RecordedCalls([CallResult(*copy.deepcopy(fields)) for fields in entry]))
        else:
            history.append(_turn_from_json(entry, is_partial=False))
    return EpisodeRecord(tuple(history), _turn_from_json(entries[-1], is_partial=True))


def _turn_to_json(turn: RecordedTurn) -> dict[str, Any]:
    response = turn.response
    saved: dict[str, Any] = {
        "finished": response.finish_reason == "stop",
        "ids": _encode(response.ids, "<i4"),
        "log_probs": _encode(response.log_probs, "<f4"),
    }
    if response.sampling_mask is not None:
        saved["kept"] = _encode(response.sampling_mask, "<i4")
    if turn.context_checksum is not None:
        saved["context_crc"] = turn.context_checksum
    return saved


def _turn_from_json(saved: dict[str, Any], is_partial: bool) -> RecordedTurn:
    ids = _decode(saved["ids"], "<i4")
    log_probs = _decode(saved["log_probs"], "<f4")
    sampling_mask = _decode(saved["kept"], "<i4").reshape(len(ids), -1) if saved.get("kept") else None
    if saved["finished"]:
        response = Response(0, ids, log_probs, "stop", sampling_mask)
    else:
        response = Response(0, ids, log_probs, "abort" if is_partial else "length", sampling_mask)
    return RecordedTurn(response, saved.get("context_crc"))


def _encode(array: NDArray[Any], dtype: str) -> str:
    return base64.b64encode(array.astype(dtype, copy=False).tobytes()).decode()


def _decode(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype).copy()
