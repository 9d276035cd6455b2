"""Turns a supervised row into tokens, and applies the length limit."""

from collections.abc import Collection
from dataclasses import replace
from enum import IntFlag, auto
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from shardline.config.schema import DataConfig
from shardline.data.example_rows import ExampleKind, ExampleRow, as_answer_messages
from shardline.data.stored_tokens import check_tokenizer
from shardline.errors import UserError
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.image_processor import ImageProcessor
from shardline.rendering.masked_tokens import MaskedTokens, common_prefix_length
from shardline.rendering.renderer import Renderer
from shardline.rendering.scoring import plain_text_for_scoring, render_for_scoring
from shardline.rendering.transcripts import TranscriptEncoder, encode_after, with_stop
from shardline.rendering.types import Message, as_messages

KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class ExampleOptions(NamedTuple):
    """What decides a row's tokens, besides the `data` settings and the tokenizer."""

    kind: ExampleKind
    max_tokens: int  # data.max_tokens, or else the model's length
    stop_ids: Collection[int]  # the tokens on which the model stops
    min_score: float | None = None  # data.min_score
    vocab_size: int | None = None  # the model's, against which stored ids are checked


class Finding(IntFlag):
    """What was noticed about a row. example_report.py turns most of these into warnings."""

    OVERLONG = auto()  # longer than data.max_tokens, and therefore cut or left out
    NOTHING_TO_TRAIN = auto()  # Left out: no token gets a loss.
    SAME_ANSWERS = auto()  # Left out: chosen and rejected have the same tokens.
    LOW_SCORE = auto()  # Left out by data.min_score.
    UNDESIRABLE = auto()  # Left out: its KTO label is false.
    UNFINISHED = auto()  # a run's sample that a length limit cut off
    LOST_THINKING = auto()  # The chat template omits the thinking of a trained turn.
    LOST_CALLS = auto()  # Left out: the chat template omits a tool call of a trained turn.
    UNKNOWN_ROLE = auto()  # A message's role is not in KNOWN_ROLES.
    PLAIN_TEXT = auto()  # No chat template was applied.
    PLAIN_PROMPT = auto()  # The same, in a row whose prompt could have been a user's message.
    HAS_TOOLS = auto()  # The row lists tool schemas.
    HAS_SCORE = auto()  # data.min_score is set, and the row's score reaches it.


class Example(NamedTuple):
    """A tokenized row."""

    answers: tuple[MaskedTokens, ...]  # Each begins with the prompt. There are none if the row is left out.
    findings: Finding
    uncut_length: int = 0  # of the longest context


class ExampleEncoder:
    """Applies the `data` settings to a supervised row: the instructions, the template and the limit."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: PreTrainedTokenizerBase,
        options: ExampleOptions,
        images: ImageProcessor | None = None,
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.options = options
        self.prompt_encoder = PromptEncoder(config, tokenizer, images=images)
        self.renderer = Renderer(self.prompt_encoder, options.stop_ids)
        self.transcripts = TranscriptEncoder(self.renderer)
        plain_config = replace(config, template="none", template_args={})
        self._plain_encoder = PromptEncoder(plain_config, tokenizer, images=images)
        self._image_processor = images

    def encode(self, row: ExampleRow) -> Example:
        example = self._tokenize(row)
        answers = example.answers
        findings = example.findings
        length = max(answer.context_length for answer in answers)
        if Finding.LOST_CALLS in findings:  # The model would learn to end its turn in place of calling.
            return Example((), findings, length)
        if length > self.options.max_tokens:
            findings |= Finding.OVERLONG
            has_images = any(answer.images for answer in answers)  # A cut could go through one.
            if self.config.overlong in ("drop", "error") or has_images:
                return Example((), findings, length)
            answers = self._cut(answers, length)

        if self.options.kind == "scored_pairs":
            answers = tuple(map(_scored_at_last_token, answers))
        answers = tuple(answer.without_untrained_end() for answer in answers)
        if not all(len(answer.ids) for answer in answers):
            return Example((), findings | Finding.NOTHING_TO_TRAIN, length)
        if len(answers) == 2 and answers[0].same_as(answers[1]):
            return Example((), findings | Finding.SAME_ANSWERS, length)
        return Example(answers, findings, length)

    def _tokenize(self, row: ExampleRow) -> Example:
        """Tokenizes a row at its full length: from stored ids, as a conversation, or as plain text."""
        if row.stored:
            check_tokenizer(row.stored, self.tokenizer, self.options.vocab_size)
            if self._image_processor and np.isin(row.stored.ids, self._image_processor.banned_ids).any():
                raise UserError(
                    "the row's ids have placeholders of images, but a tokenized row has no images."
                )
            findings = Finding.UNFINISHED if row.stored.is_unfinished else Finding(0)
            return Example((row.stored.masked_tokens(),), findings)
        if self._is_chat(row):
            return self._tokenize_chat(row)
        findings = Finding.PLAIN_TEXT
        if row.prompt and not row.has_implicit_prompt:
            findings |= Finding.PLAIN_PROMPT
        return Example(self._tokenize_plain(row), findings)

    def _is_chat(self, row: ExampleRow) -> bool:
        if not isinstance(row.prompt, str) or not isinstance(row.answers[0], str):
            return True
        if not row.prompt or row.has_implicit_prompt:  # Nothing says where a user's message would end.
            return False
        asks_for_template = self.config.template != "auto" or self.config.system or self.config.template_args
        return self.prompt_encoder.uses_chat_template and bool(row.is_chat or asks_for_template)

    def _tokenize_chat(self, row: ExampleRow) -> Example:
        if row.template_args:
            self.prompt_encoder.template.check_variables(row.template_args)
        self.prompt_encoder.refuse_templated_text(row.prompt)
        answers = [as_answer_messages(answer) for answer in row.answers]
        prompt = self._prompt_with_instructions(row, answers[0])
        findings = Finding.HAS_TOOLS if row.tools else Finding(0)
        if any(message["role"] not in KNOWN_ROLES for part in (prompt, *answers) for message in part):
            findings |= Finding.UNKNOWN_ROLE
        if not self.prompt_encoder.uses_chat_template:
            findings |= Finding.PLAIN_TEXT
        if self.options.kind == "scored_pairs":
            return Example(tuple(self._chat_for_scoring(prompt, answer, row) for answer in answers), findings)

        tokenized = []
        for answer in answers:
            messages = prompt + answer
            trained = _trained_turns(messages, first=len(prompt))
            transcript = self.transcripts.encode(messages, trained, row.tools, row.template_args)
            tokenized.append(transcript.tokens)
            if transcript.lost_thinking:
                findings |= Finding.LOST_THINKING
            if transcript.lost_calls:
                findings |= Finding.LOST_CALLS
        return Example(tuple(tokenized), findings)

    def _prompt_with_instructions(self, row: ExampleRow, answer: list[Message]) -> list[Message]:
        """Applies data.format. A system message comes from the messages, the row's column or data.system."""
        prompt = row.prompt
        if isinstance(prompt, str):
            prompt = as_messages(self.config.format.replace("{prompt}", prompt))
        system = row.system or self.config.system
        if system and not any(message["role"] == "system" for message in prompt + answer):
            return [{"role": "system", "content": system}, *prompt]
        return prompt

    def _chat_for_scoring(
        self, prompt: list[Message], answer: list[Message], row: ExampleRow
    ) -> MaskedTokens:
        """Returns what a reward model reads."""
        if not answer:
            return MaskedTokens.empty()
        if self.prompt_encoder.uses_chat_template:
            template = self.prompt_encoder.template
            text = render_for_scoring(template, prompt + answer, row.tools, row.template_args)
            if self._image_processor:
                return self._trained_from(self.prompt_encoder.encode([text])[0], 0, text)
            return MaskedTokens.trained_from(
                self.tokenizer.encode(text, add_special_tokens=False, verbose=False), 0
            )
        return self._plain_for_scoring(prompt + answer)

    def _plain_for_scoring(self, messages: list[Message]) -> MaskedTokens:
        text = plain_text_for_scoring(messages, self.tokenizer)
        if self._image_processor:
            return self._trained_from(
                self._plain_encoder.encode([self._image_processor.escape(text)])[0], 0, text
            )
        return MaskedTokens.trained_from(self.tokenizer.encode(text, verbose=False), 0)

    def _trained_from(self, ids: list[int], start: int, text: str) -> MaskedTokens:
        """`ids` are the tokens of `text`, which may have images."""
        images = self.prompt_encoder.locate_images(ids, text)
        return MaskedTokens.trained_from(ids, start).with_images(images)

    def _tokenize_plain(self, row: ExampleRow) -> tuple[MaskedTokens, ...]:
        encoder = self._plain_encoder
        prompt = str(row.prompt)
        if prompt and not row.has_implicit_prompt:
            if self.prompt_encoder.uses_chat_template:  # The row bypasses it, so `system` does not apply.
                prompt = encoder.render(encoder.add_instructions(prompt))
            else:
                prompt = encoder.render(self._prompt_with_instructions(row, answer=[]))
        answers = [str(answer) for answer in row.answers]
        if not all(answer.strip() for answer in answers):
            return (MaskedTokens.empty(),)
        if self.options.kind == "scored_pairs":
            conversations = [as_messages(prompt) + as_answer_messages(answer) for answer in answers]
            return tuple(map(self._plain_for_scoring, conversations))

        if self._image_processor:
            prompt = self._image_processor.escape(prompt)
            answers = list(map(self._image_processor.escape, answers))
        answers = [with_stop(answer, self.renderer) for answer in answers]
        [prompt_ids] = encoder.encode([prompt])
        if prompt and not row.has_implicit_prompt:  # The policy would read exactly the prompt's own tokens.
            whole_ids = [prompt_ids + encode_after(self.renderer, prompt, answer) for answer in answers]
        else:  # An implicit prompt may end in the middle of a word.
            whole_ids = encoder.encode([prompt + answer for answer in answers])
        prompt_length = min(common_prefix_length(prompt_ids, ids) for ids in whole_ids)
        return tuple(
            self._trained_from(ids, prompt_length, prompt + answer)
            for ids, answer in zip(whole_ids, answers, strict=True)
        )

    def _cut(self, answers: tuple[MaskedTokens, ...], length: int) -> tuple[MaskedTokens, ...]:
        """Removes the same positions from each answer, so that a pair still has one prompt."""
        limit = self.options.max_tokens
        start = {"cut_left": 0, "cut_middle": limit // 2, "cut_right": limit}[self.config.overlong]
        if answers[0].ids[:1].tolist() == [self.tokenizer.bos_token_id]:
            start = max(start, 1)
        return tuple(answer.without_positions(start, start + length - limit) for answer in answers)


def _trained_turns(messages: list[Message], first: int) -> list[int]:
    """Returns the indices of the assistant's turns from `first` on.

    A greeting before anyone has asked answers nothing. OpenAI's `"weight": 0` also leaves a turn untrained.
    """
    turns = []
    has_question = False
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            # A system message counts as the question only if it and the answer are the whole conversation.
            is_only_prompt = index == 0 and len(messages) == 2
            has_question |= message["role"] != "system" or is_only_prompt
        elif index >= first and has_question and message.get("weight", 1):
            turns.append(index)
    return turns


def _scored_at_last_token(tokens: MaskedTokens) -> MaskedTokens:
    """Marks the last token, at which a reward model scores. A text of one token has nothing to train."""
    loss_mask = np.zeros(len(tokens.ids), bool)
    if len(tokens.ids) > 1:
        loss_mask[-1] = True
    return tokens._replace(loss_mask=loss_mask)
