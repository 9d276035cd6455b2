"""Whatever drives a run's episodes, and the reward and metrics that come of them."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from shardline.agent.endpoint import OwnAgent
from shardline.agent.episodes import ToolAgent
from shardline.agent.tools import ToolRegistry
from shardline.agent.trajectory import EpisodeSteps, Trajectory
from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects
from shardline.data.batch import Batch, Prompt, Sample
from shardline.engine.interface import SamplingParams
from shardline.errors import UserError
from shardline.plugins import load_function
from shardline.rendering.renderer import Renderer
from shardline.reward.interface import Groups, Score


class Agent:
    """Also the `Reward` of environments and agents. `context` is the most tokens that the models read."""

    name, weight = "environment", 1.0

    def __init__(
        self, config: Config, given: UserObjects, template: Renderer, context: int, shows: bool
    ) -> None:
        self.config, self.template, self.context, agent = config, template, context, config.agent
        self.driver: OwnAgent | ToolAgent
        if agent.function:
            if given.tools or given.environment:
                raise UserError(
                    "agent.function brings its own tools, so tools and environment cannot be given."
                )
            if not template.encoder.chat:
                raise UserError("agent.function needs a chat template. data.template takes a .jinja file.")
            self.code, self.scores = [load_function(agent.function)], True
            self.driver = OwnAgent(agent, self.code[0])
            return
        registry = ToolRegistry(agent, given.tools, given.environment)
        self.code = [*registry.tools.values(), *(kind.make for kind in registry.kinds.values())]
        self.scores = any(kind.hooks & {"step", "get_reward"} for kind in registry.kinds.values())
        self.driver = ToolAgent(agent, template, registry, shows)

    def run_episode(self, prompt: Prompt, index: int, sampling: SamplingParams, purpose: str) -> EpisodeSteps:
        data, key = self.config.data, f"{self.config.seed} {purpose} {prompt.position} environment"
        seed = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=4).digest(), "big") >> 1
        columns = {
            data.prompt_key: prompt.content,
            data.answer_key: prompt.answer,
            data.source_key: prompt.source,
        }
        row = {
            "seed": seed,
            **{name: x for name, x in columns.items() if x not in (None, "")},
            **prompt.extra,
        }
        return self.driver.run_episode(
            Trajectory(self.template, self.config.agent, sampling, self.context, prompt), index, row
        )

    def offer(self, group: Sequence[Sample]) -> None:
        """An episode brings its score along."""

    def start(self, groups: Groups) -> Callable[[], list[Score]]:
        return lambda: [
            Score(sample.episode.reward if sample.episode else None, {}) for sample in chain(*groups)
        ]

    def close(self) -> None:
        self.driver.close()


def episode_metrics(batch: Batch) -> dict[str, Any]:
    if not (episodes := [sample.episode for sample in batch.samples if sample.episode]):
        return {}
    turns = [episode.turns for episode in episodes]
    return {
        "num_turns/mean": fmean(turns),
        "num_turns/max": max(turns),
        "num_turns/min": min(turns),
        **{
            f"agent/tool_{key}": sum(getattr(each, key) for each in episodes)
            for key in ("calls", "errors", "timeouts")
        },
    }
