"""A transformers model with the head that its role needs: the module that FSDP2 takes as its root."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardline.data.packing import Pack
from shardline.model.kernels.fusion import Fusion
from shardline.model.kernels.logprobs import RULED_OUT, log_probs_and_entropy, ruled_out
from shardline.model.probe.capabilities import Capabilities, plain_head
from shardline.model.routing_replay import RoutingReplay
from shardline.parallel.mesh import Mesh
from shardline.parallel.pipeline import Stage
from shardline.parallel.shards import local
from shardline.weights.building import ModelParts, stored_tensors


class Network(nn.Module):
    def __init__(
        self, parts: ModelParts, capabilities: Capabilities, mesh: Mesh, temperature: float, fusion: Fusion
    ) -> None:
        super().__init__()
        self.model, self.parts, self.capabilities, self.mesh = parts.model, parts, capabilities, mesh
        self.score: Any = None  # a head that gives numbers, in place of the one that gives tokens
        self.replay: RoutingReplay | None = None
        self.stage, self.last_id = Stage(mesh.pipeline), parts.vocabulary - 1
        first_id = mesh.tensor.rank * -(-parts.vocabulary // mesh.tensor.size)
        head = plain_head(parts.config, temperature)
        self.logits = replace(head, group=mesh.tensor, first_id=first_id, fusion=fusion)

    @property
    def backbone(self) -> Any:
        return self.parts.backbone

    def tensors(self) -> dict[str, Tensor]:
        """Under the names that they have in the transformers model."""
        return {name.removeprefix("model."): tensor for name, tensor in stored_tensors(self).items()}

    def forward(
        self, packs: list[Pack], received: Tensor | None = None, entropy: bool = False, score: Any = None
    ) -> tuple[Tensor, ...]:
        """One tensor per output, over all the packs' predictions. Before the last stage: hidden states."""
        self.stage.received = received
        results = [self._outputs(pack, entropy, score or self.score) for pack in packs]
        self.stage.received = None
        return results[0] if len(packs) == 1 else tuple(map(torch.cat, zip(*results, strict=True)))

    def _outputs(self, pack: Pack, entropy: bool, score: Any) -> tuple[Tensor, ...]:
        # The actor may sample ids of an output layer that is padded further than this one. They mean nothing.
        ids, targets = pack.ids.clamp(max=self.last_id)[None], pack.targets.clamp(max=self.last_id)
        kept = None if pack.sampling_mask is None else pack.sampling_mask.clamp(max=self.last_id)
        if self.replay:
            self.replay.routed_experts = pack.routed_experts
        if not (self.capabilities.plain_head or score):
            logits = self.model(input_ids=ids, use_cache=False).logits[0, pack.prediction_indices]
            logits = logits if kept is None else logits.masked_fill(ruled_out(kept, logits), RULED_OUT)
            table = (logits.float() / self.logits.temperature).log_softmax(-1)
            chosen = table.gather(1, targets[:, None])[:, 0]
            return (chosen, -(table.exp() * table.clamp(min=-1e30)).sum(-1)) if entropy else (chosen,)
        packing = {"position_ids": pack.positions[None], "pack": pack, "sequence": self.mesh.sequence}
        result = self.backbone(
            input_ids=ids, use_cache=False, **(packing if self.capabilities.supports_packing else {})
        )
        if not self.stage.last:
            return (result.last_hidden_state.clone(),)  # FSDP2 wants no view
        hidden, head = (
            result.last_hidden_state.squeeze(0).index_select(0, pack.prediction_indices),
            score or self.parts.head,
        )
        weight, bias = local(head.weight), None if head.bias is None else local(head.bias)
        if score:
            outputs: Any = F.linear(hidden.float(), weight.float(), None if bias is None else bias.float()).T
        else:
            outputs = log_probs_and_entropy(hidden, weight, bias, targets, self.logits, entropy, kept)
            outputs = outputs if entropy else outputs[:1]
        # Kept apart, so that an output which the loss ignores costs nothing in the backward pass.
        zeros = torch.zeros(pack.predictions, device=hidden.device)
        return tuple(
            self.mesh.sequence.sum(zeros.index_copy(0, pack.prediction_slots, output)) for output in outputs
        )
