"""Provides stand-ins for verl's modules, so that files written for verl run where it is not installed.

After `install()`, a reward file's `from verl.utils.reward_score import gsm8k` gets a module whose functions
have verl's signatures and call shardline's rules. Parameters without a counterpart, such as `timeout`, are
accepted and ignored. An installed verl is never changed.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from shardline.reward import answers, rules


def _gsm8k_score(solution_str: str, ground_truth: Any, *args: Any, **kwargs: Any) -> float:
    return rules.gsm8k(solution_str, ground_truth, *args, **kwargs)["score"]


def _math_score(solution_str: str, ground_truth: Any) -> float:
    return rules.math(solution_str, ground_truth)["score"]


def _math_verify_score(
    model_output: str, ground_truth: Any, timeout_score: float = 0, timeout: float = 30
) -> float:
    return rules.numina(model_output, ground_truth)["score"]


def _prime_math_score(model_output: str, ground_truth: Any) -> tuple[bool, bool, str]:
    """Returns whether the answer is correct, whether the format is correct, and the answer."""
    result = rules.numina(model_output, ground_truth)
    has_format = "Step 2:" in model_output and "\\box" in model_output
    return result["acc"], result["acc"] or has_format, result["pred"]


def _exact_match_score(
    solution_str: str, ground_truth: Any, method: str = "", format_score: float = 0.0, score: float = 1.0
) -> float:
    return rules.qa(solution_str, ground_truth, format_score, score)["score"]


def _substring_match_score(
    solution_str: str, ground_truth: Any, method: str = "", format_score: float = 0.0, score: float = 1.0
) -> float:
    return rules.qa(solution_str, ground_truth, format_score, score, substring=True)["score"]


def _default_score(data_source: str, solution_str: str, ground_truth: Any, *_: Any, **__: Any) -> Any:
    """Returns a dict for DAPO's data sources and a number for all others, as verl does."""
    result = rules.auto(data_source, solution_str, ground_truth)
    return result if rules.rule_for_source(data_source) is rules.dapo else result["score"]


def _last_boxed_only_string(text: str) -> str | None:
    content = answers.last_box(text)
    return None if content is None else f"\\boxed{{{content}}}"


def _is_equivalent(a: str | None, b: str | None, verbose: bool = False) -> bool:
    if not a or not b:
        return False
    return bool(_math_score(f"\\boxed{{{a}}}", b))


BOX_FUNCTIONS = {"last_boxed_only_string": _last_boxed_only_string, "remove_boxed": answers.last_box}
MATH_FUNCTIONS = {"compute_score": _math_score, "is_equiv": _is_equivalent, **BOX_FUNCTIONS}

# The members of each stand-in, by the module's name.
REWARD_MODULES: dict[str, dict[str, Any]] = {
    "verl.utils.reward_score": {
        "default_compute_score": _default_score,
        "_default_compute_score": _default_score,
    },
    "verl.utils.reward_score.gsm8k": {
        "compute_score": _gsm8k_score,
        "extract_solution": answers.gsm8k_answer,
    },
    "verl.utils.reward_score.math": MATH_FUNCTIONS,
    "verl.utils.reward_score.math_reward": MATH_FUNCTIONS,
    "verl.utils.reward_score.math_verify": {"compute_score": _math_verify_score},
    "verl.utils.reward_score.math_dapo": {
        "compute_score": rules.dapo,
        "normalize_final_answer": answers.normalize_math,
        **BOX_FUNCTIONS,
    },
    "verl.utils.reward_score.prime_math": {
        "compute_score": _prime_math_score,
        "grade_answer": _is_equivalent,
    },
    "verl.utils.reward_score.search_r1_like_qa_em": {
        "compute_score": _exact_match_score,
        "compute_score_subem": _substring_match_score,
        "normalize_answer": answers.normalize_words,
    },
}


def install() -> None:
    """Provides the modules that verl's reward files import."""
    provide(REWARD_MODULES)


def provide(modules: dict[str, dict[str, Any]]) -> None:
    """Creates these modules with the given members, and their parent packages, unless verl is installed.

    Python imports any folder named `verl` on the path as a package, even a folder of configs or the root of
    a clone. The stand-ins are added to such a package, and its own modules remain importable.
    """
    if not _needs_stand_ins():
        return
    for name, members in modules.items():
        try:
            module = _import_or_create(name)
        except Exception:
            # The folder's own code is broken. That must only stop a run whose files import it.
            continue
        for member_name, member in members.items():
            vars(module).setdefault(member_name, member)


def _needs_stand_ins() -> bool:
    spec = find_spec("verl")
    if spec is None or spec.origin == __name__:  # That origin marks a stand-in from an earlier call.
        return True
    if spec.submodule_search_locations is None:
        return False  # This is a file `verl.py`. It may be the user's script, which must not be run again.
    return not any(_is_verl_library(Path(folder)) for folder in spec.submodule_search_locations)


def _is_verl_library(folder: Path) -> bool:
    return (folder / "utils" / "reward_score").is_dir() or (folder / "tools" / "base_tool.py").is_file()


def _import_or_create(name: str) -> ModuleType:
    """Imports the module if it exists, and otherwise registers an empty package under its name."""
    if name in sys.modules:
        return sys.modules[name]
    parent_name, _, child_name = name.rpartition(".")
    parent = _import_or_create(parent_name) if parent_name else None
    can_exist = parent is None or hasattr(parent, "__path__")
    if can_exist and find_spec(name):
        return import_module(name)

    module = module_from_spec(ModuleSpec(name, None, origin=__name__, is_package=True))
    sys.modules[name] = module
    if parent is not None:
        setattr(parent, child_name, module)
    return module
