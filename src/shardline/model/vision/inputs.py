"""The arguments that a model's own forward pass takes for the images of one sequence."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardline.data.image_store import ImageStore
from shardline.rendering.image_processor import PER_TOKEN_OUTPUTS
from shardline.rendering.types import ImageRef

if TYPE_CHECKING:
    from PIL.Image import Image

# The names under which processors say which tokens belong to an image.
TOKEN_TYPE_NAMES = ("mm_token_type_ids", "token_type_ids")
TRIAL_PICTURE_SIZE = (224, 224)  # The processor is run on a blank picture to see which outputs it has.


class ImageInputs:
    """Rebuilds the processor's outputs other than `input_ids`, from a sequence's ids and its images.

    The processor cannot simply be called on a sample. It takes text, and sampled ids may change when they
    are decoded and tokenized again.
    """

    def __init__(self, store: ImageStore, dtype: torch.dtype, device: torch.device) -> None:
        self.store = store
        self.dtype = dtype
        self.device = device
        # The samples of a group follow each other, and have the same images.
        self._joint_tensors = lru_cache(maxsize=1)(self._process_together)

    def __call__(self, ids: Any, images: Sequence[ImageRef]) -> dict[str, Tensor]:
        """Returns keyword arguments such as `pixel_values`, for a batch with only the sequence `ids`."""
        if not images:
            return {}
        digests = tuple(image.digest for image in images)
        tensors = self.store.tensors(digests[0]) if len(digests) == 1 else self._joint_tensors(digests)
        inputs = {}
        for name, tensor in tensors.items():
            inputs[name] = tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
        for name in self._token_type_names:
            token_types = self.store.processor.processor.create_mm_token_type_ids([ids.tolist()])
            inputs[name] = torch.tensor(token_types, device=self.device)
        return inputs

    def run_processor(self, text: str, pictures: list["Image"]) -> dict[str, Tensor]:
        """Returns all tensors that the processor makes of a text with one marker for each picture."""
        processor = self.store.processor
        outputs = processor.processor(
            text=[text],
            images=[pictures],
            add_special_tokens=False,
            return_tensors="pt",
            **processor.call_arguments,
        )
        return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}

    def _process_together(self, digests: tuple[str, ...]) -> dict[str, Tensor]:
        """Processes several images in one call, since each processor pads and joins them in its own way."""
        pictures = [self.store.picture(digest) for digest in digests]
        outputs = self.run_processor(self.store.processor.marker * len(pictures), pictures)
        return {name: tensor for name, tensor in outputs.items() if name not in PER_TOKEN_OUTPUTS}

    @cached_property
    def _token_type_names(self) -> list[str]:
        import PIL.Image

        blank = PIL.Image.new("RGB", TRIAL_PICTURE_SIZE)
        outputs = self.run_processor(self.store.processor.marker, [blank])
        return [name for name in TOKEN_TYPE_NAMES if name in outputs]
