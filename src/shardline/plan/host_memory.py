"""Estimates the host memory of live episodes, and of a whole node that runs them."""

from typing import NamedTuple

from shardline.config.episode_memory import live_episode_bytes
from shardline.config.inflight import max_live_episodes
from shardline.config.resources import Resources
from shardline.plan.estimate import MemoryEstimate, ceil_div, peak


class LiveEpisodes(NamedTuple):
    """The most episodes that are alive at once on one engine. They all live on its first rank."""

    num_episodes: int
    host_bytes: int


def live_episodes(estimate: MemoryEstimate, training: bool = True) -> LiveEpisodes:
    config = estimate.config
    rollout = config.rollout
    num_groups = config.train.prompts_per_step
    if config.algorithm.filter_groups and config.algorithm.filter_prompts:
        num_groups = config.algorithm.filter_prompts
    num_episodes = max_live_episodes(
        num_groups=num_groups,
        group_size=rollout.samples_per_prompt,
        carry_over=rollout.carry_over if training else 0,
        concurrency=config.agent.concurrency,
        num_engines=ceil_div(estimate.ranks, rollout.tensor_parallel),
    )
    host_bytes = live_episode_bytes(config.agent, num_episodes, estimate.group.sequence_tokens)
    return LiveEpisodes(num_episodes, host_bytes)


def node_bytes(
    estimate: MemoryEstimate, resources: Resources, episodes: LiveEpisodes, node_ranks: int
) -> float:
    """Returns the host memory that a node with `node_ranks` ranks needs for its models and its episodes."""
    rank_bytes = estimate.host_bytes(resources)
    if not estimate.kind.has_own_memory:  # On a CPU, the models compute in host memory too.
        rank_bytes += peak(estimate.phases(resources))
    num_engines = ceil_div(node_ranks, estimate.config.rollout.tensor_parallel)
    return node_ranks * rank_bytes + num_engines * episodes.host_bytes
