"""Speeds up the import of torch and transformers by the `shardline` command."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Pauses the garbage collector during the block, and then exempts all existing objects from it.

    torch and transformers create about a million objects that live as long as the process. Without this, the
    collector walks them many times during the import, again in each full collection, and again at exit.
    """
    if "torch" in sys.modules or not gc.isenabled():
        # A user's script has called the command's `main`. Leave its collector alone, because its own
        # objects, such as a model, must stay collectable.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
