"""Converts between an episode's messages and its tokens.

There is no table of model families. The renderer finds out what a chat template can do by rendering small
example conversations with it.
"""

import os
import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from shardline.errors import UserError
from shardline.rendering import image_tags, placeholders
from shardline.rendering.call_formats import CALL_FINDERS
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.strict_json import replace_surrogates
from shardline.rendering.template import TemplateRefusal
from shardline.rendering.tool_calls import ResponseTemplateParser, ToolCallParser, parse_response
from shardline.rendering.types import Content, ImageRef, Message, Schema, ToolCall, map_strings

THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")  # where templates look for the thinking
ELLIPSIS = "\n...\n"

PROBE_QUESTION: Message = {"role": "user", "content": "Hello"}
PROBE_CALL = ToolCall("trial_tool", {"word": "apple"})
PROBE_TOOL: Schema = {
    "type": "function",
    "function": {
        "name": PROBE_CALL.name,
        "description": "A trial.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}},
    },
}


class EncodedPrompt(NamedTuple):
    ids: list[int]
    text: str  # what the model reads, with escaped text restored
    content: Content  # the prompt before the template, with escaped text restored
    images: tuple[ImageRef, ...] = ()


class TurnShape(NamedTuple):
    """The parts that an assistant message has. Some templates refuse some combinations."""

    thinking: bool = False
    content: bool = False
    num_calls: int = 0


def call_entry(call: ToolCall, number: int) -> dict[str, Any]:
    """Returns a call as an entry of a message's `tool_calls`."""
    function = {"name": call.name or "unreadable", "arguments": call.arguments}
    call_id = f"call{number:05}"  # Mistral's template needs nine letters and digits
    return {"id": call_id, "type": "function", "function": function}


class Renderer:
    """The tokenizer and the chat template as episodes use them. All episodes of a rank share one."""

    def __init__(self, encoder: PromptEncoder, stop_ids: Collection[int]) -> None:
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.stop_ids = stop_ids
        self.stop_id_by_text = {self.decode([token]): token for token in stop_ids}
        self.stop_pattern = _any_of(list(self.stop_id_by_text))

        added_tokens = [token for token in self.tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self._reserved = _any_of(sorted([*added_tokens, placeholders.PREFIX], key=len, reverse=True))
        self._accepted_shapes: dict[TurnShape, bool] = {}

    def render(
        self,
        messages: list[Message],
        tools: list[Schema],
        add_generation_prompt: bool = True,
        template_args: dict[str, Any] | None = None,
    ) -> str:
        """Applies the chat template. `template_args` override those of `data.template_args`."""
        options = {**(template_args or {}), "add_generation_prompt": add_generation_prompt}
        return self.encoder.template.render(messages, tools, **options)

    def decode(self, ids: Any) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        return self.encoder.encode_middle(text)

    def encode_prompt(
        self, content: Content, tools: list[Schema], template_args: dict[str, Any] | None = None
    ) -> EncodedPrompt:
        """Renders and tokenizes an episode's first prompt, which may contain text from `escape`."""
        if template_args:
            self.encoder.template.check_variables(template_args)
        text = replace_surrogates(self.encoder.render(content, tools, template_args))
        ids = self.encode_rendered(text, is_whole_context=True)
        content = map_strings(content, readable)
        if self.encoder.images is None:
            return EncodedPrompt(ids, placeholders.unescape(text), content)
        images = self.encoder.locate_images(ids, text)
        return EncodedPrompt(ids, self.encoder.readable(text), image_tags.readable_content(content), images)

    def encode_rendered(
        self, text: str, spans: Sequence[Callable[[], list[int]]] = (), is_whole_context: bool = False
    ) -> list[int]:
        return self.encoder.encode_rendered(text, spans, is_whole_context)

    def escape(self, text: str) -> str:
        """Makes untrusted text safe to put in a message for `encode_prompt` or a new `Conversation`.

        Surrogates are replaced, and special tokens will be spelled out as ordinary tokens.
        """
        return self._reserved.sub(lambda token: placeholders.for_text(token[0]), replace_surrogates(text))

    def escape_message(self, message: Message) -> Message:
        """Escapes the fields of a message that can hold a tool's or the policy's text."""
        escaped = dict(message)
        for key in ("content", "name", *THINKING_KEYS):
            if isinstance(message.get(key), str):
                escaped[key] = self.escape(message[key])
        if message.get("tool_calls"):
            escaped["tool_calls"] = [self.escape_call(entry) for entry in message["tool_calls"]]
        return escaped

    def escape_call(self, entry: dict[str, Any]) -> dict[str, Any]:
        function = {key: map_strings(value, self.escape) for key, value in entry["function"].items()}
        return entry | {"function": function}

    def truncate_middle(self, text: str, limit: int) -> str:
        """Cuts out the middle of a text that has more than `limit` tokens. Images stay, and do not count."""
        pieces = list(image_tags.split(text)) if self.encoder.images else [text]
        texts = [piece for piece in pieces if isinstance(piece, str)]
        if len(texts) == len(pieces):
            return self._truncate_middle(text, limit)
        all_text = replace_surrogates("".join(texts))
        if self._truncate_middle(all_text, limit) != all_text:
            limit //= len(texts)  # The texts between the images share the limit.
        return "".join(
            self._truncate_middle(piece, limit) if isinstance(piece, str) else image_tags.tag_for(piece)
            for piece in pieces
        )

    def _truncate_middle(self, text: str, limit: int) -> str:
        text = replace_surrogates(text)
        if len(text) > 200 * limit:  # This is surely too long, and tokenizing all of it would be slow.
            text = text[: 100 * limit] + text[-100 * limit :]
        if 4 * len(text) <= limit:  # a character has at most four bytes
            return text
        ids = self.encode(text)
        if len(ids) <= limit:
            return text
        half = max(0, limit - len(self.encode(ELLIPSIS))) // 2
        return self.decode(ids[:half]) + ELLIPSIS + self.decode(ids[len(ids) - half :])

    @cached_property
    def thinking_key(self) -> str | None:
        """The field of an assistant message that the template reads thinking from.

        None means that the thinking belongs in the content, between its tags.
        """
        if not self.encoder.uses_chat_template:
            return None
        # Gemma 4's template writes only the thinking that leads to a call.
        for shape in (TurnShape(content=True), TurnShape(num_calls=1)):
            for key in THINKING_KEYS:
                message = _probe_turn(shape) | {key: placeholders.PREFIX}  # text that no template writes
                try:
                    text = self.render([PROBE_QUESTION, message], [], add_generation_prompt=False)
                except TemplateRefusal:
                    continue
                if placeholders.PREFIX in text:
                    return key
        return None

    def accepts(self, shape: TurnShape) -> bool:
        """Whether the template renders an assistant message of this shape without raising an error."""
        if shape not in self._accepted_shapes:
            message = _probe_turn(shape)
            if shape.thinking and self.thinking_key:
                message[self.thinking_key] = "Hm"
            tools = [PROBE_TOOL] if shape.num_calls else []
            try:
                self.render([PROBE_QUESTION, message], tools, add_generation_prompt=False)
                self._accepted_shapes[shape] = True
            except TemplateRefusal:
                self._accepted_shapes[shape] = False
        return self._accepted_shapes[shape]

    @cached_property
    def tool_call_parser(self) -> ToolCallParser:
        """The parser that reads back a call as the template writes it. Raises UserError if there is none."""
        prompt = self.render([PROBE_QUESTION], [PROBE_TOOL]) if self.encoder.uses_chat_template else ""
        if PROBE_CALL.name not in prompt:
            raise self._unusable_for_tools("knows no tools")

        messages = [PROBE_QUESTION, _probe_turn(TurnShape(num_calls=1))]
        conversation = self.render(messages, [PROBE_TOOL], add_generation_prompt=False)
        shared_prefix = os.path.commonprefix([prompt, conversation])  # noqa: RUF071 - these are not paths
        # The two may part inside a tag, such as <think> in the prompt and <tool_call> in the turn.
        shared_prefix = re.sub(r"[<\[][\w|/]*\Z", "", shared_prefix)
        turn = self.stop_pattern.split(conversation[len(shared_prefix) :])[0]

        parsers: list[ToolCallParser] = list(CALL_FINDERS)
        if getattr(self.tokenizer, "response_template", None):
            parsers.append(ResponseTemplateParser(self.tokenizer))
        for parser in parsers:
            if parse_response(turn, parser, [PROBE_TOOL], shared_prefix).calls == [PROBE_CALL]:
                return parser
        raise self._unusable_for_tools("writes calls in an unknown format")

    def _unusable_for_tools(self, problem: str) -> UserError:
        return UserError(
            f"The run has tools, but the chat template of {self.tokenizer.name_or_path} {problem}. "
            "Use a model that was trained to call tools, or set data.template to a .jinja file that lists "
            "`tools` and writes `tool_calls` as Qwen3, Qwen3.5, Llama 3, Mistral, GLM, Granite, Gemma 4 or "
            "gpt-oss do."
        )


def readable(text: str) -> str:
    """Undoes `Renderer.escape`, for text that people and reward functions read."""
    return placeholders.unescape(replace_surrogates(text))


def _probe_turn(shape: TurnShape) -> Message:
    message: Message = {"role": "assistant", "content": "Hi" if shape.content else ""}
    if shape.num_calls:
        message["tool_calls"] = [call_entry(PROBE_CALL, number) for number in range(shape.num_calls)]
    return message


def _any_of(texts: list[str]) -> re.Pattern[str]:
    never_matches = "(?!)"
    return re.compile("|".join(re.escape(text) for text in texts if text) or never_matches)
