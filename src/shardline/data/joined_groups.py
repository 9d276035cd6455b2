"""Writes all samples of a group as one sample, so that no micro-batch can separate them.

A loss such as DPO's needs both answers of a pair before it can backpropagate through either. The joined
sample holds the answers one after the other. Before each later answer is a `Fork`: the tokens after it attend
only to the first `prefix_length` tokens, and to each other. This joins the answers `a a a` and `b b`:

    prompt:  P P Q
    ids:     a a a | Q b b        forks = (Fork(start=3, prefix_length=2),)

The model computes `P P Q a a a` and `P P Q b b`, and `P P` only once. The prompt's last token `Q` is
repeated, because the output at that token predicts an answer's first token.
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
    length = 0  # The number of ids after the prompt so far. An image's position counts the prompt too.
    for sample in samples:
        if id_pieces:  # A later sample begins with a fork, and then the unshared part of its prompt.
            num_shared = _shared_prefix_length(prompt, sample.prompt, forks)
            repeated = sample.prompt.ids[num_shared:]
            forks.append(Fork(start=length, prefix_length=num_shared))
            shift = len(prompt.ids) + length - num_shared
            images += images_within(sample.prompt.images, num_shared, len(sample.prompt.ids), shift)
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


def _shared_prefix_length(first_prompt: Prompt, prompt: Prompt, forks: Sequence[Fork]) -> int:
    """Returns how many of the first prompt's tokens a later sample can reuse. It repeats the rest of its own.

    A fork can only shorten the context, so no more is shared than every earlier fork has kept. An answer has
    forks of its own if the chat template rewrites the history between its turns.
    """
    if prompt is not first_prompt:
        is_same = np.array_equal(prompt.ids, first_prompt.ids) and prompt.images == first_prompt.images
        if not is_same:  # For example, a pair of plain texts whose first tokens differ.
            return 0
    num_shared = min([len(prompt.ids) - 1, *(fork.prefix_length for fork in forks)])
    for image in prompt.images:
        if image.start < num_shared < image.end:  # No fork may cut an image.
            return image.start
    return num_shared
