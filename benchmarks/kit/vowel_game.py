"""The environment of the GPU check's jobs."""


class VowelGame:
    """Rewards each turn for its vowels.

    The row fixes the number of turns, so rounding cannot change which episodes are carried over.
    """

    def reset(self, turns: int) -> None:
        self.turns_left = turns

    def step(self, response: str) -> tuple[str, float, bool]:
        self.turns_left -= 1
        vowels = sum(letter in "aeiou" for letter in response)
        return "more", float(vowels), self.turns_left == 0
