"""Reads YAML and overrides, and leaves it to each setting's type what an unquoted value means."""

import re
from collections.abc import Container, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from shardline.errors import UserError
from shardline.text import open_text, short_repr

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 20, 100_000, 32
COMMAND_LINE = "Command line"
NULLS = ("", "~", "null", "Null", "NULL")
INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}(?<!_)", re.ASCII)
REAL = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
EATEN_LATEX = re.compile(r"[\a\b\x1b\f\v][a-z]{2,}|\t(ext|imes|heta|frac)|\r(ight|ho\b|angle)|\n(eq\b|abla)")
TEXT_KEYS = ("data.format", "data.system", "rollout.stop")


class Misquoted(UserError):
    """Valid YAML that does not say what its author meant."""


class Bare(str):
    """An unquoted value. YAML itself would make `no` false, `1e-6` text and `010` eight."""


class Setting(NamedTuple):
    key: str
    value: Any
    origin: str  # for messages


def guess(value: Any) -> Any:
    """Plain Python for a value that has no declared type."""
    if isinstance(value, Mapping):
        return {str(key): guess(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [guess(item) for item in value]
    if not isinstance(value, Bare):
        return value
    if value in (*NULLS, "None"):
        return None
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if INTEGER.fullmatch(value):
        return int(value.replace("_", ""))
    return float(value.replace("_", "")) if REAL.fullmatch(value) else str(value)


def flatten(tree: Mapping[str, Any], whole: Container[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. The keys in `whole` are not opened."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in whole:
            yield from flatten(value, whole, f"{key}.")
        else:
            yield key, value


def read_override(argument: str) -> Setting:
    key, equals, value = argument.partition("=")
    key = key.strip().lstrip("+")  # Hydra's mark for a new key
    if not equals and argument.endswith((".yaml", ".yml")):
        raise UserError(f"To read a config file, write --config {argument}.")
    if not equals or not key:
        raise UserError(
            f"Cannot read {short_repr(argument)}: write key.path=value, with no spaces around the =."
        )
    return Setting(key, Bare(value), COMMAND_LINE)


def unfold(value: Any, openers: str = "[{\"'") -> Any:
    """The list, mapping or quoted text that an override spells, if it spells one."""
    if isinstance(value, Bare) and value.startswith(tuple(openers)) and value.endswith(tuple("]}\"'")):
        try:
            return _Document(value, COMMAND_LINE).tree()
        except UserError as error:
            if isinstance(error, Misquoted):
                raise
    return value


def read_file(path: Path, whole: Container[str]) -> list[Setting]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is too large for a config: the limit is {MAX_BYTES:,} bytes.")
        with open_text(path) as file:
            text = file.read()
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    document = _Document(text, str(path))
    tree = document.tree() or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold `key: value` lines, but holds {short_repr(tree)}.")
    settings: dict[str, Setting] = {}
    for key, value in flatten(tree, whole):
        if key in settings and settings[key].value != value:
            raise UserError(f"{document.where(key)}: {key} is given twice. Keep one.")
        settings[key] = Setting(key, value, document.where(key))
    return list(settings.values())


class _Document:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        self.lines: dict[str, int] = {}
        self.values = 0

    def where(self, key: str) -> str:
        return f"{self.name}, line {self.lines[key]}" if key in self.lines else self.name

    def tree(self) -> Any:
        try:
            roots = [self._value(node, "", 0) for node in self._compose()]
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            assert mark
            line = mark.line + 1
            began = (
                f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
            )
            raise UserError(f"{self.name}, line {line}: not valid YAML: {error.problem}{began}.") from None
        except yaml.reader.ReaderError as error:
            line = self.text.encode().count(b"\n", 0, error.position) + 1
            raise UserError(f"{self.name}, line {line}: YAML allows no control characters.") from None
        roots = [root for root in roots if not (isinstance(root, Bare) and root == "")]
        if len(roots) > 1:
            raise UserError(f"{self.name} holds several YAML documents: remove the --- between them.")
        return roots[0] if roots else None

    def _compose(self) -> list[yaml.Node]:
        if self.text.startswith("```"):  # copied from a page with its fence
            self.text = re.sub(r"(?m)^```\w*$", "", self.text)
        self.text = re.sub(r"(?m)^([ \t\xa0]*[\w.]+:)\xa0", r"\1 ", self.text)
        # YAML takes neither tabs nor the no-break spaces of web pages for indentation.
        indents = list(re.finditer(r"^[ \t\xa0]+(?=[^\s#])", self.text, re.MULTILINE))
        odd = [indent for indent in indents if indent[0][0] != " "]
        if odd and len(odd) < len(indents) and (tab := next((i for i in odd if "\t" in i[0]), None)):
            line = self.text.count("\n", 0, tab.start()) + 1
            raise UserError(f"{self.name}, line {line}: indented with a tab, but other lines with spaces.")
        if odd:
            self.text = re.sub(r"(?m)^[ \t\xa0]+", lambda m: " " * len(m[0].expandtabs(4)), self.text)
        events = yaml.parse(self.text, yaml.CSafeLoader)  # its composer would overflow the stack
        steps = (
            isinstance(e, yaml.CollectionStartEvent) - isinstance(e, yaml.CollectionEndEvent) for e in events
        )
        if any(depth > MAX_DEPTH for depth in accumulate(steps)):
            raise UserError(f"{self.name} is nested more than {MAX_DEPTH} deep.")
        return list(yaml.compose_all(self.text, yaml.CSafeLoader))  # libyaml lets a tab separate values

    def _value(self, node: yaml.Node, key: str, depth: int) -> Any:
        self.values += 1  # aliases can multiply a small file
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(f"{self.name} has over {MAX_VALUES:,} values or is nested over {MAX_DEPTH} deep.")
        if isinstance(node, yaml.ScalarNode):
            self._check_quoting(node, key)
            return node.value if node.style else Bare(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, f"{key}.{i}", depth + 1) for i, item in enumerate(node.value)]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name, item in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise UserError(f"{self.name}, line {line}: put text that begins with {{ or [ in quotes.")
            if name.value == "<<" and not name.style:
                for base in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    if not isinstance(base, yaml.MappingNode):
                        raise UserError(f"{self.name}, line {line}: << must name a mapping.")
                    inherited = self._value(base, key, depth + 1) | inherited
                continue
            full = f"{key}.{name.value}" if key else name.value
            self._add(own, name.value, self._value(item, full, depth + 1), full, line)
            self.lines[full] = line
        return inherited | own

    def _check_quoting(self, node: yaml.ScalarNode, key: str) -> None:
        where = f"{self.name}, line {node.start_mark.line + 1}"
        if node.style == '"' and (latex := EATEN_LATEX.search(node.value)):
            command = yaml.dump(latex[0], default_style='"').strip('"\n')
            raise Misquoted(
                f"{where}: in double quotes, {command} begins with a control character. Use single quotes."
            )
        if not node.style and key.endswith(TEXT_KEYS):
            line = [*self.text.split("\n"), ""][node.end_mark.line]
            if comment := re.match(r"\s*(#\S+)", line[node.end_mark.column :]):
                raise Misquoted(
                    f"{where}: {comment[1]} begins a comment, and cuts {key} off. "
                    "Put the text in single quotes."
                )

    def _add(self, tree: dict[str, Any], name: str, value: Any, key: str, line: int) -> None:
        """A section may be opened twice, but no key may get two values."""
        if isinstance(tree.get(name), dict) and isinstance(value, dict):
            for inner, item in value.items():
                self._add(tree[name], inner, item, f"{key}.{inner}", self.lines.get(f"{key}.{inner}", line))
        elif tree.setdefault(name, value) != value:
            both = f"{short_repr(tree[name])} and {short_repr(value)}"
            raise UserError(f"{self.name}, line {line}: {key} is given twice, as {both}. Keep one.")
