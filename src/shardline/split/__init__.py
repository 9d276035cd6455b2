"""Connects the two sides of a job with `rollout.ranks`: the ranks that train and the ranks that sample.

Each side runs as if it were a whole job (`groups.py`). The training ranks send one command at a time, and
fetch its reply when they need it (`link.py`). Signals and failures reach every rank through the job's store
(`status.py`), and the actor's weights cross by a reshard (`weights.py`).

Commands and replies travel over gloo. The only NCCL calls that span both sides are the all-to-alls of that
reshard. The main threads start them right after a command, when the sampling ranks are idle. NCCL therefore
sees the same order of calls on every rank, and no GPU spins while it waits for the other side's work.
"""
