"""Measures both sides of `rollout.max_logprob_gap=auto`: the gap that rounding makes, and that faults do.

Each figure is the mean gap in the worst band of positions, between the torch engine and the trainer.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from kit.steps import unsaved_run
from kit.synthetic import grpo_config, random_reward
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardline
from shardline.config.user_objects import UserObjects
from shardline.engine.builtin import forward_mode
from shardline.training.gap import LIMITS, band_gaps, positions_of

TOKENS = 96


def worst_band(run: shardline.Run) -> float:
    shardline.reshard(run.actor, run.engine)
    batch = run.rollout()
    gaps = (run.actor.sharded.forward(batch).log_probs - batch.sampler_log_probs).abs()
    return max(band_gaps(gaps, torch.cat([positions_of(sample) for sample in batch.samples])))[0]


def measure(model: str, dtype: str, folder: Path, faults: bool) -> None:
    settings = {"model.dtype": dtype, "data.train": str(Path(__file__).parents[1] / "yaml/questions.txt")}
    settings |= {"rollout.max_new_tokens": TOKENS, "train.prompts_per_step": 4, "kl.coef": 0}
    with ExitStack() as stack:
        config = grpo_config(
            model, settings | {"output.dir": tempfile.mkdtemp(dir=folder), "kl.placement": "reward"}
        )
        run = stack.enter_context(unsaved_run(config, UserObjects([random_reward])))
        gaps = {"rounding": worst_band(run)}
        if faults:
            window, forward_mode.sliding_window = forward_mode.sliding_window, lambda *_: TOKENS + 24
            gaps["a window that only the last tokens pass"], forward_mode.sliding_window = (
                worst_band(run),
                window,
            )
            frequencies = run.engine.backend.parts.backbone.rotary_emb.inv_freq
            frequencies *= 10 ** (torch.arange(len(frequencies)) / len(frequencies))
            gaps["RoPE's theta ten times too small"] = worst_band(run)
    limit = LIMITS[getattr(torch, dtype)]
    print(
        f"{Path(model).name}, {dtype}, limit {limit}: "
        + "; ".join(f"{name} {gap:.2g}" for name, gap in gaps.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch:
        folder, tokenizer = Path(scratch), AutoTokenizer.from_pretrained(model)
        sizes = dict(hidden_size=256, num_hidden_layers=12, num_attention_heads=4, moe_intermediate_size=64)
        # Random routers have many near ties, which rounding flips.
        config = AutoConfig.for_model(
            "qwen3_moe", vocab_size=len(tokenizer), num_experts=32, initializer_range=0.1, **sizes
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "random-experts")
        tokenizer.save_pretrained(folder / "random-experts")
        measure(model, "float32", folder, faults=False)
        measure(model, "bfloat16", folder, faults=True)
        measure(str(folder / "random-experts"), "bfloat16", folder, faults=False)


if __name__ == "__main__":
    main()
