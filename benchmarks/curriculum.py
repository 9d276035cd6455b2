"""Counts the tokens that GRPO samples to reach a held-out score, with data.curriculum and without it.

    python benchmarks/curriculum.py           both sides on three seeds, in a few minutes on one core
    python benchmarks/curriculum.py --tune    no curriculum, at five learning rates (far slower)

The task is to encipher a word of four letters, letter by letter. The script pre-trains a tiny model that is
sure of some letters, unsure of others, and knows nothing of the rest. The training words are of three kinds:

    easy        45%   only sure letters, so the model nearly always solves them
    learnable   10%   one or two unsure letters among sure ones
    hard        45%   only unknown letters, so the model nearly never solves them

The held-out score is the greedy accuracy on learnable words that are in neither the training data nor the
pre-training, and it is measured after every step. A seed chooses the training words, their order and the
samples. Both sides get the same settings. The learning rate is the one with which the side *without* the
curriculum needed the fewest tokens under --tune. That rate and the curriculum's rule were chosen on seeds
1 to 3, so the comparison uses three other seeds.

Single runs vary several-fold. The last letter to be learned is often in only one training word, and the run
then waits for a lucky sample of that word.
"""

import argparse
import json
import random
import string
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from kit.synthetic import save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardline

LETTERS = string.ascii_lowercase
SURE = LETTERS[:8]
UNSURE = LETTERS[8:20]
UNKNOWN = LETTERS[20:]
CIPHER = dict(zip(LETTERS, random.Random(0).sample(LETTERS, len(LETTERS)), strict=True))
WORD_LENGTH = 4
UNSURE_ACCURACY = 0.15  # In pre-training. Otherwise the label is one of two fixed wrong letters.
PRETRAINING_STEPS = 500

NUM_TRAINING_WORDS = 200
LEARNABLE_SHARE = 0.1
NUM_HELD_OUT_WORDS = 200
TARGET_SCORE = 0.9
MAX_STEPS = 300
SEEDS = (4, 5, 6)
TUNING_SEEDS = (1, 2, 3)
TUNING_RATES = (2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3)
LEARNING_RATE = 2e-3


class Outcome(NamedTuple):
    reached_target: bool
    steps: int
    sampled_tokens: int  # In training. Validation is not counted.
    score: float  # The last held-out score.
    uniform_share: float  # Of all sampled groups: those whose samples all got the same score.

    def __str__(self) -> str:
        result = "reached" if self.reached_target else "did NOT reach"
        return (
            f"{result} {TARGET_SCORE} (score {self.score:.3f}) in {self.steps} steps and "
            f"{self.sampled_tokens:,} tokens; {self.uniform_share:.0%} of the groups were uniform"
        )


# The data


def easy_word(generator: random.Random) -> str:
    return "".join(generator.choices(SURE, k=WORD_LENGTH))


def learnable_word(generator: random.Random) -> str:
    letters = generator.choices(SURE, k=WORD_LENGTH)
    for place in generator.sample(range(WORD_LENGTH), generator.choice((1, 2))):
        letters[place] = generator.choice(UNSURE)
    return "".join(letters)


def hard_word(generator: random.Random) -> str:
    return "".join(generator.choices(UNKNOWN, k=WORD_LENGTH))


def distinct_words(
    make_word: Callable[[random.Random], str], count: int, generator: random.Random, excluded: list[str]
) -> list[str]:
    words: list[str] = []
    while len(words) < count:
        word = make_word(generator)
        if word not in words and word not in excluded:
            words.append(word)
    return words


HELD_OUT_WORDS = distinct_words(learnable_word, NUM_HELD_OUT_WORDS, random.Random("held out"), excluded=[])


def training_words(seed: int) -> list[str]:
    generator = random.Random(seed)
    num_learnable = round(LEARNABLE_SHARE * NUM_TRAINING_WORDS)
    num_easy = (NUM_TRAINING_WORDS - num_learnable) // 2
    words: list[str] = []
    while not set(UNSURE) <= set("".join(words)):  # A letter that is in no word could not be learned.
        words = distinct_words(learnable_word, num_learnable, generator, HELD_OUT_WORDS)
    words += distinct_words(easy_word, num_easy, generator, excluded=[])
    return words + distinct_words(hard_word, num_easy, generator, excluded=[])


def as_rows(words: list[str]) -> list[dict[str, str]]:
    """The digit 0 separates a word from its answer."""
    return [{"prompt": f"{word}0", "answer": "".join(CIPHER[letter] for letter in word)} for word in words]


def exact_match(solution_str: str, ground_truth: str) -> float:
    return float(solution_str == ground_truth)


# The model


def noisy_label(letter: str, generator: random.Random) -> str:
    if letter in UNKNOWN:
        return generator.choice(LETTERS)
    if letter in SURE or generator.random() < UNSURE_ACCURACY:
        return CIPHER[letter]
    return LETTERS[LETTERS.index(CIPHER[letter]) - generator.choice((1, 2))]


def pretrain(folder: Path) -> str:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 40}
    save_model(folder, "small", tie_word_embeddings=False, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, PRETRAINING_STEPS)
    generator = random.Random("pre-training")
    letter_pool = 2 * SURE + LETTERS  # A sure letter is three times as frequent as any other.
    for _ in range(PRETRAINING_STEPS):
        words = ["".join(generator.choices(letter_pool, k=WORD_LENGTH)) for _ in range(64)]
        texts = [
            f"{word}0" + "".join(noisy_label(letter, generator) for letter in word)
            for word in words
            if word not in HELD_OUT_WORDS
        ]
        ids = torch.tensor(tokenizer(texts)["input_ids"])
        labels = ids.clone()
        labels[:, :-WORD_LENGTH] = -100  # Only the answer is trained.
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return str(folder)


# The runs


def train_to_target(model: str, seed: int, learning_rate: float, curriculum: bool) -> Outcome:
    held_out_scores = []

    def record(step: int, metrics: dict[str, float]) -> bool:
        score = metrics.get("val-core/default/reward/mean@1")
        if score is not None:
            held_out_scores.append(score)
        return score is not None and score >= TARGET_SCORE

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "seed": seed,
            "model.path": model,
            "data.curriculum": curriculum,
            "rollout.engine": "torch",
            "rollout.samples_per_prompt": 8,
            "rollout.max_new_tokens": WORD_LENGTH,
            "rollout.ignore_eos": True,
            "algorithm.advantage": "grpo",
            "kl.coef": 0,
            "actor.lr": learning_rate,
            "reward.workers": 1,
            "train.steps": MAX_STEPS,
            "train.prompts_per_step": 16,
            "output": {"dir": folder, "validate_every": 1, "save_every": 0, "samples": "all", "trackers": []},
        }
        rows = as_rows(training_words(seed))
        shardline.train(
            settings, exact_match, data=rows, validation=as_rows(HELD_OUT_WORDS), callbacks=[record]
        )
        return read_outcome(Path(folder), held_out_scores[-1])


def read_outcome(run_folder: Path, score: float) -> Outcome:
    """Counts what the run has sampled, from the samples that it has written."""
    files = list(run_folder.glob("samples/step-*.jsonl"))
    sampled_tokens = 0
    is_uniform = []
    for file in files:
        samples = [json.loads(line) for line in file.read_text().splitlines()]
        sampled_tokens += sum(len(sample["response_ids"]) for sample in samples)
        scores_by_group = defaultdict(set)
        # A step can have several groups of one row. The n-th sample with a given number is in its n-th group.
        times_seen: Counter[tuple[int, int]] = Counter()
        for sample in samples:
            times_seen[sample["row"], sample["sample"]] += 1
            group = (sample["row"], times_seen[sample["row"], sample["sample"]])
            scores_by_group[group].add(sample["score"])
        is_uniform += [len(scores) == 1 for scores in scores_by_group.values()]
    return Outcome(score >= TARGET_SCORE, len(files), sampled_tokens, score, fmean(is_uniform))


def run_seeds(model: str, seeds: Sequence[int], learning_rate: float, curriculum: bool) -> list[Outcome]:
    outcomes = []
    for seed in seeds:
        outcome = train_to_target(model, seed, learning_rate, curriculum)
        print(f"seed={seed} actor.lr={learning_rate:g} data.curriculum={curriculum}: {outcome}", flush=True)
        outcomes.append(outcome)
    return outcomes


def compare(model: str, learning_rate: float) -> None:
    plain = run_seeds(model, SEEDS, learning_rate, curriculum=False)
    with_curriculum = run_seeds(model, SEEDS, learning_rate, curriculum=True)
    if not all(outcome.reached_target for outcome in with_curriculum):
        raise SystemExit(f"The curriculum missed the target in {MAX_STEPS} steps, so there is no ratio.")
    for seed, before, after in zip(SEEDS, plain, with_curriculum, strict=True):
        print(f"Seed {seed}: {describe_saving([before], [after])}")
    print(f"All seeds together: {describe_saving(plain, with_curriculum)}")


def describe_saving(plain: list[Outcome], with_curriculum: list[Outcome]) -> str:
    tokens_before = sum(outcome.sampled_tokens for outcome in plain)
    tokens_after = sum(outcome.sampled_tokens for outcome in with_curriculum)
    saving = f"{1 - tokens_after / tokens_before:.0%} fewer sampled tokens"
    if all(outcome.reached_target for outcome in plain):
        return f"{saving}."
    return f"at least {saving}, since a run without the curriculum stopped short of the target."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tune", action="store_true", help="try each learning rate without the curriculum")
    parser.add_argument("--lr", type=float, default=LEARNING_RATE, help="the learning rate of both sides")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        model = pretrain(Path(folder))
        if arguments.tune:
            for learning_rate in TUNING_RATES:
                run_seeds(model, TUNING_SEEDS, learning_rate, curriculum=False)
        else:
            compare(model, arguments.lr)


if __name__ == "__main__":
    main()
