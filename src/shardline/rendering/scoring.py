"""The text that a reward model reads, both when it is trained and when it scores a policy's responses."""

import json
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from shardline.rendering.template import ChatTemplate, TemplateRefusal
from shardline.rendering.types import Message, Schema

CONFIG_KEY = "shardline_scoring"  # under which a reward model's config.json holds its `ScoringFormat`


class ScoringFormat(NamedTuple):
    """How a reward model's training data was rendered. The defaults hold for a model from elsewhere."""

    plain_text: bool = False  # Even if the tokenizer has a chat template, it was not applied.
    tools: bool = False  # The chat template listed the rows' tools.
    template_args: dict[str, Any] | None = None

    @staticmethod
    def from_config(hf_config: Any) -> "ScoringFormat":
        stored = getattr(hf_config, CONFIG_KEY, None) or {}
        return ScoringFormat(**{name: stored[name] for name in ScoringFormat._fields if name in stored})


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


def plain_text_for_scoring(messages: list[Message], tokenizer: PreTrainedTokenizerBase) -> str:
    """Without a template, the answer continues the prompt, and an EOS token ends it as it does in TRL."""
    *earlier, last = [message["content"] or "" for message in messages]
    text = "\n\n".join(earlier) + last
    eos = tokenizer.eos_token or ""
    return text if text.endswith(eos) else text + eos
