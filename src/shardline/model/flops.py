"""Counts the floating-point operations of a model's passes, for MFU and for balancing micro-batches."""

from copy import copy
from typing import NamedTuple

from torch import nn

from shardline.config.models import ModelSpec
from shardline.data.balance import Workload, segment_workload
from shardline.data.packing import Pack
from shardline.parallel.expert import expert_modules
from shardline.weights.building import ModelParts


class Heads(NamedTuple):
    """The attention heads of one block. All fields are 0 for a block without softmax attention."""

    num_heads: int = 0  # the number of query heads
    num_kv_heads: int = 0  # the number of key and value heads
    head_dim: int = 0  # the size of a query or key head
    value_dim: int = 0  # the size of a value head


def heads_of(parts: ModelParts, layer: int) -> Heads:
    """Reads the attention heads of a block from the model's config."""
    num_heads = parts.layer_setting(layer, "num_attention_heads", "n_head", "num_heads")
    if not num_heads or not _has_softmax_attention(parts.blocks[layer]):
        return Heads()
    head_dim = parts.layer_setting(layer, "qk_head_dim", "head_dim") or parts.hidden_size // num_heads
    return Heads(
        num_heads=num_heads,
        num_kv_heads=parts.layer_setting(layer, "num_key_value_heads") or num_heads,
        head_dim=head_dim,
        value_dim=parts.layer_setting(layer, "v_head_dim") or head_dim,
    )


def _has_softmax_attention(block: nn.Module) -> bool:
    for module in block.modules():
        class_name = type(module).__name__.lower()
        if "attention" in class_name and "linear" not in class_name and "delta" not in class_name:
            return True
    return False


def experts_per_token(parts: ModelParts) -> int:
    """Returns how many experts each token is routed to, or 0 for a dense model."""
    return parts.layer_setting(0, "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")


def _active_parameters(parts: ModelParts) -> int:
    """Returns how many matrix elements of the blocks one token is multiplied with."""
    dense_parameters = 0
    parameters_of_one_expert = 0  # summed over all layers
    for name, weight in parts.blocks.named_parameters():
        if weight.ndim == 2 and "bias" not in name:
            dense_parameters += weight.numel()
        elif weight.ndim == 3 and "expert" in name:  # the first dimension counts the experts
            parameters_of_one_expert += weight[0].numel()
    return dense_parameters + parameters_of_one_expert * experts_per_token(parts)


class FlopCounter:
    """Estimates the FLOPs of a workload, and adds up in `flops` what this rank has computed.

    Tokens that sequences share are counted once. Activation checkpointing is not counted. The logits are
    counted again in the backward pass, which recomputes all but those that a CPU has kept.
    """

    def __init__(self, parts: ModelParts) -> None:
        heads_by_layer = [heads_of(parts, layer) for layer in range(len(parts.blocks))]
        self.head_dims = {heads.head_dim for heads in heads_by_layer if heads.num_heads}
        self.has_experts = bool(expert_modules(parts.blocks))
        self.hidden_size = parts.hidden_size
        self.frozen = False  # a frozen model computes no gradients for its own weights
        self.flops = 0.0

        # The forward FLOPs for one unit of each field of `Workload`. A multiply-add counts as two.
        self.per_token = 2 * _active_parameters(parts)
        self.per_pair = 2 * sum(
            heads.num_heads * (heads.head_dim + heads.value_dim) for heads in heads_by_layer
        )
        self.per_prediction = 2 * parts.hidden_size * parts.vocab_size

    def of_role(self, spec: ModelSpec) -> "FlopCounter":
        """Returns a separate counter for one role of this model, with that role's head."""
        counter = copy(self)
        counter.frozen = not spec.trains_weights
        if spec.head != "tokens":
            counter.per_prediction = 2 * self.hidden_size
        return counter

    def forward_flops(self, load: Workload) -> float:
        return (
            self.per_token * load.tokens + self.per_pair * load.pairs + self.per_prediction * load.predictions
        )

    def pass_flops(self, load: Workload, backward: bool) -> float:
        """Returns the FLOPs of a forward pass, together with its backward pass if `backward` is true."""
        forward_flops = self.forward_flops(load)
        if not backward:
            return forward_flops
        # A backward pass costs two forward passes: one for the inputs' gradients, one for the weights'.
        logit_flops = self.per_prediction * load.predictions
        total = 3 * forward_flops + logit_flops
        if self.frozen:
            total -= self.per_token * load.tokens + logit_flops
        return total

    def add(self, pack: Pack, backward: bool, share: float, max_kept_logits: int = 0) -> None:
        """Counts a pass over `pack`, of which this rank computes the fraction `share`.

        `max_kept_logits` is the number of the pack's logits that the backward pass need not recompute.
        """
        load = Workload(predictions=pack.predictions)
        for num_queries, num_keys in zip(pack.seqlens_q, pack.seqlens_k, strict=True):
            load = load.plus(segment_workload(num_queries, num_keys))
        flops = self.pass_flops(load, backward)
        if backward:
            flops -= min(self.per_prediction * load.predictions, 2 * self.hidden_size * max_kept_logits)
        self.flops += share * flops
