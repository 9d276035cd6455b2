"""The metrics that describe a step's batch, under verl's names."""

from collections import defaultdict

import torch
from torch import Tensor

from shardline.data.batch import Batch
from shardline.training.step import Metrics


def mean_or_zero(values: Tensor) -> float:
    """Returns the mean, or 0 for an empty tensor."""
    return float(values.sum()) / max(len(values), 1)


def batch_metrics(batch: Batch, max_prompt_tokens: int) -> Metrics:
    """Describes the columns that the batch has. verl logs scores and advantages under `critic/`."""
    prompt_lengths = torch.tensor([len(sample.prompt.ids) for sample in batch.samples])
    truncated = sum(sample.finish_reason != "stop" for sample in batch.samples)
    metrics = {
        "response_length/clip_ratio": truncated / len(batch),
        "prompt_length/clip_ratio": mean_or_zero(prompt_lengths >= max_prompt_tokens),
    }
    distributions = {
        "critic/score": batch.scores,
        "critic/rewards": batch.get("totals", batch.scores),
        "critic/advantages": batch.advantages,
        "critic/returns": batch.get("returns", batch.advantages),
        "critic/values": batch.values,
        "response_length": batch.lengths,
        "prompt_length": prompt_lengths,
    }
    for name, values in distributions.items():
        if values is not None and len(values):
            metrics[f"{name}/mean"] = mean_or_zero(values)
            metrics[f"{name}/max"] = float(values.max())
            metrics[f"{name}/min"] = float(values.min())
    if batch.teacher_log_probs is not None and batch.old_log_probs is not None:
        metrics |= _teacher_kl_metrics(batch, batch.old_log_probs - batch.teacher_log_probs)
    if batch.teacher_top_log_probs is not None:
        masses = batch.by_chunks(lambda chunk: chunk["teacher_top_log_probs"].exp().sum(1))
        metrics["teacher/mass"] = mean_or_zero(masses)
    if batch.values is not None and batch.returns is not None and batch.tokens > 1:
        unexplained = (batch.returns - batch.values).var() / (batch.returns.var() + 1e-5)
        metrics["critic/vf_explained_var"] = 1 - float(unexplained)
    return metrics


def _teacher_kl_metrics(batch: Batch, estimates: Tensor) -> Metrics:
    """Averages the per-token estimates over the batch, and over each data source."""
    metrics = {"teacher/kl": mean_or_zero(estimates)}
    samples_by_source = defaultdict(list)
    for index, sample in enumerate(batch.samples):
        if sample.prompt.source:
            samples_by_source[sample.prompt.source].append(index)
    sums = batch.sum_per_sample(estimates)
    for source, samples in samples_by_source.items():
        num_tokens = max(int(batch.lengths[samples].sum()), 1)
        metrics[f"teacher/sources/{source}/kl"] = float(sums[samples].sum()) / num_tokens
    return metrics


def policy_metrics(batch: Batch, log_probs: Tensor, entropy: Tensor) -> Metrics:
    """Describes the actor's outputs for a batch, and how far they are from the engine's."""
    metrics = {"actor/entropy": mean_or_zero(entropy)}
    if batch.sampler_log_probs is not None:
        gaps = (log_probs - batch.sampler_log_probs).abs_()
        if batch.off_policy_mask is not None:
            if batch.off_policy_mask.any():
                metrics["training/off_policy/logprob_gap/mean"] = mean_or_zero(gaps[batch.off_policy_mask])
            gaps = gaps[~batch.off_policy_mask]
            # With a lag, older weights have usually sampled every token, and a gap of 0 would mislead.
            if not len(gaps) and "policy_versions" in batch:
                return metrics
        metrics["training/rollout_logprob_gap/mean"] = mean_or_zero(gaps)
        metrics["training/rollout_logprob_gap/max"] = float(gaps.max()) if len(gaps) else 0.0
    return metrics
