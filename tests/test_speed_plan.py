"""The predicted speed, against rules of thumb that do not come from its formulas."""

import re

import pytest

from shardline.config.load import load_config
from shardline.config.models import model_specs
from shardline.plan import gpus
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate
from shardline.plan.fitting import choose
from shardline.plan.planner import GB, describe_plan
from shardline.plan.speed import Speed, full_length_samples
from shardline.runtime import device
from support.big import save_big_config

TASK = (
    "data.max_prompt_tokens=16 rollout.max_new_tokens=1024 rollout.samples_per_prompt=4 "
    "train.prompts_per_step=1024 rollout.tensor_parallel=4 algorithm.advantage=grpo kl.placement=loss"
)
PARAMETERS = 32e9  # without the embedding, which is only looked up
PROMPTS = 1024
TOKENS = PROMPTS * 4 * 1024
RANKS = 32


@pytest.fixture(scope="module")
def predict(tmp_path_factory):
    path = save_big_config(tmp_path_factory.mktemp("model"), "dapo_32b")
    sizes = {}  # by the run's models, which take a second to build

    def predict(overrides="", gpu="H100"):
        config, gpu = (
            load_config(None, [f"model.path={path}", *f"{TASK} {overrides}".split()]),
            gpus.named(gpu),
        )
        specs = repr(model_specs(config))
        if specs not in sizes:
            sizes[specs] = model_sizes(config)
        estimate = MemoryEstimate(config, sizes[specs], RANKS, gpu.memory_gb * GB, device.GPU)
        return Speed(estimate, choose(estimate), gpu).phases(full_length_samples(estimate.group, PROMPTS))

    return predict


@pytest.mark.slow
def test_flops_are_two_and_six_per_parameter_and_token_and_bytes_add_to_their_time(predict):
    phases = predict()
    assert list(phases) == ["gen", "ref", "update_actor"]
    for name, factor in (("gen", 2), ("ref", 2), ("update_actor", 6)):
        flops = factor * PARAMETERS * TOKENS / RANKS
        assert phases[name].flops == pytest.approx(flops, rel=0.04)
        assert phases[name].seconds > 1.05 * flops / 650e12
    assert phases["ref"].seconds < 1.3 * phases["ref"].flops / 650e12


@pytest.mark.parametrize(
    ("change", "low", "high"),
    [
        ({"overrides": "algorithm.epochs=2"}, 1.999, 2.001),
        ({"overrides": "model.fused=false"}, 1.1, 1.4),
        ({"overrides": "memory.recompute=true"}, 1.2, 1.34),
        ({"overrides": "parallel.tensor=8"}, 1.2, 2),
        ({"gpu": "A100"}, 2, 3.2),
    ],
)
def test_what_slows_an_update(predict, change, low, high):
    """With memory to spare, so that only the change counts."""
    common = "train.max_tokens_per_rank=16384 memory.keep_gathered=false memory.recompute=false "
    slower = predict(common + change.get("overrides", ""), change.get("gpu", "H100"))["update_actor"]
    assert low < slower.seconds / predict(common)["update_actor"].seconds < high


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100 pcie", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpu_is_identified_by_the_drivers_name(name, known):
    assert getattr(gpus.identify(name), "name", None) == known


def test_the_plan_prints_every_phase_of_a_pipeline_of_experts_as_a_prediction(tmp_path):
    path = save_big_config(tmp_path, "qwen3_30b_a3b")
    settings = (
        "parallel.pipeline=2 parallel.expert=4 rollout.tensor_parallel=4 "
        "train.prompts_per_step=1024 train.prompts_per_update=256"
    )
    config = load_config(None, [f"model.path={path}", *settings.split()])
    memory, _, speed = describe_plan(config, 32, None, gpus.named("H200")).partition(
        "Predicted for H200, not measured"
    )
    assert "32 x 140 GB" in memory
    rows = re.findall(r"^  (\w+) +([\d.]+) +(\d+)%$", speed, re.MULTILINE)
    seconds = {name: float(time) for name, time, _ in rows}
    mfu = {name: int(percent) / 100 for name, _, percent in rows}
    assert list(seconds) == ["gen", "ref", "old_log_prob", "values", "update_critic", "update_actor"]
    assert "Predicted" not in describe_plan(config, 32, 80 * GB)

    # By hand, from Qwen3-30B-A3B's published shape. A token meets attention, the router and 8 experts in
    # each of 48 blocks. The step has 1,024 sequences of 1,024 prompt tokens and 512 response tokens.
    active_parameters = 48 * (2 * 2048 * (32 + 4) * 128 + 2048 * 128 + 8 * 3 * 2048 * 768)
    block_flops = 2 * active_parameters * 1536 + 48 * 4 * 32 * 128 * 1536**2 / 2
    head_flops = 2 * 2048 * 151936 * 512
    flops_per_sequence = {
        "gen": block_flops + head_flops,
        "ref": block_flops + head_flops,
        "old_log_prob": block_flops + head_flops,
        "values": block_flops,
        "update_critic": 3 * block_flops,
        "update_actor": 3 * block_flops + 4 * head_flops,  # The backward pass computes the logits again.
    }
    for name, flops in flops_per_sequence.items():
        seconds_at_peak = 1024 * flops / 32 / 989e12  # by the H200's data sheet
        assert seconds[name] > seconds_at_peak, name
        # The plan rounds to tenths of a second and to whole percents.
        assert (seconds[name] - 0.05) * (mfu[name] - 0.005) < seconds_at_peak, name
        assert (seconds[name] + 0.05) * (mfu[name] + 0.005) > seconds_at_peak, name


def test_sampling_is_no_faster_than_the_memory_can_be_read(predict):
    # Each of 8 engines decodes 512 responses, 256 at a time, and a rank holds a quarter of an engine.
    weight_bytes = 2 * 1024 * (2 * PARAMETERS / 4)
    # A cached token has a key and a value of 128 bfloat16 numbers for 2 KV heads in each of 64 blocks.
    cache_bytes = 512 * 1024**2 / 2 * (2 * 128 * 2 * 2 * 64)
    seconds_at_peak = (weight_bytes + cache_bytes) / 3.35e12  # by the H100's data sheet
    assert seconds_at_peak < predict()["gen"].seconds < 3 * seconds_at_peak
