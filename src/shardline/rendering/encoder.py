"""From a prompt as the file has it to the tokens that the model reads."""

import logging
import unicodedata
from contextlib import suppress
from functools import cached_property
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from shardline.config.schema import DataConfig
from shardline.errors import UserError
from shardline.rendering.types import Content, as_messages
from shardline.text import short_repr, warn_rank0

PROBE = 'x"\nx'  # a template that escapes its messages would not show this unchanged
SEAM_TOKENS = 8  # allows for tokens that split differently where a message meets the template


class PromptEncoder:
    def __init__(
        self, config: DataConfig, tokenizer: PreTrainedTokenizerBase, format_1: bool = False
    ) -> None:
        if not tokenizer.chat_template and (config.template == "chat" or config.template_args):
            asked = "data.template=chat" if config.template == "chat" else "data.template_args"
            raise UserError(f"{asked} needs a chat template, and {tokenizer.name_or_path} has none.")
        self.config, self.tokenizer, self.format_1 = config, tokenizer, format_1
        self.chat = bool(tokenizer.chat_template) and config.template != "none"
        # A chat template writes its own BOS. Plain text gets it if the tokenizer adds one, but never an EOS.
        bos = [tokenizer.bos_token_id]
        self.bos = bos if not self.chat and tokenizer.encode("x")[:1] == bos else []
        self._overheads: dict[tuple[str, ...] | None, float] = {}
        self._said_tools = False

    @cached_property
    def _markers(self) -> tuple[str, ...]:
        """The template's own special tokens."""
        text = self.render(self.complete(PROBE)) if self.chat and not self.format_1 else ""
        return tuple(
            token
            for token in self.tokenizer.get_added_vocab()
            if token.strip() and token in text and token not in self.config.format
        )

    def complete(self, content: Content) -> Content:
        """Adds the configured instruction and system message."""
        if isinstance(content, str):
            content = self.config.format.replace("{prompt}", content)
        if not self.config.system or any(message["role"] == "system" for message in as_messages(content)):
            return content
        return [{"role": "system", "content": self.config.system}, *as_messages(content)]

    def render(self, content: Content, tools: list[dict[str, Any]] | None = None) -> str:
        """Up to where the response begins, which may be within a last message of the assistant's."""
        messages = as_messages(content)
        if not self.chat:
            return "\n\n".join(message["content"] or "" for message in messages)
        arguments: dict[str, Any] = {"add_generation_prompt": True, **self.config.template_args}
        if messages[-1]["role"] == "assistant" and not (self.format_1 or messages[-1].get("tool_calls")):
            if messages[-1]["content"]:
                arguments |= {"add_generation_prompt": False, "continue_final_message": True}
            else:
                messages = messages[:-1]
        return self.apply_template(messages, arguments | ({"tools": tools} if tools else {}))

    @cached_property
    def _wants_parts(self) -> bool:
        """The template of a model with a tower may read only lists of parts, and drop plain text."""

        def shows(content: Any) -> bool:
            with suppress(jinja2.TemplateError, TypeError, ValueError):
                messages = [{"role": "user", "content": content}]
                return "xyzzy" in self.tokenizer.apply_chat_template(messages, tokenize=False)
            return False

        return not shows("xyzzy") and shows([{"type": "text", "text": "xyzzy"}])

    def apply_template(self, messages: list[dict[str, Any]], arguments: dict[str, Any]) -> str:
        if self._wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]
        try:
            arguments = arguments | {"tokenize": False}
            return str(self.tokenizer.apply_chat_template(messages, **arguments))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            if any(message["content"] is None for message in messages):  # some templates want text there
                return self.apply_template([m | {"content": m["content"] or ""} for m in messages], arguments)
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(f"the chat template refuses these messages ({roles}): {error}") from None

    def encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [ids if ids[:1] == self.bos else self.bos + ids for ids in encoded["input_ids"]]

    def most_tokens(self, content: Content, tools: list[dict[str, Any]] | None = None) -> float:
        """A bound that needs no tokenising: what the template adds, and one token per byte of the rest."""
        if isinstance(content, str) and content.lstrip().startswith(self._markers):
            raise UserError(
                f"the prompt begins with the chat template's own tokens ({short_repr(content, 40)}), and "
                "would be templated twice. Set data.template=none, or give plain text or messages."
            )
        if tools or (isinstance(content, list) and any(len(message) > 2 for message in content)):
            text = self.render(self.complete(content), tools)  # only the template can measure tools and calls
            if tools and not self._said_tools:
                self._said_tools, key = True, self.config.tools_key
                if text == self.render(self.complete(content)):
                    warn_rank0(f"The column {key!r} holds tool schemas, but no chat template lists them.")
                else:
                    logging.getLogger(__name__).info(
                        f"The chat template lists the tools in the column {key!r}."
                    )
            return float("inf")
        if isinstance(content, str):
            return self._overhead(None) + _size(content) * self.config.format.count("{prompt}")
        roles = tuple([message["role"] for message in content])
        return self._overhead(roles) + sum([_size(message["content"]) for message in content])

    def _overhead(self, roles: tuple[str, ...] | None) -> float:
        if roles not in self._overheads:
            if roles and self.config.format != DataConfig.format:
                warn_rank0("data.format has no effect on prompts that are lists of messages.")
            probe: Content = [{"role": role, "content": PROBE} for role in roles] if roles else PROBE
            copies = len(roles) if roles else self.config.format.count("{prompt}")
            text = self.render(self.complete(probe))
            tokens = len(self.encode([text])[0]) + SEAM_TOKENS * copies
            self._overheads[roles] = tokens if text.count(PROBE) == copies else float("inf")
        return self._overheads[roles]

    def cut(self, ids: list[int]) -> list[int]:
        limit = self.config.max_prompt_tokens
        head = {"cut_right": limit, "cut_middle": limit // 2}.get(self.config.overlong, 0)
        if ids[0] == self.tokenizer.bos_token_id and limit > 1:
            head = max(head, 1)
        return ids[:head] + ids[len(ids) - (limit - head) :]


def _size(text: str) -> int:
    if text.isascii():
        return len(text)
    try:  # a tokenizer may normalise the text first, which can lengthen it
        return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
    except UnicodeEncodeError as error:
        raise UserError(f"the prompt holds half a character, {text[error.start]!r}.") from None
