"""The command line. It imports torch only once the config has passed its checks, so mistakes show at once."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from shardline import __version__
from shardline.config.checks import check_layout, check_run
from shardline.config.load import from_source, recipes, to_yaml
from shardline.config.schema import Config, ParallelConfig
from shardline.config.sides import without_split
from shardline.errors import UserError
from shardline.plan import gpus
from shardline.runtime.imports import importing_torch
from shardline.text import escape_control_codes

EXIT_BAD_INPUT = 2
MAX_PLAN_VALUE = 1e6  # the exclusive upper bound of the numbers that go with --plan
MAX_RESPONSE_SPREAD = 3
EPILOG = """\
other commands:
  shardline export CHECKPOINT OUT   turn a checkpoint into a Hugging Face folder
  shardline report RUN [RUN ...]    turn runs and evaluations into one HTML page

example:
  torchrun --nproc_per_node=2 -m shardline --config ppo.yaml train.steps=10 actor.lr=1e-5

recipes:
  {recipes}
"""


class Parser(argparse.ArgumentParser):
    """Raises `UserError` for bad arguments, so that only one rank of a node prints the message."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command that the first argument names. Without such a name, the command is `train`."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    commands = {"train": _train, "export": _export, "report": _report}
    name = "train"
    if arguments and arguments[0] in commands:
        name = arguments.pop(0)
    try:
        commands[name](arguments)
    except SystemExit:
        raise  # This includes a UserError that the run has already printed.
    except UserError as error:
        _exit_with_error(error)


def _train_parser() -> Parser:
    parser = Parser(
        prog="shardline",
        description="Trains a language model by reinforcement learning. To resume, run the same command.",
        epilog=EPILOG.format(recipes=" ".join(recipes())),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help="a shardline or verl setting")
    parser.add_argument(
        "--config", action="append", metavar="FILE", help="a YAML file or a recipe; a later one wins"
    )
    parser.add_argument(
        "--restart", action="store_true", help="move the run folder aside, and train from step 1"
    )

    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--print-config", action="store_true", help="print every setting as YAML, and stop")
    modes.add_argument(
        "--validate",
        action="store_true",
        help="evaluate model.path (a model, adapter, checkpoint or run folder) on data.validation, and stop",
    )
    modes.add_argument(
        "--preview", action="store_true", help="show the first prompts and a trial of the reward, and stop"
    )
    modes.add_argument(
        "--plan", action="store_true", help="print the memory and time that the run needs, and stop"
    )

    parser.add_argument("--ranks", type=int, metavar="N", help="with --plan: the rank count")
    parser.add_argument("--device-gb", type=float, metavar="G", help="with --plan: the memory of one device")
    parser.add_argument(
        "--gpu", metavar="NAME", help=f"with --plan: predict the speed on {', '.join(gpus.NAMES)}"
    )
    parser.add_argument(
        "--mean-response",
        type=int,
        metavar="TOKENS",
        help="with --plan: predict the speed for responses of this mean length, not of full length",
    )
    parser.add_argument(
        "--response-spread",
        type=float,
        metavar="S",
        help="with --mean-response: the standard deviation of the lengths' logarithm (default: 0.7)",
    )
    parser.add_argument(
        "--tool-seconds",
        type=float,
        metavar="S",
        help="with --plan: how long the engines wait for tools and rewards in each step",
    )
    parser.add_argument("--version", action="version", version=f"shardline {__version__}")
    return parser


def _parse_train_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = _train_parser()
    options = parser.parse_intermixed_args(arguments or ["--help"])
    plan_values = {
        "--ranks": options.ranks,
        "--device-gb": options.device_gb,
        "--mean-response": options.mean_response,
        "--tool-seconds": options.tool_seconds,
    }
    for flag, value in plan_values.items():
        if value is not None and not (options.plan and 0 < value < MAX_PLAN_VALUE):
            parser.error(f"{flag} goes with --plan, and must be above 0")
    if options.gpu is not None and not options.plan:
        parser.error("--gpu goes with --plan")
    spread = options.response_spread
    if spread is not None and not (options.mean_response and 0 <= spread <= MAX_RESPONSE_SPREAD):
        parser.error(
            f"--response-spread goes with --mean-response, and must be from 0 to {MAX_RESPONSE_SPREAD}"
        )
    return options


def _train(arguments: list[str]) -> None:
    options = _parse_train_arguments(arguments)
    gpu = None if options.gpu is None else gpus.named(options.gpu)
    config = from_source(options.config, {}, options.overrides, restart=options.restart)
    ranks = options.ranks or int(os.environ.get("WORLD_SIZE", "1"))

    if options.print_config:
        _print_on_rank0(to_yaml(config).rstrip("\n"))
    elif options.plan:
        _plan(config, ranks, gpu, options)
    elif options.preview:
        _preview(config, ranks)
    elif options.validate:
        check_run(without_split(config), ranks, training=False)
        with importing_torch():
            from shardline.evaluation.job import evaluate

        evaluate(config, on_metrics=_print_metrics)
    else:
        check_run(config, ranks)
        with importing_torch():
            from shardline.trainer import train

        train(config, restart=options.restart)


def _print_metrics(metrics: dict[str, float]) -> None:
    """Prints JSON to a terminal too, because `docker run -t` and `ssh -t` give one to a script."""
    _print_on_rank0(json.dumps(metrics, indent=2))
    sys.stdout.flush()  # The table of results follows on standard error, and should come last.


def _plan(config: Config, ranks: int, gpu: gpus.Gpu | None, options: argparse.Namespace) -> None:
    check_layout(config, ranks)
    with importing_torch():
        from shardline.plan.planner import GB, describe_plan
        from shardline.plan.step_samples import Expectations

    device_bytes = int(options.device_gb * GB) if options.device_gb else None
    expectations = Expectations(options.mean_response, options.response_spread, options.tool_seconds or 0)
    _print_on_rank0(describe_plan(config, ranks, device_bytes, gpu, expectations))


def _preview(config: Config, ranks: int) -> None:
    # A preview needs no layout, so a recipe for many ranks can be previewed on one.
    rollout = replace(config.rollout, tensor_parallel=1, ranks=0)
    check_run(replace(config, parallel=ParallelConfig(), rollout=rollout), ranks)
    with importing_torch():
        from shardline.trials import preview

    _print_on_rank0(preview(config))


def _export(arguments: list[str]) -> None:
    parser = Parser(prog="shardline export", description="Turns a checkpoint into a Hugging Face folder.")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder to take the newest from")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--role", choices=["actor", "critic"], default="actor")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the run's compute type")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, for PEFT")
    options = parser.parse_args(arguments)
    with importing_torch():
        from shardline.checkpoint.export import export_checkpoint

    export_checkpoint(options.checkpoint, options.out, options.role, options.dtype, options.adapter)
    _print_on_rank0(f"Wrote {options.out}")


def _report(arguments: list[str]) -> None:
    parser = Parser(prog="shardline report", description="Turns runs and evaluations into one HTML page.")
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a run folder or an evaluation's folder"
    )
    parser.add_argument("-o", "--out", type=Path, default=Path("report.html"), metavar="FILE")
    options = parser.parse_intermixed_args(arguments)
    from shardline.monitor.report import write_report

    write_report(options.runs, options.out)
    _print_on_rank0(f"Wrote {options.out}")


def _print_on_rank0(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        sys.stdout.flush()
        # A printed config has to be UTF-8 in every locale, so that it can be loaded again.
        sys.stdout.buffer.write(f"{text}\n".encode(errors="replace"))


def _exit_with_error(error: UserError) -> NoReturn:
    """All ranks of a node find the same mistake, so only the first one prints it."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # set by torchrun
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Under torchrun this rank exits with 0, or torchrun could end the first rank before it prints.
        sys.exit(0 if error_file else EXIT_BAD_INPUT)
    print(escape_control_codes(f"shardline: {error}"), file=sys.stderr, flush=True)
    if error_file:  # torchrun shows this in its summary, in place of a traceback.
        cause = {"py_callstack": "none: see shardline's message above", "timestamp": str(int(time.time()))}
        Path(error_file).write_text(json.dumps({"message": {"message": "bad input", "extraInfo": cause}}))
    sys.exit(EXIT_BAD_INPUT)
