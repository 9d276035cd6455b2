"""Feeds damaged turns to every tool-call parser and to Conversation, until the time is up.

    PYTHONPATH=src python tests/fuzz_parsers.py --seconds 120 [--seed 0]

It prints each turn that raises an error or breaks a check, and then exits with status 1.
"""

import argparse
import sys
import time
import traceback
from random import Random

from support.chat_formats import FORMATS, damaged_turn, renderer_for, survive_turn

MAX_FAILURES = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    random = Random(options.seed)
    deadline = time.monotonic() + options.seconds
    num_turns = 0
    num_failures = 0
    while time.monotonic() < deadline and num_failures < MAX_FAILURES:
        name = random.choice(list(FORMATS))
        ids = damaged_turn(name, random)
        errors_as_text = random.random() < 0.5
        num_turns += 1
        try:
            survive_turn(renderer_for(name), ids, errors_as_text)
        except Exception:
            num_failures += 1
            print(f"{name}, {errors_as_text=}: {renderer_for(name).decode(ids)!r}")
            traceback.print_exc(limit=-3, file=sys.stdout)
    print(f"{num_turns:,} turns, {num_failures} failures")
    return int(num_failures > 0)


if __name__ == "__main__":
    sys.exit(main())
