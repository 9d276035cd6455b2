"""Runs the commands that the manual shows, on tiny models, and follows its links."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from support.manual import blocks, commands, run_in
from support.ranks import on_ranks
from support.runs import read_metrics
from support.tiny import tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"  # extra/test_tutorial.py runs its commands.
LAUNCHER = r"(torchrun --nproc_per_node=(\d+) (?:train\.py|-m shardline)|python train\.py|shardline) "
NOT_RUN_HERE = {
    r"tools/|\. \.venv": "CI starts with the same set-up, and extra/test_real_models.py trains ppo.yaml",
    r"uv pip ": "needs CUDA; test_launch.py holds it against the Dockerfile",
    r".*tests/rehearse": "takes minutes; test_rehearsal.py does the same on tiny models",
    r"pip install ": "tools/setup.sh installs the same extras",
    r"shardline --config (sft|reward_model|ppo_reward_model|dpo)\.yaml": "extra/test_recipe_chain.py",
    r"shardline --config traffic_lights": "needs a real vision model; test_image_runs.py uses tiny ones",
    r"sbatch |NNODES=": "extra/test_real_launchers.py",
    r"sky ": "extra/test_skypilot_task.py parses the task",
    r"docker ": "needs a Docker engine",
    r".*benchmarks/": "measurements; extra/test_gpu_check.py runs the GPU check",
    r"git worktree ": "fetches the release that a benchmark is compared with",
    r".*data\.train_files": "test_verl_runs.py, on parquet files of its own",
}


@pytest.mark.slow
def test_the_commands_run(tiny, tmp_path, monkeypatch, capsys):
    policy = shutil.copytree(tiny(num_attention_heads=8, num_key_value_heads=4), tmp_path / "policy")
    tiny_tokenizer(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}").save_pretrained(policy)
    classifier = tiny(kind=AutoModelForSequenceClassification)
    shown = [block for page in PAGES for block in blocks(page)]
    for _, text in shown:
        if name := re.match(r"# (\w+\.(py|yaml))\n", text):
            (tmp_path / name[1]).write_text(text)
    (tmp_path / "capitals.csv").write_text(dict(blocks(PAGES[0]))["csv"])
    chat = {"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "good day"}]}
    for name in ("chats.jsonl", "held_out.jsonl"):
        (tmp_path / name).write_text(json.dumps(chat))

    every = [command for page in PAGES if page != TUTORIAL for command in commands(page)]
    ours = [command for command in every if not any(re.match(pattern, command) for pattern in NOT_RUN_HERE)]
    ours.insert(0, "python train.py --config ppo.yaml")  # what tools/demo.sh leaves behind
    for command in sorted(ours, key=lambda command: command.startswith("shardline")):  # trainings first
        launcher = re.match(LAUNCHER, command)
        assert launcher, f"nothing runs this command of the manual: {command}"
        arguments = shlex.split(command[launcher.end() :], comments=True)
        if "--config" in arguments:
            arguments.append(f"model.path={policy}")
        if "--plan" not in arguments and {"ppo.yaml", "grpo.yaml"} & set(arguments):
            arguments += [f"reward.model={classifier}", "reward.label=LABEL_1", "train.prompts_per_step=16"]
            arguments += ["train.steps=2"] * (command != ours[0])
            arguments += ["output.dir=runs/tweaked"] * ("tweaks.yaml" in arguments)
        on_ranks(int(launcher[2] or 1), run_in, tmp_path, arguments)

    assert [step["step"] for step in read_metrics(tmp_path / "runs/capitals")] == [1, 2, 3, 4, 5]
    assert (tmp_path / "report.html").exists() and (tmp_path / "my-critic/config.json").exists()
    monkeypatch.chdir(tmp_path)
    Path("load.py").write_text(next(text for _, text in shown if "import pipeline" in text))
    runpy.run_path("load.py")
    assert "'role': 'assistant'" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
            assert anchor in anchors, f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    index = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in index] == []


def test_each_section_of_the_settings_has_one_table():
    headings = re.findall(r"^### (.*)", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
    assert "critic" in headings
    assert len(headings) == len(set(headings))


def test_the_tutorial_shows_its_files_as_they_are():
    shown = [text for _, text in blocks(TUTORIAL) if text.startswith("# examples/")]
    assert len(shown) == 3
    for text in shown:
        comment, _, content = text.partition("\n")
        assert content == (ROOT / comment.removeprefix("# ")).read_text()
    assert (ROOT / "examples/tutorial/tickets.csv").read_text().startswith(dict(blocks(TUTORIAL))["csv"])
