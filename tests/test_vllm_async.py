"""vLLM with asynchronous scheduling, which is its default on GPUs.

The scheduler then plans a step before it has the previous step's tokens, so a request may be stopped,
cancelled or preempted while one more of its tokens is being computed.
"""

from unittest import mock

import pytest

from shardline.engine.interface import SamplingParams
from support.engine_contract import check_pause_across_ranks, check_requests
from support.engines import (
    engine_config,
    follows_updates,
    gap,
    generate,
    lose_weights_on_sleep,
    needs_vllm,
    on_engine_ranks,
    shards_of,
    some_requests,
    start,
)

pytestmark = [needs_vllm, pytest.mark.xdist_group("vllm")]


def keeps_the_contract(config):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    with mock.patch.object(
        AsyncScheduler, "__init__", autospec=True, side_effect=AsyncScheduler.__init__
    ) as init:
        engine, model = start(config)
    init.assert_called_once()
    if config.rollout.release:
        lose_weights_on_sleep(engine)

    engine.update_weights(shards_of(model))
    check_requests(engine, model)  # with stop ids, stop strings and cancels
    if engine.ranks == 1:
        check_pause_across_ranks(engine)
    too_many_for_the_cache = some_requests(prompts=8)
    responses = generate(engine, too_many_for_the_cache, SamplingParams(60))
    assert [len(response.ids) for response in responses] == [60] * 16
    assert gap(model, too_many_for_the_cache, responses) < 1e-4
    follows_updates(engine, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "release"),
    [
        (1, True),
        pytest.param(1, False, marks=pytest.mark.sweep),  # only the update can empty the prefix cache
        pytest.param(2, True, marks=pytest.mark.sweep),
    ],
)
def test_stops_cancels_preemption_and_weight_updates(tiny, ranks, release):
    config = engine_config(
        tiny(),
        engine="vllm",
        tensor_parallel=ranks,
        release=release,
        max_new_tokens=150,
        vllm={"async_scheduling": True, "num_gpu_blocks_override": 48},
    )
    on_engine_ranks("vllm", ranks, keeps_the_contract, config)
