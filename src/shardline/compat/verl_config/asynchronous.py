"""Works out `rollout.lag`, `rollout.ranks` and `rollout.carry_over` for verl's asynchronous trainers.

Each of those trainers lets sampling run some number of batches ahead of training, so a sample's age depends
on timing. If sampling has GPUs of its own (a *split*), the first of those batches becomes a lag of 1, and the
rest becomes carry-over. Otherwise all of it becomes carry-over. Carry-over is capped at one batch.

In verl, the launch command selects the two experimental trainers, one-step-off and fully async. We see only
the settings, so we recognize these trainers by their keys. They have a top-level section `rollout`, which the
table in verl.yaml calls `experimental.rollout`.
"""

from typing import NamedTuple

from shardline.compat.verl_config.table import VerlSettings, full_name
from shardline.errors import UserError

MODE_KEY = "trainer.v1.trainer_mode"
THRESHOLD_KEY = "trainer.v1.sampler.max_off_policy_threshold"
V1_MODES = ("sync", "colocate_async", "separate_async")
ONE_STEP_OFF = "one_step_off"
FULLY_ASYNC = "fully_async"
MAX_CARRY_OVER = 1
CARRY_OVER_AGE = 2  # the most steps that carry-over adds to the age of a token

# verl's defaults
DEFAULT_THRESHOLD = 8
DEFAULT_STALENESS = 0.1
DEFAULT_SYNC_STEP = 4
DEFAULT_GPUS_PER_NODE = 8


class Overlap(NamedTuple):
    lag: int = 0
    ranks: int = 0
    carry_over: float = 0


def trainer_mode(verl: VerlSettings) -> str:
    """Returns one of `V1_MODES`, `ONE_STEP_OFF` or `FULLY_ASYNC`."""
    has_own_keys = any(key.startswith("async_training.") for key in verl.raw)
    if has_own_keys or "experimental.rollout.total_rollout_steps" in verl:
        return FULLY_ASYNC
    if any(key.startswith("experimental.") for key in verl.raw):
        return FULLY_ASYNC if verl.get("data.train_batch_size") == 0 else ONE_STEP_OFF
    mode = verl.get(MODE_KEY, "sync") if verl.get("trainer.use_v1", True) else "sync"
    return str(mode)


def overlap(verl: VerlSettings) -> Overlap:
    mode = trainer_mode(verl)
    if mode == ONE_STEP_OFF:
        return Overlap(lag=1, ranks=_experimental_ranks(verl))
    if mode == FULLY_ASYNC:
        batches_ahead = _number(verl, "async_training.staleness_threshold", DEFAULT_STALENESS)
        if "async_training.partial_rollout" in verl and not verl.get_bool("async_training.partial_rollout"):
            batches_ahead = min(batches_ahead, 1)
        return _split(_experimental_ranks(verl), batches_ahead)
    if mode not in V1_MODES:
        raise UserError(f"the supported values of {MODE_KEY} are {', '.join(V1_MODES)}.")
    if mode == "sync":
        return Overlap()

    batches_ahead = _number(verl, f"trainer.v1.{mode}.num_warmup_batches", 1)
    if mode == "colocate_async":
        result = Overlap(carry_over=min(batches_ahead, MAX_CARRY_OVER))
    else:
        node_key = "rollout.n_gpus_per_node"
        if node_key not in verl:
            node_key = "trainer.n_gpus_per_node"
        ranks = count(verl, "rollout.nnodes") * count(verl, node_key, DEFAULT_GPUS_PER_NODE)
        result = _split(ranks, batches_ahead)
    _check_age(verl, result)
    return result


def updates_per_step(verl: VerlSettings) -> int:
    """Returns how often verl's learning rate schedule advances between two weight updates of the engines."""
    mode = trainer_mode(verl)
    if mode == "separate_async":
        return count(verl, "trainer.v1.separate_async.parameter_sync_step", DEFAULT_SYNC_STEP)
    if mode == FULLY_ASYNC:
        return count(verl, "async_training.trigger_parameter_sync_step", DEFAULT_SYNC_STEP)
    return 1


def fully_async_batch_size(verl: VerlSettings) -> int:
    """Returns the prompts that are trained on between two weight updates of the engines."""
    num_mini_batches = updates_per_step(verl) * count(verl, "async_training.require_batches", 1)
    return num_mini_batches * count(verl, "actor.ppo_mini_batch_size")


def count(verl: VerlSettings, key: str, default: int | None = None) -> int:
    """Returns a setting that must be a positive integer.

    The error's text continues the "cannot use KEY=VALUE: " that `translate.py` puts before it.
    """
    value = verl.get(key, default)
    if type(value) is not int or value < 1:
        name = full_name(key).removeprefix("experimental.")
        raise UserError(f"it needs {name} to be a whole number above 0.")
    return value


def _number(verl: VerlSettings, key: str, default: float) -> float:
    value = verl.get(key, default)
    if type(value) not in (int, float) or not value >= 0:
        raise UserError(f"it needs {key} to be a number that is not negative.")
    return value


def _experimental_ranks(verl: VerlSettings) -> int:
    num_nodes = count(verl, "experimental.rollout.nnodes", 1)
    return num_nodes * count(verl, "experimental.rollout.n_gpus_per_node", DEFAULT_GPUS_PER_NODE)


def _split(ranks: int, batches_ahead: float) -> Overlap:
    lag = 1 if batches_ahead else 0
    carry_over = min(max(batches_ahead - lag, 0), MAX_CARRY_OVER)
    return Overlap(lag, ranks, round(carry_over, 9))  # 1.1 - 1 is a little more than 0.1.


def _check_age(verl: VerlSettings, result: Overlap) -> None:
    """No sample is dropped for its age here, so the settings must keep all of them within verl's bound."""
    if verl.get(THRESHOLD_KEY, DEFAULT_THRESHOLD) is None:
        return
    num_versions = 1 + result.lag + (CARRY_OVER_AGE if result.carry_over else 0)
    if count(verl, THRESHOLD_KEY, DEFAULT_THRESHOLD) < num_versions:
        raise UserError(
            f"with rollout.lag={result.lag} and rollout.carry_over={result.carry_over:g}, {THRESHOLD_KEY} "
            f"must be at least {num_versions}. Raise it, or lower num_warmup_batches."
        )
