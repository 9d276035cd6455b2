"""A task of reasoning-gym whose answer is a whole number. The data's `task` column names it."""

import re

import reasoning_gym

# The default questions are too hard for a very small model.
EASY_SETTINGS = {
    "chain_sum": {"max_terms": 2, "max_digits": 1},
    "gcd": {"max_value": 12},
    "leg_counting": {"min_animals": 1, "max_animals": 1, "max_instances": 2},
}


class ReasoningTask:
    def reset(self, task: str, seed: int) -> str:
        """All episodes of a group get the same seed, and so the same question."""
        self.dataset = reasoning_gym.create_dataset(task, size=1, seed=seed, **EASY_SETTINGS.get(task, {}))
        self.entry = self.dataset[0]
        return "\n" + self.entry["question"]

    def step(self, response: str) -> tuple[str, float, bool]:
        """A small model wraps its answer in a sentence, so only its last number is scored."""
        numbers = re.findall(r"-?\d+", response)
        answer = numbers[-1] if numbers else None
        return "", self.dataset.score_answer(answer, self.entry), True
