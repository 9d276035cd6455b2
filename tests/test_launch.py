"""The launch scripts, with stubs for Slurm's commands and torchrun. tests/extra has the real ones."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.jobs import ROOT, launched, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts are for Linux")

ONE, MANY = (ROOT / "launch" / f"slurm_{kind}_node.sbatch" for kind in ("one", "multi"))
SPLIT = ROOT / "launch/slurm_split.sbatch"
ARGUMENTS = ["--config", "my recipe.yaml", "data.format=say $HOME; '{prompt}' * \"twice\"\n"]
STUBS = {
    "scontrol": """#!/bin/bash
        case "$1 $2" in
            "show hostnames") [[ $BROKEN ]] && exit 1; printf 'gpu-3\\ngpu-4\\n' ;;
            "show node") echo "NodeName=$3 NodeAddr=address-of-$3 NodeHostName=$3" ;;
            *) echo "$@" >> requests ;;
        esac""",
    "srun": """#!/bin/bash
        while [[ $1 == --* ]]; do shift; done
        for node in $(seq $((SLURM_JOB_NUM_NODES - 1)) -1 0); do SLURM_NODEID=$node "$@" || exit; done""",
    "torchrun": f"""#!{sys.executable}
import json, os, sys, time
print(json.dumps(sys.argv[1:]), file=open("calls", "a"), flush=True)
while os.environ.get("RUNS_ON") and not os.path.exists(os.environ["SHARDLINE_STOP_FILE"]):
    time.sleep(0.05)
time.sleep(float(os.environ.get("SAVE_TAKES", 0)))
open("saved", "w")
sys.exit(int(os.environ.get("STATUS", 0)))""",
}


@pytest.fixture
def start(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, text in STUBS.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    job = {
        "SLURM_JOB_ID": 1234567,
        "SLURM_JOB_NODELIST": "gpu-[3-4]",
        "PATH": f"{tmp_path}/bin:/usr/bin:/bin",
    }

    def start(script, **environment):
        nodes = {ONE: 1, MANY: 2, SPLIT: 5}.get(script, 1)
        return launched(
            [script, *ARGUMENTS], tmp_path / "log", SLURM_JOB_NUM_NODES=nodes, **job, **environment
        )

    return start


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def test_all_nodes_get_one_endpoint_one_id_and_the_arguments_intact(start, tmp_path):
    with start(MANY) as script:
        assert script.wait(60) == 0
    second, first = calls(tmp_path)
    assert (first[0], second[0]) == ("--node-rank=0", "--node-rank=1") and first[1:] == second[1:]
    assert {"--rdzv-endpoint=address-of-gpu-3:24567", "--rdzv-id=1234567", "--nnodes=2"} < set(first)
    assert first[-5:] == ["-m", "shardline", *ARGUMENTS]
    assert not (tmp_path / "requests").exists()


def test_the_split_gives_whole_nodes_to_the_sampling_ranks(start, tmp_path):
    with start(SPLIT, LAUNCH_DIR=SPLIT.parent, SLURM_GPUS_ON_NODE=8, SAMPLING_NODES=5) as script:
        assert script.wait(60) == 1
    assert "must leave a node for each side" in (tmp_path / "log").read_text()
    with start(SPLIT, LAUNCH_DIR=SPLIT.parent, SLURM_GPUS_ON_NODE=8) as script:
        assert script.wait(60) == 0
    assert [call[-4:] for call in calls(tmp_path)] == [[*ARGUMENTS, "rollout.ranks=16"]] * 5


def test_a_failed_look_up_of_the_head_node_starts_nothing(start, tmp_path):
    with start(MANY, BROKEN=1) as script:
        assert script.wait(60) == 1
    assert "cannot list this job's nodes" in (tmp_path / "log").read_text()
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize("wrapper", [ONE, MANY], ids=["one", "many"])
@pytest.mark.parametrize(
    ("environment", "saved", "status"),
    [
        ({"SAVE_TAKES": 1}, True, 0),
        ({"STATUS": 3}, True, 3),
        ({"SAVE_TAKES": 20, "SAVE_SECONDS": 1}, False, 0),
    ],
    ids=["saves", "halts", "too slow"],
)
def test_the_warning_requeues_after_the_save(start, tmp_path, wrapper, environment, saved, status):
    with start(wrapper, RUNS_ON=1, **environment) as script:
        until((tmp_path / "calls").exists, "torchrun")
        script.send_signal(signal.SIGUSR1)
        assert script.wait(60) == status
        assert (tmp_path / "saved").exists() == saved
        if not saved:
            os.killpg(script.pid, signal.SIGKILL)  # as Slurm would
    assert calls(tmp_path)[0][-3:] == ARGUMENTS
    requests = [file.read_text() for file in tmp_path.glob("requests")]
    assert requests == ([] if status else ["requeue 1234567\n"])
    assert not list(tmp_path.glob(".shardline-stop*"))


def test_the_plain_script_needs_a_head_node(start, tmp_path):
    with start(ROOT / "launch/multi_node.sh", NNODES=2, HEAD_ADDR="") as script:
        assert script.wait(60) == 1
    assert "HEAD_ADDR" in (tmp_path / "log").read_text()
    with start(ROOT / "launch/multi_node.sh", NNODES=2, HEAD_ADDR="head", NODE_ADDR="head") as script:
        assert script.wait(60) == 0
    [call] = calls(tmp_path)
    assert {"--rdzv-endpoint=head:29400", "--rdzv-conf=is_host=true"} < set(call) and call[-3:] == ARGUMENTS


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_accepts_the_scripts():
    subprocess.run(["shellcheck", ONE, MANY, ROOT / "launch/multi_node.sh"], check=True)


def test_the_dockerfile_copies_all_that_the_wheel_needs():
    lines = [line.split() for line in (ROOT / "launch/Dockerfile").read_text().splitlines()]
    copied = {source for line in lines if line[:1] == ["COPY"] for source in line[1:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = [project["project"]["readme"], *wheel["packages"], *wheel["force-include"]]
    assert {path.split("/")[0] for path in needed} <= copied
    ignored = (ROOT / "launch/Dockerfile.dockerignore").read_text().split()
    assert all((ROOT / source).exists() and f"!{source}" in ignored for source in copied)


@pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")
def test_images_and_torch_builds_have_the_cuda_version_that_sglang_is_built_for():
    source = Path(find_spec("sglang").origin).with_name("srt") / "utils/common.py"
    major, minor = re.search(r'TESTED_TORCH_CUDA_VERSION = "(\d+)\.(\d+)"', source.read_text()).groups()
    for name in ("launch/Dockerfile", "launch/skypilot.yaml", "tools/setup.sh", "README.md"):
        text = (ROOT / name).read_text()
        assert set(re.findall(r"whl/cu(\d+)", text)) == {major + minor}, name
        images = re.findall(r"nvidia/cuda:(\d+\.\d+)\.\d+-devel", text)
        assert images == [f"{major}.{minor}"] * name.startswith("launch/"), name
        assert "--prerelease=allow" in text or "uv pip" not in text, name
