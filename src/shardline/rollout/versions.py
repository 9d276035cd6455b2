"""Records which weights sampled each token. *Version* k is the actor's weights after step k.

An episode that is carried over is sampled by several versions in turn. For example, the spans
`(VersionSpan(3, end=4), VersionSpan(4, end=6))` say that version 3 sampled its first four tokens, and
version 4 the next two.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.data.batch import Batch

VERSIONS_COLUMN = "policy_versions"


class VersionSpan(NamedTuple):
    """Consecutive tokens of one episode that the same weights sampled."""

    version: int
    end: int  # The number of tokens that the episode had sampled by the end of this span.


def token_versions(earlier_spans: Sequence[VersionSpan], num_tokens: int, version: int) -> NDArray[np.int32]:
    """Returns the version of each token of an episode that `version` has finished."""
    versions = np.full(num_tokens, version, np.int32)
    start = 0
    for span in earlier_spans:
        versions[start : span.end] = span.version
        start = span.end
    return versions


def staleness_metrics(batch: Batch, current_version: int) -> dict[str, float]:
    """Returns how many steps old the samples are, under verl's names.

    A sample's `staleness` is the age of its last token, and `staleness_worst` that of its first. `spans`
    counts the versions from its first token to its last.
    """
    ends = batch.lengths.cumsum(0)
    has_tokens = batch.lengths > 0
    if not has_tokens.any():
        return {}
    oldest = batch[VERSIONS_COLUMN][(ends - batch.lengths)[has_tokens]]
    newest = batch[VERSIONS_COLUMN][ends[has_tokens] - 1]
    distributions = {
        "trajectory_staleness": current_version - newest,
        "trajectory_staleness_worst": current_version - oldest,
        "trajectory_spans": newest - oldest + 1,
    }
    metrics: dict[str, float] = {}
    for name, values in distributions.items():
        metrics[f"training/off_policy/{name}/mean"] = values.double().mean().item()
        metrics[f"training/off_policy/{name}/max"] = int(values.max())
        metrics[f"training/off_policy/{name}/min"] = int(values.min())
    return metrics
