"""From prompts to a scored batch."""

import logging
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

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

Metrics = dict[str, float]
# Prompts that a user's loop passes in are numbered from here, far from those of the prompt stream.
FIRST_OWN_POSITION = 1 << 40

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
        agent: Agent | None,
        stream: PromptStream | None,
    ) -> None:
        self.stream = stream  # None in a run that only validates.
        self.own_prompts_taken = 0
        # For each batch that has not been scored yet, a collective that waits for its scores.
        self.pending_scores: dict[Batch, Callable[[], Metrics]] = {}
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
        self.rounds["own"] = Rounds(
            "training",
            config.seed,
            rollout.samples_per_prompt,
            self.settings["training"],
            engine,
            mesh,
            scorer.offer,
        )
        for purpose in ("training", "validation") if config.data.validation else ("training",):
            settings = (
                f"{key}={value}" for key, value in vars(self.settings[purpose]).items() if value is not False
            )
            log.info(f"Sampling for {purpose}: {', '.join(settings)}")

    def rollout(self, own_prompts: PromptSet | None = None) -> Batch:
        """Samples the next prompts of the stream, or all of `own_prompts`. Collective.

        Reward functions start in the background, and `score` waits for them.
        """
        if own_prompts is not None:
            batch, wait = self._start(partial(self._generate_own, own_prompts))
        elif self.config.algorithm.filter_groups:
            batch, metrics = sample_varied_groups(
                self.config, lambda count: self._scored(partial(self._next, count))
            )
            metrics |= self._finish(batch)
            self.pending_scores[batch] = lambda: metrics
            return batch
        else:
            batch, wait = self._start(partial(self._next, self.config.train.prompts_per_step))
        self.pending_scores[batch] = partial(self._wait_for_scores, batch, wait)
        return batch

    def score(self, batch: Batch) -> Metrics:
        """Fills the batch's scores unless it has them, and returns the rollout's metrics. Collective."""
        if batch in self.pending_scores:
            return self.pending_scores.pop(batch)()
        if batch.scores is not None:
            return {}
        return self._wait_for_scores(batch, self.scorer.start(batch))

    def end_step(self) -> None:
        """Forgets the batches whose scores nobody has asked for."""
        self.pending_scores.clear()

    def _wait_for_scores(self, batch: Batch, wait: Callable[[], None]) -> Metrics:
        wait()
        return reward_metrics(batch) | self._finish(batch)

    def _generate_own(self, prompts: PromptSet) -> Batch:
        first = FIRST_OWN_POSITION + self.own_prompts_taken
        self.own_prompts_taken += len(prompts)
        groups = _taken(lambda: [prompts.prompt(i, first + i) for i in range(len(prompts))])
        return self._generate(groups, len(groups), "own")[0]

    def validate(self, prompts: PromptSet) -> tuple[Batch, Metrics]:
        def generate() -> Batch:
            groups = _taken(lambda: [prompts.prompt(i, i) for i in range(len(prompts))])
            return self._generate(groups, len(groups), "validation")[0]

        batch = self._scored(generate)
        return batch, validation_metrics(batch) | {
            f"val-aux/{key}": x for key, x in episode_metrics(batch).items()
        }

    def _next(self, count: int) -> Batch:
        """So many groups, from those that were carried over and new ones."""
        assert self.stream is not None
        extra = math.ceil(count * self.config.rollout.carry_over - 1e-9)
        groups = self.carried + _taken(partial(self.stream.take, max(0, count + extra - len(self.carried))))
        groups = [
            group._replace(waits=min(group.waits, 1)) if at >= count else group
            for at, group in enumerate(groups)
        ]
        batch, self.carried = self._generate(groups, count, "training")
        if self.config.rollout.carry_over or any(group.records for group in groups):
            batch.mark_off_policy_tokens()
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

    def state_dict(self) -> dict[str, Any]:
        """Returns the work in flight as JSON that shares nothing with it. It is called after every step."""
        return {
            "groups": [group.to_json() for group in self.carried],
            "own_prompts_taken": self.own_prompts_taken,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self.stream is not None
        sampling = self.settings["training"]
        mask_width = sampling.top_k if sampling.return_sampling_mask else 0
        self.carried = [
            OpenGroup.from_json(group, self.stream.at(group["position"]), mask_width)
            for group in state["groups"]
        ]
        self.own_prompts_taken = state["own_prompts_taken"]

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
