"""Gives a sample the form in which a reward model is trained on it: one output, at its last token."""

from dataclasses import replace

import numpy as np

from shardline.data.samples import Sample


def scored_at_last_token(sample: Sample, pad_token_id: int | None) -> Sample:
    """Returns a sample for which the model makes one prediction, after it has read the whole text.

    transformers scores a text at its last token that is not padding, so the text is cut after that token.
    A loss mask marks the tokens that are predicted, and each prediction is the output at the token before.
    To get the output at the last token, a dummy id is appended and marked. The model never reads it:

        text:       P P a a <pad>
        result:     P P a a 0
        loss_mask:      0 0 1
    """
    prompt = sample.prompt
    text_ids = np.concatenate([prompt.ids, sample.ids])
    end = int(np.flatnonzero(text_ids != pad_token_id).max(initial=0)) + 1
    if end < len(prompt.ids):
        prompt = replace(prompt, ids=prompt.ids[:end])
    ids = np.append(text_ids[len(prompt.ids) : end], text_ids.dtype.type(0))
    is_last = np.arange(len(ids)) == len(ids) - 1
    return replace(sample, prompt=prompt, ids=ids, loss_mask=is_last)
