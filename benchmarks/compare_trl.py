"""Times a training step of shardline and of TRL on equal work and the same CPU cores (Linux).

Installs TRL in its own environment, lets the sides take steps in turn, and writes a table and a plot.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from shardline.runtime.cpu import linear

HERE = Path(__file__).resolve().parent
TRL = {"grpo": "1.20.0", "ppo": "1.12.0"}  # 1.12 is the last release with PPO
PLAIN = "shardline without oneDNN"
BASELINE = "shardline, baseline"
PHASES = ("sampling", "scoring", "update")
Results = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    algorithm: str
    prompts: int
    samples: int
    new_tokens: int
    trl_micro_batch: int  # sequences in one of its passes with gradients
    dtype: str = "float32"
    lora_rank: int = 0
    turns: int = 1  # each of `new_tokens`; all but the last count as a call of a tool
    images: bool = False  # each prompt has one, and the model is `--vision-model` with its tower frozen


WORKLOADS = {
    "grpo": Workload("grpo", 2, 8, 64, trl_micro_batch=4),
    "ppo": Workload("ppo", 8, 1, 64, trl_micro_batch=2),
    "grpo-long": Workload("grpo", 1, 4, 384, trl_micro_batch=2),
    "grpo-bf16": Workload("grpo", 2, 8, 64, trl_micro_batch=4, dtype="bfloat16"),
    "grpo-lora": Workload("grpo", 2, 8, 64, trl_micro_batch=4, lora_rank=16),
    "grpo-tools": Workload("grpo", 1, 8, 24, trl_micro_batch=4, turns=3),
    "grpo-images": Workload("grpo", 1, 8, 32, trl_micro_batch=4, images=True),
}


def install_peer(folder: Path) -> None:
    """Our versions of torch and transformers, and each TRL release in a folder of its own."""
    pip = [str(folder / "env/bin/python"), "-m", "pip", "install", "--quiet"]
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    stamp, wanted = folder / "installed", " ".join([*pins, *TRL.values(), "peft", "torchvision"])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing TRL in {folder}", flush=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    subprocess.run([*pip, pins[0]], check=True)
    subprocess.run(
        [*pip, pins[1], "accelerate", "datasets", "jinja2", "jmespath", "peft", "rich"], check=True
    )
    subprocess.run([*pip, pins[0], "num2words", "pillow", "torchvision"], check=True)
    # This package also lets PyPI's torchvision be imported beside a CPU build of torch.
    subprocess.run([*pip, HERE.parent / "tools/sglang-cpu/plugin"], check=True)
    for release in TRL.values():
        target = folder / f"trl-{release}"
        subprocess.run([*pip, "--no-deps", "--upgrade", "--target", target, f"trl=={release}"], check=True)
    stamp.write_text(wanted)


class Side:
    """A trainer in its own process, which waits between steps."""

    def __init__(
        self,
        name: str,
        job: dict[str, Any],
        options: argparse.Namespace,
        checkout: Path = HERE.parent,
        script_suffix: str = "",
    ) -> None:
        python = sys.executable
        script = f"run_shardline{script_suffix}.py"
        environment = dict(os.environ)
        environment["PYTHONPATH"] = str(checkout / "src")
        if name.startswith("TRL"):
            python = str(options.peer / "env/bin/python")
            script = f"run_trl{script_suffix}.py"
            release = TRL.get(job["algorithm"], TRL["grpo"])
            environment["PYTHONPATH"] = str(options.peer / f"trl-{release}")
            environment["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report each run to the Hub.
        if name == PLAIN:
            environment["SHARDLINE_ONEDNN"] = "0"
        environment |= {"OMP_NUM_THREADS": str(len(options.cores)), "CUDA_VISIBLE_DEVICES": ""}
        self.name, self.log = name, options.out / f"{job['name']} {name}.log".replace(" ", "-")
        command = [
            python,
            checkout / "benchmarks/sides" / script,
            json.dumps(job | {"folder": f"{job['folder']}/{name}"}),
        ]
        with self.log.open("w") as log:
            self.process: Any = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0
            )

    def step(self) -> dict[str, Any]:
        with suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed. The end of {self.log}:\n{self.log.read_text()[-3000:]}")
        figures = json.loads(line)
        figures["phases"]["update"] = figures["seconds"] - sum(figures["phases"].values())
        return figures


def prepare_images(
    name: str, workload: Workload, options: argparse.Namespace, folder: Path
) -> dict[str, Any]:
    """Every step gets new pictures, so that no side can reuse an earlier step's features."""
    from PIL import Image

    rows = []
    for index in range(workload.prompts * (options.repeats + 2)):
        pixels = torch.randint(256, (32, 32, 3), generator=torch.Generator().manual_seed(index))
        path = folder / f"{index}.png"
        Image.fromarray(pixels.byte().numpy()).resize((512, 512)).save(path)
        content = [{"type": "image"}, {"type": "text", "text": "Describe the picture in a few sentences."}]
        rows.append(json.dumps({"prompt": [{"role": "user", "content": content}], "images": [str(path)]}))
    (folder / "prompts.jsonl").write_text("\n".join(rows) + "\n")
    paths = {"prompt_file": str(folder / "prompts.jsonl"), "folder": str(folder)}
    return asdict(workload) | {"name": name, "model": options.vision_model} | paths


def prepare(name: str, workload: Workload, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """The file holds one step's prompts, so that both sides see the same ones however they shuffle."""
    if workload.images:
        return prepare_images(name, workload, options, folder)
    with options.data.open() as lines:
        questions = [json.loads(line)["question"] for line in islice(lines, workload.prompts)]
    rows = [json.dumps({"prompt": [{"role": "user", "content": question}]}) for question in questions]
    (folder / "prompts.jsonl").write_text("\n".join(rows) + "\n")
    if workload.algorithm == "ppo":  # the critic and the reward model: the same backbone, a random head
        torch.manual_seed(0)
        classifier = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=1)
        classifier.save_pretrained(folder / "classifier")
        AutoTokenizer.from_pretrained(options.model).save_pretrained(folder / "classifier")
    paths = {"prompt_file": folder / "prompts.jsonl", "classifier": folder / "classifier", "folder": folder}
    paths["template"] = (
        options.peer / f"trl-{TRL['grpo']}/trl/chat_templates/qwen2_5.jinja"
    )  # ChatML with tools
    return asdict(workload) | {"name": name, "model": options.model} | {k: str(v) for k, v in paths.items()}


def measure(name: str, workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
    names = ["TRL", "shardline", *([PLAIN] if name in options.without_onednn else [])]
    checkouts = dict.fromkeys(names, HERE.parent)
    if options.baseline:
        names.insert(1, BASELINE)
        checkouts[BASELINE] = options.baseline.resolve()
    steps: dict[str, list[dict[str, Any]]] = {side: [] for side in names}
    peak = matmul_peak(getattr(torch, workload.dtype))
    with ExitStack() as stack:
        job = prepare(name, workload, options, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        sides = [Side(side, job, options, checkouts[side]) for side in names]
        for side in sides:
            stack.enter_context(side.process)  # on the way out it closes stdin, at which the side ends
        for turn in range(options.repeats + 1):  # the first step warms up, and creates the optimizer state
            for side in sides:
                figures = side.step()
                if (
                    figures["tokens"]
                    != workload.prompts * workload.samples * workload.new_tokens * workload.turns
                ):
                    sys.exit(f"Unequal work: {side.name} generated {figures['tokens']} tokens.")
                print(f"{name}, {side.name}, {turn or 'warm-up'}: {figures['seconds']:.1f} s", flush=True)
                steps[side.name] += [figures] if turn else []
    prompt_lengths = {step.get("prompt_tokens") for side_steps in steps.values() for step in side_steps}
    if workload.images and len(prompt_lengths) > 1:
        sys.exit(f"Unequal work: the prompts had {sorted(prompt_lengths)} tokens.")
    return {"workload": asdict(workload), "matmul_peak": peak, "steps": steps}


@torch.no_grad()
def matmul_peak(dtype: torch.dtype) -> float:
    """FLOP/s of the best of many large products, by either of torch's libraries."""
    matrix, seconds = torch.randn(1536, 1536).to(dtype), []
    for multiply in (torch.nn.functional.linear, linear) * 5:
        start = time.perf_counter()
        multiply(matrix, matrix)
        seconds.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(seconds)


def table(results: Results) -> str:
    heads = ["Workload", "Trainer", "Step, s (range)", "Speed", *(f"{p.title()}, s" for p in PHASES)]
    rows = [[*heads, "Peak GiB", "Of matmul peak"], ["---"] * (len(heads) + 2)]
    for name, result in results.items():
        flops = median(step["flops"] for step in result["steps"]["shardline"])
        # The measured peak varies, and the best reading is nearest the truth.
        alike = [
            each for each in results.values() if each["workload"]["dtype"] == result["workload"]["dtype"]
        ]
        peak = max(each["matmul_peak"] for each in alike)
        peer = median(step["seconds"] for step in result["steps"]["TRL"])
        for side, steps in result["steps"].items():
            seconds = [step["seconds"] for step in steps]
            middle = median(seconds)
            rows.append(
                [
                    name,
                    side,
                    f"{middle:.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
                    f"{peer / middle:.2f}x",
                    *(f"{median(step['phases'][phase] for step in steps):.1f}" for phase in PHASES),
                    f"{max(step['peak_gib'] for step in steps):.1f}",
                    # The FLOPs leave out the vision tower.
                    "" if result["workload"].get("images") else f"{flops / middle / peak:.0%}",
                ]
            )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    bars = {
        f"{name}: {side}": steps for name, each in results.items() for side, steps in each["steps"].items()
    }
    figure = Figure(figsize=(8, 1.2 + 0.35 * len(bars)), layout="constrained")
    axes, ends = figure.subplots(), torch.zeros(len(bars))
    for phase in PHASES:
        widths = torch.tensor([median(step["phases"][phase] for step in steps) for steps in bars.values()])
        axes.barh(list(bars), widths.tolist(), left=ends.tolist(), label=phase)
        ends += widths
    axes.invert_yaxis()
    axes.set_xlabel("seconds per step")
    figure.legend(loc="outside upper right", ncols=len(PHASES), frameon=False)
    figure.savefig(path, dpi=110)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, some = parser.add_argument, {"nargs": "+", "choices": WORKLOADS, "metavar": "NAME"}
    add("--data", type=Path, default=Path("data/gsm8k/train.jsonl"), help="GSM8K; see yaml/gsm8k_ppo.yaml")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model with a chat template")
    add("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM, for grpo-images")
    add("--workloads", **some, default=list(WORKLOADS), help=f"some of: {', '.join(WORKLOADS)}")
    add("--without-onednn", **some, default=[], help="workloads that also run with SHARDLINE_ONEDNN=0")
    add("--baseline", type=Path, help="another checkout of shardline to time too, such as a release")
    add("--repeats", type=int, default=3, help="timed steps of each side, after one to warm up")
    add("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)), help="one thread on each")
    add("--trl-micro-batch", type=int, help="sequences in a pass of TRL's, in place of the workload's")
    add("--peer", type=Path, default=HERE.parent / ".venv-trl", help="where TRL is installed")
    add("--out", type=Path, default=Path("runs/compare_trl"), help="where the results go")
    options = parser.parse_args()
    needs_data = not all(WORKLOADS[name].images for name in options.workloads)
    if needs_data and not options.data.is_file():
        parser.error(f"{options.data} is missing. The top of yaml/gsm8k_ppo.yaml shows how to download it.")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def main() -> None:
    options = parse_options()
    install_peer(options.peer)
    options.out.mkdir(parents=True, exist_ok=True)
    os.sched_setaffinity(0, options.cores)  # the sides inherit it
    torch.set_num_threads(len(options.cores))
    processor = Path("/proc/cpuinfo").read_text()
    results: Results = {}
    for name in options.workloads:
        workload = WORKLOADS[name]
        if workload.dtype == "bfloat16" and not re.search(r"(\b|_)bf16\b", processor):
            print(f"Skipping {name}: this CPU has no bfloat16 instructions.")
            continue
        workload = replace(workload, trl_micro_batch=options.trl_micro_batch or workload.trl_micro_batch)
        results[name] = measure(name, workload, options)
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
        (options.out / "table.md").write_text(table(results))
        plot(results, options.out / "plot.png")
    print(f"\n{table(results)}\nThe table, a plot and every step's figures are in {options.out}.")


if __name__ == "__main__":
    main()
