"""A small chat template for each format of tool calls, and checks that hold for whatever a policy samples.

The templates have the habits of the real ones that matter here, including the errors that those raise.
"""

import json
from functools import cache
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shardline.config.schema import DataConfig
from shardline.rendering.conversation import Conversation
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.renderer import Renderer

FIND = {
    "type": "function",
    "function": {
        "name": "find",
        "parameters": {
            "type": "object",
            "properties": {"q": {"type": "string"}, "n": {"type": "integer"}, "x": {"type": "number"}},
            "required": ["q"],
        },
    },
}
QUESTION = [{"role": "user", "content": "Go"}]

LIST_TOOLS = "{% for tool in tools or [] %}#{{ tool.function.name }}{% endfor %}{{ style }}"
FIND_LAST_USER = (
    "{% set ns = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.user = loop.index %}{% endif %}{% endfor %}"
)


def turns(call, checks="", opening="", thinking="<think>{{ m.reasoning_content }}</think>"):
    """A template that drops the thinking before the last user message. `call` writes the function `f`."""
    return (
        f"{LIST_TOOLS}{FIND_LAST_USER}{{% for m in messages %}}{checks}<s>{{{{ m.role }}}}:"
        f"{{% if m.reasoning_content and loop.index > ns.user %}}{thinking}{{% endif %}}{{{{ m.content }}}}"
        f"{{% for call in m.tool_calls or [] %}}{{% set f = call.function %}}{call}{{% endfor %}}</s>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<s>assistant:{opening}{{% endif %}}"
    )


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def pairs(pair):
    value = "{{ value if value is string else value | tojson }}"
    return "{% for key, value in f.arguments.items() %}" + pair.replace("VALUE", value) + "{% endfor %}"


HARMONY = (
    LIST_TOOLS
    + "{% for m in messages %}{% if m.tool_calls %}"
    + refuse("m.content and m.thinking")
    + "{% if m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}"
    + refuse("'<|channel|>' in m.content")
    + "{% if m.thinking and loop.last %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# Calls and their results are part of one turn. After a result, the prompt opens the next thought.
GEMMA = (
    LIST_TOOLS + FIND_LAST_USER + "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|tool_response>{{ m.name }}:{{ m.content }}<tool_response|>{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}\n{% endif %}"
    "{% if m.reasoning_content and m.tool_calls and loop.index > ns.user %}"
    "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<|tool_call>call:{{ call.function.name }}{{ '{' }}"
    "{% for key, value in call.function.arguments.items() %}{{ key }}:"
    '{% if value is string %}<|"|>{{ value }}<|"|>{% else %}{{ value | tojson }}{% endif %}'
    "{{ '' if loop.last else ',' }}{% endfor %}}<tool_call|>{% endfor %}"
    "{% if not m.tool_calls %}<turn|>{% endif %}{% endif %}{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|channel>thought\n' if messages[-1].role == 'tool' else '<|turn>assistant\n' }}{% endif %}"
)
# A format that only the tokenizer's response_template describes.
OWN_RESPONSE_TEMPLATE = {
    "start_anchor": "<s>assistant:",
    "fields": {
        "thinking": {"open": "<mull>", "close": "</mull>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</\1>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "</s>", "content": "text"},
    },
}


class ChatFormat(NamedTuple):
    template: str
    thinking: str  # how a model writes the thought TEXT
    call: str  # how it calls find(q="7", n=42)
    stops: tuple[str, ...] = ("</s>",)  # the last one follows a call
    response_template: dict | None = None


ARGUMENTS = {"q": "7", "n": 42}
JSON = json.dumps(ARGUMENTS)
THINK = "<think>TEXT</think>"
MISTRAL_CHECKS = refuse("m.role == 'assistant' and (not m.content) == (not m.tool_calls)")  # one or the other
FORMATS = {
    "qwen3": ChatFormat(
        turns("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
        THINK,
        f'<tool_call>\n{{"name": "find", "arguments": {JSON}}}\n</tool_call>',
    ),
    "qwen3.5": ChatFormat(
        turns(
            "<tool_call>\n<function={{ f.name }}>\n"
            + pairs("<parameter={{ key }}>\nVALUE\n</parameter>\n")
            + "</function>\n</tool_call>",
            opening="<think>",
        ),
        "TEXT</think>",
        "<tool_call>\n<function=find>\n<parameter=q>\n7\n</parameter>\n<parameter=n>\n42\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    "glm": ChatFormat(
        turns(
            "<tool_call>{{ f.name }}"
            + pairs("<arg_key>{{ key }}</arg_key><arg_value>VALUE</arg_value>")
            + "</tool_call>"
        ),
        THINK,
        "<tool_call>find<arg_key>q</arg_key><arg_value>7</arg_value>"
        "<arg_key>n</arg_key><arg_value>42</arg_value></tool_call>",
    ),
    "granite3": ChatFormat(
        turns("<|tool_call|>[{{ f | tojson }}]"),
        THINK,
        f'<|tool_call|>[{{"name": "find", "arguments": {JSON}}}]',
    ),
    "llama3": ChatFormat(
        turns(
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            checks=refuse("m.tool_calls and m.tool_calls | length > 1"),
        ),
        THINK,
        f'{{"name": "find", "parameters": {JSON}}}',
    ),
    "mistral": ChatFormat(
        turns(
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
            checks=MISTRAL_CHECKS,
            thinking="[THINK]{{ m.reasoning_content }}[/THINK]",
        ),
        "[THINK]TEXT[/THINK]",
        f"[TOOL_CALLS]find[ARGS]{JSON}",
    ),
    "mistral-list": ChatFormat(
        turns("[TOOL_CALLS] [{{ f | tojson }}]"),
        THINK,
        f'[TOOL_CALLS] [{{"name": "find", "arguments": {JSON}}}]',
    ),
    "gpt-oss": ChatFormat(
        HARMONY,
        "<|channel|>analysis<|message|>TEXT<|end|><|start|>assistant",
        f" to=functions.find<|channel|>commentary json<|message|>{JSON}",
        ("<|return|>", "<|call|>"),
    ),
    "gemma4": ChatFormat(
        GEMMA,
        "<|channel>thought\nTEXT\n<channel|>",
        '<|tool_call>call:find{q:<|"|>7<|"|>,n:42}<tool_call|>',
        ("<turn|>", "<|tool_response>"),
    ),
    "response-template": ChatFormat(
        turns(
            "<use {{ f.name }}>" + pairs("<{{ key }}>VALUE</{{ key }}>") + "</use>",
            thinking="<mull>{{ m.reasoning_content }}</mull>",
        ),
        "<mull>TEXT</mull>",
        "<use find><q>7</q><n>42</n></use>",
        response_template=OWN_RESPONSE_TEMPLATE,
    ),
}
SPECIAL_TOKENS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|tool_response>", "<tool_response|>"),
]

# Values that Python's JSON parser accepts, or fails on in an unusual way.
BAD_VALUES = ["NaN", "-Infinity", "1e999", "9" * 5000, r'"\ud83d"', r'{"\udc00": 1}', "[" * 70 + "]" * 70]
BAD_VALUES += ["[" * 3000 + "]" * 3000]
FRAGMENTS = [
    *SPECIAL_TOKENS,
    *BAD_VALUES[:3],
    *BAD_VALUES[4:7],
    *("<function=find>", "</function>", "<parameter=x>", "</parameter>", "<use find>", "</use>", "<mull>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", " to=functions.find", "call:find", "</s>"),
    *("analysis", "final", "commentary", "thought\n", '{"name": ', '"arguments": ', '"find"', "null", "é😀"),
    *("@@shardline-0@@", "@@shardline-end", "@@shardline-xff@@", r'"\u003c/s>"', *'{}[]",:;\\ \n'),
]


def byte_tokenizer(template):
    """Has a token "ab" that encoding gives, beside the "a" and "b" that a policy may sample."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(SPECIAL_TOKENS)
    return tokenizer


@cache
def renderer_for(name):
    chat_format = FORMATS[name]
    tokenizer = byte_tokenizer(chat_format.template)
    tokenizer.response_template = chat_format.response_template
    stop_ids = tokenizer.convert_tokens_to_ids(list(chat_format.stops))
    return Renderer(PromptEncoder(DataConfig(), tokenizer), stop_ids)


def start_conversation(renderer, messages=QUESTION, tools=(FIND,), template_args=None):
    prompt = renderer.encode_prompt(messages, list(tools), template_args)
    return Conversation(renderer, messages, list(tools), np.array(prompt.ids, np.int32), template_args)


def add_turn(conversation, text, **options):
    return conversation.add_assistant_turn(np.array(conversation.renderer.encode(text), np.int32), **options)


def answer(conversation):
    """Answers the last turn as an episode does: with a result for each call, or else as the user."""
    results = [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": "ok"}
        for call in conversation.messages[-1].get("tool_calls", ())
    ]
    conversation.add_observations(results or [{"role": "user", "content": "More"}])


def survive_turn(renderer, ids, errors_as_text):
    """Does with a turn everything that an episode may do, and returns the calls that would run."""
    conversation = start_conversation(renderer)
    parsed = conversation.add_assistant_turn(np.array(ids, np.int32), errors_as_text=errors_as_text)
    if errors_as_text and any(call.error for call in parsed.calls):
        assert "tool_calls" not in conversation.messages[-1]
    answer(conversation)
    add_turn(conversation, "Done")
    # An agent edits the first message, so that the whole history is rendered and tokenized again.
    conversation.sync_messages(
        [{"role": "user", "content": "Edited"}, *conversation.messages[1:], *QUESTION], [FIND]
    )

    handed_out = [conversation.messages, parsed.calls, conversation.text]
    json.dumps(handed_out, allow_nan=False, ensure_ascii=False).encode()
    sampled = np.array(conversation.ids)[conversation.loss_mask].tolist()
    assert sampled == [*ids, *renderer.encode("Done")]
    return [call for call in parsed.calls if not call.error]


def damaged_turn(name, random):
    """Returns the ids of a well-formed turn after a few random insertions and deletions."""
    chat_format = FORMATS[name]
    renderer = renderer_for(name)
    thinking = chat_format.thinking.replace("TEXT", random.choice(["", "hm", chat_format.call]))
    text = random.choice(["", thinking]) + random.choice(["", "So"]) + chat_format.call * random.randrange(3)
    ids = renderer.encode(text.replace("42", random.choice(["42", random.choice(FRAGMENTS)])))
    for _ in range(random.randrange(4)):
        start = random.randint(0, len(ids))
        any_token = [random.randrange(len(renderer.tokenizer))]  # may be half of a UTF-8 character
        inserted = random.choice([[], any_token, renderer.encode(random.choice(FRAGMENTS))])
        ids[start : start + random.choice([0, 0, 1, 10])] = inserted
    return ids + random.choice([[], [random.choice(renderer.stop_ids)]])
