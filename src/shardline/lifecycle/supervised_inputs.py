"""Reads the rows of a supervised run, before any model loads."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects
from shardline.data.batch import Batch
from shardline.data.example_encoder import ExampleOptions, Finding
from shardline.data.example_loading import ReadRows, read_rows
from shardline.data.example_rows import ExampleKind
from shardline.data.examples import ExampleSet, tokenize_examples
from shardline.data.image_setup import VisionSwitch
from shardline.data.scored_samples import scored_at_last_token
from shardline.data.sources import ReadOptions
from shardline.errors import UserError
from shardline.lifecycle.startup import with_steps_for_data_passes
from shardline.parallel.mesh import Mesh
from shardline.rendering import scoring
from shardline.rendering.tokenizer import load_tokenizer, stop_ids
from shardline.weights.building import model_config

KIND_BY_METHOD: dict[str, ExampleKind] = {"sft": "sft", "dpo": "pairs", "reward_model": "scored_pairs"}


class SupervisedInputs:
    """The tokenizer and the data of SFT, DPO or a reward model.

    The argument `config` must be the result of `check_models`. Without `training`, only `data.validation` is
    read.

    Attributes:
        config: That config with what the data decides: `model.vision`, and the steps of `train.data_passes`.
        images: The images of the rows, or None if vision is off.
    """

    def __init__(self, config: Config, mesh: Mesh, user_objects: UserObjects, training: bool) -> None:
        if user_objects.rewards or user_objects.tools or user_objects.environment:
            raise UserError(
                f"train.method={config.train.method} samples nothing, so it takes no reward, tools or "
                "environment."
            )
        self.tokenizer = load_tokenizer(config.model.path, config.data.template)
        vision = VisionSwitch(config, self.tokenizer)
        self._text_config = model_config(config.model.path).get_text_config()
        self._stop_ids = stop_ids(config.model.path, self.tokenizer)
        options = ExampleOptions(
            KIND_BY_METHOD[config.train.method],
            config.data.max_tokens or sys.maxsize,
            self._stop_ids,
            config.data.min_score,
            getattr(self._text_config, "vocab_size", None),
        )

        def read(names: Sequence[str]) -> ReadRows | None:
            reading = ReadOptions(user_objects.rows)
            rows = read_rows(names, config.data, options, mesh, reading, vision.is_allowed)
            if rows and rows.images:
                vision.turn_on()
            return rows

        # Images in either set change the chat template, so both are read before any row is tokenized.
        train_rows = read(config.data.train if training else ())
        validation_rows = read(config.data.validation)
        self.images = vision.store
        self.config = config = vision.config
        self.train = tokenize_examples(train_rows, config.data, self.tokenizer, options, self.images)
        self.validation = tokenize_examples(
            validation_rows, config.data, self.tokenizer, options, self.images
        )
        if training and config.data.min_score is not None and not self.train.share_with(Finding.HAS_SCORE):
            raise UserError("data.min_score is set, but no row of data.train has a score that reaches it.")
        if training:
            self.config = with_steps_for_data_passes(config, len(self.train))

    def batch(self, examples: ExampleSet, indices: Sequence[int], first_position: int = 0) -> Batch:
        """Returns one group for each index. The groups are numbered from `first_position`."""
        batch = examples.batch(indices, first_position)
        if examples.kind == "scored_pairs":
            batch.samples = [scored_at_last_token(sample, self._pad_token_id) for sample in batch.samples]
        return batch

    @property
    def _pad_token_id(self) -> int | None:
        """The exported reward model's padding token. As in TRL, it is the EOS token if there is none."""
        candidates = (
            self.tokenizer.pad_token_id,
            getattr(self._text_config, "pad_token_id", None),
            self.tokenizer.eos_token_id,
        )
        return next((token_id for token_id in candidates if token_id is not None), None)

    def config_for_plan(self) -> Config:
        """Returns the config with `data.max_tokens` set to the longest row, which the memory must hold."""
        longest = max(self.train.max_sample_tokens, self.validation.max_sample_tokens)
        return replace(self.config, data=replace(self.config.data, max_tokens=longest))

    def file_changes(self) -> dict[str, dict[str, Any]]:
        """Returns the keys that an export must set in the model's JSON files, by file name.

        With them, the exported model is used as it was trained.
        """
        if self.train.kind == "scored_pairs":
            changes = {"pad_token_id": self._pad_token_id, scoring.CONFIG_KEY: self.train.scoring_format}
            return {"config.json": changes}
        if self.train.undeclared_stop_id is not None:
            # A base model has learnt to end a turn with a token that its own config does not stop on.
            all_stop_ids = [*self._stop_ids, self.train.undeclared_stop_id]
            return {"generation_config.json": {"eos_token_id": all_stop_ids}}
        return {}
