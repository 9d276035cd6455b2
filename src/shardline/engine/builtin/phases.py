"""The attention with which the torch engine writes its KV cache and reads it in place.

A prompt's pages are stored once, apart from those of its responses. A new token attends to each page by
itself, and the results merge by their log-sum-exps. The query heads that share a KV head, and the samples
that share a prompt, enter one matrix product as its rows: nothing is repeated.
"""

from collections.abc import Mapping
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from shardline.compat import private_api
from shardline.data.batch import TokenIds, TokenSequence
from shardline.data.packing import Pack
from shardline.engine.builtin.kv_cache import Held, LayerShape, Pages
from shardline.model.kernels.attention import attend_pack, sliding_window
from shardline.runtime.device import is_gpu

ATTENTION = "shardline_cached"
HIDDEN = -1e9  # finite, so that a page with nothing to see gets a weight of 0 and not NaN


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None


class Phase:
    """One pass through the model. Layers are told apart by their turn, as some models run one twice."""

    turn = 0

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """[token, head, size]"""
        raise NotImplementedError


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    phase: Phase,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, sliding_window(module, kwargs), kwargs.get("softcap"), kwargs.get("s_aux"))
    phase.turn += 1
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return phase.attend(phase.turn - 1, query, key, value, options)[None], None


AttentionInterface.register(ATTENTION, _attention)


class Survey(Phase):
    """Each family names its head sizes differently, so one token shows them."""

    def __init__(self) -> None:
        self.shapes: list[LayerShape] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        self.shapes.append((key.shape[1], key.shape[2], value.shape[2]))
        return query.new_zeros(*query.shape[:2], value.shape[2])


def _attend_all(query: Tensor, key: Tensor, value: Tensor, pack: Any, options: Options) -> Tensor:
    size = value.shape[-1]
    value = F.pad(value, (0, max(0, key.shape[-1] - size)))  # the fast kernels want one size
    return attend_pack(query, key, value, pack, *options)[..., :size]


class Prefill(Phase):
    """The trainer's packed attention over some prompts. It also writes them to their pages."""

    def __init__(self, pages: Pages, prompts: list[tuple[Held, TokenIds]]) -> None:
        pack = self.pack = Pack([TokenSequence(ids) for _, ids in prompts], pages.device)
        self.pages, self.ids, self.positions = pages, pack.ids, pack.positions
        # A prompt is whatever the segment with its last token sees.
        everything = torch.arange(pack.length, device=pages.device)
        seen = (everything if pack.key_indices is None else pack.key_indices).split(pack.seqlens_k)
        by_end = dict(zip(accumulate(pack.seqlens_q), seen, strict=True))
        self.sources = torch.cat([by_end[last + 1] for last in pack.prediction_indices.tolist()])
        self.page, self.place = pages.locate((held, 0, len(ids)) for held, ids in prompts)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        for stored, new in zip(self.pages.layers[layer], (key, value), strict=True):
            stored[self.page, :, self.place] = new[self.sources]
        return _attend_all(query, key, value, self.pack, options)


class Addition(NamedTuple):
    """New tokens that follow `shared` tokens of a prompt's pages and `cached` tokens of their own."""

    prompt: Held
    shared: int
    own: Held
    cached: int
    ids: TokenIds


class Extension(Phase):
    """Adds tokens, such as a tool's result, to sequences whose earlier ones are in the cache."""

    def __init__(self, pools: tuple[Pages, Pages], additions: list[Addition]) -> None:
        self.pools, device = pools, pools[0].device
        shared, new = np.array([(each.shared, len(each.ids)) for each in additions]).T
        own = np.array([each.cached for each in additions]) + new
        self.written = pools[1].locate((a.own, a.cached, a.cached + len(a.ids)) for a in additions)
        self.read = (
            pools[0].locate((a.prompt, 0, a.shared) for a in additions),
            pools[1].locate((a.own, 0, a.cached + len(a.ids)) for a in additions),
        )
        owners = np.concatenate([np.arange(len(additions)).repeat(counts) for counts in (shared, own)])
        positions = [np.arange(end - count, end) for end, count in zip(shared + own, new, strict=True)]

        def tensor(array: Any, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.as_tensor(array).to(device, dtype)

        self.ids = tensor(np.concatenate([each.ids for each in additions]))
        self.positions = tensor(np.concatenate(positions))
        self.pack = SimpleNamespace(
            seqlens_q=new.tolist(),
            seqlens_k=(shared + own).tolist(),
            key_indices=tensor(owners.argsort(kind="stable")),
            cu_seqlens_q=tensor(np.cumsum([0, *new]), torch.int32),
            cu_seqlens_k=tensor(np.cumsum([0, *(shared + own)]), torch.int32),
        )

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        seen = []
        for side, new in enumerate((key, value)):
            stored = [pool.layers[layer][side] for pool in self.pools]
            stored[1][self.written[0], :, self.written[1]] = new
            seen.append(
                torch.cat([x[page, :, place] for x, (page, place) in zip(stored, self.read, strict=True)])
            )
        return _attend_all(query, seen[0], seen[1], self.pack, options)


def _attend_with_totals(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Attention over [batch, heads, tokens, size] tensors, and each query's log-sum-exp."""
    if not softcap and is_gpu(query.device) and query.shape[-1] % 8 == value.shape[-1] % 8 == 0:
        return private_api.efficient_attention(query, key, value, bias, scale)
    if not softcap and not is_gpu(query.device) and query.shape[-1] == value.shape[-1]:
        return private_api.cpu_attention(query, key, value, bias, scale)
    scores = (query @ key.mT).float() * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores += bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


class Decode(Phase):
    """One new token a row, which sees `shared` tokens of its prompt and `lengths` of its own.

    For each of the two pools, `grid` has the row in each seat of each page (any, for an empty seat), and
    `starts` the index of each page's first token in its sequence. `table` lists a row's seats among all, and
    `pages` its own pages.
    """

    def __init__(
        self, pools: tuple[Pages, Pages], widths: tuple[int, ...], layout: Mapping[str, Tensor]
    ) -> None:
        self.pools, self.widths, self.layout = pools, widths, layout
        lengths, size = layout["lengths"], pools[1].tokens
        self.page, self.place = layout["pages"].gather(1, (lengths // size)[:, None])[:, 0], lengths % size
        self.biases: dict[tuple[int, int | None, int], Tensor] = {}
        self.orders: dict[tuple[int, int], tuple[list[Tensor], Tensor]] = {}

    def _bias(self, pool: int, window: int | None, sharing: int) -> Tensor:
        if (pool, window, sharing) not in self.biases:
            shared, lengths = self.layout["shared"], self.layout["lengths"]
            rows = self.layout[f"grid{pool}"].repeat_interleave(sharing, 1)[:, None, :, None]
            starts = self.layout[f"starts{pool}"].view(-1, 1, 1, 1)
            keys = starts + torch.arange(self.widths[pool], device=starts.device)
            end, latest = (lengths + 1, lengths) if pool else (shared, shared + lengths)
            hidden = keys >= end[rows]
            if window:
                hidden |= keys <= latest[rows] - window
            self.biases[pool, window, sharing] = hidden.to(self.pools[pool].dtype) * HIDDEN
        return self.biases[pool, window, sharing]

    def _orders(self, heads: int, sharing: int) -> tuple[list[Tensor], Tensor]:
        """Which query head sits where in each pool, and where its results then lie. Layers share these."""
        if (heads, sharing) not in self.orders:
            table = self.layout["table"]
            own = torch.arange(heads * sharing, device=table.device).view(heads, sharing)
            grids = (self.layout[f"grid{pool}"][:, None, :, None] for pool in range(2))
            seated = [(grid * own.numel() + own[:, None]).flatten() for grid in grids]
            results = table[..., None] * own.numel() + own.view(sharing, heads).T.flatten()
            self.orders[heads, sharing] = seated, results.flatten()
        return self.orders[heads, sharing]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        (rows, query_heads, size), heads = query.shape, key.shape[1]
        for stored, new in zip(self.pools[1].layers[layer], (key, value), strict=True):
            stored[self.page, :, self.place] = new
        seating, order = self._orders(heads, query_heads // heads)
        query, outputs, totals = query.reshape(-1, size), list[Tensor](), list[Tensor]()
        for pool, width in enumerate(self.widths):
            bias = self._bias(pool, options.window, query_heads // heads)
            pages = bias.shape[0]
            keys, values = (x[:pages, :, :width] for x in self.pools[pool].layers[layer])
            seated = query.index_select(0, seating[pool]).view(pages, heads, -1, size)
            output, total = _attend_with_totals(seated, keys, values, bias, options.scale, options.softcap)
            outputs.append(output.transpose(1, 2).flatten(0, 2))  # as the fused kernels lay them out
            totals.append(total.transpose(1, 2).flatten())
        total = torch.cat(totals).index_select(0, order).view(rows, -1, query_heads, 1)
        output = torch.cat(outputs).index_select(0, order).view(*total.shape[:3], -1)
        if options.sinks is None:
            shares = total.softmax(1)
        else:
            sinks = options.sinks.to(total.dtype).view(1, 1, -1, 1).expand(rows, -1, -1, -1)
            shares = torch.cat([total, sinks], 1).softmax(1)[:, :-1]
        return (shares * output).sum(1).to(query.dtype)
