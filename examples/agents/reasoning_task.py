"""Any task of reasoning-gym as an environment. The data's `task` column names it."""

import reasoning_gym


class ReasoningTask:
    def reset(self, task: str, seed: int) -> str:
        """All episodes of a group get the same seed, and so the same question."""
        self.dataset = reasoning_gym.create_dataset(task, size=1, seed=seed)
        self.entry = self.dataset[0]
        return "\n" + self.entry["question"]

    def step(self, response: str) -> tuple[str, float, bool]:
        score = self.dataset.score_answer(response.strip(), self.entry)
        return "", score, True
