"""Runs the built-in training loop, for `shardline.train` and the command line."""

import gc

from shardline.config.schema import Config
from shardline.config.user_objects import NO_USER_OBJECTS, Result, UserObjects
from shardline.loops import rl
from shardline.run import Run


def train(config: Config, user_objects: UserObjects = NO_USER_OBJECTS) -> Result:
    """Trains with a config that has been checked already."""
    with Run._for_built_in_loop(config, user_objects) as run:
        for step in run.steps():
            rl.train_step(run, step)
    result = run.result
    del run
    gc.collect()  # The models hold reference cycles, and the caller may need their memory.
    return result
