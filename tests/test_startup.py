"""What start-up remembers or skips in order to be quick must never change a result."""

import shutil

from transformers import AutoConfig

from shardline.weights.building import model_config


def test_a_models_config_is_read_again_once_it_has_changed_and_callers_get_their_own(tiny, tmp_path):
    folder = str(shutil.copytree(tiny(), tmp_path / "model"))
    model_config(folder).rope_parameters["rope_theta"] = 7.0
    assert model_config(folder).to_dict() == AutoConfig.from_pretrained(folder).to_dict()

    AutoConfig.from_pretrained(folder, hidden_size=64).save_pretrained(folder)
    assert model_config(folder).hidden_size == 64
