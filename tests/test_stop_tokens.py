"""The start-up warning about a teacher or a reference model that stops on other tokens than the actor."""

import logging
import shutil

import pytest
from transformers import GenerationConfig

from shardline.config.load import from_dict
from shardline.model.probe.checks import check_models
from support.tiny import TOKENS, tiny_tokenizer


@pytest.fixture
def startup_warnings(caplog, monkeypatch):
    """Returns a function that checks the models of a config, and returns the warnings that this logs."""
    logger = logging.getLogger("shardline")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)

    def check(settings):
        caplog.clear()
        check_models(from_dict(settings))
        return caplog.messages

    return check


def model_that_stops_on(tiny, folder, stop_ids):
    """Saves a model whose tokenizer and config declare the first id, and whose generation config has all."""
    shutil.copytree(tiny(eos_token_id=stop_ids[0]), folder)
    tiny_tokenizer(eos_token=TOKENS[stop_ids[0]]).save_pretrained(folder)
    GenerationConfig(eos_token_id=stop_ids).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("key", ["teacher.path", "kl.reference"])
@pytest.mark.parametrize("other_stop_ids", [[40], [1, 40]])
def test_a_stop_token_that_the_actor_lacks_gives_a_warning(
    tiny, tmp_path, startup_warnings, key, other_stop_ids
):
    actor = model_that_stops_on(tiny, tmp_path / "actor", [1])
    other = model_that_stops_on(tiny, tmp_path / "other", other_stop_ids)
    settings = {"model.path": actor, key: other}
    [warning] = startup_warnings(settings)
    assert f"{key}={other} stops on id 40 ('.'), but the actor stops only on id 1 ('<s>')" in warning
    assert "never to stop" in warning and "Add [40] to eos_token_id" in warning

    GenerationConfig(eos_token_id=[1, 40]).save_pretrained(actor)
    assert startup_warnings(settings) == [], "the remedy that the warning names must work"


def test_a_teacher_without_a_tokenizer_is_judged_by_its_configs(tiny, tmp_path, startup_warnings):
    teacher = shutil.copytree(
        tiny(eos_token_id=60), tmp_path / "teacher", ignore=shutil.ignore_patterns("tokenizer*")
    )
    [warning] = startup_warnings({"model.path": tiny(), "teacher.path": str(teacher)})
    assert "stops on id 60, but the actor stops only on id 2 ('</s>')" in warning


def test_the_stop_tokens_of_a_critic_do_not_matter(tiny, tmp_path, startup_warnings):
    critic = model_that_stops_on(tiny, tmp_path / "critic", [40])
    assert startup_warnings({"model.path": tiny(), "critic.path": critic}) == []


def test_configs_without_tokenizers_can_still_be_checked_for_a_plan(tiny, tmp_path, startup_warnings):
    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    assert startup_warnings({"model.path": str(folder), "teacher.path": str(folder)}) == []
