"""Prompt files in every format and encoding, as people save them and as they get them wrong."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardline import UserError
from shardline.config.schema import DataConfig
from shardline.data.records import read_records
from shardline.data.rows import MAX_ROW
from shardline.data.sources import ReadOptions, find_files, open_tables

ROWS = [{"prompt": "Two, plus two?", "answer": "4"}, {"prompt": 'The "café";\nwhere?', "answer": "007"}]
RECORDS = [(row["prompt"], row["answer"], "", {}) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's 1+1?"}]
seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=100,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)


def table(rows=ROWS, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def read(folder, kind, content, **config):
    path = folder / f"data.{kind}"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    settings = DataConfig(**config)
    [opened] = open_tables(str(path), settings, ReadOptions())
    return [tuple(located.record) for located in read_records(opened, settings)]


@pytest.mark.parametrize("text", ["∑x²≤√π ∀ε>0 ∃δ", "¿Qué?", "½¼¾", "日本語のテキスト", "😀", "a"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_as_such_however_odd_it_looks(tmp_path, caplog, text, encoding):
    assert read(tmp_path, "txt", f"{text}\n".encode(encoding))[0][0] == text and not caplog.messages


@pytest.mark.parametrize(
    ("text", "encoding"), [("zażółć gęślą", "cp1250"), ("şişe çağ", "cp1254"), ("люди", "koi8-r")]
)
def test_data_encoding_names_any_other_and_the_warning_says_so(tmp_path, caplog, text, encoding):
    assert read(tmp_path, "txt", text.encode(encoding), encoding=encoding)[0][0] == text
    assert not caplog.messages
    assert read(tmp_path, "txt", text.encode(encoding))[0][0] != text and "data.encoding" in caplog.text
    with pytest.raises(UserError, match=r"is not in data\.encoding=utf-8"):
        read(tmp_path, "txt", text.encode(encoding), encoding="utf-8")


CLEAN = {"jsonl": JSONL, "json": json.dumps(ROWS, indent=2), "csv": table(), "tsv": table(delimiter="\t")}


@pytest.mark.parametrize("kind", CLEAN)
def test_encodings_and_line_ends_do_not_matter(tmp_path, kind):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for end in ("\n", "\r\n", "\r"):
            assert read(tmp_path, kind, CLEAN[kind].replace("\n", end).encode(encoding)) == RECORDS
    assert read(tmp_path, f"{kind}.gz", gzip.compress(CLEAN[kind].encode("utf-16"))) == RECORDS
    assert read(tmp_path, kind.upper(), f"```{kind}\n{CLEAN[kind]}\n```\n") == RECORDS
    assert read(tmp_path, kind, 2 * f"\ufeff{CLEAN[kind]}\n") == 2 * RECORDS  # two files joined


@pytest.mark.parametrize(
    "kind, content",
    [
        ("parquet", parquet(ROWS)),
        ("csv", table(delimiter=";")),
        ("csv", table(delimiter="\t")),
        ("csv", table(delimiter="|", quoting=csv.QUOTE_ALL)),
        ("csv", "sep=;\n" + table(delimiter=";")),
        ("csv", "My prompts,\nMade in May, 2026, by me\n\n" + table()),
        ("csv", table().replace("answer\n", "answer\n\n,\n") + ",\n \n"),
        ("csv", table().replace("prompt,answer", "Prompt ,ANSWER,,")),
        ("csv", table(quoting=csv.QUOTE_ALL).replace('","', '", "')),
        ("csv", table([{"": n, **row} for n, row in enumerate(ROWS)])),  # pandas' index
        ("jsonl", "// exported\n\n" + JSONL.replace('"prompt"', '"Prompt"') + "{}\n\n"),
        ("jsonl", CLEAN["json"]),
        ("jsonl", json.dumps(ROWS)),
        ("jsonl", "".join(json.dumps(row, indent=2) + "\n" for row in ROWS)),
        ("json", JSONL),
        ("json", json.dumps({"version": 1, "data": ROWS})),
        ("json", CLEAN["json"].replace("}\n]", "},\n]")),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_variant_gives_the_clean_rows(tmp_path, kind, content):
    assert read(tmp_path, kind, content) == RECORDS


@pytest.mark.parametrize(
    "kind, content",
    [
        ("txt", 'One, two \n\n"Three" four'),
        ("csv", 'prompt\nOne, two\n"""Three"" four"'),
        ("tsv", 'prompt\nOne, two\n"Three" four'),
        ("json", '["One, two", "\\"Three\\" four"]'),
        ("jsonl", '"One, two"\n"\\"Three\\" four"'),
    ],
)
def test_prompts_alone(tmp_path, kind, content):
    assert read(tmp_path, kind, content) == [("One, two", None, "", {}), ('"Three" four', None, "", {})]


@pytest.mark.parametrize(
    "kind, content, message",
    [
        (
            "csv",
            'prompt,answer\n"a\nb",1\nTwo, plus two?,4',
            "data.csv, line 4: 3 cells under 2 column names",
        ),
        ("csv", 'prompt,answer\na,1\n"b,2\nc,3', "line 3: a quote is not closed"),
        ("csv", "prompt,answer\n,4", "line 2: the prompt is empty"),
        ("csv", "prompt,answer,answer\na,1,2", "line 1: two columns are named 'answer'"),
        ("csv", "Prompt,PROMPT\na,b", "line 2: 'prompt' could mean"),
        ("csv", "question,kind\nWhy?,prompt\nHow?,other", "no header names a column 'prompt'.*question,kind"),
        ("csv", "prompt,answer\n", "holds no prompts"),
        ("csv", 'prompt\n"[{""role"": ""user"""', "line 2: the prompt begins like a list of messages"),
        ("txt", "説明".encode("shift_jis") + b"\x81", "neither Unicode nor Windows-1252.*data.encoding"),
        ("txt", "", "holds no prompts"),
        ("jsonl", JSONL + '{"prompt": "cut o', "line 3: not JSON"),
        ("jsonl", JSONL + '{"prompt": "a"} {"prompt": "b"}', "line 3: .* follows the row's end"),
        ("jsonl", JSONL + '{"prompt": "a", "prompt": "b"}', "line 3: the key 'prompt' is given twice"),
        (
            "jsonl",
            '{"question": "a", "choices": ["b"]}',
            "no column 'prompt', only: question.*data.prompt_key",
        ),
        ("jsonl", '{"prompt": [{"from": "human", "value": "a"}]}', "a role and text"),
        ("jsonl", '{"prompt": [{"role": "user", "content": [{"image": "a"}]}]}', "a role and text"),
        ("jsonl", '{"prompt": "a", "extra_info": {}, "videos": ["a.mp4"]}', "has videos"),
        ("jsonl", '{"prompt": {"0": "a"}}', "text or a list of messages"),
        ("json", CLEAN["json"][:-2], "line 9: not JSON.*its end"),
        ("jsonl", '{"prompt": "a", "b": ' + "[" * 64 + "]" * 64 + "}", "line 1: .* nested more than 64"),
        ("json", "[" * 100_000, "nested more than 64"),
        ("parquet", parquet([*ROWS, {"answer": "1"}]), "data.parquet, row 2: the prompt is empty"),
        ("parquet", parquet(ROWS)[:-20], "Cannot read .*data.parquet"),
        ("jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "Cannot read .*data.jsonl.gz"),
        ("xlsx", "", "save it as jsonl"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, kind, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, kind, content)


@pytest.mark.parametrize("kind", ["txt", "csv", "jsonl", "json"])
def test_a_huge_row_is_refused(tmp_path, kind):
    with pytest.raises(UserError, match="line 2: the row is over the limit"):
        read(tmp_path, kind, f'"prompt"\n"{"x" * MAX_ROW}"\n')


def test_verls_rows_are_plain_python_in_every_format(tmp_path):
    truth, extra = {"target": ["2", "two"]}, {"index": 3, "tags": ["a"]}
    row = {
        "data_source": "sums",
        "prompt": CHAT,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": extra,
    }
    rows = [row, row | {"prompt": [CHAT[1] | {"name": "Ann"}], "extra_info": None}]
    expected = [(CHAT, truth, "sums", extra), (rows[1]["prompt"], truth, "sums", {})]
    for kind, content in {"parquet": parquet(rows), "json": json.dumps(rows), "csv": table(rows)}.items():
        assert repr(read(tmp_path, kind, content)) == repr(expected)


def test_a_parquet_map_is_a_dict(tmp_path):
    extra = pa.array([[("level", 2)]], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"prompt": ["a"], "extra_info": extra}), out := io.BytesIO())
    assert read(tmp_path, "parquet", out.getvalue()) == [("a", None, "", {"level": 2})]


def test_columns_are_chosen_by_the_config(tmp_path):
    content = '{"Q": "a", "gold": {"value": 1}, "Set Name": "x", "level": 2}'
    [record] = read(
        tmp_path, "jsonl", content, prompt_key="q", answer_key="gold.value", source_key="set_name"
    )
    assert record == ("a", 1, "x", {"gold": {"value": 1}, "level": 2})
    with pytest.raises(UserError, match=r"no column 'solution' \(data.answer_key\). It has: Q, gold"):
        read(tmp_path, "jsonl", content, prompt_key="q", answer_key="solution")


def test_patterns_and_missing_files(tmp_path):
    for name in ("b.txt", "a.txt", "c[1].csv"):
        (tmp_path / name).touch()
    found = find_files(f"{tmp_path}/*.txt") + find_files(f"{tmp_path}/c[1].csv")
    assert [path.name for path in found] == ["a.txt", "b.txt", "c[1].csv"]
    with pytest.raises(UserError, match=r"no prompt file .* Did you mean a\.txt"):
        find_files(f"{tmp_path}/aa.txt")
    with pytest.raises(UserError, match="is a folder"):
        find_files(str(tmp_path))


cells = st.text(st.sampled_from("ab ,;|\t\n\"'\\#[]{}é日😀\u2028\x85"), max_size=8)


@seeded
@given(
    st.lists(
        st.fixed_dictionaries({"prompt": cells.filter(str.strip), "answer": cells}), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_library_writes_is_read_back(tmp_path_factory, rows, delimiter, encoding):
    folder, expected = (
        tmp_path_factory.getbasetemp(),
        [(row["prompt"], row["answer"], "", {}) for row in rows],
    )
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for kind, text in {
        "csv": table(rows, delimiter=delimiter),
        "json": json.dumps(rows),
        "jsonl": lines,
    }.items():
        assert read(folder, kind, text.encode(encoding)) == expected
    assert read(folder, "parquet", parquet(rows)) == expected


@seeded
@given(st.sampled_from([*CLEAN, "parquet"]), st.integers(0), st.integers(0, 9), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_in_words(tmp_path_factory, kind, at, lost, noise):
    clean = parquet(ROWS) if kind == "parquet" else CLEAN[kind].encode()
    at %= len(clean)
    try:
        records = read(tmp_path_factory.getbasetemp(), kind, clean[:at] + noise + clean[at + lost :])
    except UserError as error:
        assert f"data.{kind}" in str(error)
    else:
        assert records and all(prompt.strip() for prompt, *_ in records)
