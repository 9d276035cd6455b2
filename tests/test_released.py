"""Today's code against the runs, checkpoints and names of each release. See released/README.md."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import shardline
from shardline.cli import main
from support.jobs import Job
from support.public_names import public_names
from support.runs import read_metrics, read_samples

RELEASED = Path(__file__).parent / "released"
RELEASES = sorted(folder.name for folder in RELEASED.glob("format-*"))
CLOCK_METRICS = ("timing_s/", "perf/", "rollout/idle_share")


def train_in(folder, *runs):
    os.chdir(folder)
    for run in runs:
        shardline.train(f"{run}.yaml")


def assert_same_samples(run, released_run):
    for samples, released_samples in zip(read_samples(run), read_samples(released_run), strict=True):
        for sample, released_sample in zip(samples, released_samples, strict=True):
            assert {key: sample[key] for key in released_sample} == released_sample


def assert_same_metrics(run, released_run, check_speed_names):
    """Speeds are never compared. Which of them a run logs depends on its layout."""
    for metrics, released_metrics in zip(read_metrics(run), read_metrics(released_run), strict=True):
        for name, expected in released_metrics.items():
            place = f"{name} in step {metrics['step']} of {run.name}"
            if name.startswith(CLOCK_METRICS):
                assert name in metrics or not check_speed_names, place
                continue
            tolerance = 1e-6 if name.endswith(("loss", "grad_norm")) else 1e-4
            assert metrics[name] == pytest.approx(expected, abs=tolerance, rel=tolerance), place


def assert_same_run(folder, release, name, same_layout):
    run = folder / "runs" / name
    released_run = RELEASED / release / "runs" / name
    assert_same_samples(run, released_run)
    assert_same_metrics(run, released_run, check_speed_names=same_layout)

    # Each update moves a weight by about the learning rate, which is at least ten times this tolerance.
    released_weights = RELEASED / release / "final" / name
    [file] = released_weights.rglob("*.safetensors")
    weights = load_file(run / file.relative_to(released_weights))
    assert_close(weights, load_file(file), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("release", "runs"),
    [
        ("format-1", ["ppo", "grpo"]),
        ("format-2", ["episodes"]),
        pytest.param("format-2", ["ppo", "grpo"], marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_a_new_run_gives_the_same_ids_metrics_and_weights(release, runs, tmp_path):
    folder = shutil.copytree(RELEASED / release, tmp_path / "copy", ignore=shutil.ignore_patterns("runs"))
    with Job(tmp_path, 2, train_in, folder, *runs) as job:
        assert job.statuses() == [0, 0]
        for name in runs:
            assert_same_run(folder, release, name, same_layout=True)


@pytest.mark.parametrize(
    ("release", "name", "ranks"),
    [("format-1", "ppo", 3), ("format-1", "words", 1), ("format-2", "ppo", 1), ("format-2", "episodes", 3)],
)
def test_a_run_folder_exports_reports_and_resumes_on_other_ranks(release, name, ranks, tmp_path):
    folder = shutil.copytree(RELEASED / release, tmp_path / "copy")
    run = folder / "runs" / name
    released_metrics = read_metrics(run)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # the run names its model by a relative path
        main(["export", str(run), str(tmp_path / "exported")])
    main(["report", str(run), "--out", str(tmp_path / "report.html")])
    assert (tmp_path / "exported/model.safetensors").exists()
    assert (tmp_path / "report.html").exists()

    with Job(tmp_path, ranks, train_in, folder, name) as job:
        assert job.statuses() == [0] * ranks
        assert "Resuming after step 2." in job.output
        assert "changed" not in job.output
        assert_same_run(folder, release, name, same_layout=False)
    # The first two steps were kept, and the last one was really run again.
    assert read_metrics(run)[:2] == released_metrics[:2]
    assert read_metrics(run)[3]["timing_s/step"] != released_metrics[3]["timing_s/step"]


@pytest.fixture(scope="module")
def current_names():
    return public_names()


@pytest.mark.parametrize("release", RELEASES)
def test_every_public_name_is_still_there(release, current_names):
    released = json.loads((RELEASED / release / "names.json").read_text())
    assert set(current_names["package"]) >= set(released["package"])
    assert {key: current_names["settings"][key] for key in released["settings"]} == released["settings"]
    for command, flags in released["flags"].items():
        assert set(current_names["flags"][command]) >= set(flags), command
    for name, old_parameters in released["functions"].items():
        parameters = current_names["functions"][name]
        leading = parameters[: len(old_parameters)]
        added = parameters[len(old_parameters) :]
        assert all(new.startswith(old) for old, new in zip(old_parameters, leading, strict=True)), name
        assert all(parameter.endswith("=") for parameter in added), name
