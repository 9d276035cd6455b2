"""How failed episodes are scored, and when there are too many of them."""

import logging
from collections.abc import Sequence

from shardline.config.schema import AgentConfig
from shardline.data.samples import Sample
from shardline.errors import StepFailed

log = logging.getLogger(__name__)


def is_unscorable(sample: Sample) -> bool:
    """Whether the sample's whole score is `agent.failure_score`, so that no reward function may see it.

    That is so if its agent or environment raised, or if it failed before the policy had a turn.
    """
    episode = sample.episode
    if episode is None or episode.error is None:
        return False
    return episode.raised or episode.turns == 0


def check_failures(samples: Sequence[Sample], config: AgentConfig) -> None:
    """Warns of failed episodes, and stops the run if more than `agent.max_failures` of them raised.

    Every rank passes the same samples, so every rank decides alike.
    """
    episodes = [sample.episode for sample in samples if sample.episode]
    tracebacks = [episode.error for episode in episodes if episode.raised]
    if tracebacks:
        summary = f"The agent or environment raised an error in {len(tracebacks)} of {len(episodes)} episodes"
        if len(tracebacks) / len(episodes) > config.max_failures:
            raise StepFailed(
                f"{summary}, and agent.max_failures allows {config.max_failures:.0%}. "
                f"Fix the error, or raise that limit. The first error:\n{tracebacks[0]}"
            )
        log.warning(f"{summary}, which scored {config.failure_score:g}. The first error:\n{tracebacks[0]}")

    without_turns = [episode for episode in episodes if not episode.turns]
    reasons = [episode.error for episode in without_turns if episode.error and not episode.raised]
    if reasons:
        log.warning(
            f"{len(reasons)} of {len(episodes)} episodes reached a limit before the policy's first turn, "
            f"so they have no tokens to train on. The first of them: {reasons[0]}"
        )
