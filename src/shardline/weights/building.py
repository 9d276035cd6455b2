"""Builds transformers models without weights, and finds their parts."""

import os
import re
from collections import defaultdict
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)
from transformers.utils import CONFIG_NAME

from shardline.compat import private_api
from shardline.config.saved_folders import require_model
from shardline.errors import UserError

# Matches the names of the sub-configs of towers, which are the encoders for inputs other than text.
TOWER = re.compile("vision|audio|image|video|speech|vq_")
# Matches the names of the towers and projectors that images do not pass through.
AUDIO = re.compile("audio|speech")
GROUPED_MM_ALIGNMENT = 8  # the experts' grouped matrix product needs sizes that are a multiple of this


def model_config(path: str) -> Any:
    """Reads the transformers config of a folder or a hub model. It never runs the model's own code."""
    could_be_hub_name = path.count("/") <= 1 and not path.startswith(("/", "."))
    if not could_be_hub_name and not os.path.exists(path):
        raise UserError(
            f"There is no model folder {os.path.abspath(path)}. "
            "If another run writes it, finish that run first."
        )
    try:
        content = _config_content(path)
        if content is None:
            return AutoConfig.from_pretrained(path, trust_remote_code=False)
        return deepcopy(_cached_config(path, content))
    except Exception as error:  # the hub, the JSON parser and the config's validators raise many types
        require_model(path)
        if os.path.isdir(os.path.dirname(path)) and not os.path.exists(path):  # as in a mistyped runs/ppo
            raise UserError(
                f"There is no model folder {os.path.abspath(path)}, and no model of that name could be read "
                f"from the Hub: {error}"
            ) from error
        raise UserError(f"Cannot read the config of the model {path!r}: {error}") from error


def _config_content(path: str) -> bytes | None:
    """Returns the config.json of a folder, or a hub model's last downloaded one. It uses no network."""
    file = (
        os.path.join(path, CONFIG_NAME) if os.path.exists(path) else try_to_load_from_cache(path, CONFIG_NAME)
    )
    if isinstance(file, str) and os.path.isfile(file):
        return Path(file).read_bytes()
    return None


@lru_cache(maxsize=16)
def _cached_config(path: str, content: bytes) -> Any:
    """Start-up reads a config a dozen times, and for a hub model each read would be a request.

    `content` is part of the key, so that a file that has changed is read again.
    """
    return AutoConfig.from_pretrained(path, trust_remote_code=False)


def _auto_class(config: Any, classifier: bool) -> Any:
    """Picks the auto class that the checkpoint was saved from, or else one that covers its whole config."""
    candidates: list[Any]
    if classifier:
        candidates = [AutoModelForSequenceClassification]
    elif config.get_text_config() is not config and not config.is_encoder_decoder:
        candidates = [AutoModelForMultimodalLM, AutoModelForCausalLM]
    else:
        candidates = [AutoModelForCausalLM]

    supported = []
    for auto_class in candidates:
        model_class = private_api.model_class(auto_class, config)
        if not model_class:
            continue
        if model_class.__name__ in (config.architectures or ()):
            return auto_class
        supported.append(auto_class)
    if not supported:
        raise UserError(
            f"{config.name_or_path} is a {config.model_type} model, which {candidates[-1].__name__} "
            "cannot load."
        )
    return supported[0]


def empty_model(config: Any, dtype: torch.dtype, attention: str | None, classifier: bool = False) -> Any:
    """Builds a model whose parameters are on the meta device.

    Its buffers are on the CPU. Those that no checkpoint holds, such as RoPE's frequencies, are computed.

    Args:
        config: The transformers config, which is not modified.
        dtype: The dtype of all floating-point parameters.
        attention: The name of the attention implementation, or None for the model's default. Towers always
            get their default.
        classifier: Whether to build a sequence classifier instead of a language model.
    """
    auto_class = _auto_class(config, classifier)
    options = {} if _supports_grouped_mm(config) else {"experts_implementation": "eager"}
    with torch.device("meta"):
        model = auto_class.from_config(
            deepcopy(config), dtype=dtype, attn_implementation=_outside_towers(config, attention), **options
        )
    # FSDP2 needs a single dtype, and some modules choose their own.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    _compute_buffers(model, owner=model)
    # The model stays in eval mode during training too, because dropout would make the policy differ from
    # one pass to the next.
    return model.eval()


def _outside_towers(config: Any, attention: str | None) -> Any:
    """Returns the `attn_implementation` that gives `attention` to all parts of a model but its towers."""
    if attention is None or not any(TOWER.search(key) for key in config.sub_configs):
        return attention
    return {key: None if TOWER.search(key) else attention for key in ("", *config.sub_configs)}


def _supports_grouped_mm(config: Any) -> bool:
    for key, value in config.get_text_config().to_dict().items():
        is_size = key.endswith(("hidden_size", "intermediate_size")) and isinstance(value, int)
        if is_size and value % GROUPED_MM_ALIGNMENT:
            return False
    return True


def _compute_buffers(module: nn.Module, owner: Any) -> None:
    """Replaces meta buffers with real ones. `owner` is the nearest enclosing transformers model."""
    if isinstance(module, PreTrainedModel):
        owner = module
    for name, buffer in module.named_buffers(recurse=False):
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        setattr(module, name, torch.zeros_like(buffer, device="cpu", dtype=dtype))
    for child in module.children():
        _compute_buffers(child, owner)
    # This comes last, because a module may also fill the buffers of its children.
    private_api.compute_unsaved_buffers(module, owner)


def parameter_aliases(model: nn.Module) -> list[list[str]]:
    """Lists the names of each parameter. A tied parameter has more than one."""
    names_by_parameter = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_parameter[id(parameter)].append(name)
    return list(names_by_parameter.values())


def materialize(model: nn.Module, device: torch.device, buffers_on: torch.device | None = None) -> None:
    """Allocates the parameters on `device`, without initializing them.

    Unlike `Module.to_empty`, this keeps tied parameters tied, and keeps the values of the buffers. The
    buffers move to `buffers_on`, or to `device` by default.
    """

    def allocate_or_move(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return torch.empty_like(tensor, device=device)
        return tensor.to(buffers_on or device)

    aliases = parameter_aliases(model)
    private_api.replace_tensors(model, allocate_or_move)
    for first_name, *tied_names in aliases:
        for tied_name in tied_names:
            module_name, _, attribute = tied_name.rpartition(".")
            setattr(model.get_submodule(module_name), attribute, model.get_parameter(first_name))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and persistent buffers. A tied parameter appears once, under its first name."""
    state_dict = model.state_dict()
    persistent_buffers = {name: buffer for name, buffer in model.named_buffers() if name in state_dict}
    return {**dict(model.named_parameters()), **persistent_buffers}


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class ModelParts:
    """The text side of a model. The parts are found from its structure, so this works for any family.

    The constructor removes the model's towers, in place. With `vision`, those that read images stay.

    Attributes:
        model: The whole model.
        backbone: The module that turns token ids into hidden states.
        config: The backbone's config.
        embedding: The token embedding.
        blocks: The transformer blocks, taken to be the backbone's `ModuleList` with the most parameters.
        head: The language-model head, or a classifier's score head. It may be None.
        backbone_name: The backbone's name in the model.
        embedding_name: The embedding's name in the model.
        head_name: The head's name in the model, or "" if there is no head.
        vision_names: The names of the modules and parameters that turn images into embeddings, which are
            the tower and its projector. It is empty without `vision`.
        vocab_size: The number of rows of the embedding, which may exceed the tokenizer's size.
        hidden_size: The hidden size.
    """

    def __init__(self, model: Any, vision: bool = False) -> None:
        towers = _remove_towers(model)
        self.model = model
        self.embedding: Any = model.get_input_embeddings()
        self.backbone: Any = _find_backbone(model, self.embedding)
        self.config: Any = getattr(self.backbone, "config", model.config)
        module_lists = [module for module in self.backbone.modules() if isinstance(module, nn.ModuleList)]
        self.blocks = max(module_lists, key=parameter_count, default=nn.ModuleList())
        self.head: Any = model.get_output_embeddings() or getattr(model, "score", None)

        names = {module: name for name, module in model.named_modules()}
        self.backbone_name = names[self.backbone]
        self.embedding_name = names.get(self.embedding, "")
        self.head_name = names.get(self.head, "")

        self.vocab_size: int = getattr(self.embedding, "num_embeddings", None) or self.config.vocab_size
        self.hidden_size: int = self.layer_setting(0, "hidden_size") or self.embedding.embedding_dim

        # The towers come back last, so that their layers are not taken for the backbone's.
        self.vision_names = self._restore_vision(towers) if vision else []

    def _restore_vision(self, towers: dict[str, nn.Module]) -> list[str]:
        """Puts the towers for images back, and returns `vision_names`."""
        for name, tower in reversed(towers.items()):
            if not AUDIO.search(name):
                self.model.set_submodule(name, tower)
        outside_text = _names_outside(self.model, "", (self.backbone_name, self.head_name))
        names = [name for name in dict.fromkeys([*outside_text, *towers]) if not AUDIO.search(name)]
        return [name for name in names if not any(name.startswith(f"{outer}.") for outer in names)]

    def vision_tensors(self) -> dict[str, Tensor]:
        """Returns the parameters and persistent buffers that `vision_names` covers."""
        prefixes = tuple(f"{name}." for name in self.vision_names)
        tensors = stored_tensors(self.model)
        return {name: tensor for name, tensor in tensors.items() if f"{name}.".startswith(prefixes)}

    def remove_vision(self) -> None:
        for name in self.vision_names:
            parent_name, _, attribute = name.rpartition(".")
            parent = self.model.get_submodule(parent_name)
            is_module = isinstance(getattr(parent, attribute), nn.Module)
            setattr(parent, attribute, nn.Identity() if is_module else None)
        self.vision_names = []

    @property
    def tied(self) -> bool:
        """Whether the head and the embedding share their weight."""
        return hasattr(self.head, "weight") and self.head.weight is getattr(self.embedding, "weight", None)

    def keep_only(self, *names: str) -> None:
        """Removes every module that has weights, except the named ones and those of `vision_names`."""
        if "" not in names:  # "" names the whole model
            _remove_children_except(self.model, "", (*names, *self.vision_names))

    def layer_setting(self, layer: int, *keys: str) -> Any:
        """Returns the first of these numbers that the config sets for a block, or 0 if it sets none.

        It takes several keys because model families name their sizes differently.
        """
        config = self.config
        if getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[layer]
        for key in keys:
            value = getattr(config, key, None)
            if value and isinstance(value, int | float):
                return value
        return 0


def _remove_towers(model: Any) -> dict[str, nn.Module]:
    """Returns the removed towers by name. A tower inside another one comes before it."""
    towers: dict[str, nn.Module] = {}
    config = model.config
    tower_config_types = {type(getattr(config, key)) for key in config.sub_configs if TOWER.search(key)}
    # Children come before their parents in this order, so every name is still valid when it is used.
    for name, module in reversed(list(model.named_modules())):
        if isinstance(module, PreTrainedModel) and type(module.config) in tower_config_types:
            towers[name] = module
            model.set_submodule(name, nn.Identity())
    return towers


def _names_outside(module: nn.Module, prefix: str, names: tuple[str, ...]) -> list[str]:
    """Returns the outermost parameters, and modules with weights, that are not part of the named modules."""
    if names[0] == "":  # The backbone is the whole model.
        return []
    outside = [prefix + attribute for attribute, _ in module.named_parameters(recurse=False)]
    for attribute, child in module.named_children():
        child_name = prefix + attribute
        if any(name.startswith(f"{child_name}.") for name in names):
            outside += _names_outside(child, f"{child_name}.", names)
        elif child_name not in names and parameter_count(child):
            outside.append(child_name)
    return outside


def _find_backbone(model: Any, embedding: nn.Module) -> Any:
    """Returns the innermost transformers model that contains the embedding."""
    containers = []
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and any(child is embedding for child in module.modules()):
            containers.append(module)
    # The first container is the model itself.
    return containers[-1] if len(containers) > 1 else model.base_model


def _remove_children_except(module: nn.Module, prefix: str, names: tuple[str, ...]) -> None:
    for attribute, child in list(module.named_children()):
        child_name = prefix + attribute
        if any(name.startswith(f"{child_name}.") for name in names):
            _remove_children_except(child, f"{child_name}.", names)
        elif child_name not in names and parameter_count(child):
            setattr(module, attribute, nn.Identity())
