"""A job with images, on a random Qwen3-VL, which has multi-axis positions and DeepStack features.

The job trains the tower, and its prompts differ only in their images. The engine's log-probs therefore agree
with the trainer's only if it gets each image's own features, from the newest weights, at the right positions.
"""

import json
import string
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models

from kit.checker import Checker
from kit.job_checks import KIT, MAX_LOG_PROB_GAP, read_lines, run_job
from kit.report import Finding, at_least, at_most

STEPS = 3
NUM_ROWS = 32
IMAGE_SIZES = [(192, 128), (192, 128), (96, 256)]  # an image has one token for every 32 by 32 pixels
SPECIAL_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}\n{% endfor %}"
)
# The heads have the real model's sizes, which the GPU kernels support.
TEXT_CONFIG = dict(
    vocab_size=64,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=128,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e3, mrope_section=[24, 20, 20], mrope_interleaved=True
    ),
    eos_token_id=0,
)
VISION_CONFIG = dict(
    depth=2,
    hidden_size=128,
    intermediate_size=256,
    num_heads=2,
    out_hidden_size=256,
    num_position_embeddings=64,
    deepstack_visual_indexes=[0, 1],
)


def why_no_images() -> str | None:
    """Returns why transformers cannot process images here, or None if it can."""
    for module, package in (("PIL", "pillow"), ("torchvision", "torchvision")):
        if not find_spec(module):
            return f"{package} is not installed (run pip install {package})"
    return None


@torch.no_grad()
def save_model_and_rows(folder: Path) -> Path:
    """Writes `model/`, `rows.jsonl` and the images. Every fourth row has no image."""
    import PIL.Image

    processor = _processor()
    token_ids = {
        f"{name}_id": processor.tokenizer.convert_tokens_to_ids(token)
        for name, token in SPECIAL_TOKENS.items()
    }
    config = transformers.Qwen3VLConfig(text_config=TEXT_CONFIG, vision_config=VISION_CONFIG, **token_ids)
    torch.manual_seed(0)
    model = transformers.Qwen3VLForConditionalGeneration(config)
    for weight in model.parameters():  # with the default scale, an image would barely change the logits
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")

    generator = np.random.default_rng(0)
    with open(folder / "rows.jsonl", "w") as file:
        for row in range(NUM_ROWS):
            images = []
            if row % 4 < len(IMAGE_SIZES):
                width, height = IMAGE_SIZES[row % 4]
                pixels = generator.integers(0, 256, (height, width, 3), np.uint8)
                PIL.Image.fromarray(pixels).save(folder / f"{row}.png")
                images.append(f"{row}.png")
            messages = [{"role": "user", "content": "<image>" * len(images) + "what is it"}]
            print(json.dumps({"prompt": messages, "images": images}), file=file)
    return folder


def _processor() -> "transformers.Qwen3VLProcessor":
    tokens = ["<|endoftext|>", *string.ascii_lowercase, *string.digits, *" \n", *SPECIAL_TOKENS.values()]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=tokens[0], extra_special_tokens=SPECIAL_TOKENS
    )
    sizes = dict(patch_size=16, merge_size=2, size={"shortest_edge": 64 * 64, "longest_edge": 256 * 256})
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**sizes),
        chat_template=CHAT_TEMPLATE,
    )


def check_image_job(checker: Checker, folder: Path, engine: str) -> None:
    name = f"{engine}, images"
    config = {
        "model": {"path": str(folder / "model"), "train_vision": True},
        "data": {"train": str(folder / "rows.jsonl"), "max_prompt_tokens": 64, "shuffle": False},
        "rollout": {
            "engine": engine,
            "samples_per_prompt": 4,
            "max_new_tokens": 24,
            "max_sequences": 32,
            "ignore_eos": True,
        },
        "reward": {"function": f"{KIT / 'vowel_game.py'}:count_vowels"},
        "algorithm": {"advantage": "grpo"},
        "kl": {"coef": 0},
        "actor": {"lr": 1e-3},
        "train": {"steps": STEPS, "prompts_per_step": max(4, checker.num_ranks)},
        "output": {"samples": "all"},
    }
    config_path = folder / f"{engine}.yaml"
    config_path.write_text(yaml.safe_dump(config))
    run = folder / engine
    with checker.isolated(name) as log:
        status = run_job(checker, config_path, run, log)
        checker.report.add(Finding(f"{name}: exit status", status == 0, str(status)))
        for finding in _check_run(run, folder / "model", name):
            checker.report.add(finding)


def _check_run(run: Path, model: Path, name: str) -> Iterator[Finding]:
    steps = read_lines(run / "metrics.jsonl")
    yield at_least(f"{name}: steps", len(steps), STEPS)
    gap = max(step["training/rollout_logprob_gap/mean"] for step in steps)
    yield at_most(f"{name}: engine against trainer", gap, MAX_LOG_PROB_GAP)

    config = json.loads((model / "config.json").read_text())
    placeholders = [config["image_token_id"], config["video_token_id"]]
    samples = [sample for path in (run / "samples").glob("step-*.jsonl") for sample in read_lines(path)]
    num_with_image = sum(config["image_token_id"] in sample["prompt_ids"] for sample in samples)
    yield at_least(f"{name}: share of samples with an image", num_with_image / len(samples), 0.5)
    num_placeholders = sum(int(np.isin(sample["response_ids"], placeholders).sum()) for sample in samples)
    yield at_most(f"{name}: sampled placeholders", num_placeholders, 0)

    initial = load_file(model / "model.safetensors")
    exported = load_file(run / "model" / "model.safetensors")
    tower = [key for key in initial if "visual" in key]
    num_changed = sum(not torch.equal(initial[key].to(exported[key]), exported[key]) for key in tower)
    yield at_least(f"{name}: share of the tower's tensors that changed", num_changed / len(tower), 0.5)
