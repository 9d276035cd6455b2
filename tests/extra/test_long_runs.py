"""Twenty kills, two hundred steps, and moves between the large layouts."""

import gc
import random
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from shardline import trainer
from shardline.checkpoint import archive
from shardline.loops import rl
from support.jobs import Job, alive, until
from support.ranks import on_ranks
from support.runs import train_each, train_on
from support.survival import assert_same_run, names, stateful_config, train_until

pytestmark = pytest.mark.timeout(2400)


@pytest.mark.sweep
def test_twenty_kills_change_nothing(tiny, tmp_path):
    settings, draw, run = {"train.steps": 40}, random.Random(0), tmp_path / "run"
    train_on(2, stateful_config(tiny(), tmp_path / "unbroken", settings))
    config = stateful_config(tiny(), tmp_path, settings)
    during_a_save, resumed_at = 0, []

    def text(file):
        return file.read_text() if file.exists() else ""

    for kill in range(20):
        resumed_at.append(max(archive.saved_steps(run), default=0))
        with Job(tmp_path, 2, train_each, config) as job:
            job.wait_for(lambda: f"process {job.ranks[0].pid} " in text(run / "run.lock"))
            if kill % 5:  # else while it loads or resumes
                job.wait_for(lambda: f"step {max(resumed_at[-1] + 1, kill)}/" in job.output)  # noqa: B023
            children = job.children()
            if kill % 5 in (1, 2):
                job.wait_for(lambda: list(run.glob("checkpoints/*.partial/*")))
                time.sleep(draw.uniform(0, 0.02))
            else:
                time.sleep(draw.uniform(0, 0.5))
            victims = draw.choice([[0], [1], [0, 1]])
            for victim in victims:
                job.ranks[victim].kill()
            assert job.statuses(timeout=30) == [-9 if rank in victims else 1 for rank in (0, 1)]
            until(lambda: not any(map(alive, children)), "the reward workers to end", 30)  # noqa: B023
        during_a_save += any(run.glob("checkpoints/*.partial"))
    train_on(2, config)
    print(f"{during_a_save} kills left an unfinished save; resumed at {resumed_at}")
    assert during_a_save >= 3 and len(set(resumed_at)) >= 8
    assert_same_run(run, tmp_path / "unbroken/run")
    assert names(run) == ["step-000039", "step-000040"]


def watch_growth(config):
    readings, step = {}, rl.train_step

    def watched(run, number):
        if number in (51, 201):
            run._job.checkpoints.wait()
            gc.collect()
            objects, process = gc.get_objects(), psutil.Process()
            readings[number] = {
                "tensors": sum(issubclass(type(item), torch.Tensor) for item in objects),
                "objects": len(objects),
                "files": process.num_fds(),
                "threads": process.num_threads(),
                "megabytes": process.memory_info().rss >> 20,
            }
        return step(run, number)

    rl.train_step = watched
    trainer.train(config)
    return readings[51], readings[201]


@pytest.mark.sweep
def test_memory_and_open_files_level_off(tiny, tmp_path):
    settings = {
        "train.steps": 201,
        "train.prompts_per_step": 3,
        "rollout.max_new_tokens": 4,
        "data.validation": str(tmp_path / "prompts.jsonl"),
        "output.validate_every": 10,
        "output.save_every": 5,
    }
    for early, late in on_ranks(2, watch_growth, stateful_config(tiny(), tmp_path, settings), timeout=2300):
        print(early, late)
        slack = {"tensors": 10, "objects": 3000, "files": 1, "threads": 1, "megabytes": 20}
        assert all(late[key] <= early[key] + slack[key] for key in slack), (early, late)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen2", {"parallel.tensor": 2, "parallel.pipeline": 2}), ("qwen3_moe", {"parallel.expert": 2})],
    ids=["tensor and pipeline", "expert"],
)
def test_a_checkpoint_moves_to_plain_fsdp_and_back(tiny, tmp_path, family, layout):
    def configure(overrides=None, folder=tmp_path):
        return stateful_config(tiny(family), folder, {"train.steps": 3, **(overrides or {})})

    train_on(1, configure(folder=tmp_path / "unbroken"))
    on_ranks(4, train_until, configure(layout), 1)
    on_ranks(2, train_until, configure(), 2)
    train_on(4, configure(layout))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken/run", 1e-4)
    exports = [
        load_file(folder / "run/model/model.safetensors") for folder in (tmp_path, tmp_path / "unbroken")
    ]
    torch.testing.assert_close(*exports, rtol=1e-4, atol=1e-4)
