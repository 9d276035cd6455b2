"""Episodes of many turns, in which the policy uses tools, plays an environment, or answers a user's agent.

In the rank, `start.Agent` creates each episode as a generator (see trajectory.py), and the rollout scheduler
drives it. Users' code runs in worker processes:

    tools and environments:  episodes.py (rank)        ->  tool_runner.py (worker), mcp_servers.py
    agent.function:          function_agent.py (rank)  <-  channel.py  <-  endpoint/ (HTTP)  <-  the agent
"""
