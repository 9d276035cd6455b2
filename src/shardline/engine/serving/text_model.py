"""The actor as a serving library is shown it: its text side alone, with a checkpoint's config and names."""

import json
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from shardline.compat import private_api
from shardline.errors import UserError
from shardline.parallel.shards import Shard
from shardline.weights.building import ModelParts, empty_model, model_config
from shardline.weights.formats import Format
from shardline.weights.loading import StoredModel

MODEL_LISTS = {
    "sglang": ("srt/models/*.py", "srt/configs/*.py"),
    "vllm": ("model_executor/models/registry.py",),
}


def _architecture(config: Any) -> str | None:
    found = private_api.model_class(AutoModelForCausalLM, config.get_text_config())
    return found.__name__ if found else None


def knows(engine: str, path: str) -> bool:
    """By its source, since importing it takes many seconds and sets up the process for it."""
    name, spec = _architecture(model_config(path)), find_spec(engine)
    if not (name and spec and spec.origin):
        return False
    files = (file for pattern in MODEL_LISTS[engine] for file in Path(spec.origin).parent.glob(pattern))
    return any(re.search(rf"\b{name}\b", text) for file in files if name in (text := file.read_text("utf-8")))


class TextModel:
    def __init__(self, path: str, engine: str) -> None:
        stored = StoredModel(path)
        if not (architecture := _architecture(stored.config)):
            raise UserError(f"{engine} cannot run {path} without its towers. Set rollout.engine=torch.")
        whole = stored.empty(torch.float32, None)
        self.config = stored.config.get_text_config()
        self.config.architectures, self.config.tie_word_embeddings = [architecture], whole.tied
        text = ModelParts(empty_model(self.config, torch.float32, None))
        self.prefixes = {f"{whole.prefix}.": f"{text.prefix}.", f"{whole.head_name}.": f"{text.head_name}."}
        self.format = Format(text.model)

    def config_json(self) -> dict[str, Any]:
        settings = json.loads(self.config.to_json_string(use_diff=False))
        settings.pop("quantization_config", None)
        settings.pop("_name_or_path", None)
        return settings

    def stored(self, shards: list[Shard]) -> list[Shard]:
        """As a checkpoint of the text model would hold them."""
        pieces = []
        for shard in shards:
            old = next((prefix for prefix in self.prefixes if shard.name.startswith(prefix)), "")
            shard = replace(shard, name=self.prefixes.get(old, "") + shard.name.removeprefix(old))
            found = self.format.pieces(shard) if shard.name in self.format.recipes else None
            pieces += [shard] if found is None else found
        return pieces
