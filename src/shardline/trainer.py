"""Runs the built-in training loop, for `shardline.train` and the command line."""

import gc

from shardline.config.schema import Config
from shardline.config.user_objects import NO_USER_OBJECTS, Result, UserObjects
from shardline.loops import dpo, reward_model, rl, sft
from shardline.run import Run

LOOPS = {"rl": rl, "sft": sft, "dpo": dpo, "reward_model": reward_model}  # By train.method.


def train(config: Config, user_objects: UserObjects = NO_USER_OBJECTS, restart: bool = False) -> Result:
    """Trains with a config that has been checked already."""
    with Run._for_built_in_loop(config, user_objects, restart, skips_finished_run=True) as run:
        for step in run.steps():
            LOOPS[config.train.method].train_step(run, step)
    result = run.result
    del run
    gc.collect()  # The models hold reference cycles, and the caller may need their memory.
    return result
