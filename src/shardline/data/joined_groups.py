"""Writes all samples of a group as one sample, so that no micro-batch can separate them.

A loss such as DPO's needs both answers of a pair before it can backpropagate through either. The joined
sample holds the answers one after the other, and a fork (see sequences.py) hides each from the next:

    prompt:  P P Q
    ids:     a a a | Q b b        forks = (Fork(start=3, prefix_length=2),)

The prompt is still computed once. Only its last token is repeated, because it predicts an answer's first.
"""

from collections.abc import Sequence

import numpy as np

from shardline.data.samples import Prompt, Sample
from shardline.rendering.types import Fork, ImageRef, images_within


def join_group(samples: Sequence[Sample]) -> Sample:
    """Returns a sample whose trained tokens are those of `samples`, in order. They must share a prompt."""
    if len(samples) == 1:
        return samples[0]
    prompt = samples[0].prompt
    prompt_length = len(prompt.ids)
    id_pieces = []
    mask_pieces = []
    forks: list[Fork] = []
    images: list[ImageRef] = []
    length = 0  # The number of ids so far.
    for sample in samples:
        if id_pieces:
            # An earlier answer's own forks may have dropped more of the prompt, which is then repeated too.
            visible = _before_any_image(prompt, min([prompt_length - 1, *(f.prefix_length for f in forks)]))
            forks.append(Fork(length, visible))
            images += images_within(prompt.images, visible, prompt_length, prompt_length + length - visible)
            id_pieces.append(prompt.ids[visible:])
            mask_pieces.append(np.zeros(prompt_length - visible, bool))
            length += prompt_length - visible

        id_pieces.append(sample.ids)
        mask_pieces.append(np.ones(len(sample.ids), bool) if sample.loss_mask is None else sample.loss_mask)
        forks += [fork._replace(start=fork.start + length) for fork in sample.forks]
        images += [image.shifted(length) for image in sample.images]
        length += len(sample.ids)

    return Sample(
        prompt,
        index=0,
        ids=np.concatenate(id_pieces),
        loss_mask=np.concatenate(mask_pieces),
        forks=tuple(forks),
        images=tuple(images),
    )


def _before_any_image(prompt: Prompt, position: int) -> int:
    """Moves a position that lies inside an image to the image's start, because no fork may cut an image."""
    for image in prompt.images:
        if image.start < position < image.end:
            return image.start
    return position
