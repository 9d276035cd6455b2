"""Reads and writes `adapter_config.json`, which holds the fields of PEFT's `LoraConfig`.

An adapter must compute the same here as in PEFT. Every field is therefore in one of the four groups below,
and a field that is in none of them is refused if it is set. PEFT itself is not needed to read the file.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardline.errors import UserError
from shardline.model.lora.plan import AdapterPlan
from shardline.model.lora.targets import ALL_LINEAR, has_ending, layer_name

# These fields are applied as PEFT applies them.
HONOURED_FIELDS = {
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
}

# These fields do not change what a saved adapter computes on an unquantized transformers model.
IGNORED_FIELDS = {
    # These describe the file.
    "task_type",
    "auto_mapping",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "runtime_config",
    # PEFT corrects this to match each layer's type.
    "fan_in_fan_out",
    # These apply only to Megatron's layers, GPTQ's layers and embeddings.
    "megatron_config",
    "megatron_core",
    "use_qalora",
    "qalora_group_size",
    "ensure_weight_tying",
    # These hold the options of an initialization, which `init_lora_weights` selects.
    "loftq_config",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
}

# For these fields it depends on the value or on the saved tensors. Dropout is dropped with a warning.
CONDITIONAL_FIELDS = {"peft_type", "init_lora_weights", "bias", "modules_to_save", "lora_dropout"}

# Each of these fields turns on something other than plain LoRA.
REFUSED_FIELDS = {
    "use_dora",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
    "velora_config",
    "monteclora_config",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
}

KNOWN_FIELDS = HONOURED_FIELDS | IGNORED_FIELDS | CONDITIONAL_FIELDS | REFUSED_FIELDS

# These values of `init_lora_weights` only choose the factors' first values, which the saved factors replace.
# The others, such as "pissa", also change the base weights on every load, or freeze a factor.
PLAIN_INITIALIZATIONS = {"gaussian", "eva", "orthogonal", "nora"}

MERGE_REMEDY = "Merge the adapter into its base model with peft, and set model.path to the result."


@dataclass(frozen=True)
class PeftConfig:
    """The content of an `adapter_config.json` that describes plain LoRA.

    The methods take names as the adapter spells them, which may differ from the names in our model.
    """

    fields: Mapping[str, Any]

    @classmethod
    def parse(cls, content: bytes, path: str) -> "PeftConfig":
        """Raises a UserError that names any field that cannot be honoured. `path` names the adapter."""
        try:
            fields = json.loads(content)
            _check_features(fields, path)
            _check_values(fields)
        except (ValueError, KeyError, TypeError, AttributeError, re.error) as error:
            raise UserError(
                f"Cannot read adapter_config.json of the LoRA adapter {path}: {error!r}"
            ) from None
        return cls(fields)

    def rank(self, name: str | None = None) -> int:
        """Returns the rank of a layer or a parameter, or without a name the default rank."""
        return self._look_up("rank_pattern", name, default=self.fields["r"])

    def alpha(self, name: str | None = None) -> float:
        """Returns the alpha for which the scale is `alpha / rank`, also with rank-stabilized LoRA."""
        alpha = self._look_up("alpha_pattern", name, default=self.fields["lora_alpha"])
        if self.fields.get("use_rslora"):
            return alpha * self.rank(name) ** 0.5
        return alpha

    def _look_up(self, field: str, name: str | None, default: Any) -> Any:
        """Returns the value of the first pattern that matches the last components of the name."""
        patterns = self.fields.get(field) or {}
        for pattern, value in patterns.items():
            if name is not None and re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return default

    @property
    def has_target_parameters(self) -> bool:
        return bool(self.fields.get("target_parameters"))

    def targets_parameter(self, weight_name: str) -> bool:
        return any(has_ending(weight_name, ending) for ending in self.fields.get("target_parameters") or ())

    def field_that_skips(self, layer: str) -> str | None:
        """Returns the field because of which PEFT would not adapt this linear layer, if there is one."""
        excluded = self.fields.get("exclude_modules")
        if excluded and _selects(excluded, layer):
            return "exclude_modules"

        targeted = self.fields.get("target_modules")
        if not targeted or (isinstance(targeted, str) and targeted.lower() == ALL_LINEAR):
            return None
        if not _selects(targeted, layer):
            return "target_modules"
        # A layer that is listed by its full name is adapted in any block.
        if layer not in targeted and not self._transforms_block_of(layer):
            return "layers_to_transform"
        return None

    def _transforms_block_of(self, layer: str) -> bool:
        blocks = self.fields.get("layers_to_transform")
        if blocks is None or blocks == []:
            return True
        if isinstance(blocks, int):
            blocks = [blocks]

        containers = self.fields.get("layers_pattern") or [r"[^.]+"]
        if isinstance(containers, str):
            containers = [containers]
        for container in containers:
            match = re.search(rf"(?:^|\.){container}\.(?P<block>\d+)\.", layer)
            if match:
                return int(match["block"]) in blocks
        return False

    def field_that_saved(self, key: str) -> str | None:
        """Returns the field because of which PEFT saved this tensor beside the factors, if there is one."""
        if key.endswith("bias") and self.fields.get("bias", "none") != "none":
            return "bias"
        if any(f"{module}." in key for module in self.fields.get("modules_to_save") or ()):
            return "modules_to_save"
        return None


def _selects(selector: str | list[str], layer: str) -> bool:
    """PEFT reads a string as a regular expression for the whole name, and a list as endings."""
    if isinstance(selector, str):
        return re.fullmatch(selector, layer) is not None
    return any(has_ending(layer, ending) for ending in selector)


def _check_features(fields: Mapping[str, Any], path: str) -> None:
    peft_type = fields.get("peft_type") or "LORA"
    if peft_type != "LORA":
        raise UserError(f"The adapter {path} has peft_type {peft_type}, not LORA. {MERGE_REMEDY}")

    set_fields = [name for name, value in fields.items() if value]
    refused = [name for name in set_fields if name in REFUSED_FIELDS]
    if refused:
        raise UserError(
            f"The adapter {path} sets {', '.join(refused)}, but only plain LoRA can be trained. "
            f"{MERGE_REMEDY}"
        )

    unknown = [name for name in set_fields if name not in KNOWN_FIELDS]
    if unknown:
        raise UserError(
            f"The adapter {path} sets {', '.join(unknown)}, which shardline does not know. If that does not "
            f"change what the adapter computes, remove it from adapter_config.json. Otherwise: {MERGE_REMEDY}"
        )

    initialization = fields.get("init_lora_weights")
    if isinstance(initialization, str) and initialization.lower() not in PLAIN_INITIALIZATIONS:
        raise UserError(
            f"The adapter {path} sets init_lora_weights to {initialization!r}, with which PEFT changes the "
            f"base weights or freezes a factor. {MERGE_REMEDY} If model.path already holds the weights that "
            "the adapter was trained on, set init_lora_weights to true in adapter_config.json."
        )


def _check_values(fields: Mapping[str, Any]) -> None:
    """Raises a plain Python error for a missing or malformed value."""
    rank_pattern = fields.get("rank_pattern") or {}
    alpha_pattern = fields.get("alpha_pattern") or {}
    for rank in (fields["r"], *rank_pattern.values()):
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"r and rank_pattern take positive whole numbers, not {rank!r}")
    for alpha in (fields["lora_alpha"], *alpha_pattern.values()):
        if not isinstance(alpha, int | float):
            raise ValueError(f"lora_alpha and alpha_pattern take numbers, not {alpha!r}")
    for pattern in (
        *rank_pattern,
        *alpha_pattern,
        fields.get("target_modules"),
        fields.get("exclude_modules"),
    ):
        if isinstance(pattern, str):
            re.compile(pattern)


def dump_config(plan: AdapterPlan, base_model: str, has_score_head: bool = False) -> bytes:
    """Returns the content of `adapter_config.json` for an adapter of the model at `base_model`."""
    linear = [name for name, target in plan.targets.items() if not target.num_experts]
    experts = [name for name, target in plan.targets.items() if target.num_experts]
    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": plan.rank,
        "lora_alpha": _as_int_if_whole(plan.alpha),
        "target_modules": [layer_name(name) for name in linear],
        "target_parameters": [layer_name(name) for name in experts] or None,
        "fan_in_fan_out": any(plan.targets[name].transposed for name in linear),
    }
    if has_score_head:
        fields |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    if plan.rank_overrides:
        fields["rank_pattern"] = {
            re.escape(layer_name(name)): rank for name, rank in plan.rank_overrides.items()
        }
    if plan.alpha_overrides:
        fields["alpha_pattern"] = {
            re.escape(layer_name(name)): _as_int_if_whole(alpha)
            for name, alpha in plan.alpha_overrides.items()
        }
    return json.dumps(fields, indent=2).encode()


def _as_int_if_whole(value: float) -> float:
    return int(value) if value == int(value) else value
