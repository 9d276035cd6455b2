"""Counts the bytes that a 7B model's update moves, and predicts its MFU on 8 H100s. It needs no GPU.

It exits with 1 if fusion leaves more than 40% of the bytes, if the plan's formulas miss the counts by more
than 10%, or if the predicted MFU is not above 50%.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from kit.counting import bytes_per_token
from kit.ranks import on_ranks
from kit.synthetic import grpo_config, model_config

from shardline.data.balance import BY_TOKENS, Workload
from shardline.plan import gpus
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate
from shardline.plan.fitting import choose
from shardline.plan.planner import GB
from shardline.plan.speed import Speed, synthetic_samples
from shardline.runtime import device

SHAPE, GPU, RANKS = "Qwen2.5-7B", gpus.named("H100"), 8
PROMPTS, GROUP, PROMPT_TOKENS, MEAN_RESPONSE, LONGEST_RESPONSE = 1024, 8, 256, 4000, 16384
STEP = {
    "train.prompts_per_step": PROMPTS,
    "train.prompts_per_update": 256,
    "rollout.samples_per_prompt": GROUP,
    "rollout.max_new_tokens": LONGEST_RESPONSE,
    "data.max_prompt_tokens": PROMPT_TOKENS,
}
ROWS = {  # settings, and what packs are balanced by
    "Unfused, every block recomputed, balanced by tokens": (
        {"model.fused": False, "memory.recompute": True},
        BY_TOKENS,
    ),
    "Fused": ({"memory.recompute": True}, BY_TOKENS),
    "Fused, recomputed as needed": ({}, BY_TOKENS),
    "The defaults: also balanced by cost": ({}, None),
}
MOST_BYTES, FORMULA_ERROR, LEAST_MFU = 0.4, 0.1, 0.5


def speed_with(folder: Path, settings: dict[str, object]) -> Speed:
    config = grpo_config(str(folder), STEP | settings)
    estimate = MemoryEstimate(config, model_sizes(config), RANKS, GPU.memory_gb * GB, device.GPU)
    return Speed(estimate, choose(estimate), GPU)


def compare_bytes(folder: Path) -> bool:
    print("| MB a token | Blocks | The rest | All | Planned | Kept | Planned |")
    print("| --- " * 7 + "|")
    totals, good = [], True
    for fused in (False, True):
        [counts] = on_ranks(1, bytes_per_token, folder / "counted", SHAPE, fused)
        layers = model_config(SHAPE).num_hidden_layers
        blocks = layers * (counts["block forward"] + counts["block backward"])
        rest = counts["rest forward"] + counts["rest backward"]
        actor, pack = speed_with(folder, {"model.fused": fused}).stages["actor"][0], Workload(12000, 0, 12000)
        planned = actor.block_bytes(True) + actor.logit_bytes(pack, True) / pack.tokens
        totals.append(blocks + rest)
        kept = layers * counts["block kept"], sum(actor.footprint.saved)
        good &= max(abs(planned / totals[-1] - 1), abs(kept[1] / kept[0] - 1)) <= FORMULA_ERROR
        figures = " | ".join(f"{size / 1e6:.1f}" for size in (blocks, rest, totals[-1], planned, *kept))
        print(f"| {'Fused' if fused else 'Unfused'} | {figures} |", flush=True)
    print(f"\nFused over unfused: {totals[1] / totals[0]:.3f} (at most {MOST_BYTES})\n")
    return good and totals[1] <= MOST_BYTES * totals[0]


def predict(folder: Path) -> bool:
    """Lengths are log-normal, and differ between prompts as much as within a group."""
    dice = np.random.default_rng(0)
    lengths = np.exp(dice.normal(0, 0.5, (PROMPTS, 1)) + dice.normal(0, 0.5, (PROMPTS, GROUP)))
    lengths = (lengths * MEAN_RESPONSE / lengths.mean()).clip(1, LONGEST_RESPONSE).astype(int)
    samples = synthetic_samples(PROMPT_TOKENS, lengths.tolist())
    print(f"Predicted, not measured, for responses of {lengths.mean():.0f} tokens on average:\n")
    print("| Code | Tokens a pack | Update, s | MFU | MFU without recomputed logits |")
    print("| --- | --- | --- | --- | --- |")
    for name, (settings, cost) in ROWS.items():
        speed = speed_with(folder, settings)
        update = speed.updating("actor", samples, cost)
        twice = speed.stages["actor"][0].flop_counter.per_prediction * lengths.sum() / RANKS
        strict = update.mfu(GPU) * (1 - twice / update.flops)
        figures = f"{speed.resources.max_tokens} | {update.seconds:.0f} | {update.mfu(GPU):.1%}"
        print(f"| {name} | {figures} | {strict:.1%} |")
    return strict > LEAST_MFU


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model_config(SHAPE).save_pretrained(folder)
        passed = [compare_bytes(Path(folder)), predict(Path(folder))]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
