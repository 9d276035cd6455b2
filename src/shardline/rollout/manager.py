"""From prompts to a scored batch."""

import logging
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shardline.agent.start import Agent, episode_metrics
from shardline.config.schema import Config
from shardline.data.batch import Batch, Prompt
from shardline.data.prompts import PromptSet
from shardline.data.stream import PromptStream
from shardline.engine.interface import Engine, SamplingParams
from shardline.errors import StepFailed, UserError
from shardline.monitor.clock import PhaseTimer
from shardline.parallel.mesh import Mesh
from shardline.rendering.tokenizer import stop_ids
from shardline.reward.scorer import Scorer, reward_metrics
from shardline.rollout.carried import OpenGroup
from shardline.rollout.dynamic import sample_varied_groups
from shardline.rollout.rounds import Rounds
from shardline.rollout.validation import validation_metrics
from shardline.runtime.cpu import return_freed_memory
from shardline.training.updates import Metrics

log = logging.getLogger(__name__)


class RolloutManager:
    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        tokenizer: Any,
        engine: Engine,
        scorer: Scorer,
        clock: PhaseTimer,
        agent: Agent | None = None,
    ) -> None:
        self.config, self.mesh, self.engine, self.scorer, self.clock = config, mesh, engine, scorer, clock
        rollout = config.rollout
        stops = () if rollout.ignore_eos else tuple(stop_ids(config.model.path, tokenizer))
        self.settings = {
            purpose: SamplingParams(
                section.max_new_tokens or rollout.max_new_tokens,
                section.temperature,
                section.top_p,
                section.top_k,
                stops,
                rollout.stop,
                return_sampling_mask=config.algorithm.sampling_mask and purpose == "training",
                return_routed_experts=config.algorithm.routing_replay and purpose == "training",
            )
            for purpose, section in (("training", rollout), ("validation", rollout.validation))
        }
        self.agent, self.carried = agent, list[OpenGroup]()
        self.rounds = {
            purpose: Rounds(
                purpose,
                config.seed,
                section.samples_per_prompt,
                self.settings[purpose],
                engine,
                mesh,
                scorer.offer,
            )
            for purpose, section in (("training", rollout), ("validation", rollout.validation))
        }
        for purpose in ("training", "validation") if config.data.validation else ("training",):
            settings = (
                f"{key}={value}" for key, value in vars(self.settings[purpose]).items() if value is not False
            )
            log.info(f"Sampling for {purpose}: {', '.join(settings)}")

    def sample(self, stream: PromptStream) -> tuple[Batch, Callable[[], Metrics]]:
        """A step's batch, and a collective that waits for its scores and returns their metrics."""
        if self.config.algorithm.filter_groups:
            batch, metrics = sample_varied_groups(
                self.config, lambda count: self._scored(partial(self._next, stream, count))
            )
            return batch, lambda: metrics | self._finish(batch)
        batch, wait = self._start(partial(self._next, stream, self.config.train.prompts_per_step))

        def scoring() -> Metrics:
            wait()
            return reward_metrics(batch) | self._finish(batch)

        return batch, scoring

    def validate(self, prompts: PromptSet) -> tuple[Batch, Metrics]:
        def generate() -> Batch:
            groups = _taken(lambda: [prompts.prompt(i, i) for i in range(len(prompts))])
            return self._generate(groups, len(groups), "validation")[0]

        batch = self._scored(generate)
        return batch, validation_metrics(batch) | {
            f"val-aux/{key}": x for key, x in episode_metrics(batch).items()
        }

    def _next(self, stream: PromptStream, count: int) -> Batch:
        """So many groups, from those that were carried over and new ones."""
        extra = math.ceil(count * self.config.rollout.carry_over - 1e-9)
        groups = self.carried + _taken(partial(stream.take, max(0, count + extra - len(self.carried))))
        groups = [
            group._replace(waits=min(group.waits, 1)) if at >= count else group
            for at, group in enumerate(groups)
        ]
        batch, self.carried = self._generate(groups, count, "training")
        if self.config.rollout.carry_over or any(group.records for group in groups):
            stale = [
                torch.arange(length) < sample.off_policy_tokens
                for sample, length in zip(batch.samples, batch.lengths, strict=True)
            ]
            batch.off_policy_mask = torch.cat(stale)
        return batch

    def _generate(self, groups: list[OpenGroup], wanted: int, purpose: str) -> tuple[Batch, list[OpenGroup]]:
        rounds = self.rounds[purpose]
        if self.agent or len(groups) > wanted or any(group.records for group in groups):
            return rounds.fly(
                groups, wanted, self.agent, self.config.agent.concurrency if self.agent else sys.maxsize
            )
        return rounds.respond([group.prompt for group in groups]), []

    def _start(self, generate: Callable[[], Batch]) -> tuple[Batch, Callable[[], None]]:
        with self.clock.phase("gen"):
            batch = generate()
            if batch.tokens > 1 << 20:  # the engine's responses leave holes that no large tensor fits
                return_freed_memory()
        with self.clock.phase("reward"):
            return batch, self.scorer.start(batch)

    def _scored(self, generate: Callable[[], Batch]) -> Batch:
        batch, wait = self._start(generate)
        with self.clock.phase("reward"):
            wait()
        return batch

    def _finish(self, batch: Batch) -> Metrics:
        metrics = self._penalise_overlong(batch) | episode_metrics(batch)
        if batch.off_policy_mask is not None:
            metrics |= {
                "rollout/carried_groups": len(self.carried),
                "rollout/stale_tokens": int(batch.off_policy_mask.sum()),
            }
        return metrics | {"rollout/idle_share": self.rounds["training"].idle}

    def close(self) -> None:
        self.rounds["training"].close()

    def _penalise_overlong(self, batch: Batch) -> Metrics:
        """DAPO's length penalty. Neither the filter nor validation sees it."""
        reward = self.config.reward
        if not reward.overlong_tokens:
            return {}
        assert batch.scores is not None
        excess = batch.lengths - (self.config.rollout.max_new_tokens - reward.overlong_tokens)
        penalty = reward.overlong_penalty * excess.clamp(min=0) / reward.overlong_tokens
        batch.scores = batch.scores - penalty
        return {"reward/overlong_penalty": penalty.mean().item()}


def _taken(take: Callable[[], list[Prompt]]) -> list[OpenGroup]:
    """Taking prompts tokenises them, alike on all ranks."""
    try:
        return [OpenGroup(prompt, []) for prompt in take()]
    except UserError as error:
        raise StepFailed(error) from None


class InFlight:
    """The sampler's carried groups, as a part of a checkpoint."""

    def __init__(self, sampler: RolloutManager, stream: PromptStream) -> None:
        self.sampler, self.stream = sampler, stream

    def state_dict(self) -> dict[str, Any]:
        return {"groups": [group.to_json() for group in self.sampler.carried]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        sampling = self.sampler.settings["training"]
        self.sampler.carried = [
            OpenGroup.from_json(
                each, self.stream.at(each["position"]), sampling.top_k * sampling.return_sampling_mask
            )
            for each in state["groups"]
        ]
