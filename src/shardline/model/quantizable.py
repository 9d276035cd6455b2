"""Finds the matrices that `rollout.quantization` applies to. The engine and the plan both use this list.

They are the linear layers of the backbone, the output head, and on a CPU the routed experts. Embeddings,
norms, biases, routers and vision towers always keep the model's dtype.

A *stack* is a 3-D parameter that holds one matrix for each expert of a layer.
"""

import inspect
import math
import re
from dataclasses import dataclass, field
from functools import cache

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardline.parallel.expert import expert_matrices, expert_modules
from shardline.weights.building import ModelParts, parameter_aliases
from shardline.weights.quantization import MatrixSource

INPUT_ALIGNMENT = 16  # The GPU kernels need a number of input features that is a multiple of this.
# Routers go by these module names and class names. "gate_proj" and "GatedDeltaNet" do not match.
ROUTER_NAME = re.compile(r"router|(^|_)gate$")
ROUTER_CLASS = re.compile(r"Router|Gating|Gate$")
# Matches code such as `self.dt_proj.weight @ x`, which multiplies by a layer's weight without calling it.
WEIGHT_ACCESS = re.compile(r"\.(\w+)\.weight\b(?!\.(?:dtype|device))")


@dataclass
class Quantizable:
    """The weights of one model that are quantized, by the name of their module."""

    linears: dict[str, MatrixSource] = field(default_factory=dict)
    head: MatrixSource | None = None
    # The whole stacks of the up projection and of the down projection.
    experts: dict[str, list[MatrixSource]] = field(default_factory=dict)
    # The names of the other large weights, by the reason why they are not quantized.
    skipped: dict[str, list[str]] = field(default_factory=dict)

    def skip(self, name: str, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(name)

    @property
    def sources(self) -> list[MatrixSource]:
        stacks = [stack for pair in self.experts.values() for stack in pair]
        return [*self.linears.values(), *stacks, *([self.head] if self.head else [])]

    @property
    def numel(self) -> int:
        return sum(math.prod(source.shape) for source in self.sources)

    @property
    def num_rows(self) -> int:
        """The number of output channels in all matrices, each of which has a scale."""
        return sum(math.prod(source.shape) // source.in_features for source in self.sources)


def find_quantizable(parts: ModelParts, on_gpu: bool) -> Quantizable:
    """Sorts a model's matrices into those that are quantized and those that are skipped.

    The model's parameters must have their full shapes, as they do on the meta device.
    """
    found = Quantizable()
    aliases = {name: names for names in parameter_aliases(parts.model) for name in names}
    accessed = _directly_accessed_layers(parts.model)
    stacks = expert_modules(parts.model)

    for name, module in _text_modules(parts).items():
        if name in stacks:
            _add_experts(found, name, module, on_gpu)
        elif type(module) in (nn.Linear, Conv1D):
            weight_names = aliases[f"{name}.weight"]
            shape = tuple(module.get_parameter("weight").shape)
            # The actor knows a tied weight by its first name.
            source = MatrixSource(weight_names[0], shape, type(module) is Conv1D)
            if source.in_features % INPUT_ALIGNMENT:
                found.skip(name, f"their input size is not a multiple of {INPUT_ALIGNMENT}")
            elif name.rpartition(".")[2] in accessed:
                found.skip(name, "the model reads their weights directly")
            elif module is parts.head:
                found.head = source
            elif len(weight_names) > 1:
                found.skip(name, "several layers share their weights")
            else:
                found.linears[name] = source
        elif isinstance(module, nn.Linear):
            found.skip(name, "they have a forward pass of their own")
        elif "Expert" in type(module).__name__ and any(p.ndim >= 2 for p in module.parameters(recurse=False)):
            found.skip(name, "these experts do not use transformers' common interface")
    return found


def _add_experts(found: Quantizable, name: str, experts: nn.Module, on_gpu: bool) -> None:
    sources = []
    for matrix in expert_matrices(experts):
        shape = tuple(experts.get_parameter(matrix).shape)
        sources.append(MatrixSource(f"{name}.{matrix}", shape, bool(experts.is_transposed)))
    if on_gpu:
        found.skip(name, "routed experts are quantized only on a CPU")
    else:
        found.experts[name] = sources


def _text_modules(parts: ModelParts) -> dict[str, nn.Module]:
    """Returns the head and the modules of the backbone by name, without routers and vision towers."""
    modules = {}
    excluded_prefixes = tuple(f"{name}." for name in parts.vision_names)
    for name, module in parts.backbone.named_modules(prefix=parts.backbone_name):  # parents come first
        if f"{name}.".startswith(excluded_prefixes):
            continue
        if ROUTER_NAME.search(name.rpartition(".")[2]) or ROUTER_CLASS.search(type(module).__name__):
            excluded_prefixes += (f"{name}.",)
        else:
            modules[name] = module
    if parts.head is not None:
        modules[parts.head_name] = parts.head
    return modules


def _directly_accessed_layers(model: nn.Module) -> set[str]:
    """Returns the attribute names of the layers whose `weight` the model's own code computes with.

    This reads the source, because a trial on the CPU would miss the branches that only a GPU takes.
    """
    classes = {base for module in model.modules() for base in type(module).__mro__}
    own_classes = [cls for cls in classes if cls.__module__.startswith("transformers.models.")]
    return {name for cls in own_classes for name in _layers_accessed_by(cls)}


@cache
def _layers_accessed_by(cls: type) -> list[str]:
    """Searches the methods of a class, apart from those that initialize, tie or resize weights."""
    names = []
    for method_name, method in vars(cls).items():
        if inspect.isfunction(method) and not re.search("init|tie|resize", method_name):
            names += WEIGHT_ACCESS.findall(inspect.getsource(method))
    return names
