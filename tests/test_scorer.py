import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from shardline.config.resources import Resources
from shardline.config.schema import Config, ParallelConfig, RewardConfig
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.reward.interface import Score
from shardline.reward.model import ModelReward
from shardline.reward.responses import ResponseText
from shardline.reward.scorer import Scorer, find_functions, mean_extras, reward_metrics
from shardline.runtime import worker_pool
from shardline.runtime.heartbeat import Heartbeat
from support.batches import batch_of
from support.models import sharded
from support.ranks import CONTEXT, on_ranks
from support.tiny import TOKENS, save_tiny_model, tiny_tokenizer

ALONE = SimpleNamespace(rank=0, size=1, all_gather_object=lambda item: [item], heartbeat=Heartbeat())


def scorer_for(functions=(), /, mesh=ALONE, columns=(), tokenizer=None, **settings):
    config = Config(reward=RewardConfig(**settings))
    found = find_functions(config, [functions] if callable(functions) else functions)
    text = ResponseText(tokenizer or tiny_tokenizer(), config.reward.special_tokens, [2])
    return closing(Scorer(config, found, text, mesh, columns))


def score(function, responses, /, mesh=ALONE, **settings):
    batch = batch_of(responses)
    with scorer_for(function, mesh, **settings) as scorer:
        scorer.start(batch)()
    return batch


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return True


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_verl_reward_file_is_called_by_keyword(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def compute_score(*, data_source, solution_str, ground_truth, extra_info=None, bonus=0):\n"
        "    return {'score': (solution_str == ground_truth) + bonus, 'seen': [data_source, extra_info]}\n"
    )
    batch = batch_of(["yes", "no"], answer="yes", source="quiz", extra={"index": 3})
    object.__setattr__(batch.samples[0], "ids", np.append(batch.samples[0].ids, 2))  # a stop token
    reward = RewardConfig(f"{tmp_path}/mine.py:compute_score", kwargs={"bonus": 10})
    with scorer_for(**vars(reward)) as scorer:
        scorer.start(batch)()
    assert batch.scores.tolist() == [11, 10]
    assert batch.reward_extras[0] == {"seen": "['quiz', {'index': 3}]"}


def test_a_closure_gets_only_the_arguments_that_it_names():
    weight = 2
    batch = score(lambda prompt, solution_str: weight * len(prompt + solution_str), ["", "ab"])
    assert batch.scores.tolist() == [6, 10]


def test_a_function_that_cannot_be_called_is_refused_at_the_start():
    with pytest.raises(UserError, match=r"'completion'.*solution_str"):
        score(lambda completion: 1, ["a"])
    with pytest.raises(UserError, match="takes metod of"):
        scorer_for(function="gsm8k", kwargs={"metod": "strict"})


def test_extras_are_averaged_over_the_samples_that_have_them():
    results = {
        "a": {"score": np.float32(1), "acc": np.True_, "size": torch.tensor(4), "pred": "7"},
        "b": {"score": 0, "acc": False, "size": float("nan"), "lock": lambda: 0},
        "c": torch.tensor(0.5),
    }
    batch = score(lambda solution_str: results[solution_str], list(results))
    assert batch.scores.tolist() == [1, 0, 0.5]
    assert mean_extras(batch.reward_extras) == {"acc": 0.5, "size": 4, "timeouts": 0}


@pytest.mark.parametrize("result", [float("nan"), float("inf"), 1e300, "1", {"acc": 1}, [1, 2]])
def test_a_result_that_is_no_finite_number_stops_the_run(result):
    def judge(solution_str):
        return result if solution_str == "odd" else 1

    with pytest.raises(UserError, match=r"(?s)judge failed on row 1, sample 0.*'odd'.*not a finite number"):
        score(judge, ["a", "odd", "b"])


@pytest.mark.parametrize(
    ("judge", "said"),
    [
        (lambda: 1 / 0, r"test_scorer.py.*ZeroDivisionError"),
        (lambda: sys.exit(0), "SystemExit"),
        (lambda: os._exit(7), "exit code 7"),
    ],
)
def test_a_failing_call_stops_the_run_with_its_cause(judge, said):
    with pytest.raises(UserError, match=f"(?s)row 0.*{said}"):
        score(judge, ["a"])


def test_signal_alarm_works_and_does_not_outlive_its_call():
    def judge():
        left_over = signal.alarm(1000)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.raise_signal(signal.SIGALRM)
        except KeyboardInterrupt:
            return 1 + left_over

    assert score(judge, ["a", "b"], workers=1).scores.tolist() == [1, 1]


def test_async_calls_run_side_by_side_and_in_the_background(tmp_path):
    async def judge(solution_str):
        (tmp_path / solution_str).touch()
        while not (tmp_path / "go").exists():
            await asyncio.sleep(0.01)
        return ord(solution_str)

    batch = batch_of(["a", "b", "c"])
    with scorer_for(judge, workers=1, concurrency=3, timeout=200) as scorer:
        finish = scorer.start(batch)
        assert eventually(lambda: len(list(tmp_path.iterdir())) == 3)
        (tmp_path / "go").touch()
        finish()
    assert batch.scores.tolist() == [97, 98, 99]


def test_a_call_that_ends_counts_as_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(ALONE.heartbeat, "beat", (tmp_path / "beat").touch)

    def judge(solution_str):
        return solution_str == "a" or eventually((tmp_path / "beat").exists)

    assert score(judge, ["a", "b"], timeout=100).scores.tolist() == [1, 1]


def stubborn(solution_str, folder):
    if solution_str == "spin":
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path(folder, "pids.new").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
        Path(folder, "pids.new").rename(Path(folder, "pids"))
        sum(range(10**15))  # in C, where no signal handler runs
    time.sleep(solution_str == "nap")
    return len(solution_str)


def spin_on_one_rank(folder):
    settings = {
        "kwargs": {"folder": folder},
        "workers": 1,
        "timeout": 4,
        "timeout_score": -1,
        "max_timeouts": 0.25,
    }
    batch = score(stubborn, ["spin", "nap", "a", "ab"], Mesh(ParallelConfig()), **settings)
    return batch.scores.tolist(), mean_extras(batch.reward_extras)


def test_a_spinning_call_is_killed_and_counted(tmp_path):
    assert on_ranks(2, spin_on_one_rank, tmp_path) == 2 * [([-1, 3, 1, 2], {"timeouts": 1})]
    assert eventually(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


def test_too_many_timeouts_stop_the_run():
    with pytest.raises(UserError, match=r"2 of 2 calls.*reward.max_timeouts"):
        score(lambda: time.sleep(600), ["a", "b"], timeout=0.1)


def spin_for_ever(folder):
    score(stubborn, ["spin"], kwargs={"folder": folder}, timeout=600)


def test_workers_and_their_children_end_with_a_killed_rank(tmp_path):
    rank = CONTEXT.Process(target=spin_for_ever, args=(tmp_path,))
    rank.start()
    try:
        eventually((tmp_path / "pids").exists)
    finally:
        rank.kill()
        rank.join()
    assert eventually(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


def test_workers_outlast_a_request_to_stop_the_job():
    def judge():
        for request in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.kill(os.getppid(), request)
            os.kill(os.getpid(), request)
        return 1

    assert score(judge, ["a", "b", "c"], workers=1).scores.tolist() == [1, 1, 1]


def test_a_child_that_is_stuck_on_an_inherited_lock_is_replaced(monkeypatch):
    fork, stuck, to_stick = os.fork, [], 1

    def sticking_fork():
        if len(stuck) == to_stick:
            return fork()
        stuck.append(fork())
        while not stuck[-1]:
            time.sleep(1)
        return stuck[-1]

    monkeypatch.setattr(os, "fork", sticking_fork)
    monkeypatch.setattr(worker_pool, "START_SECONDS", (0.1, 60))
    assert score(lambda solution_str: len(solution_str), ["a", "bb"]).scores.tolist() == [1, 2]

    to_stick = 3
    monkeypatch.setattr(worker_pool, "START_SECONDS", (0.1, 0.1))
    with pytest.raises(RuntimeError, match="did not start in 2 attempts"):
        score(lambda: 1, ["a"])
    assert len(stuck) == 3 and all(map(gone, stuck))


PROMPTS, RESPONSES = ["a cat", "we saw it", "so"], ["sat", "", "a very long reply that goes on and on"]
TEMPLATE = "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"


def score_with_models(folders):
    mesh, results = Mesh(ParallelConfig()), []
    for folder in folders:
        config, batch = Config(reward=RewardConfig(model=folder)), batch_of(RESPONSES, PROMPTS)
        with scorer_for(lambda solution_str: len(solution_str), mesh, model=folder) as scorer:
            scorer.rewards.append(
                ModelReward(sharded("reward", folder, config, mesh, Resources()), tiny_tokenizer())
            )
            scorer.start(batch)()
        results.append(batch)
    return results


def test_a_reward_model_reads_text_through_its_own_tokenizer_and_template(tmp_path):
    shuffled = TOKENS[:3] + random.Random(0).sample(TOKENS[3:], len(TOKENS) - 3)
    texts = {
        TEMPLATE: [f"<s>u:{p}</s>a:{r}</s>" for p, r in zip(PROMPTS, RESPONSES, strict=True)],
        None: [p + r for p, r in zip(PROMPTS, RESPONSES, strict=True)],
    }
    folders = []
    for template in texts:
        folder = tmp_path / str(len(folders))
        folders.append(save_tiny_model(folder, kind=AutoModelForSequenceClassification, num_labels=1))
        tiny_tokenizer(shuffled, chat_template=template, model_max_length=24).save_pretrained(folder)

    for batches in on_ranks(2, score_with_models, folders):
        for folder, read, batch in zip(folders, texts.values(), batches, strict=True):
            tokenizer = AutoTokenizer.from_pretrained(folder)
            model = AutoModelForSequenceClassification.from_pretrained(folder)
            own = [model(torch.tensor([tokenizer.encode(text)[-24:]])).logits.item() for text in read]
            assert [extra["model_score"] for extra in batch.reward_extras] == pytest.approx(own, abs=1e-5)
            assert [extra["model_input_cut"] for extra in batch.reward_extras] == [0, 0, 1]
            assert batch.scores.tolist() == pytest.approx(
                (torch.tensor(own) + batch.lengths).tolist(), abs=1e-5
            )


def grouped(responses, size, **fields):
    """Groups of `size` responses."""
    batch = batch_of(responses, **fields)
    firsts = [batch.samples[i - i % size].prompt for i in range(len(batch))]
    batch.samples = [
        replace(s, prompt=p, index=i % size)
        for i, (s, p) in enumerate(zip(batch.samples, firsts, strict=True))
    ]
    return batch


def test_functions_add_by_weight_and_none_means_does_not_apply():
    def length(solution_str, unit):
        return {"score": len(solution_str) * unit, "acc": 1}

    def longest(completions, level, trainer_state, log_extra, **kwargs):
        assert {"prompts", "completion_ids", "log_metric", "answer"} <= set(
            kwargs
        ) and trainer_state.max_steps
        log_extra("acc", [0.5] * len(completions))
        assert level == ["easy"] * 2
        return [
            None if text == "n" else float(len(text) == max(map(len, completions))) for text in completions
        ]

    batch = grouped(["a", "bb", "ccc", "n"], 2, answer="x", extra={"level": "easy"})
    settings = {"weights": (2, -10, 1), "kwargs": {"unit": 0.5}, "columns": {"level", "answer"}}
    with scorer_for([length, longest, length], **settings) as scorer:
        scorer.start(batch)()
    assert batch.scores.tolist() == [1.5, -7, -5.5, 1.5]
    metrics = reward_metrics(batch)
    assert {name: metrics[name] for name in metrics if name.startswith("rewards/")} == pytest.approx(
        {"rewards/length": 0.875, "rewards/longest": 2 / 3, "rewards/length_2": 0.875}
    )
    assert batch.reward_extras[0] == {"acc": 1, "longest/acc": 0.5, "length_2/acc": 1}


@pytest.mark.parametrize("name", ["environment", "model"])
def test_a_function_with_the_name_of_a_built_in_reward_keeps_its_own_part_and_weight(name):
    def function():
        return 1

    function.__name__ = name
    built_in = SimpleNamespace(name=name, weight=1.0, start=lambda groups: lambda: [Score(5.0, {})])
    batch = batch_of(["a"])
    with scorer_for(function, weights=(3,)) as scorer:
        assert scorer.weights == {name: 3}
        scorer.rewards.append(built_in)
        scorer.start(batch)()
        assert scorer.weights == {f"{name}_2": 3, name: 1}
    assert batch.reward_parts == [{f"{name}_2": 1, name: 5}] and batch.scores.tolist() == [8]


def test_a_numbered_name_does_not_replace_a_function_that_already_has_it():
    def length():
        return 1

    def length_2():
        return 2

    assert list(find_functions(Config(), [length, length_2, length])) == ["length", "length_2", "length_3"]


def test_chat_prompts_give_trls_functions_messages():
    def judge(prompts, completions, messages):
        assert prompts == [[{"role": "user", "content": "say"}]] and messages == [prompts[0] + completions[0]]
        return torch.tensor([len(completions[0][0]["content"])])

    batch = batch_of(["abc"])
    object.__setattr__(batch.samples[0].prompt, "content", [{"role": "user", "content": "say"}])
    with scorer_for(judge) as scorer:
        scorer.start(batch)()
    assert batch.scores.tolist() == [3]


@pytest.mark.parametrize(
    ("functions", "settings", "said"),
    [
        ([lambda: None, lambda completions: [float("nan")]], {}, "No reward applies to row 0, sample 0"),
        (lambda completions: [1, 2], {}, "not one number for each of its 1 completions"),
        (lambda completions, solutoin: [1], {"columns": {"solution"}}, "'solutoin'.* solution,"),
        (lambda: 1, {"weights": (1, 2)}, "2 entries for 1 functions"),
    ],
)
def test_mistakes_with_several_functions_are_named(functions, settings, said):
    with pytest.raises(UserError, match=said):
        score(functions, ["a"], **settings)


def test_errors_may_be_scored_and_counted_like_timeouts():
    settings = {"on_error": "score", "timeout_score": -1}
    batch = score(lambda solution_str: 1 / len(solution_str), ["", "a"], max_timeouts=0.5, **settings)
    assert batch.scores.tolist() == [-1, 1] and reward_metrics(batch)["reward_errors"] == 1
    with pytest.raises(UserError, match=r"(?s)1 of 2 calls.*max_timeouts.*ZeroDivisionError"):
        score(lambda solution_str: 1 / len(solution_str), ["", "a"], **settings)


def test_an_outage_is_noticed_from_its_first_calls(tmp_path):
    def judge(solution_str):
        (tmp_path / solution_str).touch()
        time.sleep(600)

    with pytest.raises(UserError, match="16 of them in a row"):
        score(judge, list(map(str, range(2000))), timeout=0.05)
    assert len(list(tmp_path.iterdir())) < 100


def test_an_async_call_runs_out_of_time_alone_even_if_it_blocks_its_loop():
    async def judge(solution_str):
        time.sleep(600 * (solution_str == "block"))
        await asyncio.sleep(600 * (solution_str == "wait"))
        return 1

    batch = score(judge, ["block", "a", "wait", "b"], workers=1, concurrency=8, timeout=0.5, max_timeouts=0.5)
    assert batch.scores.tolist() == [0, 1, 0, 1]


def test_a_group_that_is_offered_is_scored_at_once_and_only_once(tmp_path):
    def judge(completions):
        (tmp_path / completions[0]).touch(exist_ok=False)
        return [len(text) for text in completions]

    batch = grouped(["a", "bb", "ccc", "dddd"], 2)
    with scorer_for(judge) as scorer:
        scorer.offer(batch.samples[2:])
        assert eventually((tmp_path / "ccc").exists)
        scorer.start(batch)()
    assert batch.scores.tolist() == [1, 2, 3, 4]


USES_PROCESSES = """
import ctypes, faulthandler, multiprocessing, time

def square(x):
    return x * x

def judge(solution_str):
    context = multiprocessing.get_context("spawn" if solution_str == "spawn" else "fork")
    with context.Pool(2) as pool:
        if solution_str == "crash":
            faulthandler.disable()  # or pytest prints this crash as if it were its own
            ctypes.string_at(0)
        total = sum(pool.map(square, [1, 2]))
    sleeper = context.Process(target=time.sleep, args=(600,))
    sleeper.start()
    sleeper.terminate()
    sleeper.join()
    return total
"""


def test_a_function_may_use_processes_as_a_plain_script_would(tmp_path):
    (tmp_path / "uses_processes.py").write_text(USES_PROCESSES)
    settings = {"function": f"{tmp_path}/uses_processes.py:judge", "timeout": 100, "max_timeouts": 0}
    batch = batch_of(["fork"] * 6 + ["spawn"])
    with scorer_for(**settings) as scorer:
        scorer.start(batch)()
        assert batch.scores.tolist() == [5] * 7
        with pytest.raises(UserError, match="exit code -11"):
            scorer.start(batch_of(["crash"]))()


@pytest.mark.parametrize(("keeps", "text", "warnings"), [(False, "ab", 1), (True, "<think>a</think>b", 0)])
def test_special_tokens_are_kept_or_their_removal_is_said_once(caplog, keeps, text, warnings):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    batch = batch_of(["a"])
    batch.samples = [replace(batch.samples[0], ids=np.array(tokenizer.encode("<think>a</think>b</s>")))]
    with scorer_for(
        lambda solution_str: solution_str == text, tokenizer=tokenizer, special_tokens=keeps
    ) as scorer:
        for _ in range(2):
            scorer.start(batch)()
    assert batch.scores.tolist() == [1] and caplog.text.count("reward.special_tokens") == warnings


def test_the_mean_of_huge_extras_is_finite():
    assert mean_extras([{"x": 1e308}] * 3)["x"] == pytest.approx(1e308)


def test_verl_files_that_import_its_scorers_run_without_it(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "from verl.utils.reward_score import gsm8k, default_compute_score\n"
        "def judge(solution_str):\n"
        "    from verl.utils.reward_score.math_dapo import compute_score\n"
        "    assert compute_score('Answer: 3', '3')['acc']\n"
        "    assert default_compute_score('openai/gsm8k', '#### 1', '1')\n"
        "    return gsm8k.compute_score(solution_str, '7', format_score=0.25)\n"
    )
    assert score((), ["#### 7", "#### 8"], function=f"{tmp_path}/theirs.py:judge").scores.tolist() == [
        1,
        0.25,
    ]
    (tmp_path / "codes.py").write_text("from verl.utils.reward_score import prime_code\n")
    with pytest.raises(UserError, match=r"(?s)prime_code.*built-in reward: gsm8k"):
        score((), ["a"], function=f"{tmp_path}/codes.py:judge")
