"""Checks whether a model can be split over the ranks in the way that the `parallel` settings ask for."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from torch import nn

from shardline.config.schema import ParallelConfig
from shardline.model.flops import Heads, heads_of
from shardline.model.kernels.delta_net import delta_nets
from shardline.model.probe.capabilities import Capabilities
from shardline.parallel.expert import expert_modules
from shardline.parallel.tensor import STYLES, dense_plan, planned_styles
from shardline.weights.building import ModelParts


@dataclass(frozen=True)
class _ShardableSizes:
    """The sizes of a model that limit how it can be split."""

    attention_heads: list[Heads]  # for each layer that has attention
    delta_net_heads: list[int]  # for each delta net layer
    num_experts: int  # in the first layer that has experts; 0 for a dense model
    supports_tensor_parallel: bool  # whether the model's tensor-parallel plan can be applied


def layout_problem(parts: ModelParts, capabilities: Capabilities, parallel: ParallelConfig) -> str | None:
    """Returns why the model cannot run with this layout and what to use instead, or None if it can.

    The text continues a message that begins with the model's name.
    """
    if not capabilities.is_causal:
        return "a token's logits depend on the tokens after it, so it is no causal language model."
    return (
        _packing_problem(capabilities, parallel)
        or _tensor_problem(parts, parallel)
        or _expert_problem(parts, parallel)
        or _sequence_problem(parts, parallel)
        or _pipeline_problem(parts, capabilities, parallel)
    )


def _packing_problem(capabilities: Capabilities, parallel: ParallelConfig) -> str | None:
    """Sequence, tensor and pipeline parallelism work only on packs."""
    if capabilities.supports_packing:
        return None
    keys = [f"parallel.{name}" for name in ("sequence", "tensor", "pipeline") if getattr(parallel, name) > 1]
    if not keys:
        return None
    remedy = " ".join(f"{key}=1" for key in keys)
    return (
        f"it runs one sequence at a time, because {capabilities.no_packing_reason}. "
        f"Only models whose sequences are packed can be split by {' or '.join(keys)}. Use {remedy}."
    )


def _tensor_problem(parts: ModelParts, parallel: ParallelConfig) -> str | None:
    if parallel.tensor == 1:
        return None
    sizes = _shardable_sizes(parts)
    if not sizes.supports_tensor_parallel:
        return "its config has no tensor-parallel plan of column and row splits. Use parallel.tensor=1."
    counts = {"MLP units": parts.layer_setting(0, "intermediate_size")}
    if sizes.num_experts:
        counts["experts"] = sizes.num_experts
    if _plan_splits_attention(parts):
        counts["heads"] = gcd(*(heads.num_heads for heads in sizes.attention_heads))
        counts["KV heads"] = gcd(*(heads.num_kv_heads for heads in sizes.attention_heads))
    return _divisibility_problem("parallel.tensor", parallel.tensor, counts)


def _expert_problem(parts: ModelParts, parallel: ParallelConfig) -> str | None:
    if parallel.expert == 1:
        return None
    num_experts = _shardable_sizes(parts).num_experts
    if not num_experts:
        return "it has no experts that can be split over ranks. Use parallel.expert=1."
    counts = {"experts per tensor rank": num_experts // parallel.tensor}
    return _divisibility_problem("parallel.expert", parallel.expert, counts)


def _sequence_problem(parts: ModelParts, parallel: ParallelConfig) -> str | None:
    """Ulysses needs at least one head of every layer for each of its ranks."""
    sizes = _shardable_sizes(parts)
    num_heads = min((heads.num_heads for heads in sizes.attention_heads), default=1)
    if parallel.tensor > 1 and _plan_splits_attention(parts):
        num_heads //= parallel.tensor
    num_heads = min([num_heads, *sizes.delta_net_heads])
    if parallel.sequence <= num_heads:
        return None
    return (
        f"parallel.sequence={parallel.sequence} is more than its {num_heads} heads per tensor rank. "
        f"Use {num_heads} or fewer."
    )


def _pipeline_problem(parts: ModelParts, capabilities: Capabilities, parallel: ParallelConfig) -> str | None:
    if parallel.pipeline > 1 and not capabilities.supports_pipeline:
        return "its blocks pass on more than their hidden states. Use parallel.pipeline=1."
    num_blocks = len(parts.blocks)
    max_stages = max(1, num_blocks - capabilities.deepstack_depth + 1)
    if max_stages < parallel.pipeline <= num_blocks:
        return (
            f"its first {capabilities.deepstack_depth} blocks take features of images and must share a "
            f"stage. Use parallel.pipeline={max_stages} or fewer."
        )
    if parallel.pipeline <= num_blocks:
        return None
    return (
        f"parallel.pipeline={parallel.pipeline} is more than its {num_blocks} blocks. "
        f"Use {num_blocks} or fewer."
    )


def _divisibility_problem(key: str, size: int, counts: dict[str, int]) -> str | None:
    """Checks that `size` divides all `counts`. If not, the message names the next smaller size that does."""
    common_divisor = gcd(*counts.values())
    if common_divisor % size == 0:
        return None
    valid_size = max(candidate for candidate in range(1, size) if common_divisor % candidate == 0)
    listed_counts = ", ".join(f"{count} {name}" for name, count in counts.items())
    return f"{key}={size} must divide its {listed_counts}. {valid_size} does, so use {key}={valid_size}."


@lru_cache(maxsize=8)  # the planner checks many layouts of the same model
def _shardable_sizes(parts: ModelParts) -> _ShardableSizes:
    heads_by_layer = [heads_of(parts, layer) for layer in range(len(parts.blocks))]
    expert_layers = list(expert_modules(parts.blocks).values())
    return _ShardableSizes(
        attention_heads=[heads for heads in heads_by_layer if heads.num_heads],
        delta_net_heads=[getattr(layer, "num_v_heads", 1) for layer in delta_nets(parts.blocks)],
        num_experts=len(expert_layers[0].down_proj) if expert_layers else 0,
        supports_tensor_parallel=_supports_tensor_parallel(parts),
    )


def _plan_splits_attention(parts: ModelParts) -> bool:
    return any("attn" in pattern for pattern in dense_plan(parts.config))


def _supports_tensor_parallel(parts: ModelParts) -> bool:
    """Returns whether splitting the linear layers of the model's plan is enough to split the model.

    It is not enough with attention sinks or delta nets, which have per-head weights outside those layers.
    """
    if not set(dense_plan(parts.config).values()) <= STYLES or delta_nets(parts.blocks):
        return False
    has_split_layer = False
    for name, style in planned_styles(parts.backbone).items():
        if not style.endswith("wise"):  # only "colwise" and "rowwise" split a layer
            continue
        has_split_layer = True
        if type(parts.backbone.get_submodule(name)) is not nn.Linear:
            return False
        parent = parts.backbone.get_submodule(name.rpartition(".")[0])
        if style == "colwise" and list(parent.parameters(recurse=False)):
            return False
    return has_split_layer
