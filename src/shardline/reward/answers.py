"""Extracts answers from responses, and normalizes answers and ground truths for the built-in rules."""

import re
import string
from decimal import Decimal
from typing import Any

TAIL_LENGTH = 300  # The rules gsm8k and dapo search only this many characters at the end of a response.
UNITS = (
    "square|ways|integers|dollars|mph|inches|hours|km|units|points|feet|minutes|digits|cents|degrees"
    "|cm|gm|pounds|meters|meals|edges|students|multiples"
)


def last_match(pattern: str, text: str) -> str | None:
    """Returns the pattern's last match, or that match's group if the pattern has one."""
    matches = re.findall(pattern, text)
    return matches[-1] if matches else None


def gsm8k_answer(solution_str: str, method: str = "strict") -> str | None:
    """Returns the last number after `#### `, or with the method `flexible` the last number of all."""
    tail = solution_str[-TAIL_LENGTH:]
    if method == "strict":
        numbers = [number.replace(",", "") for number in re.findall(r"#### (-?[0-9.,]+)", tail)]
    elif method == "flexible":
        numbers = [number for number in re.findall(r"-?[0-9.,]+", tail) if number != "."]
    else:
        raise ValueError(f"reward.kwargs.method is {method!r}; it must be strict or flexible.")
    return numbers[-1] if numbers else None


def last_box(text: str) -> str | None:
    r"""Returns the content of the last `\boxed{...}` or `\boxed ...`, or None if it is absent or unclosed."""
    _, command, rest = text.rpartition(r"\boxed")
    if not command:
        return None
    rest = rest.lstrip()
    if not rest.startswith("{"):  # Without braces, the content ends with the formula or the line.
        content = re.split(r"[$\n]", rest)[0].strip()
        return content or None

    depth = 0
    for match in re.finditer(r"\\.|[{}]", rest):  # The first alternative skips the escaped \{ and \}.
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            return rest[1 : match.start()].strip()
    return None


def normalize_words(text: str) -> str:
    """Removes case, punctuation, articles and extra whitespace."""
    without_punctuation = text.lower().translate(str.maketrans("", "", string.punctuation))
    without_articles = re.sub(r"\b(?:an?|the)\b", " ", without_punctuation)
    return " ".join(without_articles.split())


def normalize_math(answer: str) -> str:
    """Returns the normal form of Minerva (Lewkowycz et al., 2022), which DAPO uses."""
    answer = answer.rpartition("=")[2]  # Keep only the right side of an equation.
    answer = answer.replace(".$", "$")
    answer = re.sub(r"an? |\\\$|\\ | ", "", answer)  # Articles, escaped dollar signs and spaces.
    answer = answer.replace("mbox", "text")
    answer = re.sub(r",?\\text\{and\}", ",", answer)

    # Remove units, degree signs, ellipses and digit separators.
    answer = re.sub(UNITS + r'|\\l?dots|\^\\circ|\^\{\\circ\}|\\;|,\\!|\{,\}|"', "", answer)
    answer = re.sub(r"\\text\{[sm.]?\}(\^[23])?|\\mathrm\{th\}", "", answer)

    # Unwrap the first formula, text styles and boxes.
    answer = re.sub(r".*?\$(.*?)\$.*", r"\1", answer)
    answer = re.sub(r"\\(?:text|textbf|overline)\{(.*?)\}", r"\1", answer)
    answer = re.sub(r"\\boxed\{(.*)\}", r"\1", answer)

    # Expand shorthands such as \frac12 and \sqrt2.
    answer = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", answer)
    answer = re.sub(r"sqrt([^{])", r"sqrt{\1}", answer)
    answer = answer.replace("$", "").strip()

    without_commas = answer.replace(",", "")
    return without_commas if without_commas.isdigit() else answer


def accepted_answers(ground_truth: Any) -> list[str]:
    """Returns a row's ground truth as a list of texts, any of which is correct."""
    if isinstance(ground_truth, dict):  # Search-R1's files hold the list under `target`.
        ground_truth = ground_truth.get("target", ground_truth)
    if isinstance(ground_truth, list | tuple) and ground_truth:
        return [_as_text(truth) for truth in ground_truth]
    return [_as_text(ground_truth)]


def _as_text(truth: Any) -> str:
    if isinstance(truth, float):  # A numeric column may have turned 72 into 72.0.
        return format(Decimal(repr(truth)).normalize(), "f")
    if not isinstance(truth, str | int) or not str(truth).strip():
        raise ValueError(f"The ground truth is {truth!r}. Does data.answer_key name the right column?")
    return str(truth).strip()
