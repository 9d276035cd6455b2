"""Pictures of traffic lights. Every row asks the same question, so only a model that looks can answer it.

`python traffic_lights.py` draws the pictures again, into the two parquet files beside it.
"""

import io
import random
import re
from pathlib import Path

QUESTION = "<image>Name the colour of the light."
SIDE = 256  # pixels
# Each lamp's place from the top, and the colours that it may shine in.
LAMPS = {
    "red": (0, ["red", "crimson", "firebrick"]),
    "yellow": (1, ["yellow", "gold"]),
    "green": (2, ["lime", "limegreen", "green"]),
}
SKIES = ["white", "lightblue", "lightgrey", "skyblue", "beige", "lavender"]


def right_word(solution_str: str, ground_truth: str) -> dict[str, float]:
    is_right = re.findall(r"[a-z]+", solution_str.lower()) == [ground_truth]
    return {"score": float(is_right), "acc": float(is_right)}


def draw(answer: str, dice: random.Random) -> bytes:
    """Returns a PNG file with a traffic light of a random size, at a random place."""
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (SIDE, SIDE), dice.choice(SKIES))
    pen = ImageDraw.Draw(picture)
    width = dice.randint(56, 80)
    left = dice.randint(0, SIDE - width)
    top = dice.randint(0, SIDE - 3 * width)
    pen.rectangle((left, top, left + width, top + 3 * width), fill="black")
    lit_place, colours = LAMPS[answer]
    for place in range(3):
        colour = dice.choice(colours) if place == lit_place else "#333333"
        lamp_top = top + place * width
        pen.ellipse((left + 4, lamp_top + 4, left + width - 4, lamp_top + width - 4), fill=colour)
    file = io.BytesIO()
    picture.quantize(4).save(file, "PNG", optimize=True)
    return file.getvalue()


def write_rows(name: str, count: int, dice: random.Random) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    answers = list(LAMPS) * (count // len(LAMPS))
    rows = [
        {"prompt": QUESTION, "images": [{"bytes": draw(answer, dice)}], "answer": answer}
        for answer in answers
    ]
    pq.write_table(pa.Table.from_pylist(rows), Path(__file__).with_name(name))


if __name__ == "__main__":
    dice = random.Random(0)
    write_rows("traffic_lights.parquet", 48, dice)
    write_rows("traffic_lights_held_out.parquet", 48, dice)
