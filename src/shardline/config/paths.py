"""Finds the files that settings name: in the working directory first, and then beside the config files."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Settings whose values may be paths. A value that is found nowhere stays as it is: it may be a Hub name.
PATH_KEYS = (
    "model.path",
    "critic.path",
    "teacher.path",
    "kl.reference",
    "reward.model",
    "actor.lora.path",
    "critic.lora.path",
    "data.train",
    "data.validation",
)
# Settings whose values may have the form file.py:name.
FUNCTION_KEYS = (
    "agent.tools",
    "agent.environment",
    "agent.function",
    "reward.function",
    "algorithm.advantage",
    "algorithm.loss",
)
VERL_TOOL_SUFFIXES = (".py", ".yaml", ".yml")  # verl's tools are named by their file alone.


def resolve_paths(key: str, value: Any, config_folders: list[Path]) -> Any:
    """Returns a setting's value with the files in it located. The folder of a later config file wins."""
    if not value:
        return value
    if key == "output.dir":
        return os.path.expanduser(value)
    if key in FUNCTION_KEYS:
        return _apply_to_strings(_locate_function, value, config_folders)
    if key in PATH_KEYS or (key == "data.template" and value.endswith(".jinja")):
        return _apply_to_strings(_locate_file, value, config_folders)
    return value


def _apply_to_strings(locate: Callable[[str, list[Path]], str], value: Any, folders: list[Path]) -> Any:
    if isinstance(value, str):
        return locate(value, folders)
    if isinstance(value, tuple):
        return tuple(locate(item, folders) for item in value)
    return {name: locate(item, folders) if isinstance(item, str) else item for name, item in value.items()}


def _locate_file(name: str, folders: list[Path]) -> str:
    name = os.path.expanduser(name)
    beside_configs = [os.path.abspath(folder / name) for folder in reversed(folders)]
    for candidate in [name, *beside_configs]:
        if os.path.exists(candidate) or glob.glob(candidate):
            return candidate
    return name


def _locate_function(spec: str, folders: list[Path]) -> str:
    file, _, function = spec.rpartition(":")
    if file.endswith(".py"):
        return f"{_locate_file(file, folders)}:{function}"
    if spec.endswith(VERL_TOOL_SUFFIXES):
        return _locate_file(spec, folders)
    return spec
