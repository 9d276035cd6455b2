"""A sequence classifier as a reward. It reads text, through its own tokenizer and chat template."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from shardline.data.samples import Sample
from shardline.errors import StepFailed, UserError
from shardline.model.classifier import Classifier
from shardline.rendering.scoring import ScoringFormat, plain_text_for_scoring, render_for_scoring
from shardline.rendering.template import ChatTemplate, TemplateRefusal
from shardline.rendering.tokenizer import load_tokenizer
from shardline.reward.interface import Groups, Score
from shardline.runtime.agreement import run_on_all_ranks


class ModelInput(NamedTuple):
    ids: list[int]
    truncated: bool


class ModelReward:
    """The `Reward` of reward.model. All ranks score together, because the model is sharded over them."""

    name = "model"
    weight = 1.0

    def __init__(self, model: Classifier, policy_tokenizer: PreTrainedTokenizerBase) -> None:
        self.model = model
        self.policy_tokenizer = policy_tokenizer
        self.policy_uses_chat = model.settings.template != "none" and bool(policy_tokenizer.chat_template)

        self.tokenizer = load_tokenizer(model.path)
        self.tokenizer.truncation_side = "left"  # the response matters most
        self.format = ScoringFormat.from_config(model.hf_config)
        self.template: ChatTemplate | None = None
        if self.tokenizer.chat_template and not self.format.plain_text:
            self.template = ChatTemplate(self.tokenizer, self.format.template_args)
        max_positions = getattr(model.hf_config.get_text_config(), "max_position_embeddings", None)
        self.max_tokens = int(min(self.tokenizer.model_max_length, max_positions or 2**31))

    def offer(self, group: Sequence[Sample]) -> None:
        """Does nothing: the model needs all ranks, so no group can be scored early."""

    def start(self, groups: Groups) -> Callable[[], list[Score]]:
        return partial(self._score, list(chain(*groups)))

    def _score(self, samples: list[Sample]) -> list[Score]:
        inputs = self._encode_on_all_ranks(samples)
        values = self.model.score([model_input.ids for model_input in inputs]).tolist()
        scores = []
        for sample, model_input, value in zip(samples, inputs, values, strict=True):
            if not math.isfinite(value):
                raise StepFailed(
                    f"The reward model {self.model.path} scored {sample} as {value}. "
                    "Check its weights, or try model.dtype=float32."
                )
            scores.append(Score(value, {"model_input_cut": float(model_input.truncated)}))
        return scores

    def _encode_on_all_ranks(self, samples: list[Sample]) -> list[ModelInput]:
        """The ranks take the samples in turn, and each gets all results back."""
        mesh = self.model.mesh
        local_samples = samples[mesh.rank :: mesh.size]
        try:
            inputs_by_rank = run_on_all_ranks(lambda: [self._encode(sample) for sample in local_samples])
        except UserError as error:
            raise StepFailed(error) from None
        return [inputs_by_rank[index % mesh.size][index // mesh.size] for index in range(len(samples))]

    def _encode(self, sample: Sample) -> ModelInput:
        text = self._render(sample)
        add_special_tokens = self.template is None  # a chat template writes its own
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        if len(ids) <= self.max_tokens:
            return ModelInput(ids, truncated=False)
        ids = self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens, truncation=True, max_length=self.max_tokens
        )
        return ModelInput(ids, truncated=True)

    def _render(self, sample: Sample) -> str:
        response = str(self.policy_tokenizer.decode(sample.visible_ids, skip_special_tokens=True))
        messages = sample.conversation(response)
        if self.format.plain_text:
            return plain_text_for_scoring(messages, self.tokenizer)
        if self.template:
            tools = sample.prompt.tools if self.format.tools else None
            try:
                return render_for_scoring(self.template, messages, tools)
            except TemplateRefusal as error:
                raise UserError(f"reward.model cannot read row {sample.prompt.row}: {error}") from None
        if not self.policy_uses_chat:  # the response continues the prompt
            return sample.prompt.text + response
        return "\n\n".join(message["content"] or "" for message in messages)
