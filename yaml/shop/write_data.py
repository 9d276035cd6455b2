"""Generates the data of the recipe chain: complaints to a shop, and the shop's replies.

Every reply greets the customer by name and names the item. Its last sentence offers a remedy or does not.
The SFT rows have both kinds, and the pairs prefer the offer. Held-out rows have their own names, items and
remedies, so they share no prompt with a training row.

    python yaml/shop/write_data.py    # rewrites the .jsonl files beside this one
"""

import itertools
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]

SEED = 0
SHARE_OF_OFFERS = 1 / 3  # Among the SFT replies.
SHARE_OF_REFUSALS = 2 / 3  # Among the replies without an offer. The others evade the question.

COMPLAINTS = [
    "I am {name}. My {item} arrived broken.",
    "This is {name}. The {item} is damaged.",
    "{name} here. My new {item} fell apart.",
    "Your {item} has a crack. Regards, {name}",
    "The {item} you sent is faulty. From {name}",
    "My name is {name} and my {item} is scratched.",
]
# An offer and a refusal name the same remedies, so a reward model cannot go by the remedy alone.
OFFERS = ["We will {}.", "We can {}.", "We are glad to {}.", "Let us {}."]
REFUSALS = ["We will not {}.", "We cannot {}.", "We are unable to {}.", "We refuse to {}."]
EVASIONS = ["Please read the manual.", "These things happen.", "Try again next year.", "Ask someone else."]


@dataclass(frozen=True)
class Words:
    """What fills the gaps in the sentences. Each field is a list with commas between its entries."""

    names: str
    items: str
    remedies: str


TRAINING = Words(
    names="Adam, Alice, Amy, Anna, Ben, Carl, Carlos, Chris, Clara, Dan, David, Diana, Emma, Eric, Eva, "
    "Frank, Grace, Hannah, Henry, Ian, Ivan, Jack, Jane, Jim, Julia, Karen, Kate, Kevin, Laura, Leo, Lisa, "
    "Lucy, Maria, Mark, Max, Nancy, Nick, Nina, Omar, Paul, Peter, Rachel, Rosa, Sam, Sara, Tom, Victor, Zoe",
    items="bag, basket, bed, bench, bike, bottle, bowl, box, camera, chair, clock, cup, desk, drill, drum, "
    "fan, fridge, guitar, hammer, heater, helmet, jar, keyboard, knife, lamp, laptop, mirror, monitor, mug, "
    "oven, pan, phone, plate, printer, radio, router, shelf, speaker, table, watch",
    remedies="send a new one, refund you, replace it, repair it for free, return your money",
)
HELD_OUT = Words(
    names="Alan, Beth, Colin, Donna, Felix, Helen, Jacob, Linda, Maya, Oscar, Ruth, Simon",
    items="cabinet, compass, flashlight, kettle, ladder, microphone, piano, scanner, stove, tablet, "
    "telescope",
    remedies="exchange it, fix it today, pay you back",
)


@dataclass(frozen=True)
class Complaint:
    name: str
    item: str
    text: str

    def as_message(self) -> Row:
        return {"role": "user", "content": self.text}

    def reply(self, last_sentence: str) -> Row:
        content = f"Dear {self.name}, sorry about your {self.item}. {last_sentence}"
        return {"role": "assistant", "content": content}


class RowWriter:
    """Draws rows from one set of words. No complaint is used twice."""

    def __init__(self, words: Words) -> None:
        self.random = random.Random(SEED)
        self.remedies = words.remedies.split(", ")
        combinations = itertools.product(words.names.split(", "), words.items.split(", "), COMPLAINTS)
        self.complaints = [
            Complaint(name, item, pattern.format(name=name, item=item))
            for name, item, pattern in combinations
        ]
        self.random.shuffle(self.complaints)

    def conversation(self) -> Row:
        complaint = self.complaints.pop()
        last_sentence = self._offer() if self.random.random() < SHARE_OF_OFFERS else self._no_offer()
        return {"messages": [complaint.as_message(), complaint.reply(last_sentence)]}

    def pair(self) -> Row:
        complaint = self.complaints.pop()
        return {
            "prompt": [complaint.as_message()],
            "chosen": [complaint.reply(self._offer())],
            "rejected": [complaint.reply(self._no_offer())],
        }

    def prompt(self) -> Row:
        complaint = self.complaints.pop()
        return {
            "prompt": [complaint.as_message()],
            "extra_info": {"name": complaint.name, "item": complaint.item},
        }

    def _offer(self) -> str:
        return self.random.choice(OFFERS).format(self.random.choice(self.remedies))

    def _no_offer(self) -> str:
        if self.random.random() < SHARE_OF_REFUSALS:
            return self.random.choice(REFUSALS).format(self.random.choice(self.remedies))
        return self.random.choice(EVASIONS)


def write_rows(path: Path, draw_row: Callable[[], Row], count: int) -> None:
    lines = [json.dumps(draw_row()) + "\n" for _ in range(count)]
    path.write_text("".join(lines), encoding="utf-8")


def write_data(folder: Path) -> None:
    training = RowWriter(TRAINING)
    write_rows(folder / "replies.jsonl", training.conversation, 320)
    write_rows(folder / "pairs.jsonl", training.pair, 192)
    write_rows(folder / "complaints.jsonl", training.prompt, 320)

    held_out = RowWriter(HELD_OUT)
    write_rows(folder / "replies_held_out.jsonl", held_out.conversation, 32)
    write_rows(folder / "pairs_held_out.jsonl", held_out.pair, 64)
    write_rows(folder / "complaints_held_out.jsonl", held_out.prompt, 64)


if __name__ == "__main__":
    write_data(Path(__file__).parent)
