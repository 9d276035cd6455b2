"""Private names of torch and transformers stay in one file, and their absence is explained."""

import ast
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from torch import nn

from shardline.compat import private_api
from shardline.errors import UserError

ROOT = Path(__file__).parents[1]
SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py")}
STANDARD_LIBRARY = {
    "_exit",
    "_current_frames",
    "_getframe",
    "_replace",
    "_asdict",
    "_fields",
    "_field_defaults",
}
OUR_OWN = {"_for_built_in_loop", "_copy_errors"}  # These are hidden from users, on objects that users get.


def private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(tree):
    """Returns the private names that a file uses but does not define."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if own else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            used.update(part for path in paths for part in path.split("."))
    return set(filter(private, used - defined)) - STANDARD_LIBRARY - OUR_OWN


def test_only_one_file_uses_private_names():
    assert {path.name for path, tree in SOURCES.items() if foreign_private_names(tree)} == {"private_api.py"}


def test_a_name_that_has_gone_is_named_with_the_versions_that_have_it(monkeypatch):
    monkeypatch.delattr(nn.Module, "_apply")
    with pytest.raises(UserError, match=r"needs Linear\._apply, which torch .* lack\. It runs with torch 2"):
        private_api.replace_tensors(nn.Linear(1, 1), lambda tensor: tensor)
    assert private_api.collectives_started(object()) is None


def test_the_message_names_the_versions_that_the_package_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = {
        requirement.name: requirement for requirement in map(Requirement, project["dependencies"])
    }
    for name in ("torch", "transformers"):
        low, high = sorted(Version(bound.version) for bound in requirements[name].specifier)
        assert f"{name} {low} to {high.major}.{high.minor - 1}" in private_api.TESTED
