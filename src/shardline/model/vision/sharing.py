"""Gives every rank the frozen tower's features that it needs for a pass, and encodes each image only once.

Several ranks may need one image: the ranks that share a pack, or those among which a large group is split.
And the rank that sampled a group is seldom the one that trains on it. Features are small, and cost far more
to compute than to send. So a rank that has them sends them, and an image that no rank has is encoded by one.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.model.vision.tower import VisionTower
from shardline.parallel.mesh import Mesh
from shardline.rendering.types import ImageRef

# A rank's cache grows to this many times the features of its largest pass. In one step it may need three
# different sets of images: those that it samples from, its part of a pass over the whole batch, and its parts
# of the mini-batches.
CACHED_PASSES = 3


class _RankState(NamedTuple):
    cached: list[str]  # the digests of the pass's images whose features the rank has
    missing: list[str]  # those that it needs and does not have


def share_features(
    tower: VisionTower, images: Mapping[str, ImageRef], needed: Collection[str], mesh: Mesh
) -> dict[str, Tensor]:
    """Returns the features of the `needed` digests, in host memory. Collective.

    `images` has all images of the pass by their digest, and is the same on all ranks.
    """
    cached = {digest: tower.cached(digest) for digest in images}
    features = {digest: tensor for digest, tensor in cached.items() if tensor is not None}
    states = mesh.all_gather_object(_RankState(list(features), sorted(set(needed) - features.keys())))
    sources = _choose_sources(states, images)

    # `fetch` and `_exchange` are collective, so their conditions use only what all ranks know.
    to_encode = [digest for digest, rank in sources.items() if rank == mesh.rank and digest not in features]
    any_rank_encodes = any(digest not in states[rank].cached for digest, rank in sources.items())
    if any_rank_encodes:
        tower.store.fetch(to_encode, mesh)
    for digest in to_encode:
        mesh.heartbeat.beat()
        features[digest] = tower.host_features(images[digest])
    any_rank_receives = any(
        sources[digest] != rank for rank, state in enumerate(states) for digest in state.missing
    )
    if any_rank_receives:
        features |= _exchange(features, states, sources, mesh)

    own_features = {digest: features[digest] for digest in needed}
    num_bytes = sum(tensor.nbytes for tensor in own_features.values())
    tower.cache_bytes = max(tower.cache_bytes, CACHED_PASSES * num_bytes)
    for digest, tensor in own_features.items():
        if tower.cached(digest) is None:
            tower.add_to_cache(digest, tensor)
    return own_features


def _choose_sources(states: list[_RankState], images: Mapping[str, ImageRef]) -> dict[str, int]:
    """Returns the rank that provides each missing image. All ranks compute the same answer.

    That is a rank that has the features, or else the least loaded of the ranks that need them.
    """
    holders = {digest: rank for rank, state in enumerate(states) for digest in state.cached}
    needing_ranks = defaultdict(list)
    for rank, state in enumerate(states):
        for digest in state.missing:
            needing_ranks[digest].append(rank)

    sources = {}
    placeholders_to_encode = [0] * len(states)  # by rank
    for digest, ranks in needing_ranks.items():
        if digest in holders:
            sources[digest] = holders[digest]
        else:
            sources[digest] = min(ranks, key=lambda rank: placeholders_to_encode[rank])
            placeholders_to_encode[sources[digest]] += images[digest].num_placeholders
    return sources


def _exchange(
    features: dict[str, Tensor], states: list[_RankState], sources: dict[str, int], mesh: Mesh
) -> dict[str, Tensor]:
    """Sends the features for which this rank is the source, and returns those that it has received."""
    provided = [digest for digest, rank in sources.items() if rank == mesh.rank]
    formats = {}
    for rank_formats in mesh.all_gather_object(
        {digest: (features[digest].shape, features[digest].dtype) for digest in provided}
    ):
        formats.update(rank_formats)

    # Both ends of a transfer go through the receiver's list, so the messages match in order.
    transfers = []
    received = {}
    for receiver, state in enumerate(states):
        for digest in state.missing:
            source = sources[digest]
            if source == mesh.rank != receiver:
                transfers.append(dist.isend(features[digest], receiver))
            elif receiver == mesh.rank != source:
                shape, dtype = formats[digest]
                received[digest] = torch.empty(shape, dtype=dtype)
                transfers.append(dist.irecv(received[digest], source))
    with mesh.traffic.timed("objects", sum(tensor.nbytes for tensor in received.values())):
        for transfer in transfers:
            assert transfer is not None
            transfer.wait()
    return received
