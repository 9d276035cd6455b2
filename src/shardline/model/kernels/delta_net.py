"""Runs gated delta nets, the linear attention layers of Qwen3.5 and Qwen3-Next, over a pack.

A delta net mixes tokens in two places: a short causal convolution, and the delta rule, a recurrence that
carries a state from token to token. Both read their input as one sequence, but a pack is a tree (see
`shardline.data.packing`). In the row

    p0 p1 p2 | a0 a1 | b0 b1        a prompt p, and its responses a and b

the token b0 must follow p2, not a1. `enable_packing` keeps the layer's own forward code, and wraps the two
kernels that it calls:

- The convolution runs on a longer row, in which each segment comes after the tokens that really precede it.
  With a kernel of width 3, that row is `0 0 p0 p1 p2 | p1 p2 a0 a1 | p1 p2 b0 b1`. The outputs of the
  inserted tokens are dropped.
- The delta rule runs level by level: first on p, and then on a and b as one batch whose initial state is the
  final state of p.

The wrappers call whichever kernels transformers chose. Those are flash-linear-attention's and
causal-conv1d's if these packages are installed.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardline.compat.private_api import plain_function
from shardline.data.packing import NO_PARENT, Pack
from shardline.parallel.collectives import Group
from shardline.parallel.ulysses import local_heads, run_by_heads

# The global names under which transformers' delta nets call their two kernels.
CONVOLUTION_KERNEL = "causal_conv1d_fn"
DELTA_RULE_KERNEL = "torch_chunk_gated_delta_rule"
CHUNK = 64  # the delta rule's kernels pad each sequence to a multiple of this length


def delta_nets(model: nn.Module) -> list[Any]:
    """Returns the modules of `model` whose forward code calls the delta rule."""
    return [module for module in model.modules() if DELTA_RULE_KERNEL in _names_used_by(type(module).forward)]


def enable_packing(delta_net: Any) -> None:
    """Makes one delta net layer follow the tree of the `pack` that its forward pass is given."""
    forward = _with_packed_kernels(type(delta_net).forward)
    delta_net.forward = torch.compiler.disable(partial(forward, delta_net))


def _names_used_by(function: Any) -> tuple[str, ...]:
    """Returns the global and attribute names in a function's code, or nothing if it is not a function."""
    unwrapped = plain_function(function)
    return unwrapped.__code__.co_names if unwrapped else ()


def _with_packed_kernels(function: Any) -> Callable[..., Any]:
    """Returns a copy of `function` that calls this module's wrappers in place of the two kernels.

    The copy has the same code, but globals of its own. Other models in the process, such as the engine's,
    therefore keep the original kernels.
    """
    original = plain_function(function)
    replacements: dict[str, Any] = {}
    for name in _names_used_by(original):
        member = original.__globals__.get(name)
        if name == CONVOLUTION_KERNEL:
            replacements[name] = partial(_packed_convolution, original.__globals__[name])
        elif name == DELTA_RULE_KERNEL:
            replacements[name] = partial(_packed_delta_rule, original.__globals__[name])
        elif CONVOLUTION_KERNEL in _names_used_by(member):  # some models convolve in a helper function
            replacements[name] = _with_packed_kernels(member)
    copy = FunctionType(
        original.__code__,
        original.__globals__ | replacements,
        argdefs=original.__defaults__,
        closure=original.__closure__,
    )
    copy.__kwdefaults__ = original.__kwdefaults__
    return copy


class _ConvolutionLayout(NamedTuple):
    """The indices that turn a pack's row into the longer row for the convolution, and back."""

    # [longer row]: the token at each position. The index `num_tokens` means a token of zeros.
    gather_indices: Tensor
    # [tokens]: the position of each token's output in the longer row.
    output_indices: Tensor


@lru_cache(maxsize=2)  # all layers of a pass need the same layout
def _convolution_layout(pack: Pack, context_length: int) -> _ConvolutionLayout:
    """Lays out a row in which each segment comes after the `context_length` tokens that precede it."""
    boundaries = list(accumulate(pack.seqlens_q, initial=0))
    zero_token = boundaries[-1]

    # predecessors[i] is the token before token i in its own sequence. Every sequence begins with zeros.
    predecessors = np.arange(-1, zero_token)  # [tokens + 1]
    predecessors[boundaries[:-1]] = pack.parents
    predecessors[predecessors == NO_PARENT] = zero_token
    predecessors[zero_token] = zero_token

    gather_indices = []
    output_indices = []
    num_inserted = 0
    for start, end in pairwise(boundaries):
        context = np.empty(context_length, np.int64)
        token = start
        for slot in reversed(range(context_length)):
            token = predecessors[token]
            context[slot] = token
        num_inserted += context_length
        segment = np.arange(start, end)
        gather_indices += [context, segment]
        output_indices.append(segment + num_inserted)
    return _ConvolutionLayout(
        gather_indices=torch.from_numpy(np.concatenate(gather_indices)).to(pack.ids.device),
        output_indices=torch.from_numpy(np.concatenate(output_indices)).to(pack.ids.device),
    )


def _packed_convolution(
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
    """Applies the causal convolution `kernel` along the tree of a pack.

    `inputs` and the result are [1, channels, tokens], and `weight` is [channels, kernel_size]. The Ulysses
    ranks in `sequence` each convolve some of the channels over the whole row.
    """
    layout = _convolution_layout(pack, weight.shape[1] - 1)
    local_channels = local_heads(len(weight), sequence)

    def convolve(row: Tensor) -> Tensor:  # [tokens, local channels]
        longer_row = _gather_with_zero_token(row, layout.gather_indices).T[None]
        local_bias = None if bias is None else bias[local_channels]
        output = kernel(longer_row, weight[local_channels], local_bias, activation=activation)
        return output[0].T.index_select(0, layout.output_indices)

    return run_by_heads(convolve, [inputs[0].T], sequence).T[None]


def _gather_with_zero_token(row: Tensor, indices: Tensor) -> Tensor:
    """Selects tokens of `row`, which is [tokens, channels]. The index `len(row)` selects zeros."""
    return F.pad(row, (0, 0, 0, 1)).index_select(0, indices)


class _Span(NamedTuple):
    """Consecutive tokens of a row that the delta rule reads as one sequence.

    The kernel returns only the final state of a sequence, so a span ends wherever another segment branches
    off. That may be in the middle of a segment.
    """

    start: int
    end: int  # exclusive
    parent: int  # the last token of the span that this one continues, or NO_PARENT

    @property
    def last_token(self) -> int:
        return self.end - 1


@dataclass(frozen=True)
class _DeltaRuleSchedule:
    """The kernel calls that run the delta rule over a pack."""

    # One batch of spans per call. A span's parent is always in an earlier batch.
    batches: list[list[_Span]]
    # The size of each batch in tokens, with all its spans padded to the longest.
    padded_sizes: list[int]
    # [sum(padded_sizes)]: the token at each position of the batches. The index `num_tokens` means padding.
    gather_indices: Tensor
    # [tokens]: the position of each token in the batches.
    output_indices: Tensor


def _batch_spans(pack: Pack) -> list[list[_Span]]:
    """Cuts a pack into spans, and batches those that have the same depth in the tree and a similar length."""
    boundaries = list(accumulate(pack.seqlens_q, initial=0))
    parent_by_segment_start = dict(zip(boundaries[:-1], pack.parents, strict=True))
    branch_points = {parent + 1 for parent in pack.parents}
    depth_by_last_token = {NO_PARENT: 0}
    batches = defaultdict(list)
    for start, end in pairwise(sorted(branch_points.union(boundaries))):
        span = _Span(start, end, parent=parent_by_segment_start.get(start, start - 1))
        depth = depth_by_last_token[span.parent] + 1
        depth_by_last_token[span.last_token] = depth
        # The classes are 1, 2, 3 to 4, 5 to 8 chunks and so on, so padding at most doubles the chunks.
        length_class = ((end - start - 1) // CHUNK).bit_length()
        batches[depth, length_class].append(span)
    return [batches[key] for key in sorted(batches)]


@lru_cache(maxsize=2)  # all layers of a pass need the same schedule
def _delta_rule_schedule(pack: Pack) -> _DeltaRuleSchedule:
    num_tokens = sum(pack.seqlens_q)
    batches = _batch_spans(pack)
    batch_indices = []
    for spans in batches:
        starts = np.array([span.start for span in spans])[:, None]  # [spans, 1]
        ends = np.array([span.end for span in spans])[:, None]
        indices = starts + np.arange((ends - starts).max())  # [spans, longest span]
        batch_indices.append(np.where(indices < ends, indices, num_tokens).ravel())
    gather_indices = np.concatenate(batch_indices)
    # Every token occurs once and the padding sorts last, so sorting inverts the gather.
    output_indices = gather_indices.argsort(kind="stable")[:num_tokens]
    return _DeltaRuleSchedule(
        batches=batches,
        padded_sizes=[len(indices) for indices in batch_indices],
        gather_indices=torch.from_numpy(gather_indices).to(pack.ids.device),
        output_indices=torch.from_numpy(output_indices).to(pack.ids.device),
    )


def _packed_delta_rule(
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
    """Applies the gated delta rule `kernel` along the tree of a pack, and returns no final state.

    `query`, `key`, `value` and the result are [1, tokens, heads, head_dim]. `g`, the log of the state's
    decay, and `beta`, the strength of each write, are [1, tokens, heads]. A token of zeros neither decays
    the state nor writes to it, so it serves as padding. The Ulysses ranks in `sequence` each compute some of
    the heads over the whole row.
    """
    schedule = _delta_rule_schedule(pack)

    def split_into_batches(row: Tensor) -> tuple[Tensor, ...]:
        with_zero_token = torch.cat([row, torch.zeros_like(row[:1])])
        return with_zero_token.index_select(0, schedule.gather_indices).split(schedule.padded_sizes)

    def run_batches(*rows: Tensor) -> Tensor:  # each row is [tokens, local heads, ...]
        batched_rows = [split_into_batches(row) for row in rows]
        state_after: dict[int, Tensor] = {}  # by the last token of each finished span
        outputs = []
        for spans, *inputs in zip(schedule.batches, *batched_rows, strict=True):
            # Each becomes [spans, longest span, local heads, ...].
            q, k, v, log_decay, write_strength = (tensor.unflatten(0, (len(spans), -1)) for tensor in inputs)
            initial_states = None
            if spans[0].parent != NO_PARENT:  # all spans of a batch have the same depth
                initial_states = torch.stack([state_after[span.parent] for span in spans])
            output, final_states = kernel(
                q,
                k,
                v,
                g=log_decay,
                beta=write_strength,
                initial_state=initial_states,
                output_final_state=True,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )
            for span, state in zip(spans, final_states.unbind(), strict=True):
                state_after[span.last_token] = state
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, schedule.output_indices)

    rows = [tensor[0] for tensor in (query, key, value, g, beta)]
    return run_by_heads(run_batches, rows, sequence)[None], None
