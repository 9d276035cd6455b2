"""What episodes need to know of the tokenizer and its chat template, found by trying them."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any

from shardline.errors import UserError
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.tool_calls import (
    READERS,
    Schema,
    ToolCall,
    ToolCallParser,
    by_response_template,
    parse_response,
)

Message = dict[str, Any]
MARK = "@@shardline-"  # begins what stands in a rendered text for ids that are not to be encoded from it
ASKING: list[Message] = [{"role": "user", "content": "Hello"}]
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "A trial.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}},
    },
}


def call_entry(call: ToolCall, number: int) -> dict[str, Any]:
    """Mistral's template wants an id of nine letters and digits."""
    function = {"name": call.name or "unreadable", "arguments": call.arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


class Renderer:
    def __init__(self, encoder: PromptEncoder, stop_ids: Collection[int]) -> None:
        self.encoder, self.tokenizer, self.stop_ids = encoder, encoder.tokenizer, stop_ids
        self.stops = {self.decode([token]): token for token in stop_ids}
        added = (token for token in self.tokenizer.get_added_vocab() if len(token.strip()) > 1)
        self.reserved = re.compile("|".join(map(re.escape, sorted([*added, MARK], key=len, reverse=True))))

    def decode(self, ids: Any) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        """As it would be after a special token, rather than at the start of a text."""
        anchor = self.tokenizer.eos_token or ""
        return self.tokenizer.encode(anchor + text, add_special_tokens=False, verbose=False)[bool(anchor) :]

    def spell(self, token: str) -> list[int]:
        """A special token's text as ordinary tokens."""
        return [each for letter in token for each in self.encode(letter)]

    def render(self, messages: list[Message], tools: list[Schema], prompting: bool = True) -> str:
        arguments = {**self.encoder.config.template_args, "add_generation_prompt": prompting}
        return self.encoder.apply_template(messages, arguments | ({"tools": tools} if tools else {}))

    def shorten(self, text: str, limit: int) -> str:
        """Cut in the middle, to `limit` tokens."""
        text = text.encode(errors="replace").decode()  # half a character cannot be tokenised
        if len(text) > 200 * limit:  # spares tokenising all of a huge result
            text = text[: 100 * limit] + text[-100 * limit :]
        if 4 * len(text) <= limit or len(ids := self.encode(text)) <= limit:
            return text
        kept = max(0, limit - len(self.encode("\n...\n"))) // 2
        return f"{self.decode(ids[:kept])}\n...\n{self.decode(ids[len(ids) - kept :])}"

    @cached_property
    def thinking_key(self) -> str | None:
        """Where an assistant's message has its thinking. None: in its content, between <think> tags."""
        for key in ("reasoning_content", "thinking"):
            with suppress(UserError):
                if MARK in self.render(
                    [*ASKING, {"role": "assistant", "content": "Hi", key: MARK}], [], False
                ):
                    return key
        return None

    @cached_property
    def reader(self) -> ToolCallParser:
        """The one that reads back a call as the template writes it."""
        call, problem = ToolCall("trial_tool", {"word": "apple"}), "knows no tools"
        messages = [*ASKING, {"role": "assistant", "content": "", "tool_calls": [call_entry(call, 0)]}]
        if self.encoder.chat and call.name in (prompt := self.render(ASKING, [TRIAL_TOOL])):
            whole, problem = self.render(messages, [TRIAL_TOOL], False), "writes calls in an unknown format"
            turn = whole[sum(1 for _ in takewhile(bool, map(eq, prompt, whole))) :]
            turn = re.split("|".join(map(re.escape, self.stops)) or "$", turn)[0]
            own = [by_response_template(self.tokenizer, prompt)] * bool(
                getattr(self.tokenizer, "response_template", None)
            )
            for reader in (*READERS, *own):
                if parse_response(turn, reader, [TRIAL_TOOL]).calls == [call]:
                    return reader
        raise UserError(
            f"The run has tools, but the chat template of {self.tokenizer.name_or_path} {problem}. "
            "Take a model that was trained to call tools, or set data.template to a .jinja file that lists "
            "`tools` and writes `tool_calls` as Qwen3, Qwen3.5, Llama 3, Mistral, GLM, Granite or gpt-oss do."
        )
