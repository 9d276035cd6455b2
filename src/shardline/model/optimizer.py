"""AdamW and gradient clipping for parameters that lie on different device meshes."""

from collections import defaultdict
from math import prod

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardline.compat import private_api
from shardline.config.schema import OptimizerConfig
from shardline.parallel.collectives import Group
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local
from shardline.runtime.cpu import squared_norms

MOMENTS = ("exp_avg", "exp_avg_sq")

# Gradients that FSDP2 does not reduce, such as a norm's under tensor parallelism or a LoRA factor's.
# Each entry pairs a group of ranks with the names of the parameters whose gradients that group must sum.
PartialGradients = list[tuple[Group, list[str]]]


class ShardedAdamW(torch.optim.AdamW):
    """AdamW over this rank's shards, with clipping by the norm of the whole model's gradient.

    Call `sum_partial_gradients` after each backward pass over a batch, and `prepare_to_accumulate` before
    a pass that adds to earlier gradients. Then call `grad_norm` and `update`.

    Args:
        parameters: This rank's trained parameters, by name.
        config: The optimizer's settings.
        mesh: The ranks of the job.
        tied_across_stages: The embedding's name, if the first and the last pipeline stage both hold it.
    """

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        config: OptimizerConfig,
        mesh: Mesh,
        tied_across_stages: str | None,
    ) -> None:
        by_mesh = defaultdict(list)  # One fused optimizer call cannot span several device meshes.
        for parameter in parameters.values():
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        super().__init__(
            [{"params": group} for group in by_mesh.values()],
            lr=config.lr,
            betas=(config.beta1, config.beta2),
            weight_decay=config.weight_decay,
            fused=True,
        )
        self.named = parameters
        self.mesh = mesh
        self.max_grad_norm = config.max_grad_norm
        # For each parameter, the number of ranks that hold the same slice. The norm counts a slice once.
        self.replicas = []
        ranks_per_stage = mesh.size // mesh.pipeline.size
        for name, parameter in parameters.items():
            num_stages = 2 if name == tied_across_stages else 1
            self.replicas.append(num_stages * (ranks_per_stage // _num_slices(parameter)))

    def _local_gradient(self, parameter: nn.Parameter) -> Tensor:
        # An unused weight gets a zero gradient, so that Adam's moments decay alike on every layout.
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return local(parameter.grad)

    @torch.no_grad()
    def sum_partial_gradients(self, partial_gradients: PartialGradients) -> None:
        """Gives every rank the whole of these gradients, with one all-reduce per group."""
        for group, names in partial_gradients:
            if group.size == 1 or not names:
                continue
            gradients = [self._local_gradient(self.named[name]) for name in names]
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            sums = group.all_reduce_(flat.to(self.mesh.device)).split(
                [gradient.numel() for gradient in gradients]
            )
            for gradient, total in zip(gradients, sums, strict=True):
                gradient.copy_(total.view_as(gradient))

    @torch.no_grad()
    def prepare_to_accumulate(self, partial_gradients: PartialGradients) -> None:
        """Keeps a summed gradient on only one rank of its group, so that the next sum counts it once."""
        for group, names in partial_gradients:
            if group.rank > 0:
                for name in names:
                    self._local_gradient(self.named[name]).zero_()

    @torch.no_grad()
    def grad_norm(self) -> float:
        """Returns the norm of the whole model's gradient. Collective."""
        squares = squared_norms([self._local_gradient(parameter) for parameter in self.named.values()])
        own_share = (squares.cpu().double() / torch.tensor(self.replicas)).sum()
        return self.mesh.all_reduce(own_share).sqrt().item()

    @torch.no_grad()
    def update(self, lr: float, grad_norm: float) -> None:
        """Clips the gradients, whose norm is `grad_norm`, takes one step, and clears them."""
        gradients = [self._local_gradient(parameter) for parameter in self.named.values()]
        if self.max_grad_norm is not None and grad_norm > self.max_grad_norm:
            private_api.foreach_mul_(gradients, self.max_grad_norm / (grad_norm + 1e-6))
        for group in self.param_groups:
            group["lr"] = lr
        self.step()
        self.zero_grad()

    def moments(self) -> dict[str, Tensor]:
        """Returns Adam's live state by parameter name, and the number of updates.

        Before the first update it creates the state, so that a checkpoint can be loaded into it.
        """
        tensors = {}
        for name, parameter in self.named.items():
            state = self.state[parameter]
            if not state:
                state.update({key: torch.zeros_like(parameter) for key in MOMENTS})
                state["step"] = torch.zeros((), device=parameter.device)
            tensors.update({f"{key}/{name}": state[key] for key in MOMENTS})
        # All parameters have the same step count, so the last one's is saved. It is a copy, not live state.
        return {**tensors, "updates": state["step"].to("cpu", copy=True)}

    def set_updates(self, updates: Tensor) -> None:
        """Sets every parameter's step count to the "updates" that `moments` returned."""
        for state in self.state.values():
            state["step"].copy_(updates)


def _num_slices(parameter: Tensor) -> int:
    """Returns the number of different slices into which a parameter is sharded."""
    if not isinstance(parameter, DTensor):
        return 1
    axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return prod(size for size, placement in axes if not placement.is_replicate())
