"""The time from the command to the first step, beside importing torch and building the model in transformers.

python benchmarks/startup.py [--repeats 5] [--model NAME] [--source OTHER_CHECKOUT/src] [key.path=value ...]

Both sides run in fresh processes, in turns. The first turn fills the caches and is not counted. Our side is
the real command line, and it has reached its first step when the reward function gets its first response.
That is a little late, as the step's reshard and its sampling come before it.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import kit  # noqa: F401

SOURCE = Path(__file__).resolve().parents[1] / "src"
TARGET = 1.5
# The CPU time is that of the command's process and all its descendants. The first mark stays.
MARK = """
import json, os, time
import psutil

def mark():
    now = time.time()
    process = psutil.Process()
    while process.ppid() != int(os.environ["BENCHMARK_PID"]):
        process = process.parent()
    cpu_seconds = sum(sum(member.cpu_times()[:4]) for member in [process, *process.children(True)])
    try:
        with open("mark.json", "x") as file:
            json.dump({"time": now, "cpu_seconds": cpu_seconds}, file)
    except FileExistsError:
        pass

def reward(solution_str, **_):
    mark()
    return len(set(solution_str))
"""
BASELINE = """
import sys
import torch
from transformers import AutoModelForCausalLM

AutoModelForCausalLM.from_pretrained(sys.argv[1])
from mark import mark
mark()
"""
SAVE_TINY_MODEL = "import sys; from support.tiny import save_tiny_model; save_tiny_model(sys.argv[1])"
SETTINGS = (
    "data.train=prompts.txt reward.function=mark.py:reward rollout.engine=torch rollout.max_new_tokens=8 "
    "train.steps=1 train.prompts_per_step=4 train.prompts_per_update=4 output.dir=run"
)


class Timing(NamedTuple):
    """One command's seconds until it was ready, and until it had ended."""

    ready: float
    ready_cpu: float
    ended: float
    ended_cpu: float


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_python(arguments, folder, source):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(source), str(SOURCE.parent / "tests")]),
        "BENCHMARK_PID": str(os.getpid()),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}")


def timed(arguments, source):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "mark.py").write_text(MARK)
        (folder / "prompts.txt").write_text("a cat\nthe dog ran\ngood day\nwe saw it\n")
        cpu_before = cpu_seconds_of_children()
        started = time.time()
        run_python(arguments, folder, source)
        ended = time.time()
        mark = json.loads((folder / "mark.json").read_text())
    return Timing(
        ready=mark["time"] - started,
        ready_cpu=mark["cpu_seconds"],
        ended=ended - started,
        ended_cpu=cpu_seconds_of_children() - cpu_before,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--model", help="a folder's absolute path or a hub name (default: a tiny Llama)")
    parser.add_argument("--source", type=Path, help="the src folder of another checkout to measure too")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model = options.model or folder
        if not options.model:
            run_python(["-c", SAVE_TINY_MODEL, folder], folder, SOURCE)
        ours = ["-m", "shardline", f"model.path={model}", *SETTINGS.split(), *options.overrides]
        sides = {"transformers": (["-c", BASELINE, model], SOURCE), "shardline": (ours, SOURCE)}
        if options.source:
            sides["other checkout"] = (ours, options.source.resolve())
        timings = {name: [] for name in sides}
        for _ in range(1 + options.repeats):
            for name, (arguments, source) in sides.items():
                timings[name].append(timed(arguments, source))

    print(f"Median seconds of {options.repeats} starts. Ours also trains one step and saves before it ends.")
    print(f"{'':16}{'ready':>8}{'CPU':>8}{'ended':>8}{'CPU':>8}   ready / transformers (range), and by CPU")
    baseline = timings["transformers"][1:]
    for name, all_timings in timings.items():
        counted = all_timings[1:]
        medians = "".join(f"{statistics.median(column):8.2f}" for column in zip(*counted, strict=True))
        pairs = list(zip(counted, baseline, strict=True))
        ratios = [own.ready / plain.ready for own, plain in pairs]
        cpu_ratio = statistics.median(own.ready_cpu / plain.ready_cpu for own, plain in pairs)
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:16}{medians}   {statistics.median(ratios):.2f} {spread}, {cpu_ratio:.2f}")
    print(f"The target is at most {TARGET}.")


if __name__ == "__main__":
    main()
