"""Shows how well sampling hides the time of an environment whose delays vary tenfold.

The same episodes run with and without delays. Without, sampling is the engine's own work. The slowest episode
is the one with the longest delays, played alone.
"""

import random
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from kit.synthetic import grpo_config, save_model

from shardline.config.user_objects import UserObjects
from shardline.parallel.mesh import Mesh
from shardline.trainer import Trainer

EPISODES, TURNS, TOKENS, SHORTEST, LONGEST = 32, 4, 8, 0.2, 2.0


def delays(number: int) -> list[float]:
    dice = random.Random(number)
    return [SHORTEST * (LONGEST / SHORTEST) ** dice.random() for _ in range(TURNS)]


class Slow:
    def reset(self, number: int, waits: bool) -> None:
        self.delays = delays(number)
        self.waits = waits

    def step(self, response: str) -> tuple[str, float, bool]:
        time.sleep(self.delays.pop() * self.waits)
        return "anobservation", 0.0, False


def seconds(model: str, folder: Path, numbers: list[int], waits: bool) -> float:
    """Of the second round, when the workers have started."""
    settings = {
        "data.train": ["<rows>"],
        "agent.environment": "<given>",
        "agent.max_turns": TURNS,
        "kl.coef": 0,
    }
    settings |= {
        "rollout.max_new_tokens": TOKENS,
        "train.prompts_per_step": len(numbers),
        "kl.placement": "reward",
    }
    settings |= {"rollout.samples_per_prompt": 1, "algorithm.advantage": "reinforce_plus_plus"}
    rows = [{"prompt": "question" * 4, "number": number, "waits": waits} for number in numbers]
    with ExitStack() as stack:
        config = grpo_config(
            model, settings | {"output.dir": tempfile.mkdtemp(dir=folder), "agent.max_tokens": 256}
        )
        trainer = Trainer(
            config, Mesh(config.parallel), stack, UserObjects(rows={"<rows>": rows}, environment=Slow)
        )
        trainer.refresh_engine()
        for _ in range(2):
            start = time.perf_counter()
            trainer.sampler.sample(trainer.stream)[1]()
        return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, numbers = Path(scratch), list(range(EPISODES))
        model = save_model(folder / "model", "SmolLM2-135M")
        engine = seconds(model, folder, numbers, waits=False)
        slowest = seconds(model, folder, [max(numbers, key=lambda number: sum(delays(number)))], waits=True)
        together = seconds(model, folder, numbers, waits=True)
    in_step = engine + sum(map(max, zip(*map(delays, numbers), strict=True)))
    print(f"The engine's own work: {engine:.1f} s. The slowest episode: {slowest:.1f} s.")
    print(
        f"All together: {together:.1f} s, {together / max(engine, slowest):.2f} times the longer of the two."
    )
    print(f"Waiting for all delays after each turn would take {in_step:.1f} s.")


if __name__ == "__main__":
    main()
