"""Users' functions load from files and modules, and mistakes in naming them are explained."""

import json
import sys

import pytest

from shardline.errors import UserError
from shardline.plugins import load_function


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_module():
    assert load_function("json:dumps") is json.dumps


def test_a_file_runs_once_imports_its_neighbours_and_hides_no_package(tmp_path):
    (tmp_path / "plugin_neighbour.py").write_text("NUMBER = 7\n")
    (tmp_path / "json.py").write_text(
        "import json, plugin_neighbour\ndef f(): return json.dumps(plugin_neighbour.NUMBER)"
    )
    function = load_function(f"{tmp_path}/json.py:f")
    assert function() == "7"
    assert load_function(f"{tmp_path}/./json.py:f") is function


@pytest.mark.parametrize(
    ("code", "spec", "message"),
    [
        ("", "{}", "write file.py:name"),
        ("", "{}x.py:f", "there is no file"),
        ("", "no_such_module:f", "No module named 'no_such_module'"),
        ("def score(): ...", "{}:f", "no function 'f'. It has: score"),
        ("f = 3", "{}:f", "no function 'f'"),
        ("\n1 / 0", "{}:f", r'(?s)mine.py", line 2.*ZeroDivisionError'),
        ("def f(:", "{}:f", "SyntaxError"),
    ],
)
def test_mistakes_are_named(tmp_path, code, spec, message):
    (tmp_path / "mine.py").write_text(code)
    for _ in range(2):  # a failed file must not be remembered as loaded
        with pytest.raises(UserError, match=message):
            load_function(spec.format(tmp_path / "mine.py"))
