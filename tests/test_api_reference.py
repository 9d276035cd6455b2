"""docs/api.md is up to date, and has every public name."""

import inspect
import re
import runpy
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

import shardline
from shardline import algorithm
from support.ranks import on_ranks
from support.runs import tiny_config

DOCS = Path(__file__).parents[1] / "docs"
WRITER = runpy.run_path(str(DOCS / "write_api.py"))
TEXT = (DOCS / "api.md").read_text(encoding="utf-8")
ENTRIES = set(re.findall(r"^(?:#+ |\| )?`([\w.]+)`", TEXT, re.MULTILINE))


def public_members(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_the_page_is_up_to_date():
    assert WRITER["page_text"]() == TEXT, "run python docs/write_api.py"


def test_the_package_and_the_algorithms_are_complete():
    names = {f"shardline.{name}" for name in shardline.__all__ if name != "__version__"}
    for found in iter_modules(algorithm.__path__):
        module = import_module(f"shardline.algorithm.{found.name}")
        for name in public_members(module):
            member = getattr(module, name)
            if name.isupper() or (inspect.isfunction(member) and member.__module__ == module.__name__):
                names.add(f"{found.name}.{name}")
    assert {"shardline.train", "losses.ppo"} <= names
    assert names - ENTRIES == {"supervised.F"}  # This one is torch.nn.functional.


def members_of_live_objects(config):
    with shardline.Run(config) as run:
        for _ in run.steps():
            shardline.reshard(run.actor, run.engine)
            batch = run.rollout()
            run.engine.sleep()
    objects = {"run": run, "batch": batch, "result": run.result}
    for name in ("actor", "critic", "reference", "teacher", "engine", "advantage"):
        objects[name] = getattr(run, name)
    return {name: public_members(value) for name, value in objects.items()}


def test_the_objects_of_a_real_run_are_complete(tiny, tmp_path):
    """The page is written from the source's text, which could miss an attribute that is set at run time."""
    config = tiny_config(tiny(), tmp_path, {"train.steps": 1, "teacher.path": tiny()})
    [members] = on_ranks(1, members_of_live_objects, config)
    for variable, names in members.items():
        assert names, variable
        owners = [variable, variable.title()]
        if variable in ("actor", "critic", "reference"):
            owners.append("model")
        for name in names - WRITER["INTERNAL_MEMBERS"]:
            assert any(f"{owner}.{name}" in ENTRIES for owner in owners), f"{variable}.{name}"


def test_a_public_name_without_a_description_is_refused():
    section = WRITER["ClassSection"]("Undocumented", Undocumented, "thing")
    with pytest.raises(ValueError, match=r"thing\.size is public"):
        WRITER["class_entry"](3, section)


class Undocumented:
    """This class has a docstring, but its attribute has no comment."""

    size: int
