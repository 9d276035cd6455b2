"""Looks at a setup without training: --preview and --validate. Neither writes a run folder."""

import json
from dataclasses import replace

import numpy as np

from shardline.assembly import Inputs, assemble
from shardline.config.schema import Config
from shardline.config.user_objects import NO_USER_OBJECTS
from shardline.data.stream import PromptStream
from shardline.engine.start import prepare_environment
from shardline.model.probe.checks import check_models
from shardline.parallel.mesh import Mesh
from shardline.rollout.preview import stand_in_batch
from shardline.runtime.supervisor import supervised
from shardline.text import escape_control_codes

PREVIEWED = 3
STAND_IN = "This text stands in for a response."


def validate(config: Config) -> dict[str, float]:
    """Scores `model.path` on `data.validation` and prints the metrics."""
    prepare_environment(config.rollout)
    with supervised(config) as supervisor:
        mesh, stack = Mesh(config.parallel, supervisor.heartbeat), supervisor.cleanup
        inputs = Inputs(check_models(config, training=False), mesh, stack, NO_USER_OBJECTS, training=False)
        models, _, sampler = assemble(inputs, mesh, stack, training=False)
        sampler.engine.update_weights(models["actor"].shards())
        _, metrics = sampler.validate(inputs.validation)
        if mesh.is_rank0:
            print(json.dumps(metrics, indent=2))
    return metrics


def preview(config: Config) -> str:
    """The first prompts as the model will read them, and what the reward functions make of a stand-in."""
    config = replace(config, parallel=type(config.parallel)())
    with supervised(config) as supervisor:
        mesh = Mesh(config.parallel, supervisor.heartbeat)
        inputs = Inputs(check_models(config), mesh, supervisor.cleanup, NO_USER_OBJECTS, training=True)
        stream = PromptStream(inputs.train, config.seed, config.data.shuffle, config.data.weights)
        ids = np.array(inputs.tokenizer.encode(STAND_IN, add_special_tokens=False), np.int32)
        group = range(config.rollout.samples_per_prompt)
        prompts = stream.take(min(PREVIEWED, len(inputs.train)))
        batch = stand_in_batch(prompts, len(group), ids, inputs.agent, config.seed, mesh)
        if inputs.scorer.rewards and (inputs.functions or not config.reward.model):
            inputs.scorer.start(batch)()
    lines = [f"{len(inputs.train):,} prompts to train on, {len(inputs.validation):,} to validate on."]
    for at in range(0, len(batch), len(group)):
        prompt = batch.samples[at].prompt
        facts = f"{len(prompt.ids)} tokens, data_source={prompt.source!r}, ground_truth={prompt.answer!r}"
        lines += ["", f"--- Row {prompt.row}: {facts}", f"{prompt.text}[the response begins here]"]
        if batch.scores is not None and batch.reward_parts and batch.reward_extras:
            results = json.dumps(batch.reward_parts[at] | batch.reward_extras[at], ensure_ascii=False)
            lines.append(f"--- {STAND_IN!r} would score {batch.scores[at]:g}: {results}")
    if config.reward.model:
        lines += ["", f"The reward model {config.reward.model} is not loaded for a preview."]
    return escape_control_codes("\n".join(lines))
