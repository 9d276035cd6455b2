"""The recipe chain on its real model, for two steps a stage. Each stage starts from the last one's folder."""

import math
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from shardline.config.load import RECIPES
from support.runs import read_metrics, read_samples

pytestmark = [pytest.mark.sweep, pytest.mark.timeout(1200)]


def run_stage(recipe, held_out_file, folder):
    """Runs a recipe by its name, away from the checkout, and returns the metrics of steps 0 to 2."""
    held_out_rows = (RECIPES / "shop" / held_out_file).read_text().splitlines(keepends=True)
    (folder / held_out_file).write_text("".join(held_out_rows[:4]))
    overrides = ["train.steps=2", "train.prompts_per_step=4", f"data.validation={held_out_file}"]
    command = [sys.executable, "-m", "shardline", "--config", f"{recipe}.yaml", *overrides]
    subprocess.run(command, cwd=folder, check=True)
    metrics = read_metrics(folder / "runs" / recipe)
    assert [row["step"] for row in metrics] == [0, 1, 2]
    return metrics


@pytest.fixture(scope="module")
def after_sft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    metrics = run_stage("sft", "replies_held_out.jsonl", folder)
    assert metrics[-1]["val/loss"] < metrics[0]["val/loss"]
    return folder


def test_ppo_gets_the_scores_that_transformers_gives_the_trained_reward_model(after_sft):
    metrics = run_stage("reward_model", "pairs_held_out.jsonl", after_sft)
    assert metrics[0]["val/loss"] == pytest.approx(math.log(2))  # The head starts at zero.
    assert metrics[-1]["val/margin"] != 0

    metrics = run_stage("ppo_reward_model", "complaints_held_out.jsonl", after_sft)
    assert "val-core/default/acc/mean@1" in metrics[-1]

    path = after_sft / "runs/reward_model/model"
    tokenizer = AutoTokenizer.from_pretrained(path)
    reward_model = AutoModelForSequenceClassification.from_pretrained(path)
    first_step, _ = read_samples(after_sft / "runs/ppo_reward_model")
    assert len(first_step) == 4
    for sample in first_step:
        assert sample["prompt"].startswith("Customer: ")  # Only sft.yaml names the template.
        text = f"{sample['prompt']} {sample['response'].removesuffix(tokenizer.eos_token).strip()}"
        with torch.no_grad():
            logits = reward_model(**tokenizer(text + tokenizer.eos_token, return_tensors="pt")).logits
        assert sample["score"] == pytest.approx(logits.item(), abs=1e-4)


def test_dpo_starts_from_the_same_folder(after_sft):
    metrics = run_stage("dpo", "pairs_held_out.jsonl", after_sft)
    assert metrics[0]["val/loss"] == pytest.approx(math.log(2), abs=1e-4)  # The actor equals the reference.
    assert metrics[-1]["val/rewards/margins"] != 0
