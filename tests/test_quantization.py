"""`rollout.quantization`: the kernels, the layers and the engine, against plain float computation."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardline.compat import private_api
from shardline.config.load import load_config, to_yaml
from shardline.config.quantization import warn_if_quantization_is_uncorrected
from shardline.config.schema import RolloutConfig
from shardline.engine.builtin import quantized_kernels as kernels
from shardline.engine.builtin.quantized_layers import MergedLinear, MergedPart, QuantizedHead, QuantizedLinear
from shardline.engine.interface import SamplingParams
from shardline.errors import StepFailed, UserError
from shardline.model.quantizable import find_quantizable
from shardline.plan import gpus
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate
from shardline.plan.fitting import choose
from shardline.plan.speed import Speed, full_length_samples
from shardline.runtime import device
from shardline.training.gap import Band, GapCheck
from shardline.weights.loading import StoredModel
from shardline.weights.quantization import MatrixSource
from support import rehearsal
from support.big import save_big_config
from support.engines import (
    engine_config,
    follows_updates,
    gap,
    generate,
    installed,
    perturb,
    shards_of,
    some_requests,
    start,
)
from support.families import save_small_model
from support.layouts import parallel
from support.quantization import without_rounding
from support.ranks import on_ranks
from support.rehearsed_graphs import RehearsedGraph
from support.runs import read_metrics, read_samples, tiny_config, train, train_on

CPU = torch.device("cpu")
INT8 = {"rollout.quantization": "int8"}
SHORT_AND_LONG = (1, 1000)  # limits of a response's length, which choose different kernels on some CPUs


def quantized_layer(weight, bias=None, kind=QuantizedLinear, response_tokens=1, slice_numel=1000):
    matrix = kernels.choose_kernel("int8", CPU, response_tokens)(*weight.shape)
    layer = kind([MatrixSource("weight", tuple(weight.shape))], matrix, bias, torch.float32, CPU)
    give_weight(layer, weight, slice_numel)
    return layer


def give_weight(layer, weight, slice_numel=1000):
    for row_slice in layer.slices(slice_numel):
        row_slice.consume(weight[row_slice.rows])


def relative_error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


@pytest.mark.parametrize("response_tokens", SHORT_AND_LONG)
def test_the_cpu_kernels_add_up_extreme_values_exactly(response_tokens):
    torch.manual_seed(0)
    for num_rows, in_features, out_features in ((1, 16, 1), (4, 576, 50), (16, 48, 97), (70, 1024, 33)):
        matrix = kernels.choose_kernel("int8", CPU, response_tokens)(out_features, in_features)
        weight = (2 * torch.randint(2, (out_features, in_features)) - 1) * matrix.max_weight
        inputs = (2 * torch.randint(2, (num_rows, in_features)) - 1) * 127
        matrix.store(weight.to(torch.int8), torch.ones(out_features))
        assert torch.equal(matrix(inputs.float(), torch.ones(num_rows, 1)).long(), inputs @ weight.T)


@pytest.mark.parametrize("response_tokens", SHORT_AND_LONG)
def test_a_layer_is_close_to_float_with_outliers_and_zeros_and_treats_each_token_alone(response_tokens):
    torch.manual_seed(0)
    weight = torch.randn(37, 192) * torch.logspace(-3, 1, 37)[:, None]
    weight[5] = 0
    x = torch.randn(9, 192) * torch.logspace(-3, 3, 9)[:, None]
    x[:, 7] = 80 * x.std(1)  # an outlier channel, which the layer ignores
    weight[:, 7] = 0
    x[2] = 0
    layer = quantized_layer(weight, response_tokens=response_tokens)
    output = layer(x)
    exact = x @ weight.T

    assert not output[2].any() and not output[:, 5].any()
    # Each error is relative to its own token and row. Without the rotation, the result would be 0.18.
    errors = (output - exact) / (x[:, 8:].std(1, keepdim=True) * weight.norm(dim=1)).clamp_min(1e-20)
    assert errors.square().mean().sqrt() < 0.1
    assert all(torch.equal(layer(x[row]), output[row]) for row in range(len(x)))
    assert torch.equal(layer(x.expand(500, -1, -1)), output.expand(500, -1, -1))
    assert layer(x[:0]).shape == (0, 37)
    assert torch.equal(quantized_layer(weight, response_tokens=response_tokens, slice_numel=1)(x), output)


def test_every_width_stays_under_30_percent_of_float32_and_gives_the_same_products():
    """This takes the path of a CPU without int8 dot products, whatever this CPU has."""
    torch.manual_seed(0)
    kinds = {}
    for in_features in range(64, 1400, 16):
        with mock.patch.object(kernels, "has_int8_dot_products", return_value=False):
            matrix = kernels.choose_kernel("int8", CPU, 1000)(239, in_features)
        kinds[in_features] = type(matrix)
        if isinstance(matrix, kernels.OneDnnMatrix):
            continue
        weight = torch.randint(-63, 64, (239, in_features))
        scales = torch.rand(239)
        inputs = torch.randint(-127, 128, (5, in_features))
        matrix.store(weight.to(torch.int8), scales)
        assert matrix.nbytes < 0.3 * weight.float().nbytes, in_features

        output = matrix(inputs.float(), torch.ones(5, 1))
        assert relative_error(output, (inputs @ weight.T) * scales) < 1e-6, in_features
        assert torch.equal(matrix(inputs[3:4].float(), torch.ones(1, 1)), output[3:4])
        assert matrix(inputs[:0].float(), torch.ones(0, 1)).shape == (0, 239)
    if kernels._is_exact(kernels.FbgemmMatrix, kernels.INT7_MAX):
        assert kinds[576] is kinds[768] is kernels.FoldedFbgemmMatrix
        assert kinds[896] is kinds[1024] is kernels.FbgemmMatrix
    assert kinds[256] is kernels.OneDnnMatrix


def test_the_head_copes_with_huge_channels_whose_columns_are_nearly_constant():
    """These are the proportions of GPT-2."""
    torch.manual_seed(0)
    weight = 0.12 * torch.randn(3000, 64)
    weight[:, 3] = -0.3 + 0.002 * torch.randn(3000)
    x = 0.35 * torch.randn(8, 64)
    x[:, 3] = 140
    bias = torch.randn(3000)
    exact = x @ weight.T + bias
    assert (quantized_layer(weight, bias, QuantizedHead, slice_numel=10_000)(x) - exact).abs().mean() < 0.01
    assert (quantized_layer(weight, bias)(x) - exact).abs().mean() > 0.05
    assert not quantized_layer(torch.zeros(5, 16), kind=QuantizedHead)(torch.ones(2, 16)).any()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
@torch.no_grad()
def test_one_compiled_graph_serves_all_layers_weights_and_batch_sizes(backend):
    torch.manual_seed(0)
    for kind, response_tokens in zip((QuantizedLinear, QuantizedHead), SHORT_AND_LONG, strict=True):
        torch.compiler.reset()
        counter = CompileCounterWithBackend(backend)
        compiled = torch.compile(lambda layer, x: layer(x), backend=counter, dynamic=True, fullgraph=True)
        layers = [quantized_layer(torch.randn(24, 576), None, kind, response_tokens) for _ in range(2)]
        for num_rows in (3, 5, 40):
            for layer in layers:
                weight = torch.randn(24, 576)
                layer.free()
                give_weight(layer, weight)
                x = torch.randn(1, num_rows, 576)
                with private_api.compiler_settings(forgiving=False):
                    assert relative_error(compiled(layer, x), x @ weight.T) < 0.03
        assert counter.frame_count == 1


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@torch.no_grad()
def test_merged_layers_give_the_results_of_single_ones_however_they_are_called(backend):
    torch.manual_seed(0)
    weights = {"first": torch.randn(24, 64), "second": torch.randn(8, 64)}
    sources = [MatrixSource(name, tuple(weight.shape)) for name, weight in weights.items()]
    merged = MergedLinear(sources, kernels.choose_kernel("int8", CPU, 1)(32, 64), torch.float32, CPU)
    for row_slice in merged.slices(500):
        row_slice.consume(weights[row_slice.source.name][row_slice.rows])
    parts = [MergedPart(merged, index, None) for index in range(2)]
    singles = [quantized_layer(weight) for weight in weights.values()]

    def calls(first, second, x, y):
        return [first(x), second(x), second(y), second(y), first(x), second(y), first(y)]

    torch.compiler.reset()
    run = torch.compile(calls, backend=backend, fullgraph=True) if backend else calls
    for _ in range(2):
        x, y = torch.randn(2, 3, 64)
        with mock.patch.object(merged.matrix, "multiply", wraps=merged.matrix.multiply) as multiply:
            outputs = run(*parts, x, y)
        assert all(map(torch.equal, outputs, calls(*singles, x, y)))
        assert multiply.call_count == 5 and merged.uncollected.input is None


def check_follows_updates(paths, quantization="int8", bound=0.08):
    """Each tensor comes from one rank, and a bucket holds only a part of a matrix."""
    requests = some_requests()
    for path in paths:
        engine, model = start(engine_config(path, engine="auto", quantization=quantization))
        assert engine.quantized.numel > 0
        for update in range(2):
            engine.update_weights(shards_of(model))
            responses = generate(engine, requests, SamplingParams(10))
            engine.sleep()
            error = gap(model, requests, responses)
            assert 1e-4 < error < bound, (path, error)
            perturb(model, update)
            assert gap(model, requests, responses) > 2 * error, "a stale engine would pass too"


def test_the_engine_agrees_with_plain_transformers_after_each_update(tiny):
    paths = [tiny("qwen2"), tiny("gpt2", vocab_size=67), tiny("qwen3_moe", num_experts_per_tok=4)]
    on_ranks(2, check_follows_updates, paths)


def check_without_rounding(paths):
    for path in paths:
        with without_rounding():
            engine, model = start(engine_config(path, engine="torch", quantization="int8"))
        assert engine.quantized.numel > 0
        follows_updates(engine, model, bound=1e-3)


def test_apart_from_the_rounding_the_engine_is_exact(tiny, tmp_path):
    """gpt-oss has transposed experts with biases, and Mamba runs on the `generate` fallback."""
    on_ranks(1, check_without_rounding, [tiny("qwen2"), save_small_model(tmp_path, "gpt_oss"), tiny("mamba")])


@pytest.mark.sweep
def test_other_families_are_exact_too(tiny, tmp_path):
    paths = [
        tiny("gemma2", final_logit_softcapping=3.0),
        tiny("deepseek_v3"),
        tiny("llama", intermediate_size=40),
        tiny("nemotron_h", moe_intermediate_size=24, moe_shared_expert_intermediate_size=32),
        *(save_small_model(tmp_path / kind, kind) for kind in ("qwen3_5_text", "phi3", "opt", "granitemoe")),
    ]
    on_ranks(1, check_without_rounding, paths)


def check_rehearsed(paths):
    rehearsal.rehearse()
    rehearsal.skip_code_generation()
    with installed("sglang", "vllm"):  # `auto` must pass them over
        for quantization, bound in (("int8", 0.08), ("fp8", 0.3)):
            RehearsedGraph.replays = 0
            check_follows_updates(paths, quantization, bound)
            assert RehearsedGraph.replays > 0

    rehearsal.rehearse().get_device_capability = lambda _: (8, 0)
    with pytest.raises(UserError, match=r"fp8 needs a GPU with compute capability 8\.9.*has 8\.0"):
        start(engine_config(paths[0], engine="torch", quantization="fp8"))


@pytest.mark.slow
def test_int8_and_fp8_through_the_gpu_branches(tiny):
    on_ranks(1, check_rehearsed, [tiny("gpt2", vocab_size=67)])


@pytest.mark.sweep
def test_more_families_through_the_gpu_branches(tiny):
    on_ranks(2, check_rehearsed, [tiny("qwen2"), tiny("qwen3_moe", num_experts_per_tok=4)])


def quantizable(path, on_gpu=False):
    return find_quantizable(StoredModel(path).empty(torch.float32, None), on_gpu)


def test_routers_are_never_quantized_and_other_exceptions_have_a_reason(tiny):
    path = tiny("qwen2_moe", num_experts=4, moe_intermediate_size=16, shared_expert_intermediate_size=40)
    found = quantizable(path)
    layers = {name.rpartition(".")[2] for name in found.linears}
    assert layers == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"}
    assert list(found.experts) == ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]
    assert list(found.skipped) == ["their input size is not a multiple of 16"]
    assert quantizable(path, on_gpu=True).skipped["routed experts are quantized only on a CPU"]

    jamba = quantizable(tiny("jamba", num_experts=4, mamba_dt_rank=16))
    assert not any("router" in name for name in jamba.linears)
    assert "model.layers.0.mamba.dt_proj" in jamba.skipped["the model reads their weights directly"]


class LargestFloatTensor(TorchDispatchMode):
    """Finds the most float32 elements that an operator has allocated at once."""

    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or function._schema.is_mutable):
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float32:
                    self.numel = max(self.numel, tensor.numel())
        return result


def check_memory(path):
    config = engine_config(path, engine="torch", quantization="int8", bucket_mb=1 / 8)
    engine, model = start(config)
    with LargestFloatTensor() as largest:
        engine.update_weights(shards_of(model))
    assert largest.numel <= 2**15, "an eighth of a megabyte, which is half of the smallest matrix"

    matrices = [weight for name, weight in model.named_parameters() if ".h." in name and weight.ndim == 2]
    matrix_bytes = sum(weight.nbytes for weight in [*matrices, model.lm_head.weight])
    assert 0.25 < engine.quantized.nbytes / matrix_bytes < 0.26
    assert sum(weight.nbytes for weight in engine.model.parameters()) < 0.05 * matrix_bytes

    planned = MemoryEstimate(config, model_sizes(config), 1, 2**34, device.CPU).engine.weight_bytes
    assert planned == pytest.approx(engine.weight_bytes, rel=0.02)


def test_an_update_holds_one_slice_in_float_and_the_plan_knows_the_result(tiny):
    on_ranks(1, check_memory, tiny("gpt2", hidden_size=256, max_position_embeddings=96))


def check_padded_memory(path):
    config = engine_config(path, engine="torch", quantization="int8", max_new_tokens=128, bucket_mb=1)
    with mock.patch.object(kernels, "has_int8_dot_products", return_value=False):
        engine, model = start(config)
    engine.update_weights(shards_of(model))
    assert 0.26 < engine.quantized.nbytes / (4 * engine.quantized.numel) < 0.3
    planned = MemoryEstimate(config, model_sizes(config), 1, 2**34, device.CPU).engine.weight_bytes
    assert planned == pytest.approx(engine.weight_bytes, rel=0.01)

    requests = some_requests()
    assert gap(model, requests, generate(engine, requests, SamplingParams(4))) < 0.08


def test_the_plan_counts_the_padding_of_a_model_as_wide_as_smollm2(tiny):
    if not kernels._is_exact(kernels.FbgemmMatrix, kernels.INT7_MAX):
        pytest.skip("this build of torch has no FBGEMM")
    path = tiny("llama", hidden_size=576, intermediate_size=512, initializer_range=0.02)
    on_ranks(1, check_padded_memory, path)


def configure(*overrides):
    return load_config(None, ["model.path=some/model", *overrides])


def test_importance_correction_is_on_unless_the_user_decides():
    int8 = "rollout.quantization=int8"
    assert configure().algorithm.importance == "none"
    assert configure(int8, "algorithm.importance_cap=3").algorithm.importance == "token"
    assert configure(int8, "algorithm.importance=none").algorithm.importance == "none"
    assert configure(int8, "algorithm.old_logprobs=engine").algorithm.importance == "none"
    verl = configure("actor_rollout_ref.rollout.quantization=fp8")
    assert (verl.rollout.quantization, verl.algorithm.importance) == ("fp8", "token")
    assert configure("actor_rollout_ref.rollout.quantization=null").rollout.quantization is None


def test_quantization_on_top_of_a_saved_config_warns_that_it_is_not_corrected(tmp_path):
    int8 = "rollout.quantization=int8"
    saved = tmp_path / "config.yaml"
    saved.write_text(to_yaml(configure()))
    for overrides, warns in (
        ([int8], True),
        ([], False),
        ([int8, "algorithm.importance=token"], False),
        ([int8, "algorithm.old_logprobs=engine"], False),
    ):
        with mock.patch("shardline.config.quantization.warn_rank0") as warn:
            warn_if_quantization_is_uncorrected(load_config(saved, overrides))
        assert warn.called == warns, overrides


def check_warns_once(config):
    with mock.patch("shardline.config.quantization.warn_rank0") as warn:
        train(replace(config, rollout=replace(config.rollout, quantization="int8")))
    warn.assert_called_once()
    assert "Set algorithm.importance=token" in warn.call_args.args[0]


def test_a_run_from_a_config_object_gives_that_warning(tiny, tmp_path):
    keys = {"train.steps": 1, "algorithm.advantage": "grpo"}
    on_ranks(1, check_warns_once, tiny_config(tiny("gpt2"), tmp_path, keys))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rollout.quantization=int8 rollout.engine=sglang", "only with the torch engine.*sglang"),
        ("rollout.quantization=fp8 rollout.engine=vllm", "only with the torch engine.*vllm"),
        ("rollout.quantization=fp8 rollout.tensor_parallel=2", "runs on one rank"),
        ("rollout.quantization=int4", "int8.*fp8"),
        ("actor_rollout_ref.rollout.quantization=torchao", "torchao.*fp8"),
        ("actor_rollout_ref.rollout.quantization_config_file=a.json", "not supported"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        configure(*overrides.split())


def test_fp8_is_refused_on_a_cpu():
    with pytest.raises(UserError, match=r"rollout\.quantization=fp8 needs a GPU"):
        kernels.require_kernels("fp8", CPU)


def test_the_gap_check_allows_for_quantization_but_not_for_a_broken_engine():
    rollout = RolloutConfig(engine="torch", quantization="int8")
    judge = partial(
        GapCheck(rollout, has_importance_correction=False, resumed=False)._judge, dtype=torch.float32
    )
    judge([Band(0.13, 0)])
    with pytest.raises(StepFailed, match=r"(?s)its quantization.*Remove rollout\.quantization"):
        judge([Band(0.8, 0)])


@pytest.mark.sweep
def test_the_plan_halves_the_weights_of_a_large_model_and_the_time_to_read_them(tmp_path):
    path = save_big_config(tmp_path, "dapo_32b")
    sizes = model_sizes(configure(f"model.path={path}"))

    def plan(override, gpu="H200"):
        config = configure(f"model.path={path}", "train.prompts_per_step=64", override)
        estimate = MemoryEstimate(config, sizes, 64, 140e9, device.GPU)
        speed = Speed(estimate, choose(estimate), gpus.named(gpu))
        return estimate, speed.sampling(full_length_samples(estimate.group, 64)).seconds

    plain, plain_seconds = plan("rollout.engine=torch")
    quantized, seconds = plan("rollout.quantization=fp8")
    assert 0.5 < quantized.engine.weight_bytes / plain.engine.weight_bytes < 0.53
    assert 0.5 < seconds / plain_seconds < 0.55
    assert quantized.resharded_bytes == plain.engine.weight_bytes and not quantized.engine.preallocates
    with pytest.raises(UserError, match="A100 has no fp8"):
        plan("rollout.quantization=fp8", "A100")


def sampled_ids(config):
    return [[sample["response_ids"] for sample in step] for step in read_samples(config.output.dir)]


def gaps_of(config):
    """A step that trains on older weights' samples has no gap."""
    metric = "training/rollout_logprob_gap/mean"
    return [step[metric] for step in read_metrics(config.output.dir) if metric in step]


def test_a_run_merges_its_adapter_and_resumes_exactly(tiny, tmp_path):
    keys = INT8 | {"actor.lora.rank": 4, "actor.lr": 0.3, "algorithm.advantage": "grpo"}
    keys |= {"output.save_every": 1, "output.keep": 3}
    whole = tiny_config(tiny("gpt2"), tmp_path / "whole", keys)
    first = tiny_config(tiny("gpt2"), tmp_path / "resumed", keys | {"train.steps": 2})
    resumed = tiny_config(tiny("gpt2"), tmp_path / "resumed", keys)
    train_on(1, whole, first, resumed)

    assert sampled_ids(resumed) == sampled_ids(whole) and gaps_of(resumed) == gaps_of(whole)
    assert all(1e-4 < step_gap < 0.02 for step_gap in gaps_of(whole))
    # An engine that missed the adapter would be off by about the root of twice this KL.
    assert read_metrics(whole.output.dir)[-1]["actor/ref_kl"] > 0.02


@pytest.mark.sweep
def test_every_layout_samples_the_first_step_as_one_rank_does(tiny, tmp_path):
    """Later steps may differ, because rounding to 8 bits can magnify the last bit of a weight."""
    lagged = {"rollout.lag": 1}
    replay = {"algorithm.routing_replay": True, "actor.lora.rank": 4}
    cases = [
        ("qwen2", {}, {}),
        ("qwen2", {"actor.lora.rank": 4}, parallel(tensor=2)),
        ("gpt2", {}, parallel(pipeline=2)),
        ("qwen3_moe", replay, parallel(expert=2)),
        ("qwen2", lagged, {"rollout.ranks": 1}),
    ]
    alone = []
    together = []
    for index, (family, keys, layout) in enumerate(cases):
        keys = INT8 | keys | {"rollout.bucket_mb": 0.002}
        alone.append(tiny_config(tiny(family), tmp_path / f"alone-{index}", keys))
        together.append(tiny_config(tiny(family), tmp_path / f"together-{index}", keys | layout))
    train_on(1, *alone)
    train_on(2, *together)
    for case, one_rank, two_ranks in zip(cases, alone, together, strict=True):
        assert sampled_ids(two_ranks)[0] == sampled_ids(one_rank)[0], case
        assert 1e-4 < gaps_of(two_ranks)[0] < 0.02, case
        assert np.allclose(gaps_of(two_ranks), gaps_of(one_rank), rtol=0.3), case
