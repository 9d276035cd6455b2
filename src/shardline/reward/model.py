"""A sequence classifier as a reward. It reads text, through its own tokenizer and template."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jinja2

from shardline.data.batch import Sample
from shardline.errors import StepFailed, UserError
from shardline.model.classifier import Classifier
from shardline.rendering.tokenizer import load_tokenizer
from shardline.reward.interface import Groups, Score
from shardline.runtime.agreement import run_on_all_ranks


class ModelReward:
    name, weight = "model", 1.0

    def __init__(self, model: Classifier, policy_tokenizer: Any) -> None:
        self.model, self.policy_tokenizer = model, policy_tokenizer
        self.policy_chats = model.config.data.template != "none" and bool(policy_tokenizer.chat_template)
        self.tokenizer = load_tokenizer(model.path)
        self.tokenizer.truncation_side = "left"  # the response matters most
        positions = getattr(model.hf_config.get_text_config(), "max_position_embeddings", None)
        self.limit = int(min(self.tokenizer.model_max_length, positions or 2**31))

    def offer(self, group: Sequence[Sample]) -> None:
        """The model takes all ranks, so nothing can run ahead."""

    def start(self, groups: Groups) -> Callable[[], list[Score]]:
        return partial(self._score, list(chain(*groups)))

    def _score(self, samples: list[Sample]) -> list[Score]:
        mesh, decode = self.model.mesh, partial(self.policy_tokenizer.decode, skip_special_tokens=True)
        try:
            shares = run_on_all_ranks(
                lambda: [self._read(s, decode(s.visible_ids)) for s in samples[mesh.rank :: mesh.size]]
            )
        except UserError as error:
            raise StepFailed(error) from None
        inputs = [shares[i % mesh.size][i // mesh.size] for i in range(len(samples))]
        scores = self.model.score([ids for ids, _ in inputs]).tolist()
        for sample, score in zip(samples, scores, strict=True):
            if not math.isfinite(score):
                raise StepFailed(
                    f"The reward model {self.model.path} scored {sample} as {score}. "
                    "Check its weights, or try model.dtype=float32."
                )
        return [Score(x, {"model_input_cut": float(cut)}) for x, (_, cut) in zip(scores, inputs, strict=True)]

    def _text(self, sample: Sample, response: str) -> str:
        prompt, messages = sample.prompt, sample.conversation(response)
        if self.tokenizer.chat_template:
            try:
                return str(self.tokenizer.apply_chat_template(messages, tokenize=False))
            except jinja2.TemplateError as error:
                raise UserError(
                    f"The chat template of reward.model refuses row {prompt.row}: {error}"
                ) from None
        if not self.policy_chats:  # the response continues the prompt
            return prompt.text + response
        return "\n\n".join(message["content"] or "" for message in messages)

    def _read(self, sample: Sample, response: str) -> tuple[list[int], bool]:
        """The ids, and whether they had to be cut. A template writes its own special tokens."""
        special = not self.tokenizer.chat_template
        encode = partial(self.tokenizer.encode, self._text(sample, response), add_special_tokens=special)
        ids = encode(verbose=False)
        return (
            (ids, False) if len(ids) <= self.limit else (encode(truncation=True, max_length=self.limit), True)
        )
