"""Turns a prompt from a data file into the tokens that the model reads."""

import logging
import math
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from shardline.config.schema import DataConfig
from shardline.errors import UserError
from shardline.rendering import image_tags, placeholders
from shardline.rendering.image_processor import ImageProcessor
from shardline.rendering.strict_json import replace_surrogates
from shardline.rendering.template import ChatTemplate
from shardline.rendering.types import Content, ImageRef, Schema, as_messages
from shardline.text import short_repr, warn_rank0

PROBE = 'x"\nx'  # a template that escapes its messages would not show this unchanged
BOUNDARY_TOKENS = 8  # allows for text that is tokenized differently where a message meets the template

log = logging.getLogger(__name__)


class PromptEncoder:
    """Applies the `data` settings to a prompt: the instruction, the system message, the template, the limit.

    With `format_1`, it renders prompts as checkpoint format 1 did, so that a run that began in that format
    keeps its prompts. With `images`, a prompt's text may hold image tags (see image_tags.py).
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: PreTrainedTokenizerBase,
        format_1: bool = False,
        images: ImageProcessor | None = None,
    ) -> None:
        if not tokenizer.chat_template and (config.template == "chat" or config.template_args):
            setting = "data.template=chat" if config.template == "chat" else "data.template_args"
            raise UserError(f"{setting} needs a chat template, and {tokenizer.name_or_path} has none.")
        self.config = config
        self.tokenizer = tokenizer
        self.format_1 = format_1
        self.images = images
        self.template = ChatTemplate(tokenizer, config.template_args, images)
        self.uses_chat_template = (
            bool(tokenizer.chat_template) and config.template != "none"
        )  # whether it is applied

        # A chat template writes its own BOS. Plain text gets one if the tokenizer adds it, but never an EOS.
        bos = [tokenizer.bos_token_id]
        self.bos = bos if not self.uses_chat_template and tokenizer.encode("x")[:1] == bos else []

        self._overhead_by_roles: dict[tuple[str, ...] | None, float] = {}
        self._reported_tools = False

    def add_instructions(self, content: Content) -> Content:
        """Applies `data.format` to a text prompt, and adds `data.system` unless there is a system message."""
        if isinstance(content, str):
            content = self.config.format.replace("{prompt}", content)
        if not self.config.system:
            return content
        messages = as_messages(content)
        if any(message["role"] == "system" for message in messages):
            return content
        return [{"role": "system", "content": self.config.system}, *messages]

    def render(
        self, content: Content, tools: list[Schema] | None = None, template_args: dict[str, Any] | None = None
    ) -> str:
        """Returns the text up to where the response begins, which may be inside a last assistant message."""
        messages = as_messages(content)
        if not self.uses_chat_template:
            text = "\n\n".join(message["content"] or "" for message in messages)
            return self.images.escape(text) if self.images else text

        options = {"add_generation_prompt": True, **self.config.template_args, **(template_args or {})}
        last = messages[-1]
        if last["role"] == "assistant" and not last.get("tool_calls") and not self.format_1:
            if last["content"]:
                options |= {"add_generation_prompt": False, "continue_final_message": True}
            else:
                messages = messages[:-1]
        return self.template.render(messages, tools, **options)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenizes rendered prompts. Each gets at most one BOS token."""
        if self.images:
            return [self.encode_rendered(text, is_whole_context=True) for text in texts]
        return self._encode_starts(texts)

    def encode_middle(self, text: str) -> list[int]:
        """Tokenizes text from the middle of a conversation.

        Some tokenizers add a space at the start of a text. So the text is put behind a special token, whose
        id is then removed.
        """
        anchor = self.tokenizer.eos_token or ""
        ids = self.tokenizer.encode(anchor + text, add_special_tokens=False, verbose=False)
        return ids[1:] if anchor else ids

    def encode_rendered(
        self, text: str, spans: Sequence[Callable[[], list[int]]] = (), is_whole_context: bool = False
    ) -> list[int]:
        """Tokenizes the template's output, and replaces its placeholders by the tokens that they stand for.

        `spans[n]()` returns the sampled ids that placeholder `n` stands for. With `is_whole_context`, the
        text begins a conversation, and gets a BOS token if a prompt would.
        """
        text = replace_surrogates(text)
        if self.images:
            text = self.images.expand_tags(text)
        ids: list[int] = []
        position = 0
        if is_whole_context:
            first = placeholders.PATTERN.search(text)
            position = first.start() if first else len(text)
            ids = self._encode_starts([text[:position]])[0]
        for placeholder in placeholders.PATTERN.finditer(text, position):
            if placeholder.start() > position:
                ids += self.encode_middle(text[position : placeholder.start()])
            if placeholder["span"] and int(placeholder["span"]) < len(spans):
                ids += spans[int(placeholder["span"])]()
            else:  # One character at a time, escaped text cannot merge into a special token.
                for character in placeholders.text_of(placeholder):
                    ids += self.encode_middle(character)
            position = placeholder.end()
        if position < len(text):
            ids += self.encode_middle(text[position:])
        return ids

    def locate_images(self, ids: Sequence[int], text: str, offset: int = 0) -> tuple[ImageRef, ...]:
        """Returns where the images of a rendered text stand in its tokens, with `offset` added."""
        images = image_tags.images_in(text) if self.images else []
        if not self.images or not images:
            return ()
        return self.images.locate(np.asarray(ids, np.int32), images, offset)

    def readable(self, text: str) -> str:
        """Returns a rendered prompt as people read it, with the model's marker once for each image."""
        if self.images is None:
            return text
        return placeholders.unescape(image_tags.readable(text, self.images.marker))

    def _encode_starts(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [ids if ids[:1] == self.bos else self.bos + ids for ids in encoded["input_ids"]]

    def truncate(self, ids: list[int]) -> list[int]:
        """Cuts an overlong prompt to `data.max_prompt_tokens`, at the place that `data.overlong` names."""
        limit = self.config.max_prompt_tokens
        head_lengths = {"cut_left": 0, "cut_middle": limit // 2, "cut_right": limit}
        head_length = head_lengths.get(self.config.overlong, 0)
        if ids[0] == self.tokenizer.bos_token_id and limit > 1:
            head_length = max(head_length, 1)
        tail_length = limit - head_length
        return ids[:head_length] + ids[len(ids) - tail_length :]

    def refuse_templated_text(self, content: Content) -> None:
        """Raises an error for a text prompt to which the chat template has already been applied."""
        if isinstance(content, str) and content.lstrip().startswith(self._template_tokens):
            raise UserError(
                f"the prompt begins with the chat template's own tokens ({short_repr(content, 40)}), and "
                "would be templated twice. Set data.template=none, or give plain text or messages."
            )

    def length_bound(self, content: Content, tools: list[Schema] | None = None) -> float:
        """Returns an upper bound on a prompt's tokens without tokenizing it, or infinity if there is none.

        The bound is what the template adds, plus one token for each byte of the messages.
        """
        # A message with more than a role and content may hold tool calls or thinking.
        has_extra_fields = isinstance(content, list) and any(len(message) > 2 for message in content)
        if tools or has_extra_fields:
            # Only tokenizing can measure tools and calls. Rendering here finds rows that are refused.
            self.render(self.add_instructions(content), tools)
            if tools and not self._reported_tools:
                self._report_tools(self.add_instructions(content), tools)
            return math.inf
        if isinstance(content, str):
            return self._overhead(None) + _byte_length(content) * self.config.format.count("{prompt}")
        roles = tuple([message["role"] for message in content])
        return self._overhead(roles) + sum([_byte_length(message["content"]) for message in content])

    def _report_tools(self, content: Content, tools: list[Schema]) -> None:
        self._reported_tools = True
        column = self.config.tools_key
        if self.render(content, tools) == self.render(content):
            warn_rank0(f"The column {column!r} holds tool schemas, but no chat template lists them.")
        else:
            log.info(f"The chat template lists the tools in the column {column!r}.")

    def _overhead(self, roles: tuple[str, ...] | None) -> float:
        """Returns an upper bound on the tokens that the template and the instructions add to a prompt.

        `roles` are the roles of the prompt's messages, or None if the prompt is plain text.
        """
        if roles in self._overhead_by_roles:
            return self._overhead_by_roles[roles]

        probe: Content = PROBE
        num_probes = self.config.format.count("{prompt}")
        if roles:
            probe = [{"role": role, "content": PROBE} for role in roles]
            num_probes = len(roles)
            if self.config.format != DataConfig.format:
                warn_rank0("data.format has no effect on prompts that are lists of messages.")
        text = self.render(self.add_instructions(probe))
        overhead: float = len(self.encode([text])[0]) + BOUNDARY_TOKENS * num_probes
        if text.count(PROBE) != num_probes:  # the template escapes, repeats or drops messages
            overhead = math.inf
        self._overhead_by_roles[roles] = overhead
        return overhead

    @cached_property
    def _template_tokens(self) -> tuple[str, ...]:
        """The special tokens that the chat template writes."""
        if not self.uses_chat_template or self.format_1:
            return ()
        text = self.render(self.add_instructions(PROBE))
        return tuple(
            token
            for token in self.tokenizer.get_added_vocab()
            if token.strip() and token in text and token not in self.config.format
        )


def _byte_length(text: str) -> int:
    if text.isascii():
        return len(text)
    try:
        # A tokenizer may normalize the text first, which can lengthen it.
        return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
    except UnicodeEncodeError as error:
        raise UserError(f"the prompt holds half a character, {text[error.start]!r}.") from None
