"""Checks that a run's models can read its images, before any weights are loaded."""

from pathlib import Path

import torch

from shardline.config.models import ModelSpec, model_specs
from shardline.config.schema import Config
from shardline.errors import UserError
from shardline.model.probe.images import PICTURE_SIZES, noise_picture, probe_with_images
from shardline.model.probe.layout import layout_problem
from shardline.rendering.image_processor import ImageProcessor
from shardline.weights.building import ModelParts, empty_model, model_config


def check_image_models(config: Config, processor: ImageProcessor, training: bool = True) -> None:
    """Raises a `UserError` if a model cannot take the images that the actor's `processor` prepares.

    This is not part of `check_models`, because a run may learn that it has images only from its data.
    """
    for spec in model_specs(config, training).values():
        if spec.head == "classes":  # A reward model reads only the text.
            continue
        hf_config = model_config(spec.path)
        capabilities = probe_with_images(hf_config, processor)
        parts = ModelParts(empty_model(hf_config, torch.float32, None))
        problem = layout_problem(parts, capabilities, config.parallel)
        if problem:
            raise UserError(f"{spec.key}={spec.path} ({hf_config.model_type}): {problem}")
        if config.model.train_vision and spec.optimizer and spec.adapter:
            raise UserError(
                f"model.train_vision=true cannot be combined with {spec.role}.lora, which freezes the "
                "model's own weights. Turn one of them off."
            )
        if spec.key != "model.path":  # A model from the actor's own path has the actor's processor.
            _check_same_processor(spec, processor)


def _check_same_processor(spec: ModelSpec, actor_processor: ImageProcessor) -> None:
    """Every model reads the actor's token ids and pixel tensors."""
    folder = Path(spec.path)
    if folder.is_dir() and not any(folder.glob("*processor*.json")):
        return  # The model was saved without a processor, so there is none to compare.
    processor = ImageProcessor.load(spec.path, actor_processor.arguments)
    picture = noise_picture(*PICTURE_SIZES[0])
    own = processor.process(picture)
    actors = actor_processor.process(picture)
    is_same = own.expansion == actors.expansion and own.tensors.keys() == actors.tensors.keys()
    if not is_same or not all(torch.equal(own.tensors[name], actors.tensors[name]) for name in own.tensors):
        raise UserError(
            f"{spec.key}={spec.path} prepares images differently from the actor, whose tokens and pixels it "
            "must read. Choose a model with the actor's processor."
        )
