"""Images on all three engines, each of them real, against plain transformers and against the trainer."""

import json
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoProcessor

from shardline.engine.builtin import engine as torch_engine
from shardline.engine.builtin import hf_generate
from shardline.engine.builtin.generate_images import PixelImages
from shardline.engine.builtin.scheduler import Scheduler
from shardline.engine.interface import Request, SamplingParams
from shardline.engine.serving.image_text_model import why_no_images
from shardline.errors import UserError
from shardline.model.vision.vision import Vision
from shardline.runtime.device import capacity
from support import rehearsal
from support.engines import lose_weights_on_sleep, needs_sglang, needs_vllm, on_engine_ranks
from support.image_contract import (
    PICTURES,
    TOLERANCE,
    Judge,
    check_images,
    check_new_tower_weights,
    check_prompts,
    check_turns,
)
from support.quantization import without_rounding
from support.ranks import on_ranks
from support.rehearsed_graphs import RehearsedGraph
from support.runs import tiny_config
from support.steps import start_run, take_step
from support.tiny_vision import VISION_FAMILIES, random_picture, save_tiny_vision_model

sweep = pytest.mark.sweep
needs_mistral_common = pytest.mark.skipif(not find_spec("mistral_common"), reason="vLLM's LLaVA imports it")


def frozen_towers(paths):
    for path in paths:
        judge = Judge(path)
        check_images(judge)
        assert judge.vision.frozen_tower(path).num_encoded == judge.store.num_processed == len(PICTURES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "families",
    [["qwen3_vl", "qwen3_5", "gemma3"], pytest.param(["smolvlm", "qwen2_5_vl", "llava"], marks=sweep)],
)
def test_the_torch_engine_agrees_on_every_family_and_encodes_each_image_once(tiny_vision, families):
    on_ranks(1, frozen_towers, [tiny_vision(family) for family in families])


def trained_towers(paths):
    for path in paths:
        judge = Judge(path, train_vision=True)
        check_new_tower_weights(judge)
        assert judge.engine.vision.weight_bytes > 0
        judge.engine.sleep()
        assert judge.engine.vision.weight_bytes == 0


@sweep
def test_the_torch_engine_follows_a_trained_tower(tiny_vision):
    on_ranks(2, trained_towers, [tiny_vision(family) for family in VISION_FAMILIES])


def little_memory(path):
    judge = Judge(path, drafting=False)
    requests = judge.requests(SamplingParams(140), samples=1)
    ample = judge.generate(requests)
    cache_bytes = 100_000 * len(judge.engine.parts.blocks)
    fraction = (judge.engine.weight_bytes + cache_bytes) / capacity(judge.mesh.device)
    judge.engine.resources = replace(judge.engine.resources, engine_fraction=fraction)
    with mock.patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt:
        responses = judge.generate(requests)
    assert any(call.args[1].state.request.images for call in preempt.call_args_list)
    assert [response.ids.tolist() for response in responses] == [response.ids.tolist() for response in ample]
    assert max(judge.gaps(requests, responses)) < TOLERANCE

    # Here every finished turn loses its cache, so the next one computes the earlier turns' images again.
    retire_finished = Scheduler.retire_finished

    def retire_and_forget(scheduler):
        retire_finished(scheduler)
        for sequence in scheduler.idle.values():
            sequence.num_cached = 0

    with mock.patch.object(Scheduler, "retire_finished", retire_and_forget):
        check_turns(judge)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma3", marks=sweep)])
def test_preempted_sequences_get_their_images_again(tiny_vision, family):
    on_ranks(1, little_memory, tiny_vision(family))


def with_int8(paths):
    """Covers the paged cache, and the `generate` fallback with features and with pixels."""
    real = Vision.capabilities

    def without_packing(vision, path):
        return replace(real(vision, path), supports_packing=False, attention="eager")

    for path, capabilities in zip(paths, (real, real, without_packing), strict=True):
        with mock.patch.object(Vision, "capabilities", capabilities), without_rounding():
            judge = Judge(path, train_vision=True, quantization="int8")
        assert not any(
            "vis" in source.name for layer in judge.engine.quantized.layers for source in layer.sources
        )
        check_prompts(judge)
        check_new_tower_weights(judge)


@sweep
def test_a_quantized_engine_takes_images_and_leaves_the_tower_alone(tiny_vision):
    on_ranks(1, with_int8, [tiny_vision(family) for family in ("qwen3_vl", "qwen3_5", "gemma3")])


def with_generate(path, takes_pixels, batching):
    """Makes a model take the paths of those that fail the probe."""
    real = Vision.capabilities

    def capabilities(vision, path):
        if takes_pixels:
            return replace(real(vision, path), supports_packing=False, attention="eager")
        return replace(real(vision, path), recurrent=True)

    with (
        mock.patch.object(Vision, "capabilities", capabilities),
        mock.patch.object(torch_engine, "probe_batching", return_value=getattr(hf_generate, batching)),
    ):
        judge = Judge(path, train_vision=True)
    assert not judge.engine.paged and isinstance(judge.engine.batch_images, PixelImages) == takes_pixels
    if batching == "PADDED":
        check_prompts(judge)
    check_turns(judge)
    check_new_tower_weights(judge)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "takes_pixels", "batching"),
    [
        ("gemma3", True, "PADDED"),
        *(pytest.param(family, True, "PADDED", marks=sweep) for family in ("smolvlm", "qwen3_vl", "llava")),
        pytest.param("qwen2_5_vl", True, "UNCACHED", marks=sweep),
        pytest.param("qwen3_vl", False, "PADDED", marks=sweep),
        pytest.param("qwen3_vl", False, "UNCACHED", marks=sweep),
        pytest.param("smolvlm", False, "EQUAL_LENGTHS", marks=sweep),
    ],
)
def test_generate_takes_pixels_or_features(tiny_vision, family, takes_pixels, batching):
    on_ranks(1, with_generate, tiny_vision(family), takes_pixels, batching)


def in_graphs(paths):
    rehearsal.rehearse()
    for path in paths:
        RehearsedGraph.replays = 0
        # Few slots and frequent stops, so that rows with other position shifts join between replays.
        judge = Judge(path, max_sequences=5)
        requests = judge.requests(SamplingParams(24, stop_ids=tuple(range(5, 12))))
        pairs = list(zip(requests, judge.generate(requests), strict=True))
        assert judge.engine.dtype == torch.bfloat16 and RehearsedGraph.replays > 30

        rounded_model = type(judge.model).from_pretrained(path, dtype=torch.bfloat16)
        ours = torch.from_numpy(np.concatenate([response.log_probs for _, response in pairs]))
        exact = torch.cat([judge.log_probs(*pair) for pair in pairs])
        rounded = torch.cat([judge.log_probs(*pair, rounded_model) for pair in pairs])
        assert (ours - exact).norm() < 2 * (rounded - exact).norm(), path


@pytest.mark.sweep
@pytest.mark.parametrize("families", [["qwen3_vl"], ["gemma3", "smolvlm"]])
def test_rehearsed_graphs_keep_the_positions_and_the_ban(tiny_vision, families):
    on_ranks(1, in_graphs, [tiny_vision(family) for family in families])


def serving(path, engine, rollout):
    judge = Judge(path, engine, train_vision=True, **rollout)
    if judge.engine.settings.rollout.release:
        lose_weights_on_sleep(judge.engine)
    check_images(judge)
    check_new_tower_weights(judge)
    is_first_rank = judge.mesh.rank % judge.engine.ranks == 0
    assert judge.store.num_processed == (len(PICTURES) if is_first_rank else 0)


def save_gemma_for_vllm(folder):
    """As in the real model, the window is longer than an image, and runs of newlines are single tokens."""
    path = save_tiny_vision_model(folder, "gemma3", text={"sliding_window": 24})
    processor = AutoProcessor.from_pretrained(path)
    processor.tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
    processor.save_pretrained(path)
    return path


# Without a release, only the weight update can empty the caches. The chunks are shorter than an image.
VLLM_CHUNKED = {"release": False, "vllm": {"max_num_batched_tokens": 19}, "max_sequences": 16}
SGLANG_CHUNKED = {"release": False, "sglang": {"chunked_prefill_size": 19}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "family", "rollout"),
    [
        pytest.param("vllm", "qwen3_vl", VLLM_CHUNKED, marks=[needs_vllm, sweep]),
        pytest.param("sglang", "qwen3_vl", SGLANG_CHUNKED, marks=needs_sglang),
        pytest.param("vllm", "qwen2_5_vl", {"tensor_parallel": 2}, marks=[needs_vllm, sweep]),
        pytest.param("vllm", "smolvlm", {}, marks=[needs_vllm, sweep]),
        pytest.param("vllm", "gemma3", {}, marks=[needs_vllm, sweep]),
        pytest.param("vllm", "llava", {}, marks=[needs_vllm, needs_mistral_common, sweep]),
        pytest.param(
            "sglang", "qwen2_5_vl", {"tensor_parallel": 2, "stop": ("never",)}, marks=[needs_sglang, sweep]
        ),
        pytest.param("sglang", "llava", {}, marks=[needs_sglang, sweep]),
        pytest.param("sglang", "qwen3_5", {}, marks=[needs_sglang, sweep]),
    ],
)
def test_serving_engines_take_features(tiny_vision, tmp_path, engine, family, rollout):
    path = save_gemma_for_vllm(tmp_path) if family == "gemma3" else tiny_vision(family)
    on_engine_ranks(engine, rollout.get("tensor_parallel", 1), serving, path, engine, rollout)


def refusals(paths):
    for family, engine, rollout, message in [
        ("smolvlm", "sglang", {}, "SGLang has no image-text model like"),
        ("gemma3", "sglang", {}, "does not always attend both ways"),
        ("qwen3_vl", "sglang", {"sglang_process": "child"}, "only with rollout.sglang_process=same"),
    ]:
        with pytest.raises(UserError, match=f"{message}.*rollout.engine=torch"):
            Judge(paths[family], engine, **rollout)
    assert why_no_images("sglang", paths["qwen3_5"]) is None

    judge = Judge(paths["llava"])
    prompt = judge.prompt("what is this? A")
    with pytest.raises(UserError, match="ends with an image"):
        judge.generate([Request(0, prompt.ids, 0, SamplingParams(1), images=prompt.images)])


@needs_sglang
def test_what_an_engine_cannot_do_is_refused_by_name(tiny_vision, tmp_path):
    AutoConfig.for_model("mllama").save_pretrained(tmp_path)
    assert "does not accept precomputed image features" in why_no_images("sglang", str(tmp_path))
    on_ranks(1, refusals, {family: tiny_vision(family) for family in VISION_FAMILIES})


def gaps_to_the_trainer(configs):
    for config in configs:
        with ExitStack() as stack:
            run = start_run(config, stack)
            for _ in range(2):
                batch, _ = take_step(run)
                assert {bool(sample.prompt.images) for sample in batch.samples} == {True, False}
                assert (batch.sampler_log_probs - batch.old_log_probs).abs().max() < TOLERANCE, config.model
            drift = (run.actor.sharded.forward(batch).log_probs - batch.old_log_probs).abs().max()
            assert drift > 1e-2, f"an update of {config.model.path} is too small to show a stale engine"


@pytest.mark.parametrize(
    ("engine", "families", "keys"),
    [
        ("torch", ["qwen3_vl"], {"model.train_vision": True}),
        pytest.param("torch", VISION_FAMILIES, {}, marks=sweep),
        pytest.param("torch", VISION_FAMILIES, {"model.train_vision": True}, marks=sweep),
        pytest.param("torch", ["qwen3_vl"], {"actor.lora.rank": 4}, marks=sweep),
        pytest.param("vllm", ["qwen3_vl"], {"model.train_vision": True}, marks=[needs_vllm, sweep]),
        pytest.param("vllm", ["smolvlm"], {"actor.lora.rank": 4}, marks=[needs_vllm, sweep]),
        pytest.param("sglang", ["qwen3_vl"], {"rollout.tensor_parallel": 2}, marks=[needs_sglang, sweep]),
    ],
)
def test_after_large_updates_the_engine_agrees_with_the_trainer(
    tiny_vision, tmp_path, engine, families, keys
):
    rows = [{"prompt": [{"role": "user", "content": "and here?"}], "images": []}]
    for seed in range(3):
        random_picture(seed).save(tmp_path / f"{seed}.png")
        rows.append(
            {"prompt": [{"role": "user", "content": "<image>what is it?"}], "images": [f"{seed}.png"]}
        )
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = keys | {"data.train": str(tmp_path / "rows.jsonl"), "data.max_prompt_tokens": 96}
    keys |= {"algorithm.advantage": "grpo", "kl.coef": 0, "actor.lr": 1e-2, "rollout.temperature": 1.5}
    keys |= {"rollout.engine": engine, "rollout.bucket_mb": 0.01}
    configs = [tiny_config(tiny_vision(family), tmp_path / family, keys) for family in families]
    on_engine_ranks(engine, 2, gaps_to_the_trainer, configs)
