import json
import os
import shutil
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.errors import UserError
from shardline.monitor import charts
from shardline.monitor.report import write_report
from support.jobs import Job
from support.runs import read_metrics, tiny_config, train_each

MARKUP = '</div></title><script>document.title = "ran"</script><img src=x> &amp; {{ 6 * 7 }}\n  **é**'


def save_run(folder, steps, lr, rows):
    """`rows(step)` names the prompts whose samples that step wrote."""
    (folder / "samples").mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"actor": {"lr": lr}, "data": {"format": MARKUP}}))
    lines = [{"step": 0, "val-core/<b>set</b>/acc/mean@1": 0.5}]
    for step in range(1, steps + 1):
        timing = {"timing_s/step": 4, "timing_s/gen": 1, "timing_s/update_actor": 3}
        lines.append({"step": step, "critic/score/mean": step / steps, "actor/pg_loss": None, **timing})
        samples = [
            {"row": row, "prompt": f"p{row}", "response": f"{step}{MARKUP}", "score": 1} for row in rows(step)
        ]
        (folder / "samples" / f"step-{step:06d}.jsonl").write_text(
            "".join(json.dumps(s) + "\n" for s in samples)
        )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 9')
    return folder


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    for flag in [*flags.split(), "disable-component-update", "window-size=1200,900"]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")  # offline
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    runs = [
        save_run(tmp_path / "a" / "run", 6, 0.001, lambda step: [step % 4]),
        save_run(tmp_path / "<i>b" / "run", 3, 0.002, lambda step: [step]),
    ]
    write_report(runs, tmp_path / "report.html")
    for run in runs:
        shutil.rmtree(run)
    browser.get((tmp_path / "report.html").as_uri())
    return browser


def find(page, selector):
    return page.find_elements("css selector", selector)


def texts(page, selector):
    return [element.get_attribute("textContent") for element in find(page, selector)]


def test_the_page_needs_nothing_else_and_text_stays_text(page):
    assert page.title == "a/run, <i>b/run · shardline"
    assert not find(page, "script, img, link, [src], [href]") and not page.get_log("browser")
    assert texts(page, "figcaption small") == ["critic/score/mean", "val-core/<b>set</b>/acc/mean@1"]
    assert texts(page, "#settings td").count(MARKUP) == 2


def test_each_run_is_a_line_of_its_own_colour_and_length(page):
    long, short = find(page, "#charts figure:first-child polyline")
    assert long.value_of_css_property("stroke") != short.value_of_css_property("stroke")
    assert long.rect["width"] / short.rect["width"] == pytest.approx(5 / 2, rel=0.05)
    assert "step 3\na/run: 0.5\n<i>b/run: 1" in texts(page, "#charts rect title")


def test_the_timeline_lays_the_phases_end_to_end(page):
    gen, update = (bar.rect for bar in find(page, "#timelines .card:first-child i"))
    assert update["width"] == pytest.approx(3 * gen["width"], abs=3)
    assert update["x"] == pytest.approx(gen["x"] + gen["width"], abs=2)


def test_only_the_differences_show_until_all_settings_are_opened(page):
    assert texts(page, "#differences td") == ["actor.lr", "0.001", "0.002"]
    assert not find(page, "#settings table")[0].is_displayed()
    find(page, "#settings summary")[0].click()
    assert find(page, "#settings table")[0].is_displayed()


def test_the_same_prompt_is_shown_early_and_late(page):
    assert texts(page, "#samples .card:first-child .prompt") == ["p1", "p2"]
    assert texts(page, "#samples .card:first-child .response") == [f"{step}{MARKUP}" for step in (1, 5, 2, 6)]
    assert texts(page, "#samples .card:last-child .prompt") == ["p1", "p3"]  # no prompt came twice


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def episode(row, score):
    """The prompt has a worked example, whose answer the model then repeats."""
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    contents = ["the rules", "an example", "north", f"map {row}", "north", MARKUP]
    return {
        "row": row,
        "prompt": " ".join(contents[:4]),
        "score": score,
        "rewards": {"won": 0.0, "environment": score},
        "response_mask": [1, 1, 0],
        "messages": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)],
    }


def test_a_run_of_episodes_shows_nothing_twice_and_nothing_empty(browser, tmp_path):
    metrics = []
    events = []
    for step in range(1, 5):
        score = step / 4
        rewards = {"rewards/won": 0.0, "rewards/environment": score + 1e-8, "reward/acc": 0.9 + step / 100}
        noise = {"actor/pg_loss": (-1) ** step * 1e-9, "actor/grad_norm": None if step == 2 else step}
        metrics.append({"step": step, "critic/score/mean": score, "a": step, "b": -step} | rewards | noise)
        events.append({"step": step, "kind": "warning", "text": f"Step {step}: the KL is {step}.5."})
        events.append({"step": 0, "kind": "warning", "text": f"File {step % 2} is empty."})
        write_lines(
            tmp_path / f"samples/step-{step:06}.jsonl", [episode(step, 0), episode(step, 1), episode(9, 2)]
        )
    write_lines(tmp_path / "metrics.jsonl", metrics)
    write_lines(tmp_path / "events.jsonl", events)
    write_report([tmp_path], tmp_path / "report.html")
    browser.get((tmp_path / "report.html").as_uri())

    assert texts(browser, ".warning") == [
        "The KL is 1.5. step 1, and 3 more times up to step 4",
        "File 1 is empty. at the start",
        "File 0 is empty. at the start",
    ]
    assert not {"Recent KL", "Validation, first → last"} & {text.strip() for text in texts(browser, "th")}
    assert texts(browser, "figcaption small") == [
        "critic/score/mean",
        "reward/acc",
        "actor/grad_norm",
        "a",
        "b",
    ]
    assert len(set(texts(browser, "figcaption b"))) == 5
    assert texts(browser, "#constant small") == ["rewards/won", "actor/pg_loss"]
    accuracy_ticks = texts(browser, "#charts figure:nth-child(2) text[dy]")
    assert [accuracy_ticks[0], accuracy_ticks[-1]] == ["0", "1"]
    assert texts(browser, ".note") == ["Values that were not finite are left out: 1."]

    assert texts(browser, "#range .prompt") == ["the rules", "an example", "north", "map 4", "map 9"]
    assert texts(browser, "#range .response") == ["north"] * 3
    assert texts(browser, "#range .observation") == [MARKUP] * 3
    assert "won" not in "".join(texts(browser, ".facts"))


def save_evaluation(folder, accuracy, data):
    name = "val-core/<b>set</b>/acc/mean@1"
    write_lines(folder / "metrics.json", [{name: accuracy, f"{name}/stderr": 0.1, "val-aux/x": None}])
    write_lines(folder / "evaluation.json", [{"model": MARKUP, "rows": 1, "data": data}])
    write_lines(folder / "samples.jsonl", [{"row": 0, "sample": 0, "prompt": "p", "response": MARKUP}])
    (folder / "config.yaml").write_text(yaml.safe_dump({"seed": data, "model": {"path": folder.name}}))


def test_evaluations_are_compared_beside_their_run(browser, tmp_path):
    run = save_run(tmp_path / "run", 2, 0.001, lambda step: [0])
    save_evaluation(run / "evaluations/base", 0.2, data=1)
    save_evaluation(run / "evaluations/trained", 0.6, data=1)
    (run / "evaluations/killed").mkdir()
    save_evaluation(tmp_path / "elsewhere/evaluations/base", 0.5, data=2)

    write_report([run, run / "evaluations/base"], tmp_path / "report.html")
    browser.get((tmp_path / "report.html").as_uri())
    assert texts(browser, "#runs .name") == ["run"]
    assert texts(browser, ".bars .name") == ["base", "trained"]
    assert texts(browser, ".estimate") == ["0.200 ± 0.100", "0.600 ± 0.100"]
    base, trained = (bar.rect for bar in find(browser, ".track i"))
    whisker = find(browser, ".track u")[0].rect
    assert trained["width"] == pytest.approx(3 * base["width"], abs=3)
    assert whisker["x"] == pytest.approx(base["x"] + base["width"] / 2, abs=2)
    assert whisker["width"] == pytest.approx(base["width"], abs=2)
    assert texts(browser, "#evaluation-responses .text") == ["p", MARKUP, MARKUP]
    assert not find(browser, "script, img, #other-data, #evaluation-differences")

    write_report([run / "evaluations", tmp_path / "elsewhere"], tmp_path / "report.html")
    browser.get((tmp_path / "report.html").as_uri())
    assert len(set(texts(browser, ".bars .name"))) == 3
    assert find(browser, "#other-data") and not find(browser, "#runs, #charts, #settings")
    assert texts(browser, "#evaluation-differences td") == ["seed", "1", "1", "2"]


def fails_in_step_3(completions, trainer_state):
    assert trainer_state.global_step < 2, "<b>the judge</b> is down"
    return [len(text) for text in completions]


def train_whatever_happens(configs):
    for config in configs:
        with suppress(UserError):
            train_each(config)


@pytest.mark.slow
def test_real_runs_that_finished_halted_and_failed(browser, tiny, tmp_path):
    two = ["support.runs:vowel_share", "test_control:format_reward"]
    cases = {
        "finished": {
            "reward.function": two,
            "data.validation": str(tmp_path / "finished/prompts.jsonl"),
            "output.samples": 2,
        },
        "halted": {"kl.halt": 1e-9},
        "failed": {"reward.function": "test_report:fails_in_step_3"},
    }
    configs = [tiny_config(tiny(), tmp_path / name, keys) for name, keys in cases.items()]
    with Job(tmp_path, 2, train_whatever_happens, configs) as job:
        assert job.statuses() == [0, 0]
    write_report([tmp_path / name / "run" for name in cases], tmp_path / "report.html")
    browser.get((tmp_path / "report.html").as_uri())

    assert texts(browser, ".state") == list(cases)
    assert len({state.value_of_css_property("background-color") for state in find(browser, ".state")}) == 3
    halt, failure = texts(browser, ".cause")
    assert "above kl.halt" in halt and "<b>the judge</b> is down" in failure and "Step 2 is saved" in failure
    assert any("were cut off" in warning for warning in texts(browser, ".warning"))
    last = read_metrics(tmp_path / "finished/run")[-1]
    assert f"{last['val-core/default/reward/mean@1']:.3f}" in texts(browser, ".validation")[0]
    charted = {
        "rewards/vowel_share",
        "rewards/format_reward",
        "actor/grad_norm",
        "training/rollout_logprob_gap/mean",
    }
    assert charted < set(texts(browser, "figcaption small, #constant small"))
    titles = texts(browser, "figcaption b")
    assert len(titles) == len(set(titles))
    scores = texts(browser, "#range .card:first-child .score")
    assert [scores[0], scores[-1]] == [f"{last[f'critic/score/{end}']:.3f}" for end in ("min", "max")]


def test_a_folder_without_steps_is_named(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read the run in .*nowhere"):
        write_report([tmp_path / "nowhere"], tmp_path / "report.html")
    (tmp_path / "metrics.jsonl").write_text('{"st')
    with pytest.raises(UserError, match="has not finished a step"):
        write_report([tmp_path], tmp_path / "report.html")


def test_a_run_with_one_bare_line_gets_a_report(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 0, "val-core/x/acc/mean@1": 0}\n')
    write_report([tmp_path], tmp_path / "new" / "report.html")
    assert "val-core/x/acc/mean@1" in (tmp_path / "new" / "report.html").read_text()


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1), st.integers(1, 99))
def test_any_series_stays_inside_its_plot(values, repeats):
    chart = charts.draw("", "", {0: list(enumerate(values * repeats))}, ["run"])
    assert len(chart.lines[0]) <= charts.MAX_POINTS
    assert all(
        charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in chart.lines[0]
    )
    assert 2 <= len(chart.y_ticks) == len({label for _, label in chart.y_ticks}) <= 8
