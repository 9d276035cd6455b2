"""Starting again with --restart, and running a command that has nothing left to train."""

import json
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import shardline
from shardline.checkpoint.restart import Launch, move_run_aside
from shardline.cli import main
from shardline.config.load import from_source
from shardline.errors import UserError
from shardline.lifecycle import startup
from support.jobs import Job, launched, until
from support.ranks import free_port, on_ranks
from support.runs import read_metrics, read_samples, tiny_config, train_on

QUICK = {"algorithm.advantage": "grpo", "kl.coef": 0, "train.steps": 2, "output.save_every": 1}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def run_folders(parent):
    return sorted(path.name for path in Path(parent).glob("run*"))


@pytest.fixture(scope="module")
def finished_run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train_on(1, tiny_config(tiny(), folder, QUICK))
    return folder / "run"


@pytest.fixture
def config(tiny, finished_run, tmp_path):
    """The config of a finished run in `tmp_path`/run. Its file is `tmp_path`/config.yaml."""
    shutil.copytree(finished_run, tmp_path / "run")
    return tiny_config(tiny(), tmp_path, QUICK)


def with_steps(config, steps):
    return replace(config, train=replace(config.train, steps=steps))


def rerun_finished(config, folder):
    def refuse(*_, **__):
        raise AssertionError("A model was loaded.")

    run = folder / "run"
    before = contents(run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "load_models", refuse)
        result = shardline.train(config, lambda solution_str: 1.0)
        main(["--config", str(folder / "config.yaml")])
    assert result == shardline.Result(run / "model", run, read_metrics(run)[-1])
    assert contents(run) == before

    with shardline.Run(config) as own_run:  # A user's loop still gets its models.
        assert list(own_run.steps()) == []
        assert own_run.actor.sharded
    assert own_run.result == result

    shutil.rmtree(run / "model")
    assert (shardline.train(config).model / "model.safetensors").exists()
    logging.getLogger("shardline").info("Now further.")
    assert shardline.train(with_steps(config, 3)).metrics["step"] == 3


def test_a_finished_run_says_so_without_loading_a_model(config, tmp_path):
    with Job(tmp_path, 1, rerun_finished, config, tmp_path) as job:
        assert job.statuses() == [0]
        finished, further = job.output.split("Now further.")
    assert finished.count("This run is already finished") == finished.count("add --restart") == 4
    assert "Finished after" not in finished
    assert "Finished after step 3" in further and "already" not in further


def restart_twice(folder):
    main(["--restart", "--config", str(folder / "config.yaml"), "data.format=say {prompt}"])
    main(["--config", str(folder / "run/config.yaml"), "--restart", "train.steps=1"])


def test_restart_keeps_every_old_run_and_is_not_saved(config, tmp_path):
    run = tmp_path / "run"
    (run / "notes.txt").write_text("mine")
    before = contents(run)
    on_ranks(2, restart_twice, tmp_path)
    assert run_folders(tmp_path) == ["run", "run.earlier", "run.earlier-2"]
    assert contents(tmp_path / "run.earlier") == before
    assert [line["step"] for line in read_metrics(tmp_path / "run.earlier-2")] == [1, 2]
    assert [line["step"] for line in read_metrics(run)] == [1]
    saved_settings = json.loads((run / "checkpoints/step-000001/state.json").read_text())["config"]
    assert not any("restart" in key for key in saved_settings)
    assert shardline.load_config(run / "config.yaml").data.format == "say {prompt}"


def refused_restarts(config, folder):
    run = folder / "run"
    file = str(folder / "config.yaml")
    shutil.copy(folder / "prompts.jsonl", run / "prompts.jsonl")
    shutil.copy(file, run / "mine.yaml")
    (folder / "link").symlink_to(run / "model")
    (folder / "other/model").mkdir(parents=True)
    before = contents(run)

    def assert_refused(message, *arguments):
        with pytest.raises(UserError, match=message):
            shardline.train(shardline.load_config(*arguments), restart=True)
        assert contents(run) == before and run_folders(folder) == ["run"]

    assert_refused("unknown key", file, ["actor.rl=1"])
    assert_refused("missing.jsonl", file, ["data.train=missing.jsonl"])
    assert_refused("no function", file, ["reward.function=support.runs:missing"])
    assert_refused("its own starting point", file, [f"model.path={run}/model"])
    assert_refused("its own starting point", file, [f"model.path={folder}/link"])
    assert_refused(
        r"prompts.jsonl \(data.train\), which lies inside", file, [f"data.train={run}/prompts.jsonl"]
    )
    assert_refused("is no run folder", file, [f"output.dir={folder}/other"])
    os.chdir(run)
    assert_refused("holds the working directory", file)
    os.chdir(folder)
    with pytest.raises(UserError, match="must be True or False"):
        shardline.train(config, restart="false")
    assert_refused(r"mine.yaml \(a config file\), which lies inside", run / "mine.yaml")
    (run / "mine.yaml").unlink()
    with shardline.Run(config), pytest.raises(UserError, match="in use by a run of this process"):
        shardline.train(config, restart=True)
    assert run_folders(folder) == ["run"]


def test_a_refused_restart_moves_nothing(config, tmp_path):
    on_ranks(1, refused_restarts, config, tmp_path)


@pytest.mark.parametrize("name", ["ppo", "grpo", "gsm8k", "auto"])
def test_a_run_folder_may_have_the_name_of_a_built_in_choice(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir()
    Path(name, "run.lock").touch()
    settings = ["model.path=m", "data.train=d.jsonl", "algorithm.advantage=grpo", "reward.function=gsm8k"]
    settings += ["rollout.samples_per_prompt=2", f"output.dir={name}"]
    for file_setting in (
        f"reward.function={name}/reward.py:score",
        f"agent.tools=[{name}/tools.yaml]",
        f"data.template={name}/chat.jinja",
    ):
        with pytest.raises(UserError, match="which lies inside"):
            move_run_aside(from_source([], {}, [*settings, file_setting]))
    move_run_aside(from_source([], {}, settings))
    assert Path(f"{name}.earlier/run.lock").exists()


def restart_with(config, environment):
    os.environ.update(environment)
    shardline.train(config, restart=True)


def test_the_folder_of_a_live_run_is_not_moved(config, tmp_path):
    from shardline.checkpoint.lock import RunLock

    lock = RunLock(tmp_path / "run")
    lock.acquire()
    with Job(tmp_path, 1, restart_with, config, {}) as job:
        assert job.statuses() == [2]
        assert "in use by another run" in job.output
    lock.release()
    assert run_folders(tmp_path) == ["run"]


def test_a_requeued_job_restarts_only_once(config, tmp_path):
    run = tmp_path / "run"
    job = {"SLURM_JOB_ID": "7"}
    # The job's first start was preempted before it had moved anything.
    on_ranks(1, restart_with, with_steps(config, 1), job | {"SLURM_RESTART_COUNT": "1"})
    [first_step] = read_metrics(run)
    on_ranks(1, restart_with, config, job | {"SLURM_RESTART_COUNT": "2"})
    assert run_folders(tmp_path) == ["run", "run.earlier"]
    assert read_metrics(run)[0] == first_step
    assert read_samples(run) == read_samples(tmp_path / "run.earlier")


@pytest.mark.parametrize(
    ("earlier", "now", "continues"),
    [
        (Launch("a"), Launch("b"), False),
        (Launch("a", ["agent 1"]), Launch("b", ["agent 1"]), True),
        (Launch("a", ["agent 1"]), Launch("b", ["late agent", "agent 1"]), True),
        (Launch("a", ["agent 1"]), Launch("b", ["agent 2"]), False),
        (Launch("a", ["agent 1"]), Launch("a", ["agent 1"]), False),  # A script restarts twice.
        (Launch("a", ["agent 1"], "7", 0), Launch("b", ["agent 2"], "7", 1), True),
        (Launch("a", ["agent 1"], "7", 0), Launch("b", ["agent 2"], "7", 0), False),  # An interactive job.
        (Launch("a", [], "7", 0), Launch("b", [], "8", 1), False),
    ],
)
def test_which_starts_belong_to_one_launch(earlier, now, continues):
    assert now.continues(earlier) is continues


def test_verls_way_to_start_again_works_with_restart(config, tmp_path):
    overrides = ["trainer.resume_mode=disable", f"trainer.default_local_dir={tmp_path / 'run'}"]
    with pytest.raises(UserError, match="add --restart"):
        from_source(None, {}, overrides)
    assert from_source(None, {}, overrides, restart=True).output.dir == str(tmp_path / "run")
    with pytest.raises(UserError, match="not a setting: add --restart"):
        shardline.load_config(None, ["restart=true"])


@pytest.mark.sweep
@pytest.mark.parametrize("split", [False, True], ids=["sft", "split"])
def test_other_kinds_of_run_restart_through_a_link(tiny, finished_run, tmp_path, split):
    shutil.copytree(finished_run, tmp_path / "run_on_disk")
    (tmp_path / "run").symlink_to(tmp_path / "run_on_disk")
    (tmp_path / "texts.jsonl").write_text('{"text": "good day"}\n' * 8)
    settings = {"train.method": "sft", "data.train": str(tmp_path / "texts.jsonl")}
    if split:
        settings = {"rollout.ranks": 1, "rollout.lag": 1, "data.format": "say {prompt}"}
    config = tiny_config(tiny(), tmp_path, QUICK | settings)
    for expected in ("Finished after step 2", "This run is already finished"):
        with Job(tmp_path, 2, restart_with, config, {"SHARDLINE_LAUNCH_ID": "one"}) as job:
            assert job.statuses() == [0, 0]
            assert expected in job.output
    assert run_folders(tmp_path) == ["run", "run_on_disk", "run_on_disk.earlier"]
    assert contents(tmp_path / "run_on_disk.earlier") == contents(finished_run)


SCRIPT = """
import os, sys, time
from pathlib import Path

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and sys.argv[1] == "head":
    sys.exit(1)  # The first attempt ends before it has moved anything.

import shardline

def wait_for_second_node(step, metrics):
    if step == 2 and os.environ["WORLD_SIZE"] == "1":
        while not Path("run/checkpoints/step-000001").exists():
            time.sleep(0.1)
        Path("waiting").touch()
        time.sleep(600)

shardline.train("config.yaml", callbacks=[wait_for_second_node], restart=True)
"""


@pytest.mark.sweep
def test_torchrun_restarts_the_run_once_despite_a_failed_attempt_and_a_late_node(config, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    before = contents(tmp_path / "run")
    torchrun = ["torchrun", "--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=same"]
    torchrun += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    head = [*torchrun, "--rdzv-conf=is_host=true,last_call_timeout=1", "script.py", "head"]
    late = [*torchrun, "--rdzv-conf=is_host=false,last_call_timeout=1", "script.py", "late"]
    # launch/multi_node.sh sets the first of these too, or no node could join late.
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 1}
    with launched(head, tmp_path / "log", **environment) as first_node:
        until((tmp_path / "waiting").exists, "the first node to train", 400)
        first_step = read_metrics(tmp_path / "run")[0]
        with launched(late, tmp_path / "log", **environment) as second_node:
            assert [first_node.wait(400), second_node.wait(60)] == [0, 0]
    assert run_folders(tmp_path) == ["run", "run.earlier"]
    assert contents(tmp_path / "run.earlier") == before
    assert read_metrics(tmp_path / "run")[0] == first_step
    assert len(json.loads((tmp_path / "run/launch.json").read_text())["launchers"]) == 2
