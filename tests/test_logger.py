import io
import json
import math
import os
import signal
import sys
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.plugin_util import markdown_to_safe_html

from shardline.config.schema import Config, OutputConfig, TrainConfig
from shardline.data.batch import Batch
from shardline.data.samples import Episode
from shardline.monitor.jsonl import store_lines
from shardline.monitor.logger import RunLogger
from shardline.monitor.report import write_report
from shardline.monitor.trackers import TensorBoard
from support.batches import batch_of
from support.ranks import on_ranks
from support.runs import board, read_metrics, read_samples
from support.tiny import tiny_tokenizer

SCORE = "critic/score/mean"


def logger_in(folder, done=0, is_rank0=True, **output):
    config = Config(train=TrainConfig(steps=5), output=OutputConfig(dir=str(folder), **output))
    return closing(RunLogger(config, SimpleNamespace(is_rank0=is_rank0), tiny_tokenizer(), done))


def write_steps(folder, done, steps, score, **output):
    batch = batch_of(["yes", "no", "so"])
    batch.scores = torch.tensor([1.0, 0.0, 0.5])
    with logger_in(folder, done, **output) as run_logger:
        for step in steps:
            run_logger.write(
                step, {SCORE: score, "actor/ref_kl": 0.25}, batch.select([2, 0, 1]) if step else None
            )


def test_a_line_is_valid_json_on_disk_when_write_returns(tmp_path):
    with logger_in(tmp_path) as run_logger:
        run_logger.write(1, {"a": math.nan, "b": -math.inf, "c": torch.tensor(0.5), "d": 3})
        line = (tmp_path / "metrics.jsonl").read_text()
        assert line == '{"step": 1, "a": null, "b": null, "c": 0.5, "d": 3}\n'
        assert board(tmp_path, "c") == [(1, 0.5)]


def test_samples_are_those_of_the_lowest_rows(tmp_path):
    write_steps(tmp_path, 0, [1], 1.0, samples=2)
    [samples] = read_samples(tmp_path)
    assert [(s["row"], s["prompt"], s["response"], s["score"]) for s in samples] == [
        (0, "say", "yes", 1),
        (1, "say", "no", 0),
    ]
    assert tiny_tokenizer().decode(samples[0]["prompt_ids"] + samples[0]["response_ids"]) == "sayyes"


@pytest.mark.parametrize("done", [0, 2, 4])
@pytest.mark.parametrize("torn", [0, 1, 30])
def test_a_resume_leaves_each_step_once(tmp_path, done, torn):
    write_steps(tmp_path, 0, range(6), 1.0)
    for path in (tmp_path / "metrics.jsonl", *(tmp_path / "tensorboard").iterdir()):
        os.truncate(path, path.stat().st_size - torn)
    (tmp_path / "samples" / "step-notes.jsonl").write_text("")

    again = range(done + 1 if done else 0, 5)
    write_steps(tmp_path, done, again, 2.0)
    write_steps(tmp_path, 4, [], 3.0)
    expected = [(step, 2.0 if step in again else 1.0) for step in range(5)]
    assert [(line["step"], line[SCORE]) for line in read_metrics(tmp_path)] == expected
    assert board(tmp_path, SCORE) == expected
    assert len(board(tmp_path, "custom_scalars__config__")) == 1
    assert [len(samples) for samples in read_samples(tmp_path)] == [3, 3, 3, 3, 0]


def test_sample_text_stays_text_in_tensorboard(tmp_path):
    text = "a\n\n![x](x.png) **bold**\r<b>tag</b>\n```"
    with closing(TensorBoard(OutputConfig(dir=str(tmp_path)), 0)) as tracker:
        tracker.write(1, {}, [{"row": 0, "sample": 0, "score": 1, "prompt": text, "response": text}])
    [(_, value)] = board(tmp_path, "samples/text_summary")
    html = markdown_to_safe_html(value[0])
    assert html.count("![x](x.png) **bold**") == 2 and html.count("<") == 4  # <pre><code></code></pre>


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("screen", "lines"), [(Terminal, 1), (io.StringIO, 3)])
def test_a_terminal_gets_one_bar_and_a_log_one_line_a_step(tmp_path, monkeypatch, screen, lines):
    monkeypatch.setattr(sys, "stderr", screen())
    write_steps(tmp_path, 1, [2, 3, 4], 0.5, trackers=())
    shown = sys.stderr.getvalue()
    assert shown.count("\n") == lines and ("\r" in shown) == (screen is Terminal)
    assert "step 4/5" in shown and "left, score 0.500, kl 0.250" in shown


def test_a_closed_pipe_does_not_stop_the_run(tmp_path, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with io.TextIOWrapper(io.FileIO(writing, "w"), write_through=True) as pipe:
        monkeypatch.setattr(sys, "stderr", pipe)
        write_steps(tmp_path, 0, [1, 2], 0.5, trackers=())
    assert len(read_metrics(tmp_path)) == 2


def test_any_text_stays_on_its_line(tmp_path):
    record = {"response": "\u00e9\n\r\x0b\x85\u2028\u2029\ud800"}
    store_lines(tmp_path / "lines", "w", [record])
    assert [json.loads(line) for line in (tmp_path / "lines").read_text("utf-8").splitlines()] == [record]


def episodes_of(*episodes):
    batch = batch_of(["yes"] * len(episodes))
    pairs = zip(batch.samples, episodes, strict=True)
    return Batch([replace(sample, episode=episode, loss_mask=np.ones(3, bool)) for sample, episode in pairs])


def strict_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text("utf-8").splitlines()]


def report_of(folder):
    write_report([folder], folder / "report.html")
    return (folder / "report.html").read_text("utf-8")


def test_failed_episodes_are_in_the_samples_and_the_report(tmp_path):
    bug = Episode(error="KeyError: <script>x</script>", raised=True)
    batch = episodes_of(Episode(), Episode(error="timed out"), Episode(), bug)
    with logger_in(tmp_path, samples=2, trackers=()) as run_logger:
        run_logger.write(1, {"agent/failures": 0, "agent/exceptions": 0}, episodes_of(Episode()))
        assert 'id="failures"' not in report_of(tmp_path)
        run_logger.write(2, {"agent/failures": 2, "agent/exceptions": 1}, batch)

    sound, timed_out = strict_lines(tmp_path / "samples/step-000002.jsonl")
    assert timed_out.keys() - sound.keys() == {"error", "raised"}
    [path] = (tmp_path / "samples").glob("failed-*")
    failures = [(line["row"], line["error"], line["raised"]) for line in strict_lines(path)]
    assert failures == [(3, bug.error, True), (1, "timed out", False)]

    page = report_of(tmp_path)
    assert "KeyError: &lt;script&gt;x&lt;/script&gt;" in page and "<script" not in page
    assert "2 failed in all, of which 1 raised" in page
    assert "agent/failures by step" in page and "agent/exceptions by step" in page

    write_steps(tmp_path, 1, [], 0.0, trackers=())
    assert not path.exists()


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def test_no_value_keeps_samples_from_being_written_or_reported(tmp_path, caplog):
    circular = []
    circular += [circular, circular]
    deep = []
    for _ in range(100_000):
        deep = [deep]
    cases = [
        ([math.nan, math.inf, -math.inf, 0.5], [None, None, None, 0.5]),
        ("\ud800", "\ud800"),
        (b"\xff", r"b'\xff'"),
        ({7}, [7]),
        ({(1, 2): 3}, {"[1, 2]": 3}),
        (np.float32("nan"), None),
        (torch.tensor([1, 2]), [1, 2]),
        (10**5000, "<unprintable int>"),
        (Unprintable(), "<unprintable Unprintable>"),
        (circular, ["<circular reference>"] * 2),
    ]
    values = [value for value, _ in cases]
    messages = [{"role": "tool", "content": values}, {"tool_calls": [{}, 3]}, {"tool_calls": 3}, "text", deep]
    batch = episodes_of(Episode(messages=messages, error="\udfff", raised=True))
    sample = batch.samples[0]
    batch.samples[0] = replace(sample, prompt=replace(sample.prompt, text="\ud800"))
    batch.scores = torch.tensor([math.nan])
    batch.reward_extras = [{"values": values}]
    with logger_in(tmp_path) as run_logger:
        run_logger.write(1, {}, batch, batch)

    for kind in ("step", "failed", "validation"):
        [line] = strict_lines(tmp_path / "samples" / f"{kind}-000001.jsonl")
        assert line["extras"]["values"] == line["messages"][0]["content"] == [stored for _, stored in cases]
        assert (line["score"], line["error"]) == (None, "\udfff")
    assert not caplog.messages, "TensorBoard must not have been dropped"
    assert "&lt;unprintable Unprintable&gt;" in report_of(tmp_path)


def test_a_users_loop_needs_no_usual_metrics_samples_or_scores(tmp_path):
    listed = batch_of(["yes", "no", "so"])
    listed["scores"] = [0.75, 0.25, 0.5]
    with logger_in(tmp_path, samples=2, trackers=()) as run_logger:
        run_logger.write(1, {}, Batch([]), Batch([]))
        assert "<figure" not in report_of(tmp_path)
        run_logger.write(2, {"buffer/size": 3, "step": 99, "huge": 1e308}, batch_of(["yes", "no", "so"]))
        run_logger.write(3, {"buffer/size": 4, "huge": -1e308}, listed)

    assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2, 3]
    assert read_metrics(tmp_path)[1]["logged/step"] == 99
    assert [line["score"] for line in strict_lines(tmp_path / "samples/step-000002.jsonl")] == [None, None]
    assert [line["score"] for line in strict_lines(tmp_path / "samples/range-000003.jsonl")] == [
        0.25,
        0.5,
        0.75,
    ]
    assert "buffer/size by step" in report_of(tmp_path)


def test_other_ranks_write_and_show_nothing(tmp_path, capsys):
    write_steps(tmp_path, 0, [1], 1.0, is_rank0=False)
    assert not list(tmp_path.iterdir()) and capsys.readouterr() == ("", "")


def test_a_failing_tracker_never_stops_the_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with logger_in(tmp_path, trackers=("wandb", "tensorboard")) as run_logger:
        run_logger.trackers.active["tensorboard"].writer.flush = lambda: 1 / 0
        for step in (1, 2):
            run_logger.write(step, {SCORE: 1.0})
    assert len(read_metrics(tmp_path)) == 2
    assert [message.split()[0] for message in caplog.messages] == ["wandb", "tensorboard"]
    assert "pip install wandb" in caplog.text


def track_offline(name, folder):
    home = str(folder / "home")
    os.environ.update(HOME=home, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SWANLAB_MODE="offline")
    os.environ.update(
        WANDB__DISABLE_STATS="true", WANDB__DISABLE_META="true", WANDB__DISABLE_MACHINE_INFO="true"
    )
    os.makedirs(home)
    signal.signal(signal.SIGINT, ours := lambda *_: None)
    ids = []
    for done in (0, 1):
        with logger_in(folder, done, trackers=(name,), project="tests", name="first try") as run_logger:
            run_logger.write(done + 1, {SCORE: 0.5, f"val-core/openai/gsm8k/acc/mean@{done + 1}": 0.25})
            assert signal.getsignal(signal.SIGINT) is ours
            ids.append(run_logger.trackers.active[name].run.id)
    return ids


@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_the_real_client_stores_the_run_offline(tmp_path, name):
    if not find_spec(name):
        pytest.skip(f"{name} is not installed")
    [ids] = on_ranks(1, track_offline, name, tmp_path)
    assert ids[0] == ids[1]
    stored = b"".join(path.read_bytes() for path in (tmp_path / name).rglob(f"*.{name}"))
    for text in (SCORE, "val-core/openai/gsm8k/acc/mean@1", "val-core/openai/gsm8k/acc/mean@2", "first try"):
        assert text.encode() in stored
