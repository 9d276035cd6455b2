"""For routing replay: lines up the experts that engines report with the tokens of each sample.

A table of routed experts has one row per token, and one column for each expert choice in each layer.
Experts are counted from 1 there, and a row of zeros means that the choice is unknown.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardline.data.samples import Sample
from shardline.data.sequences import NO_TOKENS, RoutedExperts, TokenRows
from shardline.parallel.mesh import Mesh
from shardline.rendering.types import TokenIds


class _Chunk(NamedTuple):
    """The rows that one request added. They end just before the last token that it sampled."""

    rows: TokenRows
    num_sampled: int  # The number of tokens that the episode had sampled by the end of the request.


class RoutedExpertsLog:
    """Collects the routed experts of one episode over all its requests."""

    def __init__(self) -> None:
        self._covered_ids = NO_TOKENS  # The tokens that the latest request had rows for.
        self._chunks: list[_Chunk] = []

    def add(self, context: TokenIds, new_ids: TokenIds, rows: TokenRows, num_sampled: int) -> None:
        """Adds a response's rows, which cover its context and its new ids except for the last token.

        Rows that an earlier request has covered are skipped. The engine may have read those tokens from
        its KV cache, and then it does not know their experts.
        """
        num_known = _common_prefix_length(self._covered_ids, context[:-1])
        new_rows = rows[num_known:].copy() if num_known else rows  # The copy lets the known rows be freed.
        self._chunks.append(_Chunk(new_rows, num_sampled))
        self._covered_ids = np.append(context, new_ids)[:-1]

    def aligned_with(self, sample: Sample) -> TokenRows:
        """Returns the rows for the sample's prompt followed by its ids.

        The model never reads the last token, so that token's row is missing or zero.
        """
        if sample.loss_mask is None and len(self._chunks) == 1:
            return self._chunks[0].rows

        prompt_length = len(sample.prompt.ids)
        loss_mask = np.ones(len(sample.ids), bool) if sample.loss_mask is None else sample.loss_mask
        sampled_positions = prompt_length + np.flatnonzero(loss_mask)
        fork_positions = [prompt_length + fork.start for fork in sample.forks]
        num_columns = self._chunks[0].rows.shape[1]
        table = np.zeros((prompt_length + len(sample.ids), num_columns), np.int16)
        for rows, num_sampled in self._chunks:
            # A chunk ends just before the last token that its request sampled.
            end = sampled_positions[num_sampled - 1] if num_sampled else prompt_length - 1
            # What lies before a fork in the sample is another branch, so a chunk must not reach into it.
            start = max([end - len(rows), *(position for position in fork_positions if position <= end)])
            table[start:end] = rows[len(rows) - (end - start) :]
        return table


def _common_prefix_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def attach_routed_experts(
    samples: list[Sample], local_tables: Iterable[tuple[Sample, TokenRows | None]], mesh: Mesh
) -> list[Sample]:
    """Returns the samples with their routed experts, which each rank passes for its own samples. Collective.

    The trainer computes a group's prompt only once, so the whole group gets the prompt rows of one sample.
    """
    prompt_rows: dict[tuple[int, bytes], TokenRows] = {}
    response_rows: dict[tuple[int, int], TokenRows] = {}
    for sample, table in local_tables:
        if table is None:
            continue
        prompt_length = len(sample.prompt.ids)
        smallest_dtype = np.min_scalar_type(table.max(initial=0))
        prompt_is_known = table[:1].any()
        if prompt_is_known and _prompt_key(sample) not in prompt_rows:
            prompt_rows[_prompt_key(sample)] = table[:prompt_length].astype(smallest_dtype)
        response_rows[sample.prompt.position, sample.index] = table[prompt_length:].astype(smallest_dtype)

    for rank_prompt_rows, rank_response_rows in mesh.all_gather_object((prompt_rows, response_rows)):
        prompt_rows = prompt_rows | rank_prompt_rows
        response_rows = response_rows | rank_response_rows

    def with_experts(sample: Sample) -> Sample:
        rows = response_rows.get((sample.prompt.position, sample.index))
        if rows is None:
            return sample
        unknown = np.broadcast_to(np.uint8(0), (len(sample.prompt.ids), rows.shape[1]))
        return replace(
            sample, routed_experts=RoutedExperts(prompt_rows.get(_prompt_key(sample), unknown), rows)
        )

    return [with_experts(sample) for sample in samples]


def _prompt_key(sample: Sample) -> tuple[int, bytes]:
    """The key includes the ids, because an environment may give each episode of a group its own prompt."""
    return sample.prompt.position, sample.prompt.ids.tobytes()
