"""Plain transformers, one sequence at a time, as the reference for the GPU check."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from shardline.data.samples import Sample
from shardline.runtime.device import claim_device

FLOAT32_TOLERANCE = 1e-3
# In bfloat16, a result may be this many times as far from float32 as plain transformers in bfloat16 is.
BFLOAT16_FACTOR = 3


def load_plain_model(path: str, dtype: torch.dtype) -> Any:
    model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, attn_implementation="eager")
    return model.to(claim_device())


def plain_log_probs(model: Any, samples: list[Sample]) -> Tensor:
    """Returns the log-probs of the responses' tokens, joined into one row."""
    rows = []
    for sample in samples:
        ids = torch.tensor([*sample.prompt.ids, *sample.ids], device=model.device).long()
        response_length = len(sample.ids)
        logits = model(ids[None, :-1], logits_to_keep=response_length).logits[0]  # [response, vocabulary]
        targets = ids[-response_length:, None]
        rows.append(logits.float().log_softmax(-1).gather(1, targets)[:, 0])
    return torch.cat(rows)


@torch.no_grad()
def max_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.to(expected) - expected).abs().max())


@torch.no_grad()
def relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Returns the norm of the difference over the norm of `expected`, with each list as one vector."""
    squared_error = sum((a.to(b) - b).square().sum() for a, b in zip(actual, expected, strict=True))
    squared_norm = sum(tensor.square().sum() for tensor in expected)
    return float((squared_error / squared_norm).sqrt())
