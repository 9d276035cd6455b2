"""Turns prompts into scored samples.

Start with `manager.py`, which the training loop calls. It asks `rounds.py` for one round of generation, in
which every engine runs its share of the episodes through `scheduler.py`. A plain response is an episode
with one turn. A group is the set of all samples of one prompt. A prompt's `position` is its number in
the stream over all epochs, so it also identifies the group.
"""
