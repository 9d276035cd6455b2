"""Gives vLLM the features of images in place of their pixels."""

from typing import Any

import torch
from torch import Tensor

from shardline.engine.serving.job_images import EncodedImage

MAX_IMAGES = 1 << 20  # in one request. Only the length of a sequence limits them.


def vision_arguments() -> dict[str, Any]:
    """Return the arguments that a run with images adds to vLLM's `EngineArgs`."""
    return {
        # A limit of 0 images would spare us vLLM's unused tower, but its Qwen3-VL would then drop the
        # DeepStack levels.
        "limit_mm_per_prompt": {"image": MAX_IMAGES, "video": 0, "audio": 0},
        "skip_mm_profiling": True,  # it would run the tower
        "mm_processor_cache_gb": 0,
        "skip_tokenizer_init": False,  # vLLM builds the model's processor, to size its encoder cache
    }


def allow_any_image_size(config: Any) -> None:
    """Raise the encoder's budgets. vLLM would wait for ever to schedule an image that exceeds them."""
    scheduler = config.scheduler_config
    max_model_len = config.model_config.max_model_len
    scheduler.max_num_encoder_input_tokens = max(scheduler.max_num_encoder_input_tokens, max_model_len)
    scheduler.encoder_cache_size = max(scheduler.encoder_cache_size, max_model_len)


def bypass_tower(model: Any) -> None:
    """Make the model's encoder return the features that `to_mm_features` has put into the requests."""

    def embed_multimodal(features: Tensor | list[Tensor], **_: Any) -> list[Tensor]:
        return list(features)  # vLLM has stacked the images of a batch if their sizes are equal

    model.embed_multimodal = embed_multimodal


def to_mm_features(images: tuple[EncodedImage, ...]) -> list[Any]:
    """Build a `MultiModalFeatureSpec` for each image."""
    from vllm.multimodal.inputs import (
        MultiModalBatchedField,
        MultiModalFeatureSpec,
        MultiModalFieldElem,
        MultiModalKwargsItem,
        PlaceholderRange,
    )

    specs = []
    for image in images:
        ref = image.ref
        fields = {"features": MultiModalFieldElem(image.features, MultiModalBatchedField())}
        # The model computes its positions from values such as `image_grid_thw`. vLLM keeps the fields that
        # stay on the host even for an image whose tokens it finds in the prefix cache.
        for name, batch_of_one in ref.values:
            value = torch.tensor(batch_of_one).squeeze(0)
            fields[name] = MultiModalFieldElem(value, MultiModalBatchedField(keep_on_cpu=True))
        is_embed = None if image.is_placeholder.all() else image.is_placeholder
        spec = MultiModalFeatureSpec(
            data=MultiModalKwargsItem(fields),
            modality="image",
            identifier=ref.digest,  # the key of the encoder cache, and part of the prefix cache's keys
            mm_position=PlaceholderRange(ref.start, ref.end - ref.start, is_embed),
        )
        specs.append(spec)
    return specs
