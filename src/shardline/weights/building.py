"""Builds transformers models without weights, and finds their parts."""

import re
from collections import defaultdict
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)

from shardline.compat import private_api
from shardline.errors import UserError

TOWER = re.compile("vision|audio|image|video|speech|vq_")  # in the name of a tower's config


def model_config(path: str) -> Any:
    try:
        return AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # the hub, JSON and a config's validators each have their own
        raise UserError(f"Cannot read the config of the model {path!r}: {error}") from error


def _auto_class(config: Any, classifier: bool) -> Any:
    """The class that the checkpoint was saved from, or else the one that holds all that its config has."""
    kinds: list[Any] = [AutoModelForCausalLM]
    if classifier:
        kinds = [AutoModelForSequenceClassification]
    elif config.get_text_config() is not config and not config.is_encoder_decoder:
        kinds.insert(0, AutoModelForMultimodalLM)
    classes = {kind: found for kind in kinds if (found := private_api.model_class(kind, config))}
    named = [kind for kind in classes if classes[kind].__name__ in (config.architectures or ())]
    if not classes:
        raise UserError(
            f"{config.name_or_path} is a {config.model_type} model, which {kinds[-1].__name__} cannot load."
        )
    return [*named, *classes][0]


def empty_model(config: Any, dtype: torch.dtype, attention: str | None, classifier: bool = False) -> Any:
    """Parameters are on the meta device. Buffers that no checkpoint holds, such as RoPE's, are computed."""
    kind = _auto_class(config, classifier)
    sizes = (
        x
        for key, x in config.get_text_config().to_dict().items()
        if key.endswith(("hidden_size", "intermediate_size"))
    )
    aligned = all(size % 8 == 0 for size in sizes if isinstance(size, int))  # as grouped products need them
    experts = {} if aligned else {"experts_implementation": "eager"}
    with torch.device("meta"):
        model = kind.from_config(deepcopy(config), dtype=dtype, attn_implementation=attention, **experts)
    for parameter in model.parameters():  # FSDP2 wants one type, and some modules choose their own
        parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    _compute_buffers(model, model)
    return model.eval()  # for good: dropout would make a policy differ from itself


def _compute_buffers(module: nn.Module, owner: Any) -> None:
    owner = module if isinstance(module, PreTrainedModel) else owner
    for name, buffer in module.named_buffers(recurse=False):
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        setattr(module, name, torch.zeros_like(buffer, device="cpu", dtype=dtype))
    for child in module.children():
        _compute_buffers(child, owner)
    private_api.compute_unsaved_buffers(module, owner)  # last, as it may fill those of the children


def materialize(model: nn.Module, device: torch.device, buffers_on: torch.device | None = None) -> None:
    """Allocates the parameters, uninitialised. Unlike `to_empty`, it keeps buffers and ties."""
    aliases = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[id(parameter)].append(name)
    private_api.replace_tensors(
        model,
        lambda tensor: (
            torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(buffers_on or device)
        ),
    )
    for first, *others in aliases.values():
        for other in others:
            owner, _, name = other.rpartition(".")
            setattr(model.get_submodule(owner), name, model.get_parameter(first))


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. A tied parameter comes once, under its first name."""
    persistent = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return {**dict(model.named_parameters()), **buffers}


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class ModelParts:
    """The text side of a model, found by its structure. Making it takes the towers out of the model."""

    def __init__(self, model: Any) -> None:
        self.model, config = model, model.config
        towers = {type(getattr(config, key)) for key in config.sub_configs if TOWER.search(key)}
        for name, module in reversed(list(model.named_modules())):
            if isinstance(module, PreTrainedModel) and type(module.config) in towers:
                model.set_submodule(name, nn.Identity())
        self.embedding: Any = model.get_input_embeddings()
        holders = [
            module
            for module in model.modules()
            if isinstance(module, PreTrainedModel)
            and any(self.embedding is each for each in module.modules())
        ]
        self.backbone: Any = holders[-1] if len(holders) > 1 else model.base_model
        self.config: Any = getattr(self.backbone, "config", config)
        lists = [module for module in self.backbone.modules() if isinstance(module, nn.ModuleList)]
        self.blocks = max(lists, key=parameter_count, default=nn.ModuleList())
        self.head: Any = model.get_output_embeddings() or getattr(model, "score", None)
        names = {module: name for name, module in model.named_modules()}
        self.prefix, self.head_name = names[self.backbone], names.get(self.head, "")
        self.embedding_name = names.get(self.embedding, "")
        self.vocabulary: int = getattr(self.embedding, "num_embeddings", None) or self.config.vocab_size
        self.hidden: int = self.layer_setting(0, "hidden_size") or self.embedding.embedding_dim

    @property
    def tied(self) -> bool:
        return getattr(self.head, "weight", ...) is getattr(self.embedding, "weight", None)

    def keep_only(self, *names: str) -> None:
        """Takes out all modules with weights but these, such as what projects a tower's output."""

        def prune(module: nn.Module, prefix: str) -> None:
            for key, child in list(module.named_children()):
                if any(name.startswith(f"{prefix}{key}.") for name in names):
                    prune(child, f"{prefix}{key}.")
                elif prefix + key not in names and parameter_count(child):
                    setattr(module, key, nn.Identity())

        if "" not in names:
            prune(self.model, "")

    def layer_setting(self, layer: int, *keys: str) -> Any:
        """The first of these that is set for a block. Families name their sizes differently."""
        varied = getattr(self.config, "is_heterogeneous", False)
        config = self.config.per_layer_config[layer] if varied else self.config
        values = (getattr(config, key, None) for key in keys)
        return next((value for value in values if value and isinstance(value, int | float)), 0)
