"""The first step of SFT, DPO and reward models, against TRL's own trainers on the same rows.

The models are tiny and random. One has a token per character, so that it guesses some tokens right. The other
has SmolLM2's tokenizer and ChatML template.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from shardline.config.schema import DpoConfig
from shardline.trainer import LOOPS
from support.ranks import on_ranks
from support.steps import start_run, take_step
from support.supervised import supervised_config
from support.tiny import save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.sweep

TRL = "trl==1.20.0"
TRL_SCRIPT = Path(__file__).parents[1] / "support" / "trl_first_steps.py"
TOKEN_METRICS = ("entropy", "mean_token_accuracy")
METRICS = {
    "sft": TOKEN_METRICS,
    "dpo": (
        *TOKEN_METRICS,
        *(f"rewards/{name}" for name in ("chosen", "rejected", "margins", "accuracies")),
        *(f"logps/{name}" for name in ("chosen", "rejected")),
    ),
    "reward_model": ("accuracy", "margin", "min_reward", "mean_reward", "max_reward"),
}
OUR_NAMES = {"loss": "train/loss", "grad_norm": "actor/grad_norm"}

# Nothing follows the token that ends a turn, so TRL's masks are right.
PLAIN_TEMPLATE = (
    "<s>{% for message in messages %}#{{ message.role }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}#assistant:{% endif %}"
)
# TRL would train the newline after <|im_end|>, which no policy writes. This ChatML for TRL ends without one,
# and has the tags that TRL needs to find the assistant's turns. shardline gets the model's own template.
CHATML_FOR_TRL = (
    "{% for message in messages %}{{ '' if loop.first else '\n' }}<|im_start|>{{ message.role + '\n' }}"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|im_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\n<|im_start|>assistant\n' }}{% endif %}"
)

PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for prompt, chosen, rejected in [
        ("the cat sat on the", " mat, and slept there until noon.", " moon and sang"),
        ("the cat sat on the", " warm roof of the old red barn", " x"),
        ("what is 12+30?", " it is 42, since 10+30 is 40.", " it is 15"),
        ("wish me a", " good day, with sun from morning to evening!", " good night"),
        ("we saw it on", " monday", " no day at all, because the show was sold out"),
    ]
]
MARGINS = [0.5, 0.0, 1.0, 2.0, 0.25]


def turn(role, text):
    return {"role": role, "content": text.strip()}


def as_chat(pair, index):
    """Every second prompt has an earlier exchange."""
    earlier = [turn("user", "hello"), turn("assistant", "hello, how can i help?")] if index % 2 else []
    return {
        "prompt": [turn("system", "be brief."), *earlier, turn("user", pair["prompt"])],
        "chosen": [turn("assistant", pair["chosen"])],
        "rejected": [turn("assistant", pair["rejected"])],
    }


CHAT_PAIRS = [as_chat(pair, index) for index, pair in enumerate(PAIRS)]


def completions(pairs):
    return [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]


def whole(pairs, key):
    return [{key: pair["prompt"] + pair["chosen"]} for pair in pairs]


def without_prompts(pairs):
    return [{side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in pairs]


def with_margins(pairs):
    return [pair | {"margin": margin} for pair, margin in zip(pairs, MARGINS, strict=True)]


@dataclass
class Case:
    method: str
    rows: list
    tokenizer: str = "characters"
    ours: dict = field(default_factory=dict)  # shardline's settings
    theirs: dict = field(default_factory=dict)  # TRL's settings
    trl_template: str | None = None
    other_reference: bool = True


def all_cases():
    cases = {}
    for tokenizer, template in (("characters", None), ("smollm", CHATML_FOR_TRL)):
        by_format = {
            "sft-text": Case("sft", whole(PAIRS, "text"), tokenizer),
            "sft-completion": Case("sft", completions(PAIRS), tokenizer),
            "sft-chat": Case("sft", completions(CHAT_PAIRS), tokenizer, trl_template=template),
            "dpo-plain": Case("dpo", PAIRS, tokenizer),
            "dpo-plain-implicit": Case("dpo", without_prompts(PAIRS), tokenizer),
            "dpo-chat": Case("dpo", CHAT_PAIRS, tokenizer, trl_template=template),
            "dpo-chat-implicit": Case("dpo", without_prompts(CHAT_PAIRS), tokenizer, trl_template=template),
            "reward-plain": Case("reward_model", with_margins(PAIRS), tokenizer),
            "reward-plain-implicit": Case("reward_model", without_prompts(PAIRS), tokenizer),
            "reward-chat": Case("reward_model", CHAT_PAIRS, tokenizer),
            "reward-chat-implicit": Case(
                "reward_model", with_margins(without_prompts(CHAT_PAIRS)), tokenizer
            ),
        }
        cases |= {f"{name}-{tokenizer}": case for name, case in by_format.items()}

    cases["sft-messages"] = Case(
        "sft",
        whole(CHAT_PAIRS, "messages"),
        "smollm",
        theirs={"assistant_only_loss": True},
        trl_template=CHATML_FOR_TRL,
    )
    cases["sft-packed"] = Case("sft", completions(PAIRS), theirs={"packing": True})
    cases["dpo-own-reference"] = Case("dpo", PAIRS, other_reference=False)
    for loss in get_args(get_type_hints(DpoConfig)["loss"]):
        smoothing = 0.2 if loss == "robust" else 0.0
        cases[f"dpo-{loss}"] = Case(
            "dpo",
            PAIRS,
            ours={"dpo.loss": loss, "dpo.beta": 0.3, "dpo.label_smoothing": smoothing},
            theirs={"loss_type": [loss], "beta": 0.3, "label_smoothing": smoothing},
        )
    cases["dpo-sft-weight"] = Case(
        "dpo",
        CHAT_PAIRS,
        ours={"dpo.sft_weight": 0.5, "train.max_tokens_per_rank": 4},  # One pair in each micro-batch.
        theirs={"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]},
    )
    return cases


CASES = all_cases()


def save_models(folder, tokenizer):
    """Returns the folders of a language model, another one for the reference, and a classifier."""
    sizes = {"vocab_size": max(64, len(tokenizer))}
    folders = {
        "policy": save_tiny_model(folder / "policy", **sizes),
        "reference": save_tiny_model(folder / "reference", initializer_range=0.15, **sizes),
        "classifier": save_tiny_model(
            folder / "classifier", kind=AutoModelForSequenceClassification, num_labels=1, **sizes
        ),
    }
    for path in folders.values():
        tokenizer.save_pretrained(path)
    return folders


def our_first_steps(configs):
    metrics = {}
    for name, config in configs.items():
        with ExitStack() as stack:
            _, metrics[name] = take_step(start_run(config, stack), LOOPS[config.train.method].train_step)
    return metrics


def trl_first_steps(jobs, folder):
    # TRL's dependencies are in the tests' environment already.
    install = ["pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target"]
    subprocess.run([sys.executable, "-m", "uv", *install, folder / "packages", TRL], check=True)
    (folder / "jobs.json").write_text(json.dumps(jobs))
    environment = os.environ | {"PYTHONPATH": str(folder / "packages"), "HF_HUB_OFFLINE": "1"}
    # With -P, the script's neighbours cannot shadow the modules that TRL imports.
    subprocess.run([sys.executable, "-P", TRL_SCRIPT, folder], env=environment, check=True)
    return json.loads((folder / "logs.json").read_text())


@pytest.fixture(scope="module")
def first_steps(tmp_path_factory):
    """For each case, our metrics and TRL's."""
    folder = tmp_path_factory.mktemp("trl")
    characters = tiny_tokenizer(chat_template=PLAIN_TEMPLATE)
    characters.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    smollm = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    models = {
        "characters": save_models(folder / "characters", characters),
        "smollm": save_models(folder / "smollm", smollm),
    }

    configs = {}
    jobs = {}
    for name, case in CASES.items():
        model = models[case.tokenizer]["classifier" if case.method == "reward_model" else "policy"]
        settings = dict(case.ours)
        if case.method == "dpo" and case.other_reference:
            settings["kl.reference"] = models[case.tokenizer]["reference"]
        configs[name] = supervised_config(case.method, model, folder / name, settings, case.rows)
        jobs[name] = {
            "method": case.method,
            "model": model,
            "reference": settings.get("kl.reference"),
            "rows": case.rows,
            "template": case.trl_template,
            "settings": case.theirs,
        }
    theirs = trl_first_steps(jobs, folder)
    [ours] = on_ranks(1, our_first_steps, configs)
    return {name: (ours[name], theirs[name]) for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_the_first_step_logs_what_trl_logs(first_steps, name):
    ours, theirs = first_steps[name]
    case = CASES[name]
    keys = ["loss", "grad_norm", "num_tokens", *METRICS[case.method]]
    if not case.other_reference:  # The two rewards are zero, so rounding decides which is larger.
        keys.remove("rewards/accuracies")
    expected = {key: theirs[key] for key in keys}
    # Both tokenizers pad with their stop token, and a text is scored before its padding. We never read that
    # token, so we do not count it. Only SmolLM2's template ends with something else.
    is_chatml = case.tokenizer == "smollm" and "chat" in name
    if case.method == "reward_model" and not is_chatml:
        expected["num_tokens"] -= 2 * len(case.rows)
    assert {key: ours[OUR_NAMES.get(key, key)] for key in keys} == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_no_metric_agrees_only_by_being_zero(first_steps):
    for method, keys in METRICS.items():
        logs = [first_steps[name][1] for name, case in CASES.items() if case.method == method]
        assert all(any(abs(log[key]) > 1e-3 for log in logs) for key in keys)
