"""The actor as SGLang and vLLM see it: a text-only model, with a checkpoint's config and weight names."""

import json
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from shardline.compat import private_api
from shardline.errors import UserError
from shardline.parallel.shards import Shard
from shardline.weights.building import ModelParts, empty_model, model_config
from shardline.weights.formats import CheckpointFormat
from shardline.weights.loading import StoredModel

# The source files in which each library names the architectures that it implements.
ARCHITECTURE_SOURCES = {
    "sglang": ("srt/models/*.py", "srt/configs/*.py"),
    "vllm": ("model_executor/models/registry.py",),
}


class TextModel:
    """Describes the language model in a checkpoint, without any vision or audio tower. It has no weights."""

    def __init__(self, model_path: str, engine_name: str) -> None:
        stored = StoredModel(model_path)
        architecture = _text_architecture(stored.config)
        if architecture is None:
            raise UserError(
                f"{engine_name} cannot run {model_path}, because transformers has no text-only class for "
                "this model. Set rollout.engine=torch."
            )
        actor_parts = stored.empty(torch.float32, None)
        self.config = stored.config.get_text_config()
        self.config.architectures = [architecture]
        self.config.tie_word_embeddings = actor_parts.tied

        text_parts = ModelParts(empty_model(self.config, torch.float32, None))
        # For example, "model.language_model." in the actor is "model." in the text-only model.
        self._renamed_prefixes = {
            f"{actor_parts.backbone_name}.": f"{text_parts.backbone_name}.",
            f"{actor_parts.head_name}.": f"{text_parts.head_name}.",
        }
        self._format = CheckpointFormat(text_parts.model)

    def config_json(self, text_entries: dict[str, Any]) -> dict[str, Any]:
        """Return the contents of the text-only model's `config.json`, with `text_entries` added."""
        entries = json.loads(self.config.to_json_string(use_diff=False))
        entries.pop("quantization_config", None)  # the actor's weights are dequantized when they are loaded
        entries.pop("_name_or_path", None)  # so that checkpoints of one model share the engine's caches
        return entries | text_entries

    def to_checkpoint_format(self, shards: list[Shard]) -> list[Shard]:
        """Rename and split the actor's shards to match the tensors in a checkpoint of the text-only model."""
        converted = []
        for shard in shards:
            renamed = replace(shard, name=self._rename(shard.name))
            pieces = self._format.pieces(renamed) if renamed.name in self._format.recipes else None
            # A tensor that views cannot convert goes to the library as it is, under its name in the model.
            converted += [renamed] if pieces is None else pieces
        return converted

    def _rename(self, name: str) -> str:
        for actor_prefix, text_prefix in self._renamed_prefixes.items():
            if name.startswith(actor_prefix):
                return text_prefix + name.removeprefix(actor_prefix)
        return name


def supports_model(engine: str, model_path: str) -> bool:
    """Return whether the library implements the text-only architecture of this model."""
    architecture = _text_architecture(model_config(model_path))
    return architecture is not None and implements_architecture(engine, architecture)


def implements_architecture(engine: str, architecture: str) -> bool:
    """Return whether the library has a model class of this name.

    This searches the library's source, because importing it takes many seconds and changes the process.
    """
    spec = find_spec(engine)
    if spec is None or spec.origin is None:
        return False
    package_folder = Path(spec.origin).parent
    for pattern in ARCHITECTURE_SOURCES[engine]:
        for path in package_folder.glob(pattern):
            source = path.read_text("utf-8")
            # The substring test is much faster than the regular expression, and rules out most files.
            if architecture in source and re.search(rf"\b{architecture}\b", source):
                return True
    return False


def _text_architecture(config: PreTrainedConfig) -> str | None:
    """Return the name of the causal language model class for the text part of `config`, if there is one."""
    model_class = private_api.model_class(AutoModelForCausalLM, config.get_text_config())
    return model_class.__name__ if model_class else None
