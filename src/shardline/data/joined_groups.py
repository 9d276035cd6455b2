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
from shardline.rendering.types import Fork, ImageRef, TokenIds, images_within


def join_group(samples: Sequence[Sample]) -> Sample:
    """Returns a sample whose trained tokens are those of `samples`, in order."""
    if len(samples) == 1:
        return samples[0]
    prompt = samples[0].prompt
    id_pieces: list[TokenIds] = []
    mask_pieces = []
    forks: list[Fork] = []
    images: list[ImageRef] = []
    length = 0  # The number of ids so far.
    for sample in samples:
        if id_pieces:
            visible = _visible_tokens(prompt, sample.prompt, forks)
            repeated = sample.prompt.ids[visible:]
            forks.append(Fork(length, visible))
            shift = len(prompt.ids) + length - visible
            images += images_within(sample.prompt.images, visible, len(sample.prompt.ids), shift)
            id_pieces.append(repeated)
            mask_pieces.append(np.zeros(len(repeated), bool))
            length += len(repeated)

        id_pieces.append(sample.ids)
        mask_pieces.append(np.ones(len(sample.ids), bool) if sample.loss_mask is None else sample.loss_mask)
        forks += [fork._replace(start=fork.start + length) for fork in sample.forks]
        images += [
            image.shifted(len(prompt.ids) + length - len(sample.prompt.ids)) for image in sample.images
        ]
        length += len(sample.ids)

    return Sample(
        prompt,
        index=0,
        ids=np.concatenate(id_pieces),
        loss_mask=np.concatenate(mask_pieces),
        forks=tuple(forks),
        images=tuple(images),
    )


def _visible_tokens(first_prompt: Prompt, prompt: Prompt, forks: Sequence[Fork]) -> int:
    """Returns how many of the first prompt's tokens a later sample can reuse. It repeats the rest of its own.

    An earlier answer's forks may have dropped a part of the prompt. Two plain texts that differ from their
    first token on have different prompts.
    """
    if prompt is not first_prompt:
        is_same = np.array_equal(prompt.ids, first_prompt.ids) and prompt.images == first_prompt.images
        if not is_same:
            return 0
    visible = min([len(prompt.ids) - 1, *(fork.prefix_length for fork in forks)])
    for image in prompt.images:
        if image.start < visible < image.end:  # No fork may cut an image.
            return image.start
    return visible
