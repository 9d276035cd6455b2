"""The actor as SGLang and vLLM see it in a run with images.

The library builds its own class for the whole model, because that class knows where image features enter and
which positions they have. Its vision tower never runs and gets no weights: the requests bring the features.
"""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForMultimodalLM, PreTrainedConfig

from shardline.compat import private_api
from shardline.config.engines import NAMES
from shardline.engine.serving.text_model import implements_architecture
from shardline.parallel.shards import Shard
from shardline.weights.building import empty_model, model_config
from shardline.weights.formats import CheckpointFormat
from shardline.weights.loading import StoredModel

# Matches the names that the libraries give to the weights of towers and projectors.
TOWER_WEIGHTS = re.compile("visual|vision|image|audio|projector|connector|merger")
# SGLang's models accept features only if they embed their inputs with this function.
SGLANG_EMBEDDING_ROUTINE = "general_mm_embed_routine"
# The source of an SGLang model has this word if an image's tokens should attend to each other both ways.
# SGLang does that only with some attention backends, and only for an image that is prefilled in one piece.
SGLANG_TWO_WAY_ATTENTION = "bidirectional"


class ImageTextModel:
    """Describes the whole model of a checkpoint. It has no weights."""

    def __init__(self, model_path: str) -> None:
        stored = StoredModel(model_path)
        actor_parts = stored.empty(torch.float32, None)
        self._text_prefixes = (f"{actor_parts.backbone_name}.", f"{actor_parts.head_name}.")

        self._whole_config = stored.config
        self._whole_config.architectures = [_architecture(stored.config)]
        self._whole_config.tie_word_embeddings = actor_parts.tied
        self.config = self._whole_config.get_text_config()
        self.config.tie_word_embeddings = actor_parts.tied
        self._format = CheckpointFormat(empty_model(self._whole_config, torch.float32, None))

    def config_json(self, text_entries: dict[str, Any]) -> dict[str, Any]:
        """Return the contents of `config.json`, with `text_entries` added for the language model."""
        entries = json.loads(self._whole_config.to_json_string(use_diff=False))
        for section in (entries, entries.get("text_config", {})):
            section.pop("quantization_config", None)  # the actor's weights are dequantized when it is loaded
            section.pop("_name_or_path", None)  # so that checkpoints of one model share the engine's caches
            section |= text_entries  # the libraries look for some of them at the top level
        return entries

    def to_checkpoint_format(self, shards: list[Shard]) -> list[Shard]:
        """Rename and split the shards of the actor's language model to match the tensors in a checkpoint."""
        converted = []
        for shard in shards:
            if shard.name.startswith(self._text_prefixes):
                pieces = self._format.pieces(shard) if shard.name in self._format.recipes else None
                converted += [shard] if pieces is None else pieces
        return converted


def why_no_images(engine: str, model_path: str) -> str | None:
    """Return why the library cannot sample from this model with images, or None if it can."""
    architecture = _architecture(model_config(model_path))
    if architecture is None or not implements_architecture(engine, architecture):
        return f"{NAMES[engine]} has no image-text model like {model_path}"
    if engine == "sglang":
        source = _sglang_source(architecture)
        if SGLANG_EMBEDDING_ROUTINE not in source:
            return f"SGLang's {architecture} does not accept precomputed image features"
        if SGLANG_TWO_WAY_ATTENTION in source:
            return f"SGLang's {architecture} does not always attend both ways within an image"
    return None


def _sglang_source(class_name: str) -> str:
    """Return the text of the files that define an SGLang model class, its first base class, and so on."""
    spec = find_spec("sglang")
    assert spec is not None and spec.origin is not None
    definition = re.compile(rf"^class {class_name}\(\s*(\w+)", re.MULTILINE)
    for path in sorted(Path(spec.origin).parent.glob("srt/models/*.py")):
        source = path.read_text("utf-8")
        match = definition.search(source) if f"class {class_name}(" in source else None
        if match:
            return source + _sglang_source(match[1])
    return ""


def _architecture(config: PreTrainedConfig) -> str | None:
    model_class = private_api.model_class(AutoModelForMultimodalLM, config)
    return model_class.__name__ if model_class else None
