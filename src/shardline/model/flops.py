"""Counts the arithmetic that a model's passes need, for MFU."""

from copy import copy
from functools import reduce
from typing import NamedTuple

from shardline.config.models import ModelSpec
from shardline.data.balance import Workload, segment_load
from shardline.data.packing import Pack
from shardline.parallel.expert import expert_modules
from shardline.weights.building import ModelParts


class Heads(NamedTuple):
    """A block's attention. One that mixes its tokens in another way has no heads."""

    queries: int = 0
    kv: int = 0
    width: int = 0
    value_width: int = 0


def heads_of(parts: ModelParts, layer: int) -> Heads:
    names = [type(module).__name__.lower() for module in parts.blocks[layer].modules()]
    count = parts.layer_setting(layer, "num_attention_heads", "n_head", "num_heads")
    if not count or not any(
        "attention" in name and not any(kind in name for kind in ("linear", "delta")) for name in names
    ):
        return Heads()
    width = parts.layer_setting(layer, "qk_head_dim", "head_dim") or parts.hidden // count
    kv = parts.layer_setting(layer, "num_key_value_heads") or count
    return Heads(count, kv, width, parts.layer_setting(layer, "v_head_dim") or width)


def experts_per_token(parts: ModelParts) -> int:
    return parts.layer_setting(0, "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")


class FlopCounter:
    """This rank's `flops` so far.

    Shared tokens count once. Activation checkpointing is not counted, but the logits, which every backward
    pass computes again, are.
    """

    def __init__(self, parts: ModelParts) -> None:
        blocks = list(parts.blocks.named_parameters())
        matrices = sum(weight.numel() for name, weight in blocks if weight.ndim == 2 and "bias" not in name)
        experts = [weight[0].numel() for name, weight in blocks if weight.ndim == 3 and "expert" in name]
        heads = [heads_of(parts, layer) for layer in range(len(parts.blocks))]
        self.head_widths = {each.width for each in heads if each.queries}
        self.has_experts = bool(expert_modules(parts.blocks))
        self.per_token = 2 * (matrices + sum(experts) * experts_per_token(parts))
        self.per_pair = 2 * sum(each.queries * (each.width + each.value_width) for each in heads)
        self.hidden, self.per_prediction = parts.hidden, 2 * parts.hidden * parts.vocabulary
        self.frozen, self.flops = False, 0.0

    def of_role(self, spec: ModelSpec) -> "FlopCounter":
        work = copy(self)
        work.frozen = not spec.trains_weights
        work.per_prediction = self.per_prediction if spec.head == "tokens" else 2 * self.hidden
        return work

    def forward_flops(self, load: Workload) -> float:
        return (
            self.per_token * load.tokens + self.per_pair * load.pairs + self.per_prediction * load.predictions
        )

    def pass_flops(self, load: Workload, backward: bool) -> float:
        forward, logits = self.forward_flops(load), self.per_prediction * load.predictions
        weight_gradients = self.per_token * load.tokens + logits
        return 3 * forward + logits - self.frozen * weight_gradients if backward else forward

    def add(self, pack: Pack, backward: bool, share: float) -> None:
        """`share` is this rank's part of the pack's work."""
        load = reduce(
            Workload.plus,
            map(segment_load, pack.seqlens_q, pack.seqlens_k),
            Workload(predictions=pack.predictions),
        )
        self.flops += share * self.pass_flops(load, backward)
