"""Datasets, mixes, and prompts that must reach the model as their author wrote them."""

import gzip
import json
from collections import Counter
from fractions import Fraction
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.config.checks import check_run
from shardline.config.load import load_config
from shardline.config.schema import DataConfig
from shardline.config.user_objects import named_rows
from shardline.data.prompts import load_prompts
from shardline.data.sources import ReadOptions
from shardline.data.stream import PromptStream, entry_at
from shardline.errors import UserError
from support.tiny import tiny_tokenizer

ALONE = SimpleNamespace(rank=0, size=1, all_gather_object=lambda item: [item])
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}:"
    "{% if m.content is none %}call {{ m.tool_calls[0].function.name }}"
    "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
USER, CALL = (
    {"role": "user", "content": "hi"},
    [{"type": "function", "function": {"name": "add", "arguments": {}}}],
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
ROWS = [
    {"prompt": [USER], "answer": "1", "level": 2},
    {"prompt": [USER | {"content": "so"}], "answer": "2", "level": 3},
]


def load(source, format_1=False, **config):
    given = {} if isinstance(source, str) else named_rows("data", source)
    tokenizer, reading = tiny_tokenizer(chat_template=TEMPLATE), ReadOptions(given, None, format_1)
    return load_prompts(list(given) or [source], DataConfig(**config), tokenizer, ALONE, reading)


def test_datasets_in_every_form_give_the_same_prompts(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    dataset, table = datasets.Dataset.from_list(ROWS), pa.Table.from_pylist(ROWS)
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    with pa.ipc.new_file(tmp_path / "rows.arrow", table.schema) as file:
        file.write_table(table)
    (tmp_path / "owner/name").mkdir(parents=True)  # load_dataset takes a folder for a name on the hub
    dataset.to_parquet(tmp_path / "owner/name/test.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    forms = [
        dataset.with_format("numpy"),
        dataset.to_iterable_dataset(),
        iter(ROWS),
        "saved/train",
        "rows.arrow",
    ]
    assert {load(form).fingerprint for form in [*forms, "hf://owner/name:test"]} == {load(ROWS).fingerprint}
    for form, message_part in [
        ("saved", "splits. Name one: saved/train"),
        ("hf://owner/name", "owner/name:split"),
        ("hf://owner/name:dev", "Cannot load"),
        ({"train": dataset}, "one of the splits: train"),
    ]:
        with pytest.raises(UserError, match=message_part):
            load(form)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any))
def test_a_mix_keeps_its_shares_at_every_point_and_skips_nothing(weights):
    taken = Counter()
    for position in range(100):
        part, turn = entry_at(position, list(map(Fraction, weights)))
        assert turn == taken[part] and weights[part]
        taken[part] += 1
        assert abs(taken[part] - (position + 1) * weights[part] / sum(weights)) < len(weights)


def test_each_entry_of_a_mix_goes_through_all_its_rows_before_any_comes_again():
    prompts = load([[{"prompt": f"a{i}"} for i in range(3)], [{"prompt": f"b{i}"} for i in range(50)]])
    rows = [prompt.row for prompt in PromptStream(prompts, 0, True, (0.75, 0.25)).take(40)]
    small, large = [row for row in rows if row < 3], [row for row in rows if row >= 3]
    assert len(set(large)) == len(large) == 10 and all(
        sorted(small[i : i + 3]) == [0, 1, 2] for i in range(0, 30, 3)
    )


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (
            {"prompt": [USER, {"role": "assistant", "content": "let me think:"}]},
            {"continue_final_message": True},
        ),
        ({"prompt": [USER], "tools": TOOLS}, {"tools": TOOLS}),
        ({"prompt": [USER], "Tools": json.dumps(TOOLS), "extra_info": {}}, {"tools": TOOLS}),
        ({"prompt": [USER, {"role": "assistant", "content": None, "tool_calls": CALL}, USER]}, {}),
    ],
)
def test_the_prompt_is_the_templates_own_and_a_run_of_format_1_keeps_what_it_had(row, options):
    tokenizer, opens = tiny_tokenizer(chat_template=TEMPLATE), "continue_final_message" not in options
    expected = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=opens, **options)[
        "input_ids"
    ]
    assert load([row]).prompt(0, 0).ids.tolist() == expected
    before = [message | {"content": message["content"] or ""} for message in row["prompt"]]
    assert load([row], format_1=True).prompt(0, 0).text == tokenizer.apply_chat_template(
        before, add_generation_prompt=True, tokenize=False
    )


def calling(*arguments):
    calls = [{"type": "function", "function": {"name": "add", "arguments": value}} for value in arguments]
    return [USER, {"role": "assistant", "content": None, "tool_calls": calls}, USER]


def tool(**properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "add", "parameters": parameters}}


# Arrow pads these at every depth: in the arguments, in lists within them, and in the schemas.
UNEVEN_ROWS = [
    {
        "prompt": calling({"x": 1}, {"y": [{"a": 1}, {"b": 2}]}),
        "tools": [tool(x={"anyOf": [{"type": "integer"}, {"enum": ["a"]}]})],
    },
    {"prompt": calling({}), "tools": [tool(y={"type": "array"})]},
]
ROW_WITH_NULLS = {"prompt": calling({"x": None}), "tools": [tool(x={"type": "string", "default": None})]}
JSON_TEMPLATE = "{{ [tools, messages] | tojson(sort_keys=True) }}"


def load_as_json(source, options=None, **config):
    """Loads with a template that shows every field of the tools and the messages."""
    given = {} if isinstance(source, str) else named_rows("data", source)
    tokenizer = tiny_tokenizer(chat_template=JSON_TEMPLATE)
    options = ReadOptions(given, **(options or {}))
    return load_prompts(list(given) or [source], DataConfig(**config), tokenizer, ALONE, options)


def shown_rows(prompts):
    shown = [json.loads(prompts.prompt(index, index).text) for index in range(len(prompts))]
    return [{"prompt": messages, "tools": tools} for tools, messages in shown]


def write_parquet(folder, rows):
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return str(folder / "rows.parquet")


def test_the_nulls_that_arrow_adds_never_reach_the_template(tmp_path):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(UNEVEN_ROWS)
    dataset.save_to_disk(tmp_path / "saved")
    arrow_file = str(next(tmp_path.glob("saved/*.arrow")))
    for source in (write_parquet(tmp_path, UNEVEN_ROWS), dataset, str(tmp_path / "saved"), arrow_file):
        assert shown_rows(load_as_json(source)) == UNEVEN_ROWS


def test_a_null_that_the_user_wrote_in_json_stays(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW_WITH_NULLS))
    as_text = write_parquet(tmp_path, [{name: json.dumps(cell) for name, cell in ROW_WITH_NULLS.items()}])
    for source in (str(tmp_path / "rows.jsonl"), as_text, [ROW_WITH_NULLS]):
        assert shown_rows(load_as_json(source)) == [ROW_WITH_NULLS]


def test_schemas_that_were_exported_from_parquet_to_json_lose_their_padding():
    exported = pa.Table.from_pylist(UNEVEN_ROWS).to_pylist()
    assert [row["tools"] for row in shown_rows(load_as_json(exported))] == [
        row["tools"] for row in UNEVEN_ROWS
    ]


# What the releases that wrote checkpoint formats 1 and 2 computed for UNEVEN_ROWS in a parquet file.
FINGERPRINTS = {
    "format 1": "4c5acd4cc31c829508ef063f189d2fb86b72f8be1fd789c635e19fe8f5444307",
    "format 2": "e0e6e897ce260e5193c25aea91fe53278aff2e089c3a45eab9e9e38d50c7927c",
    "format 2, one row dropped": "771b64dc7e1c98f41b8d2688e943eaee6f2f604fd1a927ba6fa695d70819d6da",
}


def test_padded_rows_keep_the_fingerprints_that_existing_checkpoints_hold(tmp_path):
    path = write_parquet(tmp_path, UNEVEN_ROWS)
    assert load_as_json(path, {"format_1": True}).fingerprint == FINGERPRINTS["format 1"]
    prompts = load_as_json(path)
    assert prompts.fingerprint == FINGERPRINTS["format 2"]

    # At this limit, the first row was overlong only because of its nulls. A resumed run still leaves it out.
    limit = len(prompts.prompt(0, 0).ids)
    assert len(load_as_json(path, max_prompt_tokens=limit)) == 2
    for fingerprint in (FINGERPRINTS["format 2, one row dropped"], FINGERPRINTS["format 2"]):
        resumed = load_as_json(path, {"resumed_fingerprint": fingerprint}, max_prompt_tokens=limit)
        assert resumed.fingerprint == fingerprint


def test_a_tools_column_without_schemas_and_a_containers_image_are_only_data():
    prompt = load([{"prompt": "hi", "tools": ["hammer"], "image": "python:3.11", "images": []}]).prompt(0, 0)
    assert prompt.text == "<s>user:hi</s><s>assistant:" and prompt.extra["tools"] == ["hammer"]


@pytest.mark.parametrize(
    ("name", "text", "message_part"),
    [
        ("a.txt", "<s>user:hi", r"line 1: .*templated twice.*data\.template=none"),
        ("a.jsonl", '{"prompt": "hi", "images": ["a.png"]}', "line 1: the row has images"),
        ("a.jsonl", '{"prompt": "hi", "image": {"path": "a.png"}}', "line 1: the row has images"),
        ("a.jsonl", '{"prompt": "hi", "videos": ["a.mp4"]}', "'videos' holds video"),
        ("a.csv", "prompt,answer,level\nhi,1,2\nso wh", "line 3: the last row has 1 cells"),
    ],
)
def test_rows_that_would_train_on_something_else_are_refused_unless_the_run_began_so(
    tmp_path, name, text, message_part
):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message_part):
        load(str(tmp_path / name))
    assert len(load(str(tmp_path / name), format_1=True))


def test_a_row_of_totals_is_reported_and_left_out(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("prompt,level,answer\nhi,a,40\ntotal,a,2\nTotal,,42\n")
    assert len(load(str(tmp_path / "a.csv"))) == 2 and "line 4 looks like a row of totals" in caplog.text


def test_deep_cells_and_huge_rows_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,extra_info\nhi,"' + '{""a"":' * 600 + "1" + "}" * 600 + '"\n')
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b'{"prompt": "' + b"a" * 20_000_000 + b'"}', 1))
    for name, message_part in (("a.csv", "line 2: a cell is nested"), ("a.json.gz", "over the limit")):
        with pytest.raises(UserError, match=message_part):
            load(str(tmp_path / name))


@pytest.mark.parametrize(
    ("line", "message_part"),
    [
        (r'format: "{prompt} Use \boxed{} and \frac."', r"line 2: in double quotes, .boxed.*single quotes"),
        (r'system: "Write \text{units}."', "single quotes"),
        ("format: Solve {prompt} and end with #### N", "#### begins a comment, and cuts data.format off"),
        (r"format: '{prompt} \boxed #### N'  # fine", None),
        (r'format: "{prompt}\nthen\tthink"', None),
    ],
)
def test_yaml_that_would_change_a_users_text_is_refused(tmp_path, line, message_part):
    (tmp_path / "run.yaml").write_text(f"data:\n  {line}\n")
    if message_part:
        with pytest.raises(UserError, match=message_part):
            load_config(tmp_path / "run.yaml")
    else:
        assert load_config(tmp_path / "run.yaml").data.format.endswith(("#### N", "think"))


@pytest.mark.parametrize(
    ("overrides", "message_part"),
    [
        (
            "actor_rollout_ref.model.path=m algorithm.kl_ctrl.kl_coef=0.001",
            "add algorithm.use_kl_in_reward=true",
        ),
        ("rollout.validation.samples_per_prompt=8", "8 responses to a prompt are all the same"),
    ],
)
def test_settings_that_mislead_get_a_warning(caplog, overrides, message_part):
    check_run(load_config(None, ["data.train=a.txt", "reward.function=gsm8k", *overrides.split()]), 1)
    assert caplog.text.count(message_part) == 1
