"""Runs episodes without a model, for --preview."""

from typing import cast

import numpy as np

from shardline.agent.start import Agent
from shardline.data.batch import Batch, Prompt, Sample, TokenIds
from shardline.engine.interface import Engine, RequestSource, Response, SamplingParams
from shardline.parallel.mesh import Mesh
from shardline.rollout.carried import OpenGroup
from shardline.rollout.rounds import Rounds


class _StandIn:
    """In place of an engine: it answers every turn with the same ids."""

    ranks = 1

    def __init__(self, ids: TokenIds) -> None:
        self.ids = ids

    def run(self, feed: RequestSource) -> None:
        answers: list[Response] = []
        while requests := feed.poll(answers, {}, 1)[0]:
            answers = [
                Response(each.key, self.ids, np.zeros(len(self.ids), np.float32), "stop") for each in requests
            ]


def stand_in_batch(
    prompts: list[Prompt], samples_per_prompt: int, ids: TokenIds, agent: Agent | None, seed: int, mesh: Mesh
) -> Batch:
    """Returns the batch that a policy would give if it answered every turn with `ids`."""
    if not agent:
        return Batch(
            [Sample(prompt, index, ids) for prompt in prompts for index in range(samples_per_prompt)]
        )
    engine = cast(Engine, _StandIn(ids))
    rounds = Rounds(
        "training", seed, samples_per_prompt, SamplingParams(len(ids)), engine, mesh, lambda _: None
    )
    return rounds.fly([OpenGroup(prompt, []) for prompt in prompts], len(prompts), agent, samples_per_prompt)[
        0
    ]
