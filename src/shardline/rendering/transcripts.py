"""Tokenizes a finished conversation so that each assistant turn is trained as if the policy had sampled it.

Each turn stands in the context that an episode would have given it (see conversation.py). Usually a context
continues the previous context and turn, and only the new text is tokenized. If the template has rewritten the
history, for example to drop earlier thinking, the tokens fork where the two contexts first differ:

    first context and turn     user:Hi assistant:<think>Hm</think>One
    second context and turn    user:Hi assistant:One user:More assistant:Two
    stored after the fork                        One user:More assistant:Two
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from shardline.errors import UserError
from shardline.rendering import image_tags, placeholders
from shardline.rendering.history_window import HistoryWindow
from shardline.rendering.masked_tokens import MaskedTokens, common_prefix_length
from shardline.rendering.renderer import PROBE_CALL, THINKING_KEYS, Renderer, call_entry
from shardline.rendering.template import TemplateRefusal
from shardline.rendering.turn_text import Render, TurnFinder, TurnText
from shardline.rendering.types import Fork, ImageRef, Message, Schema, images_within, shared_with_images

BOUNDARY_CHARACTERS = 48  # of the preceding text, which decide how the start of a new text is tokenized


class Transcript(NamedTuple):
    tokens: MaskedTokens
    lost_thinking: bool  # The template has no place for the thinking of a trained turn.
    lost_calls: bool  # The same for a tool call.


class _WindowMismatch(Exception):
    """The template writes a conversation's older messages differently once it has seen the later ones."""


class TranscriptEncoder:
    """Turns conversations into tokens and loss masks, with any chat template or without one."""

    min_turns_for_window = 12  # With fewer, it is as quick to render each turn's whole history.

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self.turn_finder = TurnFinder(renderer)

    def encode(
        self,
        messages: list[Message],
        trained: Sequence[int],
        tools: list[Schema] | None = None,
        template_args: dict[str, Any] | None = None,
    ) -> Transcript:
        """`trained` holds the indices of the assistant messages that get a loss, in ascending order."""
        if not self.renderer.encoder.uses_chat_template:
            return self._tokenize(self._turns_without_template(messages, trained), messages, trained)

        def render(some_messages: list[Message], add_generation_prompt: bool) -> str:
            return self.renderer.render(some_messages, tools or [], add_generation_prompt, template_args)

        messages = [self._template_form(message) for message in _with_call_ids(messages)]
        # Use the first form in which the template writes the calls. If none works, report on the usual form.
        outcomes: list[Transcript | TemplateRefusal] = []
        for form in _forms_of_calls(messages):
            try:
                transcript = self._encode_with_template(form, trained, render)
            except TemplateRefusal as refusal:
                outcomes.append(refusal)
                continue
            if not transcript.lost_calls:
                return transcript
            outcomes.append(transcript)
        if isinstance(outcomes[0], TemplateRefusal):
            raise outcomes[0]
        return outcomes[0]

    def _encode_with_template(
        self, messages: list[Message], trained: Sequence[int], render: Render
    ) -> Transcript:
        if len(trained) >= self.min_turns_for_window:
            # A template may refuse a window and accept the whole history. A real fault is raised again below.
            with suppress(UserError, _WindowMismatch):
                return self._tokenize(self._windowed_turns(messages, trained, render), messages, trained)
        turns = (self.turn_finder.find(messages[:index], messages[index], render) for index in trained)
        return self._tokenize(turns, messages, trained)

    def _windowed_turns(
        self, messages: list[Message], trained: Sequence[int], render: Render
    ) -> Iterator[TurnText]:
        window = HistoryWindow(render, messages)
        next_check = 0  # The checks are spaced by doubling, so that their total cost stays linear.
        for index, next_index in zip_longest(trained, trained[1:]):
            window.move_to(index)
            turn = self.turn_finder.find(messages[:index], messages[index], window.render)
            if next_index is None or (index >= next_check and window.resets_at(next_index)):
                next_check = 2 * index
                exact_turn = self.turn_finder.find(messages[:index], messages[index], render)
                if turn != exact_turn:
                    raise _WindowMismatch
            yield turn

    def _turns_without_template(self, messages: list[Message], trained: Sequence[int]) -> Iterator[TurnText]:
        """As in an episode, blank lines join the first prompt's messages, and later ones follow directly."""
        if any(message.get("tool_calls") for message in messages):
            raise UserError("the row has tool calls, which need a chat template. Set data.template.")
        first_turn = min(trained, default=0)
        trained_indices = set(trained)
        context = self.renderer.encoder.render(messages[:first_turn])
        for index, message in enumerate(messages[first_turn:], first_turn):
            text = message["content"] or ""
            if message["role"] == "assistant":
                text = with_stop(text, self.renderer)
            if index in trained_indices:
                yield TurnText(context, text)
            context += text

    def _template_form(self, message: Message) -> Message:
        """Returns a message as an episode would have recorded it."""
        if message["role"] == "tool":
            return self.renderer.escape_message(message)  # A tool's result must not forge a turn.
        if message["role"] != "assistant":
            return message

        result = {key: value for key, value in message.items() if key not in THINKING_KEYS}
        thinking = next(filter(None, map(message.get, THINKING_KEYS)), "")
        content = self._without_final_stop(message["content"] or "")
        if not thinking:
            thinking, content = self.turn_finder.split_thinking(content)
        if thinking:
            result[self.turn_finder.thinking_key] = thinking
        return result | {"content": content}

    def _without_final_stop(self, content: str) -> str:
        """Some datasets end their answers with the stop token, which the template would then write twice."""
        for stop in self.turn_finder.stop_pattern.finditer(content):
            if not content[stop.end() :].strip():
                return content[: stop.start()]
        return content

    def _tokenize(
        self, turns: Iterable[TurnText], messages: list[Message], trained: Sequence[int]
    ) -> Transcript:
        builder = _TokenBuilder(self.renderer)
        lost_thinking = False
        lost_calls = False
        for index, (context, turn) in zip(trained, turns, strict=True):
            builder.set_context(context)
            builder.add_turn(turn)
            thinking = messages[index].get(self.turn_finder.thinking_key) or ""
            lost_thinking |= thinking.strip() not in turn
            calls = messages[index].get("tool_calls") or ()
            calls_by_name = Counter(call["function"]["name"] for call in calls)
            lost_calls |= any(turn.count(name) < count for name, count in calls_by_name.items())
        return Transcript(builder.finish(), lost_thinking, lost_calls)


class _Piece(NamedTuple):
    """A part of the context that was tokenized in one call."""

    text: str
    num_tokens: int


class _TokenBuilder:
    """Collects the tokens of one conversation. Text that stays in the context is tokenized only once."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self.pieces: list[_Piece] = []  # of the current context
        self.context: list[int] = []  # the tokens that the next token follows
        self.ids: list[int] = []  # every token, through all forks
        self.loss_mask: list[bool] = []
        self.forks: list[Fork] = []
        self.context_images: tuple[ImageRef, ...] = ()  # Their positions index `context`.
        self.images: tuple[ImageRef, ...] = ()  # Their positions index `ids`.

    def set_context(self, text: str) -> None:
        """Makes `text` the context of the next turn, and forks where it differs from the old context."""
        # The pieces with which the new text still begins keep their tokens.
        kept_characters = 0
        kept_tokens = 0
        for number, piece in enumerate(self.pieces):
            if not text.startswith(piece.text, kept_characters):
                del self.pieces[number:]
                break
            kept_characters += len(piece.text)
            kept_tokens += piece.num_tokens

        new_ids = self._add_piece(text[kept_characters:])
        # The first changed piece may still begin with the same tokens, and those are shared too.
        num_shared = kept_tokens + common_prefix_length(self.context[kept_tokens:], new_ids)
        new_images = self.renderer.encoder.locate_images(new_ids, text[kept_characters:], offset=kept_tokens)
        images = images_within(self.context_images, 0, kept_tokens) + new_images
        num_shared = shared_with_images(num_shared, self.context_images, images)
        is_rewritten = num_shared < len(self.context)
        self.context[kept_tokens:] = new_ids
        if is_rewritten:
            # At least one token must be new, because the first token of a fork is never trained.
            num_shared = min(num_shared, len(self.context) - 1)
            num_shared = shared_with_images(num_shared, images, images)  # A fork must not split an image.
            self.forks.append(Fork(len(self.ids), num_shared))
        self.context_images = images
        self.images += images_within(images, num_shared, len(self.context), len(self.ids) - num_shared)
        self.ids += self.context[num_shared:]
        self.loss_mask += [False] * (len(self.context) - num_shared)

    def add_turn(self, text: str) -> None:
        if self.renderer.encoder.images and image_tags.images_in(text):
            raise UserError("a message of the assistant has an image, but the model can only write text.")
        ids = self._add_piece(text)
        self.context += ids
        self.ids += ids
        self.loss_mask += [True] * len(ids)

    def finish(self) -> MaskedTokens:
        loss_mask = np.array(self.loss_mask, bool)
        loss_mask[:1] = False
        return MaskedTokens(np.array(self.ids, np.int32), loss_mask, tuple(self.forks), self.images)

    def _add_piece(self, text: str) -> list[int]:
        if not self.pieces:
            ids = self.renderer.encode_rendered(text, is_whole_context=True)
        elif placeholders.PREFIX in text:  # A tool's result has escaped special tokens.
            ids = self.renderer.encode_rendered(text)
        else:
            ids = encode_after(self.renderer, self.pieces[-1].text, text)
        self.pieces.append(_Piece(text, len(ids)))
        return ids


def encode_after(renderer: Renderer, preceding: str, text: str) -> list[int]:
    """Tokenizes `text` as a continuation of `preceding`, or alone if a token would span both."""
    if renderer.encoder.images and (image_tags.PREFIX in text or placeholders.PREFIX in text):
        return renderer.encode_rendered(text)
    tail = preceding[-BOUNDARY_CHARACTERS:]
    encode = partial(renderer.tokenizer.encode, add_special_tokens=False, verbose=False)
    tail_ids = encode(tail)
    joint_ids = encode(tail + text)
    if joint_ids[: len(tail_ids)] == tail_ids:
        return joint_ids[len(tail_ids) :]
    return renderer.encode(text)


def with_stop(text: str, renderer: Renderer) -> str:
    """Ends a plain text with the EOS token, unless it already ends with a stop token."""
    eos = renderer.tokenizer.eos_token or ""
    stops = tuple(stop for stop in (eos, *renderer.stop_id_by_text) if stop)
    if text.endswith(stops):
        return text
    if text.rstrip().endswith(stops):
        return text.rstrip()
    return text + eos


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Adds the ids of calls and the names in their results, which an episode records and some data omits."""
    completed = []
    unanswered: list[dict[str, Any]] = []
    num_calls = 0
    for message in messages:
        if message.get("tool_calls"):
            numbered = enumerate(message["tool_calls"], num_calls)
            unanswered = [{"id": call_entry(PROBE_CALL, number)["id"]} | call for number, call in numbered]
            num_calls += len(unanswered)
            message = message | {"tool_calls": list(unanswered)}
        elif message["role"] == "tool" and unanswered:
            with_same_id = (call for call in unanswered if call["id"] == message.get("tool_call_id"))
            call = next(with_same_id, unanswered[0])
            unanswered.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        completed.append(message)
    return completed


def _forms_of_calls(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the messages in each form in which a template may need their tool calls.

    The usual form comes first. DeepSeek's older templates need the arguments as JSON text, and some of them
    write a call only if the message's content is None.
    """
    yield messages
    if not any(message.get("tool_calls") for message in messages):
        return
    messages = [_with_arguments_as_text(message) for message in messages]
    yield messages
    yield [
        message | {"content": message["content"] or None} if message.get("tool_calls") else message
        for message in messages
    ]


def _with_arguments_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}
