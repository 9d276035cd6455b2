"""The data and the rule of the recipe chain. tests/extra/test_recipe_chain.py runs its stages."""

import json
import runpy

import pytest

from shardline.config.load import RECIPES, load_config
from shardline.errors import UserError
from shardline.model.probe.checks import check_models

SHOP = RECIPES / "shop"
good_reply = runpy.run_path(str(SHOP / "rule.py"))["good_reply"]


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_files_are_what_the_generator_writes(tmp_path):
    runpy.run_path(str(SHOP / "write_data.py"))["write_data"](tmp_path)
    written = {path.name: read_rows(path) for path in tmp_path.iterdir()}
    assert written == {path.name: read_rows(path) for path in SHOP.glob("*.jsonl")}


def test_no_complaint_occurs_twice_in_any_of_the_files():
    rows = [row for path in SHOP.glob("*.jsonl") for row in read_rows(path)]
    complaints = [(row.get("prompt") or row["messages"])[0]["content"] for row in rows]
    assert len(set(complaints)) == len(complaints) > 900


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs_held_out.jsonl"])
def test_the_rule_finds_an_offer_in_every_chosen_reply_and_in_no_rejected_one(name):
    anyone = {"name": "", "item": ""}
    for row in read_rows(SHOP / name):
        assert good_reply(row["chosen"][0]["content"], anyone)["offer"]
        assert not good_reply(row["rejected"][0]["content"], anyone)["offer"]


@pytest.mark.parametrize(
    ("reply", "is_good"),
    [
        (" Dear Ruth, sorry about your kettle. We will replace it.", True),
        (" Dear Anna, sorry about your kettle. We will replace it.", False),
        (" Dear Ruth, sorry about your lamp. We will replace it.", False),
        (" Dear Ruth, sorry about your kettle. We won't replace it.", False),
        (" Dear Ruth, sorry about your kettle.", False),
    ],
)
def test_a_good_reply_has_the_name_the_item_and_an_offer(reply, is_good):
    assert good_reply(reply, {"name": "Ruth", "item": "kettle"})["acc"] == is_good


def test_a_stage_that_runs_too_early_names_the_missing_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"no model folder /.*/runs/sft/model\. If another run writes it"):
        check_models(load_config("reward_model.yaml"))
