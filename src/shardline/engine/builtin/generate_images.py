"""Brings images into a batch that runs through transformers' `generate`.

A model that can be packed with images comes here only if it is recurrent. It gets their features, which a
hook hands to its backbone. Any other model gets the processor's pixels and runs its own tower.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.engine.images import EngineVision, join_positions
from shardline.engine.requests import RequestState
from shardline.model.vision.features import decoder_inputs
from shardline.model.vision.vision import Vision
from shardline.weights.building import ModelParts


class BatchImages:
    """How a model takes the images of a batch. This base class serves a text-only run."""

    def can_share_batch(self, first: RequestState, second: RequestState) -> bool:
        return True

    def model_inputs(self, states: list[RequestState], input_ids: Tensor) -> dict[str, Tensor]:
        """Returns the model's keyword arguments besides `input_ids` [rows, tokens] and the attention mask."""
        return {}

    @contextmanager
    def hooked(self, states: list[RequestState], input_ids: Tensor, padding: list[int]) -> Iterator[None]:
        """Prepares the model for a pass over `input_ids`, and for any cached passes of one token after it.

        `padding` is the number of padding tokens at the start of each row.
        """
        yield


class PixelImages(BatchImages):
    """Passes pixels to the model."""

    def __init__(self, vision: Vision) -> None:
        self.vision = vision

    def can_share_batch(self, first: RequestState, second: RequestState) -> bool:
        # Each family pads unequal images in its own way, but all can concatenate equal ones.
        if first.request.images != second.request.images:
            return False
        return not first.request.images or first.length == second.length

    def model_inputs(self, states: list[RequestState], input_ids: Tensor) -> dict[str, Tensor]:
        images = states[0].request.images
        if not images:
            return {}
        rows = [self.vision.image_inputs(ids, images) for ids in input_ids.int().cpu().numpy()]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


class FeatureImages(BatchImages):
    """Passes the features of images and the positions of all tokens to the model's backbone."""

    def __init__(self, vision: EngineVision, parts: ModelParts) -> None:
        self.vision = vision
        self.parts = parts

    @contextmanager
    def hooked(self, states: list[RequestState], input_ids: Tensor, padding: list[int]) -> Iterator[None]:
        if not any(state.request.images for state in states):
            yield
            return
        hook = _BackboneHook(self.vision, self.parts, states, input_ids, padding)
        with self.parts.backbone.register_forward_pre_hook(hook, with_kwargs=True):
            yield


class _BackboneHook:
    """Replaces the backbone's inputs: the prefill's embeddings, and the positions of every pass."""

    def __init__(
        self,
        vision: EngineVision,
        parts: ModelParts,
        states: list[RequestState],
        input_ids: Tensor,
        padding: list[int],
    ) -> None:
        num_rows, width = input_ids.shape
        ids_on_host = input_ids.int().cpu().numpy()
        positions = []
        indices = []
        features = []
        for row, state in enumerate(states):
            images = state.request.images
            num_padding = padding[row]
            ids = ids_on_host[row, num_padding:]
            row_positions = vision.layout.sequence_positions(ids, images)  # [axes, tokens]
            positions.append(np.pad(row_positions, ((0, 0), (num_padding, 0))))
            indices.append(row * width + num_padding + np.flatnonzero(ids == vision.placeholder_id))
            features += [vision.features(image) for image in images]
        device = input_ids.device
        # [axes, rows, tokens]: the positions of the latest pass, which is the prefill at first.
        self.positions = join_positions(positions).view(-1, num_rows, width).to(device)

        # `decoder_inputs` takes one row of tokens, so the rows are joined and its results are cut again.
        placeholder_indices = torch.from_numpy(np.concatenate(indices)).to(device)
        joined = decoder_inputs(
            parts.embedding, input_ids.view(1, -1), placeholder_indices, torch.cat(features, 1)
        )
        self.prefill_inputs = {name: _split_rows(value, num_rows) for name, value in joined.items()}

    def __call__(self, module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self.prefill_inputs:
            kwargs = kwargs | {"input_ids": None} | self.prefill_inputs
            self.prefill_inputs = {}
        else:  # on every axis, a sampled token follows the greatest position so far
            next_positions = self.positions.amax((0, 2), keepdim=True) + 1
            self.positions = next_positions.expand(len(self.positions), -1, -1)
        position_ids = self.positions if len(self.positions) > 1 else self.positions[0]
        return args, kwargs | {"position_ids": position_ids}


def _split_rows(value: Any, num_rows: int) -> Any:
    """[1, rows * tokens, ...] -> [rows, tokens, ...]. A list of features stays as it is."""
    return value[0].unflatten(0, (num_rows, -1)) if isinstance(value, Tensor) else value
