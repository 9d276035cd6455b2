"""Shows how well sampling hides the time of an environment whose delays vary tenfold.

The same episodes run with and without delays. Without them, the time is the engine's own work. The slowest
episode is the one with the longest delays, run alone.
"""

import random
import tempfile
import time
from pathlib import Path

from kit.synthetic import save_model

import shardline

NUM_EPISODES = 32
NUM_TURNS = 4
TOKENS_PER_TURN = 8
MIN_DELAY_SECONDS = 0.2
MAX_DELAY_SECONDS = 2.0


def delays_of(episode: int) -> list[float]:
    """Returns an episode's delay after each turn, drawn from a log-uniform distribution."""
    generator = random.Random(episode)
    ratio = MAX_DELAY_SECONDS / MIN_DELAY_SECONDS
    return [MIN_DELAY_SECONDS * ratio ** generator.random() for _ in range(NUM_TURNS)]


class SlowEnvironment:
    def reset(self, episode: int, sleeps: bool) -> None:
        self.delays = delays_of(episode) if sleeps else [0.0] * NUM_TURNS

    def step(self, response: str) -> tuple[str, float, bool]:
        time.sleep(self.delays.pop())
        return "anobservation", 0.0, False


def rollout_seconds(model: str, folder: Path, episodes: list[int], sleeps: bool) -> float:
    """Returns the time of a second rollout, because the first also starts the workers."""
    settings = {
        "model.path": model,
        "rollout": {"samples_per_prompt": 1, "max_new_tokens": TOKENS_PER_TURN, "ignore_eos": True},
        "agent": {"max_turns": NUM_TURNS, "max_tokens": 256},
        "algorithm.advantage": "reinforce_plus_plus",
        "kl.coef": 0,
        "train": {"steps": 1, "prompts_per_step": len(episodes)},
        "output": {"dir": tempfile.mkdtemp(dir=folder), "trackers": []},
    }
    rows = [{"prompt": "question" * 4, "episode": episode, "sleeps": sleeps} for episode in episodes]
    with shardline.Run(settings, data=rows, environment=SlowEnvironment) as run:
        for _ in run.steps():
            shardline.reshard(run.actor, run.engine)
            run.score(run.rollout())
            start = time.perf_counter()
            run.score(run.rollout())
            seconds = time.perf_counter() - start
    return seconds


def main() -> None:
    episodes = list(range(NUM_EPISODES))
    slowest_episode = max(episodes, key=lambda episode: sum(delays_of(episode)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = save_model(folder / "model", "SmolLM2-135M")
        engine_alone = rollout_seconds(model, folder, episodes, sleeps=False)
        slowest_alone = rollout_seconds(model, folder, [slowest_episode], sleeps=True)
        together = rollout_seconds(model, folder, episodes, sleeps=True)

    delays_by_turn = zip(*(delays_of(episode) for episode in episodes), strict=True)
    in_lockstep = engine_alone + sum(max(delays) for delays in delays_by_turn)
    ratio = together / max(engine_alone, slowest_alone)
    print(f"The engine's own work: {engine_alone:.1f} s. The slowest episode: {slowest_alone:.1f} s.")
    print(f"All together: {together:.1f} s, {ratio:.2f} times the longer of the two.")
    print(f"Waiting for all delays after each turn would take {in_lockstep:.1f} s.")


if __name__ == "__main__":
    main()
