"""Whole training runs on tiny models."""

import json
from pathlib import Path

import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from shardline.config.load import from_dict, load_config
from shardline.config.user_objects import NO_USER_OBJECTS
from support.ranks import on_ranks

PROMPTS = [
    "a cat",
    "the dog ran",
    "we saw it on tuesday",
    "we saw it on monday",
    "so",
    "1+2=",
    "good day",
    "no",
]


def vowel_share(solution_str, **_):
    """A reward that a tiny model can learn, and that varies within every group."""
    return sum(letter in "aeiou" for letter in solution_str) / max(1, len(solution_str))


def tiny_config(model, folder, overrides=None):
    """Three steps of PPO into `folder`/run. `overrides` maps dotted keys to values."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in PROMPTS))
    settings = {
        "model.path": model,
        "data.train": str(folder / "prompts.jsonl"),
        "data.max_prompt_tokens": 32,
        "rollout.engine": "torch",
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 8,
        "reward.function": "support.runs:vowel_share",
        "reward.workers": 1,
        "train.steps": 3,
        "train.prompts_per_step": 4,
        "train.prompts_per_update": 2,
        "actor.lr": 1e-3,
        "critic.lr": 1e-3,
        "output.dir": str(folder / "run"),
        "output.samples": "all",
        **(overrides or {}),
    }
    if settings.get("algorithm.advantage", "gae") != "gae" and "critic.lr" not in (overrides or {}):
        del settings["critic.lr"]
    nested = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    (folder / "config.yaml").write_text(yaml.safe_dump(nested))
    return load_config(str(folder / "config.yaml"), [])


def rows_config(model, folder, rows, overrides):
    """Writes the rows to `folder`/rows.jsonl. Each step trains on all of them, into `folder`/run."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "model.path": model,
        "data.train": str(folder / "rows.jsonl"),
        "train.prompts_per_step": len(rows),
        "output.dir": str(folder / "run"),
        "output.trackers": [],
    }
    return from_dict(settings | overrides)


def train(config, user_objects=NO_USER_OBJECTS):
    from shardline import trainer

    return trainer.train(config, user_objects)


def train_each(*configs):
    for config in configs:
        train(config)


def train_on(ranks, *configs):
    """Trains the configs one after another on the same ranks."""
    on_ranks(ranks, train_each, *configs)


def read_metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def read_samples(run):
    """Per step, its written samples."""
    files = sorted((Path(run) / "samples").glob("step-*.jsonl"))
    return [[json.loads(line) for line in file.read_text().splitlines()] for file in files]


def board(run, tag):
    """The steps and values under a tag, as TensorBoard would show them."""
    events = EventAccumulator(
        str(Path(run, "tensorboard")), tensor_size_guidance={}, size_guidance={"tensors": 0}
    )
    return [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in events.Reload().Tensors(tag)]
