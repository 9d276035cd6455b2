"""Loads a user's function from `file.py:name` or `module:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from shardline.errors import UserError

NO_VERL = (
    "\nOnly verl's scorers for maths and questions, and its tool classes, work without verl. Install it, or "
    "use a built-in reward: gsm8k, math, dapo, numina, qa or auto."
)


def load_function(spec: str) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UserError(f"{spec!r} does not name a function: write file.py:name or module:name.")
    module = load_module(source, spec)
    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{source} has no function {name!r}. It has: {', '.join(defined) or 'none'}.")
    return function


def load_module(source: str, spec: str) -> ModuleType:
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise UserError(f"Cannot load {spec}: there is no file {Path(source).expanduser().absolute()}.")
    try:
        return _run_file(source) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        hint = NO_VERL * (isinstance(error, ImportError) and str(error.name).partition(".")[0] == "verl")
        raise UserError(
            f"Cannot load {spec}: importing {source} failed.\n{user_traceback(error)}{hint}"
        ) from error


def _run_file(source: str) -> ModuleType:
    """Once per process, and under its own name if that is free, so that a spawned process can import it."""
    path = Path(source).expanduser().resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours; last, so that it hides nothing
    importlib.invalidate_caches()
    name = f"shardline_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    with suppress(ImportError, ValueError):
        if path.stem.isidentifier() and getattr(importlib.util.find_spec(path.stem), "origin", "") == str(
            path
        ):
            name = path.stem
    if name not in sys.modules:
        found = importlib.util.spec_from_file_location(name, path)
        assert found and found.loader
        sys.modules[name] = importlib.util.module_from_spec(found)  # dataclasses and pickle look here
        try:
            found.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def user_traceback(error: BaseException) -> str:
    """Without our frames and importlib's."""
    report, ours = traceback.TracebackException.from_exception(error), str(Path(__file__).parent)
    report.stack[:] = [
        f for f in report.stack if not (f.filename.startswith(ours) or "importlib" in f.filename)
    ]
    return "".join(report.format()).rstrip()


def source_digests(functions: Iterable[Any]) -> dict[str, str]:
    """Of the users' files that define these functions, by the files' names."""
    digests = {}
    for function in functions:
        function = getattr(function, "func", function)
        with suppress(TypeError, OSError):
            file = Path(
                inspect.getfile(
                    function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
                )
            )
            if not file.is_relative_to(Path(__file__).parent):
                digests[file.name] = hashlib.sha256(file.read_bytes()).hexdigest()
    return digests
