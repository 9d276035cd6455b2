"""What start-up remembers or skips in order to be quick must never change a result."""

import gc
import shutil
import sys

from transformers import AutoConfig

from shardline.runtime.imports import importing_torch
from shardline.weights.building import model_config
from support.ranks import on_ranks


def test_a_models_config_is_read_again_once_it_has_changed_and_callers_get_their_own(tiny, tmp_path):
    folder = str(shutil.copytree(tiny(), tmp_path / "model"))
    model_config(folder).rope_parameters["rope_theta"] = 7.0
    assert model_config(folder).to_dict() == AutoConfig.from_pretrained(folder).to_dict()

    AutoConfig.from_pretrained(folder, hidden_size=64).save_pretrained(folder)
    assert model_config(folder).hidden_size == 64


def collector_during_and_after_the_block(has_torch):
    if not has_torch:
        del sys.modules["torch"]
    gc.unfreeze()
    with importing_torch():
        was_enabled = gc.isenabled()
    return was_enabled, gc.isenabled(), gc.get_freeze_count() > 0


def test_only_a_first_import_of_torch_is_hidden_from_the_garbage_collector():
    assert on_ranks(1, collector_during_and_after_the_block, False) == [(False, True, True)]
    assert on_ranks(1, collector_during_and_after_the_block, True) == [(True, True, False)]
