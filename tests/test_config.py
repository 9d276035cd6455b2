"""Reading, checking and writing configs."""

import re
import runpy
from operator import attrgetter
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardline import Config, UserError, load_config
from shardline.config.checks import check_layout, check_run
from shardline.config.fields import FIELDS
from shardline.config.load import from_dict, from_source, recipes, to_dict, to_yaml

ROOT = Path(__file__).parents[1]
CLEAN = "data:\n  system: café\nactor:\n  lr: 1.0e-5\nrollout:\n  validation:\n    temperature: 0.5\n"
seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=100,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)


def load(folder, content, *overrides):
    path = folder / "run.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(path, overrides)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("1.0e-5", "1e-5"),
        CLEAN.replace("1.0e-5", '"1E-5"'),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
        CLEAN.replace(": ", ":\t").replace("5\n", "5\t# why\n"),
        CLEAN.replace("\n", "\r\n"),
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
        ),
        f"---\n{CLEAN}...\n",
        f"```yaml\n{CLEAN}```\n",
        CLEAN + "actor:\n  lr: 1.0e-5\nkl:\n",
        "data.system: café\nactor.lr: 0.00001\nrollout.validation: {temperature: .5}",
        CLEAN.replace("  lr: 1.0e-5", "  <<: {lr: 1.0e-5}"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_config(tmp_path, content):
    config = load(tmp_path, content)
    assert (config.data.system, config.actor.lr, config.rollout.validation.temperature) == ("café", 1e-5, 0.5)
    assert config == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    "content, message",
    [
        ("actor:\n  lr: fast", r"run.yaml, line 2: actor.lr must be a number \(at least 0\), not 'fast'"),
        ("actor:\n  lr: 1\n  lr: 2", "line 3: actor.lr is given twice"),
        ("actor:\n  lr: 1\nactor:\n  lr: 2", "line 4: actor.lr is given twice"),
        ("actor.lr: 1\nactor:\n  lr: 2", "actor.lr is given twice"),
        ("actor:\n  shedule: cosine", "line 2: unknown key actor.shedule. Did you mean actor.schedule"),
        ("rolout:\n  top_p: 1", "Did you mean rollout.top_p"),
        ("temperature: 1", "Did you mean rollout.temperature"),
        ("actor:\n  zzz: 1", "The keys of actor are: lr, schedule"),
        ("model: gpt2", "model is a section.*path"),
        ("data:\n  format: {prompt}", "Put it in quotes"),
        ("data:\n  format: {prompt} Think.", "line 2: not valid YAML"),
        ("actor:\n\tlr: 1\nkl:\n  coef: 1", "line 2: indented with a tab"),
        ("seed: 1\n---\nseed: 2", "several YAML documents"),
        ("just words", "must hold `key: value` lines"),
        ("seed: \x01\n" + "#" * 99, "line 1: YAML allows no control"),
        ("# 日本語の説明です".encode("shift_jis"), "neither Unicode nor Windows-1252"),
        ("seed: &a [*a]", "nested"),
        ("seed: " + "[" * 100, "nested"),
        ("seed: " + "[" * 500_000, "nest"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "values"),
        ("#" * 2**21, "too large"),
        ("seed: -1\nkl: {coef: x}", "seed must be.*\n.*kl.coef must be"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    "override, value",
    [
        ("actor.lr=1e-6", 1e-6),
        ("train.steps=1e3", 1000),
        ("train.steps=1_000", 1000),
        ("seed=010", 10),
        ("data.shuffle=No", False),
        ("memory.offload=Auto", "auto"),
        ("memory.offload=on", True),
        ("data.system=yes", "yes"),
        ("data.system=Rule #1: be brief", "Rule #1: be brief"),
        ("data.system=null", None),
        ("data.system='null'", "null"),
        ("data.template=none", "none"),
        ("output.name=1.10", "1.10"),
        ("data.format={prompt}", "{prompt}"),
        ("data.format={prompt} a=b: \\boxed{}", "{prompt} a=b: \\boxed{}"),
        ('data.format="{prompt}" means "what"', '"{prompt}" means "what"'),
        ("data.train=a b.jsonl", ("a b.jsonl",)),
        ("data.train=['a.csv', b.csv]", ("a.csv", "b.csv")),
        ("rollout.stop=a,b", ("a,b",)),
        ('rollout.stop="\\n"', ("\n",)),
        ("rollout.stop=[no, 1.0]", ("no", "1.0")),
        ("output.profile_steps=2,3", (2, 3)),
        ("output.trackers=[]", ()),
        ("reward.kwargs={a: 1e-3, b: no, c: [true, '1']}", {"a": 1e-3, "b": "no", "c": [True, "1"]}),
    ],
)
def test_an_override_is_read_as_its_keys_type(override, value):
    found = attrgetter(override.partition("=")[0])(load_config(None, [override]))
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("actor.lr", "write key.path=value"),
        ("actor.lr=nan", "must be a number"),
        ("actor.lr=1e999", "must be a number"),
        ("actor.lr=0,5", "must be a number"),
        ("train.steps=2.5", "whole number"),
        ("train.steps=true", "whole number"),
        ("rollout.top_p=1.5", "above 0, at most 1"),
        ("rollout.engine=tgi", "auto, sglang, vllm or torch"),
        ("train.step=3", "Did you mean train.steps"),
        ("rollout.n=3", "Did you mean rollout.samples_per_prompt"),
        ("output.dir=", "must not be empty"),
        ("algorithm.advantage=grpo", "samples_per_prompt to 2 or more"),
        ("algorithm.advantage=rloo", "samples_per_prompt to 2 or more"),
        ("algorithm.filter_groups=acc", "samples_per_prompt to 2 or more"),
        ("algorithm.advantage=reinforce_plus_plus algorithm.critic=true", "never reads"),
        ("algorithm.loss=gpso", "Did you mean gspo"),
        ("reward.function=mine.py", "Did you mean mine.py:compute_score"),
        ("data.format={question}", "must contain {prompt}"),
        ("train.prompts_per_update=257", "at most train.prompts_per_step=256"),
        ("rollout.engine=torch rollout.tensor_parallel=2", "needs rollout.engine=sglang"),
        ("rollout.expert_parallel=2", "must divide rollout.tensor_parallel"),
        ("reward.overlong_tokens=513", "at most rollout.max_new_tokens"),
        ("kl.target=0.5 kl.halt=0.2", "set it higher"),
        ("kl.coef=0 kl.halt=2", "kl.halt has no effect, because kl.coef is 0"),
        ("actor.min_lr_ratio=0.1", "no effect, because actor.schedule is constant"),
        ("actor.warmup=2 actor.warmup_ratio=0.1", "actor.warmup_ratio has no effect"),
        ("agent.on_error=score", "agent.on_error has no effect, because the run has no tools"),
        ("agent.failure_score=-1", "agent.failure_score has no effect, because the run has no tools"),
        ("agent.max_failures=1", "agent.max_failures has no effect, because the run has no tools"),
        ("agent.episodes_per_process=4", "per_process has no effect, because the run has no tools"),
        ("agent.tools=a.py:f agent.max_failures=1", "no effect, because agent.on_error is stop"),
        ("output.validate_every=5", "no effect, because data.validation is not set"),
    ],
)
def test_a_bad_override_says_what_is_valid(overrides, message):
    with pytest.raises(UserError, match=message):
        from_source(None, {}, overrides.split())


def test_an_unused_setting_of_a_recipe_is_reported_and_does_not_stop_a_change_of_algorithm(caplog):
    load_config("ppo", ["algorithm.advantage=grpo", "rollout.samples_per_prompt=4", "kl.coef=0"])
    assert "critic.lr has no effect, because algorithm.advantage is grpo" in caplog.text
    assert "kl.halt has no effect" in caplog.text


@pytest.mark.parametrize(
    "overrides",
    ["agent.failure_score=-1 agent.episodes_per_process=4", "agent.on_error=score agent.max_failures=1"],
)
def test_a_run_with_tools_takes_the_settings_for_episodes(overrides, caplog):
    config = load_config(None, ["agent.tools=a.py:f", *overrides.split()])
    assert config.agent != load_config(None, ["agent.tools=a.py:f"]).agent
    assert not caplog.text


def test_later_settings_win_and_mappings_merge(tmp_path):
    (tmp_path / "top.yaml").write_text("seed: 2\nkl: {coef: 0.5}\nreward: {kwargs: {a: 1, b: {c: 2}}}")
    config = load_config(
        ["gsm8k_ppo", tmp_path / "top.yaml"], ["seed=3", "+reward.kwargs.b.d=x", "train.steps=2"]
    )
    assert (config.seed, config.kl.coef, config.data.prompt_key) == (3, 0.5, "question")
    assert config.reward.kwargs == {"a": 1, "b": {"c": 2, "d": "x"}}
    assert (config.train.steps, config.train.data_passes) == (2, None)


def test_files_are_found_from_the_working_directory_then_beside_the_config(tmp_path, monkeypatch):
    (beside := tmp_path / "configs").mkdir()
    monkeypatch.chdir(tmp_path)
    for path in (tmp_path / "a.txt", beside / "a.txt", beside / "b.txt", beside / "r.py"):
        path.touch()
    config = load(beside, "data: {train: [a.txt, b.txt]}\nreward: {function: 'r.py:f'}")
    assert config.data.train == ("a.txt", str(beside / "b.txt"))
    assert config.reward.function == f"{beside / 'r.py'}:f"
    assert Path(load_config("ppo.yaml").data.train[0]).is_file()
    with pytest.raises(UserError, match=r"Did you mean ppo\.yaml"):
        load_config("pop.yaml")


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_loads_without_a_remark_and_prints_as_itself(name, tmp_path, caplog):
    config = load_config(name)
    assert not caplog.text
    assert load(tmp_path, to_yaml(config)) == from_dict(to_dict(config)) == config


def test_a_run_needs_prompts_and_a_reward():
    with pytest.raises(UserError, match=r"set data\.train.*\n.*no reward"):
        check_run(Config(), 1)
    check_run(from_dict({"data.train": "a.txt"}), 1, has_reward=True)
    with pytest.raises(UserError, match=r"set data\.validation"):
        check_run(load_config("ppo"), 1, training=False)


def test_a_layout_that_does_not_fit_names_the_nearest():
    with pytest.raises(UserError, match=r"parallel\.sequence=3 does not divide.* 8\..*parallel\.sequence=4$"):
        check_layout(from_dict({"parallel.sequence": 3}), 8)


@seeded
@given(st.integers(1, 48), st.lists(st.sampled_from([1, 1, 2, 3, 4, 8]), min_size=5, max_size=5))
def test_a_layout_is_accepted_or_corrected_exactly_when_the_mesh_needs_it(ranks, sizes):
    def fits(p):
        stage = ranks / (p.pipeline * p.tensor)
        return stage % p.sequence == 0 and stage % p.shard == 0 and p.shard % p.expert == 0

    names = ("pipeline", "tensor", "sequence", "shard", "expert")
    overrides = [f"parallel.{name}={size}" for name, size in zip(names, sizes, strict=True)]
    config = load_config(None, overrides)
    try:
        check_layout(config, ranks)
    except UserError as error:
        assert not fits(config.parallel)
        config = load_config(None, overrides + str(error).partition("works: ")[2].split())
    assert fits(config.parallel)


tricky = st.sampled_from(
    ["null", "None", "~", "yes", "1e3", "010", "[a]", "{a}", "'a'", '"a"', "a: b", " ", "<<"]
)
texts = tricky | st.text(max_size=12) | st.text("a:\t\n\xa0 #`-", max_size=12)
plain = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(-1e30, 1e30) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(
    texts,
    st.lists(texts.filter(bool), max_size=3),
    st.dictionaries(texts, plain, max_size=3),
    st.floats(0, 1),
)
def test_any_config_survives_being_written_and_read(tmp_path_factory, system, stop, kwargs, lr):
    config = from_dict({"data.system": system, "rollout.stop": stop, "reward.kwargs": kwargs, "actor.lr": lr})
    assert load(tmp_path_factory.getbasetemp(), to_yaml(config)) == config
    assert yaml.safe_load(to_yaml(config)) == to_dict(config)


@seeded
@given(st.sampled_from(list(FIELDS)), st.text("[]{}'\":,.-+_e019 atrue\\&*!", max_size=10) | texts)
def test_any_override_is_taken_or_refused_in_words(key, text):
    try:
        config = load_config(None, [f"{key}={text}"])
    except UserError as error:
        assert key.rpartition(".")[2] in str(error)
    else:
        assert from_dict(to_dict(config)) == config


@seeded
@given(
    st.lists(
        st.sampled_from([*" \t\n:-[]{},?'\"#|!", "kl", "coef", "1", "&a", "*a", "<<", ": "]), max_size=14
    )
)
def test_any_text_is_a_config_or_is_refused_in_words(tmp_path_factory, pieces):
    try:
        assert isinstance(load(tmp_path_factory.getbasetemp(), "".join(pieces)), Config)
    except UserError as error:
        assert "run.yaml" in str(error)


def test_every_setting_is_named_by_the_code_that_trains():
    files = [path for path in (ROOT / "src").rglob("*.py") if path.parent.name != "config"]
    words = set(re.findall(r"\w+", " ".join(path.read_text() for path in files)))
    assert [key for key in FIELDS if key.rpartition(".")[2] not in words] == []


def test_the_reference_pages_are_current():
    for path, text in runpy.run_path(ROOT / "docs/write_config.py")["pages"]():
        assert path.read_text(encoding="utf-8") == text, "run python docs/write_config.py"
