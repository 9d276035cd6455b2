"""Trains a tiny model of every causal type that the installed transformers has, against plain transformers.

    python tests/sweep_models.py [--ranks 2] [--write] [TYPE ...]
    python tests/sweep_models.py --images [--write] [TYPE ...]

Each type samples, takes a step and is exported. With `--images`, each image-text type samples and computes
gradients on images, on one rank. `--write` puts the results into docs/model_types.md, where types that were
not run keep theirs.
"""

import argparse
import os
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

os.environ |= {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import transformers

from support import families, image_families
from support.ranks import CONTEXT, on_ranks

BOUND = 1e-4
PAGE = Path(__file__).parents[1] / "docs/model_types.md"


class Sweep(NamedTuple):
    heading: str  # of its section of the page
    types: list[str]
    left_out: dict[str, str]
    try_type: Callable
    description: str


TEXT = Sweep(
    "## Every type\n",
    families.all_types(),
    families.LEFT_OUT,
    families.try_type,
    "`python tests/sweep_models.py --ranks {ranks}` builds a tiny random model of each of {count} types. "
    "Each model samples responses, trains for a step and is exported. The log-probs of the engine, the "
    "trainer and the exported model must be within {bound:g} of plain transformers, and so must the "
    "gradient's norm.",
)
IMAGES = Sweep(
    "## Every image-text type\n",
    image_families.image_types(),
    image_families.LEFT_OUT,
    image_families.try_image_type,
    "`python tests/sweep_models.py --images` tries a tiny random model of each of {count} types, and "
    "{trained} of them train on images. The log-probs of the torch engine, and those of the trainer with a "
    "trained and with a frozen vision tower, must be within {bound:g} of plain transformers. So must every "
    "weight's gradient, relative to the largest gradient.",
)


def quietly(try_type, kind, folder):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    return try_type(kind, folder)


def verdict(sweep, kind, ranks):
    """Returns the heading under which a model type is listed, and details for the console."""
    if kind in sweep.left_out:
        return f"Left out, since {sweep.left_out[kind]}", ""
    try:
        with tempfile.TemporaryDirectory() as folder:
            result = on_ranks(ranks, quietly, sweep.try_type, kind, folder, timeout=200)[0]
    except (AssertionError, EOFError) as error:
        return "FAILED", str(error)
    if "refused" in result:
        return f"Refused, since {result['refused'].partition(': ')[2].rstrip('.')}", ""
    worst = max(result["errors"], key=result["errors"].get)
    path_name, _, reason = result["route"].partition(",")
    details = f"{worst} {result['errors'][worst]:.1e} {tuple(result.get('batching') or ())} {reason}"
    return path_name.capitalize() if result["errors"][worst] < BOUND else "WRONG", details


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*")
    parser.add_argument("--images", action="store_true")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    sweep = IMAGES if options.images else TEXT
    ranks = 1 if options.images else options.ranks
    types = options.types or sweep.types

    groups = defaultdict(list)
    CONTEXT.set_forkserver_preload(["__main__", "support.image_families", "support.warm"])
    with ThreadPoolExecutor(max(2, os.cpu_count() // ranks)) as pool:
        results = pool.map(lambda kind: verdict(sweep, kind, ranks), types)
        for kind, (heading, details) in zip(types, results, strict=True):
            print(f"{kind}: {heading}: {details}", flush=True)
            groups[heading].append(kind)

    before, _, rest = PAGE.read_text().partition(sweep.heading)
    section, next_mark, after = rest.partition("\n## ")
    listed = re.findall(r"\*\*(.+?) \(\d+\):\*\* ([^*]+)", " ".join(section.split()))
    for heading, names in listed if options.write else ():
        not_rerun = set(names.strip().split(", ")) & set(sweep.types) - set(types)
        if not_rerun:
            groups[heading] = sorted(not_rerun.union(groups[heading]))
    text = summary(sweep, groups, ranks)
    print(text)
    if options.write:
        PAGE.write_text(f"{before}{sweep.heading}\n{text}\n{next_mark}{after}")
    sys.exit("FAILED" in groups or "WRONG" in groups)


def summary(sweep, groups, ranks):
    """Returns the text of the sweep's section."""
    order = sorted(
        groups,
        key=lambda heading: (heading.startswith("Left"), heading.startswith("Ref"), -len(groups[heading])),
    )
    working = [heading for heading in groups if not heading.startswith(("Left", "Ref", "FAILED", "WRONG"))]
    description = sweep.description.format(
        ranks=ranks,
        count=sum(map(len, groups.values())),
        trained=sum(len(groups[heading]) for heading in working),
        bound=BOUND,
    )
    lines = [
        f"With transformers {transformers.__version__}, {description}",
        *(f"**{heading} ({len(groups[heading])}):** {', '.join(groups[heading])}" for heading in order),
    ]
    return "\n\n".join(textwrap.fill(line, 120, break_on_hyphens=False) for line in lines)


if __name__ == "__main__":
    main()
