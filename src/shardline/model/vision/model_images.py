"""How one sharded model gets its images. There are three cases:

    case                    the tower is                     an image is encoded
    packed, frozen tower    a `VisionTower`, outside FSDP2   once, for all passes and models of a checkpoint
    packed, trained tower   in FSDP2's root unit             once for each pack that holds it
    plain path              in FSDP2's root unit             for each sequence, by the model's forward pass

None of them gives the tower an FSDP2 unit of its own. So the ranks call the same collectives, however many
images each has.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from shardline.data.packing import Pack
from shardline.data.sequences import TokenSequence
from shardline.model.blocks import AddZeroGradients
from shardline.model.vision.features import decoder_inputs, encode_image
from shardline.model.vision.sharing import share_features
from shardline.model.vision.vision import Vision
from shardline.parallel.mesh import Mesh
from shardline.rendering.types import ImageRef
from shardline.weights.building import ModelParts


class ModelImages:
    """Provides the images of a model's packs.

    The constructor removes the tower from `parts` if a `VisionTower` does its work, or if this rank is not
    on the first pipeline stage.

    Args:
        vision: What the rank's models share.
        path: The model's folder, or its name on the Hub.
        parts: The model with its tower, on the meta device.
        trains_tower: Whether the tower and its projector are trained.
        mesh: The ranks of the run.

    Attributes:
        layout: What a `Pack` needs to place images, or None on the plain path.
        uses_frozen_tower: Whether the features come from the rank's shared `VisionTower`.
    """

    def __init__(self, vision: Vision, path: str, parts: ModelParts, trains_tower: bool, mesh: Mesh) -> None:
        self.vision = vision
        self.path = path
        self.parts = parts
        self.mesh = mesh
        is_packed = vision.capabilities(path).supports_packing
        self.layout = vision.layout(path) if is_packed else None
        self.uses_frozen_tower = is_packed and not trains_tower
        self._features: dict[str, Tensor] = {}  # the frozen tower's, by digest, during a pass

        if self.uses_frozen_tower or mesh.pipeline.rank > 0:
            parts.remove_vision()
        self._trained_names = []
        for name, tensor in parts.vision_tensors().items():
            tensor.requires_grad &= trains_tower
            if tensor.requires_grad:
                self._trained_names.append(name)
        if trains_tower:
            self._recompute_tower_blocks()

    def _recompute_tower_blocks(self) -> None:
        """Turns on activation checkpointing in the tower.

        A tower reads many patches for each token, so its activations would outgrow the token budget.
        """
        prefixes = tuple(f"{name}." for name in self.parts.vision_names)
        for name, module in self.parts.model.named_modules():
            if name.startswith(prefixes) and isinstance(module, GradientCheckpointingLayer):
                module.forward = partial(_recomputed, module)  # type: ignore[method-assign]

    @contextmanager
    def provided(self, sequences: Sequence[TokenSequence], own_indices: Sequence[int]) -> Iterator[None]:
        """Brings this rank the features or the pixels that it needs for the duration of a pass. Collective.

        `sequences` are those of the whole pass, on all ranks. This rank runs the ones at `own_indices`.
        """
        images = {image.digest: image for sequence in sequences for image in sequence.images}
        needed = set()
        if self.mesh.pipeline.rank == 0:
            needed = {image.digest for index in own_indices for image in sequences[index].images}
        if images and self.uses_frozen_tower:
            self._features = share_features(self.vision.frozen_tower(self.path), images, needed, self.mesh)
        elif images:
            self.vision.store.fetch(needed, self.mesh)
        try:
            yield
        finally:
            self._features = {}

    def backbone_inputs(self, pack: Pack, input_ids: Tensor) -> dict[str, Any]:
        """Returns the backbone's arguments for a pack's tokens, with the features of its images."""
        if pack.images is None or self.mesh.pipeline.rank > 0:
            return {"input_ids": input_ids}
        features = pack.images.features(self._features_of)
        return decoder_inputs(self.parts.embedding, input_ids, pack.images.indices, features)

    def _features_of(self, image: ImageRef) -> Tensor:
        if self.uses_frozen_tower:
            return self._features[image.digest]
        self.mesh.heartbeat.beat()
        return encode_image(self.parts, image, self.vision.image_inputs)

    def model_inputs(self, pack: Pack, input_ids: Tensor) -> dict[str, Any]:
        """Returns the arguments of the model's own forward pass, for a pack that holds one sequence."""
        # The caller has clamped `input_ids` to the embedding's rows. The placeholder's id may lie beyond
        # them, and the model finds its images by that id, so it is restored.
        is_placeholder = pack.ids == self.vision.store.processor.placeholder_id
        input_ids = torch.where(is_placeholder, pack.ids, input_ids)
        return {"input_ids": input_ids, **self.vision.image_inputs(pack.ids, pack.image_refs)}

    def with_tower_gradients(self, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Returns `outputs` so that their backward pass gives every trained weight of the tower a gradient.

        FSDP2 needs gradients for the same weights on all ranks, even on a rank whose pack has no image.
        """
        if not self._trained_names or self.mesh.size == 1 or not torch.is_grad_enabled():
            return outputs
        weights = [self.parts.model.get_parameter(name) for name in self._trained_names]
        return AddZeroGradients.apply(outputs[0], *weights), *outputs[1:]


def _recomputed(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(block).forward, block, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False) if torch.is_grad_enabled() else forward(*args)
