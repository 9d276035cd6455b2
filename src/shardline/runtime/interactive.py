"""Finds out whether a person is typing into this interpreter."""

import sys


def in_ipython() -> bool:
    """Whether this is a notebook's kernel or IPython's shell."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and ipython.get_ipython() is not None


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt, where the process outlives a failed run."""
    return in_ipython() or hasattr(sys, "ps1")
