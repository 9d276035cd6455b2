"""Failures, stalls and signals on real ranks, with no model."""

import ctypes
import itertools
import logging
import os
import signal
import subprocess
import threading
import time
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardline.config.schema import Config, ParallelConfig
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.runtime import supervisor as supervisor_module
from shardline.runtime import watchdog
from shardline.runtime.agreement import run_on_all_ranks
from shardline.runtime.supervisor import supervised
from support.jobs import Job, alive, until
from support.ranks import on_ranks

KILLED = -signal.SIGKILL


def loop(folder, culprit=None, trouble=None, timeout=600.0, can_save=True):
    """Runs steps until it is stopped. In the third step, the rank `culprit` calls `trouble`."""
    watchdog.GRACE = 3.0
    watchdog.PATIENCE = 8.0
    with supervised(Config(parallel=ParallelConfig(timeout=timeout))) as supervisor:
        mesh = Mesh(ParallelConfig(), supervisor.heartbeat)
        child = subprocess.Popen(["sleep", "300"]) if trouble else None
        (folder / f"child-{mesh.rank}").write_text(str(child and child.pid))
        supervisor.interruptible = not can_save
        for step in itertools.count(1):
            mesh.heartbeat.enter_phase("gen")
            if step == 3:
                (folder / "running").touch()
                if mesh.rank == culprit:
                    mesh.heartbeat.enter_phase("reward")
                    trouble(mesh.heartbeat)
            time.sleep(0.02)
            if supervisor.should_stop():
                (folder / f"saved-{mesh.rank}").write_text(str(step))
                supervisor.leave(step, None)


def divide(_):
    return 1 / 0


def refuse(_):
    raise UserError("row 7 has no answer")


def fail_in_background(heartbeat):
    heartbeat.failure = UserError("the disk is full"), "save_checkpoint"
    time.sleep(300)


def doze(_):
    time.sleep(300)


def doze_while_another_thread_gets_the_signals(_):
    """The handler then stays due, just as after a signal that arrives right before the sleep begins."""
    threading.Thread(target=time.sleep, args=(300,), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    print("dozing", flush=True)
    time.sleep(300)


def hold_the_gil(_):
    ctypes.PyDLL(None).sleep(300)


def children_end(folder):
    pids = [int(file.read_text()) for file in folder.glob("child-*")]
    return until(lambda: not any(map(alive, pids)), "the children to end", 30) and len(pids)


@pytest.mark.parametrize(
    ("culprit", "trouble", "status", "cause"),
    [
        (1, divide, 1, "ZeroDivisionError: division by zero"),
        (0, refuse, 2, "row 7 has no answer"),
        (2, fail_in_background, 2, "the disk is full"),
    ],
)
def test_an_error_on_one_rank_ends_all_with_the_cause_once(tmp_path, culprit, trouble, status, cause):
    with Job(tmp_path, 3, loop, tmp_path, culprit, trouble) as job:
        job.wait_for((tmp_path / "running").exists)
        assert job.statuses(timeout=30) == [status] * 3
        assert job.output.count(cause) == 1
        assert job.output.count("Traceback") == (trouble is divide)
        assert ("Rank 1" in job.output and "failed in reward" in job.output) == (trouble is divide)
        assert children_end(tmp_path) == 3


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_of_a_kill_name_it_and_do_not_save(tmp_path, victim):
    with Job(tmp_path, 3, loop, tmp_path) as job:
        job.wait_for((tmp_path / "running").exists)
        job.ranks[victim].kill()
        job.ranks[victim].join()
        job.ranks[1].terminate()  # as torchrun would
        assert job.statuses(timeout=30) == [KILLED if rank == victim else 1 for rank in range(3)]
        assert job.output.count("shardline:") == job.output.count(f"Rank {victim} died") == 1
        assert not list(tmp_path.glob("saved-*"))


def test_a_kill_is_noticed_by_a_rank_that_is_in_no_collective(tmp_path):
    with Job(tmp_path, 2, loop, tmp_path, 0, doze) as job:
        job.wait_for((tmp_path / "running").exists)
        os.killpg(job.ranks[1].pid, signal.SIGKILL)
        assert job.statuses(timeout=30) == [1, KILLED]
        assert children_end(tmp_path) == 2


def test_a_stall_is_reported_with_each_rank_s_phase_and_stack(tmp_path):
    with Job(tmp_path, 3, loop, tmp_path, 2, doze, 5.0) as job:
        assert job.statuses() == [1, 1, 1]
        assert job.output.count("has stalled") == 1
        culprit, others = job.output.split("Rank 2 in reward:")[1].split("Rank 0, 1 in gen:")
        assert "in doze" in culprit and "in should_stop" in others


def orphaned_and_stuck(folder):
    os.environ["TORCHELASTIC_RUN_ID"] = "a run"
    supervisor_module.ORPHAN_SECONDS = 0.5
    parent = os.getppid()
    os.getppid = lambda: 1 if (folder / "running").exists() else parent
    loop(folder, 0, doze)


def test_ranks_that_cannot_save_after_torchruns_death_end_anyway(tmp_path):
    with Job(tmp_path, 2, orphaned_and_stuck, tmp_path) as job:
        assert job.statuses(timeout=60) == [1, 1]
        assert job.output.count("torchrun died") == 1 and not list(tmp_path.glob("saved-*"))


def wait_for_a_busy_rank():
    join_ranks = supervisor_module.join_ranks
    supervisor_module.join_ranks = lambda timeout: join_ranks(timedelta(seconds=10))
    with supervised(Config(parallel=ParallelConfig(timeout=5.0))) as supervisor:
        for _ in range(120 * dist.get_rank()):
            time.sleep(0.1)
            supervisor.heartbeat.beat()
        return run_on_all_ranks(dist.get_rank)


def threads_left_after_a_stop():
    before = set(threading.enumerate())
    monitor = supervisor_module.Supervisor._monitor

    def slow_monitor(*args):
        monitor(*args)
        time.sleep(0.5)  # as on a busy core

    supervisor_module.Supervisor._monitor = slow_monitor
    with pytest.raises(SystemExit), supervised(Config()) as supervisor:
        os.kill(os.getpid(), signal.SIGUSR1)
        until(supervisor.should_stop, "the signal")
        supervisor.leave(1, None)
    return [thread.name for thread in set(threading.enumerate()) - before]


def test_no_thread_outlives_a_run():
    assert on_ranks(1, threads_left_after_a_stop) == [[]]


@pytest.mark.slow
def test_waiting_for_a_rank_that_moves_is_no_stall_and_no_timeout():
    assert on_ranks(2, wait_for_a_busy_rank) == [[0, 1]] * 2


@pytest.mark.slow
def test_a_frozen_rank_0_does_not_hold_the_others(tmp_path):
    with Job(tmp_path, 2, loop, tmp_path, None, None, 5.0) as job:
        job.wait_for((tmp_path / "running").exists)
        os.kill(job.ranks[0].pid, signal.SIGSTOP)
        assert until(lambda: job.ranks[1].exitcode, "rank 1 to end") == 1
        assert job.output.count("rank 0 does not answer") == 1


@pytest.mark.slow
def test_a_rank_that_hangs_holding_the_gil_still_shows_its_stack(tmp_path):
    with Job(tmp_path, 2, loop, tmp_path, 1, hold_the_gil, 5.0) as job:
        assert job.statuses() == [1, 1]
        assert "has stalled" in job.output and "Rank 1 does not answer" in job.output
        assert "in hold_the_gil" in job.output
        os.kill(int((tmp_path / "child-1").read_text()), signal.SIGKILL)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGUSR1, 0)]
)
def test_a_signal_to_one_rank_stops_all_at_the_same_step(tmp_path, number, status):
    with Job(tmp_path, 2, loop, tmp_path) as job:
        job.wait_for((tmp_path / "running").exists)
        os.kill(job.ranks[1].pid, number)
        assert job.statuses() == [status] * 2
        step = (tmp_path / "saved-0").read_text()
        assert (tmp_path / "saved-1").read_text() == step
        assert job.output.count(f"Stopped after step {step},") == 1 and "Traceback" not in job.output


def ask_twice_with_a_signal_in_the_first_vote(number):
    def vote_and_get_a_signal(function):
        votes = run_on_all_ranks(function)
        signal.raise_signal(number)
        return votes

    with supervised(Config()) as supervisor:
        supervisor.interruptible = False
        with mock.patch.object(supervisor_module, "run_on_all_ranks", vote_and_get_a_signal):
            first = supervisor.should_stop()
        return first, supervisor.should_stop(), supervisor.stop_signal


def get_one_ctrl_c_on_each_rank_with_a_vote_between():
    with supervised(Config()) as supervisor:
        supervisor.interruptible = False
        for rank in range(2):
            if dist.get_rank() == rank:
                signal.raise_signal(signal.SIGINT)
            assert supervisor.should_stop()
        return supervisor.stop_signal


def signals_at_awkward_moments():
    outcomes = [ask_twice_with_a_signal_in_the_first_vote(n) for n in (signal.SIGINT, signal.SIGUSR1)]
    return outcomes, get_one_ctrl_c_on_each_rank_with_a_vote_between()


def test_a_signal_during_the_vote_is_kept_and_another_ranks_ctrl_c_is_not_counted():
    for outcomes, last_signal in on_ranks(2, signals_at_awkward_moments):
        assert outcomes == [(False, True, signal.SIGINT), (False, True, signal.SIGUSR1)]
        assert last_signal == signal.SIGINT


@pytest.mark.parametrize("trouble", [doze, doze_while_another_thread_gets_the_signals])
def test_a_second_ctrl_c_leaves_at_once(tmp_path, trouble):
    with Job(tmp_path, 1, loop, tmp_path, 0, trouble) as job:
        job.wait_for((tmp_path / "running").exists)
        job.wait_for(lambda: trouble is doze or "dozing" in job.output)
        os.kill(job.ranks[0].pid, signal.SIGINT)
        job.wait_for(lambda: "Asked to stop" in job.output)
        os.killpg(job.ranks[0].pid, signal.SIGINT)
        assert job.statuses(timeout=30) == [130]
        assert "without saving" in job.output and "Traceback" not in job.output


def test_a_signal_does_not_wait_while_there_is_nothing_to_save(tmp_path):
    with Job(tmp_path, 2, loop, tmp_path, None, None, 600.0, False) as job:
        job.wait_for((tmp_path / "running").exists)
        job.ranks[0].terminate()
        assert job.statuses(timeout=30) == [143, 143]
        assert job.output.count("Stopped by SIGTERM") == 1 and not list(tmp_path.glob("saved-*"))


def raising(config, action=lambda supervisor: None):
    with pytest.raises(UserError) as caught, supervised(config) as supervisor:
        action(supervisor)
    return caught.value.code, str(caught.value)


def several_runs():
    rank, handler = int(os.environ["RANK"]), signal.getsignal(signal.SIGTERM)
    outcomes = [raising(Config(seed=rank)), raising(Config(), lambda s: s.leave(7, "The KL is 9."))]
    version = supervisor_module.__version__
    supervisor_module.__version__ = f"9.{rank}"
    outcomes.append(raising(Config()))
    supervisor_module.__version__ = version
    with supervised(replace(Config(), seed=3)):
        logging.getLogger("shardline.part").warning("said once")
    assert signal.getsignal(signal.SIGTERM) == handler
    total = torch.ones(())
    dist.all_reduce(total)
    os.write(1, f"{outcomes} {int(total)}\n".encode())  # in one piece, or the ranks' lines would mix


def test_a_script_catches_what_all_ranks_raise_and_goes_on(tmp_path):
    with Job(tmp_path, 2, several_runs) as job:
        assert job.statuses() == [0, 0]
        first, second = (line for line in job.output.splitlines() if line.startswith("[("))
        assert first == second and first.endswith("] 2")
        assert "(2, 'All nodes need the same config" in first and "seed: 0 on rank 0, 1 on rank 1" in first
        assert "(3, 'Halted after step 7" in first
        assert 'shardline: "9.0" on rank 0, "9.1" on rank 1' in first
        assert job.output.count("Warning: said once") == job.output.count("shardline: Halted") == 1


def own_group():
    dist.init_process_group("gloo")
    group = dist.group.WORLD
    with supervised(Config()):
        size = dist.get_world_size()
    return size, dist.group.WORLD is group


def test_the_caller_s_process_group_is_used_and_left_alone():
    assert on_ranks(2, own_group) == [(2, True)] * 2


def alone():
    with pytest.raises(ZeroDivisionError), supervised(Config()):
        divide(None)


def test_a_single_rank_gets_its_own_exception():
    on_ranks(1, alone)


def close_for_ever():
    watchdog.PATIENCE = 2.0
    with supervised(Config()) as supervisor:
        supervisor.cleanup.callback(doze)
        divide(None)


def test_a_clean_up_that_hangs_hides_no_cause(tmp_path):
    with Job(tmp_path, 2, close_for_ever) as job:
        assert job.statuses() == [1, 1]
        assert job.output.count("ZeroDivisionError") == 1
