"""The metrics that describe a step's batch, under verl's names."""

from typing import Any

import torch
from torch import Tensor

from shardline.data.batch import Batch
from shardline.training.updates import Metrics, token_columns, token_mean


def summarize(batch: Batch, totals: Tensor, max_prompt_tokens: int) -> Metrics:
    columns = token_columns(batch)
    prompt_lengths = torch.tensor([len(sample.prompt.ids) for sample in batch.samples])
    spreads = {
        "critic/score": batch.scores,
        "critic/rewards": totals,
        **{f"critic/{name}": columns.get(name) for name in ("advantages", "returns", "values")},
        "response_length": batch.lengths,
        "prompt_length": prompt_lengths,
    }
    metrics = {
        "response_length/clip_ratio": sum(sample.finish_reason != "stop" for sample in batch.samples)
        / len(batch),
        "prompt_length/clip_ratio": token_mean(prompt_lengths >= max_prompt_tokens),
    }
    for name, numbers in spreads.items():
        if numbers is not None and len(numbers):
            metrics[f"{name}/mean"] = token_mean(numbers)
            metrics[f"{name}/max"], metrics[f"{name}/min"] = float(numbers.max()), float(numbers.min())
    if batch.entropy is not None:
        metrics |= describe_policy(batch, columns["old_log_probs"], batch.entropy)
    if "ref_log_probs" in columns:
        metrics["actor/ref_kl"] = token_mean(columns["old_log_probs"] - columns["ref_log_probs"])
    if "values" in columns and batch.tokens > 1:
        unexplained = (columns["returns"] - columns["values"]).var() / (columns["returns"].var() + 1e-5)
        metrics["critic/vf_explained_var"] = 1 - float(unexplained)
    return metrics


def describe_policy(batch: Batch, log_probs: Tensor, entropy: Any) -> Metrics:
    """From the trainer's own results for these samples, before any update."""
    gaps = (log_probs - token_columns(batch)["sampler_log_probs"]).abs_()
    gaps = gaps if batch.off_policy_mask is None else gaps[~batch.off_policy_mask]
    return {
        "actor/entropy": token_mean(entropy),
        "training/rollout_logprob_gap/mean": token_mean(gaps),
        "training/rollout_logprob_gap/max": float(gaps.max()) if len(gaps) else 0.0,
    }
