"""Encodes images for an engine.

Every engine takes an image as the features that transformers' own vision tower computes in the rank's
process. A frozen tower is the one that the trainer's models use, so they find the features in its cache. With
`model.train_vision`, the engine has a copy of the tower, which each weight update overwrites.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.config.schema import Config
from shardline.model.vision.tower import VisionTower
from shardline.model.vision.vision import Vision
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard, local_shards
from shardline.rendering.types import ImageRef, TokenIds
from shardline.weights.reshard import Resharder


class EngineVision:
    """The features and positions of the actor's images, for a model that can be packed with images.

    Attributes:
        layout: Says which positions the tokens of an image have, and which of them attend both ways.
        processor: transformers' processor.
        placeholder_id: The id whose embedding a feature replaces.
        banned_ids: The ids that must not be sampled. The trainer leaves the same ones out of its softmax.
    """

    def __init__(self, vision: Vision, config: Config, mesh: Mesh) -> None:
        path = config.model.path
        self.layout = vision.layout(path)
        self.processor: Any = vision.store.processor.processor
        self.placeholder_id = vision.store.processor.placeholder_id
        self.banned_ids = vision.excluded_ids
        self._device = mesh.device
        self._heartbeat = mesh.heartbeat

        self._owns_tower = config.model.train_vision
        if self._owns_tower:
            dtype = mesh.device_kind.compute_dtype(config.model.dtype)
            self._tower = VisionTower(path, vision.store, dtype, mesh.device)
            self._shapes = {name: weight.shape for name, weight in self._tower.tensors().items()}
            self._resharder = Resharder(mesh, int(config.rollout.bucket_mb * 2**20))
            self.sleep()  # The weights come with the first `update_weights`.
        else:
            self._tower = vision.frozen_tower(path)

    @property
    def weight_bytes(self) -> int:
        """The size of the weights that only the engine uses."""
        return sum(weight.nbytes for weight in self._own_weights().values())

    def update_weights(self, shards: list[Shard]) -> int:
        """Copies a trained tower from the actor, and returns the bytes received. This is a collective."""
        if not self._owns_tower:
            return 0
        weights = self._own_weights()
        for name, weight in weights.items():
            weight.data = weight.new_empty(self._shapes[name])
        self._tower.clear_cache()
        return self._resharder.fill(local_shards(weights.items()), shards)

    def sleep(self) -> None:
        """Frees the weights that only the engine uses, until the next `update_weights`."""
        for weight in self._own_weights().values():
            weight.data = weight.new_empty(0)

    def _own_weights(self) -> dict[str, Tensor]:
        return self._tower.tensors() if self._owns_tower else {}

    def features(self, image: ImageRef) -> Tensor:
        """Returns [levels, placeholders, hidden size]. Level 0 replaces the placeholders' embeddings."""
        return self.host_features(image).to(self._device)

    def host_features(self, image: ImageRef) -> Tensor:
        """Returns the same in host memory."""
        features = self._tower.host_features(image)
        self._heartbeat.beat()  # a whole batch of images may be encoded before the first token is sampled
        return features

    def multi_axis_positions(self, ids: TokenIds, images: tuple[ImageRef, ...]) -> Tensor | None:
        """Returns [axes, tokens], or None if each token's position is its index."""
        if not images:
            return None
        positions = self.layout.sequence_positions(ids, images)
        return torch.from_numpy(positions) if len(positions) > 1 else None


def join_positions(pieces: list[NDArray[np.int64]]) -> Tensor:
    """Concatenates positions of [axes, tokens]. A piece without images has one axis, which is repeated."""
    num_axes = max(len(piece) for piece in pieces)
    return torch.cat([torch.from_numpy(piece).expand(num_axes, -1) for piece in pieces], 1)
