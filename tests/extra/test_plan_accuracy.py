"""The memory plan against live tensors in whole steps, and on real models. `-s` prints the ratios."""

import json
import random
import string
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import pytest

from shardline.monitor.timer import PhaseTimer
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate, total
from shardline.plan.fitting import choose
from shardline.runtime import device
from support.live_memory import LiveMemory
from support.plan_check import GROUP, PROMPT, RESPONSE, TOKENS, planned_and_measured, worst_of_ranks
from support.ranks import on_ranks
from support.runs import tiny_config

SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "head_dim": 64}
SAMPLE = [("llama", "shard")]
MODELS = {"llama": {}, "qwen2": {}, "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 192}}


def check(name, results):
    ratios = worst_of_ranks(results)
    print(f"\n{name}:", ", ".join(f"{phase} {ratio:.2f}" for phase, ratio in ratios.items()))
    assert all(0.85 < ratio < 1.15 for ratio in ratios.values()), ratios


def phases_of_second_step(config):
    from support.runs import train

    measured, memory = {}, LiveMemory()
    phase, step = PhaseTimer.phase, PhaseTimer.step

    @contextmanager
    def measuring(self, name):
        with phase(self, name):
            memory.take_peak()
            yield
            # A step may enter a phase more than once.
            measured[name] = max(measured.get(name, 0), memory.take_peak())

    def step_from_scratch(self, number):
        measured.clear()
        return step(self, number)

    PhaseTimer.phase = measuring
    PhaseTimer.step = step_from_scratch
    with memory:
        train(config)
    estimate = MemoryEstimate(config, model_sizes(config), 2, 2**36, device.CPU)
    planned = estimate.phases(choose(estimate))
    return {name: (total(usage), measured[name]) for name, usage in planned.items() if name in measured}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.sweep)
        for case in product(MODELS, ["shard", "tensor"])
    ],
)
def test_every_phase_of_ppo(tiny, tmp_path, family, layout):
    settings = {
        f"parallel.{layout}": 2,
        "data.max_prompt_tokens": PROMPT,
        "rollout.max_new_tokens": RESPONSE,
        "rollout.samples_per_prompt": GROUP,
        "rollout.ignore_eos": True,
        "train.steps": 2,
        "train.prompts_per_step": 8,
        "train.prompts_per_update": 8,
        "train.max_tokens_per_rank": TOKENS,
        "train.max_tokens_no_grad": TOKENS,
        "memory.keep_gathered": False,
    }
    config = tiny_config(tiny(family, **SIZES, **MODELS[family]), tmp_path, settings)
    letters = random.Random(0)
    prompts = ("".join(letters.choices(string.ascii_lowercase, k=PROMPT)) for _ in range(16))
    Path(config.data.train[0]).write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    results = on_ranks(2, phases_of_second_step, config)
    assert results[0].keys() >= {"update_weights", "gen", "ref", "update_critic", "update_actor"}
    check(f"{family}, {layout}", results)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["parallel.shard=2", "parallel.sequence=2 memory.recompute=true"])
@pytest.mark.parametrize("path", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_actor_of_a_real_model(path, layout):
    check(f"{path}, {layout}", on_ranks(2, planned_and_measured, path, layout, timeout=580))
