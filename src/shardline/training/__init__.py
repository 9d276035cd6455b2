"""From scored samples to updates of the actor and the critic."""
