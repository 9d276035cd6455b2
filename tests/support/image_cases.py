"""Compares sharded vision-language models with plain transformers, which runs one sample at a time."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText

from shardline.config.models import ModelSpec, model_settings
from shardline.config.resources import Resources
from shardline.config.schema import Config, ModelConfig, ParallelConfig, RolloutConfig
from shardline.data.batch import Batch
from shardline.data.image_store import ImageStore
from shardline.data.samples import Prompt, Sample
from shardline.model.probe.image_checks import check_image_models
from shardline.model.sharded import ShardedModel
from shardline.model.vision.vision import Vision
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import shard_of
from shardline.rendering.image_processor import ImageProcessor
from shardline.rendering.types import images_within
from support.tiny_vision import random_picture

TEMPERATURE = 0.7
BOUND = 1e-4
PICTURES = [random_picture(0, 72, 48), random_picture(1, 72, 48), random_picture(2, 40, 100)]
MODALITIES = ("image", "video", "audio")
TOWER_NAMES = ("vision", "visual", "connector", "projector")


class Row(NamedTuple):
    """`@` stands for the next picture. In a response, the text between two `|` is a tool's result."""

    prompt: str
    pictures: list[int]
    responses: list[str]
    later_pictures: tuple[int, ...] = ()  # those in each response


ROWS = [
    Row("look at this one: @ what is it?", [0], ["a cat", "it is a dog, i think", "x"]),
    Row("look at this one: @ what is it?", [1], ["a cat", "no idea"]),
    Row("look at this one: @ and at @ now", [0, 2], ["two of them"]),
    Row("look at this text alone", [], ["done", "all right"]),
    Row("@ zoom in", [2], ["ok|here @ it is|a bird", "yes|@|so"], (1,)),
]


def image_batch(store, rows=ROWS):
    """Returns a batch, and for each sample its whole text and its pictures."""
    samples = []
    sources = []
    for position, row in enumerate(rows):
        prompt_text = row.prompt.replace("@", store.processor.marker)
        pictures = [PICTURES[index] for index in row.pictures]
        prompt_ids, prompt_images = store.encode(prompt_text, pictures)
        prompt = Prompt(position, position, prompt_ids, images=prompt_images)
        pictures += [PICTURES[index] for index in row.later_pictures]
        for index, response in enumerate(row.responses):
            pieces = [piece.replace("@", store.processor.marker) for piece in response.split("|")]
            ids, images = store.encode(prompt_text + "".join(pieces), pictures)
            sample = Sample(prompt, index, ids[len(prompt_ids) :])
            if len(pieces) > 1:
                loss_mask = np.zeros(len(sample.ids), bool)
                loss_mask[: len(pieces[0])] = True
                loss_mask[-len(pieces[2]) :] = True
                later_images = images_within(images, len(prompt_ids), len(ids))
                sample = replace(sample, loss_mask=loss_mask, images=later_images)
            samples.append(sample)
            sources.append((prompt_text + "".join(pieces), pictures))
    return Batch(samples), sources


def plain_vision_model(path, train_vision=True):
    model = AutoModelForImageTextToText.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    )
    for name, weight in model.named_parameters():
        weight.requires_grad = train_vision or not any(word in name for word in TOWER_NAMES)
    return model


def plain_outputs(model, processor, batch, sources, temperature=TEMPERATURE):
    """Returns the flat log-probs, entropies and last hidden states, from the processor's own inputs."""
    placeholder_ids = [getattr(model.config, f"{kind}_token_id", None) for kind in MODALITIES]
    placeholder_ids = torch.tensor([token_id for token_id in placeholder_ids if token_id is not None])
    columns = []
    for sample, (text, pictures) in zip(batch.samples, sources, strict=True):
        images = [pictures] if pictures else None
        inputs = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        inputs = inputs.to(model.dtype)
        assert inputs["input_ids"][0].tolist() == [*sample.prompt.ids, *sample.ids]
        output = model(**inputs, output_hidden_states=True, use_cache=False)
        is_trained = np.ones(len(sample.ids), bool) if sample.loss_mask is None else sample.loss_mask
        before = len(sample.prompt.ids) - 1 + np.flatnonzero(is_trained)
        logits = (output.logits[0, before].float() / temperature).index_fill(1, placeholder_ids, -1e9)
        distribution = torch.distributions.Categorical(logits=logits)
        log_probs = distribution.log_prob(inputs["input_ids"][0, before + 1])
        columns.append((log_probs, distribution.entropy(), output.hidden_states[-1][0, before]))
    return [torch.cat(column) for column in zip(*columns, strict=True)]


class Case(NamedTuple):
    path: str
    train_vision: bool = False
    layout: dict | None = None
    resources: dict | None = None
    rows: list[Row] = ROWS
    roles: tuple[str, ...] = ("actor",)
    packed: bool | None = True  # whether the probe must choose the fast path; None accepts either


class Models:
    """The sharded models of one case, which share one `Vision` as in a run."""

    def __init__(self, case, processor=None, dtype="float32"):
        self.case = case
        self.config = Config(
            model=ModelConfig(case.path, dtype=dtype, vision=True, train_vision=case.train_vision),
            rollout=RolloutConfig(temperature=TEMPERATURE),
            parallel=ParallelConfig(**(case.layout or {})),
        )
        self.mesh = Mesh(self.config.parallel)
        self.store = ImageStore(processor or ImageProcessor.load(case.path))
        check_image_models(self.config, self.store.processor)
        self.vision = Vision(self.store, getattr(torch, dtype), self.mesh.device)

    def load(self, role, **changes):
        optimizer = {"actor": self.config.actor, "critic": self.config.critic}.get(role)
        head = "values" if role == "critic" else "tokens"
        spec = replace(ModelSpec(role, self.case.path, "model.path", head, optimizer), **changes)
        resources = Resources(**(self.case.resources or {}))
        return ShardedModel(spec, model_settings(self.config), self.mesh, resources, vision=self.vision)


def compare_gradients(model, expected, relative=False):
    """The ranks together must train every weight that gets a gradient in `expected`, and no frozen one.

    Errors are relative to the largest gradient. Unless `relative` is set, they are bounded absolutely too.
    """
    expected = {name: weight for name, weight in expected.items() if weight.requires_grad}
    trained = set().union(*model.mesh.all_gather_object(set(model.optimizer.named)))
    assert {name for name, weight in expected.items() if weight.grad is not None} <= trained <= set(expected)
    gradients = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in expected.items()
    }
    norm = torch.nn.utils.get_total_norm([gradient.double() for gradient in gradients.values()]).item()
    assert model.grad_norm() == pytest.approx(norm, rel=BOUND)
    largest = max(float(gradient.abs().max()) for gradient in gradients.values())
    scale = largest if relative else min(1, largest)
    worst = 0.0
    for name, parameter in model.optimizer.named.items():
        shard = shard_of(name, parameter.grad)
        if shard.tensor.numel():
            error = float((shard.tensor - gradients[name][shard.slices]).abs().max()) / scale
            assert error < BOUND, f"{name} is off by {error}"
            worst = max(worst, error)
    return worst


def check_case(case, processor=None, relative=False):
    """Returns the largest error of a gradient."""
    models = Models(case, processor)
    capabilities = models.vision.capabilities(case.path)
    assert case.packed in (None, capabilities.supports_packing), str(capabilities)
    batch, sources = image_batch(models.store, case.rows)
    plain = plain_vision_model(case.path, case.train_vision)
    hf_processor = models.store.processor.processor
    log_probs, entropy, hidden = plain_outputs(plain, hf_processor, batch, sources)
    weights = torch.randn(len(log_probs), generator=torch.Generator().manual_seed(0)) / len(log_probs)
    close = {"atol": BOUND, "rtol": 0}
    worst = 0.0

    if "reference" in case.roles:
        assert_close(models.load("reference").forward(batch).log_probs, log_probs, **close)
    if "actor" in case.roles:
        ((log_probs + 0.3 * entropy) * weights).sum().backward(retain_graph=True)
        actor = models.load("actor")

        def loss(samples, output):
            return ((output.log_probs + 0.3 * output.entropy) * weights[batch.token_index(samples)]).sum()

        output = actor.backward(batch, loss, entropy_grad=True)
        assert_close((output.log_probs, output.entropy), (log_probs, entropy), **close)
        worst = compare_gradients(actor, dict(plain.named_parameters()), relative)
        assert_close(actor.forward(batch).log_probs, log_probs, **close)
    if "critic" in case.roles:
        plain.zero_grad()
        torch.manual_seed(1)
        head = nn.Linear(hidden.shape[1], 1)
        values = head(hidden)[:, 0]
        (values * weights).sum().backward()
        critic = models.load("critic")
        for shard in critic.shards():
            if shard.name.startswith("score."):
                whole = head.get_parameter(shard.name.removeprefix("score."))
                shard.tensor.copy_(whole.detach()[shard.slices])
        output = critic.backward(batch, lambda samples, v: (v * weights[batch.token_index(samples)]).sum())
        assert_close(output, values, **close)
        expected = {**dict(plain.named_parameters()), **dict(head.named_parameters("score"))}
        expected.pop("lm_head.weight", None)
        worst = max(worst, compare_gradients(critic, expected))
    return worst


def check_cases(cases):
    """All ranks must pass the same cases. Returns the largest error of a gradient."""
    processors = {}  # The probe's result is cached by processor.
    worst = 0.0
    for case in cases:
        if case.path not in processors:
            processors[case.path] = ImageProcessor.load(case.path)
        try:
            worst = max(worst, check_case(case, processors[case.path]))
        except Exception as error:
            error.add_note(f"in {case._replace(rows=len(case.rows))}")
            raise
    return worst
