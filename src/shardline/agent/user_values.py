"""Passes a row's columns to users' code, and converts what that code returns to text and numbers."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from shardline.agent.images import NEEDS_VISION, ImageCollector
from shardline.data.image_columns import with_decoded_images
from shardline.data.image_values import IMAGE_PART_TYPES, is_pixel_array
from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.pictures import is_pil_image
from shardline.reward.results import MAX_SCORE
from shardline.text import short_repr

MEDIA_BLOCK_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video")


class UnreadableResult(ValueError):
    """Users' code has returned something that the policy cannot read, such as a video."""


def call_with_columns(function: Callable[..., Any], row: Mapping[str, Any], *first_arguments: Any) -> Any:
    """Calls the function with those columns of the row that it names, or with all if it takes **kwargs."""
    parameters = inspect.signature(function).parameters
    takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    columns = {name: value for name, value in row.items() if takes_kwargs or name in parameters}
    return function(*first_arguments, **with_decoded_images(columns))


def to_reward(value: Any, method_name: str) -> float:
    """Converts a finite number of any type to a float, and raises ValueError for anything else."""
    if not isinstance(value, str):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            number = float(value)
            if abs(number) <= MAX_SCORE:  # This is false for NaN.
                return number
    raise ValueError(f"The reward from {method_name} is {short_repr(value)}, not a finite number.")


def to_text(result: Any, images: ImageCollector | None = None) -> str:
    """Converts a tool's result or an environment's observation to the text that the policy reads.

    In a run with vision, `images` takes the result's images, and the text has their tags.
    """
    if images is not None:
        try:
            return _to_tagged_text(result, images)
        except UserError as error:
            raise UnreadableResult(f"The result cannot be shown to the policy: {error}") from None
    if _contains_media(result):
        raise UnreadableResult(
            f"The result holds an image or other media ({short_repr(result)}), but the policy reads only "
            f"text. {NEEDS_VISION}, or return a description instead."
        )
    return _to_plain_text(result)


def _to_tagged_text(result: Any, images: ImageCollector) -> str:
    if _is_image(result):
        return images.tag(result)
    if _is_media_block(result):
        raise UserError(f"it holds {result['type']}, and only text and images are supported.")
    if not _contains_media(result) and not _contains_image(result):
        return image_tags.defuse(_to_plain_text(result))
    if isinstance(result, dict):  # Each entry gets a line, as for Gymnasium's dict observations.
        lines = [f"{image_tags.defuse(str(key))}: {_to_tagged_text(result[key], images)}" for key in result]
        return "\n".join(lines)
    return "".join(_to_tagged_text(item["text"] if _is_text_block(item) else item, images) for item in result)


def _is_image(value: Any) -> bool:
    """Besides TRL's and OpenAI's blocks, this knows Anthropic's (`source`) and MCP's (`data`)."""
    if not isinstance(value, dict):
        return is_pil_image(value) or is_pixel_array(value)
    block_type = value.get("type")
    if not isinstance(block_type, str) or block_type not in IMAGE_PART_TYPES:
        return False
    return any(value.get(key) is not None for key in ("image", "image_url", "source", "data"))


def _contains_image(value: Any) -> bool:
    if _is_image(value):
        return True
    if isinstance(value, dict):
        return any(map(_contains_image, value.values()))
    return isinstance(value, list | tuple) and any(map(_contains_image, value))


def _to_plain_text(result: Any) -> str:
    if result is None:
        return ""
    if isinstance(result, list) and result and all(map(_is_text_block, result)):
        return "".join(block["text"] for block in result)
    if isinstance(result, dict | list):
        return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)


def _is_text_block(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text" and isinstance(value.get("text"), str)


def _contains_media(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_is_media_block(item) or _contains_media(item) for item in value)
    if isinstance(value, dict):
        return any(map(_contains_media, value.values()))
    return is_pil_image(value)


def _is_media_block(value: Any) -> bool:
    """Recognizes content blocks like {"type": "image", "image": ...}, but not data that mentions images."""
    if not isinstance(value, dict):
        return False
    block_type = value.get("type")
    return isinstance(block_type, str) and block_type in MEDIA_BLOCK_TYPES and block_type in value
