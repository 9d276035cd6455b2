"""The episode scheduler: the token budget, work stealing, limits, errors, and the cost of a poll."""

import math
import sys
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.agent.trajectory import Abandoned, GenerateTurn, WaitForCalls
from shardline.config.inflight import max_live_episodes
from shardline.config.schema import ParallelConfig
from shardline.data.samples import Episode, Prompt, Sample
from shardline.engine.interface import Response, SamplingParams
from shardline.errors import StepFailed
from shardline.parallel.mesh import Mesh
from shardline.rendering.types import Fork
from shardline.rollout.carried import GroupState
from shardline.rollout.overlong import overlong_penalties
from shardline.rollout.partial_rollout import TokenBudget
from shardline.rollout.queues import EpisodeId, WorkStealingQueue
from shardline.rollout.rounds import RoundRunner
from shardline.rollout.store import RoundStore
from shardline.runtime.heartbeat import Interrupted
from shardline.runtime.worker_protocol import CallResult
from support.ranks import on_ranks
from support.torch_engine import start

SHORT_TURNS = SamplingParams(12, stop_ids=tuple(range(2, 14)))


def new_groups(positions, prompt_length=3):
    return [
        GroupState(Prompt(position, position, np.full(prompt_length, 20 + position % 9, np.int32)))
        for position in positions
    ]


def ignore(group):
    pass


class ThreeTurns:
    """An agent whose episodes make a call after each turn, and that counts them."""

    def __init__(self):
        self.live = 0
        self.peak_live = 0
        self.calls = []

    def keep_images(self, results):
        pass

    def limit_concurrency(self, concurrency):
        return concurrency

    def run_episode(self, prompt, index, sampling, purpose):
        self.live += 1
        self.peak_live = max(self.peak_live, self.live)
        context = prompt.ids
        try:
            for turn in range(3):
                response = yield GenerateTurn(context, sampling, turn < 2)
                context = np.append(context, response.ids)
                yield WaitForCalls([self.call(prompt.position, index, turn)])
        except Abandoned:
            self.live -= 1
            raise
        self.live -= 1
        return Sample(prompt, index, context[len(prompt.ids) :], episode=Episode(turns=3))

    def call(self, *name):
        self.calls.append(name)
        future = Future()
        future.set_result(CallResult({"value": "done"}))
        return future


def budget_by_sorting(costs, overdue, num_selected):
    others = sorted(cost for cost, is_overdue in zip(costs, overdue, strict=True) if not is_overdue)
    selected = [cost for cost, is_overdue in zip(costs, overdue, strict=True) if is_overdue]
    return max(selected + others[: num_selected - len(selected)])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.data())
def bounds_follow_their_definition(store, data):
    num_groups = data.draw(st.integers(2, 6))
    num_selected = data.draw(st.integers(1, num_groups - 1))
    overdue_groups = data.draw(st.sets(st.integers(0, num_groups - 1), max_size=num_selected))
    overdue = [group in overdue_groups for group in range(num_groups)]
    budget = TokenBudget(overdue, num_selected, 2, store)
    tokens = np.zeros((num_groups, 2), int)
    unfinished = [(group, sample) for group in range(num_groups) for sample in range(2)]
    while unfinished:
        group, sample = data.draw(st.sampled_from(unfinished))
        tokens[group, sample] += data.draw(st.integers(0, 4))
        budget.record_tokens(group, int(tokens[group, sample]))
        if not data.draw(st.booleans()):
            unfinished.remove((group, sample))
            budget.record_finished(group)
        costs = tokens.max(axis=1).astype(float)
        assert budget.lower_bound() == budget_by_sorting(costs, overdue, num_selected)
        costs[[group for group, _ in unfinished]] = math.inf
        assert budget.upper_bound() == budget_by_sorting(costs, overdue, num_selected)
    assert budget.select([budget.progress]).budget == budget.lower_bound()


def check_bounds():
    bounds_follow_their_definition(RoundStore("bounds", Mesh(ParallelConfig()), 1))


def test_the_incremental_bounds_equal_those_found_by_sorting():
    on_ranks(1, check_bounds)


def take_from_the_queues():
    mesh = Mesh(ParallelConfig())
    queues = [[EpisodeId(engine, sample) for sample in range(30)] for engine in range(2)]
    queue = WorkStealingQueue(queues, RoundStore("stealing", mesh, 1))
    taken = queue.take_first(4)
    if mesh.rank == 0:  # The other engine is stuck on its first batch.
        for _ in range(20):
            taken += queue.take(4)
    mesh.any(True)
    return sorted(episode.key(100) for episode in taken + queue.take(4))


def test_an_engine_that_runs_dry_takes_what_waits_for_another():
    assert on_ranks(2, take_from_the_queues) == [[*range(30), *range(104, 130)], [100, 101, 102, 103]]


def rounds_of_episodes(model, concurrency, num_extra):
    """Runs four rounds. Returns their samples and calls, and the peaks of live and generating episodes."""
    engine = start(model)[0]
    run_engine = engine.run
    generating = []

    class Watching:
        def __init__(self, source):
            self.source = source

        def poll(self, finished, progress, free):
            requests, cancels = self.source.poll(finished, progress, free)
            generating.append(len(progress) + len(requests))
            return requests, cancels

    engine.run = lambda source: run_engine(Watching(source))
    agent = ThreeTurns()
    rounds = RoundRunner("training", 0, 2, SHORT_TURNS, engine, engine.mesh, ignore)
    groups = new_groups(range(num_extra))
    outcomes = []
    for first in range(num_extra, num_extra + 24, 6):
        batch, groups, _ = rounds.generate(
            groups + new_groups(range(first, first + 6)), 6, agent, concurrency
        )
        calls = sorted(call for calls in engine.mesh.all_gather_object(agent.calls) for call in calls)
        outcomes.append(
            ([(s.prompt.position, s.ids.tolist(), s.off_policy_tokens) for s in batch.samples], calls)
        )
    rounds.close()
    assert agent.live == 0
    return outcomes, agent.peak_live, max(generating)


@pytest.mark.parametrize("carry_over", [pytest.param(0, marks=pytest.mark.sweep), 0.5])
def test_concurrency_bounds_the_episodes_and_changes_no_sample_and_no_call(tiny, carry_over):
    num_extra = int(6 * carry_over)
    [(expected, _, unlimited_peak)] = on_ranks(1, rounds_of_episodes, tiny(), 256, num_extra)
    assert unlimited_peak == 12 + 2 * num_extra
    bound = max_live_episodes(num_groups=6, group_size=2, carry_over=carry_over, concurrency=2, num_engines=2)
    for outcomes, peak_live, peak_generating in on_ranks(2, rounds_of_episodes, tiny(), 2, num_extra):
        assert outcomes == expected
        assert peak_generating == 2
        assert peak_live <= bound
    assert bound == (12 if carry_over else 2)


def generate_past_the_last_position(model):
    engine = start(model)[0]
    rounds = RoundRunner("training", 0, 2, SamplingParams(10), engine, engine.mesh, ignore)
    groups = new_groups(range(3), prompt_length=engine.context - 4)
    responses = rounds.generate(groups, 2, None, 8).batch.samples
    rounds.close()
    episodes = rounds.generate(groups, 2, ThreeTurns(), 8).batch.samples
    assert [(len(sample.ids), sample.finish_reason) for sample in responses] == [(4, "length")] * 4
    assert [sample.ids.tolist() for sample in episodes] == [sample.ids.tolist() for sample in responses]


def test_a_turn_ends_at_the_models_last_position(tiny):
    on_ranks(1, generate_past_the_last_position, tiny("gpt2"), timeout=120)


def trouble_on_one_rank(model):
    engine = start(model)[0]
    mesh = engine.mesh
    rounds = RoundRunner("training", 0, 2, SHORT_TURNS, engine, mesh, ignore)

    def agent_that(disturb):
        agent = ThreeTurns()
        if mesh.rank == 1:
            agent.call = lambda *name: disturb() or ThreeTurns.call(agent, *name)
        return agent

    def divide_by_zero():
        return 1 / 0

    def request_shutdown():
        mesh.heartbeat.shutdown_requested = True

    for num_selected in (6, 4):
        agent = agent_that(divide_by_zero)
        with pytest.raises(StepFailed, match=r"(?s)Traceback.*in divide_by_zero.*ZeroDivisionError"):
            rounds.generate(new_groups(range(6)), num_selected, agent, 8)
        assert agent.live == mesh.rank  # Only the episode that raised has not been closed.

        agent = agent_that(request_shutdown)
        with pytest.raises(Interrupted):
            rounds.generate(new_groups(range(6)), num_selected, agent, 8)
        assert agent.live == 0
        mesh.heartbeat.shutdown_requested = False


def test_an_unexpected_error_or_a_shutdown_on_one_rank_reaches_all_ranks(tiny):
    on_ranks(2, trouble_on_one_rank, tiny())


class LineCountingEngine:
    """Finishes all requests but one at once, and counts the Python lines of the polls that follow."""

    ranks = 1

    def __init__(self, futures):
        self.futures = futures
        self.lines = 0

    def trace(self, frame, event, argument):
        self.lines += 1
        return self.trace

    def run(self, source):
        def answer(requests):
            return [Response(r.key, np.ones(1, np.int32), np.zeros(1, np.float32), "stop") for r in requests]

        slow, *requests = source.poll([], {}, 1 << 20)[0]
        source.poll(answer(requests), {slow.key: 1}, 1)
        sys.settrace(self.trace)
        for tokens in range(2, 12):
            source.poll([], {slow.key: tokens}, 1)
        sys.settrace(None)
        for future in self.futures:
            future.set_result(CallResult())
        source.poll(answer([slow]), {}, 1)


class OneCall:
    """An agent in which every other episode waits for a call after its only turn."""

    def __init__(self):
        self.futures = []

    def keep_images(self, results):
        pass

    def limit_concurrency(self, concurrency):
        return concurrency

    def run_episode(self, prompt, index, sampling, purpose):
        response = yield GenerateTurn(prompt.ids, sampling)
        if index:
            self.futures.append(Future())
            yield WaitForCalls([self.futures[-1]])
        return Sample(prompt, index, response.ids)


def lines_per_poll(num_groups, num_extra):
    agent = OneCall()
    engine = LineCountingEngine(agent.futures)
    rounds = RoundRunner("training", 0, 2, SamplingParams(99), engine, Mesh(ParallelConfig()), ignore)
    assert len(rounds.generate(new_groups(range(num_groups)), num_groups - num_extra, agent, 1 << 20).batch)
    return engine.lines / 10


def compare_poll_costs():
    for num_extra in (0, 2):
        assert 0 < lines_per_poll(8, num_extra) == lines_per_poll(4000, num_extra)


def test_a_poll_does_no_work_for_episodes_that_wait_or_have_finished():
    on_ranks(1, compare_poll_costs)


def episode_of(turn_lengths, observation_length=5):
    loss_mask = []
    for length in turn_lengths:
        loss_mask += [False] * observation_length + [True] * length
    prompt = Prompt(0, 0, np.ones(3, np.int32))
    return Sample(
        prompt, 0, np.ones(len(loss_mask), np.int32), loss_mask=np.array(loss_mask), episode=Episode()
    )


ADJACENT_TURNS = episode_of([100, 104], observation_length=0)


@pytest.mark.parametrize(
    ("sample", "max_episode_tokens", "expected"),
    [
        (episode_of([50] * 8), None, 0),
        (episode_of([50, 112, 104]), None, 1),
        (episode_of([128] * 8), None, 2),
        (episode_of([50] * 8), 464, 0.5),
        (episode_of([50] * 8), 440, 2),
        (episode_of([128] * 2), 266, 2),
        (episode_of([3]), 16, 1),  # The limit is shorter than the stretch over which the penalty grows.
        (episode_of([0]), None, 0),
        (replace(ADJACENT_TURNS, forks=(Fork(100, 3),)), None, 0.5),
        (replace(ADJACENT_TURNS, episode=Episode(steps=[(99, 0.0), (203, 0.0)])), None, 0.5),
    ],
)
def test_an_episodes_overlong_penalty_follows_its_longest_turn_and_its_whole_length(
    sample, max_episode_tokens, expected
):
    penalties = overlong_penalties(
        [sample],
        full_penalty=2.0,
        buffer_tokens=32,
        max_turn_tokens=128,
        max_episode_tokens=max_episode_tokens,
    )
    assert penalties.tolist() == [expected]
