"""Teaches a small GPT-2 to write without the letter e, with a reward written in Python.

torchrun --nproc_per_node=2 examples/own_reward.py [key.path=value ...] [--restart]
"""

import re
import sys

import shardline


def words_without_e(solution_str):
    words = re.findall(r"[a-z]+", solution_str.lower())
    good = {word for word in words if "e" not in word}  # a set, so that repeating a word earns nothing
    return {"score": len(good) / 16, "words": len(words)}


if __name__ == "__main__":
    overrides = [argument for argument in sys.argv[1:] if argument != "--restart"]
    settings = ["reward.model=null", "reward.label=null", "output.dir=runs/no_e", *overrides]
    config = shardline.load_config("grpo.yaml", settings)
    shardline.train(config, reward=words_without_e, restart="--restart" in sys.argv)
