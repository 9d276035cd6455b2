"""How a job really ends: under torchrun, in fresh interpreters, and with Python's normal shutdown.

Most other tests fork their ranks from a warm server and end them with `os._exit`, which skips all of that.
"""

import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from support.engines import needs_sglang, needs_vllm
from support.jobs import alive, launched, shell_environment, until
from support.runs import read_metrics, tiny_config

sweep = pytest.mark.sweep
ENGINE_SETTINGS = {
    "torch": {"rollout.engine": "torch"},
    "sglang": {"rollout.engine": "sglang", "rollout.stop": ["ab"]},
    "sglang-child": {"rollout.engine": "sglang", "rollout.sglang_process": "child"},
    "vllm": {"rollout.engine": "vllm"},
}
# torchrun's logs and torch's compile cache are meant to outlive a job.
KEPT_BY_TORCH = ("torchelastic_", "torchinductor_")


def mapped_shared_memory(pid):
    try:
        return re.findall(r"/dev/shm/\S+", Path(f"/proc/{pid}/maps").read_text())
    except OSError:
        return []


def run_job(folder, model, settings):
    """Train on two ranks, check that nothing is left behind, and return the exit status and the output."""
    tiny_config(model, folder, {"algorithm.advantage": "grpo", "train.steps": 2, **settings})
    temp_dir = folder / "tmp"
    temp_dir.mkdir()
    log = folder / "job.log"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc_per_node=2", "-m", "shardline", "--config", folder / "config.yaml"]

    descendants = set()
    shared_memory = set()
    with launched(command, log, TMPDIR=temp_dir, XDG_CACHE_HOME=folder / "cache") as job:
        launcher = psutil.Process(job.pid)
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in launcher.children(recursive=True):
                    descendants.add(child.pid)
                    shared_memory.update(mapped_shared_memory(child.pid))
            with suppress(subprocess.TimeoutExpired):
                job.wait(0.5)
        assert len(descendants) >= 2
        until(lambda: not any(map(alive, descendants)), "every process of the job to end", 30)
        assert [path.name for path in temp_dir.iterdir() if not path.name.startswith(KEPT_BY_TORCH)] == []
        assert [path for path in shared_memory if Path(path).exists()] == []
    return job.returncode, log.read_text()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("torch", marks=sweep),
        pytest.param("sglang", marks=needs_sglang),
        pytest.param("sglang-child", marks=[needs_sglang, sweep]),
        pytest.param("vllm", marks=[needs_vllm, sweep]),
    ],
)
def test_a_finished_job_exits_with_0_and_leaves_nothing_behind(tiny, tmp_path, name):
    split = {} if name == "torch" else {"rollout.tensor_parallel": 2}
    status, output = run_job(tmp_path, tiny(), ENGINE_SETTINGS[name] | split)
    assert status == 0, output
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2]
    assert not re.search("Traceback|Exception ignored|leaked", output), output


@sweep
@needs_sglang
def test_a_job_whose_engine_cannot_start_fails_and_leaves_nothing_behind(tiny, tmp_path):
    settings = ENGINE_SETTINGS["sglang-child"] | {"rollout.sglang.no_such_option": 1}
    status, output = run_job(tmp_path, tiny(), settings | {"rollout.tensor_parallel": 2})
    assert status != 0
    assert "no_such_option" in output


def build_empty_cuda_libraries(folder):
    """Build a driver and a runtime library with just the symbols that the memory saver links against."""
    hook = find_spec("torch_memory_saver_hook_mode_torch_cu12").origin
    undefined = subprocess.check_output(["nm", "--dynamic", "--undefined-only", hook], text=True)
    functions = re.findall(r" U (cu\w+)", undefined)
    source = "".join(f"int {function}() {{ return 0; }}\n" for function in functions)
    for library in ("libcuda.so.1", "libcudart.so.12"):
        options = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver", "-o", folder / library]
        subprocess.run(["gcc", *options, "-x", "c", "-"], input=source, text=True, check=True)


@pytest.mark.skipif(
    not (find_spec("torch_memory_saver") and shutil.which("gcc")), reason="needs torch_memory_saver and gcc"
)
def test_the_memory_saver_does_not_turn_success_into_failure(tmp_path):
    build_empty_cuda_libraries(tmp_path)

    def run(mode):
        command = [sys.executable, "-m", "support.memory_saver_job", mode]
        environment = shell_environment(LD_LIBRARY_PATH=tmp_path)
        job = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "The run has finished." in job.stdout, job.stderr
        return job

    bare = run("bare")
    assert bare.returncode == 1 and "only support interesting region" in bare.stderr
    assert run("shardline").returncode == 0
