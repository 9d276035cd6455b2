"""A GRPO step in bfloat16 beside the same in float32, on one CPU core. It needs no network."""

import tempfile
from pathlib import Path
from statistics import median

import torch
from kit.ranks import on_ranks, run_steps
from kit.synthetic import grpo_config, save_model, save_prompts

from shardline.compat.private_api import onednn_has_bfloat16
from shardline.config.schema import Config

STEPS = 4  # the first warms up
PHASES = ("step", "gen", "ref", "update_actor")


def on_one_core(config: Config) -> list[dict[str, float]]:
    torch.set_num_threads(1)
    return run_steps(config, STEPS)[1:]


def main() -> None:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        [model] = on_ranks(1, save_model, Path(folder), "SmolLM2-135M")
        settings = {
            "data.train": save_prompts(Path(folder, "prompts.jsonl"), [90, 90]),
            "rollout.samples_per_prompt": 8,
            "rollout.max_new_tokens": 64,
            "train.prompts_per_step": 2,
        }
        for dtype in ("float32", "bfloat16"):
            config = grpo_config(model, settings | {"model.dtype": dtype, "output.dir": f"{folder}/{dtype}"})
            [steps] = on_ranks(1, on_one_core, config)
            seconds[dtype] = [median(step[f"timing_s/{phase}"] for step in steps) for phase in PHASES]
    print(f"oneDNN has {'' if onednn_has_bfloat16() else 'no '}bfloat16 kernels for this CPU.\n")
    print("| Phase | float32, s | bfloat16, s | Ratio |\n| --- | --- | --- | --- |")
    for phase, wide, narrow in zip(PHASES, *seconds.values(), strict=True):
        print(f"| {phase} | {wide:.1f} | {narrow:.1f} | {narrow / wide:.2f} |")


if __name__ == "__main__":
    main()
