"""Gives every rank the responses of all engines, at 8 bytes a token however many ranks an engine has."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch

from shardline.engine.interface import Response
from shardline.parallel.mesh import Mesh
from shardline.runtime.heartbeat import Interrupted


def share_responses(
    mine: Mapping[int, Response] | None, count: int, seconds: float, mesh: Mesh
) -> tuple[list[Response], float]:
    """The responses with the keys from 0 to `count`, and the share of the time in which engines were idle.

    Collective. An engine's first rank passes its own, and the seconds that they took. An engine that was
    interrupted passes None, and all ranks raise.
    """
    # Per response, twice its length plus whether it is finished, and the rank that has it.
    header = torch.zeros(2 * count + mesh.size + 1, dtype=torch.int32)
    keys = sorted(mine or ())
    if mine:
        header[keys] = torch.tensor(
            [2 * len(mine[key].ids) + (mine[key].finish_reason == "stop") for key in keys]
        ).int()
        header[count:][keys] = mesh.rank
    header[2 * count + mesh.rank], header[-1] = int(1e3 * seconds), mine is None
    codes, owners, times, interrupted = np.split(
        mesh.all_reduce(header, kind="objects").numpy(), [count, 2 * count, -1]
    )
    if interrupted[0]:
        raise Interrupted

    order = owners.argsort(kind="stable")
    starts = np.cumsum([0, *codes[order] // 2], dtype=np.int64)
    bounds = starts[np.searchsorted(owners[order], np.arange(mesh.size + 1))]
    ids, log_probs = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    for name, column in (("ids", ids), ("log_probs", log_probs)):
        parts = np.split(column, bounds[1:-1])
        if mine:
            np.concatenate([getattr(mine[key], name) for key in keys], out=parts[mesh.rank])
        mesh.broadcast_from({sender: torch.from_numpy(part) for sender, part in enumerate(parts)})
    responses = [
        Response(key, ids[start:stop], log_probs[start:stop], "stop" if codes[key] % 2 else "length")
        for key, (start, stop) in zip(order.tolist(), pairwise(starts.tolist()), strict=True)
    ]
    return sorted(responses, key=lambda response: response.key), idle_share(times.tolist())


def idle_share(times: Sequence[float]) -> float:
    return 1 - sum(times) / len(times) / max(times) if max(times) else 0.0
