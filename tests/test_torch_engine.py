"""The built-in engine against plain transformers, one sequence at a time."""

import gc
import json
from dataclasses import replace
from pathlib import Path
from shutil import copytree
from unittest import mock

import numpy as np
import pytest
import torch

from shardline.config.resources import Resources
from shardline.config.schema import Config
from shardline.engine.builtin.decode import DecodeMode
from shardline.engine.builtin.prefill import ExtendMode
from shardline.engine.interface import SamplingParams
from shardline.errors import UserError
from shardline.runtime import cpu
from shardline.runtime.device import capacity
from support.engine_contract import check_pause_across_ranks, check_requests
from support.engines import generate
from support.models import sharded
from support.plain import random_batch
from support.ranks import on_ranks
from support.rehearsal import rehearse
from support.rehearsed_graphs import RehearsedGraph
from support.sweeps import in_sweep
from support.tiny import FAMILIES
from support.torch_engine import PREFIX, PROMPTS, requests_for, shards_of, start

STOPS = tuple(range(2, 8))  # ends about one token in ten


@torch.no_grad()
def distributions(plain, requests, responses, temperature=1.0):
    """For each response, plain transformers' log-probs of every token at each of its places."""
    prompts = [request.prompt for request in requests for _ in request.seeds]
    for prompt, response in zip(prompts, responses, strict=True):
        ids = torch.tensor([[*prompt, *response.ids[:-1]]])
        yield (plain(ids).logits[0, len(prompt) - 1 :] / temperature).log_softmax(-1), response


def largest_gap(plain, requests, responses, temperature=1.0):
    return max(
        np.abs(table.numpy()[np.arange(len(table)), response.ids] - response.log_probs).max()
        for table, response in distributions(plain, requests, responses, temperature)
    )


def ids_of(responses):
    return [response.ids.tolist() for response in responses]


def matches_plain(path):
    requests, sampling, drawn = requests_for(), SamplingParams(21, stop_ids=STOPS), []
    for sequences, burst, tokens in ((256, 1, 4096), (3, 1, 1), (5, 4, 64), (256, 16, 4096)):
        resources = Resources(max_tokens_no_grad=tokens)
        engine, plain = start(path, resources=resources, burst=burst, max_sequences=sequences)
        responses = generate(engine, requests, sampling)
        assert largest_gap(plain, requests, responses) < 1e-5
        drawn.append(ids_of(responses))
    drawn.append([ids for request in requests for ids in ids_of(generate(engine, [request], sampling))])
    assert all(other == drawn[0] for other in drawn)
    assert len(set(map(len, drawn[0]))) > 3, "responses must end at different times"


@pytest.mark.parametrize(
    "family", [in_sweep(name) if name in ("qwen3", "mistral", "mixtral") else name for name in FAMILIES]
)
def test_each_family_matches_transformers_however_it_is_batched(tiny, family):
    on_ranks(1, matches_plain, tiny(family))


def test_soft_capping(tiny):
    caps = {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 1.0, "sliding_window": 4}
    on_ranks(1, matches_plain, tiny("gemma2", query_pre_attn_scalar=4, **caps))


def long_sequences(path):
    engine, plain = start(path, burst=16, max_sequences=40)
    random = np.random.default_rng(0)
    requests = requests_for([random.integers(3, 50, size) for size in (300, 530, 17)], (1, 1, 50))
    responses = generate(engine, requests, SamplingParams(140, stop_ids=(2,)))
    assert max(map(len, ids_of(responses))) == 140
    assert largest_gap(plain, requests, responses) < 2e-5


def test_prompts_longer_than_a_chunk_and_several_buckets(tiny):
    on_ranks(1, long_sequences, tiny("gemma3_text", max_position_embeddings=1024))


def sampling_settings(path):
    engine, plain = start(path)
    requests = requests_for()
    for temperature in (0.6, 1.5):
        responses = generate(engine, requests, SamplingParams(12, temperature))
        assert largest_gap(plain, requests, responses, temperature) < 1e-5
    for sampling in (
        SamplingParams(12, 0),
        SamplingParams(12, top_k=1),
        SamplingParams(12, top_k=3),
        SamplingParams(12, top_p=0.5),
    ):
        responses = generate(engine, requests, sampling)
        assert largest_gap(plain, requests, responses) < 1e-5, "log-probs are those of the whole vocabulary"
        for table, response in distributions(plain, requests, responses):
            likelier = table > torch.from_numpy(response.log_probs)[:, None] + 1e-4
            assert likelier.sum(-1).max() < ((sampling.top_k or 64) if sampling.temperature else 1)
            assert (table.exp() * likelier).sum(-1).max() < sampling.top_p


def test_temperature_greedy_top_k_and_top_p(tiny):
    on_ranks(1, sampling_settings, tiny())


def stopping(path, burst):
    engine, _ = start(path, burst=burst)
    requests, decode = requests_for(), engine.tokenizer.decode
    free = generate(engine, requests, SamplingParams(40))
    assert all(len(response.ids) == 40 and response.finish_reason != "stop" for response in free)
    assert len({tuple(ids) for ids in ids_of(free)}) == len(free), "each seed has its own response"
    assert max(map(max, ids_of(free))) >= len(engine.tokenizer), "spare ids are sampled like any other"

    strings = (decode(free[0].ids[14:19]), decode(free[1].ids[3:7]))
    last = int(free[2].ids[-1])
    for sampling, ends in (
        (SamplingParams(40, stop_ids=(2, last)), lambda ids: ids[-1] in (2, last)),
        (SamplingParams(40, stop=strings), lambda ids: any(string in decode(ids) for string in strings)),
    ):
        responses = generate(engine, requests, sampling)
        assert any(response.finish_reason == "stop" for response in responses)
        for whole, response in zip(ids_of(free), responses, strict=True):
            length = next((n for n in range(1, 41) if ends(whole[:n])), None)
            assert response.ids.tolist() == whole[:length]
            assert (response.finish_reason == "stop") == bool(length) and len(response.log_probs) == len(
                response.ids
            )

    [response] = generate(engine, requests[1:2], SamplingParams(1, stop_ids=(int(free[3].ids[0]),)))
    assert response.finish_reason == "stop", "a stop token in the last place still finishes"


@pytest.mark.parametrize("burst", [1, 16])
def test_stop_ids_and_strings(tiny, burst):
    on_ranks(1, stopping, tiny(), burst)


def contract(path, burst):
    engine, plain = start(path, burst=burst, max_sequences=4)
    check_requests(engine, plain.requires_grad_(False))
    check_pause_across_ranks(engine)


@pytest.mark.parametrize("burst", [1, 16])
def test_it_keeps_the_engines_contract_and_continues_another_ranks_responses(tiny, burst):
    on_ranks(2, contract, tiny(), burst)


def sample(path):
    return ids_of(generate(start(path)[0], requests_for(), SamplingParams(16)))


def test_generation_config_and_dropout_have_no_effect(tiny, tmp_path):
    other = Path(copytree(tiny("gpt2"), tmp_path / "model"))
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.3}
    (other / "generation_config.json").write_text(json.dumps(defaults))
    settings = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(settings | {"resid_pdrop": 0.5, "attn_pdrop": 0.5}))
    assert on_ranks(1, sample, str(other)) == on_ranks(1, sample, tiny("gpt2"))


def live_bytes():
    gc.collect()
    return sum(
        item.numel() * item.itemsize for item in gc.get_objects() if issubclass(type(item), torch.Tensor)
    )


def sleeping_and_updating(path, release):
    engine, plain = start(path, release=release)
    requests, weights = requests_for(), sum(parameter.nbytes for parameter in plain.parameters())
    assert generate(engine, [], SamplingParams(4)) == []
    generate(engine, requests, SamplingParams(1))  # attention keeps its latest mask
    for _ in range(2):
        awake = live_bytes()
        stale = generate(engine, requests, SamplingParams(8))
        engine.sleep()
        assert awake - live_bytes() >= weights if release else awake == live_bytes()
        if release:
            with pytest.raises(RuntimeError, match="no weights"):
                generate(engine, requests, SamplingParams(8))
        for name, tensor in plain.state_dict().items():
            tensor += (1 if "correction_bias" in name else 0.05) * torch.randn_like(tensor)
        engine.update_weights(shards_of(plain))
        assert largest_gap(plain, requests, stale) > 1e-2
        assert largest_gap(plain, requests, generate(engine, requests, SamplingParams(8))) < 1e-5


@pytest.mark.parametrize(("family", "release"), [("qwen2", True), ("gpt2", False), ("deepseek_v3", True)])
def test_sleep_frees_and_an_update_replaces_every_weight(tiny, family, release):
    on_ranks(1, sleeping_and_updating, tiny(family), release)


def little_memory(path):
    """The engine has so little memory that it must preempt sequences and recompute their suffixes."""
    engine, _ = start(path, drafting=False)
    requests, sampling = requests_for(), SamplingParams(200)
    ample = ids_of(generate(engine, requests, sampling))

    def allow(spare):
        fraction = (engine.weight_bytes + spare) / capacity(engine.mesh.device)
        engine.resources = replace(engine.resources, engine_fraction=fraction)

    allow(200_000)
    rows, held, again = [], [], []

    def watch(module, args, kwargs):
        mode = kwargs["forward_mode"]
        if isinstance(mode, DecodeMode):
            rows.append(kwargs["input_ids"].numel())
            tensors = [tensor for layer in mode.inputs.caches for cache in layer for tensor in cache]
            held.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors))
        again.append(isinstance(mode, ExtendMode))

    engine.parts.backbone.register_forward_pre_hook(watch, with_kwargs=True)
    assert ids_of(generate(engine, requests, sampling)) == ample
    assert 1 < max(rows) < 8 and max(held) <= 200_000 and any(again)
    assert sum(rows) == sum(map(len, ample)), "no token is decoded twice"
    allow(1000)
    with pytest.raises(UserError, match=r"rollout\.memory_fraction"):
        generate(engine, requests, sampling)


def test_the_cache_stays_within_the_engines_share(tiny):
    on_ranks(1, little_memory, tiny())


def calls_around_captures(path):
    """The forward passes, captures and calls to the allocator of a rollout whose KV cache has to grow."""
    cuda = rehearse()
    engine, _ = start(path, burst=16, fused=False)
    calls = []

    class LoggedGraph(RehearsedGraph):
        def capture_begin(self, *args, **kwargs):
            calls.append("capture")
            super().capture_begin(*args, **kwargs)

    cuda.CUDAGraph = LoggedGraph
    cuda.synchronize = lambda *_: calls.append("synchronize")
    cuda.empty_cache = lambda: calls.append("empty_cache")
    engine.parts.backbone.register_forward_pre_hook(lambda *_: calls.append("forward"))
    generate(engine, requests_for(), SamplingParams(140))
    return calls, RehearsedGraph.replays


def test_the_allocators_cache_is_emptied_between_each_warm_up_and_its_capture(tiny):
    [(calls, replays)] = on_ranks(1, calls_around_captures, tiny())
    captures = [index for index, call in enumerate(calls) if call == "capture"]
    assert len(captures) > 1 and replays > 100
    for index in captures:
        assert calls[index - 3 : index] == ["forward", "synchronize", "empty_cache"]
    assert calls.count("empty_cache") == calls.count("synchronize") == len(captures), "replays do not wait"


def prefilled_tokens(path):
    engine, _ = start(path)
    generate(engine, requests_for(), SamplingParams(1))
    counts = []
    engine.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: counts.append(ids[0].numel())
    )
    generate(engine, requests_for([[*PREFIX, 10, 11, 12], [*PREFIX, 20, 21]], (8, 8)), SamplingParams(1))
    return counts


def test_a_prompt_and_a_common_prefix_are_prefilled_once(tiny):
    assert on_ranks(1, prefilled_tokens, tiny()) == [[len(PREFIX) + 2 + 1, 16]]


def train_after_sampling(path):
    engine, _ = start(path)
    generate(engine, requests_for([[5] * 11], (1,)), SamplingParams(1))
    actor = sharded("actor", path, Config(), engine.mesh, Resources())
    actor.backward(random_batch([(6, [5])]), lambda _, output: output.log_probs.sum())
    return actor.grad_norm()


def test_training_can_follow_a_prefill_of_the_same_length(tiny):
    assert on_ranks(1, train_after_sampling, tiny())[0] > 0


def few_positions(path):
    engine, plain = start(path, burst=16)
    requests = requests_for([[5] * 6, [6] * 15], (1, 1))
    responses = generate(engine, requests, SamplingParams(30))
    assert [(len(each.ids), each.finish_reason) for each in responses] == [(10, "length"), (1, "length")]
    assert largest_gap(plain, requests, responses) < 1e-5
    [full] = generate(engine, requests_for([[5] * 16], (1,)), SamplingParams(30))
    assert len(full.ids) == 0 and full.finish_reason != "stop"


def test_learned_positions_end_a_response(tiny):
    on_ranks(1, few_positions, tiny("gpt2", max_position_embeddings=16))


def other_kernels(path, dtype, onednn):
    cpu.REPACK_WEIGHTS, cpu.SWAP_OPERANDS, cpu.SMALLEST_WEIGHT = onednn, False, 0
    cpu.USE_ONEDNN = onednn
    engine, plain = start(path, dtype)
    return largest_gap(plain, requests_for(), generate(engine, requests_for(), SamplingParams(20)))


@pytest.mark.parametrize(
    ("dtype", "onednn", "bound"),
    [("bfloat16", True, 0.05), ("float32", False, 1e-5), ("float32", True, 1e-5)],
)
def test_matrix_products_with_and_without_onednn_on_any_processor(tiny, dtype, onednn, bound):
    assert on_ranks(1, other_kernels, tiny("qwen2"), dtype, onednn)[0] < bound


def swapped_operands(path, samples):
    requests = requests_for(PROMPTS[: len(samples)], samples)
    cpu.REPACK_WEIGHTS, cpu.SWAP_OPERANDS, cpu.SMALLEST_WEIGHT = False, True, 0
    cpu.USE_ONEDNN = False
    engine, plain = start(path)
    with mock.patch.object(cpu, "onednn_linear", wraps=cpu.onednn_linear) as multiply:
        responses = generate(engine, requests, SamplingParams(20))
    return largest_gap(plain, requests, responses), multiply.call_count


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("samples", "by_onednn"), [((3, 1, 4, 2, 3, 1), True), ((3,), False)])
def test_matrix_products_with_swapped_operands(tiny, samples, by_onednn):
    [(gap, products)] = on_ranks(1, swapped_operands, tiny("qwen2"), samples)
    assert gap < 1e-5 and (products > 100) == by_onednn
