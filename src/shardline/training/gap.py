"""Compares the engine's log-probs with the trainer's, before a run's first update."""

import logging

import numpy as np
import torch
from torch import Tensor

from shardline.config.schema import Config
from shardline.data.batch import Batch, Sample
from shardline.errors import StepFailed
from shardline.model.sharded import ShardedModel

LIMITS = {torch.float32: 0.01, torch.bfloat16: 0.15}  # benchmarks/logprob_gap.py measures both sides of them
BANDS, SMALLEST_BAND = 8, 32  # tokens: the mean of fewer would be noise
CHECKED = 32  # samples, where the step has no pass that gives all of them

log = logging.getLogger(__name__)


def positions_of(sample: Sample) -> Tensor:
    """Of the trained tokens, counted from the start of the prompt."""
    after = np.arange(len(sample.ids)) if sample.loss_mask is None else np.flatnonzero(sample.loss_mask)
    return torch.from_numpy(after + len(sample.prompt.ids))


def band_gaps(gaps: Tensor, positions: Tensor) -> list[tuple[float, int]]:
    """Each band's mean and first position. The last band is halved on and on: a window may end only there."""
    positions, order = positions.sort(stable=True)
    count = max(1, min(BANDS, len(gaps) // SMALLEST_BAND))
    starts = [len(gaps) * band // count for band in range(count)]
    while len(gaps) - starts[-1] >= 2 * SMALLEST_BAND:
        starts.append((starts[-1] + len(gaps)) // 2)
    bands = gaps[order].tensor_split(starts[1:])
    return [(float(band.mean()), int(positions[start])) for band, start in zip(bands, starts, strict=True)]


def check_gap(config: Config, actor: ShardedModel, batch: Batch, resumed: bool) -> None:
    """Collective."""
    rollout, setting = config.rollout, config.rollout.max_logprob_gap
    if setting is None or not batch.tokens:
        return
    longest = sorted(
        range(len(batch)), key=lambda i: -len(batch.samples[i].prompt.ids) - len(batch.samples[i].ids)
    )
    if batch.old_log_probs is None:
        batch = batch.select(longest[:CHECKED])
        counted, batch.old_log_probs = actor.flop_counter.flops, actor.forward(batch).log_probs
        actor.flop_counter.flops = counted
    assert batch.old_log_probs is not None and batch.sampler_log_probs is not None
    batch = batch.select(longest[: 8 * CHECKED]) if len(batch) > 8 * CHECKED else batch
    gaps = (batch.old_log_probs - batch.sampler_log_probs).abs()  # type: ignore[operator]
    positions = torch.cat([positions_of(sample) for sample in batch.samples])
    fresh = slice(None) if batch.off_policy_mask is None else ~batch.off_policy_mask
    if not len(gaps[fresh]):
        return
    bands = band_gaps(gaps[fresh], positions[fresh])
    limit = LIMITS[actor.dtype] / min(1.0, rollout.temperature) if setting == "auto" else setting
    if not (over := [(gap, start) for gap, start in bands if gap > limit]):
        return
    engine, late = actor.config.rollout.engine, bands[0][0] <= limit
    cause = "RoPE, a norm or a scale that the engine reads otherwise than transformers does"
    cause = "a sliding window or a RoPE scaling that the engine lacks" if late else cause
    arguments = {"sglang": rollout.sglang, "vllm": rollout.vllm}.get(engine, {})
    quantized = any(arguments.get(key) for key in ("quantization", "kv_cache_dtype", "torchao_config"))
    said = (
        f"The {engine} engine and the trainer disagree on the same tokens: their log-probs differ by up to "
        f"{max(over)[0]:.3g} on average{f', from position {over[0][1]} on' if late else ''}, and "
        f"rollout.max_logprob_gap allows {limit:.3g}. The likely cause is "
        f"{'its quantization' if quantized else cause}."
    )
    if setting == "auto" and (resumed or quantized or config.algorithm.importance != "none"):
        log.warning(said)
        return
    way_out = "Set rollout.engine=torch" if engine != "torch" else "Try model.dtype=float32"
    raise StepFailed(
        f"{said} Nothing has been updated.\n{way_out}, or accept the gap with algorithm.importance=token "
        "or a larger rollout.max_logprob_gap."
    )
