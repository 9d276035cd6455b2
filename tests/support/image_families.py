"""A tiny model and a processor for any image-text type that transformers knows, without a network.

Both start from their classes' defaults. The tokenizer gets every special token that the processor's source
mentions, and the config gets the ids of those tokens.
"""

import inspect
import re
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.models.auto import modeling_auto
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING

from shardline.config.schema import Config, ModelConfig, RolloutConfig
from shardline.engine.interface import Request, SamplingParams
from shardline.errors import UserError
from shardline.model.probe.checks import check_models
from shardline.model.probe.images import probe_with_images
from shardline.model.probe.tiny_model import TINY_VOCAB_SIZE
from shardline.model.probe.tiny_tower import shrunken_vision_configs
from shardline.parallel.shards import local_shards
from shardline.rendering.image_processor import ImageProcessor
from shardline.weights.building import _auto_class, model_config, stored_tensors
from support import families
from support.image_cases import PICTURES, Case, Row, check_case
from support.image_contract import Judge
from support.tiny import tiny_tokenizer
from support.tiny_vision import TEMPLATE, TEXT_TOKENS, random_picture

VOCAB_SIZE = 384
SPECIAL_TOKEN = re.compile(r"""["'](<[^\s"'{}]+>|\[[A-Z_]+\])["']""")
NAMED_TOKEN = re.compile(r"""tokenizer(?:\.|, ["'])(\w+_token)(?:_id)?\b""")
STANDARD_TOKENS = {"bos_token", "eos_token", "pad_token", "unk_token"}

# Where the defaults of a type's config and processor do not fit each other. The keys are "config", "text",
# "vision", "processor", "images" and "videos" for their settings, "processor_class" and "image_processor" for
# classes, "tokens" for special tokens, and "tiny" and "tiny_vision" for the shrunken config.
SQUARE = {"height": 56, "width": 56}
VIT = {"image_size": 56, "patch_size": 14}
CLIP = dict(
    vision=VIT,
    images={"size": {"shortest_edge": 56}, "crop_size": SQUARE},
    processor={
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
)
GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
ANY_RESOLUTION = CLIP | dict(images=CLIP["images"] | GRIDS, config=GRIDS)
QWEN = dict(image_processor="Qwen2VLImageProcessor", images={"patch_size": 16})
QWEN_3 = QWEN | dict(processor_class="Qwen3VLProcessor")
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
GLM = dict(
    processor_class="Glm4vProcessor",
    image_processor="Glm4vImageProcessor",
    text={"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}},
)
TILES = dict(
    vision=VIT,
    images={"max_image_size": {"longest_edge": 56}, "size": {"longest_edge": 112}},
    processor={"image_seq_len": 4},
)
INTERN = dict(
    vision={"image_size": [56, 56]},
    images={"size": SQUARE, "max_patches": 4},
    processor={"image_seq_length": 4},
)
GEMMA_3 = dict(
    processor_class="Gemma3Processor",
    vision=VIT,
    images={"size": SQUARE},
    config={"mm_tokens_per_image": 16},
    processor={"image_seq_length": 16},
)
GEMMA_4 = dict(vision={}, images={"max_soft_tokens": 70})
TWO_WAY = {"use_bidirectional_attention": "vision"}
OMNI = {
    "vision_start_token_id": VOCAB_SIZE - 100,
    "position_id_per_seconds": 25,
    "audio_config": dict(encoder_layers=1, d_model=32, encoder_attention_heads=2, encoder_ffn_dim=32),
}
MINICPM = dict(images={"patch_size": 16, "scale_resolution": 128})
SETTINGS = {
    **dict.fromkeys(["llava_next", "llava_next_video"], ANY_RESOLUTION),
    **dict.fromkeys(
        ["cosmos3_omni", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "qwen4_exp"], QWEN_3
    ),
    **dict.fromkeys(["glm46v", "glm4v", "glmga"], GLM),
    **dict.fromkeys(["idefics3", "smolvlm"], TILES),
    "internvl": INTERN,
    **dict.fromkeys(["minicpmv4_6", "minicpmv4_7"], MINICPM),
    "aria": dict(
        vision={"image_size": 980, "patch_size": 70}, config={"projector_patch_to_query_dict": {196: 256}}
    ),
    "aya_vision": dict(
        vision=VIT, images={"size": SQUARE, "max_patches": 4}, processor={"img_size": 56, "patch_size": 28}
    ),
    "cohere2_vision": dict(
        vision={"image_size": 64},
        images={"size": {"height": 64, "width": 64}, "max_patches": 4, "patch_size": 2},
    ),
    "cohere_compass": dict(images={"patch_size": 16}, tokens={"image_token": "<|IMAGE_PAD|>"}),
    "deepseek_vl": dict(vision=VIT, images={"size": SQUARE}, processor={"num_image_tokens": 16}),
    "ernie4_5_vl_moe": dict(videos={"draw_on_frames": False}),
    "gemma3": GEMMA_3,
    "gemma4": GEMMA_4 | dict(text=TWO_WAY | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": GEMMA_4 | dict(vision={"mm_embed_dim": 32, "output_proj_dims": 32}, text=TWO_WAY),
    "glm4v_moe": GLM | dict(text=GLM["text"] | {"num_attention_heads": 32}),
    "glm5_next": dict(text={"index_kpool": 4}),
    "glm_ocr": GLM | dict(text={"rope_parameters": MROPE}),
    "idefics2": dict(
        vision=VIT,
        images={"size": {"longest_edge": 56, "shortest_edge": 28}},
        tiny={"perceiver_config": {"resampler_n_latents": 4, "resampler_head_dim": 8}},
        processor={"image_seq_len": 4},
    ),
    "janus": dict(
        vision=VIT | {"projection_dim": 4096, "num_image_tokens": 16},
        images={"size": SQUARE},
        config={"vq_config": {"base_channels": 32, "projection_dim": 32, "image_token_embed_dim": 32}},
        processor={"num_image_tokens": 16},
    ),
    "kosmos-2": dict(processor_class="Kosmos2Processor"),
    "kosmos-2.5": dict(processor_class="Kosmos2_5Processor"),
    "llama4": dict(
        vision=VIT | {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 128},
        tiny_vision={"intermediate_size": 128, "projector_input_dim": 32}
        | {"projector_output_dim": 32, "vision_output_dim": 32},
        images={"size": SQUARE, "max_patches": 4},
    ),
    "llava": CLIP,
    "llava_onevision": dict(
        vision=VIT,
        images={"size": SQUARE} | GRIDS,
        config=GRIDS,
        processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    ),
    "minimax_m3_vl": dict(tokens={"image_token": "]<]image[>["}, tiny={"merged_hidden_size": 256}),
    "mistral3": dict(images={"patch_size": 14}, processor={"patch_size": 14, "spatial_merge_size": 2}),
    "mllama": dict(
        vision=VIT | {"num_global_layers": 1}, images={"size": SQUARE}, tiny_vision={"vision_output_dim": 960}
    ),
    "muse_glimmer": dict(tiny={"out_hidden_size": 768}),
    "ovis2": dict(
        config={"hidden_size": 4096},
        vision=VIT,
        images={"size": SQUARE, "max_patches": 4},
        processor={"image_seq_length": 16},
    ),
    "paligemma": dict(vision=VIT, images={"size": SQUARE, "image_seq_length": 16}),
    "qwen2_5_omni_thinker": dict(
        config=OMNI, processor_class="Qwen2_5OmniProcessor", image_processor=QWEN["image_processor"]
    ),
    "qwen2_vl": dict(vision={"hidden_size": 8192}),
    "qwen3_omni_moe_thinker": QWEN | dict(config=OMNI, processor_class="Qwen3OmniMoeProcessor"),
    "step3p7": dict(
        text={"sliding_window": 512},
        vision={"image_size": 112},
        images={"size": {"height": 112, "width": 112}},
    ),
    "video_llama_3": dict(images={"patch_size": 16}),
    "vipllava": CLIP | dict(config={"vision_feature_layers": [-2, -1]}),
}


NOT_BUILT = (
    "cosmos3_edge deepseek_ocr2 deepseek_vl_hybrid emu3 fuyu got_ocr2 granite4_vision hunyuan_vl "
    "inkling_mm_model qianfan_ocr vision-encoder-decoder"
)
LEFT_OUT = {
    **dict.fromkeys(["fast_vlm", "gemma3n", "perception_lm"], "its vision tower needs timm"),
    **dict.fromkeys(["diffusion_gemma", "shieldgemma2"], "it does not generate text token by token"),
    **dict.fromkeys(NOT_BUILT.split(), "the sweep cannot build a tiny one that reads images"),
}
# A refusal names the model and its details, so the list groups refusals by these parts of their messages.
REFUSALS = {
    "cannot load": "it is no decoder-only language model that transformers' auto classes load",
    "no placeholder token": "its processor has no placeholder token for images",
    "do not follow from": "its processor's outputs do not follow from the tokens and each image alone",
    "depend on the tokens after it": "with images, a token's logits depend on what comes after it",
}


def image_types():
    return sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def _tokenizer(processor_class, settings):
    source = inspect.getsource(inspect.getmodule(processor_class))
    names = sorted(set(NAMED_TOKEN.findall(source)) - STANDARD_TOKENS)
    named = {name: f"<{name}>" for name in names if not name.startswith(("add_", "convert"))}
    named |= settings.get("tokens", {})
    special = [token for token in SPECIAL_TOKEN.findall(source) if token not in TEXT_TOKENS]
    special = list(dict.fromkeys([*named.values(), *special]))
    # As in a real model, the special ids lie beyond the few that the probe for text uses.
    unused = [f"<unused{number}>" for number in range(TINY_VOCAB_SIZE - len(TEXT_TOKENS))]
    tokenizer = tiny_tokenizer(
        [*TEXT_TOKENS, *unused, *special], extra_special_tokens=named, pad_token="<unk>"
    )
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def _default_class(mapping, config):
    found = mapping[type(config)]
    if isinstance(found, dict):
        return found.get("torchvision") or next(filter(None, found.values()))
    return found


def _processor(config, settings):
    name = settings.get("processor_class")
    processor_class = getattr(transformers, name) if name else PROCESSOR_MAPPING[type(config)]
    arguments = dict(settings.get("processor", {}))
    for attribute in processor_class.get_attributes():
        if "tokenizer" in attribute:
            arguments[attribute] = _tokenizer(processor_class, settings)
        elif attribute == "image_processor":
            name = settings.get("image_processor")
            chosen = getattr(transformers, name) if name else _default_class(IMAGE_PROCESSOR_MAPPING, config)
            arguments[attribute] = chosen(**settings.get("images", {}))
        elif attribute == "video_processor":
            known = type(config) in VIDEO_PROCESSOR_MAPPING
            chosen = _default_class(VIDEO_PROCESSOR_MAPPING, config) if known else None
            arguments[attribute] = (chosen or transformers.Qwen2VLVideoProcessor)(
                **settings.get("videos", {})
            )
        else:
            known = type(config) in FEATURE_EXTRACTOR_MAPPING
            chosen = (
                FEATURE_EXTRACTOR_MAPPING[type(config)] if known else transformers.WhisperFeatureExtractor
            )
            arguments[attribute] = chosen()
    processor = processor_class(**arguments)
    processor.chat_template = TEMPLATE.replace("IMAGE", str(getattr(processor, "image_token", "")))
    return processor


def _token_ids(config_settings, processor, placeholder_id):
    """Returns the config's special ids. One that the processor does not know gets an unused id."""
    ids = {}
    for at, key in enumerate(config_settings):
        name = re.sub(r"_(id|index)$", "", key)
        if name == key or not name.endswith("_token") or name in STANDARD_TOKENS:
            continue
        token = getattr(processor.tokenizer, name, None) or getattr(processor, name, None)
        ids[key] = processor.tokenizer.convert_tokens_to_ids(str(token)) if token else 0
        ids[key] = placeholder_id if name == "image_token" else ids[key] or VOCAB_SIZE - 1 - at
    return ids


def _configs(kind, processor, placeholder_id, settings):
    default = AutoConfig.for_model(kind).to_dict()
    for key, section in (("text_config", "text"), ("vision_config", "vision")):
        if section in settings:
            default[key] = (default.get(key) or {}) | settings[section]
    if "out_hidden_size" in (default.get("vision_config") or {}):
        default["vision_config"]["out_hidden_size"] = default["text_config"]["hidden_size"]
    default = AutoConfig.for_model(**(default | settings.get("config", {})))
    for tiny in shrunken_vision_configs(default):
        text = families.shallow(tiny.get("text_config") or tiny)
        text |= families.SETTINGS.get(text.get("model_type"), {})
        text |= dict(bos_token_id=1, eos_token_id=2, pad_token_id=0)
        text |= {key: VOCAB_SIZE for key in text if key.startswith("vocab_size")}
        tiny = tiny | {"text_config": text} if tiny.get("text_config") else text
        tiny |= {key: families.small_tower(tiny[key]) for key in tiny if "audio_config" in key and tiny[key]}
        tiny |= {key: text[key] for key in ("vocab_size", "pad_token_id") if key in tiny}
        if "tiny_vision" in settings:
            tiny["vision_config"] |= settings["tiny_vision"]
        yield type(default), tiny | _token_ids(tiny, processor, placeholder_id) | settings.get("tiny", {})


@torch.no_grad()
def save_small_image_model(folder, kind):
    """Raises a `LookupError` if no tiny model of this type reads an image in plain transformers."""
    settings = SETTINGS.get(kind, {})
    failures = []
    try:
        processor = _processor(AutoConfig.for_model(kind), settings)
        text = f"a {getattr(processor, 'image_token', '')} b"
        inputs = processor(text=[text], images=[[random_picture(0, 90, 60)]], return_tensors="pt")
        inputs = inputs.to(torch.float32)
        assert sum(value.numel() for value in inputs.values()) < 5e6, "the image is too large"
        special_ids = inputs["input_ids"][inputs["input_ids"] >= TINY_VOCAB_SIZE]
        configs = list(_configs(kind, processor, int(special_ids.mode().values), settings))
    except Exception as error:
        raise LookupError(f"{type(error).__name__}: {error}") from error
    for config_class, tiny in configs:
        try:
            torch.manual_seed(0)
            config = config_class.from_dict(deepcopy(tiny))
            with torch.device("meta"):
                size = AutoModelForImageTextToText.from_config(deepcopy(config)).num_parameters()
            assert size < 60e6, f"{size} parameters"
            model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
            for name, weight in model.named_parameters():
                if "q_norm" in name:  # Without a scale on its scores, attention would magnify all rounding.
                    weight.mul_(0.2)
                elif weight.ndim > 1:
                    weight.normal_(std=max(weight[0].numel(), 16) ** -0.5)
                else:
                    weight.add_(0.1 * torch.randn_like(weight))
            assert model(**inputs, use_cache=False).logits.isfinite().all()
        except Exception as error:
            failures.append(error)
            continue
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        assert type(AutoProcessor.from_pretrained(folder)) is type(processor)
        return str(Path(folder))
    raise LookupError(f"{type(failures[0]).__name__}: {failures[0]}") from failures[0]


ROWS = [
    Row("look at this one: @ what is it?", [0], ["a cat", "a dog"]),
    Row("look at this one: @ what is it?", [1], ["a cat"]),
    Row("look at this text alone", [], ["done"]),
    Row("see @ and zoom", [2], ["ok|here @ it is|a bird"], (1,)),
]


def try_image_type(kind, folder):
    """On one rank. Returns how the model ran and its largest error, or else the refusal.

    The actor trains its tower, and the reference runs with the frozen one. A difference raises an error.
    """
    path = str(Path(folder) / kind)
    try:
        _refuse_early(kind, path)
        save_small_image_model(path, kind)
        check_models(Config(model=ModelConfig(path), rollout=RolloutConfig(max_new_tokens=8)))
        processor = ImageProcessor.load(path)
        capabilities = probe_with_images(model_config(path), processor)
    except UserError as error:
        reasons = [reason for part, reason in REFUSALS.items() if part in str(error)]
        return {"refused": f"{kind}: {reasons[0] if reasons else error}"}
    case = Case(path, True, rows=ROWS, roles=("actor", "reference"), packed=None)
    errors = {"gradient": check_case(case, processor, relative=True), "engine": _engine_gap(path)}
    return {"route": str(capabilities), "errors": errors}


class _JudgeWithBuffers(Judge):
    def update_weights(self):
        self.engine.update_weights(local_shards(stored_tensors(self.model).items()))


def _engine_gap(path):
    """Returns the largest difference between the torch engine's log-probs and plain transformers'."""
    judge = _JudgeWithBuffers(path, train_vision=True)
    judge.pictures = {judge.store.add(picture).digest: picture for picture in PICTURES}
    requests = []
    for key, row in enumerate(ROWS):
        text = row.prompt.replace("@", judge.store.processor.marker)
        ids, images = judge.store.encode(text, [PICTURES[index] for index in row.pictures])
        requests.append(Request(key, ids, key, SamplingParams(4), images=images))
    judge.placeholders = [token_id for token_id in judge.store.processor.banned_ids if token_id < VOCAB_SIZE]
    judge.placeholders.sort(key=lambda token_id: token_id != judge.store.processor.placeholder_id)
    return float(max(judge.gaps(requests, judge.generate(requests))))


def _refuse_early(kind, path):
    """Makes the checks of start-up that need no tiny model."""
    config = AutoConfig.for_model(kind)
    config.name_or_path = path
    _auto_class(config, classifier=False)
    ImageProcessor(_processor(config, SETTINGS.get(kind, {})), config)
