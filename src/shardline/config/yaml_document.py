"""Parses YAML as people save it, and reports mistakes with their line.

YAML's own rules for unquoted values surprise users: `no` is false, `1e-6` is text, and `010` is eight. This
parser therefore returns each unquoted value as an `Unquoted` string, and the type of the setting decides
later what it means. For example, `{a: 1, b: "1"}` becomes `{"a": Unquoted("1"), "b": "1"}`.
"""

import re
from typing import Any

import yaml

from shardline.errors import UserError
from shardline.text import short_repr

MAX_VALUES = 100_000  # Aliases can expand a small file into a huge tree.
MAX_DEPTH = 32
# LaTeX commands whose backslash and first letter YAML has read as an escape, as in "\boxed" or "\times".
ESCAPED_LATEX = re.compile(
    r"[\a\b\x1b\f\v][a-z]{2,}|\t(ext|imes|heta|frac)|\r(ight|ho\b|angle)|\n(eq\b|abla)"
)
# Settings that hold free text, in which a # was probably not meant to start a comment.
TEXT_KEYS = ("data.format", "data.system", "rollout.stop")


class Unquoted(str):
    """A value that was written without quotes, and whose type is not decided yet."""


class QuotingError(UserError):
    """The text is valid YAML, but its quotes make it say something that its author did not mean."""


class YamlDocument:
    """One YAML text. `name` stands for it in messages."""

    def __init__(self, text: str, name: str) -> None:
        self.text = text
        self.name = name
        self._line_of_key: dict[str, int] = {}
        self._num_values = 0

    def locate(self, key: str) -> str:
        """Returns where the parsed text sets a dotted key, such as "run.yaml, line 3"."""
        if key in self._line_of_key:
            return self._at(self._line_of_key[key])
        return self.name

    def parse(self) -> Any:
        """Returns the content as dicts, lists and strings, or None for an empty text."""
        self._repair_pasted_text()
        try:
            self._check_depth()
            # libyaml, unlike the pure Python loader, accepts a tab between a key and its value.
            nodes = list(yaml.compose_all(self.text, yaml.CSafeLoader))
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = self.text.encode().count(b"\n", 0, error.position) + 1
            raise UserError(f"{self._at(line)}: YAML allows no control characters.") from None

        documents = []
        for node in nodes:
            document = self._convert(node, key="", depth=0)
            is_empty = isinstance(document, Unquoted) and not document
            if not is_empty:
                documents.append(document)
        if len(documents) > 1:
            raise UserError(f"{self.name} holds several YAML documents. Remove the --- between them.")
        return documents[0] if documents else None

    def _at(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> UserError:
        mark = error.problem_mark or error.context_mark
        assert mark
        message = f"{self._at(mark.line + 1)}: not valid YAML: {error.problem}"
        if error.context_mark:
            message += f" ({error.context} from line {error.context_mark.line + 1})"
        return UserError(f"{message}.")

    def _repair_pasted_text(self) -> None:
        """Removes a Markdown fence, and replaces the tabs and no-break spaces that YAML does not accept."""
        if self.text.startswith("```"):
            self.text = re.sub(r"(?m)^```\w*$", "", self.text)
        self.text = re.sub(r"(?m)^([ \t\xa0]*[\w.]+:)\xa0", r"\1 ", self.text)

        indents = list(re.finditer(r"^[ \t\xa0]+(?=[^\s#])", self.text, re.MULTILINE))
        invalid_indents = [indent for indent in indents if not indent[0].startswith(" ")]
        if not invalid_indents:
            return
        tab_indents = [indent for indent in invalid_indents if "\t" in indent[0]]
        if tab_indents and len(invalid_indents) < len(indents):  # The width of a tab would be a guess.
            line = self.text.count("\n", 0, tab_indents[0].start()) + 1
            raise UserError(
                f"{self._at(line)}: indented with a tab, while other lines use spaces. Use only spaces."
            )
        self.text = re.sub(r"(?m)^[ \t\xa0]+", lambda indent: " " * len(indent[0].expandtabs(4)), self.text)

    def _check_depth(self) -> None:
        """Refuses deep nesting before libyaml's recursive composer can overflow the stack."""
        depth = 0
        for event in yaml.parse(self.text, yaml.CSafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH:
                raise UserError(f"{self.name} is nested more than {MAX_DEPTH} levels deep.")

    def _convert(self, node: yaml.Node, key: str, depth: int) -> Any:
        self._num_values += 1
        if self._num_values > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(
                f"{self.name} has more than {MAX_VALUES:,} values, "
                f"or is nested more than {MAX_DEPTH} levels deep."
            )
        if isinstance(node, yaml.ScalarNode):
            self._check_quoting(node, key)
            return node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, f"{key}.{index}", depth + 1) for index, item in enumerate(node.value)]
        return self._convert_mapping(node, key, depth)

    def _convert_mapping(self, node: yaml.Node, key: str, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}  # from YAML's merge key, <<
        entries: dict[str, Any] = {}
        for name_node, value_node in node.value:
            line = name_node.start_mark.line + 1
            if not isinstance(name_node, yaml.ScalarNode):
                raise UserError(f"{self._at(line)}: text that begins with {{ or [ must be in quotes.")
            name = name_node.value
            if name == "<<" and not name_node.style:
                bases = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                for base in bases:
                    if not isinstance(base, yaml.MappingNode):
                        raise UserError(f"{self._at(line)}: << must name a mapping.")
                    inherited = self._convert(base, key, depth + 1) | inherited  # An earlier base wins.
            else:
                entry_key = f"{key}.{name}" if key else name
                value = self._convert(value_node, entry_key, depth + 1)
                self._add_entry(entries, name, value, entry_key, line)
                self._line_of_key[entry_key] = line
        return inherited | entries

    def _add_entry(self, entries: dict[str, Any], name: str, value: Any, key: str, line: int) -> None:
        """Merges a section that appears twice, and refuses a key that gets two different values."""
        existing = entries.setdefault(name, value)
        if existing is value:
            return
        if isinstance(existing, dict) and isinstance(value, dict):
            for inner_name, inner_value in value.items():
                inner_key = f"{key}.{inner_name}"
                inner_line = self._line_of_key.get(inner_key, line)
                self._add_entry(existing, inner_name, inner_value, inner_key, inner_line)
        elif existing != value:
            raise UserError(
                f"{self._at(line)}: {key} is given twice, as {short_repr(existing)} and {short_repr(value)}. "
                "Keep one."
            )

    def _check_quoting(self, node: yaml.ScalarNode, key: str) -> None:
        """Refuses LaTeX that double quotes have garbled, and unquoted text that a # has cut off."""
        where = self._at(node.start_mark.line + 1)
        if node.style == '"':
            latex = ESCAPED_LATEX.search(node.value)
            if latex:
                command = yaml.dump(latex[0], default_style='"').strip('"\n')
                raise QuotingError(
                    f"{where}: in double quotes, {command} begins with a control character. "
                    "Use single quotes."
                )
        elif not node.style and key.endswith(TEXT_KEYS):
            lines = [*self.text.split("\n"), ""]  # An empty value can end after the last line.
            rest_of_line = lines[node.end_mark.line][node.end_mark.column :]
            comment = re.match(r"\s*(#\S+)", rest_of_line)
            if comment:
                raise QuotingError(
                    f"{where}: {comment[1]} begins a comment, and cuts {key} off. "
                    "Put the text in single quotes."
                )
