"""Gives SGLang the features of images in place of their pixels."""

import hashlib
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from shardline.engine.serving.dispatch import Job


def to_mm_inputs(job: Job) -> Any:
    """Build the job's `MultimodalProcessorOutput`, or return None if it has no images."""
    if job.vision is None or not job.vision.images:
        return None
    from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput

    items = []
    for image in job.vision.images:
        item = MultimodalDataItem(
            modality=Modality.IMAGE,
            offsets=_placeholder_runs(image.is_placeholder, image.ref.start),
            precomputed_embeddings=image.features,
        )
        # SGLang replaces the placeholders with ids that it derives from this. They key its prefix cache.
        item.set_identity(hashlib.sha256(image.ref.digest.encode()).digest())
        items.append(item)

    input_ids = job.input_ids.tolist()
    mm_inputs = MultimodalProcessorOutput(
        mm_items=items,
        padded_input_ids=MultimodalProcessorOutput.build_padded_input_ids(input_ids, items),
        im_token_id=input_ids[job.vision.images[0].ref.start],  # An image begins with a placeholder.
    )
    positions = job.vision.positions
    if positions is not None:
        mm_inputs.mrope_positions = positions
        # What SGLang adds to the index of a sampled token to get its position.
        mm_inputs.mrope_position_delta = (positions.max() + 1 - len(input_ids)).view(1, 1)
    return mm_inputs


def _placeholder_runs(is_placeholder: Tensor, offset: int) -> list[tuple[int, int]]:
    """Return the first and the last index of each run of placeholders."""
    edges = F.pad(is_placeholder.int(), (1, 1)).diff().nonzero().view(-1, 2) + offset
    return [(start, end - 1) for start, end in edges.tolist()]
