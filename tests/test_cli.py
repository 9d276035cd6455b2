"""The command line: its messages, its exit status, and every command on a real run."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import shardline
from shardline.cli import main
from support.ranks import free_port, on_ranks
from support.runs import read_metrics, tiny_config

TRAIN = str(Path(__file__).parents[1] / "train.py")


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | environment)


@pytest.mark.parametrize(
    "arguments, status, expected",
    [
        ("", 0, "ppo.yaml"),
        ("--version", 0, f"shardline {shardline.__version__}"),
        ("export --help", 0, "--role"),
        ("--config ppo.yaml --confg x", 2, "unrecognized arguments: --confg"),
        ("--config ppo.yaml --ranks 4", 2, "goes with --plan"),
        ("--config ppo.yaml --plan --ranks 3 parallel.sequence=2", 2, "rank count, 3"),
        ("--config ppo.yaml --gpu H100", 2, "--gpu goes with --plan"),
        ("--config ppo.yaml --plan --gpu H1000", 2, "--gpu knows A100, A100-40GB, H100,"),
        ("--config ppo.yaml model.compile=true model.fused=false", 2, "Set only model.fused"),
        ("--config ppo.yaml --validate", 2, "set data.validation"),
        ("data.train=a.txt", 2, "There is no reward"),
        ("ppo.yaml", 2, "--config ppo.yaml"),
    ],
)
def test_answers_and_refusals(capsys, arguments, status, expected):
    with pytest.raises(SystemExit) as leaving:
        main(arguments.split())
    output = capsys.readouterr()
    assert leaving.value.code == status
    assert expected in (output.err if status else output.out)


def test_the_printed_config_loads_again_and_needs_no_torch(tmp_path):
    overrides = ["seed=4", 'data.system="caf\\u00e9"']
    arguments = [overrides[0], "--config", "grpo", "--print-config", overrides[1]]
    result = python("-X", "importtime", TRAIN, *arguments, PYTHONIOENCODING="ascii")
    (tmp_path / "kept.yaml").write_text(result.stdout, encoding="utf-8")
    assert shardline.load_config(tmp_path / "kept.yaml") == shardline.load_config("grpo", overrides)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "yaml" in imported and not {"torch", "transformers", "numpy"} & imported


def test_under_torchrun_a_config_error_shows_once():
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=3", f"--master_port={free_port()}"]
    result = python(*launcher, TRAIN, "--config", "ppo.yaml", "parallel.sequence=2")
    assert result.returncode != 0
    assert (result.stdout + result.stderr).count("does not divide the rank count, 3") == 1
    assert "cli.py" not in result.stderr


def test_the_python_entry_checks_a_config_made_by_hand():
    config = shardline.load_config("ppo.yaml")
    with pytest.raises(shardline.UserError, match=r"actor\.lr must be"):
        shardline.train(replace(config, actor=replace(config.actor, lr=-1)))
    with pytest.raises(shardline.UserError, match="no reward"):
        shardline.train({"data": {"train": Path("a.txt")}})


def use_every_command(folder):
    os.chdir(folder)
    bonus = 5
    shardline.train("config.yaml", reward=lambda solution_str: bonus + len(set(solution_str)) / 100)
    with open("shown.txt", "w") as sys.stdout:
        main(["export", "run", "exported"])
        main(["report", "run"])
        main(["--config", "run/config.yaml", "--plan", "--ranks", "4", "--device-gb", "24"])
        validation = ["model.path=exported", "data.validation=prompts.jsonl"]
        main(
            [
                "--config",
                "run/config.yaml",
                "--validate",
                *validation,
                "reward.function=support.runs:vowel_share",
            ]
        )


def test_a_run_from_python_then_every_command_on_it(tiny, tmp_path):
    tiny_config(tiny(), tmp_path, {"train.steps": 1, "reward.function": None})
    on_ranks(1, use_every_command, tmp_path)
    assert 5 < read_metrics(tmp_path / "run")[0]["critic/score/mean"] < 5.1
    assert not AutoModelForCausalLM.from_pretrained(tmp_path / "exported", output_loading_info=True)[1][
        "missing_keys"
    ]
    assert "<svg" in (tmp_path / "report.html").read_text()
    shown = (tmp_path / "shown.txt").read_text()
    assert "4 x 24 GB" in shown and "val-core/" in shown
