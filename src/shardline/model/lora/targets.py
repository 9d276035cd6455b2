"""Finds the weights of a model that LoRA can adapt, and selects some of them by name."""

import re
from dataclasses import dataclass

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline.config.schema import LoraConfig
from shardline.errors import UserError
from shardline.parallel.expert import expert_matrices, expert_modules
from shardline.weights.building import ModelParts

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Target:
    """The shape of a weight that LoRA can adapt: a linear layer's matrix, or a stack of experts' matrices."""

    in_features: int
    out_features: int
    num_experts: int  # 0 for a linear layer
    transposed: bool  # the weight is stored as [..., in_features, out_features]

    @classmethod
    def from_weight(cls, weight: Tensor, transposed: bool) -> "Target":
        rows, columns = weight.shape[-2:]
        return cls(
            in_features=rows if transposed else columns,
            out_features=columns if transposed else rows,
            num_experts=len(weight) if weight.ndim == 3 else 0,
            transposed=transposed,
        )

    @property
    def num_matrices(self) -> int:
        return max(1, self.num_experts)


def adaptable_weights(parts: ModelParts) -> dict[str, Target]:
    """Returns the backbone's linear layers and stacks of experts, by the full name of each weight."""
    targets = {}
    expert_stacks = expert_modules(parts.backbone).values()
    for name, module in parts.backbone.named_modules(prefix=parts.backbone_name):
        if type(module) in (nn.Linear, Conv1D) and module is not parts.head:
            targets[f"{name}.weight"] = Target.from_weight(module.weight, transposed=type(module) is Conv1D)
        elif module in expert_stacks:
            for matrix in expert_matrices(module):
                weight = getattr(module, matrix)
                targets[f"{name}.{matrix}"] = Target.from_weight(weight, module.is_transposed)
    return targets


def layer_name(weight_name: str) -> str:
    """Returns the name by which settings refer to a weight. A stack of experts keeps its parameter's name."""
    return weight_name.removesuffix(".weight")


def has_ending(name: str, ending: str) -> bool:
    """Returns whether a dotted name ends with these whole components."""
    return name == ending or name.endswith(f".{ending}")


def select_targets(lora: LoraConfig, parts: ModelParts, section: str, model_path: str) -> dict[str, Target]:
    """Returns the weights that `lora.targets` names and `lora.exclude` does not.

    `section` (such as "actor.lora") and `model_path` appear in error messages.
    """
    adaptable = adaptable_weights(parts)
    try:
        selected = {
            name: target
            for name, target in adaptable.items()
            if _matches(name, lora.targets) and not _matches(name, lora.exclude)
        }
    except re.error as error:
        raise UserError(f"{section}.targets or {section}.exclude is no regular expression: {error}") from None

    unmatched = []
    if isinstance(lora.targets, tuple):
        for ending in lora.targets:
            if not any(_matches(name, (ending,)) for name in adaptable):
                unmatched.append(ending)
    if unmatched or not selected:
        available = dict.fromkeys(layer_name(name).rpartition(".")[2] for name in adaptable)
        raise UserError(
            f"{section}.targets: {', '.join(unmatched) or lora.targets} names no layer of {model_path} that "
            f"can be adapted and is not excluded. The model has: {', '.join(available) or 'none'}."
        )
    return selected


def _matches(weight_name: str, selector: str | tuple[str, ...]) -> bool:
    """A string is "all-linear", a regular expression for the whole name, or endings separated by commas."""
    layer = layer_name(weight_name)
    if isinstance(selector, str):
        if selector == ALL_LINEAR or re.fullmatch(selector, layer):
            return True
        selector = tuple(selector.split(","))

    # A fused gate_up_proj can also be selected by the name of either of its halves.
    spellings = {layer, layer.replace("gate_up_proj", "gate_proj"), layer.replace("gate_up_proj", "up_proj")}
    return any(has_ending(spelling, ending.strip()) for spelling in spellings for ending in selector)
