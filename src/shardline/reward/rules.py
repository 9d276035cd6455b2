"""The built-in reward functions, which `reward.function` selects by name.

They take verl's parameter names, and return a dict such as `{"score": 1.0, "acc": True, "pred": "72"}`.
`acc` says whether the answer is correct, and `pred` is the answer that was found, or None.
"""

import logging
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any

from shardline.errors import UserError
from shardline.reward import answers

Result = dict[str, Any]
Rule = Callable[..., Result]

DAPO_BOX_TAIL_LENGTH = 100  # dapo accepts a box only within this many characters of the response's end.
MAX_ANSWER_TAGS = 10  # qa gives a quarter of the score to a response with more tags than this.


def gsm8k(
    solution_str: str,
    ground_truth: Any,
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> Result:
    """Compares the last number after `#### ` as a string. With `method="flexible"`, no `#### ` is needed.

    A correct number gets `score`, a wrong number gets `format_score`, and a response without one gets 0.
    """
    truths = []
    for solution in answers.accepted_answers(ground_truth):
        number = solution.rpartition("####")[2].strip().replace(",", "")
        if not re.fullmatch(r"-?[0-9.]+", number):
            raise ValueError("gsm8k needs a ground truth that is a number, or ends in '#### ' and a number.")
        truths.append(number)

    answer = answers.gsm8k_answer(solution_str, method)
    if answer is None:
        return _result(0.0, False, None)
    is_correct = answer in truths
    return _result(score if is_correct else format_score, is_correct, answer)


def math(solution_str: str, ground_truth: Any) -> Result:
    r"""Checks whether the last `\boxed{...}` is mathematically equal to the ground truth."""
    return _compare_mathematically(answers.last_box(solution_str), ground_truth)


def numina(solution_str: str, ground_truth: Any) -> Result:
    """Works like `math`, but without a box it takes what follows the last "answer is" or "answer:"."""
    answer = answers.last_box(solution_str)
    if not answer:
        statement = answers.last_match(r"(?i)answers?(?: is| are|:)[:\s]*(.+?)(?:\.\s|\.?$|\n)", solution_str)
        answer = None if statement is None else statement.strip("$* ")
    return _compare_mathematically(answer, ground_truth)


def dapo(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> Result:
    """Compares the rest of the line after the last `Answer:` in normal form, and scores 1 or -1.

    Without such a line, or with `strict_box_verify`, it compares a box near the end literally.
    """
    answer = answers.last_match(r"(?i)answer\s*:\s*([^\n]+)", solution_str[-answers.TAIL_LENGTH :])
    truths = answers.accepted_answers(ground_truth)
    if answer is None or strict_box_verify:
        answer = answers.last_box(solution_str[-DAPO_BOX_TAIL_LENGTH:])
    else:
        answer = answers.normalize_math(answer)
        truths = [answers.normalize_math(truth) for truth in truths]
    is_correct = answer in truths
    return _result(1.0 if is_correct else -1.0, is_correct, answer)


def qa(
    solution_str: str,
    ground_truth: Any,
    format_score: float = 0.0,
    score: float = 1.0,
    substring: bool = False,
) -> Result:
    """Compares the last `<answer>...</answer>` without case, punctuation and articles, as Search-R1 does.

    With `substring`, the answer only needs to contain the ground truth.
    """
    truths = [answers.normalize_words(truth) for truth in answers.accepted_answers(ground_truth)]
    answer = answers.last_match(r"(?s)<answer>(.*?)</answer>", solution_str)
    if answer is None:
        return _result(0.0, False, None)

    normalized = answers.normalize_words(answer)
    is_correct = any(truth in normalized for truth in truths) if substring else normalized in truths
    if not is_correct:
        return _result(format_score, False, answer.strip())

    tag_count = max(solution_str.count("<answer>"), solution_str.count("</answer>"))
    divisor = 4 if tag_count > MAX_ANSWER_TAGS and not substring else 1
    return _result(score / divisor, True, answer.strip())


def auto(data_source: str, solution_str: str, ground_truth: Any) -> Result:
    """Applies the rule that belongs to the row's data source."""
    rule = rule_for_source(data_source)
    if rule is None:
        raise ValueError(
            f"No built-in rule is known for the data_source {data_source!r}, only for "
            f"{', '.join(RULES_BY_SOURCE)}. "
            "Set reward.function to gsm8k, math, dapo, numina, qa or your own file.py:name."
        )
    return rule(solution_str, ground_truth)


RULES: dict[str, Rule] = {
    "gsm8k": gsm8k,
    "math": math,
    "dapo": dapo,
    "numina": numina,
    "qa": qa,
    "auto": auto,
}

# The keys are verl's names of data sources, with shell-style wildcards.
RULES_BY_SOURCE: dict[str, Rule] = {
    "openai/gsm8k": gsm8k,
    "gsm8k": gsm8k,
    "lighteval/MATH": math,
    "DigitalLearningGmbH/MATH-lighteval": math,
    "HuggingFaceH4/MATH-500": math,
    "math_dapo": dapo,
    "math": dapo,
    "math_dapo_reasoning": dapo,
    "aime*": dapo,
    "numina_*": numina,
    "searchR1_*": qa,
}


def rule_for_source(data_source: str) -> Rule | None:
    for pattern, rule in RULES_BY_SOURCE.items():
        if fnmatchcase(data_source, pattern):
            return rule
    return None


def _result(score: float, is_correct: bool, answer: str | None) -> Result:
    return {"score": score, "acc": is_correct, "pred": answer}


def _compare_mathematically(answer: str | None, ground_truth: Any) -> Result:
    # `scorer.row_check` tries each rule on an empty response. So that it finds a missing package or a bad
    # ground truth, these two lines come before the early return.
    math_verify = _import_math_verify()
    truths = [answers.last_box(truth) or truth.strip("$") for truth in answers.accepted_answers(ground_truth)]
    if not answer:
        return _result(0.0, False, answer)

    # math-verify's timeouts are off, because it reports them as wrong answers. `reward.timeout` applies
    # instead, and its timeouts are counted.
    def parse(text: str) -> Any:
        return math_verify.parse(rf"$\boxed{{{text}}}$", parsing_timeout=None)

    is_correct = answer in truths or any(
        math_verify.verify(parse(truth), parse(answer), timeout_seconds=None) for truth in truths
    )
    return _result(float(is_correct), is_correct, answer)


def _import_math_verify() -> ModuleType:
    try:
        import math_verify
    except ImportError:
        raise UserError("The math reward needs math-verify: pip install math-verify") from None
    # Otherwise every worker would warn that the timeouts are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return math_verify
