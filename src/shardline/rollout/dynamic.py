"""DAPO's dynamic sampling: a group whose results are all equal teaches nothing, so it is replaced."""

from collections import defaultdict
from collections.abc import Callable

from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.errors import StepFailed
from shardline.reward.function import FAILED, TIMED_OUT
from shardline.reward.scorer import reward_metrics


def sample_varied_groups(config: Config, scored: Callable[[int], Batch]) -> tuple[Batch, dict[str, float]]:
    """`scored(count)` samples and scores the next prompts. Rounds go on until the step is full."""
    algorithm, wanted = config.algorithm, config.train.prompts_per_step
    key, per_round = str(algorithm.filter_groups), algorithm.filter_prompts or wanted
    rounds: list[Batch] = []
    kept: list[list[int]] = []
    while len(kept) < wanted and len(rounds) < algorithm.filter_rounds:
        batch = scored(per_round)
        offset = sum(map(len, rounds))
        kept += [[offset + i for i in group] for group in varied_groups(batch, key)]
        rounds.append(batch)
    sampled = per_round * len(rounds)
    everything = Batch.join(rounds)
    assert everything.scores is not None
    mean = everything.scores.mean().item()
    if len(kept) < wanted:
        raise StepFailed(
            f"Dynamic sampling dropped {sampled - len(kept)} of {sampled} groups in {len(rounds)} "
            f"rounds, because '{key}' was the same for all of a group's responses (mean score "
            f"{mean:.3g}). That leaves {len(kept)} of the {wanted} that a step needs. Check the reward, "
            "and that the prompts are neither too hard nor too easy; raise algorithm.filter_rounds, "
            "algorithm.filter_prompts or rollout.samples_per_prompt; or set algorithm.filter_groups=null."
        )
    metrics = {
        "filter/rounds": len(rounds),
        "filter/dropped_groups": sampled - len(kept),
        "filter/score": mean,
    }
    chosen = [i for group in kept[:wanted] for i in group]
    return everything.select(chosen), metrics | reward_metrics(everything)


def varied_groups(batch: Batch, key: str) -> list[list[int]]:
    """The samples of each group in which `key` is not constant. A group of one stays."""
    assert batch.scores is not None and batch.reward_extras is not None
    if key == "acc" and not any(key in extra for extra in batch.reward_extras):
        key = "score"  # as in verl, a reward that is a plain number is its own accuracy
    values = batch.scores.tolist() if key == "score" else [extra.get(key) for extra in batch.reward_extras]
    if not any(key == "score" or {key, TIMED_OUT, FAILED} & set(extra) for extra in batch.reward_extras):
        known = sorted({"score"}.union(*batch.reward_extras))
        raise StepFailed(
            f"algorithm.filter_groups is {key!r}, but the reward gives only: {', '.join(known)}."
        )
    groups = defaultdict(list)
    for i, sample in enumerate(batch.samples):
        groups[sample.prompt.position].append(i)
    return [
        group for group in groups.values() if len(group) == 1 or len({values[i] for i in group} - {None}) > 1
    ]
