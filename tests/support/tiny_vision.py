"""Tiny random vision-language models, each with its family's real processor and one character per token."""

import string
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from support.tiny import SIZES, TOKENS, tiny_tokenizer

VISION_FAMILIES = ("smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "llava")
TEXT_TOKENS = [*TOKENS, *(character for character in string.printable[:95] if character not in TOKENS)]
TEXT_SIZES = SIZES | dict(vocab_size=128, max_position_embeddings=512)
VIT_SIZES = dict(
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=2,
    image_size=16,
    patch_size=4,
)
QWEN_VIT_SIZES = dict(
    hidden_size=16, intermediate_size=24, depth=2, num_heads=2, patch_size=4, out_hidden_size=32
)
QWEN_TOKENS = dict(
    image_token="<|image_pad|>",
    video_token="<|video_pad|>",
    vision_start_token="<|vision_start|>",
    vision_end_token="<|vision_end|>",
)

# IMAGE stands for the family's marker of an image. Content is a string or a list of typed parts.
TEMPLATE = (
    "{% for tool in tools or [] %}#{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


class _Family(NamedTuple):
    processor: object
    settings: dict  # of the model's config


def _tokenizer(named_tokens, more_tokens=()):
    special = [*named_tokens.values(), *more_tokens]
    tokenizer = tiny_tokenizer([*TEXT_TOKENS, *special], extra_special_tokens=named_tokens, pad_token="<unk>")
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def _byte_level_tokenizer(tokenizer_class, named_tokens):
    """For a model type whose own tokenizer class transformers loads, whatever the folder says."""
    spellings = {" ": "\u0120", "\n": "\u010a"}
    tokens = [*(spellings.get(token, token) for token in TEXT_TOKENS), *named_tokens.values()]
    return tokenizer_class(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[],
        unk_token="<unk>",
        pad_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named_tokens,
    )


def _smolvlm():
    """An image becomes up to four tiles and an overview, of 4 tokens each, with text tokens between them."""
    named_tokens = dict(
        image_token="<image>", fake_image_token="<fake_token_around_image>", global_image_token="<global-img>"
    )
    tokenizer = _tokenizer(named_tokens, [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)])
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16}),
        tokenizer,
        transformers.SmolVLMVideoProcessor(),
        image_seq_len=4,
        chat_template=TEMPLATE.replace("IMAGE", "<image>"),
    )
    settings = dict(
        text_config=TEXT_SIZES | dict(model_type="llama"),
        vision_config=VIT_SIZES,
        scale_factor=2,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=None,
    )
    return _Family(processor, settings)


def _qwen(processor_class, video_class, text_settings, vision_settings, tokenizer=None):
    """An image becomes one token for every 8 by 8 pixels, from 4 to 16 tokens in all."""
    tokenizer = tokenizer or _tokenizer(QWEN_TOKENS)
    sizes = dict(patch_size=4, merge_size=2, size={"shortest_edge": 16 * 16, "longest_edge": 32 * 32})
    processor = processor_class(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        video_class(**sizes),
        chat_template=TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
    )
    settings = dict(text_config=TEXT_SIZES | text_settings, vision_config=QWEN_VIT_SIZES | vision_settings)
    for name, token in QWEN_TOKENS.items():
        settings[f"{name}_id"] = tokenizer.convert_tokens_to_ids(token)
    return _Family(processor, settings)


def _mrope(**settings):
    # A small base makes every axis of a position matter.
    return dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1], **settings)


def _qwen2_5_vl():
    return _qwen(
        transformers.Qwen2_5_VLProcessor,
        transformers.Qwen2VLVideoProcessor,
        dict(rope_parameters=_mrope()),
        dict(window_size=16, fullatt_block_indexes=[1]),
    )


def _qwen3_vl():
    return _qwen(
        transformers.Qwen3VLProcessor,
        transformers.Qwen3VLVideoProcessor,
        dict(rope_parameters=_mrope(mrope_interleaved=True), num_hidden_layers=3),
        dict(num_position_embeddings=16, deepstack_visual_indexes=[0, 1]),
    )


def _qwen3_5():
    text_settings = dict(
        rope_parameters=_mrope(mrope_interleaved=True, partial_rotary_factor=0.5),
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
    )
    return _qwen(
        transformers.Qwen3VLProcessor,
        transformers.Qwen3VLVideoProcessor,
        text_settings,
        dict(num_position_embeddings=16),
        _byte_level_tokenizer(transformers.Qwen3_5Tokenizer, QWEN_TOKENS),
    )


def _gemma3():
    """An image becomes 16 tokens that attend to each other both ways. The window is shorter than that."""
    tokenizer = _tokenizer(
        dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    )
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16}),
        tokenizer,
        chat_template=TEMPLATE.replace("IMAGE", "<start_of_image>"),
        image_seq_length=16,
    )
    settings = dict(
        text_config=TEXT_SIZES | dict(sliding_window=12, layer_types=["sliding_attention", "full_attention"]),
        vision_config=VIT_SIZES | dict(vision_use_head=False),
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return _Family(processor, settings)


def _llava():
    """An image becomes 16 tokens. As in the real model, the features come from the last layer but one."""
    tokenizer = _tokenizer(dict(image_token="<image>"))
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("IMAGE", "<image>"),
    )
    settings = dict(
        text_config=TEXT_SIZES | dict(model_type="llama"),
        vision_config=VIT_SIZES | dict(model_type="clip_vision_model"),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=16,
    )
    return _Family(processor, settings)


_BUILDERS = {
    "smolvlm": _smolvlm,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_5": _qwen3_5,
    "gemma3": _gemma3,
    "llava": _llava,
}


@torch.no_grad()
def save_tiny_vision_model(folder, family="qwen3_vl", text=None, vision=None, seed=0):
    """Saves a model and its processor. `text` and `vision` override settings of the two sub-configs."""
    processor, settings = _BUILDERS[family]()
    settings["text_config"] = settings["text_config"] | (text or {})
    settings["vision_config"] = settings["vision_config"] | (vision or {})
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
        # Some projectors start at zero, and norms and biases start constant. Either would hide a fault.
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def random_picture(seed, width=24, height=16):
    """Returns a PIL image of noise. Pictures of different seeds have different features in every token."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)
