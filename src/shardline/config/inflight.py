"""How much work a rollout has in flight. Both the rollout and the memory plan use these counts.

A group is the responses to one prompt. A step samples one round of groups, or several with dynamic sampling.
"""

import math


def num_extra_groups(num_groups: int, carry_over: float) -> int:
    """Returns how many groups a round starts in addition to the `num_groups` that it trains on."""
    return math.ceil(num_groups * carry_over - 1e-9)  # Without the margin, 100 * 0.07 would round up to 8.


def max_live_episodes(
    *, num_groups: int, group_size: int, carry_over: float, concurrency: int, num_engines: int
) -> int:
    """Returns how many episodes can be alive at once on the first rank of an engine.

    `agent.concurrency` limits the episodes that generate or wait for a call. With carry-over, an episode can
    also be paused, and then it keeps its environment and its process. A round has to start all its episodes
    to find out which groups are the shortest, so an engine's whole share can be alive. The groups that were
    carried over stay where they are, and in the worst case all of them are on one engine. They also stay
    alive during a validation.

    Args:
        num_groups: The groups that one round trains on. That is `algorithm.filter_prompts` if dynamic
            sampling sets it, and otherwise `train.prompts_per_step`.
        group_size: `rollout.samples_per_prompt`.
        carry_over: `rollout.carry_over`.
        concurrency: `agent.concurrency`.
        num_engines: The number of ranks, divided by the ranks of one engine.
    """
    num_carried = num_extra_groups(num_groups, carry_over) * group_size
    if num_carried == 0:
        return concurrency
    new_per_engine = math.ceil(num_groups * group_size / num_engines)
    return num_carried + max(new_per_engine, concurrency)
