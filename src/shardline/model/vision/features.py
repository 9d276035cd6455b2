"""Takes a vision-language model's forward pass apart at the point where it calls its backbone.

Every family has its own way from pixels to embeddings: it projects, scales, reorders tiles or adds
separators. All of that happens in the model's own forward pass, before the backbone is called. So
`encode_image` runs that forward pass on the placeholders of one image, stops it at the backbone, and keeps
what the backbone would have received. `decoder_inputs` hands the same to the backbone for a whole pack.

An image's *features* are one tensor of [levels, placeholders, hidden_size]. Level 0 replaces the embeddings
of the placeholders. Most models have only that level. With DeepStack, as in Qwen3-VL, level n is added to
the placeholders' hidden states after the backbone's nth block.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shardline.model.vision.inputs import ImageInputs
from shardline.rendering.types import ImageRef
from shardline.weights.building import ModelParts

# The arguments under which transformers' backbones take DeepStack features, and the tokens that get them.
DEEPSTACK_FEATURES = "deepstack_visual_embeds"
DEEPSTACK_MASK = "visual_pos_masks"


class _Stop(Exception):
    """Ends a forward pass from inside a hook."""

    def __init__(self, result: Any) -> None:
        self.result = result


def _run_until_stopped(model: nn.Module, inputs: dict[str, Any]) -> Any:
    try:
        model(**inputs, use_cache=False)
    except _Stop as stop:
        return stop.result
    raise ValueError(f"{type(model).__name__} does not call its language model as a module.")


def encode_image(parts: ModelParts, image: ImageRef, image_inputs: ImageInputs) -> Tensor:
    """Runs one image through the tower and its projector, and returns its features."""

    def stop_before(backbone: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        raise _Stop(kwargs)

    def detach(embedding: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output.detach()  # Features replace all these embeddings, so their gradient would be zero.

    ids = torch.full((image.num_placeholders,), image_inputs.store.processor.placeholder_id)
    inputs = image_inputs(ids, [image])
    inputs["input_ids"] = ids[None].to(image_inputs.device)
    # The features do not depend on positions, so the model is spared from computing them.
    inputs["position_ids"] = torch.arange(len(ids), device=image_inputs.device)[None]
    with ExitStack() as hooks:
        hooks.enter_context(parts.backbone.register_forward_pre_hook(stop_before, with_kwargs=True))
        hooks.enter_context(parts.embedding.register_forward_hook(detach))
        arguments = _run_until_stopped(parts.model, inputs)
    embeddings = arguments["inputs_embeds"][0]
    deepstack = arguments.get(DEEPSTACK_FEATURES) or []
    return torch.stack([embeddings, *(level.to(embeddings.dtype) for level in deepstack)])


def decoder_inputs(
    embedding: nn.Module, input_ids: Tensor, indices: Tensor, features: Tensor
) -> dict[str, Any]:
    """Returns the backbone's keyword arguments for a row of tokens with images.

    Args:
        embedding: The model's token embedding.
        input_ids: [1, tokens].
        indices: [placeholders], ascending: the tokens that take a feature.
        features: [levels, placeholders, hidden_size].
    """
    # A placeholder's id may lie beyond the embedding's rows, so id 0 is looked up instead.
    embeddings = embedding(input_ids.index_fill(1, indices, 0))  # [1, tokens, hidden_size]
    features = features.to(embeddings.dtype)
    inputs: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(1, indices, features[:1])}
    if len(features) > 1:
        inputs[DEEPSTACK_MASK] = torch.zeros_like(input_ids, dtype=torch.bool).index_fill_(1, indices, True)
        inputs[DEEPSTACK_FEATURES] = list(features[1:])
    return inputs


def hidden_states(parts: ModelParts, inputs: dict[str, Any]) -> Tensor:
    """Runs the model's own forward pass up to its head, and returns [1, tokens, hidden_size].

    This serves the plain path, where `inputs` has pixels, which the backbone alone cannot read.
    """

    def stop_after(backbone: nn.Module, args: Any, output: Any) -> None:
        raise _Stop(output.last_hidden_state)

    with parts.backbone.register_forward_hook(stop_after):
        return _run_until_stopped(parts.model, inputs)
