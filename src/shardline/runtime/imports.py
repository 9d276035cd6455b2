"""Speeds up the import of large libraries, in a process that is ours alone."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Keeps the garbage collector away from the modules that the block imports, now and later.

    torch and transformers create about a million objects that live as long as the process. Without this, the
    collector walks them many times during the import, again in each full collection, and again at exit.
    """
    if "torch" in sys.modules or not gc.isenabled():
        # A script has called us. Its own objects, such as a model, must stay collectable.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
