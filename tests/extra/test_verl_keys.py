"""Every config key in the notes on verl has a case in support/verl_cases.py."""

import re
from pathlib import Path

import pytest

from support.verl_cases import BASE, CASES, REFUSED, REPORTED

NOTES = Path(__file__).parents[3] / "shared/verl.md"


@pytest.mark.skipif(not NOTES.exists(), reason="needs the notes on verl")
def test_every_listed_key_has_a_case():
    text = NOTES.read_text().partition("## Metric names")[0]
    listed = set(re.findall(r"`((?:[a-z_]*\.[a-z_]+)+)(?:=\w+)?`", text)) - {"a.b.c"}
    for stem, names in re.findall(r"`([a-z_.]+\.)\{(.+?)\}`", text):
        listed |= {stem + name for name in names.split(", ")}
    tested = {
        "." + word.lstrip("+").partition("=")[0]
        for line in [BASE, *CASES, *REPORTED, *REFUSED]
        for word in line.split(" ")
    }
    assert len(listed) > 70
    assert [
        key for key in sorted(listed) if not any(f".{key.lstrip('.')}." in f"{name}." for name in tested)
    ] == []
