"""Sharded models by their role, apart from what a config would load."""

from shardline.config.models import ModelSpec, model_settings
from shardline.model.classifier import Classifier
from shardline.model.sharded import ShardedModel


def sharded(role, path, config, mesh, resources, weights=True):
    head = {"critic": "values", "reward": "classes"}.get(role, "tokens")
    optimizer = {"actor": config.actor, "critic": config.critic}.get(role)
    adapter = optimizer.lora if optimizer and optimizer.lora.enabled else None
    spec = ModelSpec(role, path, "model.path", head, optimizer, adapter)
    return (Classifier if role == "reward" else ShardedModel)(
        spec, model_settings(config), mesh, resources, weights
    )
