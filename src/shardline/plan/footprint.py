"""The bytes that one model takes on one rank: at rest, and at the peak of a pass.

A pass does not hold all of its tensors at once. The methods below therefore list the moments at which the
peak can occur, and return the largest. "Root" is FSDP2's word for what lies outside the blocks: the
embedding, the head and the last norm.
"""

from dataclasses import dataclass
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from shardline.config.resources import Resources
from shardline.config.schema import ModelConfig, ParallelConfig, Role
from shardline.model.probe.checks import layout_problem
from shardline.parallel.pipeline import partition_blocks
from shardline.plan.activations import FLOAT32_BYTES, BlockActivations, GroupShape
from shardline.plan.anatomy import Block, ModelSizes
from shardline.runtime.device import DeviceKind

# Under FSDP2 a rank holds the block in use, the next block, and the buffer in which that block arrives.
BLOCKS_IN_FLIGHT = 3
# Tensors of the hidden size that are alive beside what the blocks save.
HIDDEN_COPIES_WITHOUT_GRAD = 4
HIDDEN_COPIES_AT_HEAD = 5


@dataclass(frozen=True)
class TrainerSetup:
    """The settings that all models of a run have in common."""

    ranks: int
    kind: DeviceKind
    parallel: ParallelConfig
    compute: ModelConfig  # for the compute type and the fused kernels
    group: GroupShape
    offload_layers: tuple[Role, ...]


class PassMemory(NamedTuple):
    """The bytes that a pass adds to the model at rest."""

    gathered: float  # unsharded weights and gradients that FSDP2 holds for a while
    activations: float = 0.0
    gradients: float = 0.0  # of this rank's shards

    @property
    def total(self) -> float:
        return self.gathered + self.activations + self.gradients


class Footprint:
    """The memory of one model on a rank of the pipeline stage `stage`."""

    def __init__(self, model: ModelSizes, setup: TrainerSetup, stage: int) -> None:
        parallel = setup.parallel
        stage_ranks = setup.ranks // (parallel.pipeline * parallel.tensor)
        self.num_shards = stage_ranks if parallel.shard == "auto" else parallel.shard
        if _runs_under_fsdp_alone(model, parallel):
            parallel = ParallelConfig()
            stage = 0
        spec = model.spec
        self.model = model
        self.parallel = parallel
        self.kind = setup.kind
        self.group = setup.group
        self.element_bytes = setup.kind.compute_dtype(setup.compute.dtype).itemsize
        self.fused = setup.compute.fuses(setup.kind.fast_path) and model.capabilities.supports_packing
        self.has_optimizer = spec.optimizer is not None
        self.frozen = not spec.trains_weights  # also true when only an adapter is trained
        self.on_host = (spec.shares_base_with or spec.role) in setup.offload_layers
        self.packs_in_flight = parallel.pipeline - stage  # packs that await their backward pass here

        # Whether FSDP2 makes a copy of the weights for each pass.
        casts_or_reduces = not self.frozen and (self.element_bytes != FLOAT32_BYTES or stage_ranks > 1)
        self.gathers = self.num_shards > 1 or self.on_host or casts_or_reduces

        self._count_parameters(stage)
        self._size_state()

        self.activations = BlockActivations(
            model, parallel, setup.group, self.element_bytes, self.fused, setup.kind.fast_path
        )
        # Bytes per token. A model has only a few distinct kinds of blocks.
        saved_by_block = {block: self.activations.saved_bytes(block) for block in set(self.blocks)}
        self.saved = [saved_by_block[block] for block in self.blocks]
        self.transient_bytes = max(map(self.activations.transient_bytes, saved_by_block))
        self.hidden_state_bytes = self.element_bytes * model.hidden_size

    def _count_parameters(self, stage: int) -> None:
        """Counts the parameters that this rank computes with, once FSDP2 has gathered them."""
        model = self.model
        parallel = self.parallel
        block_sizes = [block.parameters for block in model.blocks]
        input_parameters = model.embedding_parameters + model.own_tower_parameters
        stages = partition_blocks(block_sizes, input_parameters, model.head_parameters, parallel.pipeline)
        self.blocks = [model.blocks[index] for index in stages[stage]]

        is_last_stage = stage == parallel.pipeline - 1
        self.embedding_parameters = model.embedding_parameters / parallel.tensor if stage == 0 else 0
        self.head_parameters = model.head_parameters / parallel.tensor if is_last_stage else 0
        self.tied = model.tied and parallel.pipeline == 1
        untied_head_parameters = 0 if self.tied else self.head_parameters
        self.root_parameters = self.embedding_parameters + untied_head_parameters + model.other_parameters
        self.tower = model.tower if stage == 0 else None
        self.tower_parameters = model.own_tower_parameters if stage == 0 else 0
        self.root_parameters += self.tower_parameters

        gathered_by_block = [self._gathered_parameters(block) for block in self.blocks]
        self.largest_block_parameters = max(gathered_by_block)
        self.gathered_parameters = self.root_parameters + sum(gathered_by_block)

    def _gathered_parameters(self, block: Block) -> float:
        local_experts = block.expert_parameters / self.parallel.expert
        return block.replicated_parameters + (block.split_parameters + local_experts) / self.parallel.tensor

    def _size_state(self) -> None:
        """Computes the bytes of this rank's shards of the weights, the gradients and Adam's state."""
        tensor_ranks = self.parallel.tensor
        dense_parameters = self.root_parameters + sum(
            block.replicated_parameters + block.split_parameters / tensor_ranks for block in self.blocks
        )
        expert_parameters = sum(block.expert_parameters for block in self.blocks) / tensor_ranks
        # The expert parallel ranks are among the FSDP2 ranks, so they do not divide the experts again.
        shard_parameters = (dense_parameters + expert_parameters) / self.num_shards

        self.weight_bytes = 0.0
        if not self.model.spec.shares_base_with:
            self.weight_bytes = shard_parameters * (self.element_bytes if self.frozen else FLOAT32_BYTES)
        # An adapter is never offloaded.
        self.adapter_bytes = FLOAT32_BYTES * self.model.adapter_parameters / self.parallel.pipeline
        self.gradient_bytes = 0.0
        if self.has_optimizer:
            self.gradient_bytes = self.adapter_bytes if self.frozen else self.weight_bytes
        self.optimizer_bytes = 2 * self.gradient_bytes  # Adam's two moments

    def inference_peak(self, tokens: int, resources: Resources) -> PassMemory:
        """Returns the peak of a pass without gradients over a pack with `tokens` tokens on this rank."""
        if resources.keep_gathered:
            parameters = self.gathered_parameters + self.largest_block_parameters
        else:
            num_blocks = min(BLOCKS_IN_FLIGHT, len(self.blocks) + 1)
            parameters = self.root_parameters + num_blocks * self.largest_block_parameters
        root_bytes = self._copy_bytes(self.root_parameters)
        hidden_bytes = HIDDEN_COPIES_WITHOUT_GRAD * self.hidden_state_bytes * tokens

        in_a_block = PassMemory(self._copy_bytes(parameters), hidden_bytes + self.transient_bytes * tokens)
        gathering_root = PassMemory(2 * root_bytes)  # the weights, and the buffer in which they arrive
        at_head = PassMemory(root_bytes, hidden_bytes + self._logit_bytes(tokens))
        in_tower = PassMemory(root_bytes, self._tower_block_bytes())
        return max(in_a_block, gathering_root, at_head, in_tower, key=attrgetter("total"))

    def training_peak(self, tokens: int, resources: Resources) -> PassMemory:
        """Returns the peak of a pass with gradients, from its second pack on, when gradients exist."""
        at_head_bytes, in_last_block_bytes = self._backward_activation_bytes(tokens, resources)
        # The tower's backward pass comes last, when the blocks have freed their activations.
        saved_by_tower = self._saved_by_tower(tokens)
        at_head_bytes += saved_by_tower
        in_last_block_bytes = max(in_last_block_bytes, self._tower_block_bytes()) + saved_by_tower
        stays_gathered = resources.keep_gathered and self.gathers
        if self.frozen:
            parameters = self.root_parameters + BLOCKS_IN_FLIGHT * self.largest_block_parameters
            if stays_gathered:
                parameters = self.gathered_parameters
            activation_bytes = max(at_head_bytes, in_last_block_bytes)
            return PassMemory(self._copy_bytes(parameters), activation_bytes, self.gradient_bytes)

        moments = self._backward_moments(stays_gathered, at_head_bytes, in_last_block_bytes)
        peak = max(moments, key=attrgetter("total"))
        if stays_gathered or self.on_host:  # No sharded gradients are on the device during such a pass.
            return peak
        return peak._replace(gradients=self.gradient_bytes)

    def _tower_block_bytes(self) -> float:
        """Returns what a block of the tower holds for one image that fills a whole prompt."""
        if self.tower is None:
            return 0
        return self.element_bytes * self.tower.block_elements * self._max_image_tokens

    def _saved_by_tower(self, tokens: int) -> float:
        """Returns what a trained tower saves for the images of the packs in flight."""
        if self.tower is None:
            return 0
        # A rank encodes the whole of an image even if only a part of it lies among its tokens.
        num_images = max(1, tokens / self.group.packed_tokens)
        image_tokens = num_images * self._max_image_tokens * self.packs_in_flight
        return self.element_bytes * self.tower.saved_elements * image_tokens

    @property
    def _max_image_tokens(self) -> int:
        # A supervised row is planned as a prompt of one token, and images may stand anywhere in it.
        return self.group.prompt_tokens if self.group.prompt_tokens > 1 else self.group.sequence_tokens

    def _backward_activation_bytes(self, tokens: int, resources: Resources) -> tuple[float, float]:
        """Returns the activations while the backward pass is at the head, and in the last block."""
        num_recomputed = ceil(resources.recomputed_share(tokens) * len(self.blocks))
        # These are bytes per token. A recomputed block saves only its input.
        saved_in_full = sum(self.saved[num_recomputed:])
        saved = (saved_in_full + self.hidden_state_bytes * num_recomputed) * self.packs_in_flight
        # By the time that a block is recomputed, the later blocks have freed what they saved.
        recomputing = max(0.0, max(self.saved) - saved_in_full) if num_recomputed else 0.0

        at_head = saved + HIDDEN_COPIES_AT_HEAD * self.hidden_state_bytes
        in_last_block = saved + recomputing + self.hidden_state_bytes + self.transient_bytes / 2
        logit_bytes = self._logit_bytes(tokens) + self._kept_logit_bytes(tokens)
        return at_head * tokens + logit_bytes, in_last_block * tokens

    def _backward_moments(
        self, stays_gathered: bool, at_head_bytes: float, in_last_block_bytes: float
    ) -> list[PassMemory]:
        """Lists the moments at which the backward pass of a model with trained weights can peak."""
        element_bytes = self.element_bytes
        block_bytes = 0.0
        reduction_bytes = 0.0
        if stays_gathered:  # All weights stay, each with a float32 gradient.
            held_bytes = (element_bytes + FLOAT32_BYTES) * self.gathered_parameters
        else:
            held_bytes = self._copy_bytes(self.root_parameters)
        if self.gathers and not stays_gathered:
            # FSDP2 holds a block, its gradient, the next block, and the last gradient until it is reduced.
            block_bytes = (3 * element_bytes + FLOAT32_BYTES) * self.largest_block_parameters
            # The root's gradient, its float32 copy, and the shard that the reduction returns.
            reduction_bytes = (
                element_bytes + FLOAT32_BYTES + FLOAT32_BYTES / self.num_shards
            ) * self.root_parameters

        head_gradient_bytes = element_bytes * self.head_parameters
        embedding_gradient_bytes = element_bytes * self.embedding_parameters
        if self.gathers or self.tied:  # The head's gradient waits for the embedding's.
            waiting_bytes = head_gradient_bytes
            root_gradient_bytes = embedding_gradient_bytes + head_gradient_bytes
        else:  # Each gradient is added to the accumulated one at once.
            waiting_bytes = 0
            root_gradient_bytes = max(embedding_gradient_bytes, head_gradient_bytes)
        tied_sum_bytes = head_gradient_bytes if self.tied else 0

        at_head = PassMemory(held_bytes + head_gradient_bytes, at_head_bytes)
        in_last_block = PassMemory(held_bytes + waiting_bytes + block_bytes, in_last_block_bytes)
        if self.tower and self.tower.is_trained:
            root_gradient_bytes += element_bytes * self.tower_parameters
        at_embedding = PassMemory(held_bytes + root_gradient_bytes + tied_sum_bytes)
        return [at_head, in_last_block, at_embedding, PassMemory(reduction_bytes)]

    def _copy_bytes(self, parameters: float) -> float:
        """Returns the size of FSDP2's gathered copy of these parameters, or 0 if it makes no copy."""
        return self.element_bytes * parameters if self.gathers else 0

    def _logit_bytes(self, tokens: int) -> float:
        """Returns the memory for turning the hidden states of `tokens` tokens into log-probs."""
        all_logits = tokens * self.head_parameters / self.model.hidden_size
        if not self.model.capabilities.plain_head:  # The model's own code computes all logits at once.
            return 4 * FLOAT32_BYTES * all_logits
        # One chunk of logits, and their exponentials.
        return 2 * FLOAT32_BYTES * min(self.kind.logits_per_chunk, all_logits)

    def _kept_logit_bytes(self, tokens: int) -> float:
        """Returns the size of the logits that the forward pass keeps for the backward pass."""
        if not self.model.capabilities.plain_head:
            return 0
        response_tokens = tokens * (1 - self.group.prompt_tokens / self.group.packed_tokens)
        logits = response_tokens * self.head_parameters / self.model.hidden_size
        return FLOAT32_BYTES * min(self.kind.max_kept_logits, logits)


def _runs_under_fsdp_alone(model: ModelSizes, parallel: ParallelConfig) -> bool:
    """Whether this is a reward model that cannot follow the run's layout, and so is only sharded."""
    if model.spec.head != "classes":
        return False
    if not model.capabilities.supports_packing:
        return True
    return bool(layout_problem(model.parts, model.capabilities, parallel))
