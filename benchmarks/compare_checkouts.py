"""Times a step of this checkout beside another one, such as a release, to find out what a change has cost.

    git worktree add ../release COMMIT
    python benchmarks/compare_checkouts.py ../release

The two take turns, so that both meet the same load on the machine. The workloads are those of compare_trl.py.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from compare_trl import HERE, WORKLOADS, Side, prepare


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--data", type=Path, default=Path("data/gsm8k/train.jsonl"), help="GSM8K")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    without_tools = [name for name, workload in WORKLOADS.items() if workload.turns == 1]
    parser.add_argument("--workload", choices=without_tools, default="grpo")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps of each side, after a warm-up")
    parser.add_argument("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)))
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    os.sched_setaffinity(0, options.cores)  # The sides inherit it.
    checkouts = {"other": options.other.resolve(), "this": HERE.parent}
    seconds: dict[str, list[float]] = {name: [] for name in checkouts}
    with ExitStack() as stack:
        options.out = options.peer = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        job = prepare(options.workload, WORKLOADS[options.workload], options, options.out)
        sides = [Side(name, job, options, checkout) for name, checkout in checkouts.items()]
        for side in sides:
            stack.enter_context(side.process)
        for _ in range(options.repeats + 1):
            for side in sides:
                seconds[side.name].append(side.step()["seconds"])

    medians = {name: median(steps[1:]) for name, steps in seconds.items()}
    for name, steps in seconds.items():
        print(
            f"{checkouts[name]}: {medians[name]:.2f} s a step ({min(steps[1:]):.2f} to {max(steps[1:]):.2f})"
        )
    print(f"This checkout takes {medians['this'] / medians['other']:.3f} times as long as the other.")


if __name__ == "__main__":
    main()
