"""A disk that really fills, and a node that really goes silent. Both need root."""

import ctypes
import os
import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest

from shardline.checkpoint import archive
from shardline.config.schema import Config
from shardline.runtime.supervisor import supervised
from support.jobs import Job
from support.ranks import on_ranks
from support.runs import train_each, train_on
from support.survival import assert_same_run, names, stateful_config, train_until


def call(*command):
    subprocess.run(list(map(str, command)), check=True)


def call_or_skip(*command):
    if not shutil.which(command[0]) or subprocess.run(list(map(str, command))).returncode:
        pytest.skip(f"cannot run {command[0]}")


def test_a_full_disk_stops_the_run_and_room_lets_it_finish(tiny, tmp_path):
    disk, settings = tmp_path / "disk", {"train.steps": 3, "output.keep": 1}
    disk.mkdir()
    call_or_skip("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk)
    try:
        run = disk / "run"
        config = stateful_config(tiny(), tmp_path, {**settings, "output.dir": str(run)})
        train_on(2, stateful_config(tiny(), tmp_path / "unbroken", settings))
        on_ranks(2, train_until, config, 1)
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 300_000))
        with Job(tmp_path, 2, train_each, config) as job:
            assert job.statuses() == [2, 2]
            assert job.output.count("Step 2 was not saved") == job.output.count("No space left") == 1
        assert names(run) == ["step-000001"]
        archive.verify(archive.checkpoint_path(run, 1))
        (disk / "filler").unlink()
        train_on(2, config)
        assert_same_run(run, tmp_path / "unbroken/run")
    finally:
        call("umount", "--lazy", disk)


def idle_on_own_node(nodes, folder):
    rank = int(os.environ["RANK"])
    assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{nodes[rank]}", os.O_RDONLY), 0) == 0
    os.environ.update(
        MASTER_ADDR="192.0.2.1", GLOO_SOCKET_IFNAME="wire", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"
    )
    with supervised(Config()) as supervisor:
        supervisor.should_stop()
        (folder / f"running-{rank}").touch()
        time.sleep(300)


def test_a_pulled_cable_ends_both_nodes(tmp_path):
    nodes = [f"shardline-{os.getpid()}-{number}" for number in (1, 2)]
    with ExitStack() as stack:
        for node in nodes:
            call_or_skip("ip", "netns", "add", node)
            stack.callback(call, "ip", "netns", "delete", node)
        peer = ["peer", "name", "wire", "netns", nodes[1]]
        call_or_skip("ip", "-n", nodes[0], "link", "add", "wire", "type", "veth", *peer)
        for number, node in enumerate(nodes, 1):
            call("ip", "-n", node, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            for device in ("lo", "wire"):
                call("ip", "-n", node, "link", "set", device, "up")
        with Job(tmp_path, 2, idle_on_own_node, nodes, tmp_path) as job:
            job.wait_for(lambda: len(list(tmp_path.glob("running-*"))) == 2)
            call("ip", "-n", nodes[1], "link", "set", "wire", "down")
            assert job.statuses(timeout=30) == [1, 1]
            assert job.output.count("Rank 1 died") == job.output.count("Rank 0 died") == 1
