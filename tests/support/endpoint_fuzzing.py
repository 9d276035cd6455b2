"""Sends damaged requests to an endpoint of its own, behind which are real episodes and chat templates."""

import json
import socket
import time
import traceback
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from random import Random

import numpy as np

from shardline.agent.channel import Refusal
from shardline.agent.endpoint.server import Endpoint
from shardline.agent.function_agent import TurnServer, describe_policy
from shardline.agent.trajectory import Trajectory
from shardline.config.schema import AgentConfig
from shardline.data.samples import Prompt
from shardline.engine.interface import Response, SamplingParams
from support.chat_formats import FIND, FORMATS, damaged_turn, renderer_for
from support.endpoint import KEY, conversation_bodies, post

CONTEXT_TOKENS = 4000
MAX_FAILURES = 10
VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        0.5,
        10**30,
        float("nan"),
        float("inf"),
        [],
        {},
        [[]],
        [{}],
        ["x"],
        [None],
    ),
    *("", " ", "x", "\ud83d", "\0", "</s>", "<tool_call>", "@@shardline-0@@", "@@shardline-end", "{{ x }}"),
    *(
        "user",
        "assistant",
        "system",
        "tool",
        "none",
        "auto",
        "function",
        "text",
        "object",
        "array",
        "x" * 5000,
    ),
    *("thinking", "tool_use", "tool_result", "reasoning", "function_call", "item_reference", "refusal", "#"),
    *('{"a": NaN}', '{"a": "\\ud83d"}', "[1]", "5", {"type": "text"}, {"$ref": "#"}, {"anyOf": [5]}),
    json.loads("[" * 60 + "]" * 60),
]
NAMES = [
    *("stream", "stop", "stop_sequences", "max_tokens", "max_output_tokens", "logprobs", "return_token_ids"),
    *(
        "tool_choice",
        "parallel_tool_calls",
        "chat_template_kwargs",
        "reasoning",
        "thinking",
        "include",
        "text",
    ),
    *("role", "content", "name", "id", "type", "tool_calls", "tool_call_id", "refusal", "anyOf", "items"),
    *("$ref", "$defs", "enum", "nullable", "model", "store", "previous_response_id", "messages", "self", ""),
]


@dataclass
class Outcome:
    statuses: dict[int, int] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


class SampledEpisode:
    """Stands in for a channel, and answers as an episode does, with a turn that may be damaged."""

    def __init__(self, format_name, random):
        self.format_name = format_name
        self.random = random
        prompt = Prompt(0, 0, np.ones(1, np.int32), content="Go")
        renderer = renderer_for(format_name)
        self.trajectory = Trajectory(renderer, AgentConfig(), SamplingParams(500), CONTEXT_TOKENS, prompt)
        self.server = TurnServer(self.trajectory, self)

    def ask(self, request):
        steps = self.server.serve(request)
        answer = Future()
        try:
            assert len(next(steps).ids)
            ids = self.trajectory.renderer.encode(FORMATS[self.format_name].call)
            if self.random.random() < 0.5:
                ids = damaged_turn(self.format_name, self.random) or ids
            finish_reason = self.random.choice(["stop", "length"])
            steps.send(Response(0, np.array(ids, np.int32), np.zeros(len(ids), np.float32), finish_reason))
        except StopIteration as stop:
            answer.set_result(stop.value)
            assert not (isinstance(stop.value, Refusal) and "cannot be rendered" in stop.value.message)
        return answer

    def finish(self):
        sample = self.trajectory.to_sample(0)
        written = [sample.episode.messages, sample.prompt.text, sample.prompt.tools]
        json.dumps(written, allow_nan=False, ensure_ascii=False).encode()


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def mutate(body, random):
    """Replaces, removes or adds one value somewhere in the body."""
    container = random.choice([body, *containers(body)])
    value = json.loads(json.dumps(random.choice(VALUES)))
    keys = list(container) if isinstance(container, dict) else range(len(container))
    action = random.choice(["replace", "remove", "add"]) if keys else "add"
    if action == "replace":
        container[random.choice(keys)] = value
    elif action == "remove":
        del container[random.choice(keys)]
    elif isinstance(container, dict):
        container[random.choice(NAMES)] = value
    else:
        container.append(json.loads(json.dumps(random.choice([value, *container]))))


def damaged_request(random):
    path, body = random.choice(list(conversation_bodies().items()))
    function = json.loads(json.dumps(FIND["function"]))  # The tool that the sampled turns call.
    if path == "/v1/messages":
        body["tools"] = [{"name": function["name"], "input_schema": function["parameters"]}]
        path += random.choice(["", "", "/count_tokens"])
    elif path == "/v1/responses":
        body["tools"] = [{"type": "function", **function}]
    else:
        body["tools"] = [{"type": "function", "function": function}]
        body |= {"logprobs": True, "return_token_ids": True, "stop": ["4"]}
    body |= {"stream": random.random() < 0.5, "chat_template_kwargs": {}}
    for _ in range(random.randrange(4)):
        mutate(body, random)
    return path, json.dumps(body).encode()


def send_damaged_http(port, path, body, random):
    """Damages a few bytes, and hangs up. The requests that follow show whether the server has survived."""
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    data = bytearray(head.encode() + body)
    for _ in range(random.randrange(1, 4)):
        data[random.randrange(len(head) + 20) % len(data)] = random.randrange(256)
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection, suppress(ConnectionError):
        connection.sendall(data[: random.choice([len(data), random.randrange(len(data))])])
        connection.shutdown(socket.SHUT_WR)
        connection.recv(4096)


def fuzz_episode(port, episode, random, outcome):
    sent = []
    try:
        for _ in range(3):
            path, body = damaged_request(random)
            sent.append(f"{path} {body[:3000]}")
            if random.random() < 0.05:
                send_damaged_http(port, path, body, random)
            status, text = post(port, path, body)
            outcome.statuses[status] = outcome.statuses.get(status, 0) + 1
            assert status == 200 or (status == 400 and json.loads(text)["error"]["message"]), text
        episode.finish()
    except Exception:
        outcome.failures.append(f"{episode.format_name}: {sent[-1]}\n{traceback.format_exc(limit=-2)}")


def fuzz(seed, max_requests=float("inf"), seconds=float("inf")):
    random = Random(seed)
    outcome = Outcome()
    deadline = time.monotonic() + seconds
    channels = {}
    policies = {name: describe_policy(renderer_for(name), CONTEXT_TOKENS, False) for name in FORMATS}
    with closing(Endpoint(channels.get, policies["qwen3"])) as endpoint:
        while time.monotonic() < deadline and sum(outcome.statuses.values()) < max_requests:
            format_name = random.choice(list(FORMATS))
            endpoint.policy = policies[format_name]
            channels[KEY] = SampledEpisode(format_name, Random(random.random()))
            fuzz_episode(endpoint.port, channels[KEY], random, outcome)
            if len(outcome.failures) >= MAX_FAILURES:
                break
    return outcome
