"""The command line. It loads torch only once the config is known to be good."""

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
from shardline.config.load import load_config, recipes, to_yaml
from shardline.config.schema import ParallelConfig
from shardline.errors import UserError
from shardline.plan import gpus
from shardline.text import escape_control_codes

EPILOG = """\
other commands:
  shardline export CHECKPOINT OUT   turn a checkpoint into a Hugging Face folder
  shardline report RUN [RUN ...]    turn run folders into one HTML page

example:
  torchrun --nproc_per_node=2 -m shardline --config ppo.yaml train.steps=10 actor.lr=1e-5

recipes:
  {recipes}
"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    commands = {"train": _train, "export": _export, "report": _report}
    command = commands[arguments.pop(0)] if arguments and arguments[0] in commands else _train
    try:
        command(arguments)
    except SystemExit:
        raise  # also a UserError that the run has printed already
    except UserError as error:
        _fail(error)


def _train(arguments: list[str]) -> None:
    parser = Parser(
        prog="shardline",
        description="Trains a language model by reinforcement learning. The same command again resumes.",
        epilog=EPILOG.format(recipes=" ".join(recipes())),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add, instead = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("overrides", nargs="*", metavar="key.path=value", help="a setting, ours or verl's")
    add("--config", action="append", metavar="FILE", help="a YAML file or a recipe; a later one wins")
    instead("--print-config", action="store_true", help="print every setting as YAML, and stop")
    instead("--validate", action="store_true", help="score model.path on data.validation, and stop")
    instead(
        "--preview", action="store_true", help="show the first prompts and a trial of the reward, and stop"
    )
    instead("--plan", action="store_true", help="print the memory and time that the run needs, and stop")
    add("--ranks", type=int, metavar="N", help="with --plan: the rank count")
    add("--device-gb", type=float, metavar="G", help="with --plan: the memory of one device")
    add("--gpu", metavar="NAME", help=f"with --plan: predict the speed on {', '.join(gpus.NAMES)}")
    add("--version", action="version", version=f"shardline {__version__}")
    options = parser.parse_intermixed_args(arguments or ["--help"])
    for flag, value in (("--ranks", options.ranks), ("--device-gb", options.device_gb)):
        if value is not None and not (options.plan and 0 < value < 1e6):
            parser.error(f"{flag} goes with --plan, and must be above 0")
    if options.gpu is not None and not options.plan:
        parser.error("--gpu goes with --plan")
    gpu = None if options.gpu is None else gpus.named(options.gpu)

    config = load_config(options.config, options.overrides)
    ranks = options.ranks or int(os.environ.get("WORLD_SIZE", "1"))
    if options.print_config:
        _show(to_yaml(config).rstrip("\n"))
    elif options.plan:
        check_layout(config, ranks)
        from shardline.plan.planner import describe_plan

        _show(describe_plan(config, ranks, options.device_gb and int(options.device_gb * 2**30), gpu))
    elif options.preview:
        check_run(
            replace(config, parallel=ParallelConfig(), rollout=replace(config.rollout, tensor_parallel=1)),
            ranks,
        )
        from shardline.trials import preview

        _show(preview(config))
    else:
        check_run(config, ranks, training=not options.validate)
        from shardline import trainer, trials

        (trials.validate if options.validate else trainer.train)(config)


def _export(arguments: list[str]) -> None:
    parser = Parser(prog="shardline export", description="Turns a checkpoint into a Hugging Face folder.")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder for its newest")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--role", choices=["actor", "critic"], default="actor")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the run's compute type")
    parser.add_argument("--adapter", action="store_true", help="of a run with LoRA: a PEFT folder, unmerged")
    options = parser.parse_args(arguments)
    from shardline.checkpoint.export import export_checkpoint

    export_checkpoint(options.checkpoint, options.out, options.role, options.dtype, options.adapter)
    _show(f"Wrote {options.out}")


def _report(arguments: list[str]) -> None:
    parser = Parser(prog="shardline report", description="Turns run folders into one HTML page.")
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    parser.add_argument("-o", "--out", type=Path, default=Path("report.html"), metavar="FILE")
    options = parser.parse_intermixed_args(arguments)
    from shardline.monitor.report import write_report

    write_report(options.runs, options.out)
    _show(f"Wrote {options.out}")


def _show(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        sys.stdout.flush()
        sys.stdout.buffer.write(f"{text}\n".encode(errors="replace"))  # a config is UTF-8 in any locale


def _fail(error: UserError) -> NoReturn:
    """The ranks of a node all find the same fault, so the first speaks for them."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if os.environ.get("LOCAL_RANK", "0") != "0":
        sys.exit(0 if error_file else 2)  # or torchrun would end the first rank before it has spoken
    print(escape_control_codes(f"shardline: {error}"), file=sys.stderr, flush=True)
    if error_file:
        cause = {"py_callstack": "none: see shardline's message above", "timestamp": str(int(time.time()))}
        Path(error_file).write_text(json.dumps({"message": {"message": "bad input", "extraInfo": cause}}))
    sys.exit(2)
