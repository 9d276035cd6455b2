"""Checks that shardline works on this machine's GPUs, and then times a GRPO step.

The script needs no network. It uses every GPU and every installed engine, writes a report that can be
attached to a bug report, and exits with status 1 if a check fails.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from kit import correctness, engine_checks, image_checks, job_checks, step_timing
from kit.checker import Checker
from kit.report import Report
from kit.synthetic import save_model
from kit.system_info import describe_system

from shardline.config.engines import NAMES, why_missing

ENGINES = ["torch", *NAMES]
PARTS = ["trainer", "engines", "jobs", "images", "speed"]
SHAPES = ["Qwen2.5-0.5B", "Qwen2.5-1.5B", "Qwen2.5-7B"]

# Changes to the first shape, for the trainer's checks. The last two layers have a sliding window.
TRAINER_MODEL = dict(num_hidden_layers=4, use_sliding_window=True, sliding_window=50, max_window_layers=2)
# The same for the engines and jobs. With few tokens, random responses decode to text that can be scored.
ENGINE_MODEL = dict(num_hidden_layers=4, vocab_size=64, tie_word_embeddings=False)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--small", action="store_true", help="use a small model, on two CPU ranks if there is no GPU"
    )
    parser.add_argument(
        "--engines", nargs="+", choices=ENGINES, help="the engines to check (default: all that are installed)"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit (default: %(default)s)")
    parser.add_argument(
        "--report", type=Path, default="runs/gpu-check.md", help="the file to write (default: %(default)s)"
    )
    options = parser.parse_args()
    if not options.small and not torch.cuda.is_available():
        parser.error("torch finds no GPU. With --small, the same checks run on the CPU.")
    return options


def usable_engines(requested: list[str] | None, report: Report) -> list[str]:
    """Returns the engines that can run. A missing engine is a failure only if the user asked for it."""
    usable = []
    for engine in dict.fromkeys(requested or ENGINES):
        reason = None if engine == "torch" else why_missing(engine, gpu=torch.cuda.is_available())
        if reason is None:
            usable.append(engine)
        elif requested:
            report.fail(engine, reason)
        else:
            report.skip(engine, reason)
    return usable


def check_trainer(checker: Checker, shape: str) -> None:
    path = checker.call("saving a model", 1, save_model, checker.folder / "trainer", shape, **TRAINER_MODEL)
    if path is None:
        return
    checker.check("packed attention", 1, correctness.check_attention)
    precisions = correctness.precisions(on_gpu=checker.num_gpus > 0)
    for precision in precisions:
        checker.check(f"training in {precision}", 1, correctness.check_training, path, [precision])
    if checker.num_ranks > 1:
        ulysses = 2 if checker.num_ranks % 2 == 0 else 1
        checker.check(
            "sharded training", checker.num_ranks, correctness.check_training, path, precisions, ulysses
        )
    checker.check("offloading", 1, correctness.check_offloading, path)
    checker.check("decoding", 1, engine_checks.check_decoding, path)
    checker.check("quantization", 1, engine_checks.check_quantization, path)


def check_engines(checker: Checker, shape: str, engines: list[str], parts: list[str]) -> None:
    path = checker.call("saving a model", 1, save_model, checker.folder / "engine", shape, **ENGINE_MODEL)
    if path is None:
        return
    for engine in engines:
        if "engines" in parts:
            # The jobs run one engine on each rank, so this check covers tensor parallelism.
            ranks = 1 if engine == "torch" else min(2, checker.num_ranks)
            checker.check(f"{engine}, sleep and wake", ranks, engine_checks.check_sleep, path, engine, ranks)
        if "jobs" in parts:
            job_checks.check_jobs(checker, path, engine)


def check_images(checker: Checker, engines: list[str]) -> None:
    reason = image_checks.why_no_images()
    if reason:
        checker.report.skip("images", reason)
        return
    folder = checker.call("saving a model", 1, image_checks.save_model_and_rows, checker.folder / "images")
    if folder is None:
        return
    for engine in engines:
        image_checks.check_image_job(checker, folder, engine)


def main() -> None:
    options = parse_arguments()
    shapes = ["small"] if options.small else SHAPES
    report = Report(options.report)
    report.add_section("System", describe_system())
    engines = usable_engines(options.engines, report)

    with tempfile.TemporaryDirectory() as folder:
        checker = Checker(report, Path(folder), seconds=60 * options.minutes)
        if "trainer" in options.only:
            check_trainer(checker, shapes[0])
        if "engines" in options.only or "jobs" in options.only:
            check_engines(checker, shapes[0], engines, options.only)
        if "images" in options.only:
            check_images(checker, engines)
        if "speed" in options.only:
            for shape in shapes:
                with checker.isolated(f"timing {shape}"):
                    step_timing.time_steps(checker, shape, engines)

    report.finish()
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
