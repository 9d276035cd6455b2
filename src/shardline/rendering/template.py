"""The one place that applies a chat template, for prompts, episodes and reward models alike."""

import inspect
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.image_processor import ImageProcessor
from shardline.rendering.image_template import ImageTemplate
from shardline.rendering.types import Message, Schema, map_strings


class TemplateRefusal(UserError):
    """A chat template raised an error for the messages that it was given."""


class ChatTemplate:
    """A tokenizer's chat template, together with the variables that every rendering passes to it.

    With `images`, the messages' text may hold image tags, and the result has them where the model reads the
    images. Text that spells a placeholder token comes out escaped (see placeholders.py).
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        variables: dict[str, Any] | None = None,
        images: ImageProcessor | None = None,
    ) -> None:
        self.images = images
        self.tokenizer = tokenizer
        self.variables = variables or {}

    def render(self, messages: list[Message], tools: list[Schema] | None = None, **options: Any) -> str:
        """Returns the conversation as text. `options` go to transformers, and override the variables."""
        arguments = self.variables | options
        if tools:
            arguments["tools"] = tools
        if self.images is None:
            return self._render(messages, arguments)

        escape = self.images.escape

        def as_plain_text(text: str) -> str:
            return image_tags.defuse(escape(text))

        escaped = map_strings(messages, as_plain_text)
        for message, original in zip(escaped, messages, strict=True):
            if isinstance(original.get("content"), str):  # Only here can a tag be an image.
                message["content"] = escape(original["content"])
        render = partial(self._render, arguments=map_strings(arguments, as_plain_text))
        return ImageTemplate(self.images).render(escaped, render)

    def _render(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        if self._needs_content_parts:
            messages = [message | {"content": _as_parts(message.get("content"))} for message in messages]
        try:
            return self._apply(messages, arguments)
        except TemplateRefusal:
            if all(message.get("content") is not None for message in messages):
                raise
        # Some templates need text even in a message that only calls tools.
        messages = [message | {"content": message.get("content") or ""} for message in messages]
        return self._apply(messages, arguments)

    def check_variables(self, variables: dict[str, Any]) -> None:
        """Refuses a request's variables if transformers would take one as an option, such as a template."""
        options = {"messages", *inspect.signature(self.tokenizer.apply_chat_template).parameters}
        # transformers only passes `documents` on to the template, so that option is a variable too.
        clashing = sorted(options.intersection(variables) - {"documents"})
        if clashing:
            raise UserError(f"{clashing[0]!r} is not a variable of the chat template, and cannot be set.")

    def _apply(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        arguments = arguments | {"tokenize": False}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **arguments))
        except Exception as error:  # a template is a program, and can raise anything
            roles = ", ".join(str(message.get("role")) for message in messages)
            raise TemplateRefusal(f"the chat template refuses these messages ({roles}): {error}") from None

    @cached_property
    def _needs_content_parts(self) -> bool:
        """The template of a vision-language model may read only lists of parts, and drop plain text."""
        probe = "xyzzy"

        def shows_probe(content: Any) -> bool:
            try:
                return probe in self._apply([{"role": "user", "content": content}], {})
            except TemplateRefusal:
                return False

        return not shows_probe(probe) and shows_probe(_as_parts(probe))


def _as_parts(content: str | list[dict[str, str]] | None) -> list[dict[str, str]]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content or ""}]
