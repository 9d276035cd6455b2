"""The metrics of a validation, for each data source."""

from collections import defaultdict
from math import comb
from statistics import fmean

from shardline.data.batch import Batch
from shardline.reward.scorer import mean_extras

PASS_MARK = 0.5  # parts right from wrong for 0/1 and -1/+1 rewards alike, with or without a format score


def validation_metrics(batch: Batch) -> dict[str, float]:
    sources = defaultdict(list)
    for i, sample in enumerate(batch.samples):
        sources[sample.prompt.source or "default"].append(i)
    metrics: dict[str, float] = {}
    for source, samples in sources.items():
        metrics |= _source_metrics(source, batch.select(samples))
    return metrics


def _source_metrics(source: str, batch: Batch) -> dict[str, float]:
    assert batch.scores is not None and batch.reward_extras is not None
    several = [
        {f"rewards/{name}": x for name, x in parts.items()} if len(parts) > 1 else {}
        for parts in batch.reward_parts or []
    ]
    means = mean_extras([*batch.reward_extras, *several])
    metrics = {f"val-aux/{source}/timeouts": means.pop("timeouts")}
    core, values = "reward", batch.scores.tolist()
    means |= {"reward": fmean(values), "response_length": batch.lengths.double().mean().item()}
    if "acc" in means:  # a response that has none, as after a timeout, was not found right
        core, values = (
            "acc",
            [acc if isinstance(acc := e.get("acc"), float) else 0.0 for e in batch.reward_extras],
        )
        means["acc"] = fmean(values)

    groups = defaultdict(list)
    for sample, value in zip(batch.samples, values, strict=True):
        groups[sample.prompt.position].append(value > PASS_MARK)
    n = len(batch) // len(groups)
    for key, mean in means.items():
        metrics[f"val-{'core' if key == core else 'aux'}/{source}/{key}/mean@{n}"] = mean
    for k in [*(2**power for power in range((n - 1).bit_length())), n]:
        metrics[f"val-core/{source}/{core}/pass@{k}"] = fmean(pass_at(k, n, sum(g)) for g in groups.values())
    return metrics


def pass_at(k: int, drawn: int, passed: int) -> float:
    """The chance that k of the drawn responses, picked at random, include one that passed."""
    return 1 - comb(drawn - passed, k) / comb(drawn, k)
