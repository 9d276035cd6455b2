"""`--validate` and `shardline.evaluate`, against plain transformers, peft and a run's own validation."""

import json
import math
import os
import pty
import shutil
from contextlib import redirect_stderr, redirect_stdout
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_image_runs import image_config
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardline
from shardline.cli import main
from shardline.config.load import load_config
from shardline.errors import UserError
from shardline.monitor.jsonl import read_lines
from shardline.monitor.report import write_report
from shardline.training.standard_error import standard_error
from support.engines import needs_sglang, needs_vllm, on_engine_ranks
from support.ranks import on_ranks
from support.runs import PROMPTS, read_metrics, tiny_config, vowel_share
from support.supervised import COMPLETIONS, PAIRS, answer_log_probs, supervised_config

RELEASED = Path(__file__).parent / "released"
GRPO = {
    "algorithm.advantage": "grpo",
    "kl.coef": 0,
    "actor.lr": 0.02,
    "train.steps": 2,
    "rollout.validation.samples_per_prompt": 4,
    "rollout.validation.temperature": 1.0,
    "reward.function": "test_evaluation:has_vowel",
    "output.save_every": 1,
    "output.validate_every": 1,
    "output.validate_first": False,
    "output.trackers": [],
}


def has_vowel(solution_str):
    share = vowel_share(solution_str)
    return {"score": share, "acc": share > 0.1}


def grpo_config(model, folder, overrides=None):
    validation = {"data.validation": str(folder / "prompts.jsonl")}
    return tiny_config(model, folder, GRPO | validation | (overrides or {}))


def ids_of(samples):
    return [sample["response_ids"] for sample in samples]


def validated_ids(run, step):
    return ids_of(read_lines(run / "samples" / f"validation-{step:06}.jsonl"))


def files_outside_evaluations(run):
    files = [file for file in run.rglob("*") if file.is_file() and "evaluations" not in file.parts]
    return {file: file.read_bytes() for file in files}


def evaluate_each(config, *models):
    return [shardline.evaluate(config, model=model) for model in models]


def train_and_evaluate(config):
    run = shardline.train(config).folder
    before = files_outside_evaluations(run)
    evaluations = evaluate_each(config, run, run / "checkpoints/step-000001", run)
    assert files_outside_evaluations(run) == before

    with open(run / "events.jsonl", "a") as events:  # The run is extended, so model/ no longer counts.
        events.write('{"step": 2, "kind": "started", "text": ""}\n')
    return [*evaluations, *evaluate_each(config, run)]


@pytest.fixture(scope="module")
def evaluated(tiny, tmp_path_factory):
    """A run of two steps, and evaluations of its folder, its first checkpoint, and its folder twice more."""
    config = grpo_config(tiny(), tmp_path_factory.mktemp("evaluated"))
    [evaluations] = on_ranks(1, train_and_evaluate, config)
    return config, Path(config.output.dir), evaluations


def test_a_run_and_a_checkpoint_give_what_the_run_validated(evaluated):
    _, run, evaluations = evaluated
    assert validated_ids(run, 1) != validated_ids(run, 2)
    for evaluation, step in zip(evaluations, (2, 1, 2, 2), strict=True):
        assert ids_of(evaluation.samples) == validated_ids(run, step)
        logged = {name: value for name, value in read_metrics(run)[step - 1].items() if "val-" in name}
        assert {name: evaluation.metrics[name] for name in logged} == logged


def test_each_evaluation_is_saved_in_a_new_folder(evaluated):
    _, run, evaluations = evaluated
    names = [evaluation.folder.relative_to(run / "evaluations") for evaluation in evaluations]
    assert list(map(str, names)) == ["run", "run-step-000001", "run-2", "run-step-000002"]
    for evaluation in evaluations:
        folder = evaluation.folder
        assert sorted(os.listdir(folder)) == [
            "config.yaml",
            "evaluation.json",
            "metrics.json",
            "samples.jsonl",
        ]
        assert json.loads((folder / "metrics.json").read_text()) == evaluation.metrics
        assert read_lines(folder / "samples.jsonl") == evaluation.samples
        assert len(evaluation.samples) == 4 * len(PROMPTS)
    saved_config = load_config(evaluations[1].folder / "config.yaml")
    assert saved_config.model.path == str(run / "checkpoints/step-000001")


def test_pass_rates_and_errors_follow_from_the_saved_responses(evaluated):
    evaluation = evaluated[2][1]
    by_row = {}
    for sample in evaluation.samples:
        by_row.setdefault(sample["row"], []).append(sample)
    accuracies = [[sample["extras"]["acc"] for sample in samples] for samples in by_row.values()]
    expected = {
        "val-core/default/acc/mean@4": [fmean(row) for row in accuracies],
        "val-aux/default/reward/mean@4": [fmean(s["score"] for s in row) for row in by_row.values()],
    }
    for k in (1, 2):
        rates = [fmean(any(subset) for subset in combinations(row, k)) for row in accuracies]
        expected[f"val-core/default/acc/pass@{k}"] = rates
    for name, per_prompt in expected.items():
        assert stdev(per_prompt) > 0
        assert evaluation.metrics[name] == pytest.approx(fmean(per_prompt))
        assert evaluation.metrics[f"{name}/stderr"] == pytest.approx(plain_error(per_prompt))


def plain_error(values):
    return stdev(values) / math.sqrt(len(values))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.floats(-1e6, 1e6), min_size=2), st.integers(1, 9))
def test_repeating_each_value_does_not_shrink_the_error(values, repeats):
    error = standard_error([value * repeats for value in values], [repeats] * len(values))
    assert error == pytest.approx(plain_error(values), abs=1e-6)
    assert standard_error(values[:1]) is None


def test_two_ranks_evaluate_a_checkpoint_of_one_alike(evaluated, tmp_path):
    config, run, evaluations = evaluated
    overrides = ["parallel.tensor=2", f"output.dir={tmp_path}"]
    config = load_config(run.parent / "config.yaml", overrides)
    for [evaluation] in on_ranks(2, evaluate_each, config, run / "checkpoints/step-000001/actor"):
        assert evaluation.samples == evaluations[1].samples
        assert evaluation.metrics == evaluations[1].metrics
    assert os.listdir(tmp_path / "evaluations") == ["run-step-000001"]


def evaluate_greedily_on(engine, config_file, checkpoint, out):
    overrides = ["rollout.validation.samples_per_prompt=1", "rollout.validation.temperature=0"]
    config = load_config(config_file, [*overrides, f"rollout.engine={engine}", f"output.dir={out}"])
    return ids_of(shardline.evaluate(config, model=checkpoint).samples)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "engine", [pytest.param("sglang", marks=needs_sglang), pytest.param("vllm", marks=needs_vllm)]
)
def test_a_serving_engine_evaluates_a_checkpoint_as_transformers_does(engine, evaluated, tmp_path):
    run = evaluated[1]
    expected = greedy_ids(
        AutoModelForCausalLM.from_pretrained(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    )
    arguments = (engine, run.parent / "config.yaml", run / "checkpoints/step-000002", tmp_path)
    assert on_engine_ranks(engine, 1, evaluate_greedily_on, *arguments) == [expected]


def train_and_evaluate_images(config):
    run = shardline.train(config).folder
    return shardline.evaluate(config, model=run / "checkpoints/step-000002")


@pytest.mark.sweep
def test_a_checkpoint_with_images_is_evaluated_and_reported(tiny_vision, tmp_path):
    config = image_config(tiny_vision("llava"), tmp_path, {"data.validation": str(tmp_path / "rows.jsonl")})
    evaluation, _ = on_ranks(2, train_and_evaluate_images, config)
    assert ids_of(evaluation.samples) == validated_ids(tmp_path / "run", 2)
    write_report([evaluation.folder], tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<img") == 4


def greedy_ids(model, tokenizer):
    responses = []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        responses.append(
            model.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, len(ids[0]) :].tolist()
        )
    return responses


def evaluate_pefts_adapter_then_train_it_further(base, folder):
    import peft

    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    model.save_pretrained(folder / "theirs")
    tokenizer = AutoTokenizer.from_pretrained(base)
    expected = greedy_ids(model, tokenizer)
    assert expected != greedy_ids(AutoModelForCausalLM.from_pretrained(base), tokenizer)

    greedy = {"rollout.validation.samples_per_prompt": 1, "rollout.validation.temperature": 0}
    other_rank = grpo_config(base, folder, greedy | {"actor.lora.rank": 4})
    assert ids_of(shardline.evaluate(other_rank, model=folder / "theirs").samples) == expected

    # The config still names the first adapter, which must not be applied to the trained weights again.
    config = grpo_config(base, folder, {"actor.lora.path": str(folder / "theirs"), "train.steps": 1})
    run = shardline.train(config).folder
    shutil.copytree(run / "adapter", folder / "ours")
    for path in (run / "checkpoints/step-000001", run / "model", run / "adapter", folder / "ours"):
        assert ids_of(shardline.evaluate(config, model=path).samples) == validated_ids(run, 1), path


def test_adapters_and_checkpoints_with_lora(tiny, tmp_path):
    on_ranks(1, evaluate_pefts_adapter_then_train_it_further, tiny(), tmp_path)


def train_and_evaluate_rows(base, folder, method, lora_rank):
    overrides = {"data.validation": str(folder / "rows.jsonl"), "actor.lora.rank": lora_rank}
    config = supervised_config(method, base, folder, overrides)
    result = shardline.train(config)
    logged = {name: value for name, value in result.metrics.items() if name.startswith("val/")}
    models = [result.folder, result.folder / "checkpoints/step-000001"]
    if lora_rank:
        models.append(result.folder / "adapter")
    if lora_rank and method != "reward_model":
        models.append(shutil.copytree(result.folder / "adapter", folder / "moved"))
    for evaluation in evaluate_each(config, *models):
        assert {name: evaluation.metrics[name] for name in logged} == pytest.approx(logged, abs=1e-4)
        assert evaluation.samples == []
    metrics = evaluation.metrics

    sampling = grpo_config(base, folder / "rl", {"rollout.validation.samples_per_prompt": 1})
    if method == "reward_model":
        accuracy = metrics["val/accuracy"]
        assert metrics["val/accuracy/stderr"] == pytest.approx(math.sqrt(accuracy * (1 - accuracy) / 4))
        with pytest.raises(UserError, match="is a reward model, which cannot write text"):
            shardline.evaluate(sampling, model=result.folder)
        return
    model = AutoModelForCausalLM.from_pretrained(result.model).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(base)
    if method == "dpo":
        chosen = [answer_log_probs(model, tokenizer, pair["prompt"], pair["chosen"]) for pair in PAIRS]
        error = plain_error([float(log_probs.sum()) for log_probs in chosen])
        assert metrics["val/logps/chosen/stderr"] == pytest.approx(error, rel=1e-4)
        assert metrics["val/rewards/margins"] > 0
    else:  # The jackknife estimates the same error in another way.
        rows = [-answer_log_probs(model, tokenizer, *row.values()) for row in COMPLETIONS]
        without_one = [float(torch.cat(rows[:index] + rows[index + 1 :]).mean()) for index in range(5)]
        assert metrics["val/loss/stderr"] == pytest.approx(4 * plain_error(without_one), rel=0.3)
    assert len(shardline.evaluate(sampling, model=result.folder).samples) == len(PROMPTS)


@pytest.mark.parametrize(
    ("method", "lora_rank"),
    [
        ("dpo", 0),
        pytest.param("dpo", 2, marks=pytest.mark.sweep),
        pytest.param("sft", 2, marks=pytest.mark.sweep),
        pytest.param("reward_model", 0, marks=pytest.mark.sweep),
        pytest.param("reward_model", 2, marks=pytest.mark.sweep),
    ],
)
def test_a_supervised_run_gives_what_it_validated(tiny, tmp_path, method, lora_rank):
    on_ranks(1, train_and_evaluate_rows, tiny(), tmp_path, method, lora_rank)


def evaluate_released_run(folder, name):
    os.chdir(folder)
    config = load_config(f"{name}.yaml", ["data.validation=prompts.csv"])
    main(["export", f"runs/{name}", "exported"])
    of_run, of_export = evaluate_each(config, f"runs/{name}", "exported")
    assert of_run.folder.name == f"{name}-step-000002"
    assert of_run.samples == of_export.samples
    assert ("messages" in of_run.samples[0]) == (name == "episodes")


@pytest.mark.parametrize(
    ("release", "name"), [pytest.param("format-1", "ppo", marks=pytest.mark.sweep), ("format-2", "episodes")]
)
def test_an_unfinished_run_of_an_earlier_release(release, name, tmp_path):
    on_ranks(1, evaluate_released_run, shutil.copytree(RELEASED / release, tmp_path / "copy"), name)


def make_mistakes(run, folder):
    checkpoint = run / "checkpoints/step-000001"
    (folder / "adapter").mkdir()
    (folder / "adapter/adapter_config.json").write_text('{"base_model_name_or_path": "./moved/base"}')
    (folder / "new/evaluations").mkdir(parents=True)
    damaged = shutil.copytree(checkpoint, folder / "damaged")
    (damaged / "__0_0.distcp").write_bytes(b"")

    def config_with(*overrides):
        return load_config(run.parent / "config.yaml", [f"output.dir={folder / 'out'}", *overrides])

    for model, message in {
        "adapter": r"Cannot load ./moved/base(.|\n)*model.path=BASE_MODEL actor.lora.path=",
        "new": "has not saved a model or a checkpoint yet",
        "damaged": "is damaged: __0_0.distcp",
        "nowhere": "There is no model folder",
    }.items():
        with pytest.raises(UserError, match=message):
            shardline.evaluate(config_with(), model=folder / model)
    os.chdir(folder)
    with pytest.raises(UserError, match=r"There is no model folder .*out/mistyped run, and no model"):
        shardline.evaluate(config_with(), model="out/mistyped run")  # The Hub allows no spaces.
    assert not os.listdir(folder / "out/evaluations")

    export_advice = f"is a checkpoint, not a model. Run `shardline export {checkpoint} OUT`"
    for overrides, message in {
        (f"model.path={checkpoint}",): export_advice,
        (f"model.path={checkpoint}/actor",): export_advice,
        (f"kl.reference={run}", "kl.coef=0.1"): f"Use its final model, {run / 'model'}",
        (f"teacher.path={checkpoint}",): export_advice,
        (f"reward.model={folder / 'adapter'}",): "is a LoRA adapter, not a model",
        (f"actor.lora.path={checkpoint}",): "OUT --adapter",
    }.items():
        with pytest.raises(UserError, match=message):
            shardline.train(config_with(*overrides))


def test_a_folder_that_cannot_be_used_gets_advice(evaluated, tmp_path, capsys):
    run = evaluated[1]
    on_ranks(1, make_mistakes, run, tmp_path)
    with pytest.raises(SystemExit):
        main(["--config", str(run / "config.yaml"), "--plan", f"model.path={run}"])
    assert "Use its final model" in capsys.readouterr().err


def validate_in_a_terminal(config_file, *overrides):
    """Returns what the terminal shows."""
    ours, theirs = pty.openpty()
    with open(theirs, "w", buffering=1) as terminal, redirect_stdout(terminal), redirect_stderr(terminal):
        main(["--config", str(config_file), "--validate", *overrides])
        print("END")
        shown = b""
        while b"END" not in shown:
            shown += os.read(ours, 4096)
    return shown.decode()


def test_a_terminal_gets_the_json_and_then_the_table(evaluated, tmp_path):
    run = evaluated[1]
    overrides = [f"model.path={run}", f"output.dir={tmp_path}", "rollout.validation.samples_per_prompt=1"]
    [shown] = on_ranks(1, validate_in_a_terminal, run.parent / "config.yaml", *overrides)
    metrics, end = json.JSONDecoder().raw_decode(shown, shown.index("{"))
    [saved] = tmp_path.glob("evaluations/*/metrics.json")
    assert metrics == json.loads(saved.read_text())
    assert "Results on" in shown[end:]


def evaluate_python_objects(config):
    rows = [
        {"prompt": "a", "data_source": "one"},
        *({"prompt": text, "data_source": "many"} for text in "bc"),
    ]
    evaluation = shardline.evaluate(config, lambda prompts: [len(p) for p in prompts], validation=rows)
    shutil.rmtree(evaluation.folder)
    return evaluation


def test_python_objects_and_an_output_dir_that_cannot_be_written(tiny, tmp_path):
    (tmp_path / "run").write_text("This is a file.")
    [evaluation] = on_ranks(1, evaluate_python_objects, tiny_config(tiny(), tmp_path))
    assert [sample["data_source"] for sample in evaluation.samples] == ["one", "many", "many"]
    assert evaluation.metrics["val-core/many/reward/mean@1/stderr"] == 0
    assert "val-core/one/reward/mean@1/stderr" not in evaluation.metrics  # One prompt has no spread.
