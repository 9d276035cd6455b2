"""A vision tower that is not trained, and the features that it has computed."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from shardline.data.image_store import ImageStore
from shardline.model.vision.features import encode_image
from shardline.model.vision.inputs import ImageInputs
from shardline.rendering.types import ImageRef
from shardline.runtime.cpu import use_training_kernels
from shardline.weights.building import ModelParts, materialize, parameter_count
from shardline.weights.loading import StoredModel

MIN_CACHE_BYTES = 1 << 30


class VisionTower:
    """A model's tower and projector, without its language model. Every rank holds them whole.

    No method is collective, so ranks can encode different numbers of images, or none. Each image is encoded
    alone, so its features do not depend on how a batch is split over the ranks.

    The constructor only allocates the weights. `load` or a weight update must fill them.
    """

    def __init__(self, path: str, store: ImageStore, dtype: torch.dtype, device: torch.device) -> None:
        self.path = path
        self.store = store
        self.device = device
        self.inputs = ImageInputs(store, dtype, device)
        self.parts = StoredModel(path).empty(dtype, attention=None, vision=True)
        remove_language_model(self.parts, dtype)
        self.parts.model.requires_grad_(False)
        use_training_kernels(self.parts.model, device)
        materialize(self.parts.model, device)

        self.num_encoded = 0  # How often this rank has run the tower.
        # The least recently used features are dropped beyond this limit, which `share_features` may raise.
        self.cache_bytes = MIN_CACHE_BYTES
        self._cache: OrderedDict[str, Tensor] = OrderedDict()  # by digest, in host memory
        self._cached_bytes = 0

    def tensors(self) -> dict[str, Tensor]:
        """Returns the weights, under their names in the whole model."""
        return self.parts.vision_tensors()

    def load(self, beat: Callable[[], None] = lambda: None) -> None:
        """Reads the weights from the checkpoint."""
        StoredModel(self.path).fill(self.tensors(), beat=beat)
        self.clear_cache()

    def features(self, image: ImageRef) -> Tensor:
        """Returns [levels, placeholders, hidden_size] on the device, from the cache if they are there."""
        return self.host_features(image).to(self.device)

    @torch.inference_mode(False)  # The trainer uses the features that were computed for the engine.
    def host_features(self, image: ImageRef) -> Tensor:
        """Returns the same as `features`, in host memory."""
        features = self.cached(image.digest)
        if features is None:
            with torch.no_grad():
                features = encode_image(self.parts, image, self.inputs).cpu()
            self.num_encoded += 1
            self.add_to_cache(image.digest, features)
        return features

    def cached(self, digest: str) -> Tensor | None:
        if digest in self._cache:
            self._cache.move_to_end(digest)
        return self._cache.get(digest)

    def add_to_cache(self, digest: str, features: Tensor) -> None:
        """Keeps the features of an image that the cache does not have."""
        self._cache[digest] = features
        self._cached_bytes += features.nbytes
        while self._cached_bytes > self.cache_bytes:
            _, oldest = self._cache.popitem(last=False)
            self._cached_bytes -= oldest.nbytes

    def clear_cache(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0


class _ZeroEmbedding(nn.Module):
    """Stands in for the token embedding, whose outputs an image's features replace anyway."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.width = width
        self.dtype = dtype

    def forward(self, ids: Tensor) -> Tensor:
        return ids.new_zeros(*ids.shape, self.width, dtype=self.dtype)


def remove_language_model(parts: ModelParts, dtype: torch.dtype) -> None:
    """Leaves only the weights of the tower and its projector.

    The backbone stays as a module without weights, because `encode_image` runs the model until it is called.
    """
    parts.keep_only(parts.backbone_name)
    embedding = _ZeroEmbedding(parts.embedding.embedding_dim, dtype)
    for name, child in list(parts.backbone.named_children()):
        if child is parts.embedding:
            setattr(parts.backbone, name, embedding)
        elif parameter_count(child):
            setattr(parts.backbone, name, nn.Identity())
    parts.embedding = embedding
