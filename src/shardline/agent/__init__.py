"""Episodes of many turns, in which the policy uses tools, plays an environment, or answers a user's agent.

In each rank (a process of the trainer), `start.Agent` creates each episode as a generator, and the rollout
scheduler drives it. Users' code runs in worker processes that the rank forks:

    tools and environments:  episodes.py (rank)        ->  tool_runner.py (worker), mcp_servers.py
    agent.function:          function_agent.py (rank)  <-  channel.py  <-  endpoint/ (HTTP)  <-  the agent

An episode's calls to a worker form a session, which keeps its state, such as an environment, between calls.
Checkpoints record an unfinished episode's turns and results, and a resumed run replays them. Read
trajectory.py first, which describes this protocol.
"""
