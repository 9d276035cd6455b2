"""Builds a checked `Config` from files, recipes and overrides, and writes one back as a dict or as YAML."""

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
from shardline.config.engines import fall_back_to_sglang
from shardline.config.fields import FIELDS, SECTIONS, enclosing_mapping
from shardline.config.methods import without_other_methods_settings
from shardline.config.paths import resolve_paths
from shardline.config.quantization import with_importance_default
from shardline.config.schema import Config
from shardline.config.syntax import (
    REAL,
    Setting,
    flatten,
    infer_types,
    parse_inline,
    read_file,
    read_override,
)
from shardline.config.yaml_document import Unquoted
from shardline.errors import UserError
from shardline.text import did_you_mean, short_repr

Source = str | os.PathLike[str]  # a YAML file, or the name of a recipe

PACKAGE = Path(__file__).resolve().parents[1]
# An installed package carries the recipes inside it. A checkout has them in yaml/.
RECIPES = PACKAGE / "recipes" if (PACKAGE / "recipes").is_dir() else PACKAGE.parents[1] / "yaml"


def load_config(source: Source | Sequence[Source] | None = None, overrides: Sequence[str] = ()) -> Config:
    """Reads and checks a config.

    Args:
        source: A YAML file, the name of a recipe, or a list of them, in which a later one wins.
        overrides: Strings of the form `key.path=value`, which win over the files.
    """
    return from_source(source, {}, overrides, script_may_add=True)


def from_dict(tree: Mapping[str, Any]) -> Config:
    """Builds a checked config from a mapping whose keys are nested, dotted or both."""
    return from_source(tree, {})


def from_source(
    source: Any,
    script_values: Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    script_may_add: bool = False,
    restart: bool = False,
) -> Config:
    """Like `load_config`, but `source` may also be a mapping, and `script_values` win over all others.

    `script_may_add` is true if the config will be checked again, together with the arguments of `train`.
    """
    paths: list[Path] = []
    settings: list[Setting] = []
    if isinstance(source, Mapping):
        settings += [Setting(key, value, "Config") for key, value in flatten(source, FIELDS)]
    elif isinstance(source, str | os.PathLike):
        paths = [find_config(source)]
    elif source:
        paths = [find_config(name) for name in source]
    for path in paths:
        settings += read_file(path, FIELDS)
    settings += [read_override(override) for override in overrides]
    settings += [Setting(key, value, "Script") for key, value in script_values.items()]
    if restart:  # verl's way to start again is refused if the folder has a checkpoint, but that will move.
        settings = [_with_auto_resume(setting) for setting in settings]
    return _build(settings, [path.parent for path in paths], script_may_add)


def _with_auto_resume(setting: Setting) -> Setting:
    if setting.key == "trainer.resume_mode" and infer_types(setting.value) == "disable":
        return setting._replace(value="auto")
    return setting


def recipes() -> list[str]:
    """Returns the file names of the recipes that come with shardline."""
    return sorted(path.name for path in RECIPES.glob("*.yaml"))


def find_config(name: Source) -> Path:
    """Returns the file of that name, or else the recipe."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return path
    if path.parent in (Path(), Path("yaml")):
        for recipe in (path.name, f"{path.name}.yaml"):
            if recipe in recipes():
                return RECIPES / recipe
    hint = did_you_mean(path.name, recipes())
    raise UserError(f"There is no config file {path}.{hint} The recipes are: {', '.join(recipes())}.")


def to_dict(config: Any) -> dict[str, Any]:
    """Returns a config, or one of its sections, as nested dicts and lists."""
    tree = {}
    for declared in fields(config):
        value = getattr(config, declared.name)
        tree[declared.name] = to_dict(value) if is_dataclass(value) else infer_types(value)
    return tree


def to_dotted_dict(config: Config) -> dict[str, Any]:
    """Returns every setting under its dotted key, with the values that a JSON file would give back."""
    tree = json.loads(json.dumps(asdict(config), default=str))
    return dict(flatten(tree, whole=()))


def to_yaml(config: Config) -> str:
    """Returns YAML that loads as the same config."""
    return yaml.dump(to_dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        """Quotes any text that could be read back as something else, such as "1e3" or "None"."""
        reads_as_text = infer_types(Unquoted(text)) == text and not REAL.fullmatch(text)
        style = None if reads_as_text and text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _build(settings: list[Setting], config_folders: list[Path], script_may_add: bool) -> Config:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    problems = []
    for setting in translate(settings):
        try:
            key = _assign(values, setting.key, setting.value)
            origins[key] = setting.origin
        except UserError as problem:
            problems.append(f"{setting.origin}: {problem}")
    if problems:
        raise UserError("\n".join(problems))

    values = without_other_methods_settings(values)
    values = with_importance_default(values)
    values = {key: resolve_paths(key, value, config_folders) for key, value in values.items()}
    config = _fill_section(Config(), values, prefix="")

    # Only verl's rollout.name=vllm may fall back to SGLang. Our own rollout.engine=vllm is binding.
    # A translated setting has verl's key appended to its origin, so it matches none of these origins.
    native_origins = {setting.origin for setting in settings if setting.key == "rollout.engine"}
    if config.rollout.engine == "vllm" and origins["rollout.engine"] not in native_origins:
        config = fall_back_to_sglang(config)
    check_combinations(config, origins, script_may_add)
    return config


def _assign(values: dict[str, Any], key: str, value: Any) -> str:
    """Stores a converted value in `values`, and returns the key of the setting that it belongs to."""
    if key in FIELDS:
        values[key] = _convert(key, value)
        if key == "train.steps":  # Of the two ways to give the run's length, the later one wins.
            values.pop("train.data_passes", None)
        return key

    mapping_key = enclosing_mapping(key)
    if mapping_key:
        entry_path = key.removeprefix(f"{mapping_key}.").split(".")
        _set_nested(values, [mapping_key, *entry_path], infer_types(parse_inline(value)))
        return mapping_key

    if key not in SECTIONS:
        raise UserError(f"unknown key {key}.{_suggest_key(key)}")
    if infer_types(value) is not None:  # An empty section is harmless.
        raise UserError(f"{key} is a section, so it cannot be {short_repr(value)}. {_list_keys(key)}")
    return key


def _convert(key: str, value: Any) -> Any:
    field = FIELDS[key]
    try:
        return field.convert(value)
    except ValueError:
        message = f"{key} must be {field.describe()}, not {short_repr(value)}."
        if field.annotation is str and isinstance(value, list | dict):  # YAML reads {prompt} as a mapping.
            message += " Put it in quotes."
        raise UserError(message) from None


def _set_nested(tree: dict[str, Any], path: list[str], value: Any) -> None:
    *parents, name = path
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[name] = value


def _fill_section(section: Any, values: dict[str, Any], prefix: str) -> Any:
    changes = {}
    for declared in fields(section):
        key = prefix + declared.name
        if key in SECTIONS:
            changes[declared.name] = _fill_section(getattr(section, declared.name), values, f"{key}.")
        elif key in values:
            changes[declared.name] = values[key]
    return replace(section, **changes)


def _suggest_key(key: str) -> str:
    """Returns a sentence with a leading space that helps with an unknown key, or an empty string."""
    if key == "restart":
        return " It is not a setting: add --restart to the command, or pass restart=True in Python."
    if key in MAPPED and "to" in MAPPED[key]:  # verl's name, without its prefix actor_rollout_ref
        return f" Did you mean {MAPPED[key]['to'].split()[0]}?"

    key = key.lower()
    section, _, name = key.rpartition(".")
    in_other_sections = [known for known in FIELDS if known.rpartition(".")[2] == name]
    if in_other_sections:
        return did_you_mean(key, in_other_sections) or f" Did you mean {' or '.join(in_other_sections)}?"
    if section in SECTIONS:
        names = [known.rpartition(".")[2] for known in FIELDS if known.rpartition(".")[0] == section]
        hint = did_you_mean(name, names).replace("mean ", f"mean {section}.")
        return hint or f" {_list_keys(section)}"
    return did_you_mean(key, [*FIELDS, *SECTIONS])


def _list_keys(section: str) -> str:
    names = [key.removeprefix(f"{section}.") for key in FIELDS if key.startswith(f"{section}.")]
    return f"The keys of {section} are: {', '.join(names)}."
