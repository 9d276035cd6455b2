"""Attention over vLLM's paged cache, which is [blocks, KV heads, block size, key and value]."""

from typing import NamedTuple

import torch
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder, AttentionType, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend


class Rows(NamedTuple):
    """The sequences of a batch that have the same number of new tokens."""

    tokens: torch.Tensor  # [sequences, new]: places in the batch
    blocks: torch.Tensor  # [sequences, blocks]
    behind: torch.Tensor  # [sequences, new, keys]: how far each key lies behind each query
    same_image: torch.Tensor  # [sequences, new, keys]: in a model whose images attend both ways


class PlainBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False) -> list[Rows]:
        batch, size, groups = common_attn_metadata, self.kv_cache_spec.block_size, []
        counts = batch.query_start_loc.diff()
        for new in counts.unique().tolist():
            rows = (counts == new).nonzero()[:, 0]
            lengths, index = batch.seq_lens[rows, None], torch.arange(new)
            blocks = batch.block_table_tensor[rows, : -(-int(lengths.max()) // size)].long()
            behind = (lengths - new + index)[..., None] - torch.arange(blocks.shape[1] * size)
            same_image = torch.zeros_like(behind, dtype=torch.bool)
            for place, row in enumerate(rows.tolist()):
                cached = int(batch.seq_lens[row]) - new
                for first, last in (batch.mm_req_doc_ranges or {}).get(row, ()):
                    queries = slice(max(first - cached, 0), max(last + 1 - cached, 0))
                    same_image[place, queries, first : last + 1] = True
            groups.append(Rows(batch.query_start_loc[rows, None] + index, blocks, behind, same_image))
        return groups


class PlainAttention(AttentionImpl):
    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads,
        alibi_slopes,
        sliding_window,
        kv_cache_dtype,
        logits_soft_cap=None,
        attn_type=AttentionType.DECODER,
        kv_sharing_target_layer_name=None,
        sinks=None,
    ) -> None:
        if alibi_slopes is not None or kv_cache_dtype != "auto" or attn_type != AttentionType.DECODER:
            raise ValueError("tools/vllm-cpu has no ALiBi, quantized cache or encoder attention")
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.sliding_window, self.cap, self.sinks = scale, sliding_window, logits_soft_cap, sinks
        self.kv_cache_dtype = kv_cache_dtype

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping) -> None:
        size = kv_cache.shape[2]
        kv_cache[slot_mapping // size, :, slot_mapping % size] = torch.cat([key, value], -1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        for tokens, blocks, behind, same_image in attn_metadata or ():
            keys, values = kv_cache[blocks].transpose(1, 2).flatten(2, 3).float().chunk(2, -1)
            queries = query[tokens].unflatten(2, (self.num_kv_heads, -1)).float()
            scores = torch.einsum("sqhgd,shkd->shgqk", queries, keys) * self.scale
            if self.cap:
                scores = (scores / self.cap).tanh() * self.cap
            hidden = ((behind < 0) & ~same_image) | (behind >= (self.sliding_window or 1 << 30))
            scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if self.sinks is not None:
                total = total.logaddexp(self.sinks.float().view(self.num_kv_heads, -1, 1, 1))
            mixed = torch.einsum("shgqk,shkd->sqhgd", (scores - total).exp(), values)
            output[tokens] = mixed.flatten(2, 3).to(output.dtype)
        return output


class PlainBackend(CPUAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(1)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls():
        return PlainAttention

    @staticmethod
    def get_builder_cls():
        return PlainBuilder
