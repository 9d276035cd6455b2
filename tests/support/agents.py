"""Tools, environments and a chat template for tiny models, and an engine that follows a script."""

import os
import random
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shardline.agent.start import Agent
from shardline.config.load import from_dict
from shardline.config.user_objects import UserObjects
from shardline.data.samples import Prompt
from shardline.engine.interface import Response, SamplingParams
from shardline.parallel.mesh import Mesh
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.renderer import Renderer
from shardline.reward.responses import ResponseText
from shardline.reward.scorer import Scorer, find_functions
from shardline.rollout.carried import GroupState
from shardline.rollout.rounds import RoundRunner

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
# It prints everything in which APIs and clients differ.
REVEALING = (
    "{{ (tools or []) | tojson }}{% for m in messages %}<s>{{ m.role }}{{ m.name }}{{ m.tool_call_id }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{% if call.id[:4] != 'call' %}{{ call.id }}{% endif %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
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
                self.contexts.append(request.ids.tolist())
                finished.append(self.respond(request.key, self.texts[turn]))

    def respond(self, key, text):
        ids = np.array(self.tokenizer.encode(text, add_special_tokens=False), np.int32)
        return Response(key, ids, np.zeros(len(ids), np.float32), "stop")


def byte_tokenizer(template=APPENDING):
    """Has a token "ab" that encoding gives, beside the "a" and "b" that a policy may sample."""
    vocabulary = {token: at for at, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return tokenizer


def call(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def tool_results(sample):
    return [message["content"] for message in sample.episode.messages if message["role"] == "tool"]


def make_agent(keys=None, template=APPENDING, **given):
    """An agent for `byte_tokenizer`, with a context of 4,000 tokens."""
    config = from_dict({"agent.tools": ["given"], **(keys or {})})
    tokenizer = byte_tokenizer(template)
    renderer = Renderer(PromptEncoder(config.data, tokenizer), (tokenizer.eos_token_id,))
    return Agent(config, UserObjects(**given), renderer, 4000, True)


def scripted_batch(agent, engine, mesh, rows, samples_per_prompt=1, concurrency=None):
    """Runs the episodes of all rows at once. A row holds the columns besides the prompt "Go"."""
    sampling = SamplingParams(500, stop_ids=agent.renderer.stop_ids)
    rounds = RoundRunner("training", 0, samples_per_prompt, sampling, engine, mesh, id)
    groups = []
    for position, row in enumerate(rows):
        prompt = Prompt(position, position, np.ones(1, np.int32), content="Go", source="games", extra=row)
        groups.append(GroupState(prompt, []))
    return rounds.generate(groups, len(groups), agent, concurrency or len(groups) * samples_per_prompt)[0]


def play(texts, keys=None, rows=({},), samples_per_prompt=1, concurrency=None, **given):
    """Returns a scored batch in which every episode's turns are `texts`."""
    with closing(make_agent(keys, **given)) as agent:
        config = agent.config
        tokenizer = agent.renderer.tokenizer
        mesh = Mesh(config.parallel)
        engine = ScriptedEngine(tokenizer, [text + "</s>" for text in texts])
        functions = find_functions(config, given["rewards"]) if "rewards" in given else {}
        with closing(Scorer(config, functions, ResponseText(tokenizer, False, ()), mesh)) as scorer:
            if agent.gives_scores:
                scorer.rewards.append(agent)
            batch = scripted_batch(agent, engine, mesh, rows, samples_per_prompt, concurrency)
            scorer.start(batch)()
    if len(batch) == 1:  # Each turn is trained in the context in which it was sampled.
        contexts = [context for context, _ in contexts_of(batch.samples[0])]
        assert [context for context in contexts if context in engine.contexts] == engine.contexts
    return batch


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
