"""Lines up the routes that engines report with the tokens of samples, and gives them to every rank."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from shardline.data.batch import NO_TOKENS, RoutedExperts, Sample, TokenIds, TokenRows
from shardline.engine.interface import Response
from shardline.parallel.mesh import Mesh


class Trail:
    """The routes of one sample, over all its requests."""

    def __init__(self) -> None:
        self.covered, self.pieces = NO_TOKENS, list[tuple[int, TokenRows]]()

    def add(self, context: TokenIds, response: Response, sampled: int) -> None:
        """The response ends with the sample's `sampled`-th token."""
        if response.routed_experts is not None:
            shorter = min(len(self.covered), len(context) - 1)
            known = int(np.append(self.covered[:shorter] != context[:shorter], True).argmax())
            self.covered = np.append(context, response.ids)[:-1]
            self.pieces.append((sampled, response.routed_experts[known:].copy()))

    def of(self, sample: Sample) -> TokenRows | None:
        """For the prompt and the ids after it."""
        if not self.pieces:
            return None
        first, loss_mask = len(sample.prompt.ids), sample.loss_mask
        places = np.arange(len(sample.ids)) if loss_mask is None else np.flatnonzero(loss_mask)
        whole = np.zeros((first + len(sample.ids), self.pieces[0][1].shape[1]), np.int16)
        for sampled, rows in self.pieces:
            end = first + (places[sampled - 1] if sampled else -1)
            forks = [first + fork.start for fork in sample.forks if first + fork.start <= end]
            start = max([end - len(rows), *forks])
            whole[start:end] = rows[len(rows) - (end - start) :]
        return whole


def with_routes(
    samples: list[Sample], mine: Iterable[tuple[Sample, TokenRows | None]], mesh: Mesh
) -> list[Sample]:
    """Collective. A group's prompt stands once in a pack, so it keeps the routes of one sample."""
    prompts, rests = {}, {}
    for sample, rows in mine:
        if rows is not None:
            first, small = len(sample.prompt.ids), np.min_scalar_type(rows.max(initial=0))
            if rows[:1].any() and _opening(sample) not in prompts:
                prompts[_opening(sample)] = rows[:first].astype(small)
            rests[sample.prompt.position, sample.index] = rows[first:].astype(small)
    for their_prompts, their_rests in mesh.all_gather_object((prompts, rests)):
        prompts, rests = prompts | their_prompts, rests | their_rests

    def routed(sample: Sample) -> Sample:
        if (rest := rests.get((sample.prompt.position, sample.index))) is None:
            return sample
        unknown = np.broadcast_to(np.uint8(0), (len(sample.prompt.ids), rest.shape[1]))
        return replace(sample, routed_experts=RoutedExperts(prompts.get(_opening(sample), unknown), rest))

    return list(map(routed, samples))


def _opening(sample: Sample) -> tuple[int, bytes]:
    return sample.prompt.position, sample.prompt.ids.tobytes()
