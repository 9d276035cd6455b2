"""Runs the tutorial's commands and its notebook, up to a request to a real server.

By default they train a tiny model for two steps. The sweep follows the page exactly, on the real model.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
import yaml
from nbclient import NotebookClient

from support.manual import blocks, commands, run_in
from support.ranks import free_port, on_ranks
from support.runs import read_metrics, read_samples
from support.tiny import TOKENS, save_tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/tutorial.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOT_RUN_HERE = ("tools/setup.sh", ". .venv/", "vllm serve ", "sglang serve ")  # The last two need a GPU.
EVALUATIONS = ("SmolLM2-135M-Instruct", "subject_sft", "subject_rl")
NO_NETWORK = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


def put_tiny_model_in_place(folder):
    """A local folder with the Hub model's name is found first, so the commands need no other path."""
    save_tiny_model(folder / MODEL, vocab_size=len(TOKENS))
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tiny_tokenizer(chat_template=template).save_pretrained(folder / MODEL)


def follow_the_page(folder, overrides):
    """Runs the page's shardline commands, and returns the command that starts the server."""
    shutil.copytree(ROOT / "examples/tutorial", folder / "examples/tutorial")
    *ours, serve = [command for command in commands(PAGE) if not command.startswith(NOT_RUN_HERE)]
    for command in ours:
        program, *arguments = shlex.split(command)
        assert program == "shardline", f"nothing runs this command of the tutorial: {command}"
        if "--config" in arguments:
            arguments += overrides
        on_ranks(1, run_in, folder, arguments, timeout=900)
    return serve


@contextmanager
def serving(command, folder, port):
    program, *arguments = shlex.split(command.replace("8000", str(port)))
    executable = Path(sys.executable).with_name(program)
    with subprocess.Popen([executable, *arguments], cwd=folder, env=os.environ | NO_NETWORK) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None, "the server stopped"
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("localhost", port)) == 0


def ask_the_server(serve_command, folder):
    port = free_port()
    [request] = [text for _, text in blocks(PAGE) if "import OpenAI" in text]
    (folder / "request.py").write_text(request.replace("8000", str(port)))
    with serving(serve_command, folder, port):
        return runpy.run_path(str(folder / "request.py"))["reply"]


def evaluated(folder, metric):
    evaluations = folder / "runs/subject_rl/evaluations"
    return [json.loads((evaluations / name / "metrics.json").read_text())[metric] for name in EVALUATIONS]


@pytest.fixture(scope="module")
def after_the_commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    put_tiny_model_in_place(folder)
    serve_command = follow_the_page(folder, ["train.steps=2"])
    return folder, serve_command


def test_the_commands_train_evaluate_and_serve(after_the_commands):
    folder, serve_command = after_the_commands
    for run in ("subject_sft", "subject_rl"):
        assert [row["step"] for row in read_metrics(folder / "runs" / run)] == [0, 1, 2]
        assert run in (folder / "report.html").read_text()
    assert all(length > 0 for length in evaluated(folder, "val-aux/default/response_length/mean@4"))
    assert all(name in (folder / "evaluations.html").read_text() for name in EVALUATIONS)
    assert ask_the_server(serve_command, folder).usage.completion_tokens > 0


def test_the_notebook_does_the_same(after_the_commands, tmp_path, monkeypatch):
    command_folder, _ = after_the_commands
    shutil.copytree(ROOT / "examples/tutorial", tmp_path / "tutorial")
    put_tiny_model_in_place(tmp_path)
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "store the notebook without outputs"

    source = "".join(cell.source for cell in notebook.cells)
    configs = [(ROOT / f"examples/tutorial/{name}.yaml").read_text() for name in ("sft", "rl")]
    steps = [yaml.safe_load(config)["train"]["steps"] for config in configs]
    assert list(map(int, re.findall(r'"steps": (\d+)', source))) == steps
    for cell in notebook.cells:
        cell.source = re.sub(r'"steps": \d+', '"steps": 2', cell.source)
    for name, value in NO_NETWORK.items():
        monkeypatch.setenv(name, value)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert "After RL: " in printed
    assert "The served model wrote:" in printed
    assert (tmp_path / "runs/report.html").exists()
    losses = []
    responses = []
    for folder in (tmp_path, command_folder):
        losses.append(read_metrics(folder / "runs/subject_sft")[-1]["val/loss"])
        last_step = read_samples(folder / "runs/subject_rl")[-1]
        responses.append([(sample["response_ids"], sample["score"]) for sample in last_step])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert responses[0] == responses[1]


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_each_stage_improves_the_real_model(tmp_path):
    serve_command = follow_the_page(tmp_path, [])
    before, after_sft, after_rl = evaluated(tmp_path, "val-core/default/acc/mean@4")
    assert before + 0.1 < after_sft < after_rl - 0.3
    assert "358" in ask_the_server(serve_command, tmp_path).choices[0].message.content
    shutil.rmtree(tmp_path / "runs")  # It takes several gigabytes.
