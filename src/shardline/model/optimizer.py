"""AdamW and gradient clipping for parameters that lie on different meshes."""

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


class ShardedAdamW(torch.optim.AdamW):
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        config: OptimizerConfig,
        mesh: Mesh,
        on_two_stages: str | None,
    ) -> None:
        by_mesh = defaultdict(list)  # one fused call cannot span meshes
        for parameter in parameters.values():
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        super().__init__(
            [{"params": group} for group in by_mesh.values()],
            lr=config.lr,
            betas=(config.beta1, config.beta2),
            weight_decay=config.weight_decay,
            fused=True,
        )
        self.named, self.mesh, self.max_grad_norm = parameters, mesh, config.max_grad_norm
        stage_ranks = mesh.size // mesh.pipeline.size
        self.copies = [  # how many ranks hold each parameter's local piece
            stage_ranks // _pieces(parameter) * (2 if name == on_two_stages else 1)
            for name, parameter in parameters.items()
        ]

    def _gradient(self, parameter: nn.Parameter) -> Tensor:
        if parameter.grad is None:  # Adam's moments must decay alike whether or not a layout saw this weight
            parameter.grad = torch.zeros_like(parameter)
        return local(parameter.grad)

    @torch.no_grad()
    def add_up(self, partial_gradients: list[tuple[Group, list[str]]]) -> None:
        """Sums the gradients that FSDP2 does not: one call per group of ranks."""
        for group, names in partial_gradients:
            if group.size == 1 or not names:
                continue
            gradients = [self._gradient(self.named[name]) for name in names]
            total = group.reduce(
                torch.cat([gradient.flatten() for gradient in gradients]).to(self.mesh.device)
            )
            for gradient, part in zip(gradients, total.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(part.view_as(gradient))

    @torch.no_grad()
    def grad_norm(self) -> float:
        squares = squared_norms([self._gradient(weight) for weight in self.named.values()])
        return self.mesh.all_reduce((squares.cpu().double() / torch.tensor(self.copies)).sum()).sqrt().item()

    @torch.no_grad()
    def update(self, lr: float, grad_norm: float) -> None:
        gradients = [self._gradient(parameter) for parameter in self.named.values()]
        if self.max_grad_norm is not None and grad_norm > self.max_grad_norm:
            private_api.scale_all(gradients, self.max_grad_norm / (grad_norm + 1e-6))
        for group in self.param_groups:
            group["lr"] = lr
        self.step()
        self.zero_grad()

    def moments(self) -> dict[str, Tensor]:
        """The live state by parameter name, created if no update has yet, and the count of updates."""
        tensors = {}
        for name, parameter in self.named.items():
            state = self.state[parameter]
            if not state:
                state.update({key: torch.zeros_like(parameter) for key in MOMENTS})
                state["step"] = torch.zeros((), device=parameter.device)
            tensors.update({f"{key}/{name}": state[key] for key in MOMENTS})
        return {**tensors, "updates": state["step"].to("cpu", copy=True)}

    def set_updates(self, updates: Tensor) -> None:
        for state in self.state.values():
            state["step"].copy_(updates)


def _pieces(parameter: Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 1
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return prod(size for size, placement in sizes if not placement.is_replicate())
