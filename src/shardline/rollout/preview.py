"""Runs episodes without a model, for --preview."""

from typing import cast

import numpy as np

from shardline.agent.start import Agent
from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample
from shardline.engine.interface import Engine, RequestSource, Response, SamplingParams
from shardline.parallel.mesh import Mesh
from shardline.rendering.types import TokenIds
from shardline.rollout.carried import GroupState
from shardline.rollout.rounds import RoundRunner


class _ConstantEngine:
    """Takes the place of an engine, and answers every request with the same ids."""

    ranks = 1

    def __init__(self, ids: TokenIds) -> None:
        self.ids = ids

    def run(self, source: RequestSource) -> None:
        log_probs = np.zeros(len(self.ids), np.float32)
        responses: list[Response] = []
        while True:
            requests, _ = source.poll(responses, {}, 1)
            if not requests:
                return
            responses = [Response(request.key, self.ids, log_probs, "stop") for request in requests]


def stand_in_batch(
    prompts: list[Prompt], samples_per_prompt: int, ids: TokenIds, agent: Agent | None, seed: int, mesh: Mesh
) -> Batch:
    """Returns the batch that a policy would give if it answered every turn with `ids`."""
    if not agent:
        return Batch(
            [Sample(prompt, index, ids) for prompt in prompts for index in range(samples_per_prompt)]
        )
    engine = cast(Engine, _ConstantEngine(ids))
    sampling = SamplingParams(max_new_tokens=len(ids))
    rounds = RoundRunner("training", seed, samples_per_prompt, sampling, engine, mesh, lambda group: None)
    groups = [GroupState(prompt) for prompt in prompts]
    return rounds.generate(groups, len(groups), agent, concurrency=samples_per_prompt).batch
