"""Estimates the host memory of live episodes, for the memory plan. It imports no torch."""

import math

from shardline.config.schema import AgentConfig

# For a light environment, as benchmarks/live_episodes.py measures it.
PROCESS_BYTES = 5 * 2**20  # The pages that a forked worker no longer shares with its rank.
EPISODE_BYTES = 150 * 2**10  # An episode's thread, and its bookkeeping in the rank.
CLIENT_BYTES = 300 * 2**10  # An allowance for an agent function's event loop and HTTP client.
TOKEN_BYTES = 100  # An allowance for a token in the lists of Python ints that a conversation keeps.


def live_episode_bytes(config: AgentConfig, live_episodes: int, tokens_per_episode: int) -> int:
    """Returns the host memory that this many live episodes take on one rank, in the rank and its workers.

    Whatever the user's own tools, environments and agents allocate comes on top of it.
    """
    if not config.enabled:
        return 0
    bytes_per_episode = EPISODE_BYTES + TOKEN_BYTES * tokens_per_episode
    if config.function:
        bytes_per_episode += CLIENT_BYTES
    num_processes = 1  # For the calls to MCP servers.
    if config.function or config.environment or config.tools:
        num_processes = math.ceil(live_episodes / config.episodes_per_process)
    return live_episodes * bytes_per_episode + num_processes * PROCESS_BYTES
