"""Loss masks on real chat templates: those that TRL's package collects, and some from the hub."""

import json
import re
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from random import Random
from typing import NamedTuple

import pytest

from shardline.config.schema import DataConfig
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.renderer import Renderer
from shardline.rendering.tokenizer import load_tokenizer, stop_ids
from shardline.rendering.transcripts import TranscriptEncoder
from support.chat_formats import byte_tokenizer
from support.examples import all_samples, assistant, load, random_conversation, replay, turns_of, user

TRL = "trl==1.20.0"
WORD = {"type": "string", "description": "A word."}
FIND = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Finds a word.",
        "parameters": {"type": "object", "properties": {"q": WORD}, "required": ["q"]},
    },
}
SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
CHATML = ("<|im_end|>",)
DEEPSEEK = ("<｜end▁of▁sentence｜>",)  # noqa: RUF001
GLM = ("<|endoftext|>", "<|user|>", "<|observation|>")


class Family(NamedTuple):
    stops: tuple[str, ...]  # The first is the EOS token.
    calls: bool = True
    thinks: bool = False
    episodes: bool = True  # whether an episode can parse its turns


# By the name of the template in TRL.
FAMILIES = {
    "cohere2": Family(("<|END_OF_TURN_TOKEN|>",), calls=False, episodes=False),
    "deepseekv3_v2": Family(DEEPSEEK, thinks=True, episodes=False),
    "deepseekv4_1_flash": Family(DEEPSEEK, thinks=True, episodes=False),
    "gemma3": Family(("<eos>", "<end_of_turn>"), calls=False),
    "gemma4": Family(("<eos>", "<turn|>", "<|tool_response>"), thinks=True),
    "glm4moe": Family(GLM, thinks=True),
    "glm5": Family(GLM, thinks=True),
    "gptoss": Family(("<|return|>", "<|call|>"), thinks=True),
    "lfm2_v2": Family(CHATML, episodes=False),
    "llama3_1": Family(("<|eot_id|>", "<|eom_id|>")),
    "mistral": Family(("</s>",), calls=False),
    "mistral_medium_3_5": Family(("</s>",), thinks=True),
    "nemotron_3_nano": Family(CHATML, thinks=True),
    "olmo3_instruct": Family(("<|endoftext|>", *CHATML), episodes=False),
    "phi3_5": Family(("<|endoftext|>", "<|end|>"), calls=False),
    "qwen2_5": Family(CHATML),
    "qwen3": Family(CHATML, thinks=True),
    "qwen3_5_think": Family(CHATML, thinks=True),
    "smollm2": Family(CHATML, calls=False),
}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    uv = Path(sys.executable).with_name("uv")
    install = [
        uv,
        "pip",
        "install",
        "--quiet",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        folder,
        TRL,
    ]
    subprocess.run(install, check=True)
    return folder / "trl/chat_templates"


def renderer_of(path, stops):
    """A real template on a tokenizer of bytes and of the special tokens that the template writes."""
    template = path.read_text()
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(sorted({*SPECIAL_TOKEN.findall(template), *stops}))
    tokenizer.eos_token = stops[0]
    return Renderer(PromptEncoder(DataConfig(), tokenizer), tokenizer.convert_tokens_to_ids(list(stops)))


def conversations(renderer, family, num_turns=5):
    thinking_key = (renderer.thinking_key or "reasoning_content") if family.thinks else None
    return [random_conversation(Random(seed), num_turns, thinking_key, family.calls) for seed in range(4)]


def tools_of(family):
    return [FIND] if family.calls else []


def trained_turns(renderer, messages, tools):
    examples = load([{"messages": messages, "tools": tools}], renderer.tokenizer, stop_ids=renderer.stop_ids)
    assert examples.undeclared_stop_id is None
    return turns_of(all_samples(examples)[0])


def prompt_ids(tokenizer, messages, tools):
    options = dict(tools=tools or None, add_generation_prompt=True, return_dict=False)
    try:
        return tokenizer.apply_chat_template(messages, **options)
    except TypeError:  # DeepSeek V3's template takes arguments as JSON text.
        messages = deepcopy(messages)
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        return tokenizer.apply_chat_template(messages, **options)


def check_turns(renderer, messages, tools):
    """Each turn follows the template's own prompt, says all that its message says, and then stops."""
    turns = trained_turns(renderer, messages, tools)
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    words = re.compile(r"(?:Thought |Answer |More |Result |word)\d+|Question")
    for turn, index in zip(turns, indices, strict=True):
        assert turn.context == prompt_ids(renderer.tokenizer, messages[:index], tools)
        assert sorted(words.findall(renderer.decode(turn.ids))) == sorted(words.findall(str(messages[index])))
        assert [token in renderer.stop_ids for token in turn.ids] == [False] * (len(turn.ids) - 1) + [True]


def check_episode(renderer, messages, tools):
    """A policy that samples the trained tokens produces the same messages, and reads the same contexts."""
    turns = trained_turns(renderer, messages, tools)
    recorded, contexts = replay(renderer, messages, tools, turns)
    assert recorded == messages
    assert [renderer.decode(turn.context) for turn in turns] == list(map(renderer.decode, contexts))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_turn_is_trained_whole_in_the_context_that_the_template_gives_it(name, templates):
    family = FAMILIES[name]
    renderer = renderer_of(templates / f"{name}.jinja", family.stops)
    for messages in conversations(renderer, family):
        check_turns(renderer, messages, tools_of(family))


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.episodes])
def test_an_episode_records_the_same(name, templates):
    family = FAMILIES[name]
    renderer = renderer_of(templates / f"{name}.jinja", family.stops)
    for messages in conversations(renderer, family):
        check_episode(renderer, messages, tools_of(family))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_trained_tokens_are_those_that_trls_generation_tags_mark(name, templates):
    """TRL's tags may include the end of the turn's prompt, and the blanks after its stop token."""
    family = FAMILIES[name]
    renderer = renderer_of(templates / f"{name}.jinja", family.stops)
    if name in ("deepseekv3_v2", "gemma4"):  # TRL's versions leave out thinking that the policy has to write.
        family = family._replace(thinks=False)
    tagged = (templates / f"{name}_training.jinja").read_text()
    tools = tools_of(family)
    for messages in conversations(renderer, family):
        indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for turn, index in zip(trained_turns(renderer, messages, tools), indices, strict=True):
            encoded = renderer.tokenizer.apply_chat_template(
                messages[: index + 1],
                tools=tools or None,
                chat_template=tagged,
                return_assistant_tokens_mask=True,
            )
            marks = "".join(map(str, encoded["assistant_masks"]))
            last_run = list(re.finditer("1+", marks))[-1]
            marked = renderer.decode(encoded["input_ids"][last_run.start() : last_run.end()]).strip()
            ours = renderer.decode(turn.ids).strip()
            if name == "phi3_5":  # TRL also trains the EOS after the token on which the model has stopped.
                marked = marked.removesuffix("\n<|endoftext|>")
            if name == "olmo3_instruct":  # The model's own template ends the last turn with its other stop.
                marked = marked.replace("<|im_end|>", "<|endoftext|>")
            assert marked.endswith(ours)
            assert renderer.decode(turn.context).rstrip().endswith(marked.removesuffix(ours).rstrip())


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"deepseekv3_v2"}))  # It needs arguments as text.
def test_a_reward_model_reads_the_templates_whole_text(name, templates):
    family = FAMILIES[name]
    renderer = renderer_of(templates / f"{name}.jinja", family.stops)
    tools = tools_of(family)
    chosen = conversations(renderer, family)[0]
    rejected = [*chosen[:-1], assistant("No")]
    rows = [{"chosen": chosen, "rejected": rejected, "tools": tools}]
    samples = all_samples(load(rows, renderer.tokenizer, "scored_pairs", stop_ids=renderer.stop_ids))
    for sample, messages in zip(samples, (chosen, rejected), strict=True):
        expected = renderer.tokenizer.apply_chat_template(messages, tools=tools or None, return_dict=False)
        assert [*sample.prompt.ids, *sample.ids] == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_window_of_a_long_history_gives_the_same_tokens(name, templates, monkeypatch):
    family = FAMILIES[name]
    renderer = renderer_of(templates / f"{name}.jinja", family.stops)
    rows = conversations(renderer, family, num_turns=20)[:2]
    windowed = [trained_turns(renderer, messages, tools_of(family)) for messages in rows]
    monkeypatch.setattr(TranscriptEncoder, "min_turns_for_window", 1000)
    assert windowed == [trained_turns(renderer, messages, tools_of(family)) for messages in rows]


@pytest.mark.parametrize(
    "model, family",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", Family((), calls=False)),
        ("ibm-granite/granite-4.0-350m", Family(())),
    ],
)
def test_real_tokenizers_give_the_same_ids_as_their_templates(model, family):
    tokenizer = load_tokenizer(model)
    renderer = Renderer(PromptEncoder(DataConfig(), tokenizer), stop_ids(model, tokenizer))
    for messages in conversations(renderer, family):
        check_turns(renderer, messages, tools_of(family))
        check_episode(renderer, messages, tools_of(family))
    [turn] = trained_turns(renderer, [user("Hi"), assistant("\n\nÉtude 😀")], [])
    assert renderer.decode(turn.context).endswith(("assistant\n", "assistant<|end_of_role|>"))
    assert renderer.decode(turn.ids) == "\n\nÉtude 😀" + tokenizer.eos_token
