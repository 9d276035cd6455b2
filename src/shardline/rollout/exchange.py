"""Gives every rank the responses of all engines, at 8 bytes a token and without pickling them.

The ranks first sum up a small table that says how long each response is and which rank has it. Every rank
then allocates one array for all ids and one for all log-probs, in which each rank's responses are adjacent,
and each rank broadcasts its part. Unlike an all-gather, this needs no padding, so the ranks of an engine
that hold no responses cost nothing.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.engine.interface import Response
from shardline.parallel.mesh import Mesh


def all_gather_responses(local: Mapping[int, Response], num_keys: int, mesh: Mesh) -> list[Response]:
    """Returns the responses with the keys from 0 to `num_keys` - 1, in that order. Collective.

    Each key belongs to one rank at most, and a key that no rank has gives an empty response. Only the ids,
    the log-probs and whether a response stopped are exchanged.
    """
    local_keys = sorted(local)
    local_responses = [local[key] for key in local_keys]
    table = np.zeros((3, num_keys), np.int32)
    lengths, stopped, owners = table  # These are views, which the all-reduce fills in.
    lengths[local_keys] = [len(response.ids) for response in local_responses]
    stopped[local_keys] = [response.finish_reason == "stop" for response in local_responses]
    owners[local_keys] = mesh.rank
    mesh.all_reduce(torch.from_numpy(table), kind="objects")

    keys_by_owner = owners.argsort(kind="stable")
    offsets = np.concatenate([[0], lengths[keys_by_owner].cumsum(dtype=np.int64)])  # [num_keys + 1]
    rank_offsets = offsets[np.searchsorted(owners[keys_by_owner], np.arange(mesh.size + 1))]  # [ranks + 1]
    ids = _all_gather_flat([response.ids for response in local_responses], rank_offsets, np.int32, mesh)
    log_probs = _all_gather_flat(
        [response.log_probs for response in local_responses], rank_offsets, np.float32, mesh
    )

    starts = np.empty(num_keys, np.int64)
    starts[keys_by_owner] = offsets[:-1]
    responses = []
    for key, (start, end) in enumerate(zip(starts.tolist(), (starts + lengths).tolist(), strict=True)):
        responses.append(
            Response(key, ids[start:end], log_probs[start:end], "stop" if stopped[key] else "length")
        )
    return responses


def _all_gather_flat(
    local_arrays: list[NDArray], rank_offsets: NDArray[np.int64], dtype: type[np.generic], mesh: Mesh
) -> NDArray:
    """Returns the arrays of all ranks end to end. Rank r fills the part from `rank_offsets[r]` on."""
    result = np.empty(rank_offsets[-1], dtype)
    parts = np.split(result, rank_offsets[1:-1])
    if local_arrays:
        np.concatenate(local_arrays, out=parts[mesh.rank])
    mesh.broadcast_from({rank: torch.from_numpy(part) for rank, part in enumerate(parts)})
    return result
