"""Finds the text that a policy would have to write to produce a given assistant message.

The chat template is applied twice: to the earlier messages with the opening of the assistant's turn, and to
the conversation through that turn. The first text is the context. What the second adds is the turn, as far
as the token that stops it:

    context    <s>user:Go</s>\\n<s>assistant:
    through    <s>user:Go</s>\\n<s>assistant:Done</s>\\n
    turn                                    Done</s>

Real templates depart from this in four ways, which are detected by rendering, not by the model's name:

* The second text does not begin with the first. The template has moved the system message, dropped earlier
  thinking, or opens a turn that is to be sampled differently from one that is finished.
* The template leaves out even the last turn's thinking, as DeepSeek R1's does.
* The template writes no stop token, because the next role's tag ends the turn, as in GLM.
* The template ends a turn with a token on which the model does not stop, as in Qwen's base models.
"""

import os
import re
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from shardline.errors import UserError
from shardline.rendering import placeholders
from shardline.rendering.renderer import PROBE_CALL, PROBE_QUESTION, PROBE_TOOL, Renderer, call_entry
from shardline.rendering.template import TemplateRefusal
from shardline.rendering.tool_calls import THINKING_TAGS, ThinkingTags
from shardline.rendering.types import Message

MARKER = f"{placeholders.PREFIX}mark"  # shows where a part of a message lands in the rendered text
PROBE_ANSWER: Message = {"role": "assistant", "content": MARKER}
UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
DEFAULT_THINKING_KEY = "reasoning_content"

# Applies the template with one row's tools and variables. The flag is `add_generation_prompt`.
Render = Callable[[list[Message], bool], str]


class TurnText(NamedTuple):
    context: str  # what the policy reads
    turn: str  # what it writes, including the token that stops it


class TurnFinder:
    """Splits the chat template's text into the context of an assistant's turn and the turn itself."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self.thinking_key = renderer.thinking_key or DEFAULT_THINKING_KEY
        added_tokens = [token for token in renderer.tokenizer.get_added_vocab() if token.strip()]
        added_tokens.sort(key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, added_tokens)) or "(?!)")

    def find(self, earlier: list[Message], message: Message, render: Render) -> TurnText:
        """Returns the text of `message` as the answer to the `earlier` messages."""
        context = render(earlier, True)
        through_turn = render([*earlier, message], False)
        if through_turn.startswith(context):
            turn = through_turn[len(context) :]
        else:
            context, turn = self._align(context, earlier, message, render)
        turn = self._with_thinking(context, turn, message)
        return TurnText(context, self._through_stop(turn, message))

    def _align(self, context: str, earlier: list[Message], message: Message, render: Render) -> TurnText:
        """Finds the turn if the two texts differ before it, by comparing what follows the previous message.

        opening            </s><s>assistant:<think>
        finished           </s><s>assistant:Done</s>
        only_in_context                     <think>
        turn                                Done</s>
        """
        *older, previous = earlier
        marked = [*older, previous | {"content": (previous.get("content") or "") + MARKER}]
        _, found, opening = render(marked, True).rpartition(MARKER)
        _, found_again, finished = render([*marked, message], False).rpartition(MARKER)
        if not (found and found_again):
            raise UserError(f"the chat template leaves out the {previous['role']} message before a turn.")

        shared = os.path.commonprefix([opening, finished])  # noqa: RUF071 - these are not paths
        if shared != opening:
            shared = UNFINISHED_TAG.sub("", shared)  # Do not split <think> and </think> after their "<".
        only_in_context = opening[len(shared) :]
        turn = finished[len(shared) :]

        # The context keeps its extra text if that is whitespace, opens the thinking, or skips the thinking
        # (<think></think>) before a turn that has none. Any other extra text would contradict the turn.
        skips_thinking = any(tags.closer in only_in_context for tags in THINKING_TAGS)
        opens_thinking = any(tags.opener in only_in_context for tags in THINKING_TAGS)
        if skips_thinking:
            keeps_opening = not any(tags.closer in turn for tags in THINKING_TAGS)
        else:
            keeps_opening = opens_thinking or not only_in_context.strip()
        return TurnText(context if keeps_opening else context.removesuffix(only_in_context), turn)

    def _with_thinking(self, context: str, turn: str, message: Message) -> str:
        """Restores thinking that the template has left out, and closes thinking that the context opens."""
        thinking = (message.get(self.thinking_key) or "").strip()
        open_tags = next((tags for tags in THINKING_TAGS if context.rstrip().endswith(tags.opener)), None)
        tags = open_tags or self.thinking_tags
        if tags is None:  # The model does not think.
            return turn
        if open_tags and turn.lstrip().startswith(tags.closer):  # The template wrote only the tags.
            return thinking + turn
        if tags.closer in turn:  # The template wrote the thinking itself.
            return turn
        if open_tags:  # The context opens the thinking, but the template wrote only the answer.
            return f"{thinking}\n{tags.closer}\n\n{turn.lstrip()}"
        context_skips_thinking = context.rstrip().endswith(tags.closer)
        if thinking and thinking not in turn and not context_skips_thinking:
            return f"{tags.opener}\n{thinking}\n{tags.closer}{turn}"
        return turn

    def split_thinking(self, content: str) -> tuple[str, str]:
        """Returns the thinking with which a message's content begins, or "", and the rest of the content.

        For a template that knows nothing of thinking, the tags are ordinary text.
        """
        if not (self.renderer.thinking_key or self.thinking_tags):
            return "", content
        for tags in THINKING_TAGS:
            thinking, closer, answer = content.lstrip().partition(tags.closer)
            # The opener is missing if the prompt of the model that wrote the message had it.
            lacks_opener = tags == self.thinking_tags and tags.opener not in thinking
            if closer and (thinking.startswith(tags.opener) or lacks_opener):
                return thinking.removeprefix(tags.opener).strip(), answer.lstrip()
        return "", content

    @cached_property
    def thinking_tags(self) -> ThinkingTags | None:
        """The tags that the template's source mentions, or None if it is not for a model that thinks."""
        source = str(self.renderer.tokenizer.chat_template)
        return next((tags for tags in THINKING_TAGS if tags.closer in source), None)

    def _through_stop(self, turn: str, message: Message) -> str:
        """Cuts a turn after the token that stops it, or adds that token."""
        stops = list(self.stop_pattern.finditer(turn))
        num_quoted = len(self.stop_pattern.findall(str(message)))  # A message may talk about a stop token.
        if len(stops) <= num_quoted:
            ending = self._ending_after_call if message.get("tool_calls") else self._ending_after_content
            return turn.rstrip() + ending if ending[:1].isspace() else turn + ending
        # Of several stop tokens in a row, such as the end of the turn and of the text, the first one stops.
        last = stops[-1]
        for stop, following in reversed(list(pairwise(stops[num_quoted:]))):
            if turn[stop.end() : following.start()].strip():
                break
            last = stop
        return turn[: last.end()]

    @cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        """Matches the model's stop tokens, and the token with which the template ends a turn."""
        if self.undeclared_stop is None:
            return self.renderer.stop_pattern
        return re.compile(f"{self.renderer.stop_pattern.pattern}|{re.escape(self.undeclared_stop)}")

    @cached_property
    def undeclared_stop(self) -> str | None:
        """The token with which the template ends a turn, if it is not among the model's stop tokens."""
        after_content = self._text_after_probe(PROBE_ANSWER, PROBE_QUESTION)
        between_messages = after_content.partition(PROBE_QUESTION["content"])[0]
        # gpt-oss's template writes the stop token only in the last turn, and GLM's only before another one.
        if self.renderer.stop_pattern.search(self._text_after_probe(PROBE_ANSWER) + between_messages):
            return None
        token = self._added_token.match(between_messages.lstrip())
        return token[0] if token else None

    @cached_property
    def _ending_after_content(self) -> str:
        """What ends a turn for which the template itself writes no stop token."""
        after_content = self._text_after_probe(PROBE_ANSWER, PROBE_QUESTION)
        stop = self.stop_pattern.search(after_content)
        if stop and not after_content[: stop.start()].strip():
            return after_content[: stop.end()]
        return self.renderer.tokenizer.eos_token or ""

    @cached_property
    def _ending_after_call(self) -> str:
        """The same for a turn with calls, which the role tag of a tool's result may end."""
        call = call_entry(PROBE_CALL._replace(arguments={"word": MARKER}), 0)
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "name": PROBE_CALL.name, "tool_call_id": call["id"], "content": "Found"}
        alone = self._text_after_probe(message)
        added_by_result = self._text_after_probe(message, result).removeprefix(alone)
        stop = self.stop_pattern.search(added_by_result)
        if stop and not added_by_result[: stop.start()].strip():
            return added_by_result[: stop.end()]
        return self._ending_after_content

    def _text_after_probe(self, message: Message, *later: Message) -> str:
        """Renders a small conversation, and returns what follows the MARKER in the assistant's `message`."""
        tools = [PROBE_TOOL] if "tool_calls" in message else []
        try:
            text = self.renderer.render(
                [PROBE_QUESTION, message, *later], tools, add_generation_prompt=bool(later)
            )
        except TemplateRefusal:
            return ""
        return text.partition(MARKER)[2]
