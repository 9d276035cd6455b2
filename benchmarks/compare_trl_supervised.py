"""Times an SFT, DPO and reward-model step of shardline and of TRL, on equal work and the same cores (Linux).

Installs TRL in its own environment, lets the sides take steps in turn, and writes a table.
"""

import argparse
import json
import math
import os
import random
import re
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from compare_trl import HERE, Side, install_peer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

# On a CPU, TRL computes logits for the prompts too. This side is patched to skip them, as TRL does on a GPU.
LEAN_TRL = "TRL without prompt logits"
LEARNING_RATE = 1e-6
Figures = dict[str, Any]  # What a side reports about one step.
StepsBySide = dict[str, list[Figures]]


@dataclass(frozen=True)
class Workload:
    algorithm: str
    rows: int  # In one step. For DPO and reward models, a row is a pair.
    trl_micro_batch: int  # The rows in one of TRL's passes.
    trl_rows_per_pack: int = 1  # For SFT.
    prompt_tokens: int = 96
    answer_tokens: int = 32  # The mean, with the stop token.
    uneven: bool = False  # Answers have half to one and a half times the mean length, so TRL must pad.


WORKLOADS = {
    "sft": Workload("sft", rows=4, trl_micro_batch=4),
    "dpo": Workload("dpo", rows=4, trl_micro_batch=1),
    "reward": Workload("reward_model", rows=4, trl_micro_batch=4),
    "reward-uneven": Workload("reward_model", rows=4, trl_micro_batch=4, uneven=True),
}


def make_rows(workload: Workload, tokenizer: Any) -> list[dict[str, str]]:
    """Returns rows of random one-token words, so that lengths are exact and only a pair shares a prefix."""
    pieces = (tokenizer.decode(token_id) for token_id in range(min(len(tokenizer), 5000)))
    words = [piece for piece in pieces if re.fullmatch(" [a-z]{3,}", piece)]
    words = [word for word in words if len(tokenizer.tokenize(word)) == 1]
    generator = random.Random(0)

    def text(num_tokens: int) -> str:
        return "".join(generator.choices(words, k=num_tokens))

    rows = []
    num_words = workload.answer_tokens - 1  # Both trainers add the stop token.
    for _ in range(workload.rows):
        row = {"prompt": text(workload.prompt_tokens)}
        if workload.algorithm == "sft":
            row["completion"] = text(num_words)
        else:
            spread = workload.answer_tokens // 2 if workload.uneven else 0
            surplus = generator.randint(-spread, spread)
            row["chosen"] = text(num_words + surplus)
            row["rejected"] = text(num_words - surplus)
        rows.append(row)
    return rows


def prepare(name: str, workload: Workload, model: str, folder: Path) -> dict[str, Any]:
    """The file holds one step's rows, so that all sides see the same ones however they shuffle."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    row_file = folder / "rows.jsonl"
    row_file.write_text("".join(json.dumps(row) + "\n" for row in make_rows(workload, tokenizer)))
    if workload.algorithm == "reward_model":  # All sides start from the same random head.
        torch.manual_seed(0)
        classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
        # If the stop token were the padding, it would not be scored, and only TRL would compute it.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1 if tokenizer.eos_token_id == 0 else 0)
        model = str(folder / "classifier")
        classifier.save_pretrained(model)
        tokenizer.save_pretrained(model)
    paths = {"model": model, "row_file": str(row_file), "folder": str(folder)}
    return asdict(workload) | paths | {"name": name, "lr": LEARNING_RATE}


def check_equal_work(figures_by_side: dict[str, Figures], is_first_step: bool) -> None:
    ours = figures_by_side["shardline"]
    for side, theirs in figures_by_side.items():
        for key, meaning in (("tokens", "trained tokens"), ("tokens_so_far", "tokens in all")):
            if theirs[key] != ours[key]:
                sys.exit(f"Unequal work: {side} had {theirs[key]} {meaning}, and shardline {ours[key]}.")
        if is_first_step and not math.isclose(theirs["loss"], ours["loss"], rel_tol=1e-3):
            sys.exit(f"Unequal work: the loss of {side} is {theirs['loss']}, and ours is {ours['loss']}.")


def measure(name: str, workload: Workload, options: argparse.Namespace) -> StepsBySide:
    names = ["TRL", LEAN_TRL, "shardline"]
    if workload.algorithm == "reward_model":  # It has no logits.
        names.remove(LEAN_TRL)
    steps: StepsBySide = {side: [] for side in names}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        job = prepare(name, workload, options.model, folder)
        sides = []
        for side_name in names:
            side_job = job | {"skip_prompt_logits": side_name == LEAN_TRL}
            if side_name == LEAN_TRL:  # With so few logits, small passes would only add overhead.
                side_job["trl_micro_batch"] = workload.rows
            sides.append(Side(side_name, side_job, options, script_suffix="_supervised"))
            stack.enter_context(sides[-1].process)  # On the way out it closes stdin, at which the side ends.
        for turn in range(options.repeats + 1):  # The first step warms up, and creates the optimizer's state.
            figures_by_side = {side.name: side.step() for side in sides}
            check_equal_work(figures_by_side, is_first_step=turn == 0)
            for side_name, figures in figures_by_side.items():
                seconds = f"{figures['seconds']:.1f} s, {figures['cpu_seconds']:.1f} s of CPU"
                print(f"{name}, {side_name}, {turn or 'warm-up'}: {seconds}", flush=True)
                if turn:
                    steps[side_name].append(figures)
    return steps


def table(results: dict[str, StepsBySide]) -> str:
    heads = ["Workload", "Trainer", "Step, s (range)", "Speed", "CPU, s (range)", "Speed by CPU", "Peak GiB"]
    rows = [heads, ["---"] * len(heads)]
    for name, steps_by_side in results.items():
        for side, steps in steps_by_side.items():
            row = [name, side]
            for clock in ("seconds", "cpu_seconds"):
                seconds = [step[clock] for step in steps]
                peer_seconds = median(step[clock] for step in steps_by_side["TRL"])
                row.append(f"{median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})")
                row.append(f"{peer_seconds / median(seconds):.2f}x")
            row.append(f"{max(step['peak_gib'] for step in steps):.1f}")
            rows.append(row)
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a causal language model")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="the workloads to run")
    add("--repeats", type=int, default=3, help="timed steps of each side, after one to warm up")
    add("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)), help="one thread on each")
    add("--rows", type=int, help="rows in a step, in place of the workload's")
    add("--trl-micro-batch", type=int, help="rows in a pass of TRL's, in place of the workload's")
    add("--trl-rows-per-pack", type=int, help="rows in one of TRL's SFT packs, in place of the workload's")
    add("--peer", type=Path, default=HERE.parent / ".venv-trl", help="where TRL is installed")
    add("--out", type=Path, default=Path("runs/compare_trl_supervised"), help="where the results go")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    changes = {key: getattr(options, key) for key in ("rows", "trl_micro_batch", "trl_rows_per_pack")}
    changes = {key: value for key, value in changes.items() if value is not None}
    if min(changes.values(), default=1) < 1:
        parser.error("--rows, --trl-micro-batch and --trl-rows-per-pack must be at least 1")
    options.workloads = {name: replace(WORKLOADS[name], **changes) for name in options.workloads}
    for name, workload in options.workloads.items():
        if workload.rows % workload.trl_micro_batch or workload.trl_micro_batch % workload.trl_rows_per_pack:
            parser.error(
                f"In {name}, the rows of a pack ({workload.trl_rows_per_pack}) must divide those of a pass "
                f"({workload.trl_micro_batch}), which must divide those of a step ({workload.rows})."
            )
    return options


def main() -> None:
    options = parse_options()
    install_peer(options.peer)
    options.out.mkdir(parents=True, exist_ok=True)
    os.sched_setaffinity(0, options.cores)  # The sides inherit it.
    results = {}
    for name, workload in options.workloads.items():
        results[name] = measure(name, workload, options)
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
        (options.out / "table.md").write_text(table(results))
    print(f"\n{table(results)}\nThe table and every step's figures are in {options.out}.")


if __name__ == "__main__":
    main()
