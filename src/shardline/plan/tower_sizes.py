"""The memory of a vision tower: its weights, and its activations for each token of an image."""

from dataclasses import dataclass
from typing import Any

import torch

from shardline.weights.building import AUDIO, TOWER, ModelParts, empty_model

# The settings by which a family says how many patches along a side of an image become one token.
MERGE_KEYS = (
    "spatial_merge_size",
    "scale_factor",
    "downsample_factor",
    "pooling_kernel_size",
    "merge_size",
)
ASSUMED_WIDTH = 1024
ASSUMED_DEPTH = 24
# A block saves about this many tensors of the tower's width, and of its MLP's, for the backward pass.
WIDTH_TENSORS = 10
MLP_TENSORS = 3


@dataclass(frozen=True)
class TowerSizes:
    """The sizes of a tower with its projector. Activations are in elements per placeholder token."""

    parameters: int
    is_trained: bool
    # Whether each rank holds the tower whole and once for all models. If not, it is in FSDP2's root unit.
    is_shared: bool
    block_elements: float  # what one block holds while it computes
    saved_elements: float  # the inputs of all blocks, from which a trained tower recomputes them


def measure_tower(hf_config: Any, is_trained: bool, is_packed: bool) -> TowerSizes:
    parts = ModelParts(empty_model(hf_config, torch.float32, None), vision=True)
    keys = [key for key in hf_config.sub_configs if TOWER.search(key) and not AUDIO.search(key)]
    tower_config = getattr(hf_config, keys[0]) if keys else None
    width = _setting(tower_config, "embed_dim", "hidden_size") or ASSUMED_WIDTH
    mlp_width = _setting(tower_config, "intermediate_size") or 4 * width
    depth = _setting(tower_config, "num_hidden_layers", "depth") or ASSUMED_DEPTH
    patches_per_token = _patches_per_token(hf_config, tower_config)
    return TowerSizes(
        parameters=sum(tensor.numel() for tensor in parts.vision_tensors().values()),
        is_trained=is_trained,
        is_shared=is_packed and not is_trained,
        block_elements=patches_per_token * (WIDTH_TENSORS * width + MLP_TENSORS * mlp_width),
        saved_elements=patches_per_token * depth * width if is_trained else 0,
    )


def _patches_per_token(hf_config: Any, tower_config: Any) -> float:
    """Returns how many patches the tower reads for each placeholder, or 1 if the config does not say."""
    merged_side = _setting(hf_config, *MERGE_KEYS) or _setting(tower_config, *MERGE_KEYS)
    if merged_side:
        return merged_side**2
    tokens = _setting(hf_config, "mm_tokens_per_image", "image_seq_length")
    image_size = _setting(tower_config, "image_size")
    patch_size = _setting(tower_config, "patch_size")
    if tokens and image_size and patch_size:
        return max(1, (image_size // patch_size) ** 2 / tokens)
    return 1


def _setting(config: Any, *keys: str) -> int:
    """Returns the first of these settings that is a positive integer, or 0."""
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
