"""A transformers model spread over the ranks, with its optimizer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardline.config.models import ModelSettings, ModelSpec
from shardline.config.resources import Resources
from shardline.data.batch import Batch
from shardline.data.sequences import TokenSequence
from shardline.model.base import BaseModel
from shardline.model.budget import TokenBudget
from shardline.model.extra_outputs import ExtraOutputs
from shardline.model.lora.adapter import Adapter
from shardline.model.optimizer import PartialGradients, ShardedAdamW
from shardline.model.passes import MicroBatchLoss, ModelPass
from shardline.model.vision.vision import Vision
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard, local_shards


class PolicyOutput(NamedTuple):
    """All but the log-probs are None unless asked for. `extra_outputs.py` explains those after `entropy`."""

    log_probs: Tensor  # [predictions]
    entropy: Any = None  # [predictions]
    sum_pi_squared: Any = None  # [predictions]
    top_ids: Any = None  # [predictions, k]
    top_log_probs: Any = None  # [predictions, k]
    teacher_kl: Any = None  # [predictions]
    student_mass: Any = None  # [predictions]


class ShardedModel:
    """One role's model, such as the actor or the reference.

    `forward` and `backward` are collective. They take a batch that is the same on all ranks, and return its
    outputs to all ranks, in host memory, with one entry per prediction. A policy returns a `PolicyOutput`,
    and a critic returns its values.

    With LoRA, several roles share one set of frozen weights, which is passed as `base`. With
    `weights=False`, the model is laid out but stays on the meta device. A run with images passes `vision`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: ModelSettings,
        mesh: Mesh,
        resources: Resources,
        weights: bool = True,
        base: BaseModel | None = None,
        vision: Vision | None = None,
    ) -> None:
        self.spec = spec
        self.role = spec.role
        self.path = spec.path
        self.settings = settings
        self.mesh = mesh
        self.resources = resources
        self.budget = TokenBudget(mesh, resources, settings.memory, settings.run_folder)
        self.base = base or BaseModel(spec, settings, mesh, weights, vision)
        self.module = self.base.module
        self.fsdp = self.base.fsdp
        self.dtype = self.base.dtype
        self.flop_counter = self.base.flop_counter.of_role(spec)
        self.adapter = Adapter(spec, self.base, settings.seed) if spec.adapter else None
        self.optimizer: Any = None
        if spec.optimizer:
            parameters = {
                name: tensor
                for name, tensor in self.trainable_tensors().items()
                if isinstance(tensor, nn.Parameter) and tensor.requires_grad
            }
            self.optimizer = ShardedAdamW(parameters, spec.optimizer, mesh, self.base.tied_across_stages)
        # This stays True if an error breaks off a pass. Other ranks may then still wait in its collectives.
        self.in_pass = False
        # The backward passes since the last update. Running out of memory clears their gradients, and they
        # are then run again.
        self._accumulated_passes: list[ModelPass] = []

    def trainable_tensors(self) -> dict[str, Tensor]:
        """Returns what training changes on this rank, under names that are the same on any layout."""
        return self.adapter.tensors() if self.adapter else self.base.tensors()

    def shards(self) -> list[Shard]:
        """Returns this rank's slices of the whole model, under transformers' names and with LoRA merged."""
        shards = local_shards(self.base.tensors().items())
        return self.adapter.merged(shards) if self.adapter else shards

    def state(self) -> dict[str, Tensor]:
        """Returns the live tensors that a checkpoint holds. After loading into them, call `restore`."""
        # After a pass that was broken off, the module may still hold gathered weights in place of its shards.
        # The optimizer always holds the shards, so its parameters take precedence.
        weights = self.trainable_tensors() | self.optimizer.named
        return {f"weights/{name}": tensor for name, tensor in weights.items()} | self.optimizer.moments()

    def restore(self, state: dict[str, Tensor]) -> None:
        """Applies the number of updates, the only entry of `state` that is a copy and not a live tensor."""
        self.optimizer.set_updates(state["updates"])

    @torch.no_grad()
    def forward(self, batch: Batch, entropy: bool = False, extra: ExtraOutputs | None = None) -> Any:
        """Computes the batch's outputs without gradients."""
        return self._role_output(self.run_pass(batch.sequences, None, entropy, extra=extra), extra)

    def backward(
        self,
        batch: Batch,
        loss: MicroBatchLoss,
        entropy: bool = False,
        entropy_grad: bool = False,
        extra: ExtraOutputs | None = None,
    ) -> Any:
        """Adds the gradient of `loss(sample indices, their outputs)`, summed over all micro-batches.

        The outputs include the entropy if `entropy` is set. The loss can be differentiated with respect
        to it only if `entropy_grad` is set.
        """

        def loss_of_outputs(samples: list[int], outputs: Sequence[Tensor]) -> Tensor:
            if entropy and not entropy_grad:
                outputs = [outputs[0], outputs[1].detach(), *outputs[2:]]
            return loss(samples, self._role_output(outputs, extra))

        if self.has_gradients:
            self.optimizer.prepare_to_accumulate(self._partial_gradients())
        outputs = self.run_pass(batch.sequences, loss_of_outputs, entropy or entropy_grad, extra=extra)
        self.optimizer.sum_partial_gradients(self._partial_gradients())
        return self._role_output(outputs, extra)

    @property
    def has_gradients(self) -> bool:
        return bool(self._accumulated_passes)

    def grad_norm(self) -> float:
        """Returns the norm of the whole gradient. Collective."""
        return self.optimizer.grad_norm()

    def step(self, lr: float, grad_norm: float) -> None:
        """Clips, applies and clears the gradients."""
        self.optimizer.update(lr, grad_norm)
        self._accumulated_passes.clear()

    def zero_grad(self) -> None:
        (self.adapter or self.module).zero_grad()
        self._accumulated_passes.clear()

    def _partial_gradients(self) -> PartialGradients:
        if self.adapter:
            return self.adapter.partial_gradients
        tied_embedding = [self.base.tied_across_stages] if self.base.tied_across_stages else []
        return [
            (self.mesh.pipeline_ends, tied_embedding),
            (self.mesh.tensor, self.base.partial_gradient_names),
        ]

    def _role_output(self, outputs: Sequence[Tensor], extra: ExtraOutputs | None = None) -> Any:
        if self.spec.head == "values":
            return outputs[0]
        if extra is None:
            return PolicyOutput(*outputs)
        return PolicyOutput(*outputs[: -extra.count], **extra.named(outputs[-extra.count :]))

    def run_pass(
        self,
        sequences: list[TokenSequence],
        loss: MicroBatchLoss | None,
        entropy: bool,
        head_outputs: int = 1,
        extra: ExtraOutputs | None = None,
    ) -> list[Tensor]:
        """Returns one tensor of shape [predictions] for each output: the head's, the entropy, and `extra`."""
        if self.role != "actor":  # Only the actor replays the engine's choice of experts.
            sequences = [
                sequence._replace(routed_experts=None) if sequence.routed_experts else sequence
                for sequence in sequences
            ]
        num_outputs = head_outputs + 1 if entropy else head_outputs
        if extra:
            num_outputs += extra.count
        model_pass = ModelPass(
            self.base,
            self.adapter,
            self.budget,
            self.flop_counter,
            sequences,
            loss,
            entropy,
            num_outputs,
            extra,
        )
        if loss is None:
            return list(self.run_within_budget(model_pass.run, model_pass.longest_sequence, gradients=False))

        passes = [*self._accumulated_passes, model_pass]

        def attempt(max_tokens: int) -> Tensor:
            # After running out of memory, `zero_grad` has dropped the gradients of the earlier passes too.
            if not self.has_gradients:
                for earlier_pass in passes[:-1]:
                    earlier_pass.run(max_tokens)
            return model_pass.run(max_tokens)

        longest = max(each_pass.longest_sequence for each_pass in passes)
        outputs = self.run_within_budget(attempt, longest, gradients=True)
        self._accumulated_passes = passes
        return list(outputs)

    def run_within_budget(self, attempt: Callable[[int], Tensor], longest: int, gradients: bool) -> Tensor:
        """Returns the sum over all ranks of `attempt(max_tokens)`, which is retried if memory runs out."""

        def reset() -> None:
            self.fsdp.abandon_pass()
            if gradients:
                self.zero_grad()

        self.in_pass = True
        own_results = self.budget.run(
            attempt, gradients=gradients, longest=longest, reset=reset if self.fsdp.can_abandon_pass else None
        )
        results = self.mesh.all_reduce(own_results).cpu()
        self.in_pass = False
        return results

    def router_metrics(self) -> dict[str, float]:
        """Returns how evenly the experts were used since the last call, averaged over layers. Collective.

        `max_load` is the busiest expert's number of tokens divided by the mean, so 1 is perfectly even.
        `idle_experts` is the share of the experts that got no token.
        """
        if not self.flop_counter.has_experts or self.spec.shares_base_with:
            return {}
        # The sums of both metrics, and the number of layers. A pipeline stage without experts adds nothing.
        sums = torch.zeros(3, device=self.mesh.device)
        dispatchers = self.base.dispatchers.values()
        if dispatchers:
            loads = torch.stack(
                [dispatcher.tokens_per_expert for dispatcher in dispatchers]
            )  # [layers, experts]
            self.mesh.data.all_reduce_(self.mesh.sequence.all_reduce_(loads))
            max_load = loads.amax(1) / loads.mean(1).clamp(min=1e-9)
            idle_share = (loads == 0).float().mean(1)
            sums += torch.stack([max_load, idle_share, torch.ones_like(max_load)]).sum(1)
            for dispatcher in dispatchers:
                dispatcher.tokens_per_expert.zero_()
        max_load_sum, idle_share_sum, layers = self.mesh.all_reduce(sums).tolist()
        return {
            f"{self.role}/router/max_load": max_load_sum / layers,
            f"{self.role}/router/idle_experts": idle_share_sum / layers,
        }
