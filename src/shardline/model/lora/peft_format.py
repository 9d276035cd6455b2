"""Which weights an adapter changes, and PEFT's folder format for it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline.config.models import ModelSpec
from shardline.errors import UserError
from shardline.parallel.expert import expert_matrices, expert_modules
from shardline.weights.building import ModelParts
from shardline.weights.loading import model_folder

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
DOWN, UP = ".lora_down", ".lora_up"  # after a weight's name: [..., rank, inputs] and [..., outputs, rank]
BEYOND_PLAIN_LORA = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
)


class Target(NamedTuple):
    experts: tuple[int, ...]  # their count, if the weight is a stack of them
    outputs: int
    inputs: int
    transposed: bool  # the weight is [..., inputs, outputs]


@dataclass(frozen=True)
class AdapterPlan:
    rank: int
    alpha: float
    targets: dict[str, Target]  # by the name of the weight

    @property
    def parameters(self) -> int:
        return sum(self.rank * max([1, *t.experts]) * (t.inputs + t.outputs) for t in self.targets.values())

    def stems(self) -> dict[str, str]:
        """PEFT wraps a module of experts once for each of its weights, the last outermost."""
        stems, names = {}, list(self.targets)
        for at, name in enumerate(names):
            module = name.rpartition(".")[0]
            later = sum(other.rpartition(".")[0] == module for other in names[at + 1 : at + 2])
            stems[name] = PREFIX + module + ".base_layer" * later
        return stems

    def to_peft(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored = dict[str, Tensor]()
        for name, stem in self.stems().items():
            down, up = tensors[name + DOWN], tensors[name + UP]
            if self.targets[name].experts:
                down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
            stored |= {f"{stem}.lora_A.weight": down.contiguous(), f"{stem}.lora_B.weight": up.contiguous()}
        return stored

    def from_peft(self, path: str) -> dict[str, Tensor]:
        file, tensors = _open(path), dict[str, Tensor]()
        for name, stem in self.stems().items():
            down, up = (file.get_tensor(f"{stem}.lora_{side}.weight") for side in "AB")
            target = self.targets[name]
            rank = self.rank * max([1, *target.experts])
            if (down.shape, up.shape) != ((rank, target.inputs), (target.outputs, rank)):
                raise UserError(f"The adapter {path} does not fit {name}. Was it made for another model?")
            if target.experts:
                down, up = (
                    down.unflatten(0, (-1, self.rank)),
                    up.unflatten(1, (self.rank, -1)).permute(2, 0, 1),
                )
            tensors |= {name + DOWN: down, name + UP: up}
        return tensors

    def settings(self, base: str) -> bytes:
        """The content of adapter_config.json."""
        layers = {name: target for name, target in self.targets.items() if not target.experts}
        content = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "target_modules": [name.removesuffix(".weight") for name in layers],
            "target_parameters": [name for name in self.targets if name not in layers] or None,
            "fan_in_fan_out": any(target.transposed for target in layers.values()),
        }
        return json.dumps(content, indent=2).encode()


def adaptable(parts: ModelParts) -> dict[str, Target]:
    targets, stacks = {}, expert_modules(parts.backbone).values()
    for name, module in parts.backbone.named_modules(prefix=parts.prefix):
        if type(module) in (nn.Linear, Conv1D) and module is not parts.head:
            shapes, transposed = {"weight": module.weight.shape}, type(module) is Conv1D
        elif module in stacks:
            shapes = {key: getattr(module, key).shape for key in expert_matrices(module)}
            transposed = module.is_transposed
        else:
            continue
        for key, (*experts, rows, columns) in shapes.items():
            sides = (columns, rows) if transposed else (rows, columns)
            targets[f"{name}.{key}"] = Target(tuple(experts), *sides, transposed)
    return targets


def _named_by(weight: str, names: str | tuple[str, ...]) -> bool:
    layer = weight.removesuffix(".weight")
    # A stack of experts answers to the names of the layers that it joins.
    spellings = {layer, *(layer.replace("gate_up_proj", each) for each in ("gate_proj", "up_proj"))}
    if isinstance(names, str):
        return (
            names == "all-linear"
            or bool(re.fullmatch(names, layer))
            or _named_by(weight, tuple(names.split(",")))
        )
    return any(f".{each}".endswith(f".{name.strip()}") for each in spellings for name in names)


def adapter_plan(spec: ModelSpec, parts: ModelParts) -> AdapterPlan:
    """`parts` is the whole model, before any layout."""
    assert spec.adapter
    lora, known, key = (
        spec.adapter,
        adaptable(parts),
        f"{'critic' if spec.head == 'values' else 'actor'}.lora",
    )
    if lora.path:
        plan = read_plan(lora.path, parts)
        for name, given, found in (("rank", lora.rank, plan.rank), ("alpha", lora.alpha, plan.alpha)):
            if given and given != found:
                raise UserError(f"{key}.{name} is {given:g}, but the adapter {lora.path} has {found:g}.")
        return plan
    try:
        chosen = [
            name for name in known if _named_by(name, lora.targets) and not _named_by(name, lora.exclude)
        ]
        listed = [each for each in lora.targets if isinstance(lora.targets, tuple)]
        missing = [each for each in listed if not any(_named_by(name, (each,)) for name in known)]
    except re.error as error:
        raise UserError(f"{key}.targets or {key}.exclude is no regular expression: {error}") from None
    if missing or not chosen:
        endings = dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in known)
        raise UserError(
            f"{key}.targets: {', '.join(missing) or lora.targets} names no layer of {spec.path} that can be "
            f"adapted and is not excluded. It has: {', '.join(endings) or 'none'}."
        )
    return AdapterPlan(lora.rank, lora.alpha or 2 * lora.rank, {name: known[name] for name in chosen})


def adapter_folder(path: str) -> Path:
    try:
        return model_folder(path, [SETTINGS, WEIGHTS])
    except (OSError, ValueError) as error:
        raise UserError(f"There is no adapter {path}, as a folder or a hub name: {error}") from None


def _open(path: str) -> Any:
    try:
        return safe_open(adapter_folder(path) / WEIGHTS, "pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {WEIGHTS} of the adapter {path}: {error}") from None


def read_plan(path: str, parts: ModelParts) -> AdapterPlan:
    """Of an adapter that PEFT, or a run, has saved."""
    try:
        settings = json.loads((adapter_folder(path) / SETTINGS).read_bytes())
        rank, alpha = settings["r"], settings["lora_alpha"]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read {SETTINGS} of the LoRA adapter {path}: {error!r}") from None
    if beyond := [key for key in BEYOND_PLAIN_LORA if settings.get(key)]:
        raise UserError(f"The adapter {path} sets {', '.join(beyond)}. Only plain LoRA can be trained on.")
    keys, stacks = set(_open(path).keys()), tuple(settings.get("target_parameters") or ())
    targets = {
        name: target
        for name, target in adaptable(parts).items()
        if f"{PREFIX}{name.rpartition('.')[0]}.lora_A.weight" in keys
        and (not target.experts or not stacks or f".{name}".endswith(tuple(f".{each}" for each in stacks)))
    }
    plan = AdapterPlan(rank, alpha * (rank**0.5 if settings.get("use_rslora") else 1), targets)
    expected = {f"{stem}.lora_{side}.weight" for stem in plan.stems().values() for side in "AB"}
    if odd := sorted(keys ^ expected):
        raise UserError(
            f"The adapter {path} does not fit this model's linear layers and experts, as at {odd[0]}. "
            "If it changes more than those, merge it with peft and set model.path to the result."
        )
    return plan
