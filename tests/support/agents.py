"""Tools, environments and a chat template for tiny models, and an engine that follows a script."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch

from shardline.engine.interface import Response

APPENDING = (
    "{% for tool in tools or [] %}#{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
# Like Qwen3's: thinking is dropped once a user has spoken again. The prompt ends inside the thinking.
FORGETTING = (
    "{% for m in messages %}<s>{{ m.role[0] }}:"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}</s>\n{% endfor %}{% if add_generation_prompt %}<s>a:<think>{% endif %}"
)
EXTRA_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", *'{}"_']
CALL = '<tool_call>{"name": "dawdle", "arguments": {"word": "so"}}</tool_call>'


def dawdle(word: str) -> str:
    """Takes its time.

    Args:
        word: Any.
    """
    time.sleep(random.SystemRandom().uniform(0, 0.05))
    return word[::-1] * 3


class Counting:
    """Answers with a count that only its state knows, after a random time."""

    def reset(self, prompt, seed):
        self.count, self.turns = seed % 7, 0
        return f" from {self.count}"

    def step(self, response):
        time.sleep(random.SystemRandom().uniform(0, 0.02))
        self.count, self.turns = self.count + len(response), self.turns + 1
        return f"now {self.count}", self.count % 3 / 4, self.count % 4 == 0

    def get_reward(self):
        return self.turns / 10

    def close(self):
        if folder := os.environ.get("CLOSED"):
            Path(folder, f"{os.getpid()}-{time.monotonic_ns()}").touch()


def save_agent_model(folder, template, likely, family="llama"):
    """A random model that often samples the `likely` texts, each of which is one token of its own."""
    from transformers import AutoModelForCausalLM

    from support.tiny import TOKENS, save_tiny_model, tiny_tokenizer

    tokenizer = tiny_tokenizer([*TOKENS, *EXTRA_TOKENS[4:]], chat_template=template)
    tokenizer.add_tokens(
        [*EXTRA_TOKENS[:4], *(text for text in likely if text not in ("</s>", *EXTRA_TOKENS))]
    )
    model = AutoModelForCausalLM.from_pretrained(
        save_tiny_model(folder, family, max_position_embeddings=1024)
    )
    with torch.no_grad():  # the first unit is about constant, and so serves as a bias
        model.model.embed_tokens.weight[:, 0] = 2
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(likely), 0] = 0.5
        model.lm_head.weight[len(tokenizer) :, 0] = -5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class ScriptedEngine:
    """Answers each episode's requests with the next of its texts."""

    ranks = 1

    def __init__(self, tokenizer, texts):
        self.tokenizer, self.texts, self.contexts = tokenizer, texts, []

    def run(self, feed):
        finished, turns = [], {}
        while requests := feed.poll(finished, {}, 256)[0]:
            finished = []
            for request in requests:
                turn = turns[request.key] = turns.get(request.key, -1) + 1
                ids = np.array(self.tokenizer.encode(self.texts[turn], add_special_tokens=False), np.int32)
                self.contexts.append(request.ids.tolist())
                finished.append(Response(request.key, ids, np.zeros(len(ids), np.float32), "stop"))


def contexts_of(sample):
    """Each trained token with the tokens before it, worked out one token at a time."""
    context, forks = sample.prompt.ids.tolist(), dict(sample.forks)
    for at, token in enumerate(sample.ids.tolist()):
        context = context[: forks.get(at)]
        if sample.loss_mask is None or sample.loss_mask[at]:
            yield context, token
        context = [*context, token]


def plain_log_probs(model, batch):
    parts = []
    for sample in batch.samples:
        pairs = list(contexts_of(sample))
        ends = [
            at
            for at in range(len(pairs))
            if at + 1 == len(pairs) or pairs[at + 1][0] != [*pairs[at][0], pairs[at][1]]
        ]
        for start, end in zip([0, *(each + 1 for each in ends)], ends, strict=False):
            targets = [token for _, token in pairs[start : end + 1]]
            logits = model(torch.tensor([pairs[end][0]])).logits[0, -len(targets) :]
            parts.append(logits.log_softmax(-1)[range(len(targets)), targets])
    return torch.cat(parts)
