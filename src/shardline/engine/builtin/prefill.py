"""The forward modes that write many tokens to the KV cache at once, with the trainer's packed attention."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.data.packed_images import TwoWaySpans
from shardline.data.packing import Pack
from shardline.data.sequences import TokenSequence
from shardline.engine.builtin.forward_mode import AttentionOptions, ForwardMode
from shardline.engine.builtin.kv_cache import KVCacheManager, PagePool, TokenSpan
from shardline.engine.builtin.page_layout import IndexArray
from shardline.engine.builtin.sequence import Prefix, Sequence
from shardline.engine.images import EngineVision, join_positions
from shardline.model.kernels.attention import attend_pack
from shardline.rendering.types import TokenIds


class ImageFeatures(NamedTuple):
    """The images among the tokens of a forward pass."""

    indices: Tensor  # [placeholders], in ascending order
    features: Tensor  # [levels, placeholders, hidden size]


class PrefillMode(ForwardMode):
    """Computes prefixes from their first token, and writes them to the prefix pool.

    The prefixes form a `Pack`, so tokens that several of them begin with, such as a system prompt, are
    computed once. Their keys and values are then copied to the pages of each prefix.
    """

    def __init__(self, pool: PagePool, prefixes: list[Prefix], vision: EngineVision | None) -> None:
        self.pool = pool
        sequences = [TokenSequence(prefix.ids, images=prefix.images) for prefix in prefixes]
        self.pack = Pack(sequences, pool.device, layout=vision.layout if vision else None)
        self.input_ids = self.pack.ids
        self.position_ids = self.pack.position_ids
        self.images: ImageFeatures | None = None
        if vision and self.pack.images:
            self.images = ImageFeatures(self.pack.images.indices, self.pack.images.features(vision.features))
        # For every token of every prefix, in order: its index in the pack, and its slot in the pool.
        self.pack_indices = _indices_in_pack(self.pack, pool.device)
        self.slots = pool.slot_mapping(TokenSpan(prefix.pages, 0, len(prefix.ids)) for prefix in prefixes)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        key_cache, value_cache = self.pool.layers[layer]
        key_cache[self.slots.pages, :, self.slots.offsets] = key[self.pack_indices]
        value_cache[self.slots.pages, :, self.slots.offsets] = value[self.pack_indices]
        return _packed_attention(query, key, value, self.pack, options)


def _indices_in_pack(pack: Pack, device: torch.device) -> Tensor:
    """Returns the index in the pack of every token of every sequence that it was made from.

    A pack is a tree of segments, each of which attends to its ancestors and to itself. A prefix's tokens are
    therefore exactly the keys of the segment that ends with its last token.
    """
    key_indices = pack.key_indices
    if key_indices is None:
        key_indices = torch.arange(pack.length, device=device)
    segment_ends = accumulate(pack.seqlens_q)
    keys_by_segment_end = dict(zip(segment_ends, key_indices.split(pack.seqlens_k), strict=True))
    last_tokens = pack.prediction_indices.tolist()  # a bare prompt predicts only from its last token
    return torch.cat([keys_by_segment_end[last_token + 1] for last_token in last_tokens])


class ExtendInput(NamedTuple):
    """The part of a sequence's suffix that is not in the cache yet."""

    sequence: Sequence
    num_cached: int  # the number of suffix tokens before `ids`
    ids: TokenIds

    @property
    def start(self) -> int:
        """The index of the first of `ids` in the whole sequence. It never lies within an image."""
        return self.sequence.prefix_len + self.num_cached


@dataclass
class _VarlenBatch:
    """The attributes of a `Pack` that `attend_pack` reads."""

    seqlens_q: list[int]  # the number of new tokens of each sequence
    seqlens_k: list[int]  # the number of all its tokens
    key_indices: Tensor  # puts the keys in the order of the sequences
    cu_seqlens_q: Tensor  # the running sums of `seqlens_q`, from 0
    cu_seqlens_k: Tensor  # the running sums of `seqlens_k`, from 0
    two_way: TwoWaySpans | None = None  # the new tokens that also attend to later ones of their image


class ExtendMode(ForwardMode):
    """Appends tokens to sequences whose earlier tokens are in the cache.

    The new tokens are a tool's result, for example, or the response of a sequence that was paused or
    preempted. Each layer writes them to the suffix pool, and then gathers the whole sequences from both
    pools for the attention kernel.
    """

    def __init__(
        self, kv_cache: KVCacheManager, inputs: list[ExtendInput], vision: EngineVision | None
    ) -> None:
        self.prefix_pool, self.suffix_pool = kv_cache.pools
        prefix_spans = []
        suffix_spans = []
        new_spans = []
        positions = []
        for sequence, num_cached, ids in inputs:
            suffix_len = num_cached + len(ids)
            prefix_spans.append(TokenSpan(sequence.prefix.pages, 0, sequence.prefix_len))
            suffix_spans.append(TokenSpan(sequence.pages, 0, suffix_len))
            new_spans.append(TokenSpan(sequence.pages, num_cached, suffix_len))
            positions.append(sequence.prefix_len + np.arange(num_cached, suffix_len))
        self.new_slots = self.suffix_pool.slot_mapping(new_spans)
        self.prefix_slots = self.prefix_pool.slot_mapping(prefix_spans)
        self.suffix_slots = self.suffix_pool.slot_mapping(suffix_spans)

        def to_device(array: Any, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.as_tensor(array).to(kv_cache.device, dtype)

        self.input_ids = to_device(np.concatenate([entry.ids for entry in inputs]))
        self.position_ids = to_device(np.concatenate(positions))[None]

        prefix_lens = np.array([span.stop for span in prefix_spans])
        suffix_lens = np.array([span.stop for span in suffix_spans])
        seqlens_q = [len(entry.ids) for entry in inputs]
        seqlens_k = (prefix_lens + suffix_lens).tolist()
        # `attend` gathers all prefixes and then all suffixes. A stable sort by sequence interleaves them.
        numbers = np.arange(len(inputs))
        sequence_of_key = np.concatenate([numbers.repeat(prefix_lens), numbers.repeat(suffix_lens)])
        key_indices = sequence_of_key.argsort(kind="stable")
        self.batch = _VarlenBatch(
            seqlens_q=seqlens_q,
            seqlens_k=seqlens_k,
            key_indices=to_device(key_indices),
            cu_seqlens_q=to_device(np.cumsum([0, *seqlens_q]), torch.int32),
            cu_seqlens_k=to_device(np.cumsum([0, *seqlens_k]), torch.int32),
        )

        self.images: ImageFeatures | None = None
        if vision and any(entry.sequence.state.request.images for entry in inputs):
            self._add_images(vision, inputs, np.split(key_indices, np.cumsum(seqlens_k)[:-1]))

    def _add_images(self, vision: EngineVision, inputs: list[ExtendInput], keys: list[IndexArray]) -> None:
        """Sets the features, positions and two-way spans. `keys` has each sequence's indices in all keys."""
        layout = vision.layout
        device = self.input_ids.device
        positions = []
        features = []
        spans = []
        first_query = 0
        for entry, sequence_keys in zip(inputs, keys, strict=True):
            ids = entry.sequence.ids
            images = entry.sequence.state.request.images
            positions.append(layout.sequence_positions(ids, images)[:, entry.start : -1])
            features += [vision.features(image) for image in images if image.start >= entry.start]
            for run in layout.two_way_runs(ids, images):
                if run.start >= entry.start:
                    queries = np.arange(run.start, run.stop) - entry.start + first_query
                    spans.append((queries, sequence_keys[: run.stop]))
            first_query += len(entry.ids)

        position_ids = join_positions(positions).to(device)  # [axes, tokens]
        self.position_ids = position_ids[:, None] if len(position_ids) > 1 else position_ids
        if features:
            indices = (self.input_ids == vision.placeholder_id).nonzero()[:, 0]
            self.images = ImageFeatures(indices, torch.cat(features, 1))
        if spans:
            self.batch.two_way = layout.two_way_spans(spans, device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        prefix_keys, prefix_values = self.prefix_pool.layers[layer]
        suffix_keys, suffix_values = self.suffix_pool.layers[layer]
        all_keys = self._store_and_gather(key, prefix_keys, suffix_keys)
        all_values = self._store_and_gather(value, prefix_values, suffix_values)
        return _packed_attention(query, all_keys, all_values, self.batch, options)

    def _store_and_gather(self, new: Tensor, prefix_cache: Tensor, suffix_cache: Tensor) -> Tensor:
        suffix_cache[self.new_slots.pages, :, self.new_slots.offsets] = new
        prefixes = prefix_cache[self.prefix_slots.pages, :, self.prefix_slots.offsets]
        suffixes = suffix_cache[self.suffix_slots.pages, :, self.suffix_slots.offsets]
        return torch.cat([prefixes, suffixes])


def _packed_attention(
    query: Tensor, key: Tensor, value: Tensor, pack: Any, options: AttentionOptions
) -> Tensor:
    # The fast kernels need keys and values of one size, and some models have smaller values.
    value_dim = value.shape[-1]
    value = F.pad(value, (0, max(0, key.shape[-1] - value_dim)))
    return attend_pack(query, key, value, pack, *options, two_way=pack.two_way)[..., :value_dim]
