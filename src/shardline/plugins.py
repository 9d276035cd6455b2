"""Loads a user's function, which a setting names as `file.py:name` or `module:name`."""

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
from weakref import WeakKeyDictionary

from shardline.errors import UserError

_PACKAGE_DIR = Path(__file__).parent
_IMPORTED_CODE: WeakKeyDictionary[ModuleType, bytes] = WeakKeyDictionary()
_MISSING_VERL_HINT = (
    "Only verl's scorers for maths and questions, and its tool classes, work without verl. Install it, or "
    "use a built-in reward: gsm8k, math, dapo, numina, qa or auto."
)


def load_function(spec: str) -> Callable[..., Any]:
    """Returns the function, or other callable, that `spec` names."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UserError(f"{spec!r} does not name a function: write file.py:name or module:name.")
    module = load_module(source, spec)
    function = getattr(module, name, None)
    if not callable(function):
        function_names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{source} has no function {name!r}. It has: {', '.join(function_names) or 'none'}.")
    return function


def load_module(source: str, spec: str) -> ModuleType:
    """Imports `source`, which is the path of a .py file or the name of a module. Errors quote `spec`."""
    is_file = source.endswith(".py")
    if is_file:
        path = Path(source).expanduser()
        if not path.is_file():
            raise UserError(f"Cannot load {spec}: there is no file {path.absolute()}.")
    try:
        return _import_file(source) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        message = f"Cannot load {spec}: importing {source} failed.\n{user_traceback(error)}"
        if isinstance(error, ImportError) and str(error.name).partition(".")[0] == "verl":
            message += f"\n{_MISSING_VERL_HINT}"
        raise UserError(message) from error


def _import_file(source: str) -> ModuleType:
    """Imports a file. It runs only once in a process, however its path is spelled, unless it is edited.

    A notebook's process outlives its runs, and the next run must not use the old version of a reward.
    """
    path = Path(source).expanduser().resolve()
    # The file may import its neighbours. Its folder goes last, so that it hides no installed package.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()

    name = _module_name(path)
    code = path.read_bytes()
    if name not in sys.modules or _IMPORTED_CODE.setdefault(sys.modules[name], code) != code:
        module_spec = importlib.util.spec_from_file_location(name, path)
        assert module_spec
        module = importlib.util.module_from_spec(module_spec)
        sys.modules[name] = module  # dataclasses and pickle look the module up here.
        try:
            # Python's cache of compiled files misses an edit that keeps the size and the second.
            exec(compile(code, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        _IMPORTED_CODE[module] = code
    return sys.modules[name]


def _module_name(path: Path) -> str:
    """Returns the file's own name if importing that finds this file, so that a spawned process can import it.

    Otherwise, returns a unique name that is made from the path.
    """
    if path.stem.isidentifier():
        with suppress(ImportError, ValueError):
            module_spec = importlib.util.find_spec(path.stem)
            if module_spec is not None and module_spec.origin == str(path):
                return path.stem
    path_digest = hashlib.sha256(bytes(path)).hexdigest()
    return f"shardline_plugin_{path_digest[:12]}"


def user_traceback(error: BaseException) -> str:
    """Formats the error's traceback without the frames of shardline and importlib."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if _is_user_frame(frame)]
    return "".join(report.format()).rstrip()


def _is_user_frame(frame: traceback.FrameSummary) -> bool:
    is_importlib = frame.filename.startswith("<frozen importlib") or frame.filename == importlib.__file__
    return not is_importlib and not Path(frame.filename).is_relative_to(_PACKAGE_DIR)


def source_digests(functions: Iterable[Any]) -> dict[str, str]:
    """Returns the SHA-256 of each file that defines one of the functions, by file name.

    Functions of shardline itself, and functions without a readable file, are left out.
    """
    digests = {}
    for function in functions:
        definition = getattr(function, "func", function)  # unwraps a partial
        if not inspect.isroutine(definition) and not inspect.isclass(definition):
            definition = type(definition)  # a callable object
        with suppress(TypeError, OSError):
            file = Path(inspect.getfile(definition))
            if not file.is_relative_to(_PACKAGE_DIR):
                digests[file.name] = hashlib.sha256(file.read_bytes()).hexdigest()
    return digests
