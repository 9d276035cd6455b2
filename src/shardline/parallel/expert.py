"""Mixtures of experts: tokens travel to their experts, which run as grouped matmuls.

Experts are shared out whole, over the expert ranks and the tensor ranks. Tensor ranks hold the same
tokens, so each serves only the experts of its own column and their results are added.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardline.compat import private_api
from shardline.parallel.collectives import ALONE, Group
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local
from shardline.parallel.tensor import split
from shardline.runtime.device import is_gpu


def expert_matrices(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _expert_weights(experts: Any) -> list[str]:
    return [
        name + kind for name in expert_matrices(experts) for kind in ("", "_bias")[: 1 + experts.has_bias]
    ]


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """The modules that stack a layer's experts for transformers' `ExpertsInterface`, and nothing else."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "has_gate")
        and {key for key, _ in module.named_parameters()} == set(_expert_weights(module))
        and not getattr(module, "has_post_expert_norm", False)
    }


class Dispatcher:
    """Takes over the forward pass of one layer's experts, and counts the tokens that each expert gets."""

    def __init__(self, experts: Any, mesh: Mesh | None = None) -> None:
        self.experts, self.count = experts, len(experts.down_proj)
        self.tensor = self.group = ALONE
        self.load = torch.zeros(self.count, device=mesh.device if mesh else None)
        self.factors: dict[str, Any] = {}  # an adapter's, by the matrix that they change
        if mesh:
            self.tensor, self.group = mesh.tensor, Group.along(mesh.experts, "expert", mesh.traffic)
            if axes := tuple(axis for axis in ("expert", "tensor") if mesh.experts[axis].size() > 1):
                for name in _expert_weights(experts):
                    split(experts, name, 0, mesh.experts[axes])
        experts.forward = self.forward

    @torch.compiler.disable
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, chosen, weights = *args, *kwargs.values()
        hidden, weights = self.tensor.fork(hidden), self.tensor.fork(weights)
        choices = chosen.flatten()
        counts = torch.bincount(choices, minlength=self.count)
        self.load += counts
        counts = counts.view(self.group.size, self.tensor.size, -1)[:, self.tensor.rank]
        order = choices.argsort(stable=True)
        if self.tensor.size > 1:
            order = order[choices[order] // counts.shape[1] % self.tensor.size == self.tensor.rank]
        tokens = order // chosen.shape[1]
        outputs = self._visit(hidden.index_select(0, tokens), counts)
        outputs = outputs.float() * weights.flatten().index_select(0, order)[:, None]
        total = torch.zeros_like(hidden, dtype=torch.float32).index_add(0, tokens, outputs)
        return self.tensor.sum(total.to(hidden.dtype))

    def _visit(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`counts[r, e]` of the rows, in order, are for expert e of rank r."""
        if self.group.size == 1:
            return self._compute(rows, counts[0])
        one_each = [1] * self.group.size
        arriving = self.group.exchange(counts, one_each, one_each)
        send, receive = torch.stack([counts.sum(1), arriving.sum(1)]).tolist()
        rows = self.group.exchange(rows, send, receive)
        experts = torch.arange(counts.shape[1], device=rows.device).repeat(self.group.size)
        order = experts.repeat_interleave(arriving.flatten(), output_size=len(rows)).argsort(stable=True)
        outputs = self._compute(rows.index_select(0, order), arriving.sum(0))
        return self.group.exchange(outputs.index_select(0, order.argsort()), receive, send)

    def _compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        experts, (up, down) = self.experts, expert_matrices(self.experts)
        rows = self._project(up, rows, counts)
        rows = private_api.apply_gate(experts, rows) if experts.has_gate else experts.act_fn(rows)
        return self._project(down, rows, counts)

    def _project(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        weights = local(getattr(self.experts, name))
        outputs = _grouped_linear(rows, weights.mT if self.experts.is_transposed else weights, counts)
        if self.experts.has_bias:
            biases = local(getattr(self.experts, f"{name}_bias"))
            outputs = outputs + biases.repeat_interleave(counts, 0, output_size=len(rows))
        if factors := self.factors.get(name):
            down, up = factors.matrices(rows.dtype)
            outputs = outputs + _grouped_linear(_grouped_linear(rows, down, counts), up, counts)
        return outputs


def _grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """An expert without rows still takes part, so that its gradient is zero rather than missing."""
    aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0
    if is_gpu(rows.device) and rows.dtype == torch.bfloat16 and aligned and len(rows):
        return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    parts = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
    return torch.cat([F.linear(part, weight) for part, weight in parts])
