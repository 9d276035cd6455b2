"""The entry point of the package: takes prompts, and returns batches of samples and their scores."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from shardline.agent.start import Agent, episode_metrics
from shardline.config.inflight import num_extra_groups
from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.data.curriculum import CurriculumStream, GroupOutcome
from shardline.data.image_store import ImageStore
from shardline.data.prompts import PromptSet
from shardline.data.samples import Prompt
from shardline.data.stream import PromptStream
from shardline.engine.interface import Engine, SamplingParams
from shardline.errors import StepFailed, UserError
from shardline.monitor.timer import PhaseTimer
from shardline.parallel.mesh import Mesh
from shardline.plugins import source_digests
from shardline.rendering.tokenizer import stop_ids
from shardline.reward.scorer import Scorer, reward_metrics
from shardline.rollout.carried import GroupState, checksum
from shardline.rollout.episode_images import images_to_json, restore_images, retain_images
from shardline.rollout.filtering import sample_varied_groups, varied_groups
from shardline.rollout.overlong import overlong_penalties
from shardline.rollout.partial_rollout import MAX_CARRIES
from shardline.rollout.rounds import RoundRunner, warn_about_restarts
from shardline.rollout.validation import validation_metrics
from shardline.runtime.cpu import return_freed_memory

Metrics = dict[str, float]
# Prompts that a user's loop passes in are numbered from here, far from those of the prompt stream.
FIRST_OWN_POSITION = 1 << 40
# After a batch with more tokens than this, the freed responses leave holes in the heap that are worth
# returning to the operating system, because no large tensor fits into them.
MIN_TOKENS_TO_TRIM_HEAP = 1 << 20

log = logging.getLogger(__name__)


class RolloutManager:
    """Generates and scores the batches of a run, and holds the groups that are carried between its steps.

    All ranks create it and call its methods together, and all get the same results.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        tokenizer: Any,
        engine: Engine,
        scorer: Scorer,
        timer: PhaseTimer,
        agent: Agent | None,
        stream: PromptStream | None,
        images: ImageStore | None = None,
    ) -> None:
        self.config = config
        self.mesh = mesh
        self.images = images  # None in a run without vision.
        self.engine = engine
        self.scorer = scorer
        self.timer = timer
        self.agent = agent
        self.stream = stream  # None in a run that only validates.
        self.carried: list[GroupState] = []  # The groups that the last round left for the next.

        self._own_prompts_taken = 0
        self._idle_share = 0.0  # Of the latest training round.
        self._agent_identity = _identify_agent(agent)
        # For each batch that has not been scored yet, a collective that waits for its scores.
        self._pending_scores: dict[Batch, Callable[[], Metrics]] = {}

        training, validation = _sampling_params(config, tokenizer)
        rollout = config.rollout
        self._training_rounds = RoundRunner(
            "training", config.seed, rollout.samples_per_prompt, training, engine, mesh, scorer.offer
        )
        self._validation_rounds = RoundRunner(
            "validation",
            config.seed,
            rollout.validation.samples_per_prompt,
            validation,
            engine,
            mesh,
            scorer.offer,
        )
        self._greedy_rounds: RoundRunner | None = None
        if config.algorithm.advantage == "remax":
            greedy = replace(
                validation, max_new_tokens=training.max_new_tokens, temperature=0.0, top_p=1.0, top_k=0
            )
            # With the purpose "training", an environment gets the same seed as for the rest of the group.
            self._greedy_rounds = RoundRunner("training", config.seed, 1, greedy, engine, mesh, scorer.offer)
        if stream is not None:
            _log_sampling_params("training", training)
        if config.data.validation:
            _log_sampling_params("validation", validation)

    def rollout(self, own_prompts: PromptSet | None = None, version: int | None = None) -> Batch:
        """Samples the next prompts of the stream, or all of `own_prompts`.

        `own_prompts` are sampled to their end and are not filtered, and the carried groups stay paused
        meanwhile. Reward functions start in the background, and `score` waits for them. Given the
        `version` of the engine's weights, the batch records which version sampled each token.
        """
        self._training_rounds.version = version
        batch = self._sample(own_prompts)
        if self._greedy_rounds:
            self._add_greedy_baseline(batch, self._greedy_rounds)
        return batch

    def _sample(self, own_prompts: PromptSet | None) -> Batch:
        if own_prompts is not None:
            generate = partial(self._generate_for_own_prompts, own_prompts)
        elif self.config.algorithm.filter_groups:
            return self._rollout_with_filter()
        else:
            generate = partial(self._generate_from_stream, self.config.train.prompts_per_step)
        batch, wait_for_scores = self._generate_and_start_scoring(generate)
        self._pending_scores[batch] = partial(
            self._finish_scoring, batch, wait_for_scores, self._rollout_metrics(batch)
        )
        return batch

    def _add_greedy_baseline(self, batch: Batch, rounds: RoundRunner) -> None:
        """Decodes each of the batch's prompts greedily, so that `score` also sets ReMax's `greedy_scores`.

        The greedy samples always run to their end, so none of them is in a checkpoint.
        """
        groups = [GroupState(batch.samples[members[0]].prompt) for members in batch.group_members()]
        greedy, wait_for_greedy_scores = self._generate_and_start_scoring(
            lambda: rounds.generate(groups, len(groups), self.agent, self.config.agent.concurrency).batch
        )
        score_batch = self._pending_scores[batch]

        def score_both() -> Metrics:
            metrics = score_batch()
            wait_for_greedy_scores()
            self._apply_overlong_penalty(greedy)
            # A round orders its groups by position, as `unique` does.
            _, group_index = batch.groups.unique(return_inverse=True)
            batch.greedy_scores = greedy["scores"][group_index]
            return metrics | {"rollout/greedy_score": greedy["scores"].mean().item()}

        self._pending_scores[batch] = score_both

    def score(self, batch: Batch) -> Metrics:
        """Fills the batch's scores unless it has them, and returns the rollout's metrics."""
        if batch in self._pending_scores:
            return self._pending_scores.pop(batch)()
        if batch.scores is not None:
            return {}
        return self._finish_scoring(batch, self.scorer.start(batch), {})

    def end_step(self) -> None:
        """Forgets the batches whose scores nobody has asked for."""
        self._pending_scores.clear()

    def validate(self, prompts: PromptSet) -> tuple[Batch, Metrics]:
        """Samples and scores all the prompts with the validation settings. Carried groups stay paused."""
        batch = self._generate_and_score(partial(self._generate_for_validation, prompts))
        metrics = validation_metrics(batch)
        for name, value in episode_metrics(batch).items():
            metrics[f"val-aux/{name}"] = value
        return batch, metrics

    def state_dict(self) -> dict[str, Any]:
        """Returns the work in flight as JSON that shares nothing with it. It is called after every step."""
        state = {
            "groups": [group.to_json() for group in self.carried],
            "own_prompts_taken": self._own_prompts_taken,
            "agent": list(self._agent_identity),
        }
        if self.images and self.mesh.is_rank0:  # Only that rank's state is written.
            return state | {"images": images_to_json(self.images, self.carried)}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the carried groups. The next round replays their episodes.

        A group that does not fit the run any more keeps its place, but starts again from its prompt.
        """
        assert self.stream is not None
        self._training_rounds.close()
        self._own_prompts_taken = state.get("own_prompts_taken", 0)
        self.carried = []
        restart_reasons: Counter[str] = Counter()
        for saved in state["groups"]:
            group = GroupState.from_json(saved, self.stream.at(saved["position"]))
            reason = self._reason_to_restart(group, saved["crc"], state.get("agent", self._agent_identity))
            if reason is not None:
                restart_reasons[reason] += len(group.records)
                group = replace(group, records=())
            self.carried.append(group)
        if self.images:
            restore_images(self.images, self.carried, state.get("images", {}))
        warn_about_restarts(restart_reasons)

    def close(self) -> None:
        self._training_rounds.close()

    def _reason_to_restart(
        self, group: GroupState, prompt_checksum: int, saved_agent: list[str]
    ) -> str | None:
        """Finds the changes that are visible without a replay. The replay itself detects the others."""
        if not group.records:
            return None
        if prompt_checksum != checksum(group.prompt.ids, group.prompt.images):
            return "their prompts have changed"
        if saved_agent != self._agent_identity:
            return "the tools, the environment or the agent function have changed"
        sampling = self._training_rounds.sampling
        mask_width = sampling.top_k if sampling.return_sampling_mask else 0
        if not group.sampling_mask_widths() <= {mask_width}:
            return "algorithm.sampling_mask or rollout.top_k has changed"
        return None

    # Generating

    def _generate_from_stream(self, num_groups: int) -> Batch:
        """Returns `num_groups` finished groups, out of those that were carried over and new ones."""
        assert self.stream is not None
        carry_over = self.config.rollout.carry_over
        num_in_flight = num_groups + num_extra_groups(num_groups, carry_over)
        num_new = max(0, num_in_flight - len(self.carried))
        groups = self.carried + _new_groups(partial(self.stream.take, num_new))
        # Every overdue group must be selected, but after a resume with a smaller step there may be too many.
        # The oldest groups come first, so those beyond `num_groups` may be carried once more.
        for index in range(num_groups, len(groups)):
            if groups[index].times_carried >= MAX_CARRIES:
                groups[index] = replace(groups[index], times_carried=MAX_CARRIES - 1)

        result = self._training_rounds.generate(groups, num_groups, self.agent, self.config.agent.concurrency)
        self.carried = result.carried
        self._idle_share = result.idle_share
        # A run that is resumed without carry-over still finishes the groups of its checkpoint.
        if carry_over or any(group.records for group in groups):
            result.batch.mark_off_policy_tokens()
        return result.batch

    def _generate_for_own_prompts(self, prompts: PromptSet) -> Batch:
        first_position = FIRST_OWN_POSITION + self._own_prompts_taken
        self._own_prompts_taken += len(prompts)
        groups = _new_groups(partial(_all_prompts, prompts, first_position))
        result = self._training_rounds.generate(
            groups, len(groups), self.agent, self.config.agent.concurrency
        )
        self._idle_share = result.idle_share
        return result.batch

    def _generate_for_validation(self, prompts: PromptSet) -> Batch:
        groups = _new_groups(partial(_all_prompts, prompts, first_position=0))
        return self._validation_rounds.generate(
            groups, len(groups), self.agent, self.config.agent.concurrency
        ).batch

    # Scoring

    def _generate_and_start_scoring(self, generate: Callable[[], Batch]) -> tuple[Batch, Callable[[], None]]:
        """Returns the batch, and a collective that waits for its scores."""
        with self.timer.phase("gen"):
            batch = self._generate_and_retain_images(generate)
            if batch.tokens > MIN_TOKENS_TO_TRIM_HEAP:
                return_freed_memory()
        with self.timer.phase("reward"):
            return batch, self.scorer.start(batch)

    def _generate_and_retain_images(self, generate: Callable[[], Batch]) -> Batch:
        # These groups keep the images of earlier rounds alive, until the new batch has taken them over.
        earlier_groups = self.carried
        batch = generate()
        if self.images:
            retain_images(self.images, batch, self.carried, self.mesh)
        del earlier_groups
        return batch

    def _generate_and_score(self, generate: Callable[[], Batch]) -> Batch:
        batch, wait_for_scores = self._generate_and_start_scoring(generate)
        with self.timer.phase("reward"):
            wait_for_scores()
        return batch

    def _rollout_with_filter(self) -> Batch:
        """Dynamic sampling needs the scores to choose the groups, so this batch is scored already."""
        algorithm = self.config.algorithm
        num_groups = self.config.train.prompts_per_step
        generate = partial(self._generate_from_stream, algorithm.filter_prompts or num_groups)
        batch, metrics = sample_varied_groups(
            partial(self._generate_for_filter, generate),
            key=str(algorithm.filter_groups),
            num_groups=num_groups,
            max_rounds=algorithm.filter_rounds,
        )
        metrics |= self._apply_overlong_penalty(batch) | self._rollout_metrics(batch)
        self._pending_scores[batch] = lambda: metrics
        return batch

    def _generate_for_filter(self, generate: Callable[[], Batch]) -> Batch:
        """Also tells a curriculum the filter's verdict on every group, since a step sees only some."""
        batch = self._generate_and_score(generate)
        if isinstance(self.stream, CurriculumStream):
            key = str(self.config.algorithm.filter_groups)
            varied = {members[0] for members in varied_groups(batch, key)}
            assert batch.scores is not None
            for members in batch.group_members():
                position = batch.samples[members[0]].prompt.position
                is_uniform = members[0] not in varied
                best_score = batch.scores[members].max().item()
                self.stream.filter_outcomes.append(GroupOutcome(position, is_uniform, best_score))
        return batch

    def _finish_scoring(
        self, batch: Batch, wait_for_scores: Callable[[], None], rollout_metrics: Metrics
    ) -> Metrics:
        wait_for_scores()
        metrics = reward_metrics(batch)  # These report the scores before the penalty.
        return metrics | self._apply_overlong_penalty(batch) | rollout_metrics

    def _apply_overlong_penalty(self, batch: Batch) -> Metrics:
        """Lowers the scores of samples near a length limit. Neither the filter nor validation sees this."""
        reward = self.config.reward
        if not reward.overlong_tokens:
            return {}
        penalties = overlong_penalties(
            batch.samples,
            full_penalty=reward.overlong_penalty,
            buffer_tokens=reward.overlong_tokens,
            max_turn_tokens=self.config.rollout.max_new_tokens,
            max_episode_tokens=self.config.agent.max_tokens if self.agent else None,
        )
        assert batch.scores is not None
        batch.scores = batch.scores - penalties
        return {"reward/overlong_penalty": penalties.mean().item()}

    def _rollout_metrics(self, batch: Batch) -> Metrics:
        metrics = episode_metrics(batch)
        if batch.off_policy_mask is not None:
            metrics["rollout/carried_groups"] = len(self.carried)
            metrics["rollout/stale_tokens"] = int(batch.off_policy_mask.sum())
        metrics["rollout/idle_share"] = self._idle_share
        return metrics


def _sampling_params(config: Config, tokenizer: Any) -> tuple[SamplingParams, SamplingParams]:
    """Returns the sampling parameters for training and for validation."""
    rollout = config.rollout
    training = SamplingParams(
        max_new_tokens=rollout.max_new_tokens,
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        stop_ids=() if rollout.ignore_eos else tuple(stop_ids(config.model.path, tokenizer)),
        stop=rollout.stop,
        return_sampling_mask=config.algorithm.sampling_mask,
        return_routed_experts=config.algorithm.routing_replay,
    )
    validation = SamplingParams(
        max_new_tokens=rollout.validation.max_new_tokens or rollout.max_new_tokens,
        temperature=rollout.validation.temperature,
        top_p=rollout.validation.top_p,
        top_k=rollout.validation.top_k,
        stop_ids=training.stop_ids,
        stop=training.stop,
    )
    return training, validation


def _log_sampling_params(purpose: str, sampling: SamplingParams) -> None:
    settings = [f"{name}={value}" for name, value in vars(sampling).items() if value is not False]
    log.info(f"Sampling for {purpose}: {', '.join(settings)}")


def _identify_agent(agent: Agent | None) -> list[str]:
    """Returns the names and file names of the user's tools, environments or agent function.

    A replay hands an episode its recorded results, so it cannot notice that another environment has taken
    the place of the old one. The code itself is left out, so that fixing a bug does not discard episodes.
    """
    if agent is None:
        return []
    names = ["agent"]  # An agent with only MCP servers has no code, but must differ from having no agent.
    for function in agent.code:
        unwrapped = getattr(function, "func", function)  # This looks inside a functools.partial.
        names.append(getattr(unwrapped, "__name__", type(unwrapped).__name__))
    file_names = source_digests(agent.code).keys()
    return sorted([*names, *file_names])


def _all_prompts(prompts: PromptSet, first_position: int) -> list[Prompt]:
    return [prompts.prompt(index, first_position + index) for index in range(len(prompts))]


def _new_groups(take_prompts: Callable[[], list[Prompt]]) -> list[GroupState]:
    """Returns one group for each prompt.

    Taking prompts tokenizes them. An error there occurs on all ranks, so it is raised as `StepFailed`, after
    which the run can still be saved.
    """
    try:
        return [GroupState(prompt) for prompt in take_prompts()]
    except UserError as error:
        raise StepFailed(error) from None
