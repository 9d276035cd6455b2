"""Batches written as text, in the tiny tokenizer's ids."""

import numpy as np

from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample
from support.tiny import TOKENS


def ids_of(text):
    return np.array([TOKENS.index(letter) for letter in text], np.int32)


def batch_of(responses, prompts=None, **fields):
    """One response to each prompt. `fields` go to every Prompt."""
    prompts = prompts or ["say"] * len(responses)
    return Batch(
        [
            Sample(Prompt(row, row, ids_of(prompt), prompt, prompt, **fields), 0, ids_of(response))
            for row, (prompt, response) in enumerate(zip(prompts, responses, strict=True))
        ]
    )
