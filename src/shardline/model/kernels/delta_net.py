"""Gated delta nets over a pack: each stretch of the tree starts from its parent's final state.

A mixer's own forward pass runs, with its two kernels swapped for ones that know the tree. These call the
originals, which are flash-linear-attention's and causal-conv1d's where those are installed.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from types import FunctionType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardline.compat.private_api import plain_function
from shardline.data.packing import Pack
from shardline.parallel.collectives import Group
from shardline.parallel.ulysses import by_heads, own_heads

CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
CHUNK = 64  # the kernels pad each sequence to a multiple


def _names(function: Any) -> tuple[str, ...]:
    return own.__code__.co_names if (own := plain_function(function)) else ()


def delta_nets(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if DELTA_RULE in _names(type(module).forward)]


def follow_packs(mixer: Any) -> None:
    mixer.forward = torch.compiler.disable(partial(_with_our_kernels(type(mixer).forward), mixer))


def _with_our_kernels(function: Any) -> Callable[..., Any]:
    """A copy of the function, and of any helper through which it convolves."""
    own, swapped = plain_function(function), dict[str, Any]()
    for name in _names(own):
        if name in (CONVOLUTION, DELTA_RULE):
            ours: Any = _convolve if name == CONVOLUTION else _recur
            swapped[name] = partial(ours, own.__globals__[name])
        elif CONVOLUTION in _names(own.__globals__.get(name)):
            swapped[name] = _with_our_kernels(own.__globals__[name])
    copy = FunctionType(own.__code__, own.__globals__ | swapped, None, own.__defaults__, own.__closure__)
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy


@lru_cache(maxsize=2)
def _windows(pack: Pack, reach: int) -> tuple[Tensor, Tensor]:
    """A longer row in which each segment follows the tokens that it sees last, and where its own stand."""
    size, starts = sum(pack.seqlens_q), list(accumulate(pack.seqlens_q, initial=0))
    before = np.arange(-1, size)  # the last entry is for "nothing", which is a token of zeros
    before[[*starts[:-1], size]] = [*pack.parents, -1]
    places, own = [], []
    for number, (start, stop) in enumerate(pairwise(starts), 1):
        seen = list(accumulate(range(reach), lambda place, _: before[place], initial=start))[:0:-1]
        places += [np.array(seen, np.int64) % (size + 1), np.arange(start, stop)]
        own.append(np.arange(start, stop) + number * reach)
    device = pack.ids.device
    return torch.from_numpy(np.concatenate(places)).to(device), torch.from_numpy(np.concatenate(own)).to(
        device
    )


def _convolve(
    kernel: Callable[..., Tensor],
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    pack: Pack,
    sequence: Group,
    **_: Any,
) -> Tensor:
    """[1, channel, token]"""
    (places, own), mine = _windows(pack, weight.shape[1] - 1), own_heads(len(weight), sequence)

    def mix(row: Tensor) -> Tensor:
        longer = F.pad(row, (0, 0, 0, 1)).index_select(0, places).T[None]
        output = kernel(longer, weight[mine], None if bias is None else bias[mine], activation=activation)
        return output[0].T.index_select(0, own)

    return by_heads(mix, [inputs[0].T], sequence).T[None]


class _Waves:
    """The row as batches of stretches of like length. A stretch's parent is in an earlier batch."""

    def __init__(self, pack: Pack) -> None:
        size, starts = sum(pack.seqlens_q), list(accumulate(pack.seqlens_q, initial=0))
        parents = dict(zip(starts, pack.parents, strict=False))
        depths, batches = {-1: 0}, defaultdict(list)  # a stretch goes by its last token
        for start, stop in pairwise(sorted({*starts, *(parent + 1 for parent in pack.parents)})):
            depths[stop - 1] = depths[parents.setdefault(start, start - 1)] + 1
            batches[depths[stop - 1], ((stop - start - 1) // CHUNK).bit_length()].append((start, stop))
        self.batches: list[tuple[list[int], list[int]]] = []  # the stretches' parents, and their own names
        grids = []
        for _, members in sorted(batches.items()):
            begins, ends = np.array(members).T
            grid = begins[:, None] + np.arange((ends - begins).max())
            grids.append(np.where(grid < ends[:, None], grid, size).ravel())
            self.batches.append(([parents[begin] for begin in begins], (ends - 1).tolist()))
        places, self.sizes = np.concatenate(grids), [len(grid) for grid in grids]
        self.places = torch.from_numpy(places).to(pack.ids.device)
        self.back = torch.from_numpy(places.argsort(kind="stable")[:size]).to(pack.ids.device)


_waves = lru_cache(maxsize=2)(_Waves)


def _recur(
    kernel: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    pack: Pack,
    sequence: Group,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, token, head, ...]. A token of zeros neither decays the state nor writes to it, so it pads."""
    waves = _waves(pack)

    def mix(*rows: Tensor) -> Tensor:
        padded = (torch.cat([row, torch.zeros_like(row[:1])]) for row in rows)
        columns = [row.index_select(0, waves.places).split(waves.sizes) for row in padded]
        states, outputs = dict[int, Tensor](), []
        for (parents, names), *batch in zip(waves.batches, *columns, strict=True):
            q, k, v, decay, rate = (each.unflatten(0, (len(names), -1)) for each in batch)
            output, final = kernel(
                *(q, k, v),
                g=decay,
                beta=rate,
                initial_state=None if parents[0] < 0 else torch.stack([states[each] for each in parents]),
                output_final_state=True,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )
            states.update(zip(names, final.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, waves.back)

    return by_heads(mix, [each[0] for each in (query, key, value, g, beta)], sequence)[None], None
