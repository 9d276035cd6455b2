"""Rewrites the tables of config.md and verl.md from the source. Run it as `python docs/write_config.py`."""

import json
from collections import defaultdict
from pathlib import Path

from shardline.compat.verl_config.table import MAPPED, TABLE
from shardline.config.fields import FIELDS

MARK = "<!-- The rest is written by docs/write_config.py. -->\n"


def titled_table(title, header, rows):
    lines = [f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows]]
    return f"\n### {title}\n\n{''.join(lines)}"


def as_code(names):
    """Formats names that are separated by spaces as a list of code spans."""
    return ", ".join(f"`{name}`" for name in names.split())


def setting_row(key):
    field = FIELDS[key]
    default = field.default if isinstance(field.default, str) else json.dumps(field.default)
    return [f"`{key}`", f"`{default}`", field.describe(), field.meaning]


def setting_tables():
    # A section's keys need not be adjacent: critic.path follows the keys of critic.lora.
    rows_by_section = defaultdict(list)
    for key in FIELDS:
        section = key.rpartition(".")[0]
        rows_by_section[section].append(setting_row(key))
    text = ""
    for section, rows in rows_by_section.items():
        text += titled_table(section or "Top level", ["Key", "Default", "Values", "Meaning"], rows)
    return text


def mapped_row(key, entry):
    if "read_by" in entry:
        effect = f"see `{entry['read_by']}`"
    elif "equals" in entry:
        effect = f"must equal `{entry['equals']}`"
    else:
        effect = as_code(entry.get("to", "")) or "checked only"
    if "when" in entry:
        conditions = [f"`{switch}={value}`" for switch, value in entry["when"].items()]
        effect += f", with {' and '.join(conditions)}"
    return [f"`{key}`", effect, as_code(entry.get("default", ""))]


def verl_tables():
    mapped = [mapped_row(key, entry) for key, entry in MAPPED.items()]
    refused = [[feature, as_code(entry["keys"])] for feature, entry in TABLE["unsupported"].items()]
    ignored = [[reason, as_code(keys)] for reason, keys in TABLE["ignored"].items()]
    sft_defaults = [[f"`{key}`", f"`{value}`"] for key, value in TABLE["sft defaults"].items()]
    return (
        titled_table("Mapped", ["verl", "shardline", "Default"], mapped)
        + titled_table("Defaults of the SFT trainer", ["verl", "Default"], sft_defaults)
        + titled_table("Refused when turned on", ["Feature", "Keys"], refused)
        + titled_table("Reported as ignored", ["Because", "Keys"], ignored)
    )


def pages():
    """Yields the path of each page, and the text that it should have."""
    for name, tables in (("config.md", setting_tables()), ("verl.md", verl_tables())):
        path = Path(__file__).with_name(name)
        introduction = path.read_text(encoding="utf-8").partition(MARK)[0]
        yield path, introduction + MARK + tables


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
