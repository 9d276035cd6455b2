"""Overrides what the start-up probe finds."""

from shardline.model.probe import capabilities


def disable_packing():
    """Makes every model run one sequence at a time. Nothing undoes this, so call it in a rank's process."""
    capabilities._probe_cached.cache_clear()
    capabilities._ModelProbe._try_packing = lambda *_: None
