"""Pretrained models under torchrun: the recipe learns, and engine and trainer agree on a real model."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest
from transformers import AutoModelForMultimodalLM, AutoProcessor, pipeline

from shardline.config.schema import DataConfig
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.renderer import Renderer
from shardline.rendering.tokenizer import load_tokenizer, stop_ids
from support.chat_formats import ARGUMENTS, FORMATS, add_turn, answer, start_conversation, survive_turn
from support.engines import needs_vllm
from support.runs import read_metrics, read_samples

ROOT = Path(__file__).parents[2]
GSM8K = ROOT.parent / "shared/data/gsm8k/train.jsonl"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    subprocess.run([*launcher, ROOT / "train.py", *arguments], check=True)


@pytest.mark.timeout(1200)
def test_the_ppo_recipe_learns(tmp_path):
    torchrun(1, "--config", "ppo.yaml", f"output.dir={tmp_path}")
    steps = read_metrics(tmp_path)
    assert len(steps) == 20
    assert steps[0]["critic/score/mean"] < 0.5
    assert fmean(step["critic/score/mean"] for step in steps[-5:]) >= 0.85
    assert max(step["actor/ref_kl"] for step in steps) < 1


@needs_vllm
@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_the_ppo_recipe_learns_on_vllm(tmp_path):
    torchrun(2, "--config", "ppo.yaml", f"model.path={SMOL}", "rollout.engine=vllm", f"output.dir={tmp_path}")
    scores = [step["critic/score/mean"] for step in read_metrics(tmp_path)]
    assert fmean(scores[-5:]) >= fmean(scores[:3]) + 0.2


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K")
@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["torch", "sglang", "vllm"])
def test_engine_and_trainer_agree_after_a_large_update(tmp_path, engine):
    if not find_spec(engine):
        pytest.skip(f"needs {engine}")
    settings = {
        "model.path": SMOL,
        "data.train": str(GSM8K),
        "data.prompt_key": "question",
        "rollout.engine": engine,
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 12,
        "reward.function": "gsm8k",
        "algorithm.advantage": "grpo",
        "algorithm.entropy_bonus": 0.1,  # the update must move the model even if no answer is right
        "kl.placement": "loss",
        "actor.lr": 1e-4,
        "parallel.sequence": 2,  # of 9 heads and 3 KV heads
        "train.steps": 2,
        "train.prompts_per_step": 2,
        "output.dir": str(tmp_path / "run"),
    }
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    torchrun(2, "--config", tmp_path / "config.yaml")
    steps = read_metrics(tmp_path / "run")
    assert [step["training/rollout_logprob_gap/max"] < 1e-3 for step in steps] == [True, True]
    # The reference holds the weights that an engine without the reshard would still have.
    assert abs(steps[1]["actor/ref_kl"]) > 1e-2


def test_granites_own_template_takes_a_call_that_is_cut_off_anywhere():
    tokenizer = load_tokenizer(GRANITE)
    renderer = Renderer(PromptEncoder(DataConfig(), tokenizer), stop_ids(GRANITE, tokenizer))
    turn = FORMATS["qwen3"].call + tokenizer.eos_token
    ids = renderer.encode(turn)
    for length in range(len(ids) + 1):
        calls = survive_turn(renderer, ids[:length], errors_as_text=length % 2 == 0)
        assert all(call.arguments == ARGUMENTS for call in calls)
    assert calls

    conversation = start_conversation(renderer)
    add_turn(conversation, turn)
    answer(conversation)
    expected = tokenizer.apply_chat_template(
        conversation.messages, conversation.tools, add_generation_prompt=True
    )
    assert conversation.context == expected["input_ids"]


@pytest.mark.sweep
@pytest.mark.parametrize("through_openai", [False, True])
def test_granite_calls_a_real_tool_and_is_trained_on_the_episode(tmp_path, through_openai):
    own = ["agent.tools=[]", "agent.function=calculator.py:agent"] * through_openai
    whole = ["actor.lora.rank=0", "actor.lr=1e-6"] * (not through_openai)
    torchrun(
        1,
        "--config",
        "granite_tools.yaml",
        "train.steps=1",
        "train.prompts_per_step=1",
        f"output.dir={tmp_path}",
        *own,
        *whole,
    )
    [step], [samples] = read_metrics(tmp_path), read_samples(tmp_path)
    assert step["actor/grad_norm"] > 0 and step["training/rollout_logprob_gap/max"] < 1e-3
    used = [
        sample for sample in samples if [m["role"] for m in sample["messages"]][-2:] == ["tool", "assistant"]
    ]
    assert any(sample["extras"]["acc"] and 0 in sample["response_mask"] for sample in used)
    chat = pipeline("text-generation", str(tmp_path / "model"))
    assert (
        "Paris"
        in chat([{"role": "user", "content": "The capital of France?"}], max_new_tokens=12, do_sample=False)[
            0
        ]["generated_text"][-1]["content"]
    )


@pytest.mark.sweep
def test_smolvlm_trains_on_text_and_its_export_sees_an_image(tmp_path):
    from PIL import Image

    keys = ["model.path=HuggingFaceTB/SmolVLM-256M-Instruct", "teacher.path=null", "algorithm.advantage=grpo"]
    keys += ["reward.function=support.runs:vowel_share", "rollout.samples_per_prompt=4", "data.validation=[]"]
    keys += ["train.steps=1", "train.prompts_per_step=2", "actor.lr=1e-6", f"output.dir={tmp_path}"]
    subprocess.run(
        [sys.executable, ROOT / "train.py", "--config", "distill.yaml", *keys],
        check=True,
        env=os.environ | {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'tests'}"},
    )
    [step], [samples] = read_metrics(tmp_path), read_samples(tmp_path)
    assert step["actor/grad_norm"] > 0 and step["training/rollout_logprob_gap/max"] < 1e-3
    assert all(len(sample["prompt"].split()) > 4 for sample in samples), "the template dropped the question"
    processor = AutoProcessor.from_pretrained(tmp_path / "model", do_image_splitting=False)
    asking = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What color is this?"}]}
    ]
    text = processor.apply_chat_template(asking, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.new("RGB", (64, 64), "red")], return_tensors="pt")
    ids = AutoModelForMultimodalLM.from_pretrained(tmp_path / "model").generate(**inputs, max_new_tokens=12)
    assert "red" in processor.decode(ids[0, inputs.input_ids.shape[1] :]).lower()
