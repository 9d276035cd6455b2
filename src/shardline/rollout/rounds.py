"""One round of generation: the engines share out some groups, and every rank ends up with the same batch.

A step has one round, or several with dynamic sampling. A round has four parts:

1. Each engine runs its episodes (`scheduler.py`). There are no collectives here, so no engine waits.
   Only an engine's first rank holds episodes.
2. The ranks tell each other how that went. If any failed or was interrupted, all of them raise.
3. They select the groups to train on, which is all groups unless the rollout is partial.
4. They exchange the samples of those groups, and the records of the groups that are carried over.
"""

import itertools
import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from shardline.agent.start import Agent
from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample
from shardline.data.sequences import TokenRows
from shardline.engine.interface import Engine, Response, SamplingParams
from shardline.errors import StepFailed
from shardline.parallel.mesh import Mesh
from shardline.rollout.carried import EpisodeRecord, GroupState
from shardline.rollout.episode import EpisodeFactory, InflightEpisode, close_episodes
from shardline.rollout.exchange import all_gather_responses
from shardline.rollout.partial_rollout import MAX_CARRIES, Progress, Selection, TokenBudget
from shardline.rollout.queues import (
    EpisodeId,
    EpisodeQueue,
    LocalQueue,
    WorkStealingQueue,
    assign_to_engines,
    should_split_groups,
)
from shardline.rollout.routed_experts import attach_routed_experts
from shardline.rollout.scheduler import EpisodeScheduler
from shardline.rollout.store import RoundStore
from shardline.rollout.versions import VERSIONS_COLUMN, VersionSpan, token_versions
from shardline.runtime.heartbeat import Interrupted

MAX_REASONS_SHOWN = 3

log = logging.getLogger(__name__)


class RoundResult(NamedTuple):
    batch: Batch  # The samples of the selected groups, ordered by prompt and by index.
    carried: list[GroupState]  # The other groups.
    idle_share: float  # The share of the round's time that engines spent waiting for the slowest one.


class _RankStatus(NamedTuple):
    """How the round went on one rank."""

    seconds: float
    interrupted: bool
    failure: str | None
    progress: Progress | None  # Only in a partial rollout.


@dataclass
class _PickledResults:
    """What the ranks exchange by pickling, by episode key. All of it is empty for plain responses."""

    multi_turn_samples: dict[int, Sample] = field(default_factory=dict)
    sampling_masks: dict[int, TokenRows] = field(default_factory=dict)
    off_policy_tokens: dict[int, int] = field(default_factory=dict)
    records: dict[int, EpisodeRecord] = field(default_factory=dict)  # Of the episodes that are carried over.
    restart_reasons: dict[int, str] = field(default_factory=dict)

    def update(self, other: "_PickledResults") -> None:
        for name, entries in vars(other).items():
            getattr(self, name).update(entries)


def warn_about_restarts(reasons: Counter[str]) -> None:
    """Logs how many carried episodes lose their progress, and why."""
    if not reasons:
        return
    lines = [f"\n  {count} because {reason}" for reason, count in reasons.most_common(MAX_REASONS_SHOWN)]
    log.warning(
        f"{reasons.total()} episodes that were carried over cannot be continued, and start again from "
        f"their prompts:{''.join(lines)}"
    )


class RoundRunner:
    """Runs rounds of generation, and keeps the episodes alive that are carried from one to the next.

    Creating it is a collective.

    Args:
        purpose: "training" or "validation". It is part of every sample's seed.
        group_size: The number of samples per prompt.
        on_group_finished: Receives each group that finishes entirely on this rank, so that its rewards can
            start while the engine is still busy. A partial rollout does not call it.
    """

    def __init__(
        self,
        purpose: str,
        seed: int,
        group_size: int,
        sampling: SamplingParams,
        engine: Engine,
        mesh: Mesh,
        on_group_finished: Callable[[list[Sample]], None],
    ) -> None:
        self.purpose = purpose
        self.seed = seed
        self.group_size = group_size
        self.sampling = sampling
        self.engine = engine
        self.mesh = mesh
        self.on_group_finished = on_group_finished
        # The version of the engine's weights. If it is set, a round records it for each of its tokens.
        self.version: int | None = None
        # The store may outlive a restart of the ranks, so a counter alone would not give unique names.
        unique_prefix = mesh.all_gather_object(uuid.uuid4().hex)[0]
        self._store_names = (f"{unique_prefix}/{number}" for number in itertools.count())
        # For each carried group, by its prompt's position: the episodes that are alive on this rank, by
        # their index. All ranks have the same positions, even if they hold none of a group's episodes.
        self._live_groups: dict[int, dict[int, InflightEpisode]] = {}

    def generate(
        self, groups: Sequence[GroupState], num_selected: int, agent: Agent | None, concurrency: int
    ) -> RoundResult:
        """Runs one round, which generates until `num_selected` of the groups have finished. Collective.

        With an `agent`, each engine runs at most `concurrency` episodes at a time. Without one, every
        episode is a single response.

        Raises:
            StepFailed: On all ranks, if an episode raised an error on any.
            Interrupted: On all ranks, if any was asked to shut down.
        """
        store = RoundStore(next(self._store_names), self.mesh, self.engine.ranks)
        overdue = [group.times_carried >= MAX_CARRIES for group in groups]
        budget = TokenBudget(overdue, num_selected, self.group_size, store)
        # The queue leaves out the live groups, so it must be made before `_take_live_episodes` removes them.
        unstarted = self._make_queue(groups, store, steal_work=not budget.is_partial)
        factory = EpisodeFactory(agent, self.sampling, self.seed, self.purpose)
        scheduler = EpisodeScheduler(
            unstarted=unstarted,
            make_episode=partial(_make_episode, factory, groups, budget.is_partial),
            carried=self._take_live_episodes(groups),
            group_size=self.group_size,
            max_running=agent.limit_concurrency(concurrency) if agent else None,
            budget=budget,
            heartbeat=self.mesh.heartbeat,
            on_finished=_ignore_sample if budget.is_partial else self._make_group_collector(),
        )

        statuses = self.mesh.all_gather_object(self._run_engine(scheduler, budget))
        store.close()
        error = _first_error(statuses)
        if error is not None:
            close_episodes(scheduler.episodes.values())
            raise error

        selection = budget.select([status.progress for status in statuses if status.progress is not None])
        batch, carried = self._exchange(groups, scheduler.episodes, selection, is_multi_turn=bool(agent))
        return RoundResult(batch, carried, _idle_share([status.seconds for status in statuses]))

    def close(self) -> None:
        """Ends the live episodes of the carried groups. A later round would replay their records."""
        close_episodes(episode for episodes in self._live_groups.values() for episode in episodes.values())
        self._live_groups = {}

    # Running the episodes

    def _make_queue(self, groups: Sequence[GroupState], store: RoundStore, steal_work: bool) -> EpisodeQueue:
        """Shares out the groups that are not alive on some engine already.

        A partial rollout steals no work, since a fast engine could collect any number of paused episodes.
        """
        prompts = {
            index: group.prompt
            for index, group in enumerate(groups)
            if group.prompt.position not in self._live_groups
        }
        prompt_lengths = {index: len(prompt.ids) for index, prompt in prompts.items()}
        split_groups = should_split_groups(list(prompts.values()), self.sampling)
        queues = assign_to_engines(prompt_lengths, self.group_size, store.num_engines, split_groups)
        if steal_work:
            return WorkStealingQueue(queues, store)
        return LocalQueue(queues[store.engine_index])

    def _take_live_episodes(self, groups: Sequence[GroupState]) -> dict[EpisodeId, InflightEpisode]:
        live = {}
        for group_index, group in enumerate(groups):
            for sample_index, episode in self._live_groups.pop(group.prompt.position, {}).items():
                live[EpisodeId(group_index, sample_index)] = episode
        return live

    def _make_group_collector(self) -> Callable[[Sample], None]:
        """Returns a function that takes finished samples, and passes on each group that they complete."""
        incomplete_groups: dict[int, list[Sample]] = defaultdict(list)

        def collect(sample: Sample) -> None:
            members = incomplete_groups[sample.prompt.position]
            members.append(sample)
            if len(members) == self.group_size:
                del incomplete_groups[sample.prompt.position]
                self.on_group_finished(sorted(members, key=lambda member: member.index))

        return collect

    def _run_engine(self, scheduler: EpisodeScheduler, budget: TokenBudget) -> _RankStatus:
        start = time.perf_counter()
        try:
            self.engine.run(scheduler)
            interrupted = self.mesh.heartbeat.shutdown_requested
        except Interrupted:
            interrupted = True
        if interrupted:
            budget.abort()
        progress = budget.progress if budget.is_partial else None
        return _RankStatus(time.perf_counter() - start, interrupted, scheduler.failure, progress)

    # Exchanging the results

    def _exchange(
        self,
        groups: Sequence[GroupState],
        episodes: dict[int, InflightEpisode],
        selection: Selection,
        is_multi_turn: bool,
    ) -> tuple[Batch, list[GroupState]]:
        """Returns the batch and the carried groups, given the episodes of this rank. Collective."""
        selected = {
            key: episode for key, episode in episodes.items() if key // self.group_size in selection.groups
        }
        local_responses = {key: episode.sampled_tokens() for key, episode in selected.items()}
        pickled = _pause_and_collect(episodes, local_responses, selection.budget, is_multi_turn)
        for rank_pickled in self.mesh.all_gather_object(pickled):
            pickled.update(rank_pickled)
        warn_about_restarts(Counter(pickled.restart_reasons.values()))

        responses = all_gather_responses(local_responses, len(groups) * self.group_size, self.mesh)
        samples = []
        log_probs = []
        versions = []
        for index in sorted(selection.groups, key=lambda index: groups[index].prompt.position):
            for sample_index, key in enumerate(self._keys_of(index)):
                samples.append(_build_sample(groups[index].prompt, sample_index, responses[key], pickled))
                log_probs.append(responses[key].log_probs)
                if self.version is not None:
                    spans = self._earlier_spans(groups[index], key, pickled)
                    versions.append(token_versions(spans, len(responses[key].ids), self.version))
        if self.sampling.return_routed_experts:
            tables = [(episode.sample, episode.routed_experts) for episode in selected.values()]
            samples = attach_routed_experts(samples, tables, self.mesh)
        batch = Batch(samples, sampler_log_probs=torch.from_numpy(np.concatenate(log_probs)))
        if versions:
            batch.add(VERSIONS_COLUMN, np.concatenate(versions), per="token")
        return batch, self._carry_over(groups, selection, episodes, pickled)

    def _carry_over(
        self,
        groups: Sequence[GroupState],
        selection: Selection,
        episodes: dict[int, InflightEpisode],
        pickled: _PickledResults,
    ) -> list[GroupState]:
        """Returns the groups that were not selected, and keeps this rank's episodes of them alive."""
        carried = []
        for index, group in enumerate(groups):
            if index in selection.groups:
                continue
            keys = self._keys_of(index)
            records = [pickled.records[key] for key in keys]
            versions = []
            if self.version is not None:
                for key, record in zip(keys, records, strict=True):
                    new_span = VersionSpan(self.version, record.num_tokens)
                    versions.append((*self._earlier_spans(group, key, pickled), new_span))
            carried.append(GroupState(group.prompt, records, group.times_carried + 1, versions))
            self._live_groups[group.prompt.position] = {
                sample_index: episodes[key] for sample_index, key in enumerate(keys) if key in episodes
            }
        return carried

    def _earlier_spans(
        self, group: GroupState, key: int, pickled: _PickledResults
    ) -> tuple[VersionSpan, ...]:
        """Returns the versions of the tokens that an episode brought into this round."""
        assert self.version is not None
        if key in pickled.restart_reasons:
            return ()
        return group.version_spans(key % self.group_size, self.version)

    def _keys_of(self, group_index: int) -> range:
        return range(group_index * self.group_size, (group_index + 1) * self.group_size)


def _make_episode(
    factory: EpisodeFactory, groups: Sequence[GroupState], may_be_carried: bool, episode_id: EpisodeId
) -> InflightEpisode:
    group = groups[episode_id.group]
    index = episode_id.sample
    # A resumed run may have more samples per prompt than the one that made the records.
    record = group.records[index] if index < len(group.records) else None
    return InflightEpisode(factory, group.prompt, index, record, may_be_carried)


def _pause_and_collect(
    episodes: dict[int, InflightEpisode],
    selected_responses: dict[int, Response],
    budget: int,
    is_multi_turn: bool,
) -> _PickledResults:
    """Pauses the episodes that were not selected, and returns what this rank has to send by pickling."""
    pickled = _PickledResults()
    for key, episode in episodes.items():
        if episode.restart_reason is not None:
            pickled.restart_reasons[key] = episode.restart_reason
        if key not in selected_responses:
            pickled.records[key] = episode.carry_over(budget)
            continue
        if is_multi_turn:
            pickled.multi_turn_samples[key] = episode.sample
        if episode.off_policy_tokens:
            pickled.off_policy_tokens[key] = episode.off_policy_tokens
        sampling_mask = selected_responses[key].sampling_mask
        if sampling_mask is not None:
            pickled.sampling_masks[key] = sampling_mask
    return pickled


def _build_sample(prompt: Prompt, index: int, response: Response, pickled: _PickledResults) -> Sample:
    off_policy_tokens = pickled.off_policy_tokens.get(response.key, 0)
    sampling_mask = pickled.sampling_masks.get(response.key)
    if response.key in pickled.multi_turn_samples:
        sample = pickled.multi_turn_samples[response.key]
        return replace(sample, off_policy_tokens=off_policy_tokens, sampling_mask=sampling_mask)
    return Sample(
        prompt,
        index,
        response.ids,
        response.finish_reason,
        off_policy_tokens=off_policy_tokens,
        sampling_mask=sampling_mask,
    )


def _ignore_sample(sample: Sample) -> None:
    """In a partial rollout, a finished group may still lose its place in the batch, so nothing starts yet."""


def _first_error(statuses: list[_RankStatus]) -> Exception | None:
    """Returns what all ranks must raise, if anything. A failure takes precedence over an interruption."""
    for status in statuses:
        if status.failure is not None:
            return StepFailed(status.failure)
    if any(status.interrupted for status in statuses):
        return Interrupted()
    return None


def _idle_share(seconds: list[float]) -> float:
    if max(seconds) == 0:
        return 0.0
    return 1 - sum(seconds) / len(seconds) / max(seconds)
