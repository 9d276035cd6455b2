"""Trains a tiny model of every causal type that the installed transformers has, against plain transformers.

    python tests/sweep_models.py [--ranks 2] [--write] [TYPE ...]

Each type samples, takes a step and is exported. `--write` puts the results into docs/models.md, where
types that were not run keep theirs.
"""

import argparse
import os
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import transformers

from support.families import LEFT_OUT, all_types, try_type
from support.ranks import CONTEXT, on_ranks

BOUND = 1e-4
PAGE, MARK = Path(__file__).parents[1] / "docs/models.md", "## Every type\n"


def quietly(kind, folder):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    return try_type(kind, folder)


def verdict(kind, ranks):
    """Returns the heading under which a model type is listed, and details for the console."""
    if kind in LEFT_OUT:
        return f"Left out, since {LEFT_OUT[kind]}", ""
    try:
        with tempfile.TemporaryDirectory() as folder:
            result = on_ranks(ranks, quietly, kind, folder, timeout=200)[0]
    except (AssertionError, EOFError) as error:
        return "FAILED", str(error)
    if "refused" in result:
        return f"Refused, since {result['refused'].partition(': ')[2].rstrip('.')}", ""
    worst = max(result["errors"], key=result["errors"].get)
    path_name, _, reason = result["route"].partition(",")
    details = f"{worst} {result['errors'][worst]:.1e} {tuple(result['batching'] or ())} {reason}"
    return path_name.capitalize() if result["errors"][worst] < BOUND else "WRONG", details


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", default=all_types())
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--write", action="store_true")
    options, groups = parser.parse_args(), defaultdict(list)
    CONTEXT.set_forkserver_preload(["__main__", "support.families"])
    with ThreadPoolExecutor(max(2, os.cpu_count() // options.ranks)) as pool:
        results = pool.map(lambda kind: verdict(kind, options.ranks), options.types)
        for kind, (heading, details) in zip(options.types, results, strict=True):
            print(f"{kind}: {heading}: {details}", flush=True)
            groups[heading].append(kind)
    listed = re.findall(
        r"\*\*(.+?) \(\d+\):\*\* ([^*]+)", " ".join(PAGE.read_text().partition(MARK)[2].split())
    )
    for heading, names in listed if options.write else ():
        if not_rerun := set(names.strip().split(", ")) & set(all_types()) - set(options.types):
            groups[heading] = sorted(not_rerun.union(groups[heading]))
    order = sorted(
        groups,
        key=lambda heading: (heading.startswith("Left"), heading.startswith("Ref"), -len(groups[heading])),
    )
    lines = [
        f"With transformers {transformers.__version__}, `python tests/sweep_models.py --ranks "
        f"{options.ranks}` builds a tiny random model of each of {sum(map(len, groups.values()))} types. "
        "Each samples, takes a step and is exported. The engine's, the trainer's and the export's "
        f"log-probs and the gradient's norm must be within {BOUND:g} of plain transformers.",
        *(f"**{heading} ({len(groups[heading])}):** {', '.join(groups[heading])}" for heading in order),
    ]
    print(text := "\n\n".join(textwrap.fill(line, 120, break_on_hyphens=False) for line in lines))
    if options.write:
        PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{text}\n")
    sys.exit("FAILED" in groups or "WRONG" in groups)


if __name__ == "__main__":
    main()
