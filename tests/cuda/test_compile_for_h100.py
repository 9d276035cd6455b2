"""Every function that shardline hands to torch.compile builds for an H100, forward and backward."""

import ast
from pathlib import Path

import pytest
import torch
from h100_compiler import compile_for_h100

import shardline
from shardline.config.load import load_config
from shardline.config.resources import Resources
from shardline.engine.interface import SamplingParams
from shardline.model.kernels.fusion import Fusion, compiler_failure
from shardline.model.kernels.logprobs import Head, head_outputs
from shardline.parallel.mesh import Mesh
from support.engines import generate
from support.families import save_small_model
from support.models import sharded
from support.plain import random_batch
from support.ranks import on_ranks
from support.rehearsal import rehearse
from support.torch_engine import requests_for, start

GROUPS = [(5, [9, 3]), (4, [30])]
SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
LORA = "actor.lora.rank=8"
SECONDS = 1800


def source_nodes():
    for path in Path(shardline.__file__).parent.rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def fused_function_names():
    """Returns the names of the functions that the source passes to `Fusion.apply`."""
    names = set()
    for node in source_nodes():
        if isinstance(node, ast.Call):
            receiver, _, method = ast.unparse(node.func).rpartition(".")
            if method == "apply" and "fusion" in receiver.lower():
                names.add(ast.unparse(node.args[0]).rpartition(".")[2])
    return names


def test_fusion_is_the_only_way_to_the_compiler():
    """Otherwise `fused_function_names` could miss a function."""
    uses = [node for node in source_nodes() if isinstance(node, ast.Attribute) and node.attr == "compile"]
    assert [ast.unparse(node) for node in uses].count("torch.compile") == 1


def compile_a_step(compiler, path, overrides):
    """Runs the compiler's trial at start-up, and a pass with gradients. Returns the actor."""
    compiler.reset()
    config = load_config(None, [f"model.path={path}", "model.fused=true", *overrides.split()])
    mesh = Mesh(config.parallel)
    assert compiler_failure(mesh.device) is None
    actor = sharded("actor", path, config, mesh, Resources())
    assert actor.dtype == torch.bfloat16
    actor.backward(random_batch(GROUPS), lambda _, output: output.log_probs.sum())
    assert actor.grad_norm() > 0

    print(Path(path).name, overrides, dict(compiler.kernels), flush=True)
    assert compiler.kernels.keys() == fused_function_names()
    assert all(counts["forward"] > 0 for counts in compiler.kernels.values())
    assert compiler.kernels["forward"]["backward"] > 0, "a block's `forward` has backward graphs too"
    return actor


def compile_a_pass_without_gradients(compiler, actor):
    compiler.reset()
    actor.forward(random_batch(GROUPS), entropy=True)
    assert compiler.kernels["forward"].keys() == {"forward"}


def compile_the_head(compiler, softcap, sampling_mask):
    """Covers the entropy's gradient, at the size of a real vocabulary."""
    compiler.reset()
    hidden = torch.randn(40, 64, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(152064, 64, dtype=torch.bfloat16, requires_grad=True)
    targets = torch.arange(40)
    head = Head(temperature=0.7, softcap=softcap, fusion=Fusion(enabled=True))
    outputs = head_outputs(hidden, weight, None, targets, head, True, sampling_mask)
    (outputs.log_probs + outputs.entropies).sum().backward()
    compiled = [name for name, counts in compiler.kernels.items() if counts["forward"] > 0]
    assert len(compiled) == 2, "the head's backward pass is a function of its own"


def compile_dense_blocks(path):
    """The cases share a process, because Inductor's first compilation takes longer than the later ones."""
    rehearse()
    compiler = compile_for_h100()
    compile_a_pass_without_gradients(compiler, compile_a_step(compiler, path, ""))
    assert compile_a_step(compiler, path, LORA).adapter


@pytest.mark.timeout(SECONDS)
def test_dense_blocks_with_and_without_lora(tiny):
    on_ranks(1, compile_dense_blocks, tiny("qwen2", **SIZES), timeout=SECONDS)


def compile_experts_and_the_head(path):
    rehearse()
    compiler = compile_for_h100()
    compile_a_step(compiler, path, "")
    assert compile_a_step(compiler, path, LORA).adapter
    compile_the_head(compiler, softcap=30.0, sampling_mask=None)
    compile_the_head(compiler, softcap=None, sampling_mask=torch.arange(40)[:, None] + torch.arange(20))


@pytest.mark.timeout(SECONDS)
def test_experts_with_and_without_lora_and_the_head(tiny):
    on_ranks(1, compile_experts_and_the_head, tiny("qwen3_moe", **SIZES), timeout=SECONDS)


def compile_the_decode_step(path):
    rehearse()
    compiler = compile_for_h100()
    for quantization in (None, "int8", "fp8"):
        compiler.reset()
        engine, _ = start(path, "bfloat16", burst=16, quantization=quantization)
        generate(engine, requests_for(), SamplingParams(20))
        assert not engine.compiled_blocks.uncompilable
        assert compiler.kernels["_run_block"]["forward"] > 0


@pytest.mark.timeout(SECONDS)
def test_the_decode_step_in_each_format(tiny):
    on_ranks(1, compile_the_decode_step, tiny("qwen2", **SIZES), timeout=SECONDS)


def compile_one_model(path):
    rehearse()
    compile_a_step(compile_for_h100(), path, "")


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_5_text"])
def test_the_unusual_blocks_of_recipes(tmp_path, family):
    on_ranks(1, compile_one_model, save_small_model(tmp_path, family))


def to_amd_float8(x):
    return (x + 1).to(torch.float8_e4m3fnuz)


def compile_for_the_wrong_gpu():
    compile_for_h100()
    to_amd_float8(torch.ones(8))  # it is valid on a CPU
    with pytest.raises(Exception, match="not supported in this architecture"):
        Fusion(enabled=True).apply(to_amd_float8, 8)(torch.ones(8))


def test_a_function_that_an_h100_cannot_run_fails():
    on_ranks(1, compile_for_the_wrong_gpu)
