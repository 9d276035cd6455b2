"""Stopping, resuming and the run folder's rules, through the whole trainer."""

import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardline import trainer
from shardline.checkpoint import archive
from shardline.checkpoint.folder import RunFolder
from shardline.config.load import load_config
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.runtime.supervisor import supervised
from support.jobs import Job, alive, until
from support.ranks import CONTEXT, free_port, on_ranks
from support.runs import read_metrics, train_each, train_on
from support.survival import (
    assert_same_run,
    names,
    saved_tensors,
    stateful_config,
    train_disturbed,
    train_until,
)
from support.sweeps import in_sweep


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train_on(2, stateful_config(tiny(), folder, {"output.keep": 6}))
    return folder / "run"


@pytest.fixture
def configure(tiny, tmp_path):
    return lambda overrides=None: stateful_config(tiny(), tmp_path, overrides)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def copy_until(unbroken, run, step):
    shutil.copytree(unbroken, run, ignore=shutil.ignore_patterns("model"))
    for later in range(step + 1, 7):
        shutil.rmtree(archive.checkpoint_path(run, later))


def contents(folder):
    return {
        file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != "run.lock"
    }


def refusals(*configs):
    """Each config's exit status and message."""
    outcomes = []
    for config in configs:
        with pytest.raises(UserError) as caught:
            trainer.train(config)
        outcomes.append((caught.value.code, str(caught.value)))
    return outcomes


def finish(folder, size, *configs):
    with Job(folder, size, train_each, *configs) as job:
        assert job.statuses() == [0] * size
        return job.output


def stop_three_times(config):
    for step in (2, 3, 5):
        train_until(config, step)
    trainer.train(config)


def test_a_run_stopped_three_times_equals_an_unbroken_one_and_keeps_one_save(configure, run, unbroken):
    (run / "checkpoints" / "step-notes").mkdir(parents=True)
    on_ranks(2, stop_three_times, configure({"output.keep": 1, "output.save_every": 0}))
    assert_same_run(run, unbroken)
    assert names(run) == ["step-000006", "step-notes"]
    metrics = read_metrics(run)
    assert metrics[2]["actor/ref_kl"] != 0
    for moving in ("actor/lr", "actor/reward_kl_penalty_coeff"):
        assert len({line[moving] for line in metrics}) > 3


def terminated_in(config, step, phase):
    """Rank 1 gets SIGTERM as `phase` of `step` begins. Returns the phases from then on, and the saves."""
    phases = []

    def disturb(run):
        timer = run._job.components.timer

        def noting(name, enter=timer.phase):
            if name == phase or phases:
                phases.append(name)
                if len(phases) == 1 and run.rank == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
            return enter(name)

        timer.phase = noting

    with pytest.raises(SystemExit) as leaving:
        train_disturbed(config, step, disturb)
    assert leaving.value.code == 143
    return set(phases), sorted(archive.saved_steps(Path(config.output.dir)))


def terminated_again_and_again(config):
    assert terminated_in(config, 1, "gen") == ({"gen"}, [])
    assert terminated_in(config, 2, "gen") == ({"gen", "save_checkpoint"}, [1])
    assert terminated_in(config, 2, "ref") == ({"ref"}, [1])
    assert terminated_in(config, 3, "values") == ({"values", "save_checkpoint"}, [1, 2])
    assert terminated_in(config, 3, "update_critic") == ({"update_critic"}, [1, 2])
    assert terminated_in(config, 3, "update_actor")[1] == [1, 2, 3]  # The critic has been updated by then.
    assert terminated_in(config, 4, "testing") == (
        {"testing", "update_weights", "save_checkpoint"},
        [1, 2, 3, 4],
    )
    trainer.train(config)


@pytest.mark.slow
def test_sigterm_drops_whatever_has_changed_no_weights_and_the_run_is_the_same(configure, run, unbroken):
    validation = {"data.validation": str(run.parent / "prompts.jsonl"), "output.validate_every": 2}
    saves = {"output.keep": 6, "output.save_every": 0, "memory.offload": True}
    on_ranks(2, terminated_again_and_again, configure(validation | saves | {"output.validate_first": False}))
    assert_same_run(run, unbroken)
    assert [line["step"] for line in read_metrics(run) if any(key.startswith("val") for key in line)] == [
        2,
        6,
    ]


def hold_store(port):
    _store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    signal.pause()


def lose_the_store_in_step_three(config, port, holder):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")

    def disturb(run):
        dist.barrier()
        if run.rank == 0:
            os.kill(holder, signal.SIGKILL)
        until(lambda: not alive(holder), "the store's end")

    with pytest.raises(SystemExit) as leaving:
        train_disturbed(config, 3, disturb)
    return leaving.value.code


@pytest.mark.parametrize(
    "keys", [{}, in_sweep({"rollout.max_sequences": 1}), {"rollout.carry_over": 0.5}], ids=str
)
def test_sampling_that_finds_the_launchers_store_gone_saves_the_step_before(configure, run, keys):
    holder = CONTEXT.Process(target=hold_store, args=(port := free_port(),), daemon=True)
    holder.start()
    config = configure(keys | {"output.save_every": 0})
    assert on_ranks(2, lose_the_store_in_step_three, config, port, holder.pid) == [128 + signal.SIGHUP] * 2
    assert names(run) == ["step-000002"] and len(read_metrics(run)) == 2 and not (run / "model").exists()


@pytest.mark.slow
def test_a_run_goes_from_two_ranks_to_four_with_ulysses_to_one(configure, run, unbroken):
    copy_until(unbroken, run, 2)
    on_ranks(4, train_until, configure({"parallel.sequence": 2}), 4)
    train_on(1, configure({"memory.offload": True}))
    assert_same_run(run, unbroken, 1e-4)


def plant(make, run):
    """Puts something where rank 1 will write its part of step 4."""
    if run.rank == 1:
        folder = Path(run.config.output.dir) / "checkpoints" / "step-000004.partial"
        folder.mkdir()
        make(folder / "__1_0.distcp")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_and_loses_no_earlier_checkpoint(configure, run, unbroken, tmp_path):
    copy_until(unbroken, run, 3)
    before, config = contents(run / "checkpoints"), configure({"output.keep": 1})
    with Job(
        tmp_path, 2, train_disturbed, config, 4, partial(plant, partial(os.symlink, "/dev/full"))
    ) as job:
        assert job.statuses() == [2, 2]
        assert job.output.count("Step 4 was not saved") == job.output.count("No space left on device") == 1
        assert "Traceback" not in job.output
    assert contents(run / "checkpoints") == before


@pytest.mark.slow
def test_training_goes_on_during_a_save_and_a_kill_then_loses_nothing(configure, run, unbroken, tmp_path):
    copy_until(unbroken, run, 3)
    config = configure({"output.keep": 1})
    with Job(tmp_path, 2, train_disturbed, config, 4, partial(plant, os.mkfifo)) as job:  # blocks the writer
        job.wait_for(lambda: (run / "checkpoints/step-000004.partial/__0_0.distcp").exists())
        job.wait_for((run / "samples" / "step-000005.jsonl").exists)
        children = job.children()
        job.ranks[1].kill()
        assert job.statuses(timeout=30) == [1, -9]
        until(lambda: not any(map(alive, children)), "the reward workers to end", 30)
    assert names(run)[-2:] == ["step-000003", "step-000004.partial"]
    assert "Resuming after step 3" in finish(tmp_path, 2, config)
    assert_same_run(run, unbroken)
    assert names(run) == ["step-000006"]


def explode(*_, **__):
    raise RuntimeError("the first cause")


def break_phase(phase, run):
    if run.rank == 1:
        owner, name = {
            "gen": (run.engine.backend, "run"),
            "update_actor": (run.actor.sharded, "backward"),
            "save_checkpoint": (archive.Writer, "write_data"),
        }[phase]
        setattr(owner, name, explode)


@pytest.mark.parametrize("phase", [in_sweep("gen"), "update_actor", "save_checkpoint"])
def test_an_error_in_any_phase_on_one_rank_ends_the_job(configure, tmp_path, phase):
    with Job(tmp_path, 2, train_disturbed, configure(), 1, partial(break_phase, phase)) as job:
        assert job.statuses() == [1, 1]
        assert job.output.count("shardline:") == job.output.count("RuntimeError: the first cause") == 1
        assert f"failed in {phase}" in job.output


def test_any_flipped_cut_or_missing_file_is_named(unbroken, tmp_path):
    folder = shutil.copytree(archive.checkpoint_path(unbroken, 1), tmp_path / "step")
    files, draw = contents(folder), random.Random(0)
    assert {".metadata", "state.json", "__1_0.distcp", "config.json"} < {file.name for file in files}
    for file, whole in files.items():
        at = draw.randrange(len(whole) - 1)
        for content in (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole[:at], b"", None):
            file.unlink() if content is None else file.write_bytes(content)
            with pytest.raises(archive.Damaged, match=None if file.name == "SHA256SUMS" else file.name):
                archive.read_state(folder)
                for rank in range(3):
                    archive.verify(folder, rank, 3)
        file.write_bytes(whole)
    archive.verify(folder)


def test_a_damaged_checkpoint_is_passed_over_and_kept(configure, run, unbroken, tmp_path):
    copy_until(unbroken, run, 6)
    os.truncate(run / "checkpoints/step-000006/state.json", 10)
    os.truncate(run / "checkpoints/step-000005/__1_0.distcp", 1000)
    output = finish(tmp_path, 2, configure())
    assert output.count("step-000005 is damaged: __1_0.distcp") == 1 and "step-000006 is damaged" in output
    assert "Resuming after step 4" in output
    assert_same_run(run, unbroken)
    assert names(run) == ["step-000005", "step-000005.damaged", "step-000006", "step-000006.damaged"]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_metadata_that_would_run_code_is_refused_even_with_good_checksums(configure, run, unbroken, tmp_path):
    copy_until(unbroken, run, 1)
    folder = archive.checkpoint_path(run, 1)
    state = archive.read_state(folder)
    (folder / ".metadata").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    (folder / "SHA256SUMS").unlink()
    archive.seal(folder, state, {})
    before = contents(run / "checkpoints"), read_metrics(run)
    [[(_, message)]] = on_ranks(1, refusals, configure())
    assert "No checkpoint can be resumed" in message and "posix.mkdir" in message
    assert not (tmp_path / "ran").exists()
    assert (contents(run / "checkpoints"), read_metrics(run)) == before


def test_a_newer_format_is_refused_and_not_taken_for_damage(configure, run, unbroken):
    copy_until(unbroken, run, 2)
    file = run / "checkpoints/step-000002/state.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "format": 99}))
    [[(_, message)]] = on_ranks(1, refusals, configure())
    assert "has format 99" in message and names(run) == ["step-000001", "step-000002"]


def test_other_tools_read_a_checkpoint(unbroken, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    folder = archive.checkpoint_path(unbroken, 6)
    dcp_to_torch_save(folder, tmp_path / "all.pt")
    torch.testing.assert_close(torch.load(tmp_path / "all.pt"), saved_tensors(folder), rtol=0, atol=0)
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)


def test_another_model_or_data_is_refused_and_nothing_is_touched(configure, run, unbroken, tiny, tmp_path):
    copy_until(unbroken, run, 4)
    (tmp_path / "other.txt").write_text("".join(f"prompt {number}\n" for number in range(8)))
    retrained = shutil.copytree(tiny(), tmp_path / "retrained")
    shutil.copy(unbroken / "model/model.safetensors", retrained)
    cases = {
        "another actor model": {"model.path": str(retrained), "actor.lr": 0.5},
        "another critic model": {"critic.path": tiny(num_hidden_layers=1)},
        "another set of prompts": {"data.train": str(tmp_path / "other.txt")},
        "data.format": {"data.format": "so {prompt}"},
        "past train.steps (3)": {"train.steps": 3},
    }
    before = contents(run)
    for outcomes in on_ranks(2, refusals, *map(configure, cases.values())):
        for expected, (status, message) in zip(cases, outcomes, strict=True):
            assert status == 2 and expected in message
        assert "actor.lr: 0.001 -> 0.5" in outcomes[0][1]
    assert contents(run) == before


def test_a_moved_model_and_more_steps_go_on_and_the_changes_are_listed(
    configure, run, unbroken, tiny, tmp_path
):
    shutil.copytree(unbroken, run)
    moved = str(shutil.copytree(tiny(), tmp_path / "moved"))
    config = configure({"model.path": moved, "train.steps": 7, "kl.target": 0.1})
    output = finish(tmp_path, 1, config, config)  # the second finds nothing left to do
    assert "train.steps: 6 -> 7" in output and "kl.target: 0.005 -> 0.1" in output and "model.path:" in output
    assert read_metrics(run)[:6] == read_metrics(unbroken) and len(read_metrics(run)) == 7
    assert (
        contents(run / "model")[run / "model/model.safetensors"]
        != (unbroken / "model/model.safetensors").read_bytes()
    )
    assert load_config(str(run / "config.yaml"), []) == config


def linger(run):
    (Path(run.config.output.dir) / "lingering").touch()
    time.sleep(300)


def test_a_second_live_run_is_refused_and_a_dead_one_holds_no_lock(configure, run, tmp_path):
    first = configure({"output.save_every": 0})
    with Job(tmp_path, 1, train_disturbed, first, 2, linger) as job:
        job.wait_for((run / "lingering").exists)
        [[(_, message)]] = on_ranks(1, refusals, first)
        assert f"in use by another run (process {job.ranks[0].pid} " in message
    # It left no checkpoint, so other data is welcome, and its own files are kept.
    before = read_metrics(run)
    finish(tmp_path, 1, configure({"data.format": "so {prompt}", "train.steps": 3}))
    assert read_metrics(run / "earlier") == before and len(before) == 1
    assert load_config(str(run / "earlier/config.yaml"), []) == first
    assert len(read_metrics(run)) == 3


def test_a_folder_that_is_not_the_run_s_to_write_is_refused(configure, run, tiny, tmp_path):
    shutil.copytree(tiny(), run / "model")
    (tmp_path / "file").touch()
    cases = {
        "is no run folder, yet holds model": {},
        "overwrite its own start": {"model.path": str(run / "model")},
        "Cannot write the run folder": {"output.dir": str(tmp_path / "file" / "run")},
    }
    [outcomes] = on_ranks(1, refusals, *map(configure, cases.values()))
    for expected, (_, message) in zip(cases, outcomes, strict=True):
        assert expected in message
    assert os.listdir(run) == ["model"]


def refusal_in_own_folder(folders, config):
    os.chdir(folders[int(os.environ["RANK"])])
    return refusals(config)[0][1]


def claim_with_own_data(config):
    with pytest.raises(UserError) as caught, supervised(config) as supervisor:
        RunFolder(
            config,
            Mesh(config.parallel, supervisor.heartbeat),
            SimpleNamespace(fingerprint=f"rows of rank {dist.get_rank()}"),
            {},
        )
    return str(caught.value)


@pytest.mark.slow
def test_nodes_that_share_no_folder_or_differ_in_data_are_refused(configure, tmp_path):
    nodes = [tmp_path / "a", tmp_path / "b"]
    for node in nodes:
        node.mkdir()
    for message in on_ranks(2, refusal_in_own_folder, nodes, configure({"output.dir": "run"})):
        assert "all nodes share" in message
    for message in on_ranks(2, claim_with_own_data, configure()):
        assert "the same data" in message


def test_a_halted_run_goes_on_only_with_changed_settings(configure, run, unbroken, tmp_path):
    kls = [line["actor/ref_kl"] for line in read_metrics(unbroken)]
    last = next(step for step in range(4, 7) if kls[step - 1] > max(kls[: step - 1]))
    halting = {"kl.halt": (kls[last - 1] + max(kls[: last - 1])) / 2, "output.keep": 1}
    restarts = [configure(halting), configure({**halting, "train.steps": 9, "output.samples": 1})]
    [outcomes] = on_ranks(1, refusals, configure(halting), *restarts)
    assert [status for status, _ in outcomes] == [3, 3, 3]
    assert all("above kl.halt" in message for _, message in outcomes)
    assert all("have not changed" in message for _, message in outcomes[1:])
    assert names(run) == [f"step-{last - 2:06}", f"step-{last:06}"]
    troubled, copy = read_metrics(run), shutil.copytree(run, tmp_path / "copy")
    assert len(troubled) == last

    raised = configure({**halting, "kl.halt": 100, "output.dir": str(copy)})
    output = finish(tmp_path, 1, raised, configure({"kl.halt": 100, "actor.lr": 1e-5}))
    assert output.index(f"Resuming after step {last}") < output.index(f"Resuming after step {last - 2}")
    assert_same_run(copy, unbroken, 1e-4)
    assert read_metrics(run / f"checkpoints/step-{last:06}.abandoned") == troubled
    assert read_metrics(run)[: last - 2] == troubled[: last - 2]
    assert read_metrics(run)[last - 2]["actor/lr"] <= 1e-5
