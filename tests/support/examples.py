"""Loads supervised rows in the tests' own process, and reads their samples back as text."""

from typing import NamedTuple

import numpy as np

from shardline.config.schema import DataConfig
from shardline.data.example_encoder import ExampleOptions
from shardline.data.examples import load_examples
from shardline.data.sources import ReadOptions
from shardline.rendering.conversation import Conversation


class OneRank:
    rank = 0
    size = 1

    def all_gather_object(self, item):
        return [item]


def load(rows, tokenizer, kind="sft", max_tokens=100_000, stop_ids=None, min_score=None, mesh=None, **data):
    """`rows` is a list of rows, or the name of a file."""
    options = ExampleOptions(kind, max_tokens, stop_ids or [tokenizer.eos_token_id], min_score)
    given = {"rows": rows} if isinstance(rows, list) else {}
    paths = list(given) or [str(rows)]
    return load_examples(paths, DataConfig(**data), tokenizer, mesh or OneRank(), options, ReadOptions(given))


def all_samples(examples):
    return examples.batch(range(len(examples))).samples


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


class Turn(NamedTuple):
    context: list[int]
    ids: list[int]


def turns_of(sample):
    """Walks through a sample token by token, and returns each run of trained tokens with what it follows."""
    prefix_by_start = dict(sample.forks)
    context = sample.prompt.ids.tolist()
    turns = []
    was_trained = False
    loss_mask = np.ones(len(sample.ids), bool) if sample.loss_mask is None else sample.loss_mask
    for index, (token, is_trained) in enumerate(zip(sample.ids.tolist(), loss_mask, strict=True)):
        if index in prefix_by_start:
            assert not is_trained and prefix_by_start[index] <= len(context)
            del context[prefix_by_start[index] :]
        if is_trained and not was_trained:
            turns.append(Turn(list(context), []))
        if is_trained:
            turns[-1].ids.append(token)
        context.append(token)
        was_trained = is_trained
    return turns


def texts_of(sample, tokenizer):
    return [(tokenizer.decode(turn.context), tokenizer.decode(turn.ids)) for turn in turns_of(sample)]


def replay(renderer, messages, tools, turns):
    """Plays an episode in which the policy samples `turns`. Returns its messages and each turn's context."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    prompt = renderer.encode_prompt(messages[: starts[0]], tools)
    conversation = Conversation(renderer, messages[: starts[0]], tools, np.array(prompt.ids, np.int32))
    contexts = []
    for turn, start, end in zip(turns, starts, [*starts[1:], None], strict=True):
        contexts.append(list(conversation.context))
        conversation.add_assistant_turn(np.array(turn.ids, np.int32))
        if end:
            conversation.add_observations(messages[start + 1 : end])
    return conversation.messages, contexts


def random_conversation(random, num_turns, thinking_key=None, calls=True):
    """Starts with a question and ends with an answer. Tool loops of any length lie between questions."""
    messages = [user("Question")]
    call_share = random.choice([0.3, 0.9]) if calls else 0
    num_calls = 0
    for number in range(num_turns):
        thinking = {thinking_key: f"Thought {number}"} if thinking_key else {}
        if number < num_turns - 1 and random.random() < call_share:
            call_id = f"call{num_calls:05}"
            num_calls += 1
            function = {"name": "find", "arguments": {"q": f"word{number}"}}
            call = {"id": call_id, "type": "function", "function": function}
            result = {"role": "tool", "name": "find", "tool_call_id": call_id, "content": f"Result {number}"}
            messages += [assistant("", tool_calls=[call], **thinking), result]
        else:
            messages += [assistant(f"Answer {number}", **thinking), user(f"More {number}")]
    return messages[:-1]
