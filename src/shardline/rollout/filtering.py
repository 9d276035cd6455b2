"""DAPO's dynamic sampling: a group whose results are all equal has no advantages, so it is replaced."""

from collections.abc import Callable
from typing import Any

from shardline.data.batch import Batch
from shardline.errors import StepFailed
from shardline.reward.function import FAILED, TIMED_OUT
from shardline.reward.scorer import reward_metrics


def sample_varied_groups(
    next_scored_batch: Callable[[], Batch], *, key: str, num_groups: int, max_rounds: int
) -> tuple[Batch, dict[str, float]]:
    """Samples round after round until `num_groups` groups vary in `key`, which is "score" or a reward extra.

    Returns the first `num_groups` such groups, and metrics that cover everything that was sampled.
    """
    batches: list[Batch] = []
    varied: list[list[int]] = []  # For each group that varies, its samples' indices in all batches together.
    while len(varied) < num_groups and len(batches) < max_rounds:
        batch = next_scored_batch()
        offset = sum(len(earlier) for earlier in batches)
        for members in varied_groups(batch, key):
            varied.append([offset + index for index in members])
        batches.append(batch)

    all_samples = Batch.join(batches)
    assert all_samples.scores is not None
    mean_score = all_samples.scores.mean().item()
    num_sampled = len(all_samples.group_members())
    num_dropped = num_sampled - len(varied)
    if len(varied) < num_groups:
        raise StepFailed(
            f"Dynamic sampling dropped {num_dropped} of {num_sampled} groups in {len(batches)} rounds, "
            f"because '{key}' was the same for all of a group's responses (mean score {mean_score:.3g}). "
            f"That leaves {len(varied)} of the {num_groups} that a step needs. Check the reward, and that "
            "the prompts are neither too hard nor too easy; raise algorithm.filter_rounds, "
            "algorithm.filter_prompts or rollout.samples_per_prompt; or set algorithm.filter_groups=null."
        )
    metrics = {
        "filter/rounds": len(batches),
        "filter/dropped_groups": num_dropped,
        "filter/score": mean_score,
    }
    selected = [index for members in varied[:num_groups] for index in members]
    return all_samples.select(selected), metrics | reward_metrics(all_samples)


def varied_groups(batch: Batch, key: str) -> list[list[int]]:
    """Returns the sample indices of each group in which `key` varies. A group of one sample always counts."""
    values = _filter_values(batch, key)
    varied = []
    for members in batch.group_members():
        distinct_values = {values[index] for index in members} - {None}
        if len(members) == 1 or len(distinct_values) > 1:
            varied.append(members)
    return varied


def _filter_values(batch: Batch, key: str) -> list[Any]:
    """Returns each sample's value of `key`, or None where its reward did not give one."""
    assert batch.scores is not None and batch.reward_extras is not None
    extra_names: set[str] = set().union(*batch.reward_extras)
    # As in verl, a reward that is a plain number is its own accuracy.
    if key == "score" or (key == "acc" and key not in extra_names):
        return batch.scores.tolist()
    # A call that failed or timed out might have given the key, so its absence proves nothing then.
    if not extra_names & {key, TIMED_OUT, FAILED}:
        available = ", ".join(sorted({"score", *extra_names}))
        raise StepFailed(f"algorithm.filter_groups is {key!r}, but the reward gives only: {available}.")
    return [extras.get(key) for extras in batch.reward_extras]
