"""Sends damaged requests to an endpoint that it starts on the loopback address, until the time is up.

    PYTHONPATH=src python tests/fuzz_endpoint.py --seconds 120 [--seed 0]

It prints each request that gets neither a reply nor a proper error, and then exits with status 1.
"""

import argparse
import sys

from support.endpoint_fuzzing import fuzz


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    outcome = fuzz(options.seed, seconds=options.seconds)
    for failure in outcome.failures:
        print(failure)
    print(f"Requests by status: {outcome.statuses}. {len(outcome.failures)} failures")
    return int(bool(outcome.failures))


if __name__ == "__main__":
    sys.exit(main())
