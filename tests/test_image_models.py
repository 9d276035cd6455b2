"""Log-probs, values and gradients of vision-language models on every layout, against plain transformers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoProcessor

from shardline.checkpoint.export import export_model
from shardline.config.schema import Config, LoraConfig, ModelConfig, ParallelConfig
from shardline.data.image_store import ImageStore
from shardline.errors import UserError
from shardline.model.probe.image_checks import check_image_models
from shardline.model.probe.images import noise_picture
from shardline.model.vision.inputs import ImageInputs
from shardline.parallel.shards import shard_of
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate, total
from shardline.rendering.image_processor import ImageProcessor
from support import rehearsal
from support.image_cases import (
    PICTURES,
    ROWS,
    Case,
    Models,
    Row,
    check_cases,
    image_batch,
    plain_outputs,
    plain_vision_model,
)
from support.live_memory import LiveMemory
from support.ranks import on_ranks
from support.tiny_vision import VISION_FAMILIES

ALL_ROLES = ("actor", "critic", "reference")
SMALL = {"max_tokens": 40, "max_tokens_no_grad": 40}
# With two data parallel ranks, one of them has no image.
ONE_IMAGE = [Row("see @ here", [0], ["a cat"]), Row("no image", [], ["fine"])]
UNPACKABLE = {"model_type": "stablelm", "partial_rotary_factor": 0.5}


def every_family(tiny_vision, **settings):
    return [
        Case(tiny_vision(family), train_vision, **settings)
        for family in VISION_FAMILIES
        for train_vision in (False, True)
    ]


def test_every_family_on_one_rank(tiny_vision):
    cases = every_family(tiny_vision)
    cases.append(Case(tiny_vision("llava", text=UNPACKABLE), True, roles=ALL_ROLES, packed=False))
    on_ranks(1, check_cases, cases)


def count_encodings(path):
    """Runs the passes of a PPO step, and returns how many images this rank has encoded and decoded."""
    models = Models(Case(path, layout={"sequence": 2}, resources=SMALL))
    batch, _ = image_batch(models.store)
    actor, critic, reference = map(models.load, ALL_ROLES)
    for model in (reference, actor, critic):
        model.forward(batch)
    for half in (batch.select(range(4)), batch.select(range(4, len(batch)))):
        actor.backward(half, lambda _, output: output.log_probs.sum())
        critic.backward(half, lambda _, values: values.sum())
    return models.vision.frozen_tower(path).num_encoded, models.store.num_processed


def check_on_four_ranks(cases):
    check_cases(cases)
    return count_encodings(cases[0].path)


@pytest.mark.slow
def test_four_ranks_agree_with_plain_transformers_and_encode_each_image_once(tiny_vision):
    cases = [
        Case(tiny_vision("gemma3"), False, {"sequence": 2}),
        Case(tiny_vision("gemma3"), True, {"sequence": 2}, rows=ONE_IMAGE),
    ]
    encoded, decoded = zip(*on_ranks(4, check_on_four_ranks, cases), strict=True)
    assert sum(encoded) == sum(decoded) == len(PICTURES)
    assert max(encoded) < len(PICTURES), "the ranks share the work"


@pytest.mark.sweep
def test_every_family_on_four_ranks_with_ulysses(tiny_vision):
    cases = every_family(tiny_vision, layout={"sequence": 2}, roles=ALL_ROLES)
    cases += every_family(tiny_vision, layout={"sequence": 4}, resources=SMALL)
    on_ranks(4, check_cases, cases)


@pytest.mark.sweep
def test_tensor_and_pipeline_parallelism_and_the_plain_path(tiny_vision):
    gathered = SMALL | {"keep_gathered": True, "recompute": True}
    plain_path = tiny_vision("llava", text=UNPACKABLE)
    cases = []
    for trained in (False, True):
        cases += [
            Case(tiny_vision("qwen3_vl"), trained, {"pipeline": 2, "sequence": 2}, SMALL, roles=ALL_ROLES),
            Case(tiny_vision("qwen3_vl"), trained, {"pipeline": 2}, gathered, ONE_IMAGE),
            Case(tiny_vision("gemma3"), trained, {"pipeline": 2, "tensor": 2}, SMALL),
            Case(tiny_vision("qwen2_5_vl"), trained, {"tensor": 2}, gathered),
            Case(tiny_vision("llava"), trained, {"shard": 2}, rows=ONE_IMAGE),
            Case(tiny_vision("llava"), trained, rows=ROWS[3:4]),  # No rank has an image.
            Case(plain_path, trained, roles=ALL_ROLES, packed=False),
            Case(plain_path, trained, rows=ONE_IMAGE, packed=False),
        ]
    on_ranks(4, check_cases, cases)


def train_and_export(case, lora_rank, out):
    """Returns the log-probs before and after an update."""
    models = Models(case)
    batch, _ = image_batch(models.store)
    actor = models.load("actor", adapter=LoraConfig(rank=lora_rank) if lora_rank else None)
    before = actor.backward(batch, lambda _, output: output.log_probs.sum()).log_probs
    actor.step(1e-2, actor.grad_norm())
    export_model(actor, Path(out))
    return before, actor.forward(batch).log_probs


def check_exports(cases, folder):
    for number, (case, lora_rank) in enumerate(cases):
        out = f"{folder}/{number}"
        before, after = train_and_export(case, lora_rank, out)
        batch, sources = image_batch(Models(case).store)
        exported = plain_vision_model(out)
        with torch.no_grad():
            log_probs, _, _ = plain_outputs(exported, AutoProcessor.from_pretrained(out), batch, sources)
        assert (after - before).abs().max() > 1e-2
        assert_close(log_probs, after, atol=1e-4, rtol=0)

        frozen = plain_vision_model(case.path, train_vision=False).named_parameters()
        tower = {name: weight for name, weight in frozen if not weight.requires_grad}
        unchanged = [torch.equal(weight, exported.get_parameter(name)) for name, weight in tower.items()]
        assert not any(unchanged) if case.train_vision else all(unchanged)


@pytest.mark.sweep
def test_an_export_has_the_trained_tower_and_the_processor(tiny_vision, tmp_path):
    cases = [(case, 0) for case in every_family(tiny_vision) if case.train_vision]
    cases += [
        (Case(tiny_vision("qwen3_vl"), True, {"pipeline": 2}), 0),
        (Case(tiny_vision("smolvlm")), 0),
        (Case(tiny_vision("qwen3_vl"), False, {"sequence": 2}), 4),
        (Case(tiny_vision("llava", text=UNPACKABLE)), 4),
    ]
    on_ranks(2, check_exports, cases, str(tmp_path))


def check_gpu_branches(cases):
    """In bfloat16, we may be twice as far from float32 as plain transformers is."""
    rehearsal.rehearse()
    rehearsal.skip_code_generation()
    for case in cases:
        models = Models(case, dtype="bfloat16")
        batch, sources = image_batch(models.store)
        results = {}
        for dtype in (torch.float32, torch.bfloat16):
            plain = plain_vision_model(case.path, case.train_vision).to(dtype)
            log_probs, _, _ = plain_outputs(plain, models.store.processor.processor, batch, sources)
            log_probs.sum().backward()
            gradients = {name: weight.grad for name, weight in plain.named_parameters()}
            results[dtype] = {"": log_probs.detach(), **gradients}

        actor = models.load("actor")
        ours = {"": actor.backward(batch, lambda _, output: output.log_probs.sum()).log_probs}
        ours |= {name: shard_of(name, weight.grad).tensor for name, weight in actor.optimizer.named.items()}
        exact = results[torch.float32]
        for names in ([""], [name for name in ours if name and exact[name] is not None]):
            error, rounding = (
                sum(float((tensors[name].float() - exact[name]).square().sum()) for name in names) ** 0.5
                for tensors in (ours, results[torch.bfloat16])
            )
            assert error < 2 * rounding, (case.path, error, rounding)


@pytest.mark.sweep
def test_flash_attention_and_fused_blocks_with_images(tiny_vision):
    cases = [Case(tiny_vision("gemma3"), True), Case(tiny_vision("qwen3_vl"))]
    on_ranks(1, check_gpu_branches, cases)


def planned_and_measured(path, train_vision):
    """Returns the bytes of an update on images that fill their prompts."""
    rows = [Row("@", [index], ["abcd", "efgh"]) for index in range(2)]
    models = Models(Case(path, train_vision))
    batch, _ = image_batch(models.store, rows)
    base = models.config
    config = replace(
        base,
        data=replace(base.data, max_prompt_tokens=len(batch.samples[0].prompt.ids)),
        rollout=replace(base.rollout, max_new_tokens=4, samples_per_prompt=2),
        train=replace(base.train, prompts_per_step=2),
        algorithm=replace(base.algorithm, advantage="grpo"),
        kl=replace(base.kl, coef=0),
    )
    with LiveMemory() as memory:
        actor = models.load("actor")
        actor.state()  # creates Adam's state
        for _ in range(2):
            actor.backward(batch, lambda _, output: output.log_probs.sum())
        measured = memory.take_peak()
    estimate = MemoryEstimate(config, model_sizes(config), 1, 2**36, models.mesh.device_kind)
    return total(estimate.phases(actor.resources)["update_actor"]), measured


@pytest.mark.sweep
@pytest.mark.parametrize("train_vision", [False, True])
def test_the_plan_counts_the_tower(tiny_vision, train_vision):
    path = tiny_vision("gemma3", vision={"hidden_size": 128, "intermediate_size": 512})
    [(planned, measured)] = on_ranks(1, planned_and_measured, path, train_vision)
    assert planned == pytest.approx(measured, rel=0.15)


def test_what_cannot_work_is_refused_by_name(tiny, tiny_vision, tmp_path):
    path = tiny_vision("qwen3_vl")
    processor = ImageProcessor.load(path)
    config = Config(model=ModelConfig(path, vision=True))

    def refusal(**sections):
        with pytest.raises(UserError) as error:
            check_image_models(replace(config, **sections), processor)
        return str(error.value)

    lora_actor = replace(config.actor, lora=LoraConfig(rank=2))
    assert "actor.lora" in refusal(model=replace(config.model, train_vision=True), actor=lora_actor)
    assert "parallel.pipeline=2 or fewer" in refusal(parallel=ParallelConfig(pipeline=3))
    assert "takes no pixel_values" in refusal(teacher=replace(config.teacher, path=tiny()))

    other = shutil.copytree(path, tmp_path / "other")
    settings = json.loads((other / "processor_config.json").read_text())
    settings["image_processor"]["image_mean"] = [0.1, 0.2, 0.3]
    (other / "processor_config.json").write_text(json.dumps(settings))
    assert "prepares images differently" in refusal(teacher=replace(config.teacher, path=str(other)))


@pytest.mark.filterwarnings("error:.*max_pixels:FutureWarning")
def test_max_pixels_is_built_into_the_processor_and_never_passed_in_a_call(tiny_vision):
    path = tiny_vision("qwen3_vl")
    processor = ImageProcessor.load(path, {"max_pixels": 16 * 16})
    check_image_models(Config(model=ModelConfig(path, vision=True)), processor)

    store = ImageStore(processor)
    ids, images = store.encode(f"a{processor.marker}b{processor.marker}c", [noise_picture(64, 64)] * 2)
    inputs = ImageInputs(store, torch.float32, torch.device("cpu"))(ids, images)
    assert inputs["image_grid_thw"].tolist() == [[1, 4, 4], [1, 4, 4]]  # patches of 4 by 4 pixels
