"""From the rows of a file to prompts: templates, length limits, tokenizers, and the order of the stream."""

import json
import os
import tempfile
from collections import Counter
from functools import cache
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from shardline import UserError
from shardline.config.schema import DataConfig, ParallelConfig
from shardline.data.prompts import load_prompts
from shardline.data.sources import ReadOptions
from shardline.data.stream import PromptStream
from shardline.parallel.mesh import Mesh
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.tokenizer import load_tokenizer, stop_ids
from support.ranks import on_ranks
from support.tiny import TOKENS, tiny_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}{{ m.name }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}{% if think %}hm{% endif %}"
)
BOS, EOS = 1, 2
numbers = count()


class Alone:
    """One rank, without a process group in the tests' own process."""

    rank, size = 0, 1

    def all_gather_object(self, item):
        return [item]


def tokenizer(template=None, adds="$A"):
    made = tiny_tokenizer(chat_template=template)
    specials = [("<s>", BOS), ("</s>", EOS)]
    made.backend_tokenizer.post_processor = processors.TemplateProcessing(adds, special_tokens=specials)
    return made


def write(folder, prompts):
    path = folder / f"{next(numbers)}.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return str(path)


def load(folder, prompts, using=None, **config):
    return load_prompts([write(folder, prompts)], DataConfig(**config), using or tokenizer(), Alone())


def every(prompts):
    return [prompts.prompt(index, index) for index in range(len(prompts))]


@pytest.mark.parametrize("template, text", [(TEMPLATE, "hi"), (None, "hi"), (None, "<s>hi")])
def test_one_bos_and_no_eos_whoever_writes_them(tmp_path, template, text):
    [prompt] = every(load(tmp_path, [text], tokenizer(template, adds="<s> $A </s>")))
    ids = prompt.ids.tolist()
    assert (ids[0], ids.count(BOS), ids.count(EOS)) == (BOS, 1, 0)


def test_no_bos_where_the_tokenizer_adds_none(tmp_path):
    assert every(load(tmp_path, ["ab"]))[0].ids.tolist() == [3, 4]


def test_the_prompt_is_what_transformers_makes_of_the_messages(tmp_path):
    chat, own = tokenizer(TEMPLATE), [{"role": "system", "content": "own"}, {"role": "user", "content": "q"}]
    config = {"system": "brief", "format": "{prompt} in {}", "template_args": {"think": True}}
    text, listed = every(load(tmp_path, ["1+2", own], chat, **config))
    wrapped = [{"role": "system", "content": "brief"}, {"role": "user", "content": "1+2 in {}"}]
    for prompt, messages in ((text, wrapped), (listed, own)):
        expected = chat.apply_chat_template(messages, add_generation_prompt=True, think=True)
        assert (prompt.ids.tolist(), prompt.content) == (expected["input_ids"], messages)
    assert every(load(tmp_path, [own], chat, template="none"))[0].text == "own\n\nq"


def test_what_a_template_cannot_do_fails_at_load_time(tmp_path):
    with pytest.raises(UserError, match="needs a chat template"):
        load(tmp_path, ["a"], template="chat")
    strict = tokenizer("{% if messages[0].role != 'user' %}{{ raise_exception('no system') }}{% endif %}u")
    with pytest.raises(UserError, match=r"line 2: the chat template refuses.*no system"):
        load(tmp_path, ["a", [{"role": "system", "content": "b"}]], strict)
    with pytest.raises(UserError, match="line 1: the prompt holds half a character"):
        load(tmp_path, ["a\ud83d"])


def test_parquet_and_jsonl_give_the_same_tokens_and_fingerprint(tmp_path):
    chats = [[{"role": "user", "content": "a", "name": "x"}], [{"role": "user", "content": "b"}]]
    pq.write_table(pa.Table.from_pylist([{"prompt": chat} for chat in chats]), tmp_path / "a.parquet")
    columns = load_prompts([str(tmp_path / "a.parquet")], DataConfig(), tokenizer(TEMPLATE), Alone())
    lines = load(tmp_path, chats, tokenizer(TEMPLATE))
    assert [p.text for p in every(columns)] == ["<s>ux:a\na:", "<s>u:b\na:"]
    assert [p.ids.tolist() for p in every(columns)] == [p.ids.tolist() for p in every(lines)]
    assert columns.fingerprint == lines.fingerprint


def test_the_fingerprint_follows_the_rows_in_use(tmp_path):
    sets = [load(tmp_path, rows) for rows in (["a", "bb"], ["bb", "a"], ["a", "bc"])]
    sets.append(load(tmp_path, ["a", "bb"], max_prompt_tokens=1))
    assert len({prompts.fingerprint for prompts in sets}) == 4
    assert not load_prompts([], DataConfig(), tokenizer(), Alone())


def test_length_is_measured_after_the_template(tmp_path, caplog):
    rows, chat = ["x" * 12, "y" * 10, "z" * 11], tokenizer(TEMPLATE)
    kept = every(load(tmp_path, rows, chat, max_prompt_tokens=16))
    assert [(prompt.row, len(prompt.ids)) for prompt in kept] == [(1, 16)]
    assert "2 of 3 prompts are longer" in caplog.text
    with pytest.raises(UserError, match=r"2 of 3 prompts.*line 1; longest: 18"):
        load(tmp_path, rows, chat, max_prompt_tokens=16, overlong="error")
    with pytest.raises(UserError, match="3 of 3 prompts"):
        load(tmp_path, rows, chat, max_prompt_tokens=15)


@pytest.mark.parametrize("side, text", [("left", "defgh"), ("right", "abcde"), ("middle", "abfgh")])
def test_an_overlong_prompt_can_be_cut(tmp_path, side, text):
    using = tokenizer(adds="<s> $A")
    [prompt] = every(load(tmp_path, ["abcdefgh"], using, max_prompt_tokens=6, overlong=f"cut_{side}"))
    assert (prompt.text, prompt.ids.tolist()) == (text, using.encode(text))


def test_short_prompts_are_not_tokenised_until_they_are_used(tmp_path, monkeypatch):
    seen, encode = [], PromptEncoder.encode
    monkeypatch.setattr(
        PromptEncoder, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts)
    )
    assert len(load(tmp_path, ["short"] * 500 + ["long" * 10], max_prompt_tokens=30)) == 500
    assert "long" * 10 in seen and "short" not in seen


@cache
def merging_tokenizer():
    core = Tokenizer(models.BPE())
    core.normalizer, core.decoder = normalizers.NFKC(), decoders.ByteLevel()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    core.train_from_iterator(["u:x a:xx\n\n x x ax:"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


@settings(
    derandomize=True,
    deadline=None,
    max_examples=100,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(
    st.text(min_size=1) | st.text('ﷺ㌀½"\n<', min_size=1),
    st.sampled_from([None, TEMPLATE, "{{ messages | tojson }}", 2 * "{{ messages[-1].content }}"]),
    st.sampled_from(["{prompt}", "ax{prompt}x {prompt}"]),
    st.booleans(),
)
def test_the_length_bound_is_never_too_low(text, template, wrapper, as_messages):
    using = merging_tokenizer()
    using.chat_template = template
    encoder = PromptEncoder(DataConfig(format=wrapper, system="x"), using)
    content = [{"role": "user", "content": text}] * 2 if as_messages else text
    [ids] = encoder.encode([encoder.render(encoder.add_instructions(content))])
    assert len(ids) <= encoder.length_bound(content)


@pytest.mark.parametrize("size", [10, 3])
def test_every_prompt_comes_once_a_pass_whatever_the_step_size(tmp_path, size):
    stream = PromptStream(load(tmp_path, map(str, range(size))), seed=0, shuffle=True)
    taken = [prompt for _ in range(size) for prompt in stream.take(4)]
    passes = [[prompt.row for prompt in taken[start : start + size]] for start in range(0, 4 * size, size)]
    assert all(sorted(rows) == list(range(size)) for rows in passes)
    assert len(set(map(tuple, passes))) > 1
    assert [prompt.position for prompt in taken] == list(range(4 * size))
    assert stream.epoch == 3


def test_a_stream_resumed_twice_goes_on_as_if_unbroken(tmp_path):
    prompts = load(tmp_path, map(str, range(40)))
    stream, rows = PromptStream(prompts, 5, True), []
    for step in range(1, 13):
        rows += [prompt.row for prompt in stream.take(4)]
        if step in (3, 5):
            state, stream = json.dumps(stream.state_dict()), PromptStream(prompts, 5, True)
            stream.load_state_dict(json.loads(state))
    assert rows == [prompt.row for prompt in PromptStream(prompts, 5, True).take(48)]
    assert rows != [prompt.row for prompt in PromptStream(prompts, 6, True).take(48)]
    assert [prompt.row for prompt in PromptStream(prompts, 5, False).take(42)] == [*range(40), 0, 1]


def load_on_two_nodes(folder, paths, other):
    mesh, outcomes = Mesh(ParallelConfig()), []
    os.environ["LOCAL_RANK"] = str(mesh.rank % 2)
    tempfile.tempdir = folder
    prompts = load_prompts(paths, DataConfig(max_prompt_tokens=20), tokenizer(), mesh)
    maps = Path("/proc/self/maps").read_text().splitlines() if os.path.exists("/proc/self") else []
    [mapped] = [line.split()[5] for line in maps if "shardline-prompts-" in line] or [str(mesh.rank // 2)]
    for on_second_node in (other, f"{folder}/absent.txt"):
        try:
            load_prompts([on_second_node] if mesh.rank == 2 else paths, DataConfig(), tokenizer(), mesh)
        except UserError as error:
            outcomes.append(str(error))
    return [(prompt.row, prompt.text) for prompt in every(prompts)], mapped, outcomes


def test_the_ranks_of_a_node_share_one_copy_and_all_learn_of_a_fault(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    texts = ["x" * (1 + 7 * n % 30) for n in range(50)]
    paths = [write(tmp_path, texts[:20]), write(tmp_path, texts[20:])]
    results = on_ranks(3, load_on_two_nodes, str(scratch), paths, write(tmp_path, ["other"]))
    for rows, _, (differing, absent) in results:
        assert rows == [(row, text) for row, text in enumerate(texts) if len(text) <= 20]
        assert "ranks 0 and 2 see different data" in differing and "no prompt file" in absent
    assert list(Counter(mapped for _, mapped, _ in results).values()) == [2, 1]
    assert not list(scratch.glob("shardline-*"))


def test_stop_ids_come_from_the_tokenizer_and_both_configs(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "eos_token_id": 5}')
    assert stop_ids(str(tmp_path), load_tokenizer(str(tmp_path))) == (2, 5)
    GenerationConfig(eos_token_id=[2, 3]).save_pretrained(tmp_path)
    assert stop_ids(str(tmp_path), load_tokenizer(str(tmp_path))) == (2, 3, 5)


def word_tokenizer(words):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def test_a_tokenizer_that_knows_only_the_words_of_its_task_is_accepted(tmp_path):
    word_tokenizer(["left", "right", "up", ",", "<unk>"]).save_pretrained(tmp_path)
    prompts = load(tmp_path, ["left, right\nup", "up"], load_tokenizer(str(tmp_path)))
    assert [prompt.ids.tolist() for prompt in every(prompts)] == [[0, 3, 1, 2], [2]]


def test_a_tokenizer_that_garbles_the_prompts_is_refused_unless_the_run_began_with_it(tmp_path):
    joins_words = tiny_tokenizer()
    joins_words.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    lacks_spaces = tiny_tokenizer([token for token in TOKENS if token != " "])
    path = write(tmp_path, ["up", "up down"])
    for garbling in (word_tokenizer(["<unk>", "up"]), joins_words, lacks_spaces):
        with pytest.raises(UserError, match=r"line 2: .*does not give its text back: 'up down' becomes"):
            load_prompts([path], DataConfig(), garbling, Alone())
        assert len(load_prompts([path], DataConfig(), garbling, Alone(), ReadOptions(format_1=True))) == 2


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match="no model folder"):
        load_tokenizer(str(tmp_path / "absent"))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match="tokenizer"):
        load_tokenizer(str(tmp_path))
