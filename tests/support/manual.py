"""Reads the code blocks of the manual's pages."""

import os
import re

from shardline.cli import main


def blocks(page):
    """Returns the language and the text of each code block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    for language, text in blocks(page):
        lines = text.replace("\\\n", " ").splitlines()
        if language == "console":
            yield from (line[2:] for line in lines if line.startswith("$ "))
        elif language in ("sh", "bash"):
            yield from lines


def run_in(folder, arguments):
    os.chdir(folder)
    main(arguments)
