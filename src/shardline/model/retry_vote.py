"""Decides whether a pass can be retried after one rank has run out of memory.

A retry is safe only if every rank failed between the same two collectives. Otherwise some rank is waiting
inside a collective that the others will never join. The vote goes through the job's key-value store,
because no collective can be used at this point.
"""

import json
import time
from collections import defaultdict
from typing import Any

import torch.distributed as dist

from shardline.compat import private_api
from shardline.parallel.mesh import Mesh

VOTE_SECONDS = 5.0  # A rank that ran out of memory waits this long for the others to do so too.


def all_ranks_can_retry(mesh: Mesh, vote_key: str) -> bool:
    """Returns whether all ranks ran out of memory at the same point. Only ranks that did so call this.

    `vote_key` is a key of the store that all ranks know and that no earlier vote has used.
    """
    if mesh.size == 1:
        return True
    if mesh.pipeline.size > 1:  # Sends and receives are not counted, and some are always in flight.
        return False
    store = private_api.default_store()
    rank_keys = [f"{vote_key}/{rank}" for rank in range(mesh.size)]
    store.set(rank_keys[mesh.rank], json.dumps(_collectives_started(mesh)))
    deadline = time.monotonic() + VOTE_SECONDS
    while not store.check(rank_keys) and time.monotonic() < deadline:
        time.sleep(0.02)

    can_retry = store.check(rank_keys) and _counts_agree([json.loads(store.get(key)) for key in rank_keys])
    # The first verdict binds all ranks, since one rank's wait may end just as the last vote arrives.
    verdict = store.compare_set(vote_key, "", "retry" if can_retry else "restart")
    return verdict == b"retry"


def _collectives_started(mesh: Mesh) -> dict[str, int | None]:
    """Returns the number of collectives so far in each process group, under a name that its ranks share."""
    groups: list[Any] = [dist.group.WORLD]
    for device_mesh in (mesh.compute, mesh.weights, mesh.experts):
        groups += device_mesh.get_all_groups()
    return {
        f"{index} {dist.get_process_group_ranks(group)}": private_api.collectives_started(group)
        for index, group in enumerate(groups)
    }


def _counts_agree(votes: list[dict[str, int | None]]) -> bool:
    """Returns whether the ranks of each group have started equally many collectives.

    A count of None means that the group's backend does not count, so a retry is not known to be safe.
    """
    counts_by_group = defaultdict(set)
    for vote in votes:
        for group, count in vote.items():
            counts_by_group[group].add(count)
    return all(len(counts) == 1 and None not in counts for counts in counts_by_group.values())
