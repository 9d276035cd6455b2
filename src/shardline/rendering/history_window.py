"""Renders the growing history of a long conversation without rendering all of it for every turn.

Applying the template to the whole history of each turn takes time that grows with the square of the turns.
So the template gets only the messages before the first turn and a window of the latest ones, and the text of
the messages in between is taken from an earlier rendering:

    short text    [system, question]             [the latest messages]
    whole text    [system, question, older ones] [the latest messages]
                  kept from earlier              taken from the short text

That is right only if the template would not write the older messages differently by now. An error stays in
the kept text until the window is reset. So the caller must compare the last turn, and turns before a
reset, with a rendering of the whole history, and do without a window if they differ.
"""

import os

from shardline.rendering.turn_text import Render
from shardline.rendering.types import Message

MIN_WINDOW = 4  # messages; a template may write the last few differently from all earlier ones
MAX_WINDOW = 12


class HistoryWindow:
    """Renders one conversation. For each turn in order, call `move_to` and use `render` as its `Render`."""

    def __init__(self, render: Render, messages: list[Message]) -> None:
        self._render = render
        self._messages = messages
        roles = [message["role"] for message in messages]
        self._head_length = roles.index("assistant")  # These messages are always rendered.
        self._reset()

    def _reset(self) -> None:
        """Forgets the kept text, so that the window is the whole history again."""
        self._start: int = self._head_length  # the index of the window's first message
        self._older_text = ""
        self._num_replaced = 0  # the characters at the start of the short text that `_older_text` replaces
        self._starts_after_last_user: bool = False  # as in a long series of tool calls

    def render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        short_text = self._render_from(self._start, messages, add_generation_prompt)
        return self._older_text + short_text[self._num_replaced :]

    def resets_at(self, turn_index: int) -> bool:
        """Whether moving to this turn discards the kept text, because a new user's message precedes it.

        Templates drop the thinking of all turns before a user's message, so the kept text would be outdated.
        """
        window = self._messages[self._start : turn_index]
        return self._starts_after_last_user and self._has_user_message(window)

    def move_to(self, turn_index: int) -> None:
        """Prepares for the assistant's turn that has this index among the messages."""
        history = self._messages[:turn_index]
        if self.resets_at(turn_index):
            self._reset()
        if turn_index - self._start <= MAX_WINDOW:
            return
        candidates = range(turn_index - MIN_WINDOW, self._start, -1)
        start = next((index for index in candidates if history[index]["role"] == "assistant"), None)
        if start is None:
            return

        whole_text = self.render(history, True)
        short_text = self._render_from(start, history, True)
        # The suffix that both texts share is the new window's text. What precedes it is kept.
        reversed_texts = [whole_text[: -len(short_text) - 1 : -1], short_text[::-1]]
        suffix_length = len(os.path.commonprefix(reversed_texts))  # noqa: RUF071 - these are not paths
        self._start = start
        self._older_text = whole_text[: len(whole_text) - suffix_length]
        self._num_replaced = len(short_text) - suffix_length
        self._starts_after_last_user = not self._has_user_message(history[start:])

    def _render_from(self, start: int, messages: list[Message], add_generation_prompt: bool) -> str:
        return self._render(messages[: self._head_length] + messages[start:], add_generation_prompt)

    @staticmethod
    def _has_user_message(messages: list[Message]) -> bool:
        return any(message["role"] == "user" for message in messages)
