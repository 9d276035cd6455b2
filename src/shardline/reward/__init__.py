"""Scores samples with built-in rules, user functions and reward models.

`scorer.Scorer` adds up the sources of reward, each of which implements `interface.Reward`. A batch is scored
in three stages, so that scoring can overlap other work:

1. During the rollout, a rank may `offer` each group that it has finished.
2. With the whole batch, all ranks call `start`, which submits the work that is left.
3. All ranks call the function that `start` returned, which waits for the scores.
"""
