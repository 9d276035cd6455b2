"""What the models and the engine of one rank share in a run with images."""

from functools import cache

import torch

from shardline.data.image_store import ImageStore
from shardline.data.packed_images import ImageLayout
from shardline.model.probe.capabilities import Capabilities
from shardline.model.probe.images import probe_with_images
from shardline.model.vision.inputs import ImageInputs
from shardline.model.vision.positions import image_layout
from shardline.model.vision.tower import VisionTower
from shardline.weights.building import empty_model, model_config


class Vision:
    """Holds a rank's images, and the frozen towers that encode them.

    Below, `path` is a model's folder or its name on the Hub. Models with the same path share one tower.

    Args:
        store: The rank's images, with the actor's processor.
        dtype: The dtype to compute in.
        device: The rank's device.
        samples: Whether the run generates responses, as RL does. If not, no ids are excluded.

    Attributes:
        excluded_ids: The placeholder ids, which get no probability. A sampled placeholder would have no
            feature, so the engines leave them out, and the trainer must compute the same distribution.
        image_inputs: `image_inputs(ids, images)` returns a model's arguments such as `pixel_values`.
        layout: `layout(path)` returns the model's `ImageLayout`.
        frozen_tower: `frozen_tower(path)` returns the model's `VisionTower`. The first call loads it.
    """

    def __init__(
        self, store: ImageStore, dtype: torch.dtype, device: torch.device, samples: bool = True
    ) -> None:
        self.store = store
        self.dtype = dtype
        self.device = device
        self.excluded_ids = store.processor.banned_ids if samples else ()
        self.image_inputs = ImageInputs(store, dtype, device)
        self.layout = cache(self._layout)
        self.frozen_tower = cache(self._frozen_tower)

    def capabilities(self, path: str) -> Capabilities:
        """Returns what the model can do with this run's images. If it cannot be packed, it takes pixels."""
        return probe_with_images(model_config(path), self.store.processor)

    def _layout(self, path: str) -> ImageLayout:
        model = empty_model(model_config(path), torch.float32, None)
        return image_layout(model, self.store.processor.placeholder_id, self.capabilities(path).two_way)

    def _frozen_tower(self, path: str) -> VisionTower:
        tower = VisionTower(path, self.store, self.dtype, self.device)
        tower.load()
        return tower
