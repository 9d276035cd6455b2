"""Whole runs with images, on tiny models and with the torch engine."""

import json
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoProcessor

from shardline.checkpoint.export import export_checkpoint
from shardline.config.user_objects import UserObjects
from shardline.engine.interface import Response
from shardline.errors import UserError
from shardline.monitor.report import write_report
from shardline.trainer import LOOPS
from shardline.trials import preview
from support.agents import call
from support.episode_runs import stop_after
from support.image_agents import camera
from support.image_cases import plain_vision_model
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, rows_config, train, train_on
from support.steps import start_run, take_step
from support.tiny_vision import random_picture

# The first two have the same text and the same size.
ROWS = [
    {"prompt": "<image>Who?", "images": ["0.png"], "answer": "0"},
    {"prompt": "<image>Who?", "images": ["1.png"], "answer": "1"},
    {"prompt": "No image", "answer": ""},
    {"prompt": "a<image>b<image>", "images": ["2.png", "0.png"], "answer": "20"},
]


def image_config(model, folder, overrides=None, rows=ROWS):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(3):
        random_picture(seed).save(folder / f"{seed}.png")
    settings = {"data.shuffle": False, "train.steps": 2, "actor.lr": 1e-3}
    if "train.method" not in (overrides or {}):
        settings |= {
            "data.max_prompt_tokens": 128,
            "rollout.engine": "torch",
            "rollout.samples_per_prompt": 2,
            "rollout.max_new_tokens": 6,
            "reward.function": "support.runs:vowel_share",
            "reward.workers": 1,
            "algorithm.advantage": "grpo",
            "kl.coef": 0,
            "output.samples": "all",
        }
    return rows_config(model, folder, rows, settings | (overrides or {}))


def plain_log_probs(model, processor, text, seeds, response_ids=None):
    """Returns the ids and the log-prob of each but the first. Placeholders have no probability in RL."""
    images = [[random_picture(int(seed)) for seed in seeds]] if seeds else None
    inputs = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
    if response_ids is not None:
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([response_ids])], 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    logits = model(**inputs).logits[0, :-1]
    if response_ids is not None:
        logits[:, model.config.image_token_id] = -torch.inf
    ids = inputs["input_ids"][0]
    return ids.tolist(), logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def sees_its_images(ground_truth, images, prompt, solution_str):
    assert [image.tobytes() for image in images] == [random_picture(int(s)).tobytes() for s in ground_truth]
    assert prompt.count("<image>") == len(images)
    return len(set(solution_str))


def trl_reward(completions, answer, **columns):
    assert [image is not None for image in columns["image"]] == list(map(bool, answer))
    return [0.0] * len(completions)


def test_rows_with_images_are_sampled_scored_trained_and_shown(tiny_vision, tmp_path):
    model = tiny_vision("llava")
    config = image_config(model, tmp_path, {"data.validation": str(tmp_path / "rows.jsonl")})
    rewards = UserObjects(rewards=[sees_its_images, trl_reward])
    with ExitStack() as stack:
        run = start_run(
            replace(config, output=replace(config.output, dir=str(tmp_path / "one"))), stack, rewards
        )
        batch, _ = take_step(run)
        assert run.config.model.vision is True
        assert run._job.inputs.images.num_processed == 3

    plain = plain_vision_model(model)
    processor = AutoProcessor.from_pretrained(model)
    expected = []
    for sample in batch.samples:
        prompt = sample.prompt
        ids, log_probs = plain_log_probs(plain, processor, prompt.text, prompt.answer, sample.ids.tolist())
        assert ids == [*prompt.ids, *sample.ids]
        expected.append(log_probs[-len(sample.ids) :].detach())
    assert_close(batch.sampler_log_probs, torch.cat(expected), atol=1e-4, rtol=0)
    assert_close(batch.old_log_probs, torch.cat(expected), atol=1e-4, rtol=0)

    train(config, rewards)
    lines = read_samples(config.output.dir)[0]
    assert [line["prompt_ids"] for line in lines] == [sample.prompt.ids.tolist() for sample in batch.samples]
    assert [len(line.get("images", [])) for line in lines[::2]] == [1, 1, 0, 2]
    write_report([Path(config.output.dir)], tmp_path / "report.html")
    shown = re.findall(r'<img src="(data:image/jpeg;base64,[^"]+)"', (tmp_path / "report.html").read_text())
    assert len(set(shown)) == 3

    assert "tokens for each image: 16" in preview(config)
    random_picture(9).save(tmp_path / "0.png")
    with pytest.raises(UserError, match="another set of prompts"):
        train(replace(config, train=replace(config.train, steps=3)), rewards)


def test_images_need_a_model_and_a_run_that_can_see(tiny, tiny_vision, tmp_path):
    with pytest.raises(UserError, match=r"rows\.jsonl, line 1: .*model\.vision=true"):
        preview(image_config(tiny_vision("llava"), tmp_path, {"model.vision": False}))
    with pytest.raises(UserError, match="has no image processor"):
        preview(image_config(tiny(), tmp_path))


GALLERY = {
    "agent.environment": "support.image_agents:Gallery",
    "agent.max_turns": 3,
    "rollout.carry_over": 0.5,
    "train.steps": 3,
}


def train_with_a_stop(config):
    stop_after(config, 1)
    train(config)


@pytest.mark.slow
def test_episodes_with_images_are_the_same_on_two_ranks_and_after_a_resume(tiny_vision, tmp_path):
    model = tiny_vision("qwen3_vl")
    straight = image_config(model, tmp_path / "a", GALLERY)
    resumed = image_config(model, tmp_path / "b", GALLERY)
    train(straight)
    on_ranks(2, train_with_a_stop, resumed)

    assert read_samples(straight.output.dir) == read_samples(resumed.output.dir)
    for ours, theirs in zip(read_metrics(straight.output.dir), read_metrics(resumed.output.dir), strict=True):
        assert ours["actor/grad_norm"] == pytest.approx(theirs["actor/grad_norm"], rel=1e-3)
    assert sum(record["rollout/stale_tokens"] for record in read_metrics(resumed.output.dir))
    lines = [line for step in read_samples(resumed.output.dir) for line in step]
    digests = {digest for line in lines for digest in line["images"] + line.get("response_images", [])}
    assert any("response_images" in line for line in lines)
    assert digests == {path.stem for path in Path(resumed.output.dir, "samples/images").iterdir()}


class Photographer:
    """An engine that calls the camera until it has three images, whatever the row began with."""

    ranks = 1

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def run(self, feed):
        finished = []
        while requests := feed.poll(finished, {}, 256)[0]:
            finished = []
            for request in requests:
                text = call("camera") if len(request.images) < 3 else "ok"
                ids = self.tokenizer.encode(text + "</s>", add_special_tokens=False)[request.offset :]
                finished.append(Response(request.key, np.int32(ids), np.zeros(len(ids), np.float32), "stop"))


def test_a_resumed_episode_keeps_the_image_that_its_tool_would_not_return_again(tiny_vision, tmp_path):
    overrides = {"agent.tools": ["given"], "rollout.carry_over": 1.0, "train.prompts_per_step": 2}
    config = image_config(tiny_vision("llava"), tmp_path, overrides | {"rollout.max_new_tokens": 99})
    first_images = []
    saved = None
    for name in ("straight", "resumed"):
        with ExitStack() as stack:
            output = replace(config.output, dir=str(tmp_path / name))
            run = start_run(replace(config, output=output), stack, UserObjects(tools=[camera]))
            job = run._job
            rollouts = job.components.rollouts
            rollouts._training_rounds.engine = Photographer(run.tokenizer)
            if saved is None:
                earlier_image = rollouts.rollout().samples[0].images[0].digest
                saved = json.loads(json.dumps([job.stream.state_dict(), rollouts.state_dict()]))
                rollouts.end_step()
            else:
                job.stream.load_state_dict(saved[0])
                rollouts.load_state_dict(saved[1])
            samples = []
            for _ in range(3):
                samples += [sample for sample in rollouts.rollout().samples if sample.prompt.position == 2]
                rollouts.end_step()
            first_images.append([job.inputs.images.file(sample.images[0].digest) for sample in samples])
            assert earlier_image not in job.inputs.images  # No sample needs it any more.
    assert len(first_images[0]) == 2 and first_images[0] == first_images[1]


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def answer(text):
    return [{"role": "assistant", "content": text}]


# Each row, with its images, its prompt as the template writes it, and its answers.
ONE = "<s>user:<image>Who?</s><s>assistant:"
SFT_CASES = [
    ({"messages": chat("Who?", "cat"), "images": ["0.png"]}, "0", ONE, ["cat"]),
    ({"prompt": chat("<image>Who?"), "completion": answer("dog"), "images": ["1.png"]}, "1", ONE, ["dog"]),
    (
        {"conversations": [{"from": "human", "value": "<image>Who?"}, {"from": "gpt", "value": "owl"}]}
        | {"images": "2.png"},
        "2",
        ONE,
        ["owl"],
    ),
    ({"messages": chat("Hi", "ho")}, "", "<s>user:Hi</s><s>assistant:", ["ho"]),
    (
        {
            "prompt": chat("<image>a", "b", "<image>c"),
            "completion": answer("d"),
            "images": ["1.png", "0.png"],
        },
        "10",
        "<s>user:<image>a</s><s>assistant:b</s><s>user:<image>c</s><s>assistant:",
        ["d"],
    ),
    ({"prompt": "<image>is a", "completion": " cat", "images": ["0.png"]}, "0", "<image>is a", [" cat"]),
]
PAIR_CASES = [
    ({"prompt": chat("Who?"), "chosen": answer("cat"), "rejected": answer("dog"), "images": ["0.png"]}, "0"),
    (
        {"chosen": chat("<image>Who?", "cat"), "rejected": chat("<image>Who?", "dog"), "images": ["1.png"]},
        "1",
    ),
    ({"chosen": chat("Who?", "cat"), "rejected": chat("Who?", "dog"), "images": ["2.png"]}, "2"),
]


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_supervised_step_has_the_gradient_of_plain_transformers(tiny_vision, tmp_path, method):
    model = tiny_vision("llava")
    cases = SFT_CASES if method == "sft" else [(*case, ONE, ["cat", "dog"]) for case in PAIR_CASES]
    config = image_config(model, tmp_path, {"train.method": method}, [case[0] for case in cases])
    with ExitStack() as stack:
        batch, metrics = take_step(start_run(config, stack), LOOPS[method].train_step)

    plain = plain_vision_model(model, train_vision=False)
    processor = AutoProcessor.from_pretrained(model)
    samples = iter(batch.samples)
    trained = []
    for _, seeds, prompt, answers in cases:
        for text in answers:
            ids, log_probs = plain_log_probs(plain, processor, f"{prompt}{text}</s>", seeds)
            sample = next(samples)
            assert [*sample.prompt.ids, *sample.ids][-len(ids) :] == ids
            assert len(sample.prompt.images) == len(seeds)
            trained.append(log_probs[-len(text) - 1 :])
    if method == "sft":
        loss = -torch.cat(trained).mean()
    else:
        ratios = torch.stack([row.sum() - row.sum().detach() for row in trained]).view(-1, 2)
        loss = -F.logsigmoid(config.dpo.beta * (ratios[:, 0] - ratios[:, 1])).mean()
    loss.backward()
    gradients = [weight.grad for weight in plain.parameters() if weight.grad is not None]
    assert metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert metrics["actor/grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm(gradients).item(), rel=1e-3
    )


def test_a_reward_model_learns_which_image_goes_with_an_answer(tiny_vision, tmp_path):
    rows = [
        {"prompt": chat("Who?"), "chosen": answer(right), "rejected": answer(wrong), "images": [file]}
        for file, right, wrong in (("0.png", "cat", "dog"), ("1.png", "dog", "cat"))
    ]
    overrides = {"train.method": "reward_model", "train.steps": 12, "actor.lr": 5e-3}
    config = image_config(tiny_vision("gemma3"), tmp_path, overrides, rows)
    train(config)
    assert (
        read_metrics(config.output.dir)[-1]["train/loss"] < 0.3
    )  # Without the images, it is log(2) or more.


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("a", "<image>"), "images": ["0.png"]}, "assistant has an image"),
        ({"input_ids": [5, 6], "images": ["0.png"]}, "has images, but no text"),
        ({"prompt_ids": [5], "response_ids": [6], "images": ["ab12"]}, "sample had images"),
    ],
)
def test_a_supervised_row_whose_images_cannot_be_used_is_named(tiny_vision, tmp_path, row, message):
    config = image_config(tiny_vision("llava"), tmp_path, {"train.method": "sft"}, [row])
    with ExitStack() as stack, pytest.raises(UserError, match=f"line 1: .*{message}"):
        start_run(config, stack)


TRAINED_TOWER = {"algorithm.advantage": "gae", "critic.lr": 1e-3, "kl.coef": 0.01, "model.train_vision": True}


def refusal_of(config):
    with pytest.raises(UserError) as error:
        train(config)
    return str(error.value)


def tower_weights(path):
    weights = plain_vision_model(str(path)).named_parameters()
    return torch.cat([weight.flatten() for name, weight in weights if "visual" in name])


@pytest.mark.sweep
def test_a_trained_tower_resumes_on_another_layout_and_is_exported(tiny_vision, tmp_path):
    model = tiny_vision("qwen3_vl")
    straight = image_config(model, tmp_path / "a", TRAINED_TOWER)
    first_step = image_config(
        model, tmp_path / "b", TRAINED_TOWER | {"train.steps": 1, "parallel.pipeline": 2}
    )
    resumed = image_config(model, tmp_path / "b", TRAINED_TOWER)
    train_on(2, first_step)
    train_on(1, straight, resumed)
    responses = [
        [line["response"] for step in read_samples(config.output.dir) for line in step]
        for config in (straight, resumed)
    ]
    assert responses[0] == responses[1]

    source = tower_weights(model)
    for role in ("actor", "critic"):
        towers = []
        for name, config in (("straight", straight), ("resumed", resumed)):
            export_checkpoint(Path(config.output.dir), tmp_path / f"{name}-{role}", role)
            towers.append(tower_weights(tmp_path / f"{name}-{role}"))
        change = (towers[0] - source).abs().mean()
        assert change > 1e-4
        assert (towers[0] - towers[1]).abs().mean() < 0.01 * change
    assert_close(tower_weights(Path(resumed.output.dir, "model")), tower_weights(tmp_path / "resumed-actor"))

    frozen = replace(resumed, model=replace(resumed.model, train_vision=False))
    [message] = on_ranks(1, refusal_of, frozen)
    assert "model.train_vision" in message
