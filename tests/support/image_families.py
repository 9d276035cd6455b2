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

from shardline.model.probe.tiny_tower import shrunken_vision_configs
from support import families
from support.tiny import tiny_tokenizer
from support.tiny_vision import TEMPLATE, TEXT_TOKENS, random_picture

VOCAB_SIZE = 384
SPECIAL_TOKEN = re.compile(r"""["'](<[^\s"'{}]+>|\[[A-Z_]+\])["']""")
NAMED_TOKEN = re.compile(r"""tokenizer(?:\.|, ["'])(\w+_token)(?:_id)?\b""")
STANDARD_TOKENS = {"bos_token", "eos_token", "pad_token", "unk_token"}

# Where the defaults of a type's config and processor do not fit each other. The keys are "config", "text",
# "vision", "processor", "images" (the image processor), and "image_processor" (its class).
SETTINGS = {}


def image_types():
    return sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def _tokenizer(processor_class, settings):
    source = inspect.getsource(inspect.getmodule(processor_class))
    names = sorted(set(NAMED_TOKEN.findall(source)) - STANDARD_TOKENS)
    named = {name: f"<{name}>" for name in names if not name.startswith(("add_", "convert"))}
    named |= settings.get("tokens", {})
    special = [token for token in SPECIAL_TOKEN.findall(source) if token not in TEXT_TOKENS]
    special = list(dict.fromkeys([*named.values(), *special]))
    tokenizer = tiny_tokenizer([*TEXT_TOKENS, *special], extra_special_tokens=named, pad_token="<unk>")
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
            arguments[attribute] = (chosen or transformers.Qwen2VLVideoProcessor)()
        else:
            known = type(config) in FEATURE_EXTRACTOR_MAPPING
            chosen = (
                FEATURE_EXTRACTOR_MAPPING[type(config)] if known else transformers.WhisperFeatureExtractor
            )
            arguments[attribute] = chosen()
    processor = processor_class(**arguments)
    processor.chat_template = TEMPLATE.replace("IMAGE", str(getattr(processor, "image_token", "")))
    return processor


def _token_ids(config_settings, processor):
    """Returns the config's special ids. One that the processor does not know gets an unused id."""
    ids = {}
    for at, key in enumerate(config_settings):
        name = re.sub(r"_(id|index)$", "", key)
        if name == key or not name.endswith("_token") or name in STANDARD_TOKENS:
            continue
        token = getattr(processor.tokenizer, name, None) or getattr(processor, name, None)
        ids[key] = processor.tokenizer.convert_tokens_to_ids(str(token)) if token else 0
        ids[key] = ids[key] or VOCAB_SIZE - 1 - at
    return ids


def _configs(kind, processor, settings):
    default = AutoConfig.for_model(kind).to_dict()
    for key, section in (("text_config", "text"), ("vision_config", "vision")):
        if section in settings:
            default[key] = (default.get(key) or {}) | settings[section]
    default = AutoConfig.for_model(**(default | settings.get("config", {})))
    for tiny in shrunken_vision_configs(default):
        text = families.shallow(tiny.get("text_config") or tiny)
        text |= families.SETTINGS.get(text.get("model_type"), {}) | settings.get("tiny_text", {})
        text |= dict(bos_token_id=1, eos_token_id=2, pad_token_id=0)
        text |= {key: VOCAB_SIZE for key in text if key.startswith("vocab_size")}
        tiny = tiny | {"text_config": text} if tiny.get("text_config") else text
        tiny |= {key: families.small_tower(tiny[key]) for key in tiny if "audio_config" in key and tiny[key]}
        tiny |= {key: text[key] for key in ("vocab_size", "pad_token_id") if key in tiny}
        yield type(default), tiny | _token_ids(tiny, processor) | settings.get("tiny", {})


@torch.no_grad()
def save_small_image_model(folder, kind):
    """Raises a `LookupError` if no tiny model of this type reads an image in plain transformers."""
    settings = SETTINGS.get(kind, {})
    failures = []
    try:
        processor = _processor(AutoConfig.for_model(kind), settings)
        text = f"a {getattr(processor, 'image_token', '')} b"
        inputs = processor(text=[text], images=[[random_picture(0, 90, 60)]], return_tensors="pt")
        configs = list(_configs(kind, processor, settings))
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
            for weight in model.parameters():
                if weight.ndim > 1:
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
