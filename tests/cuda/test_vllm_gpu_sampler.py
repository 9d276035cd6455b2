"""vLLM's GPU sampler, with its Triton kernels interpreted, follows shardline's definition of a sample."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from shardline.engine.fixed_requests import FixedRequests
from shardline.engine.interface import Request, SamplingParams
from support.engines import engine_config, shards_of, start
from support.ranks import free_port, rank_environment

VOCAB_SIZE = 1100  # two blocks of the kernel that draws. The interpreter takes long for each block.
TOKENS = 2
# The logits' spread is about 3, so that top-p cuts within the top k in some rows and beyond it in others.
MODEL = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.5}
SETTINGS = [
    SamplingParams(TOKENS),
    SamplingParams(TOKENS, temperature=0),
    SamplingParams(TOKENS, temperature=0.6, top_k=1),
    SamplingParams(TOKENS, temperature=1.5, top_k=3),
    SamplingParams(TOKENS, temperature=0.6, top_p=0.5),
    SamplingParams(TOKENS, top_k=20, top_p=0.4),
    SamplingParams(TOKENS, temperature=1.5, top_k=5, return_sampling_mask=True),
    SamplingParams(TOKENS, temperature=0.6, top_k=20, top_p=0.6, return_sampling_mask=True),
    SamplingParams(TOKENS, top_k=8, top_p=0.9, return_sampling_mask=True),
]


def allowed_tokens(log_probs, sampling):
    """Top-k and top-p each look at the whole distribution, and a token must pass both."""
    probs, tokens = log_probs.exp().sort(descending=True)
    if sampling.temperature == 0:
        return tokens[:1]
    mass_before = probs.cumsum(0) - probs
    if sampling.top_p < 1:
        tokens = tokens[mass_before < sampling.top_p]
    return tokens[: sampling.top_k or None]


def next_log_probs(model, ids, sampling):
    logits = model(torch.tensor([ids])).logits[0, -1].double()
    return (logits / (sampling.temperature or 1)).log_softmax(-1)


def check_response(model, request, response):
    sampling = request.sampling
    ids = response.ids.tolist()
    assert len(ids) == sampling.max_new_tokens
    for index, token in enumerate(ids):
        log_probs = next_log_probs(model, request.ids.tolist() + ids[:index], sampling)
        allowed = allowed_tokens(log_probs, sampling)
        assert token in allowed, sampling
        expected = log_probs[token]
        if sampling.return_sampling_mask:
            assert set(response.sampling_mask[index].tolist()) == set(allowed.tolist()), sampling
            expected = expected - log_probs[allowed].logsumexp(0)
        assert response.log_probs[index] == pytest.approx(expected.item(), abs=1e-3), sampling


def sample(engine, requests):
    source = FixedRequests(requests)
    engine.run(source)
    return [source.responses[request.key] for request in requests]


def check_settings_alone_and_mixed(engine, model):
    """A batch takes other paths when all of its requests, some or none ask for top-k, top-p or a mask."""
    generator = np.random.default_rng(0)
    prompts = generator.integers(3, VOCAB_SIZE, (len(SETTINGS), 4), dtype=np.int32)
    requests = [Request(key, prompts[key], 2**62 + key, sampling) for key, sampling in enumerate(SETTINGS)]
    for request, mixed in zip(requests, sample(engine, requests), strict=True):
        (alone,) = sample(engine, [request])
        check_response(model, request, mixed)
        check_response(model, request, alone)
        assert mixed.ids.tolist() == alone.ids.tolist(), "the seed fixes a sample, whatever the batch"

        if request.sampling.top_p < 1:
            # With the largest top-k that vLLM reports, the mask shows where top-p cuts for any request.
            masked = replace(request, sampling=replace(request.sampling, top_k=20, return_sampling_mask=True))
            check_response(model, masked, *sample(engine, [masked]))


def check_frequencies(engine, model, num_draws=100):
    """The wrapper draws twice when both top-p and top-k apply, which must not skew the result."""
    prompt = np.array([5, 6, 7], np.int32)
    sampling = SamplingParams(1, temperature=0.8, top_k=4, top_p=0.95)
    responses = sample(engine, [Request(seed, prompt, seed, sampling) for seed in range(num_draws)])
    drawn = torch.tensor([response.ids[0] for response in responses])
    log_probs = next_log_probs(model, prompt.tolist(), sampling)
    allowed = allowed_tokens(log_probs, sampling)
    counts = (drawn[:, None] == allowed).sum(0)
    expected = num_draws * log_probs[allowed].softmax(0)
    assert len(allowed) == 4 and counts.sum() == num_draws
    assert ((counts - expected).square() / expected).sum() < 16.3  # chi-squared with 3 degrees, p = 0.001


def check_sampler(config):
    import interpreted_sampler

    engine, model = start(config)
    engine.update_weights(shards_of(model))
    check_settings_alone_and_mixed(engine, model)
    check_frequencies(engine, model)
    interpreted_sampler.use_the_top_p_kernels_of_small_batches()
    check_settings_alone_and_mixed(engine, model)
    assert interpreted_sampler.InterpretedSampler.num_calls > 0


def test_top_k_top_p_masks_and_log_probs(tiny):
    """Triton reads TRITON_INTERPRET as it is imported, so a forked rank would be too late."""
    environment = rank_environment(0, 1, free_port()) | {"TRITON_INTERPRET": "1", "PLAIN_CPU_VLLM": "1"}
    subprocess.run([sys.executable, __file__, tiny(**MODEL)], env=environment, check=True)


if __name__ == "__main__":
    check_sampler(engine_config(sys.argv[1], engine="vllm"))
