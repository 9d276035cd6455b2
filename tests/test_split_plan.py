"""`--plan` for `rollout.ranks`: each side's memory, and colocated ranks against splits."""

import re

import numpy as np
import pytest

from shardline.cli import main
from shardline.plan.activations import GroupShape
from shardline.plan.carry_over import mean_longest_response
from shardline.plan.placement import recommend
from shardline.plan.step_samples import Expectations, response_lengths
from support.big import save_big_config

TASK = (
    "data.max_prompt_tokens=64 rollout.max_new_tokens=8192 rollout.samples_per_prompt=4 "
    "train.prompts_per_step=64 algorithm.advantage=grpo kl.coef=0 parallel.sequence=2"
)
SPLIT = "rollout.lag=1 rollout.ranks=4"
GB_IN_BFLOAT16 = 2 * 7.62e9 / 2**30  # Qwen2.5-7B


@pytest.fixture
def plan(tmp_path, capsys):
    path = save_big_config(tmp_path, "lora_7b")

    def plan(arguments):
        main(["--plan", f"model.path={path}", *f"{TASK} {arguments}".split()])
        return capsys.readouterr().out

    return plan


def placements(text):
    """Returns the seconds of sampling, of training and of the step, by `rollout.ranks`."""
    rows = re.findall(r"(?m)^  (\d+)(?: \(colocated\))? +[\d.]+ +([\d.]+) +([\d.]+) +([\d.]+)", text)
    return {int(ranks): [float(cell) for cell in cells] for ranks, *cells in rows}


def seconds(text, phase):
    return float(re.search(rf"(?m)^  {phase} +([\d.]+)", text.partition("Predicted")[2])[1])


def test_each_side_has_its_own_models_and_settings(plan):
    text = plan(f"--ranks 12 --device-gb 80 {SPLIT}")
    trainers, samplers = text.split("fullest of 8 training ranks")[1].split("fullest of 4 sampling ranks")
    assert "Plan for 12 x 80 GB" in text
    assert "It fits" in trainers and "It fits" in samplers
    assert "engine" not in trainers and "rollout." not in trainers
    assert "update_actor" not in samplers and "parallel." not in samplers

    float32_shard = float(re.search(r"update_actor +actor +([\d.]+)", trainers)[1])
    assert float32_shard == pytest.approx(2 * GB_IN_BFLOAT16 / 8, rel=0.01)
    engine, staged = re.search(r"gen +engine +([\d.]+).*\n +actor +([\d.]+)", samplers).groups()
    assert float(staged) == pytest.approx(GB_IN_BFLOAT16 / 4, rel=0.01)
    assert float(engine) == pytest.approx(GB_IN_BFLOAT16, rel=0.01)


def test_the_advice_for_each_side_fits(plan):
    text = plan(f"--ranks 6 --device-gb 16 {SPLIT}")
    assert text.count("It does not fit") == 2
    advice = r" ranks, this would take .*\n((?:  .*\n)+)"
    training_ranks, for_trainers = re.search(rf"On (\d+) training{advice}", text).groups()
    for_samplers = re.search(rf"On these sampling{advice}", text)[1]
    text = plan(f"--ranks {int(training_ranks) + 4} --device-gb 16 {SPLIT} {for_trainers} {for_samplers}")
    assert text.count("It fits:") == 2


def test_a_split_takes_as_long_as_its_slower_side_and_the_recommendation_can_be_pasted(plan):
    common = "--ranks 8 --gpu H100 --mean-response 2000 --tool-seconds 20 algorithm.epochs=6"
    text = plan(common)
    rows = placements(text)
    assert list(rows) == [0, 2, 4, 6]  # parallel.sequence rules out the others.
    sampling, training, colocated_step = rows.pop(0)
    assert colocated_step == seconds(text, "step") == pytest.approx(sampling + training, abs=0.11)
    for ranks, (split_sampling, split_training, step) in rows.items():
        assert split_sampling > sampling > 20
        # Fewer ranks have less memory to spare, so they may also recompute and gather more.
        assert 0.9 < split_training / (training * 8 / (8 - ranks)) < 1.7
        assert 0 <= step - max(split_sampling, split_training) < 0.5

    best = min(rows, key=lambda ranks: rows[ranks][2])
    assert f"Recommended: rollout.lag=1 rollout.ranks={best}," in text
    assert seconds(plan(f"{common} rollout.lag=1 rollout.ranks={best}"), "step") == rows[best][2]
    in_turns = plan(f"{common} rollout.ranks={best}")
    assert seconds(in_turns, "step") == pytest.approx(sum(rows[best][:2]), abs=0.5)


def test_no_split_is_recommended_if_the_engines_are_always_busy(plan):
    text = plan("--ranks 4 --gpu H200 rollout.max_new_tokens=128 train.prompts_per_step=256")
    assert list(placements(text)) == [0, 2]
    assert "Recommended: rollout.ranks=0." in text


def test_sampling_counts_carry_over_and_dynamic_sampling(plan):
    common = "--ranks 1 parallel.sequence=1 --gpu H200 --mean-response 1000 actor.lora.rank=8"
    plain = plan(common)
    assert seconds(plan(f"{common} rollout.carry_over=0.5"), "gen") < 0.7 * seconds(plain, "gen")
    filtered = plan(f"{common} algorithm.filter_groups=score algorithm.filter_prompts=512")
    assert seconds(filtered, "gen") > 1.5 * seconds(plain, "gen")
    assert seconds(filtered, "update_actor") == pytest.approx(seconds(plain, "update_actor"), rel=0.25)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpu H100 --mean-response 9000", "at most 8192 tokens"),
        ("--device-gb 80 --tool-seconds 5", "need --gpu"),
        ("--gpu H100 --mean-response 0", "must be above 0"),
        ("--gpu H100 --response-spread 1", "goes with --mean-response"),
        ("--gpu H100 --mean-response 9 --response-spread nan", "from 0 to 3"),
    ],
)
def test_bad_expectations_are_refused(plan, capsys, arguments, message):
    with pytest.raises(SystemExit):
        plan(f"--ranks 8 {arguments}")
    assert message in capsys.readouterr().err


def test_a_small_gain_is_not_recommended():
    assert recommend({0: 100, 2: 95, 4: 120}) == 0
    assert recommend({0: 100, 2: 95, 4: 80}) == 4
    assert recommend({2: 95, 4: 120}) == 2
    assert recommend({}) is None


@pytest.mark.parametrize(("mean", "spread"), [(1000, 0.3), (1000, 0.7), (15000, 1), (20000, 3)])
def test_lengths_have_the_mean_and_the_spread_that_were_asked_for(mean, spread):
    lengths = np.array(response_lengths(GroupShape(8, 20000, 8), 512, Expectations(mean, spread)))
    assert lengths.mean() == pytest.approx(mean, abs=1)
    assert 1 <= lengths.min() <= lengths.max() <= 20000
    if mean == 1000:  # Hardly any of these is cut off.
        assert np.log(lengths).std() == pytest.approx(spread, rel=0.05)


def test_carry_over_shortens_only_a_tail():
    assert mean_longest_response([100] * 64, 0.25) == 100
    one_long_group = [100] * 63 + [250]
    assert mean_longest_response(one_long_group, 0) == 250
    assert mean_longest_response(one_long_group, 0.25) == 100  # It ends within its three steps.
    assert mean_longest_response([100] * 48 + [1000] * 16, 0.25) > 300  # These are due before they end.
