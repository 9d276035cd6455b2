"""Runs the built-in training loop, for `shardline.train` and the command line."""

import gc
from collections.abc import Callable

from shardline.config.schema import Config
from shardline.config.user_objects import NO_USER_OBJECTS, Result, UserObjects
from shardline.loops import dpo, reward_model, rl, sft
from shardline.run import Run

TRAIN_STEPS: dict[str, Callable[[Run, int], object]] = {  # By train.method.
    "rl": rl.train_step,
    "sft": sft.train_step,
    "dpo": dpo.train_step,
    "reward_model": reward_model.train_step,
}


def train(config: Config, user_objects: UserObjects = NO_USER_OBJECTS) -> Result:
    """Trains with a config that has been checked already."""
    with Run._for_built_in_loop(config, user_objects) as run:
        for step in run.steps():
            TRAIN_STEPS[config.train.method](run, step)
    result = run.result
    del run
    gc.collect()  # The models hold reference cycles, and the caller may need their memory.
    return result
