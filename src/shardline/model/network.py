"""The root module of a sharded model: a transformers backbone, and the head that its role needs."""

from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardline.data.packing import Pack
from shardline.model.extra_outputs import ExtraOutputs
from shardline.model.kernels.fusion import Fusion
from shardline.model.kernels.logprobs import MASKED_LOGIT, head_outputs, outside_sampling_mask
from shardline.model.probe.capabilities import Capabilities, plain_head
from shardline.model.routing_replay import RoutingReplay
from shardline.model.vision.features import hidden_states
from shardline.model.vision.model_images import ModelImages
from shardline.parallel.mesh import Mesh
from shardline.parallel.pipeline import Stage
from shardline.parallel.shards import local
from shardline.weights.building import ModelParts, stored_tensors


class Network(nn.Module):
    """Runs packs through a transformers model, and returns log-probs, values or class logits.

    FSDP2 takes this module as its root and gathers weights in its forward hooks. The head is applied inside
    `forward` because its weight would be a shard anywhere else.
    """

    def __init__(
        self, parts: ModelParts, capabilities: Capabilities, mesh: Mesh, temperature: float, fusion: Fusion
    ) -> None:
        super().__init__()
        self.model = parts.model
        self.parts = parts
        self.capabilities = capabilities
        self.mesh = mesh
        self.stage = Stage(mesh.pipeline)
        self.score: Any = None  # a critic's or classifier's linear head, used in place of the LM head
        self.replay: RoutingReplay | None = None
        self.images: ModelImages | None = None
        self.max_token_id = parts.vocab_size - 1
        ids_per_tensor_rank = ceil(parts.vocab_size / mesh.tensor.size)
        self.head_settings = replace(
            plain_head(parts.config, temperature),
            group=mesh.tensor,
            first_id=mesh.tensor.rank * ids_per_tensor_rank,
            fusion=fusion,
            max_kept_logits=mesh.device_kind.max_kept_logits,
        )

    def read_images(self, images: ModelImages) -> None:
        """Makes the network take packs with images."""
        self.images = images
        self.head_settings = replace(self.head_settings, excluded_ids=images.vision.excluded_ids)

    @property
    def backbone(self) -> Any:
        return self.parts.backbone

    def tensors(self) -> dict[str, Tensor]:
        """Returns the parameters and persistent buffers, under their names in the transformers model."""
        return {name.removeprefix("model."): tensor for name, tensor in stored_tensors(self).items()}

    def forward(
        self,
        packs: list[Pack],
        received: Tensor | None = None,
        entropy: bool = False,
        score: Any = None,
        extra: ExtraOutputs | None = None,
    ) -> tuple[Tensor, ...]:
        """Runs one micro-batch.

        Args:
            packs: The micro-batch. There is one pack, unless the model runs one sequence at a time.
            received: The hidden states from the previous pipeline stage, if there is one.
            entropy: Whether to return the entropy after the log-probs.
            score: A linear head to use in place of this module's, such as the value head of a LoRA critic.
            extra: Further outputs to compute from the logits. They come last.

        Returns:
            One tensor of [predictions] for each output: the log-probs and perhaps the entropy, or each
            output of a score head. They are separate tensors so that an output which the loss ignores costs
            nothing in the backward pass. A pipeline stage before the last returns only its hidden states.
        """
        self.stage.received = received
        outputs_by_pack = []
        first_prediction = 0
        for pack in packs:
            pack_extra = extra and extra.select(first_prediction + pack.prediction_slots, self.mesh.device)
            outputs_by_pack.append(self._run_pack(pack, entropy, score or self.score, pack_extra))
            first_prediction += pack.predictions
        self.stage.received = None
        outputs = outputs_by_pack[0]
        if len(packs) > 1:
            outputs = tuple(torch.cat(pieces) for pieces in zip(*outputs_by_pack, strict=True))
        return self.images.with_tower_gradients(outputs) if self.images else outputs

    def _run_pack(
        self, pack: Pack, entropy: bool, score_head: Any, extra: ExtraOutputs | None
    ) -> tuple[Tensor, ...]:
        # The actor's output layer may be padded further than this model's. The actor can sample those ids,
        # but they have no meaning, so they are clamped.
        input_ids = pack.ids.clamp(max=self.max_token_id)[None]  # [1, tokens]
        targets = pack.targets.clamp(max=self.max_token_id)
        sampling_mask = None
        if pack.sampling_mask is not None:
            sampling_mask = pack.sampling_mask.clamp(max=self.max_token_id)
        if self.replay:
            self.replay.routed_experts = pack.routed_experts
        if not self.capabilities.plain_head and not score_head:
            return self._run_with_own_head(pack, input_ids, targets, sampling_mask, entropy, extra)

        hidden = self._run_backbone(pack, input_ids)  # [1, tokens, hidden_size]
        if not self.stage.is_last:
            return (hidden.clone(),)  # FSDP2 does not want a view as its root's output
        hidden = hidden.squeeze(0)
        hidden = hidden.index_select(0, pack.prediction_indices)  # [local predictions, hidden_size]
        head = score_head or self.parts.head
        weight = local(head.weight)
        bias = None if head.bias is None else local(head.bias)
        outputs: Any
        extra_rows = None  # [extra outputs, local predictions]
        if score_head:
            outputs = _float32_scores(hidden, weight, bias)
        else:
            kernel = partial(
                head_outputs, hidden, weight, bias, targets, self.head_settings, entropy, sampling_mask
            )
            result, extra_rows = extra.from_kernel(kernel, hidden) if extra else (kernel(), None)
            outputs = (result.log_probs, result.entropies) if entropy else (result.log_probs,)

        gathered = [self._gather_predictions(output, pack) for output in outputs]
        if extra_rows is not None:
            gathered += self._gather_predictions(extra_rows, pack).unbind()
        return tuple(gathered)

    def _gather_predictions(self, output: Tensor, pack: Pack) -> Tensor:
        """[..., local predictions] -> [..., predictions]. Each Ulysses rank fills in its own."""
        zeros = output.new_zeros(*output.shape[:-1], pack.predictions)
        return self.mesh.sequence.all_reduce(zeros.index_copy(-1, pack.prediction_slots, output))

    def _run_backbone(self, pack: Pack, input_ids: Tensor) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": input_ids}
        if self.capabilities.supports_packing:
            if self.images:
                inputs = self.images.backbone_inputs(pack, input_ids)
            inputs |= {"position_ids": pack.position_ids, "pack": pack, "sequence": self.mesh.sequence}
        elif self.images:
            return hidden_states(self.parts, self.images.model_inputs(pack, input_ids))
        return self.backbone(**inputs, use_cache=False).last_hidden_state

    def _run_with_own_head(
        self,
        pack: Pack,
        input_ids: Tensor,
        targets: Tensor,
        sampling_mask: Tensor | None,
        entropy: bool,
        extra: ExtraOutputs | None,
    ) -> tuple[Tensor, ...]:
        """Lets the model's own code compute all the logits of a pack that holds one sequence."""
        inputs = self.images.model_inputs(pack, input_ids) if self.images else {"input_ids": input_ids}
        logits = self.model(**inputs, use_cache=False).logits[0, pack.prediction_indices]
        excluded_ids = [
            token_id for token_id in self.head_settings.excluded_ids if token_id < logits.shape[1]
        ]
        if excluded_ids:
            logits = logits.index_fill(1, torch.tensor(excluded_ids, device=logits.device), MASKED_LOGIT)
        if sampling_mask is not None:
            logits = logits.masked_fill(outside_sampling_mask(sampling_mask, logits), MASKED_LOGIT)
        scaled_logits = logits.float() / self.head_settings.temperature
        all_log_probs = scaled_logits.log_softmax(-1)  # [predictions, vocabulary]
        del scaled_logits  # it is as large as all the logits
        outputs = [all_log_probs.gather(1, targets[:, None])[:, 0]]
        if entropy:
            # A model may set logits to -inf, and 0 * -inf would be NaN.
            outputs.append(-(all_log_probs.exp() * all_log_probs.clamp(min=-1e30)).sum(-1))
        if extra:
            outputs += extra.from_log_probs(all_log_probs).unbind()
        return tuple(outputs)


def _float32_scores(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Applies a score head in float32, and returns [outputs, predictions]."""
    return F.linear(hidden.float(), weight.float(), None if bias is None else bias.float()).T
