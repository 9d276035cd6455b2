"""A real endpoint whose one episode answers from a script, and plain HTTP requests. No torch is needed."""

import json
from concurrent.futures import Future
from contextlib import closing
from http.client import HTTPConnection

from shardline.agent.channel import TurnReply
from shardline.agent.endpoint.api import PolicyInfo
from shardline.agent.endpoint.server import Endpoint

KEY = "episode-key"
QUESTION = [{"role": "user", "content": "Go"}]
PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
FUNCTION = {"name": "dawdle", "description": "Takes its time.", "parameters": PARAMETERS}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
RESPONSES_TOOL = {"type": "function", **FUNCTION, "strict": False}
MESSAGES_TOOL = {"name": "dawdle", "description": "Takes its time.", "input_schema": PARAMETERS}

POLICY = PolicyInfo(
    decode=lambda ids: "".join(map(chr, ids)),
    count_tokens=lambda request: sum(len(message["content"]) for message in request.messages),
    max_context_tokens=4096,
    chat_template="{{ enable_thinking }} {{ reasoning_effort }}",
    thinking_key="reasoning_content",
)


def turn(content="Hi", thinking="", words=(), truncated=False):
    """A reply with one call for each of `words`. Its tokens are the characters of its content."""
    message = {"role": "assistant", "content": content}
    if thinking:
        message["reasoning_content"] = thinking
    for number, word in enumerate(words):
        function = {"name": "dawdle", "arguments": {"word": word}}
        call = {"id": f"call{number:05}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    ids = [ord(character) for character in content]
    return TurnReply(message, truncated, [1, 2, 3], ids, [-token / 4 for token in ids])


class ScriptedChannel:
    """Gives every request the same answer, and keeps the requests."""

    def __init__(self):
        self.answer = turn()
        self.requests = []
        self.endpoint = Endpoint({KEY: self}.get, POLICY)
        self.url = f"http://127.0.0.1:{self.endpoint.port}"

    def ask(self, request):
        self.requests.append(request)
        future = Future()
        future.set_result(self.answer)
        return future

    def close(self):
        self.endpoint.close()


def post(port, path, body, key=KEY, headers=None):
    """Returns the status and the text of the reply. `body` is bytes or a JSON value."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", path, content, {"Authorization": f"Bearer {key}", **(headers or {})})
        response = connection.getresponse()
        return response.status, response.read().decode()


def conversation_bodies():
    """One conversation with thinking, a call and its result, as each API and its clients write it."""
    chat_call = {"function": {"arguments": '{"word":"so"}', "name": "dawdle"}, "id": "call_x", "index": 0}
    chat = {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "G"}, {"type": "text", "text": "o"}]},
            {"role": "assistant", "content": "Wait", "reasoning": "Hm", "tool_calls": [chat_call]},
            {"role": "tool", "tool_call_id": "call_x", "content": "os"},
        ],
        "tools": [{"function": {"strict": True, **dict(reversed(FUNCTION.items()))}, "type": "function"}],
    }
    responses = {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Go"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
            {"type": "function_call", "call_id": "fc_1", "name": "dawdle", "arguments": '{"word": "so"}'},
            {"type": "function_call_output", "call_id": "fc_1", "output": "os"},
        ],
        "tools": [RESPONSES_TOOL],
    }
    assistant_blocks = [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "text", "text": "Wait"},
        {"type": "tool_use", "id": "toolu_01", "name": "dawdle", "input": {"word": "so"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "toolu_01", "content": [{"type": "text", "text": "os"}]}
    messages = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "content": assistant_blocks},
            {"role": "user", "content": [result]},
        ],
        "tools": [MESSAGES_TOOL],
        "max_tokens": 400,
    }
    bodies = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}
    return json.loads(json.dumps(bodies))  # The caller may change its copy.
