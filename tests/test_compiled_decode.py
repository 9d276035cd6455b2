"""The compiled decode step samples what the uncompiled one does, and is compiled only once."""

import gc
import logging
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from test_torch_engine import ids_of, largest_gap
from torch._dynamo.utils import counters

from shardline.config.load import load_config
from shardline.engine.builtin import decode
from shardline.engine.builtin.block_replay import RecordedCall
from shardline.engine.builtin.compiled_decode import should_compile
from shardline.engine.builtin.kv_cache import PagePool
from shardline.engine.interface import SamplingParams
from shardline.model.kernels import fusion
from shardline.runtime import cpu
from shardline.runtime.device import CPU, GPU
from support.engines import generate
from support.ranks import on_ranks
from support.rehearsal import rehearse, skip_code_generation
from support.rehearsed_graphs import RehearsedGraph
from support.tiny import FAMILIES
from support.torch_engine import PROMPTS, requests_for, shards_of, start

# The first batch has one row, the size on which torch.compile would specialize. The last crosses a page.
BATCHES = [
    (requests_for(PROMPTS[3:4], [1]), SamplingParams(5)),
    (requests_for(), SamplingParams(20)),
    (requests_for(PROMPTS[:1], [2]), SamplingParams(70)),
]


def use_cpu_kernels(kernels):
    """Any processor can run the matrix products that the others prefer."""
    cpu.SMALLEST_WEIGHT = 0
    cpu.USE_ONEDNN = kernels == "onednn"  # This also selects the loops for attention.
    cpu.SWAP_OPERANDS = kernels == "swapped"
    cpu.REPACK_WEIGHTS = kernels in ("repacked", "onednn")


def sample_compiled_and_not(path, kernels, compiling_batches=1, **rollout):
    """Returns the compiled engine, after checking it on several batches and two versions of the weights."""
    use_cpu_kernels(kernels)
    compiled, plain = start(path, fused=True, **rollout)
    uncompiled, _ = start(path, fused=False, **rollout)
    assert uncompiled.compiled_blocks is None
    graphs = []
    for _ in range(2):
        for requests, sampling in BATCHES:
            responses = generate(compiled, requests, sampling)
            assert ids_of(responses) == ids_of(generate(uncompiled, requests, sampling))
            assert largest_gap(plain, requests, responses) < 1e-4
            graphs.append(counters["stats"]["unique_graphs"])
        with torch.no_grad():
            for parameter in plain.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
        compiled.update_weights(shards_of(plain))
        uncompiled.update_weights(shards_of(plain))
    assert len(set(graphs)) == compiling_batches
    return compiled


def compile_once_and_replay(path, kernels, rollout):
    with mock.patch.object(RecordedCall, "replay", autospec=True, side_effect=RecordedCall.replay) as replay:
        engine = sample_compiled_and_not(path, kernels, **rollout)
    assert not engine.compiled_blocks.uncompilable
    assert counters["stats"]["unique_graphs"] == 1
    assert replay.call_count > 100

    # Nothing may keep the cache alive while the trainer needs the memory.
    caches = []
    first_pages = PagePool.first_pages

    def watch(pool, *args):
        layers = first_pages(pool, *args)
        caches.append(weakref.ref(layers[0].keys))
        return layers

    with mock.patch.object(PagePool, "first_pages", watch):
        generate(engine, *BATCHES[1])
    gc.collect()
    assert caches and not any(cache() is not None for cache in caches)


@pytest.mark.parametrize(
    ("family", "kernels", "rollout"),
    [
        ("qwen2", "swapped", {"drafting": False}),
        pytest.param("llama", "swapped", {"max_sequences": 4}, marks=pytest.mark.sweep),
        pytest.param("qwen2", "repacked", {}, marks=pytest.mark.sweep),
        pytest.param("qwen2", "onednn", {}, marks=pytest.mark.sweep),
        pytest.param("gpt2", "repacked", {"drafting": False}, marks=pytest.mark.sweep),
        pytest.param("gpt2", "plain", {}, marks=pytest.mark.slow),  # one query head per KV head
    ],
)
def test_one_compilation_serves_all_layers_batches_and_weights(tiny, family, kernels, rollout):
    on_ranks(1, compile_once_and_replay, tiny(family), kernels, rollout)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_attention_loops_match_the_kernel(softcap):
    torch.manual_seed(0)
    query = torch.randn(5, 2, 3, 16)
    key, value = torch.randn(2, 5, 2, 32, 16)
    bias = (torch.rand(5, 1, 3, 32) < 0.5) * decode.MASKED_BIAS
    bias[0] = decode.MASKED_BIAS  # the null page
    options = SimpleNamespace(scale=0.25, softcap=softcap)

    output, lse = decode._attention_as_loops(query, key, value, bias, options)

    expected_output, expected_lse = decode._attention_with_lse(query, key, value, bias, options)
    torch.testing.assert_close(output, expected_output)
    torch.testing.assert_close(lse, expected_lse)


def check_family(path, compiling_batches):
    engine = sample_compiled_and_not(path, "swapped", compiling_batches)
    return len(engine.compiled_blocks.uncompilable)


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_compiled(tiny, family):
    # The first batch has no prefix pages. Attention without a fused kernel is compiled for that case alone.
    compiling_batches = 2 if family == "deepseek_v3" else 1
    (num_uncompilable,) = on_ranks(1, check_family, tiny(family), compiling_batches)
    assert num_uncompilable == 0


def sample_without_a_compiler(path):
    torch._inductor.config.cpp.cxx = ("no-such-compiler",)
    torch._inductor.config.force_disable_caches = True
    engine, plain = start(path, fused=True)
    with mock.patch.object(logging.getLogger("shardline.engine.builtin.compiled_decode"), "info") as log:
        responses = generate(engine, *BATCHES[1])
    assert not engine.compiled_blocks.in_use
    assert log.call_count == 1 and "could not compile" in log.call_args.args[0]
    assert largest_gap(plain, BATCHES[1][0], responses) < 1e-5


@pytest.mark.sweep
def test_without_a_compiler_the_engine_says_so_and_decodes_uncompiled(tiny):
    on_ranks(1, sample_without_a_compiler, tiny("qwen2"))


def sample_in_bfloat16(path):
    cpu.WIDEN_BFLOAT16 = True
    cpu.USE_ONEDNN = True
    engine, plain = start(path, "bfloat16", fused=True)
    assert largest_gap(plain, BATCHES[1][0], generate(engine, *BATCHES[1])) < 0.05
    assert not engine.compiled_blocks.uncompilable


@pytest.mark.sweep
def test_bfloat16_on_a_cpu_without_instructions_for_it(tiny):
    on_ranks(1, sample_in_bfloat16, tiny("qwen2"))


def sample_quantized(path):
    compiled, _ = start(path, fused=True, quantization="int8")
    uncompiled, _ = start(path, fused=False, quantization="int8")
    requests = requests_for()
    first_tokens = [
        generate(engine, requests, SamplingParams(3, temperature=0)) for engine in (compiled, uncompiled)
    ]
    assert not compiled.compiled_blocks.uncompilable
    assert counters["stats"]["unique_graphs"] == 1
    for ours, theirs in zip(*first_tokens, strict=True):
        assert ours.log_probs == pytest.approx(theirs.log_probs, abs=0.02)


@pytest.mark.sweep
def test_int8_weights(tiny):
    on_ranks(1, sample_quantized, tiny("qwen2"))


def sample_in_cuda_graphs(path, generate_code):
    rehearse()
    if not generate_code:
        skip_code_generation()
    engine, plain = start(path, "bfloat16", burst=16)
    compile_and_call = fusion.call_as_one_graph

    def wait_for_the_gpu_while_compiling(*args):
        if not counters["stats"]["unique_graphs"]:
            torch.zeros(1).item()
        return compile_and_call(*args)

    fusion.call_as_one_graph = wait_for_the_gpu_while_compiling
    for requests, sampling in BATCHES:
        assert largest_gap(plain, requests, generate(engine, requests, sampling)) < 0.05
    assert RehearsedGraph.replays > 50
    assert not engine.compiled_blocks.uncompilable
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("generate_code", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_on_a_gpu_the_compiled_blocks_run_inside_the_graph(tiny, generate_code):
    on_ranks(1, sample_in_cuda_graphs, tiny("qwen2"), generate_code)


@pytest.mark.parametrize(
    ("overrides", "device_kind", "expected"),
    [
        ("rollout.max_new_tokens=512", CPU, True),
        ("rollout.max_new_tokens=512 train.steps=2", CPU, False),
        ("rollout.max_new_tokens=16 train.steps=100000", CPU, True),
        ("rollout.max_new_tokens=16 train.steps=2 model.fused=true", CPU, True),
        ("rollout.max_new_tokens=512 model.fused=false", CPU, False),
        ("rollout.max_new_tokens=16 train.steps=2", GPU, True),
        ("model.fused=false", GPU, False),
    ],
)
def test_auto_compiles_only_where_it_repays_the_time(overrides, device_kind, expected):
    assert should_compile(load_config(None, overrides.split()), device_kind, num_blocks=30) == expected


def test_auto_leaves_a_shallow_model_uncompiled_on_a_cpu():
    assert not should_compile(load_config(None, ["train.steps=100000"]), CPU, num_blocks=2)
