"""Rewrites the tables of config.md and verl.md from the source: python docs/write_config.py"""

import json
from itertools import groupby
from pathlib import Path

from shardline.compat.verl_config.table import MAPPED, TABLE
from shardline.config.fields import FIELDS

MARK = "<!-- The rest is written by docs/write_config.py. -->\n"


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def code(names):
    return ", ".join(f"`{name}`" for name in names.split())


def settings():
    text = ""
    for section, keys in groupby(FIELDS, lambda key: key.rpartition(".")[0]):
        rows = []
        for key in keys:
            field = FIELDS[key]
            default = field.default if isinstance(field.default, str) else json.dumps(field.default)
            rows.append([f"`{key}`", f"`{default}`", field.describe(), field.meaning])
        text += f"\n### {section or 'Top level'}\n\n" + table(["Key", "Default", "Values", "Meaning"], rows)
    return text


def verl_keys():
    mapped = []
    for key, entry in MAPPED.items():
        ours = code(entry.get("to", "")) or "checked only"
        if "equals" in entry:
            ours = f"must equal `{entry['equals']}`"
        if "read_by" in entry:
            ours = f"see `{entry['read_by']}`"
        conditions = " and ".join(f"`{switch}={value}`" for switch, value in entry.get("when", {}).items())
        ours += f", with {conditions}" if conditions else ""
        mapped.append([f"`{key}`", ours, code(entry.get("default", ""))])
    refused = [[feature, code(entry["keys"])] for feature, entry in TABLE["unsupported"].items()]
    ignored = [[reason, code(keys)] for reason, keys in TABLE["ignored"].items()]
    return (
        f"\n### Mapped\n\n{table(['verl', 'shardline', 'Default'], mapped)}"
        f"\n### Refused when turned on\n\n{table(['Feature', 'Keys'], refused)}"
        f"\n### Reported as ignored\n\n{table(['Because', 'Keys'], ignored)}"
    )


def pages():
    for name, tables in (("config.md", settings), ("verl.md", verl_keys)):
        path = Path(__file__).with_name(name)
        yield path, path.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
