"""Rewrites api.md from the signatures and docstrings in the source. Run it as `python docs/write_api.py`.

A function, method or property is described by its docstring. An attribute is described by the comment on its
line, or else by the comment above it. A public name without a description is an error.
"""

import ast
import inspect
import re
import textwrap
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import shardline
from shardline import algorithm
from shardline.data.samples import Prompt, Sample
from shardline.lifecycle.reshard import RolloutEngine
from shardline.training.actor import Actor, TokenStatistics
from shardline.training.advantage import AdvantageEstimator
from shardline.training.critic import Critic
from shardline.training.models import FrozenModel, Model, TrainedModel
from shardline.training.supervised_actor import RewardModelActor, SupervisedActor
from shardline.training.teacher import Teacher, TeacherTopK

PAGE = Path(__file__).with_name("api.md")
MARK = "<!-- The rest is written by docs/write_api.py. -->\n"
MAX_SIGNATURE_WIDTH = 100

# These have no underscore because other parts of shardline use them. They are not for users.
INTERNAL_MEMBERS = {
    "backend",
    "columns",
    "end_step",
    "mark_off_policy_tokens",
    "needs_old_log_probs",
    "nonfinite_in_a_row",
    "output_names",
    "response_tokens",
    "sequences",
    "sharded",
    "validation_metrics",
    "wake_up",
}


@dataclass(frozen=True)
class ClassSection:
    """A class that users get from a `Run` or a `Batch`, and never import."""

    title: str
    cls: type
    variable: str  # What the manual calls an instance.
    only: tuple[str, ...] = ()  # If this is set, the other members are internal.


INDIRECT_CLASSES = [
    ClassSection("Any model", Model, "model"),
    ClassSection("A trained model", TrainedModel, "model"),
    ClassSection("The actor", Actor, "actor"),
    ClassSection("TokenStatistics", TokenStatistics, "statistics"),
    ClassSection("The actor in SFT and DPO", SupervisedActor, "actor"),
    ClassSection("The actor as a reward model", RewardModelActor, "actor", only=("scores",)),
    ClassSection("The critic", Critic, "critic"),
    ClassSection("The reference", FrozenModel, "reference"),
    ClassSection("The teacher", Teacher, "teacher"),
    ClassSection("TeacherTopK", TeacherTopK, "top_k"),
    ClassSection("The engine", RolloutEngine, "engine"),
    ClassSection("The advantage estimator", AdvantageEstimator, "advantage"),
    ClassSection("Sample", Sample, "sample", only=("prompt", "index", "ids", "finish_reason", "loss_mask")),
    ClassSection(
        "Prompt", Prompt, "prompt", only=("row", "ids", "text", "content", "answer", "source", "extra")
    ),
]


@dataclass(frozen=True)
class Attribute:
    name: str
    type: str
    description: str


@dataclass(frozen=True)
class SourceFile:
    lines: list[str]
    tree: ast.Module

    def definition(self, name):
        return next(node for node in self.tree.body if getattr(node, "name", None) == name)

    def comment_on(self, node):
        """Returns the comment at the end of a statement's first line, or else the comment above it."""
        trailing = self.lines[node.lineno - 1].partition("  # ")[2]
        if trailing:
            return trailing
        above = []
        for line in reversed(self.lines[: node.lineno - 1]):
            if not line.lstrip().startswith("# "):
                break
            above.insert(0, line.lstrip().removeprefix("# "))
        return " ".join(above)


@cache
def source_file(module_name):
    text = inspect.getsource(import_module(module_name))
    return SourceFile(text.splitlines(), ast.parse(text))


def required(description, name):
    if not description:
        raise ValueError(f"{name} is public, so it needs a docstring or a comment.")
    return description


def as_markdown(docstring):
    """Turns the section `Args:` into a list. Markdown shows other indented paragraphs as code."""
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        if paragraph.startswith("Args:\n"):
            entries = textwrap.dedent(paragraph.removeprefix("Args:\n"))
            entries = re.sub(r"^ +", "  ", entries, flags=re.MULTILINE)
            paragraph = re.sub(r"^(\w+):", r"- `\1`:", entries, flags=re.MULTILINE)
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def parameter_text(parameter, default):
    text = parameter.arg
    if parameter.annotation:
        text += f": {ast.unparse(parameter.annotation)}"
    if default:
        text += f" = {ast.unparse(default)}"
    return text


def signature(name, function):
    """Returns a function's signature with its annotations as the source spells them."""
    arguments = function.args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        parameter_text(parameter, default)
        for parameter, default in zip(arguments.args, defaults, strict=True)
        if parameter.arg != "self"
    ]
    if arguments.vararg:
        parameters.append("*" + parameter_text(arguments.vararg, None))
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(parameter_text, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append("**" + parameter_text(arguments.kwarg, None))

    returns = "" if function.name == "__init__" else f" -> {ast.unparse(function.returns)}"
    text = f"{name}({', '.join(parameters)}){returns}"
    if len(text) > MAX_SIGNATURE_WIDTH:
        text = f"{name}(\n" + "".join(f"    {parameter},\n" for parameter in parameters) + f"){returns}"
    return "```python\n" + text.replace("'Batch'", "Batch") + "\n```"


def function_entry(level, name, function):
    description = as_markdown(required(ast.get_docstring(function), name))
    return [f"{'#' * level} `{name}`", signature(name, function), description]


def attribute_table(attributes, prefix):
    if not attributes:
        return []
    rows = [["Name", "Type", "Description"], ["---"] * 3]
    for attribute in attributes:
        name = f"{prefix}.{attribute.name}"
        description = " ".join(required(attribute.description, name).split())
        cells = [f"`{name}`", f"`{attribute.type}`" if attribute.type else "", description]
        rows.append([cell.replace("|", "\\|") for cell in cells])
    return ["\n".join(f"| {' | '.join(row)} |" for row in rows)]


def decorators(function):
    return {ast.unparse(decorator) for decorator in function.decorator_list}


def is_property(node):
    return isinstance(node, ast.FunctionDef) and bool(decorators(node) & {"property", "cached_property"})


def assigned_attribute(node, source, prefix=""):
    """Returns the attribute that a statement such as `<prefix>name = value` declares, or None."""
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return None
    target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    if not target.startswith(prefix):
        return None
    type_text = ast.unparse(node.annotation) if isinstance(node, ast.AnnAssign) else ""
    description = source.comment_on(node)
    value = ast.unparse(node.value) if node.value else ""
    column = re.fullmatch(r"BuiltInColumn\[(.*)\]\('(\w+)'\)", value)
    if column:
        type_text = column[1]
        description = description and f"A column with one entry per {column[2]}. {description}"
    return Attribute(target.removeprefix(prefix), type_text, description)


def class_attributes(definition, source):
    attributes = []
    for node in definition.body:
        if is_property(node):
            attributes.append(Attribute(node.name, ast.unparse(node.returns), ast.get_docstring(node)))
        elif getattr(node, "name", None) == "__init__":
            attributes += [assigned_attribute(statement, source, "self.") for statement in node.body]
        else:
            attributes.append(assigned_attribute(node, source))
    first_of_each = {}
    for attribute in filter(None, attributes):
        first_of_each.setdefault(attribute.name, attribute)
    return list(first_of_each.values())


def class_entry(level, section, importable=False):
    source = source_file(section.cls.__module__)
    definition = source.definition(section.cls.__name__)
    methods = [node for node in definition.body if isinstance(node, ast.FunctionDef)]

    def is_public(name):
        if section.only:
            return name in section.only
        return not name.startswith("_") and name not in INTERNAL_MEMBERS

    blocks = [f"{'#' * level} {section.title}"]
    for method in methods:
        if importable and method.name == "__init__":
            blocks.append(signature(f"shardline.{definition.name}", method))
    blocks.append(as_markdown(required(ast.get_docstring(definition), definition.name)))

    attributes = [each for each in class_attributes(definition, source) if is_public(each.name)]
    if section.cls is shardline.Config:  # Its fields are the settings, which config.md describes.
        attributes = [each for each in attributes if each.name not in shardline.Config.__dataclass_fields__]
    blocks += attribute_table(attributes, section.variable)

    for method in methods:
        # A method without a docstring that overrides another one is described with the base class.
        is_inherited = hasattr(section.cls.__base__, method.name) and not ast.get_docstring(method)
        if is_public(method.name) and not is_property(method) and not is_inherited:
            owner = definition.name if "staticmethod" in decorators(method) else section.variable
            blocks += function_entry(level + 1, f"{owner}.{method.name}", method)
    return blocks


def package_entries():
    functions = ["## Functions"]
    classes = ["## Classes"]
    for name in shardline.__all__:
        member = getattr(shardline, name)
        if inspect.isclass(member):
            variable = "error" if issubclass(member, Exception) else name.lower()
            classes += class_entry(3, ClassSection(f"`shardline.{name}`", member, variable), importable=True)
        elif inspect.isfunction(member):
            definition = source_file(member.__module__).definition(name)
            functions += function_entry(3, f"shardline.{name}", definition)
    return functions + classes


def algorithm_entries():
    blocks = ["## `shardline.algorithm`", as_markdown(inspect.getdoc(algorithm))]
    for module in iter_modules(algorithm.__path__):
        source = source_file(f"shardline.algorithm.{module.name}")
        blocks += [f"### `shardline.algorithm.{module.name}`", as_markdown(ast.get_docstring(source.tree))]
        for node in source.tree.body:
            constant = assigned_attribute(node, source)
            if constant and not constant.name.startswith("_"):
                name = f"{module.name}.{constant.name}"
                blocks.append(f"`{name}`: {required(constant.description, name)}")
        for node in source.tree.body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                blocks += function_entry(4, f"{module.name}.{node.name}", node)
    return blocks


def page_text():
    """Returns the text that api.md should have."""
    blocks = [*package_entries(), "## Objects that a run gives you"]
    for section in INDIRECT_CLASSES:
        blocks += class_entry(3, section)
    blocks += algorithm_entries()
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return introduction + MARK + "\n" + "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page_text(), encoding="utf-8")
