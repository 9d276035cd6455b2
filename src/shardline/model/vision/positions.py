"""Multi-axis positions (M-RoPE), from the model's own `get_rope_index`.

That method cannot read a pack. So it is asked about one image at a time, between two text tokens, and
`ImageLayout` puts the answers together. For an image of 2 by 2 tokens:

                  text   image      text
    time          0      1 1 1 1    3
    row           0      1 1 2 2    3
    column        0      1 2 1 2    3

Counted from the image's start, the offsets are these positions minus 1, and the text continues at offset 2.
"""

import inspect
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from shardline.data.packed_images import ImageLayout, ImagePositions, TwoWayLayers
from shardline.rendering.types import ImageRef, ImageValues, TokenIds

CACHED_SIZES = 1024  # Images of one size have the same positions.


def image_layout(model: Any, placeholder_id: int, two_way: TwoWayLayers) -> ImageLayout:
    """Returns the layout of a transformers model's images. The model needs no weights and no tower."""
    owner = next((module for module in model.modules() if hasattr(module, "get_rope_index")), None)
    if owner is None:
        return ImageLayout(placeholder_id, two_way)
    argument_names = inspect.signature(owner.get_rope_index).parameters

    @lru_cache(CACHED_SIZES)
    def positions_of_size(values: ImageValues, id_bytes: bytes) -> ImagePositions:
        # The ids come as bytes so that they can be hashed. The padding adds a text token on either side.
        ids = torch.from_numpy(np.pad(np.frombuffer(id_bytes, np.int32), 1)).long()[None]
        is_placeholder = ids == placeholder_id
        is_placeholder[:, [0, -1]] = False  # The padding's id, 0, could be the placeholder's.
        arguments = {name: torch.tensor(value) for name, value in values}  # such as image_grid_thw
        arguments["input_ids"] = ids
        arguments["mm_token_type_ids"] = is_placeholder.long()
        arguments["attention_mask"] = torch.ones_like(ids)
        arguments = {name: value for name, value in arguments.items() if name in argument_names}
        positions, _ = owner.get_rope_index(**arguments)  # [axes, 1, tokens]
        offsets = positions[:, 0, 1:].long().numpy() - 1
        return ImagePositions(offsets[:, :-1], int(offsets[0, -1]))

    def image_positions(image: ImageRef, ids: TokenIds) -> ImagePositions:
        return positions_of_size(image.values, np.asarray(ids, np.int32).tobytes())

    return ImageLayout(placeholder_id, two_way, image_positions)
