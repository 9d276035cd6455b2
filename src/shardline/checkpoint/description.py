"""An export's files other than its weights: the source's own, but for what training has changed."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoModelForTokenClassification

from shardline.compat import private_api
from shardline.model.lora.peft_format import SETTINGS
from shardline.model.sharded import ShardedModel
from shardline.text import open_text
from shardline.weights.loading import model_folder

TOKENIZER = [
    "*token*.json",
    "vocab*",
    "merges.txt",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "*.spm",
    "tekken.json",
]
TEMPLATES = ["chat_template.*", "additional_chat_templates/*"]
OTHERS = ["generation_config.json", "*processor*.json"]


def _files(path: str, patterns: list[str]) -> dict[str, bytes]:
    folder = model_folder(path, patterns)
    found = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def edited(config: bytes, changes: Mapping[str, Any]) -> bytes:
    """A change to None removes a key. The text config follows where it has the key. No change, same bytes."""
    settings = json.loads(config)
    for part in filter(None, (settings, settings.get("text_config"))):
        for key, value in changes.items():
            spellings = [each for each in (key, f"torch_{key}") if each in part]
            for spelling in spellings or [key] * (part is settings):
                part.pop(spelling, None) if value is None else part.update({spelling: value})
    return config if settings == json.loads(config) else json.dumps(settings, indent=2).encode()


def describe(model: ShardedModel) -> dict[str, bytes]:
    """The tokenizer is the actor's."""
    run, values = model.config, model.spec.head == "values"
    files = _files(run.model.path, TOKENIZER + TEMPLATES + OTHERS * (not values)) | _files(
        model.path, ["config.json"]
    )
    if run.data.template.endswith(".jinja"):
        with open_text(Path(run.data.template)) as template:
            files["chat_template.jinja"] = template.read().encode()
    changes: dict[str, Any] = {"dtype": str(model.dtype).removeprefix("torch."), "quantization_config": None}
    if model.base.head_apart:
        changes["tie_word_embeddings"] = False
    if values:
        kind = private_api.model_class(AutoModelForTokenClassification, model.base.hf_config)
        labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "num_labels": None}
        changes |= {"architectures": [kind.__name__] if kind else None, "classifier_dropout": 0.0, **labels}
    if model.adapter:
        files[SETTINGS] = model.adapter.plan.settings(model.path)
    return files | {"config.json": edited(files["config.json"], changes)}
