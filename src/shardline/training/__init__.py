"""The models as a training loop sees them: their passes, their losses and their updates.

Start with actor.py. `Actor.forward_backward` builds a `PolicyObjective` (policy_objective.py) and runs it
through the sharded model. Every rank holds the same batch and gets the same model outputs, so metrics
are computed locally and still agree on all ranks.
"""
