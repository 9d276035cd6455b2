"""The command --preview, which tries a setup without loading a model or writing a run folder."""

import json
from dataclasses import replace

import numpy as np

from shardline.config.schema import Config, ParallelConfig
from shardline.config.sides import without_split
from shardline.config.user_objects import NO_USER_OBJECTS
from shardline.data.batch import Batch
from shardline.data.example_preview import describe_examples
from shardline.data.stream import IndexStream, PromptStream
from shardline.lifecycle.startup import Inputs
from shardline.lifecycle.supervised_inputs import SupervisedInputs
from shardline.model.probe.checks import check_models
from shardline.parallel.mesh import Mesh
from shardline.rollout.preview import stand_in_batch
from shardline.runtime.supervisor import supervised
from shardline.text import escape_control_codes

PREVIEWED_PROMPTS = 3
STAND_IN = "This text stands in for a response."


def preview(config: Config) -> str:
    """Shows the first prompts as the model will read them, and the score of a stand-in response to each.

    For a supervised method, it shows the first rows, and which of their tokens get a loss.
    """
    config = replace(without_split(config), parallel=ParallelConfig())
    if config.is_supervised:
        return _preview_rows(config)
    group_size = config.rollout.samples_per_prompt
    with supervised(config) as supervisor:
        mesh = Mesh(config.parallel, supervisor.heartbeat)
        inputs = Inputs(check_models(config), mesh, supervisor.cleanup, NO_USER_OBJECTS, training=True)
        inputs.require_reward()
        stream = PromptStream(inputs.train, config.seed, config.data.shuffle, config.data.weights)
        prompts = stream.take(min(PREVIEWED_PROMPTS, len(inputs.train)))
        ids = np.array(inputs.tokenizer.encode(STAND_IN, add_special_tokens=False), np.int32)
        batch = stand_in_batch(prompts, group_size, ids, inputs.agent, config.seed, mesh)
        # A preview loads no reward model. If the run relies on one, there is no score to show.
        relies_on_reward_model = config.reward.model and not inputs.reward_functions
        if inputs.scorer.rewards and not relies_on_reward_model:
            wait_for_scores = inputs.scorer.start(batch)
            wait_for_scores()

    lines = [f"{len(inputs.train):,} prompts to train on, {len(inputs.validation):,} to validate on."]
    for index in range(0, len(batch), group_size):
        lines += ["", *_describe_sample(batch, index)]
    if config.reward.model:
        lines += ["", f"The reward model {config.reward.model} is not loaded for a preview."]
    return escape_control_codes("\n".join(lines))


def _preview_rows(config: Config) -> str:
    with supervised(config) as supervisor:
        mesh = Mesh(config.parallel, supervisor.heartbeat)
        inputs = SupervisedInputs(check_models(config), mesh, NO_USER_OBJECTS, training=True)
        stream = IndexStream(inputs.train, config.seed, config.data.shuffle, config.data.weights)
        indices = stream.take_indices(min(PREVIEWED_PROMPTS, len(inputs.train)))
        return describe_examples(inputs.train, inputs.validation, indices)


def _describe_sample(batch: Batch, index: int) -> list[str]:
    prompt = batch.samples[index].prompt
    facts = f"{len(prompt.ids)} tokens, data_source={prompt.source!r}, ground_truth={prompt.answer!r}"
    if prompt.images:
        counts = ", ".join(str(image.num_placeholders) for image in prompt.images)
        facts += f", tokens for each image: {counts}"
    lines = [f"--- Row {prompt.row}: {facts}", f"{prompt.text}[the response begins here]"]
    if "scores" in batch:
        details = json.dumps(batch["reward_parts"][index] | batch["reward_extras"][index], ensure_ascii=False)
        lines.append(f"--- {STAND_IN!r} would score {batch['scores'][index]:g}: {details}")
    return lines
