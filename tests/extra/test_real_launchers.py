"""Real torchrun, and a real two-node Slurm cluster that the test starts on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import psutil
import pytest

from support.jobs import ROOT, alive, gated, launched, shell_environment, until
from support.ranks import free_port
from support.runs import train_on
from support.survival import assert_same_run, names, stateful_config

pytestmark = pytest.mark.timeout(1500)
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    # The same reward function gives the metrics the same names. It watches another folder, so it never waits.
    settings = gated(folder / "unused") | {"output.dir": str(folder / "run")}
    train_on(2, stateful_config(tiny(), folder, settings))
    return folder / "run"


@pytest.fixture
def run(tiny, tmp_path):
    """The run folder of tmp_path/config.yaml, which waits at its gate in step 3."""
    run = tmp_path / "run with spaces"
    stateful_config(tiny(), tmp_path, {**gated(run), "output.save_every": 2})
    return run


def at_gate(run, *launchers):
    until(lambda: (run / "waiting").exists() or any(p.poll() is not None for p in launchers), "step 3", 600)
    until((run / "checkpoints/step-000002").exists, "the save of step 2", 30)


def family(launcher):
    return [process.pid for process in psutil.Process(launcher.pid).children(True)]


def noticed(log):
    """Ranks that are still sampling may have stopped before they announce it."""
    return any(words in log.read_text() for words in ("Asked to stop", "Stopped after"))


def test_torchrun_saves_on_sigterm_and_its_ranks_do_not_outlive_it(run, tmp_path):
    command = [*TORCHRUN, ROOT / "train.py", "--config", "config.yaml", "output.save_every=0"]
    with launched(command, log := tmp_path / "log") as torchrun:
        until((run / "waiting").exists, "step 3", 600)
        members = family(torchrun)
        torchrun.terminate()
        until(lambda: noticed(log), "the signal to arrive")
        (run / "open").touch()
        torchrun.wait(300)
        assert names(run) == ["step-000002"] and "Stopped after step 2" in log.read_text()
        until(lambda: not any(map(alive, members)), "all processes to end", 30)

    for file in ("open", "waiting"):
        (run / file).unlink()
    with launched(command, log := tmp_path / "second-log") as torchrun:
        until((run / "waiting").exists, "step 3 again", 600)
        members = family(torchrun)
        torchrun.kill()
        until(lambda: noticed(log), "the ranks to notice")
        (run / "open").touch()
        until(lambda: not any(map(alive, members)), "all processes to end", 30)
        assert "Stopped after step 2" in log.read_text() and "torchrun died" not in log.read_text()


def test_torchrun_restarts_a_killed_rank_and_the_run_goes_on(run, unbroken, tmp_path):
    command = [*TORCHRUN, "--max-restarts=1", "-m", "shardline", "--config", "config.yaml"]
    with launched(command, tmp_path / "log") as torchrun:
        at_gate(run, torchrun)
        members = family(torchrun)
        next(p for p in psutil.Process(torchrun.pid).children() if p.environ().get("RANK") == "1").kill()
        until(lambda: not any(map(alive, members)), "all processes to end", 30)
        assert names(run) == ["step-000002"]  # torchrun's SIGTERM to the survivor made no save
        (run / "open").touch()
        assert torchrun.wait(600) == 0
    assert (tmp_path / "log").read_text().count("Rank 1 died") == 1
    assert_same_run(run, unbroken)


def test_two_agents_match_one_even_after_a_restart(run, unbroken, tmp_path):
    settings = {
        "NNODES": 2,
        "HEAD_ADDR": "localhost",
        "NODE_ADDR": "127.0.0.1",
        "PORT": free_port(),
        "NPROC_PER_NODE": 1,
    }
    command = [ROOT / "launch/multi_node.sh", "--config", "config.yaml"]
    with ExitStack() as stack:
        agents = [stack.enter_context(launched(command, tmp_path / f"log-{n}", **settings)) for n in (0, 1)]
        at_gate(run, *agents)
        members = family(agents[0]) + family(agents[1])
        psutil.Process(agents[1].pid).children()[0].kill()
        until(lambda: not any(map(alive, members)), "the other node's rank to end", 30)
        (run / "open").touch()
        assert [agent.wait(600) for agent in agents] == [0, 0]
    assert_same_run(run, unbroken)


SLURM_CONF = """\
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
ReturnToService=2
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a Slurm command against our own cluster, and returns what it prints."""
    daemons = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("slurmctld", "slurmd")]
    if not all(daemons):
        pytest.skip("needs slurmctld, slurmd and slurm-client")
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().split(".")[0]
    conf, ports = folder / "slurm.conf", [free_port() for _ in range(3)]
    conf.write_text(SLURM_CONF.format(host=host, ports=ports, user=getpass.getuser(), folder=folder))
    for name in ("state", "node1", "node2"):
        (folder / name).mkdir()

    def call(*command, cwd=folder, **extra):
        environment = shell_environment(SLURM_CONF=conf, **extra)
        return subprocess.check_output(list(map(str, command)), cwd=cwd, env=environment, text=True).strip()

    with ExitStack() as stack:
        for command in ([daemons[0]], [daemons[1], "-N", "node1"], [daemons[1], "-N", "node2"]):
            stack.enter_context(launched([*command, "-D"], folder / f"{len(command)}.log", SLURM_CONF=conf))
        until(lambda: time.sleep(1) or call("sinfo", "-h", "-o", "%D %t") == "2 idle", "the nodes", 120)
        yield call
        call("scancel", "--partition=main")
        until(lambda: time.sleep(1) or not call("squeue", "-h"), "the jobs to end", 120)


@pytest.mark.parametrize(
    ("wrapper", "ranks_per_node"), [("multi", 1), pytest.param("one", 2, marks=pytest.mark.sweep)]
)
def test_a_slurm_job_saves_before_its_time_limit_and_is_requeued(
    slurm, run, unbroken, tmp_path, wrapper, ranks_per_node
):
    job = slurm(
        *(
            "sbatch",
            "--parsable",
            "--gres=none",
            "--output=log",
            ROOT / f"launch/slurm_{wrapper}_node.sbatch",
        ),
        *("--config", "config.yaml", "output.dir=run with spaces"),
        cwd=tmp_path,
        NPROC_PER_NODE=ranks_per_node,
        PORT=free_port(),
    )

    def ends_or(condition):
        def ready():
            time.sleep(1)
            return condition() or not slurm("squeue", "-h", "-j", job)

        until(ready, "the job", 600)

    ends_or((run / "waiting").exists)
    assert (run / "waiting").exists(), (tmp_path / "log").read_text()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=14")  # so near that Slurm sends its warning
    ends_or((tmp_path / f".shardline-stop-{job}").exists)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=600")
    time.sleep(40 if wrapper == "multi" else 0)  # longer than torchrun would wait after a signal
    (run / "open").touch()
    ends_or(lambda: False)

    output, state = (tmp_path / "log").read_text(), slurm("scontrol", "show", "job", job)
    assert "JobState=COMPLETED" in state and "Restarts=1" in state, state + output
    assert "Stopped after step 3" in output and "Resuming after step 3" in output
    assert_same_run(run, unbroken)
