"""The packages of the source, and the direction in which they import."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/shardline"
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if not path.name.startswith("__")
}
# These modules of compat/ adapt one package each, and count as part of it.
ADAPTED_PACKAGES = {
    "compat.checkpoints": "checkpoint",
    "compat.verl_config": "config",
    "compat.verl_modules": "reward",
    "compat.verl_tools": "agent",
}


def imports(tree):
    """Every name that a module imports, inside its functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def package_of(module):
    parts = module.split(".")
    return ADAPTED_PACKAGES.get(".".join(parts[:2]), parts[0])


OUR_IMPORTS = {
    module: {name.removeprefix("shardline.") for name in imports(tree) if name.startswith("shardline.")}
    & TREES.keys()
    for module, tree in TREES.items()
}


def test_a_package_imports_only_from_those_below_it_in_the_manuals_table():
    manual = (ROOT / "docs/architecture.md").read_text()
    table = manual.partition("| Package |")[2].partition("\n\n")[0]
    first_column = re.findall(r"(?m)^\| (`.*?) \|", table)
    order = re.findall(r"`(\w+)(?:/|\.py)`", " ".join(first_column))
    assert sorted(order) == sorted({module.split(".")[0] for module in TREES})
    upward = [
        (module, imported)
        for module in TREES
        for imported in OUR_IMPORTS[module]
        if order.index(package_of(module)) > order.index(package_of(imported))
    ]
    assert not upward


def test_no_files_import_each_other_in_a_circle():
    assert len(list(TopologicalSorter(OUR_IMPORTS).static_order())) == len(TREES)


def test_algorithm_imports_only_torch_the_standard_library_and_itself():
    for module, tree in TREES.items():
        if module.startswith("algorithm."):
            foreign = [name for name in imports(tree) if not name.startswith("shardline.algorithm")]
            assert {name.split(".")[0] for name in foreign} <= {"torch", *sys.stdlib_module_names}, module


def test_the_source_has_no_global_statement_and_imports_no_test_library():
    for module, tree in TREES.items():
        assert not {name.split(".")[0] for name in imports(tree)} & {"unittest", "pytest"}, module
        assert not any(isinstance(node, ast.Global) for node in ast.walk(tree)), module
