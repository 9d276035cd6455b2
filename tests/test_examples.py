"""Supervised rows: their formats, pairs, length limits, a run's samples, and loading on several ranks."""

import csv
import json
import os
from random import Random
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from shardline import UserError
from shardline.config.schema import OutputConfig, ParallelConfig
from shardline.data.batch import Batch
from shardline.data.packing import Pack
from shardline.data.samples import Episode, Prompt, Sample
from shardline.data.stream import IndexStream
from shardline.monitor.samples import SampleWriter
from shardline.parallel.mesh import Mesh
from shardline.rendering.scoring import CONFIG_KEY
from shardline.reward.model import ModelReward
from shardline.trials import preview
from support.chat_formats import (
    FIND,
    FORMATS,
    add_turn,
    answer,
    byte_tokenizer,
    renderer_for,
    start_conversation,
)
from support.examples import all_samples, assistant, load, random_conversation, texts_of, turns_of, user
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, tiny_config, train
from support.supervised import supervised_config
from support.tiny import tiny_tokenizer

TOKENIZER = renderer_for("qwen3").tokenizer
CHAT = [user("Hi"), assistant("One"), user("More"), assistant("Two")]
FIRST = ("<s>user:Hi</s><s>assistant:", "One</s>")
SECOND = ("<s>user:Hi</s><s>assistant:One</s><s>user:More</s><s>assistant:", "Two</s>")
WITH_SYSTEM = ("<s>system:Sys</s>" + FIRST[0], FIRST[1])
CALL = '<tool_call>\n{"name": "find", "arguments": {"q": "7"}}\n</tool_call></s>'
WITH_CALL = [
    ("#find" + FIRST[0], CALL),
    ("#find" + FIRST[0] + CALL + "<s>tool:ok</s><s>assistant:", "One</s>"),
]


def texts(rows, kind="sft", **settings):
    return [texts_of(sample, TOKENIZER) for sample in all_samples(load(rows, TOKENIZER, kind, **settings))]


def sharegpt(*speeches):
    return [{"from": speaker, "value": text} for speaker, text in speeches]


def with_call(arguments):
    call = {"function": {"name": "find", "arguments": arguments}}
    return [user("Hi"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "ok"}, CHAT[1]]


SFT_ROWS = {
    "text": ({"text": "Hi you"}, {}, [("H", "i you</s>")]),
    "text with its EOS": ({"text": "Hi</s>\n"}, {}, [("H", "i</s>")]),
    "text in a named column": ({"body": "Hi"}, {"prompt_key": "body"}, [("H", "i</s>")]),
    "completion": ({"prompt": "Hi", "completion": " you"}, {}, [("Hi", " you</s>")]),
    "completion in a chat": ({"prompt": "Hi", "completion": "One"}, {"template": "chat"}, [FIRST]),
    "completion with data.system": ({"prompt": "Hi", "completion": "One"}, {"system": "Sys"}, [WITH_SYSTEM]),
    "completion of messages": ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {}, [SECOND]),
    "completion of several turns": ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, [FIRST, SECOND]),
    "response": ({"Prompt": "i", "Response": "One"}, {"format": "H{prompt}"}, [FIRST]),
    "response without a template": ({"prompt": "Hi", "response": 4}, {"template": "none"}, [("Hi", "4</s>")]),
    "system column without a template": (
        {"prompt": "Hi", "response": "One", "system": "Sys"},
        {"template": "none", "system": "Unused"},
        [("Sys\n\nHi", "One</s>")],
    ),
    "verl's nested keys": (
        {"extra_info": {"question": "Hi", "answer": "One"}, "prompt": "Other"},
        {"prompt_key": "extra_info.question", "answer_key": "extra_info.answer"},
        [FIRST],
    ),
    "messages beside a copy": ({"prompt": "Hi", "answer": "2", "messages": CHAT}, {}, [FIRST, SECOND]),
    "messages in a named column": ({"dialog": CHAT}, {"prompt_key": "dialog"}, [FIRST, SECOND]),
    "messages of text parts": (
        {"messages": [user([{"type": "text", "text": "Hi"}]), assistant([{"type": "text", "text": "One"}])]},
        {},
        [FIRST],
    ),
    "tools": ({"messages": with_call({"q": "7"}), "tools": [FIND]}, {}, WITH_CALL),
    "tools as text": ({"messages": with_call('{"q": "7"}'), "tools": json.dumps([FIND])}, {}, WITH_CALL),
    "ShareGPT": (
        {"conversations": sharegpt(("human", "Hi"), ("gpt", "One")), "system": "Sys"},
        {"system": "Unused"},
        [WITH_SYSTEM],
    ),
    "ShareGPT with tools": (
        {
            "conversations": sharegpt(
                ("human", "Hi"),
                ("function_call", '{"name": "find", "arguments": {"q": "7"}}'),
                ("observation", "ok"),
                ("gpt", "One"),
            ),
            "tools": json.dumps([FIND["function"]]),
        },
        {},
        WITH_CALL,
    ),
    "template variables": (
        {"messages": CHAT[:2], "chat_template_kwargs": {"style": "Row"}},
        {"template_args": {"style": "Run"}},
        [("Row" + FIRST[0], FIRST[1])],
    ),
    "the chosen answer": ({"chosen": CHAT, "rejected": [*CHAT[:3], assistant("No")]}, {}, [SECOND]),
    "the chosen answer beside an empty cell": (
        {"prompt": CHAT[:3], "completion": "", "chosen": "Two", "rejected": "No"},
        {},
        [SECOND],
    ),
    "the chosen answer to a conversation": (
        {"conversations": CHAT[:3], "chosen": CHAT[3:], "rejected": [assistant("No")]},
        {},
        [SECOND],
    ),
    "messages beside a pair": (
        {"messages": CHAT, "chosen": CHAT, "rejected": [*CHAT[:3], assistant("No")]},
        {},
        [FIRST, SECOND],
    ),
    "labels": ({"input_ids": [39, 72, 0], "labels": [-100, 72, -100]}, {}, [("H", "i")]),
}


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
            writer.writeheader()
            for row in rows:
                writer.writerow({key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()})
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("name", SFT_ROWS)
def test_each_format_trains_its_answers_from_memory_and_from_each_kind_of_file(name, tmp_path):
    row, settings, expected = SFT_ROWS[name]
    assert texts([row], **settings) == [expected]
    for suffix in ("jsonl", "parquet", "csv"):
        assert texts(write(tmp_path / f"rows.{suffix}", [row]), **settings) == [expected], suffix


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_the_empty_cells_of_a_table_that_mixes_formats_change_nothing(suffix, tmp_path):
    rows = [
        {"messages": with_call({"q": "7"}), "tools": [FIND], "chat_template_kwargs": {"style": "Row"}},
        {"messages": with_call({"n": 1}), "chat_template_kwargs": {"other": 1}},
        {"prompt": "Hi", "completion": " you"},
        {"prompt": "Hi", "response": "One"},
        {"text": "Hi you"},
    ]
    path = write(tmp_path / f"rows.{suffix}", rows)
    assert texts(path) == texts(rows)
    assert load(path, TOKENIZER).fingerprint == load(rows, TOKENIZER).fingerprint


def test_verls_column_switches_thinking_for_each_row(tmp_path):
    opening = "{{ '<think></think>' if enable_thinking is false }}"
    tokenizer = byte_tokenizer(
        FORMATS["qwen3"].template + "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )
    rows = [{"messages": CHAT[:2], "enable_thinking": flag} for flag in (True, False)]
    for source in (rows, write(tmp_path / "rows.csv", rows)):
        turns = [texts_of(sample, tokenizer) for sample in all_samples(load(source, tokenizer))]
        assert turns == [[FIRST], [(FIRST[0] + "<think></think>", FIRST[1])]]


@pytest.mark.parametrize(
    "kind, row, cause",
    [
        ("sft", {"question": "Hi", "output": "One"}, "needs `messages`.*Its columns are: question, output"),
        ("sft", {"prompt": "Hi"}, "needs `messages`"),
        ("sft", {"prompt": "", "completion": "One"}, "the prompt is empty"),
        ("sft", {"messages": "Hi"}, "must be a list of messages"),
        ("sft", {"messages": '[{"role": "user"'}, "is not JSON"),
        ("sft", {"messages": [{"content": "Hi"}]}, "must have a role and content"),
        ("sft", {"messages": with_call("{q")}, "must be a JSON object"),
        ("sft", {"messages": CHAT, "tools": '[{"name": '}, "not a JSON list of tool schemas"),
        ("sft", {"messages": CHAT, "enable_thinking": "often"}, "true or false"),
        ("sft", {"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "not a variable"),
        ("sft", {"prompt": "<s>user:Hi</s>", "response": "One"}, "templated twice"),
        ("sft", {"text": "Hi \ud83d"}, "half a character"),
        ("sft", {"input_ids": [1, 2], "labels": [2, 3]}, "each of the labels"),
        ("sft", {"prompt_ids": [1], "response_ids": [2, 3], "response_mask": [1]}, "1 entries for 2 tokens"),
        ("sft", {"prompt_ids": [1], "response_ids": [2, 3], "forks": [[1, 1]]}, "forks does not fit"),
        ("pairs", {"messages": CHAT}, "needs the columns `chosen` and `rejected`"),
        ("pairs", {"chosen": "Hi", "rejected": CHAT}, "must both be text"),
        ("pairs", {"question": "Hi", "chosen": "One", "rejected": "No"}, "If 'question' holds it"),
        ("pairs", {"chosen": "One", "rejected": "No", "margin": "big"}, "margin must be a number"),
    ],
)
def test_a_faulty_row_is_refused_with_its_place_and_its_cause(kind, row, cause):
    good = {"text": "Hi"} if kind == "sft" else {"chosen": "a b", "rejected": "a c"}
    with pytest.raises(UserError, match=f"rows, row 1: .*{cause}"):
        load([good, row], TOKENIZER, kind)


NO = assistant("Too")
PAIRS = {
    "explicit": {"prompt": CHAT[:3], "chosen": CHAT[3:], "rejected": [NO]},
    "implicit": {"chosen": CHAT, "rejected": [*CHAT[:3], NO]},
    "with a copy of the question": {"prompt": "Hi", "chosen": CHAT, "rejected": [*CHAT[:3], NO]},
    "with a copy of the messages": {"prompt": CHAT[:3], "chosen": CHAT, "rejected": [*CHAT[:3], NO]},
    "answers as text": {"prompt": CHAT[:3], "chosen": "Two", "rejected": "Too"},
    "single messages": {"conversations": CHAT[:3], "chosen": CHAT[3], "rejected": NO},
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_trains_both_whole_answers_and_a_pack_holds_its_prompt_once(name):
    rows = [PAIRS[name], PAIRS[name] | {"margin": 0.5}]
    batch = load(rows, TOKENIZER, "pairs").batch([1, 0], first_position=7)
    assert batch["groups"].tolist() == [7, 7, 8, 8]
    assert batch["margin"].tolist() == [0.5, 0.5, 0, 0]
    assert batch["lengths"].tolist() == [4, 4, 4, 4]
    chosen, rejected = batch.samples[:2]
    assert chosen.prompt is rejected.prompt
    assert texts_of(chosen, TOKENIZER) == [SECOND]
    assert texts_of(rejected, TOKENIZER) == [(SECOND[0], "Too</s>")]
    assert Pack(batch.sequences[:2], torch.device("cpu")).length == len(TOKENIZER.encode(SECOND[0])) + 3 + 3


def test_the_implicit_prompt_of_two_texts_ends_between_tokens():
    rows = [
        {"chosen": "It is blue", "rejected": "It is red</s>"},
        {"chosen": "x ab", "rejected": "x ac"},  # "ab" is one token
        {"chosen": "yes", "rejected": "no"},
    ]
    assert texts(rows, "pairs") == [
        *([("It is", " blue</s>")], [("It is", " red</s>")]),
        *([("x ", "ab</s>")], [("x ", "ac</s>")]),
        *([("y", "es</s>")], [("n", "o</s>")]),
    ]


@pytest.mark.parametrize("form", ["text", "messages", "tools"])
def test_a_reward_model_is_trained_on_the_tokens_that_it_reads_in_an_rl_run(form, tmp_path):
    content = "Hi" if form == "text" else [user("Hi")]
    tools = [FIND] if form == "tools" else None
    row = {"prompt": content, "chosen": "One", "rejected": "Ox", "tools": tools}
    examples = load([row], TOKENIZER, "scored_pairs")
    chosen, rejected = all_samples(examples)
    expected = {"text": "HiOne</s>", "messages": "".join(FIRST), "tools": "#find" + "".join(FIRST)}[form]
    assert texts_of(chosen, TOKENIZER) == [(expected.removesuffix("</s>"), "</s>")]
    assert TOKENIZER.decode(rejected.prompt.ids) == expected.removesuffix("ne</s>")

    TOKENIZER.save_pretrained(tmp_path)
    hf_config = SimpleNamespace(get_text_config=lambda: None, **{CONFIG_KEY: examples.scoring_format})
    model = SimpleNamespace(
        path=str(tmp_path), hf_config=hf_config, settings=SimpleNamespace(template="auto")
    )
    prompt = Prompt(0, 0, np.zeros(1, np.int32), FIRST[0], content, tools=[FIND])
    sample = Sample(prompt, 0, np.array(TOKENIZER.encode("One</s>"), np.int32))
    assert ModelReward(model, TOKENIZER)._encode(sample).ids == TOKENIZER.encode(expected)


def test_rows_that_are_not_used_whole_are_counted_and_reported(caplog):
    rows = [
        {"prompt": "Hi", "completion": "One"},
        {"prompt": "Hi", "completion": "One two three"},
        {"prompt": "A long question", "completion": "One"},
        {"prompt": "Hi", "completion": ""},
        {"prompt": "Hi", "completion": "Bad", "label": False},
    ]
    dropped = load(rows, TOKENIZER, max_tokens=6)
    assert dropped.counts._asdict() == dict(total=5, used=1, cut=0, dropped=2, nothing_to_train=1, filtered=1)
    assert (
        "2 of 5 rows are longer than data.max_tokens=6 (longest: 19 tokens), and are dropped" in caplog.text
    )
    cut = load(rows, TOKENIZER, max_tokens=6, overlong="cut_right")
    assert cut.counts._asdict() == dict(total=5, used=2, cut=1, dropped=0, nothing_to_train=2, filtered=1)
    assert texts_of(all_samples(cut)[1], TOKENIZER) == [("Hi", "One ")]
    assert cut.max_sample_tokens == 6
    with pytest.raises(UserError, match=r"The first is rows, row 1\. Raise the limit"):
        load(rows, TOKENIZER, max_tokens=6, overlong="error")
    with pytest.raises(UserError, match=r"No row of rows can be used.*3 of 5 rows are longer"):
        load(rows, TOKENIZER, max_tokens=2)
    with pytest.raises(UserError, match="same tokens in chosen and rejected"):
        load([{"chosen": CHAT, "rejected": CHAT}], TOKENIZER, "pairs")


def test_a_misspelt_role_is_reported(caplog):
    assert texts([{"messages": [*CHAT[:3], {"role": "assistent", "content": "Two"}]}]) == [[FIRST]]
    assert "1 of 1 rows have a message with an unknown role" in caplog.text


def test_a_cut_pair_keeps_one_prompt():
    row = {"prompt": "Question", "chosen": "Long", "rejected": "N"}
    assert texts([row], "pairs", max_tokens=8, overlong="cut_left") == [
        [("ion", "Long</s>")],
        [("ion", "N</s>")],
    ]


def predictions(sample):
    """Returns each trained token behind its context."""
    return [turn.context + turn.ids[: end + 1] for turn in turns_of(sample) for end in range(len(turn.ids))]


@pytest.mark.parametrize("overlong", ["cut_left", "cut_middle", "cut_right"])
def test_a_cut_removes_the_same_positions_from_every_context_of_a_forked_row(overlong):
    for seed in range(15):
        random = Random(seed)
        rows = [{"messages": random_conversation(random, 4, "reasoning_content")}]
        whole = predictions(all_samples(load(rows, TOKENIZER))[0])
        length = max(map(len, whole))
        limit = random.randrange(40, length)
        start = {"cut_left": 1, "cut_middle": limit // 2, "cut_right": limit}[overlong]  # BOS stays
        stop = start + length - limit
        expected = [ids[:start] + ids[stop:] for ids in whole if not start < len(ids) <= stop]

        [sample] = all_samples(load(rows, TOKENIZER, max_tokens=limit, overlong=overlong))
        cut = predictions(sample)
        assert all(ids in expected for ids in cut)
        assert all(len(ids) == start + 1 for ids in expected if ids not in cut)  # It may begin a fork.
        assert Pack([sample.sequence], torch.device("cpu")).positions.max() < limit


@pytest.fixture
def run_folder(tmp_path):
    """A run's folder with a forked episode, two plain responses, and a validation."""
    conversation = start_conversation(renderer_for("qwen3"))
    for text in ("<think>Hm</think>One</s>", "Two</s>"):
        if conversation.ids:
            answer(conversation)
        add_turn(conversation, text)
    prompt = Prompt(0, 0, conversation.prompt, TOKENIZER.decode(conversation.prompt))
    ids = np.array(conversation.ids, np.int32)
    episode = Episode(conversation.messages, visible_ids=ids[6:])
    a_then_b = np.array(TOKENIZER.convert_tokens_to_ids(["a", "b", "</s>"]), np.int32)  # Encoding gives "ab".
    samples = [
        Sample(prompt, 0, ids, "stop", np.array(conversation.loss_mask), tuple(conversation.forks), episode),
        Sample(prompt, 1, a_then_b),
        Sample(prompt, 2, a_then_b[:2], "length"),
    ]
    batch = Batch(samples, torch.tensor([1.0, 0.7, 0.0]))
    writer = SampleWriter(
        OutputConfig(dir=str(tmp_path), samples="all"), TOKENIZER, keep_special_tokens=False
    )
    writer.write_training(1, batch)
    writer.write_validation(1, batch)
    return tmp_path, samples


@pytest.mark.parametrize("entry", ["", "samples", "samples/*.jsonl", "samples/step-000001.jsonl"])
def test_a_runs_training_samples_are_trained_by_their_ids(entry, run_folder, caplog):
    folder, samples = run_folder
    assert samples[0].forks
    loaded = all_samples(load(folder / entry, TOKENIZER))
    assert list(map(turns_of, loaded)) == list(map(turns_of, samples))
    assert "1 of 3 rows are samples that a length limit cut off" in caplog.text


def test_min_score_keeps_the_samples_that_scored_at_least_that(run_folder):
    folder, _ = run_folder
    assert [len(load(folder, TOKENIZER, min_score=score)) for score in (0, 0.7, 1)] == [3, 2, 1]
    with pytest.raises(UserError, match=r"3 of 3 rows score less than data\.min_score=2"):
        load(folder, TOKENIZER, min_score=2)
    unscored = {"prompt_ids": [1], "response_ids": [2], "score": None}
    kept = load([{"text": "Hi"}, {"text": "Low", "score": "-1"}, unscored], TOKENIZER, min_score=0)
    assert [sample.prompt.row for sample in all_samples(kept)] == [0]


def test_the_samples_of_another_tokenizer_are_refused(run_folder):
    with pytest.raises(UserError, match=r"step-000001\.jsonl, line 1: the prompt is .* reads its ids as"):
        load(run_folder[0], tiny_tokenizer())


def test_the_fingerprint_and_the_stream_follow_the_rows_in_use():
    rows = [{"text": f"Row {number}"} for number in range(5)] + [{"text": "A longer row"}]
    examples = load(rows, TOKENIZER, max_tokens=6)
    assert examples.fingerprint != load(rows, TOKENIZER).fingerprint
    edited = load([{"text": "Row X"}, *rows[1:]], TOKENIZER, max_tokens=6)
    assert edited.fingerprint != examples.fingerprint
    assert (edited.checksums != examples.checksums).tolist() == [True, False, False, False, False]
    indices = IndexStream(examples, seed=0, shuffle=True).take_indices(10)
    assert sorted(indices[:5]) == sorted(indices[5:]) == [0, 1, 2, 3, 4]


def load_on_two_nodes(good, faulty):
    mesh = Mesh(ParallelConfig())
    os.environ["LOCAL_RANK"] = str(mesh.rank % 2)  # Ranks 0 and 1 share a node.
    examples = load(good, TOKENIZER, max_tokens=100, mesh=mesh)
    for rows, cause in (
        (faulty, "row 1: .*templated twice"),
        ([{"text": f"Rank {mesh.rank}"}], "different data"),
    ):
        with pytest.raises(UserError, match=cause):
            load(rows, TOKENIZER, mesh=mesh)
    return examples.fingerprint, examples.counts, list(map(turns_of, all_samples(examples)))


@pytest.mark.slow
def test_ranks_share_the_tokenizing_and_all_see_its_result_and_its_errors():
    good = [{"messages": random_conversation(Random(seed), 1 + seed % 3, calls=False)} for seed in range(7)]
    faulty = [{"text": "Hi"}, {"prompt": "<s>user:Hi", "response": "One"}]
    alone = load(good, TOKENIZER, max_tokens=100)
    assert 0 < len(alone) < len(good)
    expected = (alone.fingerprint, alone.counts, list(map(turns_of, all_samples(alone))))
    assert on_ranks(3, load_on_two_nodes, good, faulty) == [expected] * 3


def test_rejection_sampling_trains_on_the_best_samples_of_a_real_run(tiny, tmp_path):
    model = tiny()
    on_ranks(1, train, tiny_config(model, tmp_path / "rl", {"algorithm.advantage": "grpo", "train.steps": 1}))
    lines = read_samples(tmp_path / "rl/run")[0]
    min_score = sorted(line["score"] for line in lines)[-3]
    best = [line for line in lines if line["score"] >= min_score]
    assert len(best) < len(lines)
    settings = {
        "data.train": str(tmp_path / "rl/run"),
        "data.validation": str(tmp_path / "sft/rows.jsonl"),  # These rows have no scores.
        "data.min_score": min_score,
        "train.prompts_per_step": len(best),
    }
    config = supervised_config("sft", model, tmp_path / "sft", settings)
    [text] = on_ranks(1, preview, config)
    assert f"{len(best)} of {len(lines)} rows to train on" in text and "⟦" in text
    on_ranks(1, train, config)

    plain = AutoModelForCausalLM.from_pretrained(model)
    losses = []
    for line in best:
        ids = torch.tensor(line["prompt_ids"] + line["response_ids"])
        token_losses = torch.nn.functional.cross_entropy(
            plain(ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )
        losses.append(token_losses[len(line["prompt_ids"]) - 1 :])
    [loss] = [step["train/loss"] for step in read_metrics(tmp_path / "sft/run") if "train/loss" in step]
    assert loss == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)

    without_scores = supervised_config("sft", model, tmp_path / "other", {"data.min_score": 0.5})
    with pytest.raises(Exception, match=r"no row of data\.train has a score"):
        on_ranks(1, preview, without_scores)


def test_an_rl_run_gives_a_reward_model_the_plain_text_on_which_it_was_trained(tiny, tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    base = tmp_path / "base"
    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(base)
    tokenizer = tiny_tokenizer(chat_template=template, pad_token="<unk>")
    tokenizer.save_pretrained(base)
    on_ranks(1, train, supervised_config("reward_model", str(base), tmp_path / "rm"))
    exported = str(tmp_path / "rm/run/model")
    settings = {
        "algorithm.advantage": "grpo",
        "train.steps": 1,
        "reward.model": exported,
        "reward.function": None,
    }
    on_ranks(1, train, tiny_config(str(base), tmp_path / "rl", settings))

    plain = AutoModelForSequenceClassification.from_pretrained(exported)
    for line in read_samples(tmp_path / "rl/run")[0]:
        text = line["prompt"].removeprefix("user:").removesuffix("</s>") + line["response"] + "</s>"
        assert line["score"] == pytest.approx(
            plain(torch.tensor([tokenizer.encode(text)])).logits.item(), abs=1e-4
        )
