"""A model's own processor from transformers, applied to one image at a time.

A chat template writes one *marker* for each image, such as `<|image_pad|>`. The processor replaces the marker
with the image's *expansion*: one *placeholder* id for each feature of the vision tower, and for some models
further tokens between the tiles. The expansion depends only on the image's size. So every rank can tokenize
every prompt without pixels, and only the ranks that run an image through a tower decode it.
"""

import copy
import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.errors import UserError
from shardline.rendering import image_tags, placeholders
from shardline.rendering.pictures import ImageInfo
from shardline.rendering.types import ImageRef, ImageValues, TokenIds
from shardline.text import did_you_mean

if TYPE_CHECKING:
    from PIL.Image import Image

# The processor's outputs with one entry for each token. They describe the text, and not the image.
PER_TOKEN_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "labels")
# Integer outputs with at most this many entries, such as `image_grid_thw`, are copied to each `ImageRef`.
# Position ids can then be computed without the pixels.
MAX_SMALL_OUTPUT_ENTRIES = 64
CACHED_SIZES = 1 << 16
# Pillow's code for the filter that we use on the meta device, where some processors warn about their own.
# Every filter gives the same shapes.
BILINEAR = 2
# Qwen's processors read these reliably only when they are built, and not in a call.
BUILD_ONLY_ARGUMENTS = ("min_pixels", "max_pixels")


class Expansion(NamedTuple):
    """What the processor writes for an image of one size."""

    text: str  # It replaces the marker.
    num_placeholders: int
    values: ImageValues  # The small integer outputs, such as `image_grid_thw`.


class ProcessedImage(NamedTuple):
    expansion: Expansion
    tensors: dict[str, Tensor]


class ImageProcessor:
    """Expands markers, and turns pictures into the tensors that the model takes.

    Args:
        processor: The result of transformers' `AutoProcessor`. It is changed to use the arguments.
        model_config: The model's config, which names the placeholder ids.
        arguments: `data.image_args`.

    Attributes:
        call_arguments: The part of `arguments` that each call of `processor` must pass.
        marker: The text that stands for one image in a rendered prompt.
        placeholder_id: The id whose embedding the model replaces with a feature of an image.
        banned_ids: The placeholder ids of images, videos and audio. They are never sampled.
    """

    def __init__(self, processor: Any, model_config: Any, arguments: Mapping[str, Any] | None = None) -> None:
        self.processor = processor
        self.arguments = dict(arguments or {})
        self.call_arguments = _apply_arguments(processor, self.arguments)
        marker = getattr(processor, "image_token", None)
        placeholder_id = _declared_id(model_config, "image")
        if placeholder_id is None:
            placeholder_id = getattr(processor, "image_token_id", None)
        if marker is None or placeholder_id is None:
            raise UserError(
                f"{type(processor).__name__} has no placeholder token for images, so the model cannot be "
                "trained on images."
            )
        self.marker = str(marker)
        self.placeholder_id = int(placeholder_id)
        other_ids = [_declared_id(model_config, modality) for modality in ("video", "audio")]
        self.banned_ids = tuple(sorted({self.placeholder_id, *(id_ for id_ in other_ids if id_ is not None)}))
        banned_tokens = processor.tokenizer.convert_ids_to_tokens(list(self.banned_ids))
        reserved = sorted({self.marker, *filter(None, banned_tokens)}, key=len, reverse=True)
        self._reserved = re.compile("|".join(map(re.escape, reserved)))
        self.expansion = lru_cache(CACHED_SIZES)(self._expansion)
        self._distinct_expansions: dict[Expansion, Expansion] = {}
        self._works_without_pixels = True

    @classmethod
    def load(cls, path: str, arguments: Mapping[str, Any] | None = None) -> "ImageProcessor":
        from transformers import AutoConfig, AutoProcessor

        try:
            processor = AutoProcessor.from_pretrained(path, trust_remote_code=False)
            model_config = AutoConfig.from_pretrained(path, trust_remote_code=False)
        except ImportError as error:
            raise UserError(
                f"The processor of {path} needs a package. The `images` extra has the usual ones. {error}"
            ) from None
        except Exception as error:  # The hub, JSON and each processor raise their own errors.
            raise UserError(f"Cannot load the processor of {path}: {error}") from error
        if getattr(processor, "image_processor", None) is None:
            raise UserError(f"{path} has no image processor, but the run has images or model.vision=true.")
        return cls(processor, model_config, arguments)

    def process(self, picture: "Image") -> ProcessedImage:
        try:
            return self._process(picture)
        except Exception as error:
            size = f"{picture.width} x {picture.height}"
            raise UserError(f"the model's processor refuses an image of {size} pixels: {error}") from None

    def tokenize(self, text: str, picture: "Image") -> list[int]:
        """Returns the processor's own ids for a text with one marker."""
        try:
            outputs = self.processor(
                text=[text], images=[[picture]], add_special_tokens=False, **self.call_arguments
            )
        except Exception as error:
            raise UserError(f"The model's processor refuses a prompt with an image: {error}") from None
        return [int(token) for token in outputs["input_ids"][0]]

    def escape(self, text: str) -> str:
        """Makes sure that a marker or a placeholder in someone's text is spelled out in ordinary tokens."""
        return self._reserved.sub(lambda token: placeholders.for_text(token[0]), text)

    @cached_property
    def framed_marker(self) -> str:
        """What the model's own template writes for an image: <|vision_start|><|image_pad|><|vision_end|>."""
        # Renders an image between two words that no template contains, and takes what stands between them.
        parts = [{"type": "text", "text": "xyzzy"}, {"type": "image"}, {"type": "text", "text": "plugh"}]
        try:
            text = self.processor.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
        except Exception:  # There may be no template.
            return self.marker
        written = text.partition("xyzzy")[2].partition("plugh")[0]
        return written if written.count(self.marker) == 1 else self.marker

    def expand_tags(self, text: str) -> str:
        """Replaces each image tag with the expansion of its image."""

        def expansion_text(tag: re.Match[str]) -> str:
            image = image_tags.image_of(tag)
            return self.expansion(image.width, image.height).text

        return image_tags.PATTERN.sub(expansion_text, text)

    def expand(self, text: str, images: Sequence[ImageInfo]) -> str:
        """Replaces the markers in a rendered prompt, which stand for `images` in that order."""
        first, *pieces = text.split(self.marker)
        if len(pieces) != len(images):
            raise UserError(
                f"the chat template writes {len(pieces)} of {self.marker} for {len(images)} images."
            )
        expanded = [first]
        for image, piece in zip(images, pieces, strict=True):
            expanded += [self.expansion(image.width, image.height).text, piece]
        return "".join(expanded)

    def locate(self, ids: TokenIds, images: Sequence[ImageInfo], offset: int = 0) -> tuple[ImageRef, ...]:
        """Finds `images` in the tokens of an expanded text. `offset` is added to their positions."""
        positions = (np.flatnonzero(ids == self.placeholder_id) + offset).tolist()
        expansions = [self.expansion(image.width, image.height) for image in images]
        expected = sum(expansion.num_placeholders for expansion in expansions)
        if len(positions) != expected:
            raise UserError(f"the prompt has {len(positions)} placeholders, but its images need {expected}.")
        references = []
        first = 0
        for image, expansion in zip(images, expansions, strict=True):
            count = expansion.num_placeholders
            end = positions[first + count - 1] + 1
            references.append(ImageRef(image.digest, positions[first], end, count, expansion.values))
            first += count
        return tuple(references)

    def _expansion(self, width: int, height: int) -> Expansion:
        expansion = self._compute_expansion(width, height)
        return self._distinct_expansions.setdefault(expansion, expansion)  # Many sizes share one long text.

    def _compute_expansion(self, width: int, height: int) -> Expansion:
        import PIL.Image

        if self._works_without_pixels:
            try:
                # On the meta device, resizing and cutting into patches compute only shapes.
                shape_only = torch.empty(3, height, width, dtype=torch.uint8, device="meta")
                return self._process(
                    shape_only, input_data_format="channels_first", resample=BILINEAR
                ).expansion
            except Exception:  # The processor reads the pixels, or it refuses this size.
                pass
        expansion = self.process(PIL.Image.new("RGB", (width, height), "grey")).expansion
        self._works_without_pixels = False  # The size was accepted, so the processor must need pixels.
        return expansion

    def _process(self, picture: Any, **options: Any) -> ProcessedImage:
        outputs = self.processor(
            text=[self.marker],
            images=[[picture]],
            add_special_tokens=False,
            return_tensors="pt",
            return_text_replacement_offsets=True,
            **self.call_arguments | options,
        )
        ids = outputs["input_ids"][0].tolist()
        replacements = outputs.get("text_replacement_offsets")
        if replacements and replacements[0]:
            text = replacements[0][0]["replacement"]
        else:
            text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        tensors = {
            name: value
            for name, value in outputs.items()
            if isinstance(value, Tensor) and name not in PER_TOKEN_OUTPUTS
        }
        values = tuple(
            (name, _as_tuples(value.tolist())) for name, value in tensors.items() if _is_small(value)
        )
        num_placeholders = ids.count(self.placeholder_id)
        if not num_placeholders:
            raise ValueError("it writes no placeholder for the image.")
        return ProcessedImage(Expansion(text, num_placeholders, values), tensors)


def _apply_arguments(processor: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Builds `data.image_args` into the processor, and returns those that each call must repeat.

    A processor's defaults for a call would otherwise override them. transformers only warns of a name that
    it does not know, so that is refused here.
    """
    if not arguments:
        return {}
    image_processor = processor.image_processor
    image_settings = set(getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", ()))
    own_settings = set(inspect.signature(type(processor)).parameters) & set(vars(processor))
    own_settings -= {"chat_template", *processor.get_attributes()}
    for name in arguments:
        if name not in image_settings | own_settings:
            known = sorted(image_settings | own_settings)
            raise UserError(
                f"data.image_args has {name!r}, which {type(processor).__name__} does not take."
                + (did_you_mean(name, known) or f" It takes: {', '.join(known)}.")
            )

    for name in arguments.keys() & own_settings:
        setattr(processor, name, arguments[name])
    for_images = {name: value for name, value in arguments.items() if name in image_settings}
    try:
        settings = copy.deepcopy(image_processor.to_dict() | for_images)
        processor.image_processor = type(image_processor).from_dict(settings)
    except Exception as error:
        raise UserError(f"The model's processor refuses data.image_args: {error}") from None
    return {name: value for name, value in for_images.items() if name not in BUILD_ONLY_ARGUMENTS}


def _declared_id(model_config: Any, modality: str) -> int | None:
    for name in (f"{modality}_token_id", f"{modality}_token_index"):
        value = getattr(model_config, name, None)
        if isinstance(value, int) and value >= 0:
            return value
    return None


def _is_small(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= MAX_SMALL_OUTPUT_ENTRIES


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
