"""An episode's tokens: what the policy sampled, untouched, between what the template and the tools add.

The template is rendered with marks in place of the policy's words. If that only appends to the text before,
so do the tokens. If it rewrites history, the context is built anew, with the sampled ids where their marks
stand, and forks off the old one.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np

from shardline.rendering.renderer import MARK, Message, Renderer, call_entry
from shardline.rendering.tool_calls import ParsedResponse, Schema, ToolCall, parse_response
from shardline.rendering.types import Fork, TokenIds

MARKED = re.compile(rf"{MARK}(\d+)@@")


class Conversation:
    def __init__(
        self, template: Renderer, messages: list[Message], tools: list[Schema], prompt: TokenIds
    ) -> None:
        self.template, self.tools, self.prompt = template, tools, prompt
        self.messages, self.marked = list(messages), list(messages)  # as they read, and as they are rendered
        self.context: list[int] = prompt.tolist()  # of the next turn
        self.ids, self.loss_mask, self.forks = list[int](), list[bool](), list[Fork]()
        self.pieces: list[Callable[[], list[int]]] = []  # by the number of their mark
        self.said: list[tuple[Message, Message]] = []  # the policy's messages, and their marked forms
        self.calls = 0

    def _mark(self, piece: Callable[[], list[int]]) -> str:
        self.pieces.append(piece)
        return f"{MARK}{len(self.pieces) - 1}@@"

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(MARKED.split(text)):
            if index % 2 and int(part) < len(self.pieces):
                ids += self.pieces[int(part)]()
            elif part:
                ids += self.template.encode(part)
        return ids

    def _as_text(self, message: Message) -> Message:
        """Special tokens in it will be spelled out, so that it cannot forge a turn."""
        if not isinstance(message.get("content"), str):
            return message
        spell, reserved = self.template.spell, self.template.reserved
        return message | {
            "content": reserved.sub(lambda m: self._mark(partial(spell, m[0])), message["content"])
        }

    def _extend(self, ids: list[int], loss_mask: bool) -> None:
        self.context += ids
        self.ids += ids
        self.loss_mask += [loss_mask] * len(ids)

    def add_assistant_turn(self, sampled: TokenIds) -> ParsedResponse:
        """Adds a turn of the policy's. Its message is the last of `messages`."""
        template, ids = self.template, sampled.tolist()
        self._extend(ids, loss_mask=True)
        self.stop = ids.pop() if ids and ids[-1] in template.stop_ids else None
        text = self.text = template.decode(ids)
        reply = parse_response(text, template.reader if self.tools else None, self.tools)

        def tokens(span: slice) -> list[int]:
            lengths = lambda count: len(template.decode(ids[:count]))  # noqa: E731
            first, last = (
                bisect_left(range(len(ids) + 1), at, key=lengths) for at in (span.start + 1, span.stop)
            )
            return ids[max(first - 1, 0) : last]

        thinking, content = (self._mark(partial(tokens, span)) if text[span] else "" for span in reply[:2])
        message: Message = {"role": "assistant", "content": text[reply.content]}
        marked: Message = {"role": "assistant", "content": content}
        if thinking and template.encoder.chat and (key := template.thinking_key):
            message[key], marked[key] = text[reply.thinking], thinking
        elif thinking:
            message["content"], marked["content"] = (
                text[: reply.content.stop],
                f"<think>{thinking}</think>{content}",
            )
        if reply.calls:
            entries = [call_entry(call, self.calls + at) for at, call in enumerate(reply.calls)]
            message["tool_calls"] = marked["tool_calls"] = entries
        self.calls, self.thinking = self.calls + len(reply.calls), thinking
        self.messages.append(message)
        self.marked.append(marked)
        self.said.append((message, marked))
        return reply

    def add_observations(self, messages: list[Message]) -> None:
        """Adds what answers the policy's last turn, up to where its next begins."""
        heard = [self._as_text(message) for message in messages]
        if not self.template.encoder.chat:
            added: str | None = "".join(message["content"] for message in heard)
        else:
            added = self._appended(heard)
        self.messages += messages
        self.marked += heard
        if added is None:
            self._rebuild()
        else:
            self._extend(self._encode(added), loss_mask=False)

    def _appended(self, heard: list[Message]) -> str | None:
        """What follows the last turn's tokens, or None if the template changes anything before."""
        *earlier, last = self.marked
        render, end = partial(self.template.render, tools=self.tools), f"{MARK}end"
        if calls := last.get("tool_calls"):
            ending = {
                "tool_calls": [
                    *calls[:-1],
                    calls[-1]
                    | call_entry(ToolCall(calls[-1]["function"]["name"], {"last": end}), self.calls - 1),
                ]
            }
        else:
            ending = {"content": last["content"] + end}
        text = render([*earlier, last | ending, *heard])
        if not text.startswith(render(earlier)) or self.thinking not in text or end not in text:
            return None
        closing = re.search(
            "|".join(map(re.escape, self.template.stops)) or "$^", rest := text.partition(end)[2]
        )
        if not closing or (not calls and rest[: closing.start()].strip()):
            return None
        if self.stop is None:  # the turn was cut off, or ended on a string
            return rest[closing.start() :]
        return rest[closing.end() :] if self.template.stops[closing[0]] == self.stop else None

    def _rebuild(self) -> None:
        first, mark, rest = self.template.render(self.marked, self.tools).partition(MARK)
        context = self.template.encoder.encode([first])[0] + self._encode(mark + rest)
        shorter = min(len(self.context), len(context) - 1)
        kept = int(np.append(np.not_equal(self.context[:shorter], context[:shorter]), True).argmax())
        if kept < len(self.context):
            self.forks.append(Fork(len(self.ids), kept))
            del self.context[kept:]
        self._extend(context[kept:], loss_mask=False)

    def follow(self, messages: list[Message], tools: list[Schema]) -> None:
        """Takes the whole conversation as an agent now has it, which may have edited or begun it anew."""
        known = len(self.messages)
        if tools == self.tools and len(messages) > known and all(map(_same, messages, self.messages)):
            return self.add_observations(messages[known:])
        self.messages, self.tools = list(messages), tools
        self.marked = [
            next((marked for own, marked in self.said if _same(message, own)), {})
            or (self._as_text(message) if self.said and message["role"] != "system" else message)
            for message in messages
        ]
        self._rebuild()


def _same(one: Message, other: Message) -> bool:
    def essence(message: Message) -> tuple[object, ...]:
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return message["role"], (message.get("content") or "").strip(), calls

    return essence(one) == essence(other)
