"""The environment and the reward of the GPU check's jobs."""

from typing import Any


def count_vowels(solution_str: str, **_: Any) -> float:
    return float(sum(letter in "aeiou" for letter in solution_str))


class VowelGame:
    """Rewards each turn for its vowels.

    The row fixes the number of turns, so rounding cannot change which episodes are carried over.
    """

    def reset(self, turns: int) -> None:
        self.turns_left = turns

    def step(self, response: str) -> tuple[str, float, bool]:
        self.turns_left -= 1
        return "more", count_vowels(response), self.turns_left == 0
