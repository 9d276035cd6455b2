"""The forward and backward pass of a sharded model over one batch.

The batch is cut into rounds. In each round, every data-parallel rank runs one micro-batch, so that all
ranks call FSDP2's collectives equally often. A rank that has no sequences in a round runs a filler,
which is an input without predictions: an empty `Pack`, or `FILLER` if the model cannot be packed.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.data.balance import MicroBatch, micro_batches, one_at_a_time
from shardline.data.packing import Pack
from shardline.data.sequences import TokenSequence
from shardline.model.base import BaseModel
from shardline.model.budget import TokenBudget
from shardline.model.extra_outputs import ExtraOutputs
from shardline.model.flops import FlopCounter
from shardline.model.lora.adapter import Adapter

# Called with a micro-batch's sequence indices and the model's outputs for them. Returns a scalar.
MicroBatchLoss = Callable[[list[int], Any], Tensor]

# It has two tokens because some models treat a single token as a decoding step.
FILLER = TokenSequence(np.zeros(2, np.int32), loss_mask=np.zeros(1, bool))
ROUNDS_PER_PIPELINE_STAGE = 4  # Fewer rounds would leave the stages idle for too long.


class ModelPass:
    """One pass over `sequences`. With a `loss` it also backpropagates, and adds to the gradients.

    The model yields `num_outputs` numbers for each prediction, such as a log-prob and an entropy.
    """

    def __init__(
        self,
        base: BaseModel,
        adapter: Adapter | None,
        budget: TokenBudget,
        flop_counter: FlopCounter,
        sequences: Sequence[TokenSequence],
        loss: MicroBatchLoss | None,
        entropy: bool,
        num_outputs: int,
        extra: ExtraOutputs | None = None,
    ) -> None:
        self.base = base
        self.mesh = base.mesh
        self.adapter = adapter
        self.budget = budget
        self.flop_counter = flop_counter
        self.sequences = sequences
        self.loss = loss
        self.entropy = entropy
        self.num_outputs = num_outputs
        self.extra = extra
        # The 1 counts a response's last token, which is only predicted and so is not in `continuation`.
        self.longest_sequence = max(
            (len(sequence.prompt) + len(sequence.continuation) + 1 for sequence in sequences), default=1
        )
        # [sequences + 1]: where each sequence's predictions start in the results.
        self.offsets = np.cumsum([0, *(sequence.predictions for sequence in sequences)])

    def run(self, max_tokens: int) -> Tensor:
        """Runs this rank's micro-batches, each of at most `max_tokens` tokens.

        Returns a tensor of shape [outputs, predictions]. It is zero where another rank has the result, so
        the sum over all ranks is the whole result.
        """
        mesh = self.mesh
        rounds = self._plan_rounds(max_tokens)
        results = torch.zeros(self.num_outputs, self.offsets[-1], device=mesh.device)
        gather_once = self.budget.resources.keep_gathered and len(rounds) > 1

        # Only the packs in flight are kept. All of them together would take 50 bytes a token.
        @lru_cache(mesh.pipeline.size + 1)
        def packs(index: int) -> list[Pack]:
            return self._build_packs(rounds[index])

        def forward(index: int, received: Tensor | None) -> Tensor:
            return self._forward(rounds[index], packs(index), received, results)

        def backward(index: int, output: Tensor, output_gradient: Tensor | None) -> None:
            self.base.fsdp.reduce_in_next_backward(not gather_once or index == len(rounds) - 1)
            output.backward(output_gradient)

        def receive_buffer(index: int) -> Tensor:
            shape = (1, packs(index)[0].length, self.base.parts.hidden_size)
            return torch.empty(shape, dtype=self.base.dtype, device=mesh.device)

        adapter_applied = self.adapter.applied() if self.adapter else nullcontext()
        # The pipeline stage orders the calls. Without a pipeline, it runs each round forward and backward.
        with self._images_provided(rounds), self.base.fsdp.gathering(gather_once), adapter_applied:
            self.base.module.stage.run(len(rounds), forward, backward if self.loss else None, receive_buffer)
        return results

    def _images_provided(self, rounds: list[list[MicroBatch]]) -> AbstractContextManager[None]:
        """Brings the images of this rank's micro-batches to it. Collective."""
        if self.base.images is None:
            return nullcontext()
        members = [index for round_batches in rounds for index in round_batches[self.mesh.data.rank].members]
        return self.base.images.provided(self.sequences, members)

    def _plan_rounds(self, max_tokens: int) -> list[list[MicroBatch]]:
        """Returns, for each round, one micro-batch per data-parallel rank."""
        sequences = list(self.sequences)
        cost = self.flop_counter.forward_flops
        if not self.base.capabilities.supports_packing:
            return one_at_a_time(sequences, self.mesh.data.size, cost)
        min_rounds = ROUNDS_PER_PIPELINE_STAGE * (self.mesh.pipeline.size - 1)
        return micro_batches(sequences, self.mesh.data.size, max_tokens, min_rounds, cost)

    def _build_packs(self, round_batches: list[MicroBatch]) -> list[Pack]:
        """Returns this rank's model inputs for one round."""
        mesh = self.mesh
        own_sequences = [self.sequences[index] for index in round_batches[mesh.data.rank].members]
        if self.base.capabilities.supports_packing:
            layout = self.base.images.layout if self.base.images else None
            return [Pack(own_sequences, mesh.device, mesh.sequence.rank, mesh.sequence.size, layout)]

        # Without packing, a sequence takes one model call, and one more for each of its forks (see
        # `shardline.data.sequences`). All ranks must make equally many calls.
        in_round = [self.sequences[index] for micro_batch in round_batches for index in micro_batch.members]
        num_calls = max((len(sequence.forks) + 1 for sequence in in_round), default=1)
        unforked = [piece for sequence in own_sequences for piece in sequence.unforked()]
        unforked += [FILLER] * (num_calls - len(unforked))
        return [Pack([sequence], mesh.device) for sequence in unforked]

    def _forward(
        self, round_batches: list[MicroBatch], packs: list[Pack], received: Tensor | None, results: Tensor
    ) -> Tensor:
        """Runs this rank's micro-batch of one round, and writes its outputs into `results`.

        Returns what the backward pass starts from: the loss, or this pipeline stage's hidden states.
        """
        mesh = self.mesh
        members = round_batches[mesh.data.rank].members  # indices into `self.sequences`
        # Ranks that exchange tokens between experts must recompute the same blocks, so the longest decides.
        longest_pack = max(micro_batch.load.tokens for micro_batch in round_batches)
        tokens_per_rank = math.ceil(longest_pack / mesh.sequence.size)
        recomputed_share = self.budget.recomputed_share(tokens_per_rank) if self.loss else 0
        self.base.runner.prepare_for_pack(packs[0].length, recomputed_share)

        value_head = self.adapter.score if self.adapter else None
        extra = self.extra and self.extra.select(self._predictions_of(members), mesh.device)
        outputs = self.base.module(packs, received, self.entropy, value_head, extra)
        flop_share = mesh.data.size / mesh.size  # The sequence, tensor and pipeline ranks share each pack.
        max_kept_logits = mesh.device_kind.max_kept_logits * mesh.sequence.size * mesh.tensor.size
        for pack in packs:
            self.flop_counter.add(pack, self.loss is not None, flop_share, max_kept_logits)
        if not self.base.module.stage.is_last:
            return outputs[0]

        # All ranks of a sequence-parallel or tensor-parallel group have the outputs, and one reports them.
        if members and mesh.sequence.rank == 0 and mesh.tensor.rank == 0:
            columns = self._predictions_of(members)
            results[:, columns.to(mesh.device, non_blocking=True)] = torch.stack(outputs).detach()
        if self.loss and members:
            return self.loss(members, outputs)
        # A filler has no predictions, so this sum is zero, but its backward pass joins the collectives.
        return outputs[0].sum()

    def _predictions_of(self, members: list[int]) -> Tensor:
        """Returns the indices of these sequences' predictions among those of the whole pass."""
        ranges = [torch.arange(self.offsets[index], self.offsets[index + 1]) for index in members]
        return torch.cat(ranges) if ranges else torch.zeros(0, dtype=torch.long)
