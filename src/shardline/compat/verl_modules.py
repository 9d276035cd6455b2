"""Lets files that import verl's scorers run where verl is not installed, on our own rules."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

from shardline.reward import rules


def _gsm8k(solution_str: str, ground_truth: Any, *args: Any, **kwargs: Any) -> float:
    return rules.gsm8k(solution_str, ground_truth, *args, **kwargs)["score"]


def _math(solution_str: str, ground_truth: Any) -> float:
    return rules.math(solution_str, ground_truth)["score"]


def _math_verify(
    model_output: str, ground_truth: Any, timeout_score: float = 0, timeout: float = 30
) -> float:
    return rules.numina(model_output, ground_truth)["score"]


def _prime_math(model_output: str, ground_truth: Any) -> tuple[bool, bool, str]:
    result = rules.numina(model_output, ground_truth)
    return (
        result["acc"],
        result["acc"] or ("Step 2:" in model_output and "\\box" in model_output),
        result["pred"],
    )


def _qa(substring: bool) -> Any:
    def compute_score(
        solution_str: str, ground_truth: Any, method: str = "", format_score: float = 0.0, score: float = 1.0
    ) -> float:
        return rules.qa(solution_str, ground_truth, format_score, score, substring)["score"]

    return compute_score


def _by_source(data_source: str, solution_str: str, ground_truth: Any, *_: Any, **__: Any) -> Any:
    result = rules.auto(data_source, solution_str, ground_truth)
    return result if rules.rule_of(data_source) is rules.dapo else result["score"]


BOXES = {
    "last_boxed_only_string": lambda text: (
        None if (box := rules.last_box(text)) is None else f"\\boxed{{{box}}}"
    ),
    "remove_boxed": rules.last_box,
}
MATH = {
    "compute_score": _math,
    "is_equiv": lambda a, b, verbose=False: bool(a and b and _math(f"\\boxed{{{a}}}", b)),
    **BOXES,
}
SCORERS: dict[str, dict[str, Any]] = {
    "": {"default_compute_score": _by_source, "_default_compute_score": _by_source},
    ".gsm8k": {"compute_score": _gsm8k, "extract_solution": rules.gsm8k_answer},
    ".math": MATH,
    ".math_reward": MATH,
    ".math_verify": {"compute_score": _math_verify},
    ".math_dapo": {"compute_score": rules.dapo, "normalize_final_answer": rules.normalise, **BOXES},
    ".prime_math": {"compute_score": _prime_math, "grade_answer": MATH["is_equiv"]},
    ".search_r1_like_qa_em": {
        "compute_score": _qa(False),
        "compute_score_subem": _qa(True),
        "normalize_answer": rules.plain_words,
    },
}


def install() -> None:
    provide({f"verl.utils.reward_score{name}": members for name, members in SCORERS.items()})


def provide(modules: dict[str, dict[str, Any]]) -> None:
    """Makes these modules of verl, and the packages above them, unless the real verl is there."""
    if (found := find_spec("verl")) and found.origin != __name__:
        return
    for name, members in modules.items():
        vars(_module(name)).update(members)


def _module(name: str) -> Any:
    if name not in sys.modules:
        module = sys.modules[name] = module_from_spec(
            ModuleSpec(name, None, origin=__name__, is_package=True)
        )
        if "." in name:
            setattr(_module(name.rpartition(".")[0]), name.rpartition(".")[2], module)
    return sys.modules[name]
