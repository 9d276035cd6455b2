import sys
from importlib import import_module

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.compat import verl_modules
from shardline.reward.answers import last_box
from shardline.reward.rules import auto, dapo, gsm8k, math


@pytest.mark.parametrize(
    ("response", "truth", "options", "score"),
    [
        ("so #### 72", "72", {}, 1),
        ("so #### 72", 72, {}, 1),
        ("so #### 7200", 7200.0, {}, 1),
        ("#### 1,000", "It is 10 * 100 = 1,000.\n#### 1,000", {}, 1),
        ("#### 3 or rather #### -4", "-4", {}, 1),
        ("#### 72 or rather #### 3", "72", {}, 0),
        ("#### 72.", "72", {}, 0),
        ("#### 72.0", "72", {}, 0),
        ("####72", "72", {}, 0),
        ("#### 72" + " " * 300, "72", {}, 0),
        ("", "72", {}, 0),
        ("#### 5", "72", {"format_score": 0.1}, 0.1),
        ("5", "72", {"format_score": 0.1}, 0),
        ("3 and then 72 apples .", "72", {"method": "flexible"}, 1),
        ("it is 1,000", "1000", {"method": "flexible"}, 0),
    ],
)
def test_gsm8k(response, truth, options, score):
    result = gsm8k(response, truth, **options)
    assert (result["score"], result["acc"]) == (score, score == 1)


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        (r"so $\boxed{\dfrac{1}{2}}$.", r"\frac12", 1),
        (r"\boxed{0.5}", r"Halve it to get $\boxed{\frac{1}{2}}$.", 1),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        (r"\boxed{\{2,1\}}", r"\{1,2\}", 1),
        (r"$\boxed 5$ it is", 5, 1),
        (r"\boxed{5} no, \boxed{6}", "5", 0),
        ("The answer is 5.", "5", 0),
        (r"\boxed{5", "5", 0),
        (r"\boxed{}", "5", 0),
    ],
)
def test_math(response, truth, score):
    pytest.importorskip("math_verify")
    assert math(response, truth)["score"] == score


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        ("Hence\nAnswer: 34\nDone.", "34", 1),
        ("Answer: 1\nANSWER : $x = \\boxed{1,234}$", 1234, 1),
        ("answer: $\\frac12$.", "\\frac{1}{2}", 1),
        ("Answer: 12 \\text{ square feet}", "12", 1),
        ("Answer: 90^\\circ", "90", 1),
        ("Answer: 35", "34", -1),
        ("34", "34", -1),
        ("Answer: 34\n" + "x" * 300, "34", -1),
    ],
)
def test_dapo(response, truth, score):
    result = dapo(response, truth)
    assert (result["score"], result["acc"]) == (score, score == 1)


def test_auto_goes_by_the_data_source():
    assert auto("openai/gsm8k", "#### 4\nAnswer: 5", "4")["score"] == 1
    assert auto("aime2024", "#### 4\nAnswer: 5", "4")["score"] == -1
    assert auto("math_dapo", "#### 4\nAnswer: 5", "5")["score"] == 1
    with pytest.raises(ValueError, match="data_source 'poems'"):
        auto("poems", "#### 4", "4")


@pytest.mark.parametrize("rule", [gsm8k, dapo])
@pytest.mark.parametrize("truth", [None, "", {"ground_truth": "4"}])
def test_a_missing_ground_truth_is_never_a_wrong_answer(rule, truth):
    with pytest.raises(ValueError, match=r"data\.answer_key"):
        rule("#### 4\nAnswer: 4", truth)


def test_gsm8k_refuses_a_ground_truth_that_could_never_match():
    with pytest.raises(ValueError, match="is a number"):
        gsm8k("#### 4", "four")


balanced = st.recursive(
    st.sampled_from(["x", "1", r"\{", r"\}", r"\frac"]),
    lambda inner: st.builds("{}{{{}}}".format, inner, inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(), balanced, st.text("{} $a"))
def test_the_last_box_is_found_whatever_surrounds_it(before, inside, after):
    assert last_box(f"{before}\\boxed{{{inside}}}{after}") == inside


@pytest.mark.parametrize(
    ("source", "response", "truth", "score"),
    [
        ("math_dapo_reasoning", r"So it is \boxed{7}.", "7", 1),
        ("aime24", "\\boxed{7}\nAnswer: 8", "7", -1),
        ("aime24", r"\boxed{7}" + " " * 100, "7", -1),
        ("gsm8k", "#### 2", ["3", "2"], 1),
        ("math_dapo", "Answer: 2", ["2"], 1),
        ("lighteval/MATH", r"\boxed{0.5}", ["3", r"\frac12"], 1),
        ("numina_cn_k12", "Hence the answer is $1/2$. Done", r"\frac{1}{2}", 1),
        ("numina_olympiads", r"The answer is 3. No: \boxed{4}", "3", 0),
        ("searchR1_nq", "<answer> The Eiffel tower! </answer>", {"target": ["Louvre", "eiffel tower"]}, 1),
        ("searchR1_nq", "<answer>a</answer>" * 11 + "<answer>Paris</answer>", {"target": ["Paris"]}, 0.25),
        ("searchR1_nq", "Paris", {"target": ["Paris"]}, 0),
    ],
)
def test_verls_sources_and_lists_of_answers(source, response, truth, score):
    pytest.importorskip("math_verify")
    assert auto(source, response, truth)["score"] == score


@pytest.fixture
def install_beside(tmp_path, monkeypatch):
    """Returns a function that puts files on the path and then installs the stand-ins for verl."""

    def forget_verl():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "verl"}

    def install(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        verl_modules.install()

    earlier_modules = forget_verl()
    yield install
    forget_verl()
    sys.modules.update(earlier_modules)


@pytest.mark.parametrize("file", ["notes.txt", "verl/ppo.yaml", "verl/__init__.py", "verl/verl/__init__.py"])
def test_a_folder_named_verl_does_not_hide_the_stand_ins(install_beside, file):
    install_beside({file: ""})
    from verl.utils.reward_score import gsm8k as verl_gsm8k

    assert verl_gsm8k.compute_score("#### 4", "4") == 1


def test_the_modules_of_such_a_folder_stay_importable(install_beside):
    install_beside({"verl/utils/__init__.py": "A = 1", "verl/utils/mine.py": "B = 2"})
    assert (import_module("verl.utils").A, import_module("verl.utils.mine").B) == (1, 2)
    assert import_module("verl.utils.reward_score.gsm8k").compute_score("#### 4", "4") == 1


@pytest.mark.parametrize(
    "files",
    [
        {"verl/__init__.py": "", "verl/utils/reward_score/__init__.py": ""},
        {"verl/__init__.py": "import a_missing_dependency"},
        {"verl.py": "raise SystemExit"},
    ],
)
def test_the_library_a_broken_package_and_a_script_are_left_alone(install_beside, files):
    install_beside(files)
    assert "verl" not in sys.modules
