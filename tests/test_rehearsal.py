"""The trainer and the torch engine through their GPU branches, in bfloat16, against plain transformers."""

import ast
import logging
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn import attention
from transformers import AutoModelForCausalLM

from shardline.config.load import load_config
from shardline.config.resources import Resources
from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample
from shardline.engine.interface import SamplingParams
from shardline.model.kernels import flash
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import shard_of
from support import rehearsal
from support.engines import generate, shards_of, some_requests, start
from support.families import save_small_model
from support.jobs import Job
from support.models import sharded
from support.plain import plain_model, plain_policy, random_batch
from support.ranks import on_ranks
from support.rehearsed_graphs import RehearsedGraph
from support.runs import read_metrics, tiny_config, train_each
from support.sweeps import in_sweep, sample_then_rest

ROOT = Path(__file__).parents[1]
GROUPS = [(3, [1, 2, 9, 20]), (0, [4]), (7, [0, 5]), (1, [6, 3])]
ROUNDING = 2  # we may be this many times as far from float32 as plain transformers in bfloat16 is


def rehearse():
    rehearsal.rehearse()
    rehearsal.skip_code_generation()


def config_of(path, overrides=""):
    return load_config(None, [f"model.path={path}", "rollout.engine=torch", *overrides.split()])


def in_bfloat16(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16, attn_implementation="eager")


def distance(ours, exact):
    return float((ours.detach().float() - exact.detach()).norm())


def check_training(cases):
    rehearse()
    batch = random_batch(GROUPS, prefix=9)
    weights = torch.randn(batch.tokens, generator=torch.Generator().manual_seed(0))

    def loss(samples, output):
        return ((output[0] + 0.3 * output[1]) * weights[batch.token_index(samples)]).sum()

    for path, overrides in cases:
        exact, rounded = plain_model(path), in_bfloat16(path)
        expected, baseline = (plain_policy(model, batch, 0.7) for model in (exact, rounded))
        for output in (expected, baseline):
            loss(range(len(batch)), output).backward()
        config = config_of(path, f"rollout.temperature=0.7 {overrides}")
        mesh = Mesh(config.parallel)
        actor = sharded("actor", path, config, mesh, Resources(40, 60, fitting_tokens=(15, 200)))
        assert actor.dtype == torch.bfloat16
        for ours in (actor.forward(batch, entropy=True), actor.backward(batch, loss, entropy_grad=True)):
            for got, plain, truth in zip(ours[:2], baseline, expected, strict=True):
                assert distance(got, truth) < ROUNDING * distance(plain, truth), (path, overrides)

        squares = torch.zeros(2)
        for name, parameter in actor.optimizer.named.items():
            shard = shard_of(name, parameter.grad)
            truth, plain = (model.get_parameter(name).grad[shard.slices] for model in (exact, rounded))
            squares += torch.tensor([distance(shard.tensor, truth), distance(plain, truth)]) ** 2
        our_error, baseline_error = mesh.all_reduce(squares).sqrt()
        assert our_error < ROUNDING * baseline_error, (path, overrides)
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in exact.parameters()])
        assert abs(actor.grad_norm() - norm) < ROUNDING * baseline_error


@pytest.mark.slow
def test_every_kind_of_attention_and_experts_on_two_ranks(tiny, tmp_path):
    capped = tiny("gemma2", attn_logit_softcapping=2.0, final_logit_softcapping=3.0, sliding_window=4)
    paths = [capped, *map(tiny, ("qwen2", "gemma3_text", "gpt2", "mixtral"))]
    paths.append(tiny("deepseek_v3", qk_rope_head_dim=8))  # keys wider than values
    paths.append(save_small_model(tmp_path / "sinks", "gpt_oss"))
    paths.append(save_small_model(tmp_path / "hybrid", "qwen3_5_text", head_dim=32, rms_norm_eps=1e-2))
    on_ranks(2, check_training, [(path, "model.fused=false parallel.sequence=2") for path in paths])


@pytest.mark.sweep
def test_fused_blocks_with_tensor_parallelism(tiny):
    on_ranks(2, check_training, [(tiny("qwen2"), "parallel.tensor=2")])


@pytest.mark.sweep
def test_fused_and_laid_out_in_every_way_on_four_ranks(tiny):
    cases = [
        (tiny("qwen2"), "parallel.tensor=2 parallel.sequence=2"),
        (tiny("qwen2"), "parallel.pipeline=2 model.fused=false"),
        (tiny("qwen3_moe"), "parallel.expert=2 parallel.shard=2"),
    ]
    on_ranks(4, check_training, cases)


def graphs_after_each_pack(path):
    rehearse()
    config, counts = config_of(path, "model.fused=true"), []
    actor = sharded("actor", path, config, Mesh(config.parallel), Resources(fitting_tokens=(50, 400)))
    # The first is as long as the model is wide. Then one token, and some that recompute blocks.
    for groups in ([(2, [31])], [(1, [1])], [(1, [2])], [(5, [9, 3]), (4, [30])], [(40, [90, 70])]):
        actor.forward(random_batch(groups))
        actor.backward(random_batch(groups), lambda _, output: output.log_probs.sum())
        counts.append(counters["stats"]["unique_graphs"])
    return counts


@pytest.mark.sweep
def test_no_pack_after_the_first_compiles_anything(tiny):
    [counts] = on_ranks(1, graphs_after_each_pack, tiny("gemma3_text", num_hidden_layers=4, layer_types=...))
    assert counts[0] > 0 and len(set(counts)) == 1


def graphs_after_each_block(path, overrides):
    rehearse()
    config, counts = config_of(path, f"model.fused=true {overrides}"), []
    actor = sharded("actor", path, config, Mesh(config.parallel), Resources())
    actor.forward(random_batch([(2, [31])]))
    first = counters["stats"]["unique_graphs"]
    for block in actor.base.parts.blocks:
        block.register_forward_hook(lambda *_: counts.append(counters["stats"]["unique_graphs"]))
    actor.forward(random_batch([(3, [20])]))
    return first, counts


@pytest.mark.slow
def test_all_layers_and_passes_of_an_adapter_share_their_graphs(tiny):
    [(first, later)] = on_ranks(1, graphs_after_each_block, tiny(num_hidden_layers=8), "actor.lora.rank=4")
    assert 0 < first < 8 and later == [first] * 8


def without_a_compiler(config):
    rehearsal.rehearse()
    torch._inductor.config.cpp.cxx = ("no-such-compiler",)
    torch._inductor.config.force_disable_caches = True
    train_each(config)


@pytest.mark.parametrize(
    ("fused", "status", "message"),
    [("auto", 0, "Fused kernels: off"), (True, 1, "model.fused needs torch.compile")],
)
def test_without_a_compiler_a_run_is_unfused_unless_fusion_was_asked_for(
    tiny, tmp_path, fused, status, message
):
    config = tiny_config(tiny(), tmp_path, {"model.fused": fused, "train.steps": 1})
    with Job(tmp_path, 1, without_a_compiler, config) as job:
        assert bool(job.statuses()[0]) == bool(status)
    assert message in job.output and job.output.count("no-such-compiler") == 1


def sampled_batch(config, sampling):
    engine, plain = start(config)
    engine.update_weights(shards_of(plain))
    requests = some_requests(prompts=5)
    responses = generate(engine, requests, sampling)
    prompts = [Prompt(0, 0, request.prompt) for request in requests for _ in request.seeds]
    batch = Batch([Sample(prompt, 0, each.ids) for prompt, each in zip(prompts, responses, strict=True)])
    return batch, torch.from_numpy(np.concatenate([response.log_probs for response in responses]))


@torch.no_grad()
def check_sampling(paths, fused):
    rehearse()
    for path in paths:
        RehearsedGraph.replays = 0
        # Few slots and frequent stops, so that rows leave and join between replays.
        batch, ours = sampled_batch(
            config_of(path, f"rollout.max_sequences=4 model.fused={fused}"),
            SamplingParams(24, stop_ids=(5, 6)),
        )
        exact, baseline = (plain_policy(model, batch)[0] for model in (plain_model(path), in_bfloat16(path)))
        assert len(set(batch.lengths.tolist())) > 3
        assert distance(ours, exact) < ROUNDING * distance(baseline, exact), path
        assert RehearsedGraph.replays > 30 or "moe" in path


@sample_then_rest(2)
@pytest.mark.parametrize("fused", [False, in_sweep(True)])
def test_the_engine_replays_graphs_and_agrees_with_plain_transformers(tiny, part, fused):
    families = ["gemma3_text", "qwen3_moe", "qwen2", "gpt2"][part]
    on_ranks(2, check_sampling, [tiny(family) for family in families], fused)


@pytest.mark.sweep
def test_a_fused_run_with_an_adapter_routing_replay_and_a_sampling_mask(tiny, tmp_path):
    keys = {"model.fused": True, "actor.lora.rank": 4, "critic.lora.rank": 4, "rollout.max_new_tokens": 24}
    keys |= {"algorithm.routing_replay": True, "algorithm.sampling_mask": True, "rollout.top_k": 8}
    config = tiny_config(tiny("qwen3_moe"), tmp_path, keys | {"memory.recompute": True, "actor.lr": 1e-2})
    on_ranks(1, train_rehearsed, config, timeout=600)
    steps = read_metrics(config.output.dir)
    assert all(0 < step["training/rollout_logprob_gap/mean"] < 0.02 for step in steps)
    assert abs(steps[0]["actor/ref_kl"]) < 0.01 and abs(steps[-1]["actor/ref_kl"]) > abs(
        steps[0]["actor/ref_kl"]
    )


def errors_with_large_logits(path, rehearsed):
    """Returns the mean log-prob errors of the engine and of the trainer."""
    if rehearsed:
        rehearse()
    config = config_of(path, "model.dtype=bfloat16 model.fused=false")
    batch, engine = sampled_batch(config, SamplingParams(12))
    trainer = sharded("reference", path, config, Mesh(config.parallel), Resources()).forward(batch)
    exact = plain_policy(plain_model(path), batch)[0].detach()
    return [float((log_probs - exact).abs().mean()) for log_probs in (engine, trainer.log_probs)]


@pytest.mark.parametrize("rehearsed", [False, True])
def test_logits_are_not_rounded(tiny, tmp_path, rehearsed):
    """All logits are near 100, as GPT-2's are, where bfloat16 has steps of 0.5."""
    model = in_bfloat16(tiny("gpt2", tie_word_embeddings=False))
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 100
        model.lm_head.weight[:, 0] = 1
    path = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    model.save_pretrained(path)
    assert max(on_ranks(1, errors_with_large_logits, str(path), rehearsed)[0]) < 0.02


def train_rehearsed(config):
    rehearse()
    train_each(config)


def test_a_whole_run_says_what_it_runs_on(tiny, tmp_path):
    config = tiny_config(tiny(), tmp_path, {"memory.offload": True, "model.fused": False})
    with Job(tmp_path, 2, train_rehearsed, config) as job:
        assert job.statuses() == [0, 0]
    message = (
        "2 x rehearsed H100 in bfloat16. Engine: torch. Attention: FlashAttention 2. Fused kernels: off."
    )
    assert job.output.count(message) == 1
    packing = f"Model `{tiny()}`: sequences are packed, and shared prefixes are computed once.\n"
    assert job.output.count(packing) == 1
    for step in read_metrics(config.output.dir):
        assert 0 < step["training/rollout_logprob_gap/mean"] < 0.01
        assert step["perf/allocator_retries"] == 0 < step["perf/slowest_all_gather_s"]


def kernel_taken(faults):
    """`faults` names the installed kernels, and what each one's backward pass overlooks."""
    rehearsal.rehearse()
    warnings = []
    logging.getLogger("shardline").addHandler(type("Kept", (logging.Handler,), {"emit": warnings.append})())

    def install(overlooked):
        def backward(*args, **options):
            return rehearsal.flash_backward(*args, **{k: v for k, v in options.items() if k != overlooked})

        library = torch.library.Library("aten", "IMPL")
        library.impl("_flash_attention_backward", backward, "CPU", allow_override=True)
        return SimpleNamespace(remove=library._destroy)

    for name, overlooked in faults.items():
        attention.register_flash_attention_impl(name, register_fn=partial(install, overlooked))
    flash.activate_newest(torch.device("cpu"), {16})
    return flash.kernel_name(), len(warnings)


@pytest.mark.parametrize(
    ("faults", "version", "warnings"),
    [
        ({}, 2, 0),
        ({"FA3": None, "FA4": None}, 3, 0),
        ({"FA4": "window_size_left"}, 2, 1),
        ({"FA3": "window_size_left", "FA4": None}, 4, 1),
    ],
)
def test_a_newer_flash_attention_is_taken_if_it_agrees_with_torchs_own(faults, version, warnings):
    assert on_ranks(1, kernel_taken, faults) == [(f"FlashAttention {version}", warnings)]


def test_the_manual_lists_the_code_that_only_a_gpu_reaches():
    found = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            asks = r"\.type [!=]= .cuda.|is_cuda|cuda\.is_(available|initialized)"
            if isinstance(node, ast.FunctionDef) and re.search(asks, ast.unparse(node)):
                found.add(path.name)
    section = (
        (ROOT / "docs/gpus.md").read_text().partition("### What only a GPU reaches")[2].partition("\n#")[0]
    )
    assert set(re.findall(r"(\w+\.py)`", section)) == found
