"""Predicts the time that one rank takes for one pack.

The time is the FLOPs of matrix products at the GPU's matmul rate, plus the bytes that all other kernels move
at its memory rate, plus the communication that computing cannot hide.
"""

from math import ceil
from typing import NamedTuple

from shardline.config.resources import Resources
from shardline.data.balance import Workload
from shardline.plan.activations import FLOAT32_BYTES
from shardline.plan.anatomy import Block
from shardline.plan.estimate import ceil_div
from shardline.plan.footprint import Footprint
from shardline.plan.gpus import Gpu


class Accesses(NamedTuple):
    """How often a block reads or writes an element of each width, outside matrix products and attention."""

    hidden: int
    mlp: int
    queries: int
    keys: int


class Traffic(NamedTuple):
    """The memory traffic with fused kernels, or without. benchmarks/gpu_speed.py counts it."""

    forward: Accesses
    backward: Accesses
    forward_logit_bytes: int  # per logit
    backward_logit_bytes: int


class FsdpBytes(NamedTuple):
    """The traffic of FSDP2's collectives for one pack."""

    copied: float = 0  # read and written in this rank's memory
    sent: float = 0  # to other ranks


UNFUSED_TRAFFIC = Traffic(Accesses(42, 5, 10, 15), Accesses(110, 9, 15, 20), 24, 30)
FUSED_TRAFFIC = Traffic(Accesses(12, 3, 3, 10), Accesses(25, 6, 4, 14), 5, 8)
ROUTING_ACCESSES = 13  # per hidden element and chosen expert: it is gathered, weighted and added back
MIXER_ACCESSES = 4  # per saved element in the forward pass, and twice as many in the backward pass
FLOAT32_SLOWDOWN = 15  # Matrix products in float32 leave the tensor cores idle.


class PassSpeed:
    """The speed of one model on one rank of one pipeline stage.

    In the methods, `backward` adds the backward pass to the forward pass, and `recomputed` is the fraction of
    the blocks whose forward pass runs a second time.
    """

    def __init__(self, footprint: Footprint, resources: Resources, gpu: Gpu) -> None:
        self.footprint = footprint
        self.resources = resources
        self.gpu = gpu
        self.model = footprint.model
        self.parallel = footprint.parallel
        self.flop_counter = footprint.model.flop_counter
        self.traffic = FUSED_TRAFFIC if footprint.fused else UNFUSED_TRAFFIC
        self.matmul_rate = gpu.matmul_rate  # FLOP/s
        if footprint.element_bytes == FLOAT32_BYTES:
            self.matmul_rate /= FLOAT32_SLOWDOWN

    def seconds(self, load: Workload, backward: bool, longest_pack: int, gathers: bool) -> float:
        """Returns the time for one pack.

        Args:
            load: The pack's tokens, its query-key pairs, and its tokens that pass through the head.
            backward: Whether the pass computes gradients.
            longest_pack: The tokens of the round's longest pack. They decide how much every rank recomputes.
            gathers: Whether FSDP2 communicates for this pack.
        """
        gpu = self.gpu
        tokens = load.tokens / self.parallel.sequence  # on this rank
        recomputed = 0.0
        if backward:
            num_blocks = len(self.footprint.blocks)
            share = self.resources.recomputed_share(ceil_div(longest_pack, self.parallel.sequence))
            recomputed = ceil(share * num_blocks) / num_blocks
        fsdp = self._fsdp_bytes(backward) if gathers else FsdpBytes()

        moved_bytes = tokens * self.block_bytes(backward, recomputed) + self.logit_bytes(load, backward)
        matmul_seconds = self._flops(load, backward, recomputed) / self.matmul_rate
        memory_seconds = (moved_bytes + fsdp.copied) / gpu.memory_rate
        # FSDP2 prefetches, so its transfers count only if they take longer than the computing.
        overlapped_seconds = max(matmul_seconds + memory_seconds, fsdp.sent / gpu.link_rate)
        num_passes = 2 + recomputed if backward else 1
        blocking_seconds = num_passes * tokens * self._exchanged_bytes() / gpu.link_rate
        return overlapped_seconds + blocking_seconds

    def _flops(self, load: Workload, backward: bool, recomputed: float) -> float:
        """Returns the FLOPs that this rank executes, including those that it repeats."""
        footprint = self.footprint
        dense_flops: float = self.flop_counter.per_token * load.tokens
        attention_flops: float = self.flop_counter.per_pair * load.pairs
        head_flops = self.flop_counter.per_prediction * load.predictions if footprint.head_parameters else 0
        if backward:
            # One product each for the output, the input's gradient and, unless frozen, the weight's gradient.
            num_products = 2 if footprint.frozen else 3
            dense_flops *= num_products + recomputed
            # Attention's backward pass computes the scores again, and costs 2.5 forward passes in all.
            attention_flops *= 3.5 + recomputed
            head_flops *= num_products + 1  # The backward pass computes the logits again.
        stage_fraction = len(footprint.blocks) / len(self.model.blocks)
        stage_flops = stage_fraction * (dense_flops + attention_flops) + head_flops
        return stage_flops / (self.parallel.sequence * self.parallel.tensor)

    def block_bytes(self, backward: bool, recomputed: float = 0) -> float:
        """Returns the bytes per token that the blocks move outside matrix products and attention."""
        blocks = self.footprint.blocks
        elements = (1 + recomputed) * sum(self._moved_elements(block, backward=False) for block in blocks)
        if backward:
            elements += sum(self._moved_elements(block, backward=True) for block in blocks)
        return self.footprint.element_bytes * elements

    def _moved_elements(self, block: Block, backward: bool) -> float:
        """Returns the elements per token that a block moves in its forward pass, or in its backward pass."""
        hidden_size = self.model.hidden_size
        query_width, key_width = self.footprint.activations.attention_widths(block)
        accesses = self.traffic.backward if backward else self.traffic.forward
        dense_elements = (
            accesses.hidden * hidden_size
            + accesses.mlp * block.mlp_width / self.parallel.tensor
            + accesses.queries * query_width
            + accesses.keys * key_width
        )
        mixer_elements = MIXER_ACCESSES * block.mixer.saved_elements * (2 if backward else 1)
        routed_elements = 0.0
        if block.expert_parameters:
            # Experts are not fused.
            unfused = UNFUSED_TRAFFIC.backward if backward else UNFUSED_TRAFFIC.forward
            per_expert = unfused.mlp * block.expert_width + ROUTING_ACCESSES * hidden_size
            routed_elements = self.model.experts_per_token * per_expert / self.parallel.tensor
        return dense_elements + mixer_elements + routed_elements

    def logit_bytes(self, load: Workload, backward: bool) -> float:
        """Returns the bytes that are moved to turn a pack's logits into log-probs."""
        footprint = self.footprint
        hidden_size = self.model.hidden_size
        num_rows = load.predictions / self.parallel.sequence
        num_logits = num_rows * footprint.head_parameters / hidden_size
        if not backward:
            return num_logits * self.traffic.forward_logit_bytes
        # Each chunk of the vocabulary adds its part to the float32 gradient of the hidden states.
        vocabulary_chunks = num_logits / footprint.kind.logits_per_chunk
        sum_bytes = vocabulary_chunks * num_rows * hidden_size * (2 * FLOAT32_BYTES + footprint.element_bytes)
        return num_logits * (self.traffic.forward_logit_bytes + self.traffic.backward_logit_bytes) + sum_bytes

    def _fsdp_bytes(self, backward: bool) -> FsdpBytes:
        footprint = self.footprint
        if not footprint.gathers:
            return FsdpBytes()
        element_bytes = footprint.element_bytes
        parameters = footprint.gathered_parameters
        shard_parameters = parameters / footprint.num_shards
        remote_fraction = 1 - 1 / footprint.num_shards

        # An all-gather casts the shard into a buffer, reads and fills the buffer, and copies the weights out.
        cast_bytes = shard_parameters * (FLOAT32_BYTES + element_bytes)
        gather_copied = cast_bytes + 2 * parameters * element_bytes * (1 + remote_fraction)
        gather_sent = parameters * element_bytes * remote_fraction
        if not backward:
            return FsdpBytes(gather_copied, gather_sent)
        if footprint.frozen:
            return FsdpBytes(2 * gather_copied, 2 * gather_sent)

        # A reduce-scatter casts the gradients into a buffer, reads and fills the buffer, and adds the shard
        # to the accumulated gradient.
        buffer_bytes = parameters * (element_bytes + FLOAT32_BYTES * (1 + 2 * remote_fraction))
        reduce_copied = buffer_bytes + 3 * FLOAT32_BYTES * shard_parameters
        reduce_sent = parameters * FLOAT32_BYTES * remote_fraction
        num_gathers = 1 if self.resources.keep_gathered else 2
        return FsdpBytes(num_gathers * gather_copied + reduce_copied, num_gathers * gather_sent + reduce_sent)

    def _exchanged_bytes(self) -> float:
        """Returns the bytes per token that one pass sends between tensor, sequence and expert ranks."""
        model = self.model
        parallel = self.parallel
        # These are elements per token and block. An all-reduce sends its data twice.
        num_all_reduces = 2 if model.splits_attention else 1
        tensor_elements = 2 * num_all_reduces * model.hidden_size * (1 - 1 / parallel.tensor)
        # A token travels to each of its experts and back.
        routed_width = 2 * model.experts_per_token * model.hidden_size
        expert_elements = routed_width * (1 - 1 / parallel.expert) / parallel.tensor

        elements = 0.0
        for block in self.footprint.blocks:
            # Ulysses exchanges queries and outputs, and keys and values.
            attention_width = 2 * sum(self.footprint.activations.attention_widths(block))
            elements += tensor_elements + attention_width * (1 - 1 / parallel.sequence)
            if block.expert_parameters:
                elements += expert_elements
        return self.footprint.element_bytes * elements
