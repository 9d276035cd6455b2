"""The torch engine keeps to a Mamba-2 layer's limits on the time step, as a plain forward pass does."""

import pytest

from shardline.engine.interface import SamplingParams
from support.engines import gap, generate
from support.families import save_small_model
from support.ranks import on_ranks
from support.torch_engine import requests_for, start

# The limits are narrow, so that many time steps lie outside them.
BOTH_LIMITS = {"time_step_limit": [0.3, 0.6]}
LIMITS = {
    "nemotron_h": {"time_step_min": 0.05},
    "falcon_h1": BOTH_LIMITS | {"ssm_multipliers": [1.0, 1.0, 1.0, 1.0, 0.5]},
    "zamba2": {"time_step_min": 0.05},
    "mamba2": BOTH_LIMITS,
    "bamba": BOTH_LIMITS | {"attn_layer_indices": [1]},
    "granitemoehybrid": BOTH_LIMITS,
}


def sample_with_the_cache(path):
    engine, plain = start(path)
    assert engine.batching.use_cache
    requests = requests_for([[4, 9, 3], [7, 7, 5]], samples=(2, 1))
    sampling = SamplingParams(max_new_tokens=8)
    assert gap(plain, requests, generate(engine, requests, sampling)) < 1e-4


@pytest.mark.parametrize(
    "kind", ["nemotron_h", *(pytest.param(kind, marks=pytest.mark.sweep) for kind in list(LIMITS)[1:])]
)
def test_decoding_with_the_cache_agrees_with_a_plain_forward_pass(tmp_path, kind):
    on_ranks(1, sample_with_the_cache, save_small_model(tmp_path, kind, **LIMITS[kind]))
