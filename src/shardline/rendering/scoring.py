"""The text that a reward model reads, both when it is trained and when it scores a policy's responses."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase

from shardline.rendering.template import ChatTemplate, TemplateRefusal
from shardline.rendering.types import Message, Schema


def render_for_scoring(
    template: ChatTemplate,
    messages: list[Message],
    tools: list[Schema] | None = None,
    template_args: dict[str, Any] | None = None,
) -> str:
    """Renders a finished conversation. Calls that the template refuses are written as JSON in the content.

    The policy may make calls that another model's template cannot express, such as several in one turn.
    """
    options = template_args or {}
    try:
        return template.render(messages, tools, **options)
    except TemplateRefusal:
        return template.render([_with_calls_as_text(message) for message in messages], tools, **options)


def _with_calls_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
    lines = [message["content"], *calls] if message["content"] else calls
    return {"role": message["role"], "content": "\n".join(lines)}


def with_eos(text: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """A reward model that is trained on plain text reads an EOS token at its end, as in TRL."""
    eos = tokenizer.eos_token or ""
    return text if text.endswith(eos) else text + eos


def encode_plain_for_scoring(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.encode(with_eos(text, tokenizer), verbose=False)
