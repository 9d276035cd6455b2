"""Describes a LoRA adapter without its values, and converts its tensors to and from PEFT's layout.

An adapter adds `alpha / rank * up @ down` to each targeted weight. We name the two factors after the weight,
and keep a leading dimension for experts. PEFT stores every factor as a matrix:

    factor   ours                                PEFT's
    down     [experts, rank, in_features]        lora_A: [experts * rank, in_features]
    up       [experts, out_features, rank]       lora_B: [out_features, rank * experts]

The factors of a linear layer have no dimension for experts, so the two layouts are the same. The names
`down` and `up` have nothing to do with an MLP's `down_proj` and `up_proj`, each of which has both factors.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from torch import Tensor

from shardline.model.lora.targets import Target

# A factor's name is the name of its weight followed by one of these. Checkpoints store these names.
DOWN_SUFFIX = ".lora_down"
UP_SUFFIX = ".lora_up"

PEFT_KEY_PREFIX = "base_model.model."

T = TypeVar("T")


def replace_prefix(by_name: Mapping[str, T], old: str, new: str) -> dict[str, T]:
    """Renames all keys, each of which must start with `old`."""
    return {new + name.removeprefix(old): value for name, value in by_name.items()}


class PeftKeys(NamedTuple):
    """The keys of one weight's two factors in PEFT's file."""

    down: str
    up: str


@dataclass(frozen=True)
class AdapterPlan:
    """The weights that an adapter changes, and the rank and alpha for each of them."""

    rank: int
    alpha: float
    targets: dict[str, Target]  # by the weight's name, in the model's order
    rank_overrides: dict[str, int] = field(default_factory=dict)  # for weights whose rank is not `rank`
    alpha_overrides: dict[str, float] = field(default_factory=dict)  # for weights whose alpha is not `alpha`
    has_text_only_class: bool = False  # AutoModelForCausalLM drops the model's vision or audio towers

    def rank_of(self, weight_name: str) -> int:
        return self.rank_overrides.get(weight_name, self.rank)

    def scale_of(self, weight_name: str) -> float:
        return self.alpha_overrides.get(weight_name, self.alpha) / self.rank_of(weight_name)

    @property
    def parameters(self) -> int:
        """The number of parameters in all factors."""
        return sum(
            self.rank_of(name) * target.num_matrices * (target.in_features + target.out_features)
            for name, target in self.targets.items()
        )

    def with_prefix_replaced(self, old: str, new: str) -> "AdapterPlan":
        """Returns the same plan for a class of the model that names its backbone differently."""
        return replace(
            self,
            targets=replace_prefix(self.targets, old, new),
            rank_overrides=replace_prefix(self.rank_overrides, old, new),
            alpha_overrides=replace_prefix(self.alpha_overrides, old, new),
        )

    def peft_keys(self) -> dict[str, PeftKeys]:
        """Returns the keys in PEFT's file for each targeted weight.

        PEFT wraps a module of experts once for each targeted weight, and the last wrapper is outermost.
        The first weight's factors are therefore one `base_layer` deeper.
        """
        modules = [name.rpartition(".")[0] for name in self.targets]
        keys = {}
        for index, name in enumerate(self.targets):
            wrapper = PEFT_KEY_PREFIX + modules[index]
            if index + 1 < len(modules) and modules[index + 1] == modules[index]:
                wrapper += ".base_layer"
            keys[name] = PeftKeys(down=f"{wrapper}.lora_A.weight", up=f"{wrapper}.lora_B.weight")
        return keys

    def peft_shapes(self) -> dict[str, list[int]]:
        """Returns the shape of every tensor in PEFT's file."""
        shapes = {}
        for name, keys in self.peft_keys().items():
            target = self.targets[name]
            stacked_rank = self.rank_of(name) * target.num_matrices
            shapes[keys.down] = [stacked_rank, target.in_features]
            shapes[keys.up] = [target.out_features, stacked_rank]
        return shapes

    def to_peft(self, factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Converts whole factors to PEFT's keys and layout."""
        peft_tensors = {}
        for name, keys in self.peft_keys().items():
            down = factors[name + DOWN_SUFFIX]
            up = factors[name + UP_SUFFIX]
            if self.targets[name].num_experts:
                down = down.flatten(0, 1)
                up = up.permute(1, 2, 0).flatten(1)
            peft_tensors[keys.down] = down.contiguous()
            peft_tensors[keys.up] = up.contiguous()
        return peft_tensors

    def from_peft(self, peft_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Converts PEFT's tensors to our names and layout."""
        factors = {}
        for name, keys in self.peft_keys().items():
            down = peft_tensors[keys.down]
            up = peft_tensors[keys.up]
            if self.targets[name].num_experts:
                rank = self.rank_of(name)
                down = down.unflatten(0, (-1, rank))
                up = up.unflatten(1, (rank, -1)).permute(2, 0, 1)
            factors[name + DOWN_SUFFIX] = down
            factors[name + UP_SUFFIX] = up
        return factors
