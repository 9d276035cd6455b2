"""Writes the tutorial's two CSV files from sentence patterns, with a fixed seed.

    python examples/tutorial/write_data.py [FOLDER]

Each row has a customer's message, a subject line for it, and the order number. Only about a third of the
subject lines name the order, which leaves something for reinforcement learning to teach.
"""

import csv
import random
import sys
from pathlib import Path

TRAINING_ITEMS = ["lamp", "kettle", "desk", "jacket", "printer", "chair", "camera", "rug", "clock", "phone"]
HELD_OUT_ITEMS = ["mirror", "bicycle", "guitar", "helmet", "sofa", "watch"]

# The word that a subject line uses for each problem, and the ways in which customers describe it.
PROBLEMS = {
    "Broken": ["arrived in pieces", "has a big crack in it", "stopped working today"],
    "Missing": ["never arrived", "was not in the box", "has still not come"],
    "Wrong": ["is not the one I chose", "came in another color", "is the wrong size"],
}
MESSAGES = [
    "Hello, the {item} from order {order} {complaint}.",
    "My {item} {complaint}. The order number is {order}.",
    "About order {order}: the {item} {complaint}. Please help!",
]
SHARE_WITH_ORDER = 1 / 3


def make_row(items: list[str], rng: random.Random) -> dict[str, str]:
    item = rng.choice(items)
    problem = rng.choice(list(PROBLEMS))
    order = str(rng.randrange(100, 1000))
    message = rng.choice(MESSAGES).format(item=item, order=order, complaint=rng.choice(PROBLEMS[problem]))
    subject = f"{problem} {item}"
    if rng.random() < SHARE_WITH_ORDER:
        subject += f" in order {order}"
    return {"message": message, "subject": subject, "order": order}


def write_file(path: Path, items: list[str], num_rows: int, rng: random.Random) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["message", "subject", "order"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(make_row(items, rng) for _ in range(num_rows))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    rng = random.Random(0)
    write_file(folder / "tickets.csv", TRAINING_ITEMS, 96, rng)
    write_file(folder / "held_out.csv", HELD_OUT_ITEMS, 32, rng)
