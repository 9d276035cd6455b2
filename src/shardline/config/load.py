"""From files, recipes and overrides to a checked `Config`, and back."""

import glob
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from shardline.compat.verl_config.table import MAPPED
from shardline.compat.verl_config.translate import translate
from shardline.config.checks import check_combinations
from shardline.config.engines import on_vllm_or_sglang
from shardline.config.fields import FIELDS, MAPPINGS, SECTIONS, is_native
from shardline.config.schema import Config
from shardline.config.syntax import REAL, Bare, Setting, flatten, guess, read_file, read_override, unfold
from shardline.errors import UserError
from shardline.text import did_you_mean, short_repr

Source = str | os.PathLike[str]

PACKAGE = Path(__file__).resolve().parents[1]
RECIPES = PACKAGE / "recipes" if (PACKAGE / "recipes").is_dir() else PACKAGE.parents[1] / "yaml"
PATH_KEYS = (
    "teacher.path",
    "actor.lora.path",
    "critic.lora.path",
    "data.train",
    "data.validation",
    "model.path",
    "critic.path",
    "kl.reference",
    "reward.model",
)
FILES = (".py", ".yaml", ".yml")  # of verl's tools
FUNCTION_KEYS = (
    "agent.tools",
    "agent.environment",
    "agent.function",
    "reward.function",
    "algorithm.advantage",
    "algorithm.loss",
)


def load_config(source: Source | Sequence[Source] | None = None, overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file, a recipe's name, or several, of which the later ones win."""
    return from_source(source, {}, overrides)


def from_source(source: Any, replaced: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """`source` may also be a mapping. The keys in `replaced` win over all."""
    if isinstance(source, Mapping):
        paths, settings = [], [Setting(key, value, "Config") for key, value in flatten(source, FIELDS)]
    else:
        paths = list(map(find_config, [source] if isinstance(source, str | os.PathLike) else source or []))
        settings = [setting for path in paths for setting in read_file(path, FIELDS)]
    settings += [*map(read_override, overrides), *(Setting(*pair, "Script") for pair in replaced.items())]
    return _build(settings, [path.parent for path in paths])


def from_dict(tree: Mapping[str, Any]) -> Config:
    """Keys may be nested, dotted or both."""
    return from_source(tree, {})


def to_dict(config: Any) -> dict[str, Any]:
    values = {entry.name: getattr(config, entry.name) for entry in fields(config)}
    return {name: to_dict(value) if is_dataclass(value) else guess(value) for name, value in values.items()}


def dotted(config: Config) -> dict[str, Any]:
    """Each setting under its dotted key, as JSON gives it back."""
    return dict(flatten(json.loads(json.dumps(asdict(config), default=str)), ()))


def to_yaml(config: Config) -> str:
    return yaml.dump(to_dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        """Quotes whatever our reader could take for anything but this text."""
        plain = text.isprintable() and guess(Bare(text)) == text and not REAL.fullmatch(text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def recipes() -> list[str]:
    return sorted(path.name for path in RECIPES.glob("*.yaml"))


def find_config(name: Source) -> Path:
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return path
    if path.parent in (Path(), Path("yaml")):
        for recipe in (path.name, f"{path.name}.yaml"):
            if recipe in recipes():
                return RECIPES / recipe
    hint = did_you_mean(path.name, recipes())
    raise UserError(f"There is no config file {path}.{hint} The recipes are: {', '.join(recipes())}.")


def _build(settings: list[Setting], folders: list[Path]) -> Config:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    problems = []
    for setting in translate(settings):
        try:
            origins[_assign(values, setting)] = setting.origin
        except UserError as problem:
            problems.append(f"{setting.origin}: {problem}")
    if problems:
        raise UserError("\n".join(problems))
    _locate_files(values, folders)
    config = _fill(Config(), values, "")
    native = {origin for key, _, origin in settings if key == "rollout.engine"}
    if config.rollout.engine == "vllm" and origins["rollout.engine"] not in native:
        config = on_vllm_or_sglang(config)
    check_combinations(config, origins)
    return config


def _assign(values: dict[str, Any], setting: Setting) -> str:
    key, value, _ = setting
    if key in FIELDS:
        try:
            values[key] = FIELDS[key].convert(value)
        except ValueError:
            quote = " Put it in quotes." if FIELDS[key].kind is str and isinstance(value, list | dict) else ""
            raise UserError(
                f"{key} must be {FIELDS[key].describe()}, not {short_repr(value)}.{quote}"
            ) from None
        if key == "train.steps":  # the later of the two ways to give the run's length wins
            values.pop("train.data_passes", None)
    elif is_native(key):  # one entry of a mapping
        key = next(mapping for mapping in MAPPINGS if key.startswith(f"{mapping}."))
        *parents, name = setting.key.removeprefix(f"{key}.").split(".")
        entries = values[key] = values[key] if isinstance(values.get(key), dict) else {}
        for parent in parents:
            if not isinstance(entries.get(parent), dict):
                entries[parent] = {}
            entries = entries[parent]
        entries[name] = guess(unfold(value))
    elif key not in SECTIONS:
        raise UserError(f"unknown key {key}.{_suggest(key)}")
    elif guess(value) is not None:
        raise UserError(f"{key} is a section, so it cannot be {short_repr(value)}. {_keys_of(key)}")
    return key


def _suggest(key: str) -> str:
    if ours := MAPPED.get(key, {}).get("to"):
        return f" Did you mean {ours.split()[0]}?"
    section, _, name = key.lower().rpartition(".")
    namesakes = [known for known in FIELDS if known.rpartition(".")[2] == name]
    if namesakes:
        return did_you_mean(key.lower(), namesakes) or f" Did you mean {' or '.join(namesakes)}?"
    if section in SECTIONS:
        names = [known.rpartition(".")[2] for known in FIELDS if known.rpartition(".")[0] == section]
        nearest = did_you_mean(name, names).replace("mean ", f"mean {section}.")
        return nearest or f" {_keys_of(section)}"
    return did_you_mean(key.lower(), [*FIELDS, *SECTIONS])


def _keys_of(section: str) -> str:
    names = [key.removeprefix(f"{section}.") for key in FIELDS if key.startswith(f"{section}.")]
    return f"The keys of {section} are: {', '.join(names)}."


def _locate_files(values: dict[str, Any], folders: list[Path]) -> None:
    def locate(name: str) -> str:
        name = os.path.expanduser(name)
        places = [name, *(os.path.abspath(folder / name) for folder in reversed(folders))]
        return next((place for place in places if os.path.exists(place) or glob.glob(place)), name)

    def locate_function(spec: str) -> str:
        file, _, function = spec.rpartition(":")
        return (
            f"{locate(file)}:{function}"
            if file.endswith(".py")
            else locate(spec)
            if spec.endswith(FILES)
            else spec
        )

    for key, value in values.items():
        if value and (
            key in PATH_KEYS + FUNCTION_KEYS or (key == "data.template" and value.endswith(".jinja"))
        ):
            find = locate_function if key in FUNCTION_KEYS else locate
            if isinstance(value, dict):
                values[key] = {
                    name: find(each) if isinstance(each, str) else each for name, each in value.items()
                }
            else:
                values[key] = find(value) if isinstance(value, str) else tuple(map(find, value))
        elif key == "output.dir":
            values[key] = os.path.expanduser(value)


def _fill(section: Any, values: dict[str, Any], prefix: str) -> Any:
    changes = {}
    for entry in fields(section):
        key, default = prefix + entry.name, getattr(section, entry.name)
        changes[entry.name] = (
            _fill(default, values, f"{key}.") if key in SECTIONS else values.get(key, default)
        )
    return replace(section, **changes)
