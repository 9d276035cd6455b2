"""The sampler against the exact distribution, and its noise against a plain SplitMix64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.engine.builtin.token_sampler import exponential_noise, sample_tokens
from shardline.engine.interface import SamplingParams

PROBS = torch.tensor([0.05, 0.3, 0.0, 0.12, 0.25, 0.08, 0.2])  # not a square, so a block is padded
DRAWS = 40_000


@pytest.mark.parametrize("varies", ["seed", "index"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, PROBS),
        ({"temperature": 0.5}, PROBS**2),
        ({"top_k": 2}, PROBS * (PROBS > 0.22)),
        ({"top_k": 100}, PROBS),
        ({"top_p": 0.6}, PROBS * (PROBS > 0.15)),
        ({"top_p": 0.6, "top_k": 4}, PROBS * (PROBS > 0.15)),
        ({"top_p": 1e-9}, PROBS * (PROBS > 0.28)),
    ],
)
def test_tokens_follow_the_distribution(options, expected, varies):
    counting, zeros = torch.arange(DRAWS), torch.zeros(DRAWS, dtype=torch.long)
    keys = (counting, zeros) if varies == "seed" else (zeros, counting)
    tokens = sample_tokens(PROBS.log().expand(DRAWS, -1), *keys, SamplingParams(1, **options)).token_ids
    expected = expected / expected.sum()
    spread = (expected * (1 - expected) / DRAWS).sqrt()
    assert ((tokens.bincount(minlength=7) / DRAWS - expected).abs() <= 4 * spread).all()


def test_rounding_does_not_change_the_draws():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 50_000, generator=generator)
    rounded = logits + 1e-4 * torch.randn(200, 50_000, generator=generator)
    keys = torch.arange(200), torch.zeros(200, dtype=torch.long)
    assert torch.equal(
        sample_tokens(logits, *keys, SamplingParams(1)).token_ids,
        sample_tokens(rounded, *keys, SamplingParams(1)).token_ids,
    )


def mix(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 2**63 - 1), st.integers(0, 10**6))
def test_the_stream_is_splitmix64(seed, index):
    assert mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # the generator's first output from state 0
    states = [(mix(seed) + (3 * index + n) * 0x9E3779B97F4A7C15) % 2**64 for n in (1, 2, 3)]
    expected = [-math.log(((mix(state) >> 12) + 0.5) / 2**52) for state in states]
    assert exponential_noise(torch.tensor([seed]), torch.tensor([index]), 3)[0].tolist() == pytest.approx(
        expected
    )
