"""The endpoint's protocols, on a real server with the official clients and a scripted episode.

The tests of Anthropic's client run in the environment that tools/agents-env.sh creates.
"""

import json
import socket
from contextlib import closing

import openai
import openai.lib.streaming.chat
import psutil
import pytest

from shardline.agent.channel import Refusal, RefusalReason
from shardline.agent.endpoint.fields import MAX_NESTING
from support.endpoint import (
    CHAT_TOOL,
    KEY,
    MESSAGES_TOOL,
    QUESTION,
    RESPONSES_TOOL,
    ScriptedChannel,
    post,
    turn,
)

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
BODIES = {CHAT: {"messages": QUESTION}, RESPONSES: {"input": "Go"}, MESSAGES: {"messages": QUESTION}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
streaming_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def episode():
    with closing(ScriptedChannel()) as channel:
        yield channel


@pytest.fixture
def client(episode):
    """It checks every reply against the API's types."""
    http_client = openai.DefaultHttpxClient(trust_env=False, verify=False)
    options = dict(api_key=KEY, http_client=http_client, _strict_response_validation=True)
    with openai.OpenAI(base_url=f"{episode.url}/v1", **options) as client:
        yield client


@pytest.fixture
def anthropic_client(episode):
    anthropic = pytest.importorskip("anthropic")
    http_client = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    options = dict(api_key=KEY, http_client=http_client, _strict_response_validation=True)
    with anthropic.Anthropic(base_url=episode.url, **options) as client:
        yield client


def send(episode, path, fields, **options):
    status, text = post(episode.endpoint.port, path, BODIES[path] | fields, **options)
    return status, json.loads(text)


def chat(client, stream, **options):
    if not stream:
        return client.chat.completions.create(model="any", **options)
    options["stream_options"] = {"include_usage": True}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="any", stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def respond(client, stream, **options):
    if not stream:
        return client.responses.create(model="any", **options)
    with client.responses.stream(model="any", **options) as events:
        *earlier, last = events
    deltas = [event.delta for event in earlier if event.type == "response.output_text.delta"]
    assert "".join(deltas) == last.response.output_text
    assert last.type == f"response.{last.response.status}"
    return last.response


def message(client, stream, **options):
    if not stream:
        return client.messages.create(model="any", max_tokens=9, **options)
    with client.messages.stream(model="any", max_tokens=9, **options) as events:
        return events.get_final_message()


@streaming_or_not
def test_a_chat_completion_has_calls_thinking_and_log_probs(episode, client, stream):
    episode.answer = turn("Hé", "Hm", ["a", "b"])
    completion = chat(client, stream, messages=QUESTION, tools=[CHAT_TOOL], logprobs=True, max_tokens=7)
    [choice] = completion.choices
    assert (choice.message.content, choice.message.reasoning_content) == ("Hé", "Hm")
    assert [call.function.arguments for call in choice.message.tool_calls] == [
        '{"word": "a"}',
        '{"word": "b"}',
    ]
    assert choice.finish_reason == "tool_calls"
    assert completion.usage.total_tokens == 5
    log_probs = [(entry.token, entry.logprob, entry.bytes) for entry in choice.logprobs.content]
    assert log_probs == [("H", -18, [72]), ("é", -58.25, [195, 169])]
    assert (episode.requests[0].tools, episode.requests[0].max_tokens) == ([CHAT_TOOL], 7)


def test_token_ids_are_where_vllm_puts_them(client):
    options = dict(model="any", messages=QUESTION, extra_body={"return_token_ids": True})
    completion = client.chat.completions.create(**options)
    assert (completion.prompt_token_ids, completion.choices[0].token_ids) == ([1, 2, 3], [72, 105])
    chunks = list(client.chat.completions.create(stream=True, **options))
    assert chunks[0].prompt_token_ids == [1, 2, 3]
    assert [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", [])] == [72, 105]


def test_a_reply_that_is_sent_back_has_the_form_that_older_checkpoints_recorded(episode, client):
    episode.answer = turn("Hi", "Hm", ["a"])
    reply = chat(client, False, messages=QUESTION).choices[0].message
    chat(client, False, messages=[*QUESTION, reply])
    assert episode.requests[1].messages == [*QUESTION, episode.answer.message]


@streaming_or_not
def test_a_response_is_continued_by_its_items_by_references_or_by_its_id(episode, client, stream):
    episode.answer = turn("Hi", "Hm", ["a"])
    first = respond(client, stream, input="Go", instructions="Be brief.", tools=[RESPONSES_TOOL])
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "ok"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    respond(client, stream, input=[*QUESTION, *first.output, result])
    respond(client, stream, input=[*QUESTION, *references, result])
    respond(client, stream, input=[result], previous_response_id=first.id)

    expected = [
        *QUESTION,
        episode.answer.message,
        {"role": "tool", "tool_call_id": "call00000", "content": "ok"},
    ]
    assert [request.messages for request in episode.requests[1:]] == [expected] * 3
    assert episode.requests[0].tools == [CHAT_TOOL]


@streaming_or_not
def test_anthropics_client_reads_a_turn_and_sends_it_back(episode, anthropic_client, stream):
    episode.answer = turn("Hi", "Hm", ["a"])
    reply = message(anthropic_client, stream, messages=QUESTION, tools=[MESSAGES_TOOL])
    assert (reply.stop_reason, reply.usage.input_tokens, reply.usage.output_tokens) == ("tool_use", 3, 2)
    result = {"type": "tool_result", "tool_use_id": reply.content[2].id, "content": "ok"}
    history = [
        *QUESTION,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result]},
    ]

    episode.answer = turn("<tool_call>{", truncated=True)
    assert message(anthropic_client, stream, messages=history).stop_reason == "max_tokens"
    assert episode.requests[1].messages[1] == turn("Hi", "Hm", ["a"]).message
    assert episode.requests[0].tools == [CHAT_TOOL]


def test_anthropics_client_counts_tokens_and_lists_models_without_a_turn(episode, anthropic_client):
    assert (
        anthropic_client.messages.count_tokens(model="any", messages=QUESTION, system="abc").input_tokens == 5
    )
    assert [model.id for model in anthropic_client.models.list()] == ["policy"]
    assert not episode.requests


def test_openais_client_lists_models(client):
    assert [model.id for model in client.models.list()] == ["policy"]
    assert client.models.retrieve("policy").max_model_len == 4096


@streaming_or_not
def test_a_turn_that_was_cut_off_says_so(episode, client, stream):
    episode.answer = turn("<tool_call>{", truncated=True)
    [choice] = chat(client, stream, messages=QUESTION).choices
    assert (choice.message.content, choice.finish_reason) == ("<tool_call>{", "length")
    response = respond(client, stream, input="Go")
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_stop_string_is_left_out_unless_the_request_keeps_it(episode):
    episode.answer = turn("one END t")
    for keeps, expected in [(None, "one "), (True, "one END t")]:
        _, reply = send(episode, CHAT, {"stop": "END", "include_stop_str_in_output": keeps})
        assert reply["choices"][0]["message"]["content"] == expected
    _, reply = send(episode, MESSAGES, {"stop_sequences": ["never", "END"]})
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "END")
    assert reply["content"] == [{"type": "text", "text": "one "}]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"tools": [CHAT_TOOL], "tool_choice": "none"}),
        (RESPONSES, {"tools": [RESPONSES_TOOL], "tool_choice": "none"}),
        (MESSAGES, {"tools": [MESSAGES_TOOL], "tool_choice": {"type": "none"}}),
    ],
)
def test_tool_choice_none_offers_no_tools(episode, path, fields):
    assert send(episode, path, fields)[0] == 200
    assert episode.requests[0].tools == []


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"parallel_tool_calls": False}),
        (RESPONSES, {"parallel_tool_calls": False}),
        (MESSAGES, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
    ],
)
def test_without_parallel_calls_only_the_first_is_returned(episode, path, fields):
    episode.answer = turn(words=["first", "second"])
    text = json.dumps(send(episode, path, fields)[1])
    assert "first" in text and "second" not in text


@pytest.mark.parametrize(
    ("path", "fields", "variables"),
    [
        (CHAT, {"chat_template_kwargs": {"mood": 1}}, {"mood": 1}),
        (CHAT, {"reasoning_effort": "low"}, {"enable_thinking": True, "reasoning_effort": "low"}),
        (RESPONSES, {"reasoning": {"effort": "none"}}, {"enable_thinking": False}),
        (MESSAGES, {"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
    ],
)
def test_settings_for_thinking_reach_the_template(episode, path, fields, variables):
    send(episode, path, fields)
    assert episode.requests[0].template_args == variables


def test_sampling_settings_are_overridden_with_one_warning(episode, caplog):
    for path in BODIES:
        assert send(episode, path, {"temperature": 0, "top_p": 0.5})[0] == 200
    [record] = caplog.records
    assert "temperature, top_p" in record.message


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "dawdle"}}}, "tool_choice"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"n": 2}, "n"),
        (CHAT, {"top_logprobs": 3}, "top_logprobs"),
        (CHAT, {"web_search_options": {"search_context_size": "low"}}, "web_search_options"),
        (CHAT, {"max_tokens": float("inf")}, "max_tokens"),
        (CHAT, {"stop": ["x"] * 65}, "stop"),
        (CHAT, {"chat_template_kwargs": {"self": 1}}, "chat_template_kwargs.self"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "Go"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": ["x"]}]}, "messages[0].tool_calls[0]"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "content[0].type cannot be 'image_url'"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}, "text.format"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice.type"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        (MESSAGES, {"max_tokens": 0}, "max_tokens"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content[0].type"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(episode, path, fields, named):
    status, reply = send(episode, path, fields)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert named in reply["error"]["message"]
    assert (reply.get("type") == "error") == (path == MESSAGES)
    assert not episode.requests


@pytest.mark.parametrize("path", BODIES)
def test_bodies_that_are_too_deep_too_large_or_not_json_are_refused(episode, path):
    too_deep = b'{"metadata":' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}"
    for body, expected_status, cause in [
        (b"[" * 100_000, 400, "nested"),
        (too_deep, 400, "nested"),
        (b'{"max_tokens": 1e999}', 400, "max_tokens"),
        (b"\xff", 400, "JSON"),
        (b"[]", 400, "object"),
        (b" " * 3_000_000, 413, "1,048,576 bytes"),
    ]:
        status, text = post(episode.endpoint.port, path, body)
        assert status == expected_status and cause in json.loads(text)["error"]["message"]


@pytest.mark.parametrize(("length", "status"), [("abc", b"400"), (10**12, b"413")])
def test_a_bad_content_length_is_answered_without_waiting_for_the_body(episode, caplog, length, status):
    head = (
        f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {length}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", episode.endpoint.port), timeout=60) as connection:
        connection.sendall(head.encode())
        assert connection.recv(4096).split()[1] == status
    assert not caplog.records


def test_a_limit_a_wrong_key_and_a_wrong_path_have_their_own_errors(episode, client):
    episode.answer = Refusal(RefusalReason.LIMIT_REACHED, "No turns are left.")
    with pytest.raises(openai.BadRequestError, match="No turns are left") as raised:
        chat(client, True, messages=QUESTION)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="other"), False, messages=QUESTION)
    with pytest.raises(openai.NotFoundError, match="/v1/responses"):
        client.embeddings.create(model="any", input="Go")


def test_a_clients_retry_gets_the_same_turn_but_a_new_request_does_not(episode):
    for retry_count, num_turns in [("0", 1), ("1", 1), ("0", 2)]:
        assert send(episode, CHAT, {}, headers={"X-Stainless-Retry-Count": retry_count})[0] == 200
        assert len(episode.requests) == num_turns


def test_it_listens_only_on_the_loopback_address(episode):
    addresses = [connection.laddr for connection in psutil.Process().net_connections()]
    assert {address.ip for address in addresses if address.port == episode.endpoint.port} == {"127.0.0.1"}
