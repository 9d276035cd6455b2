"""One micro-batch as a single row of tokens, in which whatever sequences share stands once."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.data.batch import NO_TOKENS, TokenIds, TokenRows, TokenSequence

SHORTEST_PREFIX = 8  # fewer shared tokens save less than their extra segment costs

Places = NDArray[np.int64]
_NOWHERE: Places = np.zeros(0, np.int64)


class _Row:
    """A tree of segments, laid end to end. Each sees its ancestors and itself."""

    def __init__(self) -> None:
        self.size = 0
        self.ids: list[TokenIds] = []
        self.seen: list[Places] = []

    def add(self, ids: TokenIds, context: Places) -> Places:
        """Returns the places of the sequence so far: `context`, then the new tokens."""
        if len(ids) == 0:
            return context
        self.ids.append(ids)
        self.seen.append(np.concatenate([context, np.arange(self.size, self.size + len(ids))]))
        self.size += len(ids)
        return self.seen[-1]

    def add_prompts(self, prompts: list[TokenIds]) -> dict[int, Places]:
        placed, pending = {}, [(list(range(len(prompts))), _NOWHERE)]
        while pending:
            members, context = pending.pop()
            done, alike = len(context), defaultdict(list)
            for member in members:
                if len(prompts[member]) == done:
                    placed[member] = context
                else:
                    alike[prompts[member][done : done + SHORTEST_PREFIX].tobytes()].append(member)
            for branch in alike.values():
                shared = _common_start([prompts[member][done:] for member in branch])
                pending.append((branch, self.add(shared, context)))
        return placed


def _common_start(sequences: list[TokenIds]) -> TokenIds:
    shortest = min(map(len, sequences))
    starts = np.stack([sequence[:shortest] for sequence in sequences])
    differing = np.flatnonzero((starts != starts[0]).any(0))
    return starts[0, : differing[0] if len(differing) else shortest]


class Pack:
    """What one of the `parts` ranks that share a row (Ulysses) needs of it.

    Not a dataclass, because FSDP2 would search one for tensors at every block.
    """

    def __init__(
        self, branches: Sequence[TokenSequence], device: torch.device, part: int = 0, parts: int = 1
    ) -> None:
        row = _Row()
        prompts = row.add_prompts([branch.prompt for branch in branches])
        sources, routed = [_NOWHERE], []
        for index, branch in enumerate(branches):
            context, computed = prompts[index], [prompts[index][-1:]]
            for kept, stretch in branch.segments():
                context = row.add(branch.continuation[stretch], context[:kept])
                computed.append(context[kept:])
            places = np.concatenate(computed)
            if branch.routed_experts:
                routed += [
                    (prompts[index], branch.routed_experts.prompt),
                    (places[1:], branch.routed_experts.rest),
                ]
            sources.append(places if branch.loss_mask is None else places[branch.loss_mask])
        for _ in range(-row.size % parts if row.size else parts):  # the row must split evenly, and be there
            row.add(np.zeros(1, np.int32), _NOWHERE)

        def tensor(array: NDArray[np.integer], dtype: torch.dtype = torch.long) -> torch.Tensor:
            return torch.from_numpy(array).to(dtype).to(device, non_blocking=True)

        # Attention sees the whole row: segment i is `queries[i]` tokens that look at `keys[i]` tokens.
        self.seqlens_q = [len(ids) for ids in row.ids]
        self.seqlens_k = [len(seen) for seen in row.seen]
        self.key_indices = tensor(np.concatenate(row.seen)) if self.seqlens_q != self.seqlens_k else None
        # The place of the token that each segment follows, or -1.
        self.parents = [
            int(s[-q - 1]) if len(s) > q else -1 for s, q in zip(row.seen, self.seqlens_q, strict=True)
        ]
        self.cu_seqlens_q = tensor(np.cumsum([0, *self.seqlens_q]), torch.int32)
        self.cu_seqlens_k = tensor(np.cumsum([0, *self.seqlens_k]), torch.int32)

        # Everything else sees this rank's stretch of it.
        self.length = row.size // parts
        first, last = part * self.length, (part + 1) * self.length
        positions = [np.arange(k - q, k) for q, k in zip(self.seqlens_q, self.seqlens_k, strict=True)]
        self.ids = tensor(np.concatenate(row.ids)[first:last])
        self.positions = tensor(np.concatenate(positions)[first:last])

        # The row predicts `predictions` tokens. This rank predicts those numbered `slots`,
        # which are the tokens `targets`, from its hidden states at `sources`.
        source = np.concatenate(sources)
        slots = np.flatnonzero((first <= source) & (source < last))
        self.predictions = len(source)
        self.prediction_slots = tensor(slots)
        self.prediction_indices = tensor(source[slots] - first)
        targets = np.concatenate([NO_TOKENS, *(b.targets for b in branches if b.targets is not None)])
        self.targets = tensor(targets[slots] if len(targets) else targets)
        masks = [branch.sampling_mask for branch in branches if branch.sampling_mask is not None]
        self.sampling_mask = tensor(np.concatenate(masks)[slots]) if masks else None
        self.routed_experts = tensor(_routes(routed, row.size)[first:last], torch.int16) if routed else None


def _routes(routed: list[tuple[Places, TokenRows]], size: int) -> TokenRows:
    table = np.zeros((size, routed[0][1].shape[1]), np.int16)
    for places, rows in routed:
        known = np.flatnonzero(rows[: len(places), 0])
        table[places[known]] = rows[known]
    return table
