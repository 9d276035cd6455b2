"""Agent functions in real workers: how they find the endpoint, and the tokens that their requests become."""

import json
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from shardline.agent.channel import TurnRequest
from shardline.agent.function_loading import takes_client
from shardline.agent.normalize import normalize
from shardline.agent.start import episode_metrics
from shardline.plugins import load_function
from support.agents import REVEALING, call, play
from support.endpoint import QUESTION, conversation_bodies, post
from support.endpoint_fuzzing import fuzz
from support.ranks import on_ranks

OWN_CLIENTS = '''
import os, subprocess, sys
import openai
from shared_client import import_time_client

earlier_clients = []
PROGRAM = """
import os, urllib.request
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
body = b'{"messages": [{"role": "user", "content": "program"}]}'
urllib.request.urlopen(urllib.request.Request(url, body, {"x-api-key": os.environ["ANTHROPIC_API_KEY"]}))
"""

def agent(prompt, name):
    earlier_clients.append(openai.OpenAI())
    subprocess.run([sys.executable, "-S", "-c", PROGRAM], check=True)
    for client in (earlier_clients[0], import_time_client):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": name}])
    assert os.environ["SHARDLINE_ORIGINAL_OPENAI_API_KEY"] == "own key"
    assert "SHARDLINE_ORIGINAL_ANTHROPIC_API_KEY" not in os.environ
    assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    return {"score": 1, "episodes": len(earlier_clients)}

def reward():
    return float(os.environ["OPENAI_API_KEY"] == import_time_client.api_key == "own key")

async def with_client(prompt, client):
    await client.chat.completions.create(model="any", messages=[{"role": "user", "content": prompt}])
    return reward() + any(name.startswith("SHARDLINE_ORIGINAL") for name in os.environ)
'''


def function(spec):
    return {"agent.tools": [], "agent.function": spec, "agent.failure_score": -7}


def check_own_clients(folder):

    Path(folder, "own_clients.py").write_text(OWN_CLIENTS)
    Path(folder, "shared_client.py").write_text("import openai\nimport_time_client = openai.OpenAI()\n")
    with socket.socket() as dead_end:  # It never listens, so a request that is diverted to it fails.
        dead_end.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        for name in ("no_proxy", "NO_PROXY", "ANTHROPIC_API_KEY", "OPENAI_AGENTS_DISABLE_TRACING"):
            os.environ.pop(name, None)
        os.environ.update(OPENAI_API_KEY="own key", OPENAI_BASE_URL=url, http_proxy=url, HTTP_PROXY=url)
        user_values = dict(os.environ)
        reward = load_function(f"{folder}/own_clients.py:reward")

        names = ["a", "b", "c", "d"]
        keys = function(f"{folder}/own_clients.py:agent") | {"agent.episodes_per_process": 4}
        rows = [{"name": name} for name in names]
        batch = play(["ok"] * 3, keys, rows, concurrency=2, rewards=[reward])
        assert batch.scores.tolist() == [2] * 4
        assert [sample.episode.messages[0]["content"] for sample in batch.samples] == names
        assert [sample.episode.turns for sample in batch.samples] == [3] * 4
        assert max(extras["episodes"] for extras in batch.reward_extras) > 1

        assert os.environ == user_values
        assert play(["ok"], function(f"{folder}/own_clients.py:with_client")).scores.tolist() == [1]


def send(path, body):
    port = urlsplit(os.environ["OPENAI_BASE_URL"]).port
    status, text = post(port, path, body, os.environ["OPENAI_API_KEY"])
    assert status == 200, text
    return json.loads(text)


def replay_conversation(prompt, path):
    count = send("/v1/messages/count_tokens", conversation_bodies()["/v1/messages"])
    send(path, conversation_bodies()[path])
    return count["input_tokens"]


def check_every_api_gives_the_same_tokens():
    rows = [{"path": path} for path in conversation_bodies()]
    batch = play(["ok"], function("test_agent_clients:replay_conversation"), rows, template=REVEALING)
    chat, responses, messages = (sample.prompt for sample in batch.samples)
    assert chat.ids.tolist() == responses.ids.tolist() == messages.ids.tolist()
    assert "<think>Hm</think>Waitsent00000" in chat.text and "tooldawdlesent00000:os" in chat.text
    assert batch.scores.tolist() == [len(chat.ids)] * 3


async def written_for_the_release(llm, prompt, size=1):
    messages = [{"role": "user", "content": prompt * size}]
    reply = await llm.chat.completions.create(model="any", messages=messages, stop=["END"], temperature=0)
    return float(reply.choices[0].message.content == "one END")


def check_an_older_agent_works_and_an_oversized_request_scores():
    batch = play(["one END"], function("test_agent_clients:written_for_the_release"), [{}, {"size": 10**6}])
    assert batch.scores.tolist() == [1, -7]
    assert episode_metrics(batch)["agent/exceptions"] == 0


def read_damaged_call(prompt):
    reply = send("/v1/responses", conversation_bodies()["/v1/responses"])
    [item] = reply["output"]
    return float(item["content"][0]["text"] == call("dawdle", "{oops"))


def check_a_malformed_call_is_text():
    batch = play([call("dawdle", "{oops")], function("test_agent_clients:read_damaged_call"))
    assert batch.scores.tolist() == [1]


def check_all(folder):
    """These share a rank, because each new rank takes seconds to import the client."""
    check_every_api_gives_the_same_tokens()
    check_an_older_agent_works_and_an_oversized_request_scores()
    check_a_malformed_call_is_text()
    assert fuzz(seed=0, max_requests=300).failures == []
    check_own_clients(folder)


def test_agents_reach_the_policy(tmp_path):
    on_ranks(1, check_all, str(tmp_path))


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("client, prompt", True),
        ("llm, prompt", True),
        ("*args, **row", True),
        ("prompt, *, client", True),
        ("prompt, answer", False),
        ("question", False),
        ("**row", False),
    ],
)
@pytest.mark.parametrize("decorator", ["", "@(lambda function: function)\n"])
def test_a_function_takes_a_client_unless_columns_fill_it(tmp_path, decorator, parameters, expected):
    (tmp_path / "own-agent.py").write_text(f"{decorator}async def agent({parameters}): ...\n")
    assert takes_client(f"{tmp_path}/own-agent.py:agent", {"prompt", "answer", "question"}) == expected


def test_a_request_from_an_older_checkpoint_is_rendered_as_it_was():
    tools = [{"type": "function", "function": {"name": "look", "strict": True}}]
    request = TurnRequest.from_record({"messages": QUESTION, "tools": tools, "most": None, "stop": []})
    assert normalize(request, None).tools == tools
    new_request = TurnRequest.from_record(TurnRequest(QUESTION, tools).to_record())
    assert "strict" not in normalize(new_request, None).tools[0]["function"]
