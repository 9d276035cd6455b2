"""Tensor parallelism in Megatron's style, following the `base_model_tp_plan` of a model's config.

A "colwise" layer is split by output features, which are the rows of its weight. A "rowwise" layer is split
by input features, and the ranks add up their outputs. An MLP thus needs one all-reduce in each direction:

    x -> fork -> up_proj (colwise) -> activation -> down_proj (rowwise) -> sum

Parameters become DTensors, which FSDP2 and checkpoints understand. Activations stay plain tensors, because
DTensor plans each operator anew for every new shape, and no two packs have the same shape.
"""

from fnmatch import fnmatchcase
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from shardline.parallel.collectives import Group
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local

# The supported styles of a plan. The last two mark layers that stay whole inside a split attention or MLP.
# They need no code of their own, because `split_blocks` reports every unsplit parameter of such a module.
STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce", "mla_kv_a_proj"}


def dense_plan(config: Any) -> dict[str, str]:
    """Returns the plan's styles by module pattern, without the experts and the embedding.

    `parallel.expert` splits the experts, and the embedding is split whether or not the plan says so.
    """
    plan = getattr(config, "base_model_tp_plan", None) or {}
    return {
        pattern: style
        for pattern, style in plan.items()
        if ".experts" not in pattern and "embed" not in pattern
    }


def planned_styles(backbone: Any) -> dict[str, str]:
    """Returns the style of each planned module, by name. The first pattern that matches a name wins."""
    plan = dense_plan(getattr(backbone, "config", None))
    styles = {}
    for name, _ in backbone.named_modules():
        for pattern, style in plan.items():
            if fnmatchcase(name, pattern):
                styles[name] = style
                break
    return styles


def split(module: nn.Module, name: str, dim: int, mesh: DeviceMesh) -> None:
    """Replaces a parameter, if the module has it, with a DTensor that is split along `dim`.

    No data is sent between the ranks, so call this before the weights are loaded.
    """
    whole = getattr(module, name, None)
    if whole is None:
        return
    distributed = distribute_tensor(whole.detach(), mesh, [Shard(dim)] * mesh.ndim, src_data_rank=None)
    setattr(module, name, nn.Parameter(distributed, whole.requires_grad))


def split_blocks(backbone: Any, mesh: Mesh) -> list[str]:
    """Splits the layers of the blocks as the plan says.

    Returns:
        The names of the parameters that stay whole inside a split module, such as a norm over each attention
        head. Each rank computes only a part of their gradients, so the caller must add those up.
    """
    parents = {}  # the attention and MLP modules that contain colwise layers, by name
    for name, style in planned_styles(backbone).items():
        module = backbone.get_submodule(name)
        if style == "colwise":
            split_rows(module, mesh)
            # With a partial in place of a method, torch.compile would compile every layer anew.
            module.forward = MethodType(_colwise_forward, module)
            parent_name = name.rpartition(".")[0]
            parents[parent_name] = backbone.get_submodule(parent_name)
        elif style == "rowwise":
            split(module, "weight", 1, mesh.weights["tensor"])
            module.forward = MethodType(_rowwise_forward, module)
            module.tensor_ranks = mesh.tensor

    names_with_partial_grads = []
    for parent_name, parent in parents.items():
        # Forking the parent's input takes one all-reduce in the backward pass for Q, K and V together.
        parent.tensor_ranks = mesh.tensor
        parent.register_forward_pre_hook(_fork_input, with_kwargs=True)
        for name, parameter in parent.named_parameters(parent_name):
            if not isinstance(parameter, DTensor):
                names_with_partial_grads.append(name)
    return names_with_partial_grads


def split_rows(module: nn.Module, mesh: Mesh) -> None:
    """Splits the module's weight and bias along their first dimension, as the style "colwise" does."""
    split(module, "weight", 0, mesh.weights["tensor"])
    split(module, "bias", 0, mesh.weights["tensor"])


def split_embedding(embedding: nn.Embedding, mesh: Mesh) -> None:
    """Gives each tensor rank a consecutive range of the vocabulary."""
    split_rows(embedding, mesh)
    embedding.forward = partial(_embedding_forward, embedding, mesh.tensor)  # type: ignore[method-assign]


def _fork_input(module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A forward pre-hook that applies `Group.fork` to the hidden states, however they are passed."""
    group: Group = module.tensor_ranks
    if args:
        return (group.fork(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": group.fork(kwargs["hidden_states"])}


def _colwise_forward(module: Any, x: Tensor) -> Tensor:
    return F.linear(x, local(module.weight), local(module.bias))


def _rowwise_forward(module: Any, x: Tensor) -> Tensor:
    group: Group = module.tensor_ranks
    bias_share = None if module.bias is None else module.bias / group.size  # The sum restores the bias.
    return group.all_reduce(F.linear(x, local(module.weight), bias_share))


def _embedding_forward(embedding: Any, group: Group, ids: Tensor) -> Tensor:
    """Each rank looks up the ids in its own range and gives zeros for the others, and the ranks add up."""
    weight = local(embedding.weight)  # [local vocabulary, hidden_size]
    ids_per_rank = (embedding.num_embeddings + group.size - 1) // group.size
    first_id = group.rank * ids_per_rank
    local_ids = ids - first_id
    rows = local_ids.clamp(0, len(weight) - 1)
    is_local = rows == local_ids

    padding_row = None
    if embedding.padding_idx is not None and 0 <= embedding.padding_idx - first_id < len(weight):
        padding_row = embedding.padding_idx - first_id

    vectors = torch.where(is_local[..., None], F.embedding(rows, weight, padding_row), 0)
    vectors = group.all_reduce(vectors)  # [*ids.shape, hidden_size]
    scale = getattr(embedding, "embed_scale", None)  # Gemma scales its embeddings.
    if scale is None:
        return vectors
    return vectors * torch.as_tensor(scale).to(vectors.dtype)
