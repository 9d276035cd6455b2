"""SGLang's public Engine in child processes, which `rollout.sglang_process=child` selects."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from shardline.errors import UserError
from support.engine_contract import check_requests
from support.engines import engine_config, follows_updates, needs_sglang, shards_of, start
from support.jobs import alive, until
from support.ranks import free_port, on_ranks
from support.runs import tiny_config

pytestmark = needs_sglang


def public_engine(config):
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    bystander = subprocess.Popen(["sleep", "600"])
    engine, model = start(config)
    family = [child for child in psutil.Process().children(recursive=True) if child.pid != bystander.pid]
    for child in family:
        child.terminate()  # a warning to the whole job, after which the step must still finish
    follows_updates(engine, model)
    engine.update_weights(shards_of(model))
    check_requests(engine, model)
    assert "sglang" not in sys.modules
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]

    engine.backend.verify_next_update = True
    expert = "model.layers.1.mlp.experts.gate_up_proj"
    try:
        engine.update_weights([shard for shard in shards_of(model) if shard.name != expert])
        refusal = None
    except UserError as error:
        refusal = str(error)
    engine.close()
    until(lambda: not any(alive(child.pid) for child in family), "the engine's processes to end")
    assert bystander.poll() is None
    bystander.kill()
    return len(family), refusal


@pytest.mark.slow
def test_the_first_rank_of_a_pair_owns_an_engine(tiny):
    config = engine_config(tiny("qwen3_moe"), sglang_process="child", tensor_parallel=2, stop=("ab",))
    (owned, refusal), (none, same_refusal) = on_ranks(2, public_engine, config)
    assert owned >= 3 and none == 0
    assert (
        refusal == same_refusal and "did not fill SGLang's model.layers.1.mlp.experts.w13_weight" in refusal
    )


def torchrun(config, log):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SGLANG_")}
    environment |= {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    launcher = [
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    arguments = ["-m", "shardline", "--config", str(Path(config.output.dir).parent / "config.yaml")]
    return subprocess.Popen(
        [sys.executable, "-m", *launcher, *arguments], env=environment, stdout=log, stderr=log
    )


@pytest.mark.sweep
def test_two_engines_start_under_torchrun_on_a_taken_port_and_a_killed_one_ends_the_job(tiny, tmp_path):
    metrics, output = tmp_path / "run" / "metrics.jsonl", tmp_path / "job.log"
    with socket.create_server(("127.0.0.1", 0)) as taken, output.open("w") as log:
        settings = {
            "rollout.engine": "sglang",
            "rollout.sglang_process": "child",
            "rollout.sglang.nccl_port": taken.getsockname()[1],
            "train.steps": 10**5,
        }
        job = torchrun(tiny_config(tiny(), tmp_path, settings), log)
        try:
            until(
                lambda: job.poll() is not None or (metrics.exists() and metrics.stat().st_size), "a step", 500
            )
            assert job.poll() is None, output.read_text()
            family = psutil.Process(job.pid).children(recursive=True)
            schedulers = [child for child in family if "sglang::scheduler" in " ".join(child.cmdline())]
            assert len(schedulers) == 2
            schedulers[1].kill()
            assert job.wait(120) != 0
        finally:
            job.terminate()
            job.wait()
    assert "SGLang's engine died" in output.read_text()
    until(lambda: not any(alive(child.pid) for child in family), "every process to end", 30)
