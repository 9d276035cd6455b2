"""Finds out how a model can be trained on images, with its real processor and a tiny random copy of it.

The reference is the copy's own forward pass on pixels, one sequence at a time. The probe asks in order:

1. Do we give that forward pass exactly what the processor would? If not, the model is refused.
2. Is a text token's output independent of later text and later images? If not, the model is refused.
3. Does a pack give the same logits, when each image is encoded alone and put in as features? This is tried
   with causal attention, and with each kind of attention that runs both ways within an image. If none
   agrees, the model takes the plain path: its own forward pass on pixels, one sequence at a time.
"""

import inspect
import warnings
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from shardline.data.image_store import ImageStore
from shardline.data.packed_images import ImageLayout, TwoWayLayers
from shardline.data.packing import Pack
from shardline.data.sequences import TokenSequence
from shardline.errors import UserError
from shardline.model.kernels.attention import PACKED_ATTENTION
from shardline.model.probe.capabilities import (
    NUM_SEEDS,
    Capabilities,
    HashableConfig,
    is_close,
    passes,
    plain_head,
    prepare_for_packs,
    probe_model,
    summarize,
)
from shardline.model.probe.tiny_model import random_model, tiny_model_context
from shardline.model.probe.tiny_tower import accept_real_ids, shrunken_vision_configs
from shardline.model.vision.features import decoder_inputs, encode_image
from shardline.model.vision.inputs import ImageInputs
from shardline.model.vision.positions import image_layout
from shardline.model.vision.tower import remove_language_model
from shardline.parallel.collectives import ALONE
from shardline.rendering.image_processor import ImageProcessor
from shardline.rendering.types import ImageRef, TokenIds, images_within
from shardline.weights.building import ModelParts, empty_model, parameter_count

if TYPE_CHECKING:
    from PIL.Image import Image

CPU = torch.device("cpu")
MAX_TINY_PARAMETERS = 200_000_000
# One wide and one tall picture tell rows from columns. They are thin, so that processors cut few tiles.
PICTURE_SIZES = ((200, 56), (60, 170))
# The text before the first image, between the two, and after the second. Each is longer than the tiny model's
# sliding window.
TEXTS = ("1 2 3 4 5 6 7 8 9 ", " a b c d e f g h i j ", " k l m n o p q r s t")


class _Example(NamedTuple):
    """A sequence with two images."""

    ids: TokenIds
    images: tuple[ImageRef, ...]
    inputs: ImageInputs

    @property
    def prefix_length(self) -> int:
        """The length of a prefix that has the first image and some text after it."""
        first, second = self.images
        return (first.end + second.start) // 2

    def model_inputs(self, length: int) -> dict[str, Tensor]:
        """Returns the arguments of the model's own forward pass for a prefix."""
        ids = self.ids[:length]
        image_inputs = self.inputs(ids, images_within(self.images, 0, length))
        return {"input_ids": torch.from_numpy(ids).long()[None], **image_inputs}


def probe_with_images(config: Any, processor: ImageProcessor) -> Capabilities:
    """Returns a model's capabilities in a run with images, or raises a `UserError`. The result is cached."""
    return _probe_cached(HashableConfig(config.to_json_string(use_diff=False), config), processor)


@lru_cache(maxsize=8)
def _probe_cached(key: HashableConfig, processor: ImageProcessor) -> Capabilities:
    config = key.config
    text_capabilities = probe_model(config)
    with warnings.catch_warnings(action="ignore"):
        example = _checked_example(config, processor)
        reason = ""
        for tiny_settings in shrunken_vision_configs(config):
            try:
                return _probe_with_retry(config, tiny_settings, text_capabilities, example)
            except UserError:
                raise
            except Exception as error:
                reason = f"no tiny copy of it could be run with images for a test ({summarize(error)})"
    return _plain_path(text_capabilities, reason, "eager")


def _probe_with_retry(
    config: Any, tiny_settings: dict[str, Any], text_capabilities: Capabilities, example: _Example
) -> Capabilities:
    """Probes one tiny config, and again with other random weights if it does worse than on text alone.

    As with text, a near tie between two experts can make correct code disagree.
    """
    capabilities = None
    for seed in range(NUM_SEEDS):
        with tiny_model_context(config, seed), torch.no_grad():
            tiny_config = type(config).from_dict(deepcopy(tiny_settings))
            capabilities = _ImageProbe(tiny_config, text_capabilities, example).run()
        if capabilities and capabilities.supports_packing == text_capabilities.supports_packing:
            break
    if capabilities is None:
        raise _refusal(config, "with images, a token's logits depend on the tokens after it")
    return capabilities


def _checked_example(config: Any, processor: ImageProcessor) -> _Example:
    """Makes the example, and refuses a model whose inputs cannot be made from token ids and images."""
    store = ImageStore(processor)
    inputs = ImageInputs(store, torch.float32, CPU)
    pictures = [noise_picture(*size) for size in PICTURE_SIZES]
    text = processor.marker.join(TEXTS)
    try:
        example = _Example(*store.encode(text, pictures), inputs)
        actual = example.model_inputs(len(example.ids))
        expected = inputs.run_processor(text, pictures)
    except Exception as error:
        raise _refusal(config, f"its processor fails on two images in a text ({summarize(error)})") from None

    expected.pop("attention_mask", None)
    for name, tensor in expected.items():
        if name not in actual or not torch.equal(actual[name], tensor.to(actual[name].dtype)):
            raise _refusal(config, f"its processor's {name} do not follow from the tokens and images alone")
    argument_names = inspect.signature(empty_model(config, torch.float32, None).forward).parameters
    pixel_names = [name for name, tensor in actual.items() if tensor.is_floating_point()]
    if not any(name in argument_names for name in pixel_names):
        raise _refusal(config, f"it takes no {' or '.join(pixel_names)}, which the actor's processor makes")
    return example


def noise_picture(width: int, height: int) -> "Image":
    import PIL.Image

    return PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def _refusal(config: Any, reason: str) -> UserError:
    return UserError(f"{config.name_or_path} ({config.model_type}) cannot be trained on images: {reason}.")


def _plain_path(text_capabilities: Capabilities, reason: str, attention: str | None) -> Capabilities:
    """Describes a model that runs one sequence at a time. `attention=None` is transformers' default."""
    return Capabilities(
        plain_head=text_capabilities.plain_head,
        attention=attention,
        no_packing_reason=text_capabilities.no_packing_reason or reason,
        is_causal=text_capabilities.is_causal,
        tiny_config=text_capabilities.tiny_config,
    )


class _ImageProbe:
    """Runs the last two tests of the module's docstring on one tiny model with random weights."""

    def __init__(self, tiny_config: Any, text_capabilities: Capabilities, example: _Example) -> None:
        self.tiny_config = tiny_config
        self.text_capabilities = text_capabilities
        self.example = example
        if parameter_count(empty_model(tiny_config, torch.float32, None)) > MAX_TINY_PARAMETERS:
            raise ValueError("its tower could not be made small")
        self.reference = random_model(tiny_config, "eager", vision=True)
        accept_real_ids(self.reference)

    def run(self) -> Capabilities | None:
        """Returns None if the model is not causal. Raises an error if its own forward pass does not work."""
        example = self.example
        expected = self._logits(self.reference, len(example.ids))
        if not expected.isfinite().all():
            raise ValueError("its outputs are not finite")
        prefix_logits = self._logits(self.reference, example.prefix_length)
        # An image's own tokens may attend both ways, so the test is on the text that follows it.
        after_image = slice(example.images[0].end, example.prefix_length)
        if not is_close(prefix_logits[after_image], expected[after_image]):
            return None

        reason = "it gives different results when sequences with images are packed"
        if self.text_capabilities.supports_packing:
            try:
                capabilities = self._try_packing(expected)
                if capabilities:
                    return capabilities
            except Exception as error:
                reason = f"it fails on packed sequences with images ({summarize(error)})"

        def default_agrees() -> bool:
            with_default_attention = self._copy_with_attention(None)
            return is_close(self._logits(with_default_attention, example.prefix_length), prefix_logits)

        attention = None if passes(default_agrees) else "eager"
        return _plain_path(self.text_capabilities, reason, attention)

    def _logits(self, parts: ModelParts, length: int) -> Tensor:
        return parts.model(**self.example.model_inputs(length), use_cache=False).logits[0]

    def _copy_with_attention(self, attention: str | None) -> ModelParts:
        parts = ModelParts(empty_model(self.tiny_config, torch.float32, attention), vision=True)
        parts.model.load_state_dict(self.reference.model.state_dict(), assign=True)
        accept_real_ids(parts)
        return parts

    def _try_packing(self, expected: Tensor) -> Capabilities | None:
        """Returns the capabilities of the packed model, or None if packing changes its results."""
        example = self.example
        tower = self._copy_with_attention(None)
        remove_language_model(tower, torch.float32)
        features = {image.digest: encode_image(tower, image, example.inputs) for image in example.images}

        packed = self._copy_with_attention(PACKED_ATTENTION)
        prepare_for_packs(packed)
        # A trained tower stays inside the packed model, and must give the same features there.
        first_image = example.images[0]
        if not is_close(encode_image(packed, first_image, example.inputs), features[first_image.digest]):
            return None

        expected_logits = expected[example.prefix_length - 1 :]
        for two_way in get_args(TwoWayLayers):
            layout = image_layout(packed.model, example.inputs.store.processor.placeholder_id, two_way)
            if is_close(self._packed_logits(packed, layout, features), expected_logits):
                deepstack_depth = len(features[first_image.digest]) - 1
                return replace(self.text_capabilities, two_way=two_way, deepstack_depth=deepstack_depth)
        return None

    def _packed_logits(self, packed: ModelParts, layout: ImageLayout, features: dict[str, Tensor]) -> Tensor:
        """Returns the logits from the prefix's last token on, with other sequences in the pack."""
        example = self.example
        prompt, continuation = np.split(example.ids, [example.prefix_length])
        some_text = example.ids[-3:]
        sequences = [
            TokenSequence(some_text),  # an unrelated sequence
            TokenSequence(prompt, some_text, images=example.images[:1]),  # another response to the prompt
            TokenSequence(prompt, continuation, images=example.images),  # the example
        ]
        pack = Pack(sequences, CPU, layout=layout)
        assert pack.images
        pack_features = pack.images.features(lambda image: features[image.digest])
        inputs = decoder_inputs(packed.embedding, pack.ids[None], pack.images.indices, pack_features)
        outputs = packed.backbone(
            **inputs, position_ids=pack.position_ids, use_cache=False, pack=pack, sequence=ALONE
        )
        hidden = outputs.last_hidden_state[0, pack.prediction_indices[-sequences[-1].predictions :]]
        return plain_head(packed.config).logits(packed.head(hidden))
