"""Expert parallelism: tokens travel to the ranks that hold their experts, which run as grouped matmuls.

An expert is never split. The experts of a layer are dealt out over a grid of expert ranks and tensor ranks.
With 8 experts, `parallel.expert=2` and `parallel.tensor=2`, the grid is:

                     tensor rank 0    tensor rank 1
    expert rank 0    experts 0, 1     experts 2, 3
    expert rank 1    experts 4, 5     experts 6, 7

The ranks of a column hold different tokens, which they exchange with an all-to-all. The ranks of a row hold
the same tokens, so each rank handles only the experts of its own column, and the results are added up.

Suppose that a token on expert rank 0 chooses experts 1 and 6. Tensor rank 0 runs expert 1 itself. Tensor
rank 1 sends the token down its column and gets back the output of expert 6. An all-reduce along the row then
adds the two outputs, each multiplied by its routing weight.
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
    """Returns the parameter names of the experts' up projection and down projection."""
    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    return up_name, "down_proj"


def _expert_parameter_names(experts: Any) -> list[str]:
    names = []
    for matrix_name in expert_matrices(experts):
        names.append(matrix_name)
        if experts.has_bias:
            names.append(f"{matrix_name}_bias")
    return names


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """Returns the modules that `ExpertDispatcher` can run, by name."""
    return {name: module for name, module in model.named_modules() if _is_stack_of_experts(module)}


def _is_stack_of_experts(module: nn.Module) -> bool:
    """Whether the module stacks a layer's experts for transformers' `ExpertsInterface`, and nothing else."""
    if not hasattr(module, "has_gate"):
        return False
    parameter_names = {name for name, _ in module.named_parameters()}
    if parameter_names != set(_expert_parameter_names(module)):
        return False
    return not getattr(module, "has_post_expert_norm", False)


class ExpertDispatcher:
    """Takes over the forward pass of one layer's experts, and counts the tokens that each expert gets.

    Given a mesh, it also splits the experts' parameters over the ranks. Without one, all experts stay local.
    """

    def __init__(self, experts: Any, mesh: Mesh | None = None) -> None:
        self.experts = experts
        self.num_experts = len(experts.down_proj)
        self.tensor_group = ALONE
        self.expert_group = ALONE
        # [num_experts]: how many of this rank's tokens chose each expert. The model reads and resets it.
        self.tokens_per_expert = torch.zeros(self.num_experts, device=mesh.device if mesh else None)
        # The LoRA factors of the active adapter, by the name of the matrix that they change.
        self.factors: dict[str, Any] = {}
        if mesh:
            self.tensor_group = mesh.tensor
            self.expert_group = Group.along(mesh.experts, "expert", mesh.traffic)
            axes = tuple(axis for axis in ("expert", "tensor") if mesh.experts[axis].size() > 1)
            if axes:
                for name in _expert_parameter_names(experts):
                    split(experts, name, 0, mesh.experts[axes])
        experts.forward = self.forward

    @torch.compiler.disable
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Returns the weighted sum of each token's expert outputs, as [tokens, hidden_size].

        The arguments are the hidden states [tokens, hidden_size], the chosen experts [tokens, top_k] and the
        routing weights [tokens, top_k]. They are read in that order, whatever names the model gives them.
        """
        hidden, topk_ids, topk_weights = (*args, *kwargs.values())
        tensor_group = self.tensor_group
        hidden = tensor_group.fork(hidden)
        topk_weights = tensor_group.fork(topk_weights)

        expert_ids = topk_ids.flatten()  # [tokens * top_k], one entry for each choice of a token
        counts = torch.bincount(expert_ids, minlength=self.num_experts)
        self.tokens_per_expert += counts
        counts = counts.view(self.expert_group.size, tensor_group.size, -1)
        counts = counts[:, tensor_group.rank]  # [expert ranks, experts per rank], for this rank's column

        order = expert_ids.argsort(stable=True)  # indices of the choices, sorted by expert
        if tensor_group.size > 1:
            experts_per_rank = counts.shape[1]
            columns = expert_ids[order] // experts_per_rank % tensor_group.size
            order = order[columns == tensor_group.rank]
        token_indices = order // topk_ids.shape[1]  # [rows]

        outputs = self._dispatch_and_combine(hidden.index_select(0, token_indices), counts)
        outputs = outputs.float() * topk_weights.flatten().index_select(0, order)[:, None]
        total = torch.zeros_like(hidden, dtype=torch.float32).index_add(0, token_indices, outputs)
        return tensor_group.all_reduce(total.to(hidden.dtype))

    def _dispatch_and_combine(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Sends the rows to their experts' ranks, and returns the outputs in the order of `rows`.

        Args:
            rows: [rows, hidden_size], sorted by expert.
            counts: [expert ranks, experts per rank]. `counts[r, e]` rows are for expert e of rank r.
        """
        group = self.expert_group
        if group.size == 1:
            return self._run_local_experts(rows, counts[0])

        one_per_rank = [1] * group.size
        incoming = group.all_to_all(counts, one_per_rank, one_per_rank)  # [sending ranks, local experts]
        # Both lists come from one tensor, so that the host waits for the device only once.
        send_counts, receive_counts = torch.stack([counts.sum(1), incoming.sum(1)]).tolist()
        rows = group.all_to_all(rows, send_counts, receive_counts)

        # The rows arrive sorted by sender, and the grouped matmul needs them sorted by expert.
        local_ids = torch.arange(counts.shape[1], device=rows.device).repeat(group.size)
        local_ids = local_ids.repeat_interleave(incoming.flatten(), output_size=len(rows))  # [rows]
        order = local_ids.argsort(stable=True)
        outputs = self._run_local_experts(rows.index_select(0, order), incoming.sum(0))
        return group.all_to_all(outputs.index_select(0, order.argsort()), receive_counts, send_counts)

    def _run_local_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Applies this rank's experts to rows that are sorted by expert. Expert e has `counts[e]` rows."""
        up_name, down_name = expert_matrices(self.experts)
        rows = self._project(up_name, rows, counts)
        if self.experts.has_gate:
            rows = private_api.apply_gate(self.experts, rows)
        else:
            rows = self.experts.act_fn(rows)
        return self._project(down_name, rows, counts)

    def _project(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        """Applies the named projection of every local expert, with its bias and its LoRA update."""
        weights = local(getattr(self.experts, name))
        if self.experts.is_transposed:
            weights = weights.mT
        outputs = _grouped_linear(rows, weights, counts)
        if self.experts.has_bias:
            biases = local(getattr(self.experts, f"{name}_bias"))  # [local experts, out_features]
            outputs = outputs + biases.repeat_interleave(counts, 0, output_size=len(rows))
        factors = self.factors.get(name)
        if factors:
            lora_a, lora_b = factors.matrices(rows.dtype)
            outputs = outputs + _grouped_linear(_grouped_linear(rows, lora_a, counts), lora_b, counts)
        return outputs


def _grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Multiplies each expert's rows by that expert's weight.

    An expert without rows still takes part, so that its gradient is zero rather than missing.

    Args:
        rows: [rows, in_features], sorted by expert.
        weights: [experts, out_features, in_features].
        counts: [experts], the number of rows of each expert.
    """
    is_aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0
    if is_gpu(rows.device) and rows.dtype == torch.bfloat16 and is_aligned and len(rows):
        return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    rows_by_expert = rows.split(counts.tolist())
    pairs = zip(rows_by_expert, weights.unbind(), strict=True)
    return torch.cat([F.linear(expert_rows, weight) for expert_rows, weight in pairs])
