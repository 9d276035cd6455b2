"""Collects the files of a model's folder other than its weights: the config, the tokenizer and the template.

They are copied from the model that the run started from, and edited only where training requires it.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from shardline.compat import private_api
from shardline.model.lora import peft_format
from shardline.model.lora.peft_config import dump_config
from shardline.model.sharded import ShardedModel
from shardline.text import open_text
from shardline.weights.loading import model_folder

TOKENIZER_FILES = [
    "*token*.json",
    "vocab*",
    "merges.txt",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "*.spm",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*",
]
GENERATION_FILES = ["generation_config.json", "*processor*.json"]  # a critic does not need these


def describe(model: ShardedModel) -> dict[str, bytes]:
    """Returns the contents of the files by name. Every role gets the actor's tokenizer."""
    patterns = TOKENIZER_FILES + GENERATION_FILES if model.role == "actor" else TOKENIZER_FILES
    files = _read_files(model.settings.model.path, patterns)

    template = model.settings.template
    if template.endswith(".jinja"):
        with open_text(Path(template)) as stream:
            files["chat_template.jinja"] = stream.read().encode()
    if model.adapter:
        files[peft_format.CONFIG_FILE] = dump_config(model.adapter.plan, model.path)

    source_config = _read_files(model.path, ["config.json"])["config.json"]
    files["config.json"] = edit_config(source_config, _config_changes(model))
    for name, changes in model.settings.file_changes.items():
        files[name] = edit_config(files.get(name, b"{}"), changes)
    return files


def _read_files(path: str, patterns: list[str]) -> dict[str, bytes]:
    folder = model_folder(path, patterns)
    files = {}
    for pattern in patterns:
        for file in folder.glob(pattern):
            if file.is_file():
                files[file.relative_to(folder).as_posix()] = file.read_bytes()
    return files


def _config_changes(model: ShardedModel) -> dict[str, Any]:
    changes: dict[str, Any] = {"dtype": str(model.dtype).removeprefix("torch."), "quantization_config": None}
    if model.base.has_untied_head:
        changes["tie_word_embeddings"] = False
    if model.spec.head == "values":
        # A reward model is exported as a sequence classifier with one label, and a critic as a token one.
        auto_class: Any = AutoModelForSequenceClassification
        if not model.spec.is_trained_reward_model:
            auto_class = AutoModelForTokenClassification
            changes["classifier_dropout"] = 0.0
        model_class = private_api.model_class(auto_class, model.base.hf_config)
        changes["architectures"] = [model_class.__name__] if model_class else None
        changes["id2label"] = {"0": "LABEL_0"}
        changes["label2id"] = {"LABEL_0": 0}
        changes["num_labels"] = None
    return changes


def edit_config(content: bytes, changes: Mapping[str, Any]) -> bytes:
    """Applies changes to a `config.json`. The value None removes a key.

    A nested `text_config` is changed only where it already has the key. If nothing changes, the bytes are
    returned as they were.
    """
    config = json.loads(content)
    text_config = config.get("text_config") or {}
    for key, value in changes.items():
        found = _replace_key(config, key, value)
        if not found and value is not None:
            config[key] = value
        if text_config and key == "pad_token_id":  # A sequence classifier reads it from there.
            text_config[key] = value
        _replace_key(text_config, key, value)
    if config == json.loads(content):
        return content
    return json.dumps(config, indent=2).encode()


def _replace_key(config: dict[str, Any], key: str, value: Any) -> bool:
    """Sets or removes an existing key, and returns whether there was one."""
    # Older configs spell `dtype` as `torch_dtype`.
    spellings = [spelling for spelling in (key, f"torch_{key}") if spelling in config]
    for spelling in spellings:
        if value is None:
            del config[spelling]
        else:
            config[spelling] = value
    return bool(spellings)
