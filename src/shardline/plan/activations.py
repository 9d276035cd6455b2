"""The bytes of activations that one transformer block holds for each token, on one rank.

The factors count the tensors that transformers' blocks keep alive. tests/test_plan.py compares the totals
with the tensors of real passes.
"""

from dataclasses import dataclass

from shardline.config.schema import ParallelConfig
from shardline.plan.anatomy import Block, ModelSizes

FLOAT32_BYTES = 4


@dataclass(frozen=True)
class GroupShape:
    """The lengths that the plan assumes for every prompt and its responses."""

    prompt_tokens: int
    response_tokens: int
    samples_per_prompt: int

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.response_tokens

    @property
    def packed_tokens(self) -> int:
        """The tokens of the whole group in a pack, which holds the prompt only once."""
        return self.prompt_tokens + self.samples_per_prompt * self.response_tokens


@dataclass(frozen=True)
class BlockActivations:
    """Computes bytes per token for the blocks of one model."""

    model: ModelSizes
    parallel: ParallelConfig
    group: GroupShape
    element_bytes: int  # of the compute type
    fused: bool  # whether norms and activation functions run as fused kernels
    flash_attention: bool

    def attention_widths(self, block: Block) -> tuple[float, float]:
        """Returns the elements per token of this rank's queries, and of its keys."""
        tensor_ranks = self.parallel.tensor if self.model.splits_attention else 1
        head_width = block.heads.head_dim / tensor_ranks
        return block.heads.num_heads * head_width, block.heads.num_kv_heads * head_width

    def saved_bytes(self, block: Block) -> float:
        """Returns what the block saves for its backward pass."""
        mixer_bytes = FLOAT32_BYTES * block.mixer.saved_elements
        mlp_bytes = self._saved_by_mlp(block) / self.parallel.tensor
        return self._saved_by_norms(block) + self._saved_by_attention(block) + mixer_bytes + mlp_bytes

    def transient_bytes(self, block: Block) -> float:
        """Returns the peak within the block when it saves nothing: that of its largest layer."""
        dense_bytes = 3 * self.element_bytes * block.mlp_width  # gate, up, and their product
        routed_bytes = 0
        if block.expert_parameters:
            input_bytes = self.element_bytes * self.model.hidden_size
            inner_bytes = 4 * self.element_bytes * block.expert_width
            output_bytes = 2 * FLOAT32_BYTES * self.model.hidden_size  # before and after the router's weight
            routed_bytes = self.model.experts_per_token * (input_bytes + max(inner_bytes, output_bytes))
        mlp_bytes = max(dense_bytes, routed_bytes) / self.parallel.tensor

        query_width, key_width = self.attention_widths(block)
        attention_bytes = 4 * self.element_bytes * (query_width + key_width)
        mixer_bytes = FLOAT32_BYTES * block.mixer.saved_elements / 2
        return max(mlp_bytes, attention_bytes, mixer_bytes)

    def _saved_by_norms(self, block: Block) -> float:
        qk_norm_width = sum(self.attention_widths(block)) if block.has_qk_norm else 0
        if self.fused:  # A fused norm saves only its input.
            return self.element_bytes * (block.norm_width + qk_norm_width)
        # An unfused norm saves its input in float32 and the normalised values. The linear layers after a
        # block's norm also save the norm's output.
        block_norm_bytes = (FLOAT32_BYTES + 2 * self.element_bytes) * block.norm_width
        qk_norm_bytes = (FLOAT32_BYTES + self.element_bytes) * qk_norm_width
        return block_norm_bytes + qk_norm_bytes

    def _saved_by_attention(self, block: Block) -> float:
        query_width, key_width = self.attention_widths(block)
        uses_ulysses = self.parallel.sequence > 1
        # Ulysses gives each rank at least one KV head.
        key_width = max(key_width, self.parallel.sequence * block.heads.head_dim)

        # Each response has its own copy of its prompt's keys and values.
        group = self.group
        kv_copies = 1 + group.samples_per_prompt * group.prompt_tokens / group.packed_tokens
        if uses_ulysses:
            kv_copies += 1
        # Shared means that the attention kernel and the output projection save the same tensor.
        output_is_shared = self.flash_attention and not uses_ulysses and not self.model.latent_width
        output_copies = 1 if output_is_shared else 2

        query_and_output_elements = (1 + output_copies) * query_width
        key_and_value_elements = 2 * kv_copies * key_width
        return self.element_bytes * (query_and_output_elements + key_and_value_elements)

    def _saved_by_mlp(self, block: Block) -> float:
        # Unfused, an MLP saves gate, up, the activation and the product. Fused, it saves only two tensors.
        dense_tensors = 2 if self.fused else 4
        dense_bytes = dense_tensors * self.element_bytes * block.mlp_width
        if not block.expert_parameters:
            return dense_bytes
        hidden_size = self.model.hidden_size
        input_and_inner_bytes = self.element_bytes * (hidden_size + 4 * block.expert_width)
        output_bytes = 2 * FLOAT32_BYTES * hidden_size
        return dense_bytes + self.model.experts_per_token * (input_and_inner_bytes + output_bytes)
