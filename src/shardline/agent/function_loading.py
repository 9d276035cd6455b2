"""Imports an agent function, and finds out whether it takes a client or builds its own.

The two kinds must be imported under different environment variables, because a module may create clients as
it is imported. So the function's parameters are read from its source where that is possible.

A `spec` is the value of `agent.function`: `path/to/file.py:name` or `package.module:name`.
"""

import ast
import importlib.util
import inspect
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from shardline.errors import UserError
from shardline.plugins import load_function

CLIENT = "client"  # The name of the parameter that gets the client.
PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
NEVER_IMPORTED_TWICE = {"__main__", "__mp_main__", "shardline", *sys.stdlib_module_names}


class Parameters(NamedTuple):
    names: list[str]
    first_positional: str | None


def takes_client(spec: str, columns: Collection[str]) -> bool:
    """Whether the function names `client`, or has a first parameter that no column of the data fills."""
    parameters = _parameters_in_source(spec)
    if parameters is None:
        try:
            parameters = _parameters_after_import(spec)
        except UserError:
            return False  # The import may need a key. If it has another fault, the next import reports it.
    if CLIENT in parameters.names:
        return True
    return parameters.first_positional is not None and parameters.first_positional not in columns


@contextmanager
def fresh_user_modules(spec: str, agent_modules: dict[str, ModuleType] | None = None) -> Iterator[None]:
    """Has the agent's file and the modules beside it imported anew, and restores the old ones afterwards.

    A reward function or an earlier run may have imported them already, with clients that point elsewhere.
    `agent_modules` keeps the new modules from one use of this block to the next.
    """
    folder = _user_folder(spec)
    hidden = _modules_in(folder)
    for name in hidden:
        del sys.modules[name]
    agent_modules = {} if agent_modules is None else agent_modules
    sys.modules.update(agent_modules)
    try:
        yield
    finally:
        for name in _modules_in(folder):
            agent_modules[name] = sys.modules.pop(name)
        sys.modules.update(hidden)


def _source_file(spec: str) -> Path | None:
    """Finds the function's file without importing it or its packages."""
    source = spec.rpartition(":")[0]
    if source.endswith(".py"):
        return Path(source).expanduser().resolve()
    top_name, *inner_names = source.split(".")
    with suppress(ImportError, ValueError):
        found = importlib.util.find_spec(top_name)
        if found and not found.submodule_search_locations:
            return Path(found.origin).resolve() if found.origin else None
        package_folders = found.submodule_search_locations if found else None
        for package_folder in package_folders or []:
            path = Path(package_folder, *inner_names).resolve()
            for candidate in (path / "__init__.py", path.with_suffix(".py")):
                if candidate.is_file():
                    return candidate
    return None


def _parameters_in_source(spec: str) -> Parameters | None:
    """Returns None unless the function is a plain `def`. A decorator, for one, may change its parameters."""
    path = _source_file(spec)
    if path is None:
        return None
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return None
    name = spec.rpartition(":")[2]
    for statement in reversed(statements):
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and statement.name == name:
            if statement.decorator_list:
                return None
            arguments = statement.args
            positional = [*arguments.posonlyargs, *arguments.args, *filter(None, [arguments.vararg])]
            names = [argument.arg for argument in positional + arguments.kwonlyargs]
            return Parameters(names, names[0] if positional else None)
    return None


def _parameters_after_import(spec: str) -> Parameters:
    parameters = inspect.signature(load_function(spec)).parameters
    positional = [name for name, parameter in parameters.items() if parameter.kind < parameter.KEYWORD_ONLY]
    return Parameters(list(parameters), positional[0] if positional else None)


def _user_folder(spec: str) -> Path | None:
    """Returns the agent's top-level package, or else its file's folder, or in site-packages only its file."""
    path = _source_file(spec)
    if path is None:
        return None
    if path.parent.name in PACKAGE_FOLDERS:
        return path  # Its neighbours are other people's libraries.
    folder = path.parent
    while (folder.parent / "__init__.py").is_file():
        folder = folder.parent
    return folder


def _modules_in(folder: Path | None) -> dict[str, ModuleType]:
    """Returns the modules from a folder, except for the script, shardline and installed packages."""
    if folder is None:
        return {}
    modules = {}
    for name, module in list(sys.modules.items()):
        file = inspect.getattr_static(module, "__file__", None)  # `getattr` could make a lazy module import.
        if not isinstance(file, str) or not file.endswith(".py"):
            continue
        if name.partition(".")[0] in NEVER_IMPORTED_TWICE:
            continue
        path = _real_folder(os.path.dirname(file)) / os.path.basename(file)
        if path.is_relative_to(folder) and PACKAGE_FOLDERS.isdisjoint(path.relative_to(folder).parts):
            modules[name] = module
    return modules


@cache
def _real_folder(folder: str) -> Path:
    """Resolves links once per folder, because a rank has thousands of modules."""
    return Path(folder).resolve()
