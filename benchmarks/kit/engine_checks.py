"""Checks of the engines' log-probs against plain transformers, and of the memory that sleep frees."""

import copy
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoTokenizer

from kit.correctness import GROUPS, PREFIX_LENGTH
from kit.reference import BFLOAT16_FACTOR, FLOAT32_TOLERANCE, load_plain_model, max_error, plain_log_probs
from kit.report import Finding, at_least, at_most
from kit.synthetic import grpo_config, random_batch
from shardline.config.resources import Resources
from shardline.data.samples import Sample
from shardline.engine.builtin.quantized_kernels import FP8_CAPABILITY
from shardline.engine.fixed_requests import FixedRequests
from shardline.engine.interface import Engine, Request, SamplingParams
from shardline.engine.start import prepare_environment, start_engine
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local_shards

SAMPLES_PER_PROMPT = 4
ENGINE_FRACTION = 0.3  # of the GPU
GIB = 2**30
# The most that quantization may change the mean log-prob, as a share of the standard deviation of the logits.
QUANTIZATION_ERROR = {"int8": 0.06, "fp8": 0.2}


@dataclass(frozen=True)
class Rollout:
    samples: list[Sample]
    log_probs: Tensor  # the engine's, joined into one row


@torch.no_grad()
def check_decoding(path: str) -> Iterator[Finding]:
    """Checks the torch engine with few slots and frequent stops, so the batch changes between replays."""
    mesh = Mesh(grpo_config(path, {}).parallel)
    model = load_plain_model(path, torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(path)
    sampling = SamplingParams(48, stop_ids=tuple(range(model.config.vocab_size // 40)))
    for dtype, fused in (("float32", False), ("bfloat16", False), ("bfloat16", True)):
        name = f"{'compiled ' if fused else ''}decoding, {dtype}"
        settings = {
            "rollout.engine": "torch",
            "rollout.max_sequences": 10,
            "model.dtype": dtype,
            "model.fused": fused,
        }
        engine = start_engine(grpo_config(path, settings), mesh, tokenizer, Resources())
        engine.burst = 16  # as on a GPU
        engine.update_weights(local_shards(model.named_parameters()))
        replay = torch.cuda.CUDAGraph.replay
        with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
            rollout = _generate(engine, mesh, model.config.vocab_size, sampling)
        if mesh.device.type == "cuda":
            yield at_least(f"{name}: CUDA graphs replayed", replays.call_count, 1)
        if fused:
            yield at_most(
                f"{name}: kinds of block left uncompiled", len(engine.compiled_blocks.uncompilable), 0
            )
        limit = _tolerance(model, rollout, getattr(torch, dtype))
        yield at_most(f"{name}: log-probs", _log_prob_error(model, rollout), limit)


@torch.no_grad()
def check_quantization(path: str) -> Iterator[Finding]:
    """Checks the torch engine in each 8-bit format that the device has, before and after a weight update."""
    mesh = Mesh(grpo_config(path, {}).parallel)
    on_gpu = mesh.device.type == "cuda"
    has_fp8 = on_gpu and torch.cuda.get_device_capability() >= FP8_CAPABILITY
    model = load_plain_model(path, torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(path)
    for quantization in ("int8", "fp8") if has_fp8 else ("int8",):
        settings = {
            "rollout.engine": "torch",
            "rollout.max_sequences": 24,
            "rollout.quantization": quantization,
        }
        with closing(start_engine(grpo_config(path, settings), mesh, tokenizer, Resources())) as engine:
            for update in (1, 2):
                name = f"{quantization}, update {update}"
                engine.update_weights(local_shards(model.named_parameters()))
                replay = torch.cuda.CUDAGraph.replay
                with patch.object(
                    torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
                ) as replays:
                    rollout = _generate(engine, mesh, model.config.vocab_size, SamplingParams(16))
                if on_gpu:
                    yield at_least(f"{name}: CUDA graphs replayed", replays.call_count, 1)
                limit = QUANTIZATION_ERROR[quantization]
                yield at_most(f"{name}: log-probs", _relative_mean_error(model, rollout), limit)
                _perturb(model, seed=update)


def _relative_mean_error(model: Any, rollout: Rollout) -> float:
    """Returns the mean error of the log-probs, divided by the standard deviation of the model's logits."""
    prompt_ids = torch.tensor(rollout.samples[0].prompt.ids, device=model.device).long()
    logit_deviation = model(prompt_ids[None]).logits.std(-1).mean()
    expected = plain_log_probs(model, rollout.samples)
    return float((rollout.log_probs.to(expected) - expected).abs().mean() / logit_deviation)


@torch.no_grad()
def check_sleep(path: str, engine_name: str, tensor_parallel: int) -> Iterator[Finding]:
    """Wakes the engine twice with different weights. The prompts repeat, so a stale cache would show."""
    settings = {
        "rollout.engine": engine_name,
        "rollout.tensor_parallel": tensor_parallel,
        "rollout.max_sequences": 32,
        "rollout.max_new_tokens": 16,
    }
    config = grpo_config(path, settings)
    prepare_environment(config.rollout)
    mesh = Mesh(config.parallel)
    dtype = mesh.device_kind.compute_dtype(config.model.dtype)
    model = load_plain_model(path, torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(path)
    resources = Resources(engine_fraction=ENGINE_FRACTION)

    with closing(start_engine(config, mesh, tokenizer, resources)) as engine:
        for wake in (1, 2):
            name = f"{engine_name}, {mesh.size} rank(s), wake {wake}"
            # Each weight comes from one rank, so that the reshard has to send it to the other.
            engine.update_weights(local_shards(model.named_parameters())[mesh.rank :: mesh.size])
            rollout = _generate(engine, mesh, model.config.vocab_size, SamplingParams(16))
            limit = _tolerance(model, rollout, dtype)
            yield at_most(f"{name}: log-probs", _log_prob_error(model, rollout), limit)

            if mesh.device.type == "cuda":
                expected_bytes = _engine_bytes(engine_name, model, dtype)
                yield at_least(f"{name}: GiB freed by sleep", _sleep(engine) / GIB, expected_bytes / 2 / GIB)
            else:
                engine.sleep()

            _perturb(model, seed=wake)
            if wake == 1:
                stale_error = _log_prob_error(model, rollout)
                yield at_least(f"{name}: error if these weights outlived the sleep", stale_error, 2 * limit)


def _generate(engine: Engine, mesh: Mesh, vocab_size: int, sampling: SamplingParams) -> Rollout:
    """Samples responses to random prompts, and returns the first rank's on all ranks."""
    batch = random_batch(GROUPS * 2, vocab_size, PREFIX_LENGTH)
    prompts = [sample.prompt for sample in batch.samples if sample.index == 0]
    repeated_prompts = [prompt for prompt in prompts for _ in range(SAMPLES_PER_PROMPT)]
    requests = [Request(key, prompt.ids, key, sampling) for key, prompt in enumerate(repeated_prompts)]
    source = FixedRequests(requests)
    engine.run(source)
    responses = mesh.all_gather_object(source.responses)[0]

    samples = []
    log_probs = []
    for key, prompt in enumerate(repeated_prompts):
        samples.append(Sample(prompt, key % SAMPLES_PER_PROMPT, responses[key].ids))
        log_probs.append(torch.from_numpy(responses[key].log_probs))
    return Rollout(samples, torch.cat(log_probs))


def _log_prob_error(model: Any, rollout: Rollout) -> float:
    return max_error(rollout.log_probs, plain_log_probs(model, rollout.samples))


def _tolerance(model: Any, rollout: Rollout, dtype: torch.dtype) -> float:
    if dtype == torch.float32:
        return FLOAT32_TOLERANCE
    rounded_model = copy.deepcopy(model)
    for parameter in rounded_model.parameters():  # RoPE's buffers stay float32, as in a loaded model
        parameter.data = parameter.data.to(dtype)
    rounded = plain_log_probs(rounded_model, rollout.samples)
    return BFLOAT16_FACTOR * max_error(rounded, plain_log_probs(model, rollout.samples))


def _perturb(model: Any, seed: int) -> None:
    """Changes every weight, in the same way on all ranks."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.01 * torch.randn(parameter.shape, generator=generator).to(parameter.device)


def _engine_bytes(engine_name: str, model: Any, dtype: torch.dtype) -> float:
    """SGLang and vLLM take their whole share of the GPU. The torch engine's cache grows only as needed."""
    if engine_name == "torch":
        return model.num_parameters() * dtype.itemsize
    _, total_bytes = torch.cuda.mem_get_info()
    return ENGINE_FRACTION * total_bytes


def _sleep(engine: Engine) -> int:
    """Puts the engine to sleep, and returns how many bytes the GPU's driver got back."""
    torch.cuda.empty_cache()
    free_while_awake, _ = torch.cuda.mem_get_info()
    engine.sleep()
    torch.cuda.empty_cache()
    free_while_asleep, _ = torch.cuda.mem_get_info()
    return free_while_asleep - free_while_awake
