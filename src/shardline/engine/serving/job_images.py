"""Attaches the features of images to the jobs for SGLang or vLLM.

Only an engine's first rank encodes images. Its other ranks receive the features with the jobs.
"""

from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardline.engine.images import EngineVision
from shardline.rendering.types import ImageRef, TokenIds


class EncodedImage(NamedTuple):
    """One image of a job."""

    ref: ImageRef
    # [placeholders, levels * hidden size], on the host. Both libraries expect the features for later layers,
    # such as Qwen3-VL's DeepStack levels, beside those for the embedding.
    features: Tensor
    is_placeholder: Tensor  # [ref.end - ref.start]: False for the text tokens between an image's tiles


class JobVision(NamedTuple):
    """What a job of a run with images needs besides its token ids. Such a job may have no image."""

    banned_ids: tuple[int, ...]
    images: tuple[EncodedImage, ...]
    positions: Tensor | None  # [axes, tokens], or None if a token's position is its index


class JobImages:
    """Makes the `JobVision` of each job, for the length of one `Engine.run`."""

    def __init__(self, vision: EngineVision, vocab_size: int) -> None:
        self._vision = vision
        self._banned_ids = tuple(token for token in vision.banned_ids if token < vocab_size)
        # By digest. The jobs that have an image share one tensor, which lives as long as any of them.
        self._features = WeakValueDictionary[str, Tensor]()

    def for_job(self, input_ids: TokenIds, refs: tuple[ImageRef, ...]) -> JobVision:
        images = []
        for ref in refs:
            features = self._features.get(ref.digest)
            if features is None:
                features = self._vision.host_features(ref).transpose(0, 1).flatten(1)
                self._features[ref.digest] = features
            is_placeholder = torch.from_numpy(input_ids[ref.start : ref.end] == self._vision.placeholder_id)
            images.append(EncodedImage(ref, features, is_placeholder))
        positions = self._vision.multi_axis_positions(input_ids, refs)
        return JobVision(self._banned_ids, tuple(images), positions)
