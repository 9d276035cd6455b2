"""Builds an episode's tokens: what the policy sampled, unchanged, between what templates and tools add.

Sampled ids are never decoded and encoded again, because that can give other ids. So a conversation keeps
each message in two forms. The readable form has the policy's words. The template form has placeholders
instead (see placeholders.py), and only that form is rendered. Each placeholder stands for a *span*: the
sampled ids of one turn's thinking or of its content.

After each turn, the template does one of two things with the history:

* It appends. Only the text after the turn's stop token is tokenized and added to the context.

      <s>user:Go</s><s>assistant:[sampled ids]</s>  +  <s>tool:42</s><s>assistant:

* It rewrites, as Qwen3's template does when it drops earlier thinking. The context is then built again,
  with the sampled ids in place of their placeholders. A `Fork` records how much of the old context stays,
  so that each turn is trained in the context in which it was sampled.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardline.rendering import placeholders
from shardline.rendering.renderer import Renderer, TurnShape, call_entry, readable
from shardline.rendering.strict_json import replace_surrogates
from shardline.rendering.tool_calls import ParsedResponse, parse_response
from shardline.rendering.types import (
    Fork,
    ImageRef,
    Message,
    Schema,
    TokenIds,
    images_within,
    map_strings,
    shared_with_images,
)

END_OF_TURN = f"{placeholders.PREFIX}end"  # shows where the policy's last words land in the rendered text
PROMPT_TAIL_TOKENS = 32  # enough to cover what a template writes to open the assistant's turn


@dataclass
class AssistantTurn:
    """One turn that the policy sampled."""

    message: Message  # the readable form
    template_message: Message  # the form with placeholders
    thinking_placeholder: str  # empty if the turn has no thinking
    content_placeholder: str  # empty if the turn has no content
    stop_id: int | None  # None if the turn was cut off, or ended on a stop string


class Conversation:
    """The messages and the tokens of one episode.

    Args:
        template: The run's renderer.
        messages: The messages of the first prompt. They may contain text from `Renderer.escape`.
        tools: The schemas that the template lists.
        prompt: The ids of the first prompt.
        template_args: Variables of the chat template that override `data.template_args`.
        prompt_images: Where the images of the first prompt stand in its ids.
    """

    def __init__(
        self,
        template: Renderer,
        messages: list[Message],
        tools: list[Schema],
        prompt: TokenIds,
        template_args: dict[str, Any] | None = None,
        prompt_images: tuple[ImageRef, ...] = (),
    ) -> None:
        self.renderer = template
        self.tools = tools
        self.prompt = prompt
        self.template_args = template_args or {}

        self.messages: list[Message] = map_strings(messages, readable)
        self.text = ""  # the policy's last turn, without its stop token
        self.context: list[int] = prompt.tolist()  # what the model reads before its next turn
        self.ids: list[int] = []  # every token after the prompt, through all forks
        self.loss_mask: list[bool] = []  # for each of `ids`, whether the policy sampled it
        self.forks: list[Fork] = []
        self.context_images = prompt_images  # their positions index `context`
        self.images: tuple[ImageRef, ...] = ()  # those in `ids`; their positions count the prompt too

        self._template_messages = list(messages)
        self._turns: list[AssistantTurn] = []
        self._spans: list[Callable[[], list[int]]] = []  # by number; each computes the ids of one span
        self._num_calls = 0

    def add_assistant_turn(
        self, sampled: TokenIds, *, truncated: bool | None = None, errors_as_text: bool = False
    ) -> ParsedResponse:
        """Adds a turn that the policy sampled. Its message becomes the last of `messages`.

        Args:
            sampled: The turn's ids, including its stop token if it has one.
            truncated: Whether a length limit cut the turn off. By default, a turn without a stop token was.
            errors_as_text: Record a turn that has a damaged or unfinished call as plain text, without
                `tool_calls`. The result's `calls` are then only the damaged ones.
        """
        ids = sampled.tolist()
        parser = self.renderer.tool_call_parser if self.tools else None
        prompt_tail = self.renderer.decode(self.context[-PROMPT_TAIL_TOKENS:]) if parser else ""
        self._extend(ids, sampled=True)

        stop_id = ids.pop() if ids and ids[-1] in self.renderer.stop_ids else None
        if truncated is None:
            truncated = stop_id is None
        self.text = replace_surrogates(self.renderer.decode(ids))
        parsed = parse_response(self.text, parser, self.tools, prompt_tail, truncated)

        calls = parsed.calls
        damaged_calls = [call for call in calls if call.error]
        if errors_as_text and damaged_calls:
            parsed = parsed._replace(content=parsed.after_thinking, calls=damaged_calls)
            calls = []
        call_entries = [call_entry(call, number) for number, call in enumerate(calls, self._num_calls)]
        self._num_calls += len(call_entries)

        thinking_placeholder = self._add_span(ids, parsed.thinking)
        content_placeholder = self._add_span(ids, parsed.content)
        turn = AssistantTurn(
            message=self._readable_message(parsed, call_entries),
            template_message=self._template_message(
                parsed, thinking_placeholder, content_placeholder, call_entries
            ),
            thinking_placeholder=thinking_placeholder,
            content_placeholder=content_placeholder,
            stop_id=stop_id,
        )
        self._turns.append(turn)
        self.messages.append(turn.message)
        self._template_messages.append(turn.template_message)
        return parsed

    def add_observations(self, messages: list[Message]) -> None:
        """Adds the messages that answer the policy's last turn, and the opening of its next turn."""
        escaped = [self.renderer.escape_message(message) for message in messages]
        history = self._template_messages + escaped
        if self.renderer.encoder.uses_chat_template:
            suffix = self._appended_text(escaped)
        else:
            suffix = "".join(message["content"] for message in escaped)

        if suffix is None:
            self._replace_context(self._render(history))
        else:
            ids = self.renderer.encode_rendered(suffix, self._spans)
            self._extend(ids, sampled=False, images=self.renderer.encoder.locate_images(ids, suffix))
        self._template_messages = history
        self.messages += map_strings(messages, replace_surrogates)

    def sync_messages(
        self, messages: list[Message], tools: list[Schema], template_args: dict[str, Any] | None = None
    ) -> None:
        """Adopts the whole conversation as an agent now has it. The agent may have edited or restarted it.

        An agent is a user's function that sends all its messages with each request, as to OpenAI's API.
        If the template refuses the messages, this raises UserError and changes nothing.
        """
        template_args = template_args or {}
        if template_args:
            self.renderer.encoder.template.check_variables(template_args)
        num_known = len(self.messages)
        same_settings = tools == self.tools and template_args == self.template_args
        if same_settings and len(messages) > num_known and all(map(_same_message, messages, self.messages)):
            self.add_observations(messages[num_known:])
            return

        history = [self._template_form(message) for message in messages]
        self._replace_context(self.renderer.render(history, tools, template_args=template_args))
        self.messages = map_strings(messages, replace_surrogates)
        self._template_messages = history
        self.tools = tools
        self.template_args = template_args

    def _template_form(self, message: Message) -> Message:
        """Returns the form in which to render a message that an agent has sent."""
        for turn in self._turns:
            if _same_message(message, turn.message):
                return turn.template_message
        # Before the first turn, and in a system message, the text is the agent's own and is trusted.
        if not self._turns or message["role"] == "system":
            return message
        return self.renderer.escape_message(message)

    def _readable_message(self, parsed: ParsedResponse, call_entries: list[dict[str, Any]]) -> Message:
        message: Message = {"role": "assistant", "content": self.text[parsed.content]}
        thinking = self.text[parsed.thinking]
        if thinking and self.renderer.thinking_key:
            message[self.renderer.thinking_key] = thinking
        elif thinking:
            message["content"] = self.text[: max(parsed.content.stop, parsed.thinking.stop)]
        if call_entries:
            message["tool_calls"] = call_entries
        return message

    def _template_message(
        self, parsed: ParsedResponse, thinking: str, content: str, call_entries: list[dict[str, Any]]
    ) -> Message:
        """Builds a turn's template form, in a shape that the template accepts.

        `thinking` and `content` are placeholders, or "" where the turn has no such part.
        """
        message: Message = {"role": "assistant", "content": content}
        if not self.renderer.encoder.uses_chat_template:
            return message

        thinking_key = self.renderer.thinking_key
        if thinking and thinking_key:
            message[thinking_key] = thinking
        elif thinking:
            message["content"] = (
                parsed.thinking_tags.opener + thinking + parsed.thinking_tags.closer + content
            )

        if call_entries:
            return self._with_calls(message, call_entries)
        if not message["content"] and not self.renderer.accepts(TurnShape(thinking=bool(thinking))):
            # The template refuses an empty message, so it gets a placeholder whose ids are `list()`: none.
            message["content"] = self._placeholder_for(list)
        return message

    def _with_calls(self, message: Message, call_entries: list[dict[str, Any]]) -> Message:
        """Adds calls to a turn's template form. What the template refuses is left out of that form only."""
        accepts = self.renderer.accepts
        if len(call_entries) > 1 and not accepts(TurnShape(num_calls=2)):  # as in Llama 3's template
            call_entries = call_entries[:1]
        message["tool_calls"] = [self.renderer.escape_call(entry) for entry in call_entries]

        thinking_key = self.renderer.thinking_key or ""
        has_thinking = thinking_key in message
        if message["content"] and not accepts(TurnShape(has_thinking, content=True, num_calls=1)):
            # Beside a call, gpt-oss's template takes thinking or content, but not both.
            if has_thinking:
                message[thinking_key] += "\n" + message["content"]
            message["content"] = ""
        return message

    def _add_span(self, ids: list[int], characters: slice) -> str:
        """Returns a placeholder for the tokens behind a part of the last turn, or "" if the part is empty."""
        if not self.text[characters]:
            return ""
        # Finding the tokens takes many decodes, so it is put off until a rewritten history needs them.
        return self._placeholder_for(partial(_tokens_behind, self.renderer, ids, characters))

    def _placeholder_for(self, span: Callable[[], list[int]]) -> str:
        self._spans.append(span)
        return placeholders.for_span(len(self._spans) - 1)

    def _render(self, messages: list[Message]) -> str:
        return self.renderer.render(messages, self.tools, template_args=self.template_args)

    def _appended_text(self, observations: list[Message]) -> str | None:
        """Returns the text to add after the last turn's tokens, or None if the context must be rebuilt.

        The conversation is rendered with END_OF_TURN after the policy's last words, and read in parts:

            <s>user:Go</s><s>assistant:  [placeholders]  END_OF_TURN  </s>  <s>tool:42</s><s>assistant:
            the turn's prompt            the turn                     stop  the text to add
        """
        *earlier, last_message = self._template_messages
        if not self._turns or last_message is not self._turns[-1].template_message:
            return None  # an agent has sent more messages since the policy's last turn
        turn = self._turns[-1]

        text = self._render([*earlier, _with_end_of_turn(last_message), *observations])
        through_turn, end_marker, after_turn = text.partition(END_OF_TURN)
        if not end_marker or not text.startswith(self._render(earlier)):
            return None  # the template dropped the turn, or changed something before it
        if turn.thinking_placeholder not in through_turn:
            return None  # the template dropped the turn's thinking
        if turn.content_placeholder and turn.content_placeholder in after_turn:
            return None  # the template moved the turn's content behind its calls

        stop = self.renderer.stop_pattern.search(after_turn)
        if not stop:
            return None
        # After a call, the text before the stop closes the call, and the policy has sampled that itself.
        if "tool_calls" not in last_message and after_turn[: stop.start()].strip():
            return None
        if turn.stop_id is None:
            return after_turn[stop.start() :]  # the template's stop token closes the unfinished turn
        if turn.stop_id != self.renderer.stop_id_by_text[stop[0]]:
            return None  # in the history, the turn ends with another token than the sampled one
        return after_turn[stop.end() :]

    def _replace_context(self, text: str) -> None:
        """Makes a rendered conversation the context, and forks where it differs from the old context."""
        context = self.renderer.encode_rendered(text, self._spans, is_whole_context=True)
        # At least one token must be new, because the first token of a fork is never trained.
        max_shared = max(0, min(len(self.context), len(context) - 1))
        differences = np.flatnonzero(np.not_equal(self.context[:max_shared], context[:max_shared]))
        num_shared = int(differences[0]) if len(differences) else max_shared
        images = self.renderer.encoder.locate_images(context, text)
        num_shared = shared_with_images(num_shared, self.context_images, images)
        if num_shared < len(self.context):
            self.forks.append(Fork(len(self.ids), num_shared))
            del self.context[num_shared:]
            self.context_images = images_within(self.context_images, 0, num_shared)
        new_images = images_within(images, num_shared, len(context), offset=-num_shared)
        self._extend(context[num_shared:], sampled=False, images=new_images)

    def _extend(self, ids: list[int], sampled: bool, images: tuple[ImageRef, ...] = ()) -> None:
        """The positions of `images` index `ids`."""
        self.context_images += tuple(image.shifted(len(self.context)) for image in images)
        self.images += tuple(image.shifted(len(self.prompt) + len(self.ids)) for image in images)
        self.context += ids
        self.ids += ids
        self.loss_mask += [sampled] * len(ids)


def _with_end_of_turn(message: Message) -> Message:
    """Puts END_OF_TURN in the last thing that a message holds: its last call's arguments, or its content."""
    if "tool_calls" not in message:
        return message | {"content": message["content"] + END_OF_TURN}
    *other_calls, last_call = message["tool_calls"]
    function = last_call["function"] | {"arguments": {"last": END_OF_TURN}}
    return message | {"tool_calls": [*other_calls, last_call | {"function": function}]}


def _tokens_behind(renderer: Renderer, ids: list[int], characters: slice) -> list[int]:
    """Returns the shortest run of `ids` that covers a slice of their decoded text."""

    def decoded_length(num_tokens: int) -> int:
        return len(renderer.decode(ids[:num_tokens]))

    token_counts = range(len(ids) + 1)
    through_first_character = bisect_left(token_counts, characters.start + 1, key=decoded_length)
    through_last_character = bisect_left(token_counts, characters.stop, key=decoded_length)
    # A character may span several tokens, and its first token already decodes to a replacement character.
    # It has at most four bytes, so up to three more tokens complete it.
    text = renderer.decode(ids)[: characters.stop]
    for num_tokens in range(through_last_character, min(through_last_character + 3, len(ids)) + 1):
        if renderer.decode(ids[:num_tokens]).startswith(text):
            through_last_character = num_tokens
            break
    return ids[max(through_first_character - 1, 0) : through_last_character]


def _same_message(first: Message, second: Message) -> bool:
    """Compares what matters of two messages. Clients change ids, outer whitespace and other fields."""

    def essentials(message: Message) -> tuple[object, ...]:
        calls = [entry["function"] for entry in message.get("tool_calls") or ()]
        return message["role"], (message.get("content") or "").strip(), calls

    return essentials(first) == essentials(second)
