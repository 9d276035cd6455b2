"""Reads one model's whole weights from a checkpoint, in a single process."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from shardline.checkpoint import archive
from shardline.checkpoint.fingerprints import model_fingerprint
from shardline.errors import UserError
from shardline.model.lora import peft_format
from shardline.model.lora.peft_config import PeftConfig
from shardline.model.lora.plan import DOWN_SUFFIX, UP_SUFFIX, AdapterPlan
from shardline.weights.building import ModelParts, empty_model, model_config, stored_tensors
from shardline.weights.loading import StoredModel


class SavedModel:
    """The actor or the critic in a checkpoint. The constructor verifies the checkpoint.

    A checkpoint holds only what was trained. A vision tower and the weights under an adapter come from the
    source, which is the model that the run started from.
    """

    def __init__(self, checkpoint: Path, role: str) -> None:
        self.role = role
        self._state = archive.read_state(checkpoint)
        if role not in self._state["models"]:
            raise UserError(f"{checkpoint} has no {role}, only: {', '.join(self._state['models'])}.")
        archive.verify(checkpoint)
        self.has_lm_head = role == "actor" and self._state["config"].get("train.method") != "reward_model"

        folder = checkpoint / role
        self.hf_config = model_config(str(folder))
        # The config and tokenizer files, by name.
        self.files = {
            str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()
        }

        self._reader = archive.Reader(checkpoint)
        self._key_prefix = f"{role}/weights/"
        # DCP's descriptions of the trained tensors, by name.
        self.saved = {
            key.removeprefix(self._key_prefix): description
            for key, description in self._reader.tensors.items()
            if key.startswith(self._key_prefix)
        }

        model = empty_model(self.hf_config, torch.float32, None)
        self._meta_tensors = stored_tensors(model)  # listed first, because ModelParts removes the towers
        self._parts = ModelParts(model)

        self.adapter_plan: AdapterPlan | None = None
        if peft_format.CONFIG_FILE in self.files:
            config = PeftConfig.parse(self.files[peft_format.CONFIG_FILE], str(folder))
            self.adapter_plan = peft_format.checkpoint_adapter_plan(config, self._parts, self.saved)

    @property
    def source_path(self) -> str:
        settings = self._state["config"]
        if self.role == "critic" and settings.get("critic.path"):
            return settings["critic.path"]
        return settings["model.path"]

    @cached_property
    def source(self) -> StoredModel | None:
        """The model that the run started from, or None if the checkpoint holds every weight."""
        if all(name in self.saved for name in self._meta_tensors if self._role_has_weight(name)):
            return None
        try:
            # The saved fingerprint may continue with a description of the adapter.
            if self._state["models"][self.role].startswith(model_fingerprint(self.source_path)):
                return StoredModel(self.source_path)
            problem = "That model has changed since the run started."
        except UserError as error:
            problem = str(error)
        raise UserError(
            f"The export needs the weights that were not trained, from {self.source_path}. {problem}"
        )

    def _role_has_weight(self, name: str) -> bool:
        """A critic and a reward model have all of the language model's weights but those of its head."""
        return self.has_lm_head or not name.startswith(f"{self._parts.head_name}.")

    def weight_sizes(self) -> dict[str, int]:
        """Returns the number of elements of every weight that `read_weight` provides."""
        sizes = {
            name: description.size.numel()
            for name, description in self.saved.items()
            if not name.endswith((DOWN_SUFFIX, UP_SUFFIX))
        }
        if self.adapter_plan:
            for name, tensor in stored_tensors(self._parts.model).items():
                if self._role_has_weight(name):
                    sizes[name] = tensor.numel()
        return sizes

    def read_saved(self, name: str) -> Tensor:
        """Returns a tensor as the checkpoint holds it."""
        description = self.saved[name]
        tensor = torch.empty(description.size, dtype=description.properties.dtype)
        self._reader.load({self._key_prefix + name: tensor})
        return tensor

    def read_weight(self, name: str) -> Tensor:
        """Returns a weight of the trained model, with the adapter's update merged in."""
        if name in self.saved:
            return self.read_saved(name)
        assert self.source
        weight = torch.empty_like(self._meta_tensors[name], device="cpu")
        self.source.fill({name: weight})

        plan = self.adapter_plan
        if plan and name in plan.targets:
            scaled_up = plan.scale_of(name) * self.read_saved(name + UP_SUFFIX)
            update = scaled_up @ self.read_saved(name + DOWN_SUFFIX)  # [..., out_features, in_features]
            weight += update.mT if plan.targets[name].transposed else update
        return weight
