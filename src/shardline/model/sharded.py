"""A transformers model spread over the ranks, and the passes that the trainer runs on it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardline.config.models import ModelSpec
from shardline.config.resources import Resources
from shardline.config.schema import Config
from shardline.data.balance import MicroBatch, micro_batches, one_at_a_time
from shardline.data.batch import Batch, TokenSequence
from shardline.data.packing import Pack
from shardline.model.base import BaseModel
from shardline.model.budget import TokenBudget
from shardline.model.lora.adapter import Adapter
from shardline.model.optimizer import ShardedAdamW
from shardline.parallel.collectives import Group
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard, held_shards


class PolicyOutput(NamedTuple):
    log_probs: Tensor
    entropy: Tensor | None = None


FILLER = TokenSequence(
    np.zeros(2, np.int32), loss_mask=np.zeros(1, bool)
)  # a lone token would be taken for decoding
Loss = Callable[[list[int], Any], Tensor]


class ShardedModel:
    """Passes take a batch that is the same on all ranks, and return its per-token results to all ranks.

    A policy's results are a `PolicyOutput`, and the critic's are its values. `base` is that of the role
    whose frozen weights this one shares.
    """

    def __init__(
        self,
        spec: ModelSpec,
        config: Config,
        mesh: Mesh,
        resources: Resources,
        weights: bool = True,
        base: BaseModel | None = None,
    ) -> None:
        self.spec, self.role, self.path = spec, spec.role, spec.path
        self.config, self.mesh, self.resources = config, mesh, resources
        self.budget = TokenBudget(config, mesh, resources)
        base = self.base = base or BaseModel(spec, config, mesh, weights)
        self.module, self.fsdp, self.dtype, self.flop_counter = (
            base.module,
            base.fsdp,
            base.dtype,
            base.flop_counter.of_role(spec),
        )
        self.adapter = Adapter(spec, base, config.seed) if spec.adapter else None
        self.optimizer: Any = None
        if spec.optimizer:
            parameters = {
                name: p
                for name, p in self.trainable_tensors().items()
                if isinstance(p, nn.Parameter) and p.requires_grad
            }
            self.optimizer = ShardedAdamW(parameters, spec.optimizer, mesh, base.tied_across_stages)

    def trainable_tensors(self) -> dict[str, Tensor]:
        """What training changes on this rank, under the names that it has on any layout."""
        return self.adapter.tensors() if self.adapter else self.base.tensors()

    def shards(self) -> list[Shard]:
        """The whole model, as transformers names it, with an adapter's updates."""
        shards = held_shards(self.base.tensors().items())
        return self.adapter.merged(shards) if self.adapter else shards

    def state(self) -> dict[str, Tensor]:
        """Live tensors: a checkpoint is saved from them, or loaded into them and followed by `restore`."""
        return {
            f"weights/{name}": value for name, value in self.trainable_tensors().items()
        } | self.optimizer.moments()

    def restore(self, state: dict[str, Tensor]) -> None:
        self.optimizer.set_updates(state["updates"])

    @torch.no_grad()
    def forward(self, batch: Batch, entropy: bool = False) -> Any:
        return self._named(self._pass(batch.sequences, None, entropy))

    def backward(self, batch: Batch, loss: Loss, entropy: bool = False, entropy_grad: bool = False) -> Any:
        """Adds the gradient of the sum of `loss(samples, their results)` over all micro-batches."""

        def of_outputs(samples: list[int], outputs: Sequence[Tensor]) -> Tensor:
            others = outputs[1:] if entropy_grad else [output.detach() for output in outputs[1:]]
            return loss(samples, self._named([outputs[0], *others]))

        outputs = self._pass(batch.sequences, of_outputs, entropy or entropy_grad)
        self.optimizer.add_up(self._partial_gradients())
        return self._named(outputs)

    def _partial_gradients(self) -> list[tuple[Group, list[str]]]:
        if self.adapter:
            return self.adapter.partial_gradients
        tied = list(filter(None, [self.base.tied_across_stages]))
        return [(self.mesh.pipeline_ends, tied), (self.mesh.tensor, self.base.tensor_partial)]

    def grad_norm(self) -> float:
        return self.optimizer.grad_norm()

    def step(self, lr: float, grad_norm: float) -> None:
        self.optimizer.update(lr, grad_norm)

    def zero_grad(self) -> None:
        (self.adapter or self.module).zero_grad()

    def _named(self, outputs: Sequence[Tensor]) -> Any:
        return outputs[0] if self.spec.head == "values" else PolicyOutput(*outputs)

    def _pass(
        self, branches: list[TokenSequence], loss: Loss | None, entropy: bool, outputs: int = 1
    ) -> list[Tensor]:
        if self.role != "actor":  # the routes are the actor's, also where its body is shared
            branches = [
                branch._replace(routed_experts=None) if branch.routed_experts else branch
                for branch in branches
            ]
        longest = max((len(branch.prompt) + len(branch.continuation) + 1 for branch in branches), default=1)
        attempt = partial(self._attempt, branches, loss, entropy, outputs + entropy)
        return list(self._within_budget(attempt, longest, gradients=loss is not None))

    def _within_budget(self, attempt: Callable[[int], Tensor], longest: int, gradients: bool) -> Tensor:
        """The sum of all ranks' `attempt(token budget)`, which is repeated if memory runs out."""

        def reset() -> None:
            self.fsdp.abandon_pass()
            if gradients:
                self.zero_grad()

        redo = reset if self.fsdp.can_abandon_pass else None
        return self.mesh.all_reduce(
            self.budget.run(attempt, gradients=gradients, longest=longest, reset=redo)
        ).cpu()

    def _attempt(
        self, branches: list[TokenSequence], loss: Loss | None, entropy: bool, outputs: int, budget: int
    ) -> Tensor:
        """Runs this rank's micro-batches. Returns their results, and zeros where another rank has them."""
        mesh, stage = self.mesh, self.module.stage
        rounds = self._rounds(branches, budget)
        starts = np.cumsum([0, *(branch.predictions for branch in branches)])
        results = torch.zeros(outputs, starts[-1], device=mesh.device)
        once = self.resources.keep_gathered and len(rounds) > 1

        @lru_cache(mesh.pipeline.size + 1)  # those under way: all together would take 50 bytes a token
        def packs_of(index: int) -> list[Pack]:
            members = [branches[i] for i in rounds[index][mesh.data.rank].members]
            if self.base.capabilities.supports_packing:
                return [Pack(members, mesh.device, mesh.sequence.rank, mesh.sequence.size)]
            # Every rank must run the model equally often.
            most = max(
                (len(branches[i].forks) + 1 for each in rounds[index] for i in each.members), default=1
            )
            sequences = [sequence for member in members for sequence in member.unforked()]
            return [Pack(sequences[at : at + 1] or [FILLER], mesh.device) for at in range(most)]

        def forward(index: int, received: Tensor | None) -> Tensor:
            members, packs = rounds[index][mesh.data.rank].members, packs_of(index)
            # Ranks that swap tokens among their experts must recompute the same blocks.
            longest = -(-max(each.load.tokens for each in rounds[index]) // mesh.sequence.size)
            self.base.runner.expect(packs[0].length, self.budget.recomputed_share(longest) if loss else 0)
            computed = self.module(packs, received, entropy, self.adapter.score if self.adapter else None)
            for pack in packs:
                self.flop_counter.add(pack, loss is not None, share=mesh.data.size / mesh.size)
            if not stage.last:
                return computed[0]
            if members and mesh.sequence.rank == 0 and mesh.tensor.rank == 0:
                places = torch.cat([torch.arange(starts[i], starts[i + 1]) for i in members])
                results[:, places.to(mesh.device, non_blocking=True)] = torch.stack(computed).detach()
            # A filler's loss is zero, but its backward pass must join the other ranks' collectives.
            return loss(members, computed) if loss and members else computed[0].sum()

        def backward(index: int, output: Tensor, grad: Tensor | None) -> None:
            self.fsdp.reduce_in_next_backward(not once or index == len(rounds) - 1)
            output.backward(grad)

        def empty(index: int) -> Tensor:
            shape = 1, packs_of(index)[0].length, self.base.parts.hidden
            return torch.empty(shape, dtype=self.dtype, device=mesh.device)

        with self.fsdp.gathering(once), self.adapter.applied() if self.adapter else nullcontext():
            stage.run(len(rounds), forward, backward if loss else None, empty)
        return results

    def _rounds(self, branches: list[TokenSequence], budget: int) -> list[list[MicroBatch]]:
        ranks, to_fill_pipeline = self.mesh.data.size, 4 * (self.mesh.pipeline.size - 1)
        if not self.base.capabilities.supports_packing:
            return one_at_a_time(branches, ranks, self.flop_counter.forward_flops)
        return micro_batches(branches, ranks, budget, to_fill_pipeline, self.flop_counter.forward_flops)

    def router_metrics(self) -> dict[str, float]:
        """How evenly the experts were used since the last call. Collective."""
        if not self.flop_counter.has_experts or self.spec.shares_base_with:
            return {}
        figures = torch.zeros(3, device=self.mesh.device)
        if self.base.dispatchers:
            loads = torch.stack([dispatcher.load for dispatcher in self.base.dispatchers.values()])
            self.mesh.data.reduce(self.mesh.sequence.reduce(loads))
            busiest = loads.amax(1) / loads.mean(1).clamp(min=1e-9)
            figures += torch.stack([busiest, (loads == 0).float().mean(1), torch.ones_like(busiest)]).sum(1)
            for dispatcher in self.base.dispatchers.values():
                dispatcher.load.zero_()
        busiest_sum, idle_sum, layers = self.mesh.all_reduce(figures).tolist()
        prefix = f"{self.role}/router"
        return {f"{prefix}/max_load": busiest_sum / layers, f"{prefix}/idle_experts": idle_sum / layers}
