"""OpenAI's chat completions, with vLLM's extensions for token ids and template variables."""

import json
import time
from collections.abc import Iterator

from shardline.agent.channel import TurnRequest
from shardline.agent.endpoint.api import (
    NO_CONSTRAINTS,
    OPENAI_SERVICE_FIELDS,
    ApiRequest,
    Completion,
    Event,
    Json,
    new_id,
    parse_arguments,
    read_stop,
    read_text,
)
from shardline.agent.endpoint.fields import Fields
from shardline.agent.images import ImageCollector
from shardline.rendering.types import Message, Schema

OPENAI_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Further roles that some models' chat templates know.
TEMPLATE_ROLES = ("ipython", "observation", "environment", "model", "document", "context", "control")


class ChatRequest(ApiRequest):
    def read(self) -> TurnRequest:
        body = self.body
        messages = [_read_message(message, self.images) for message in body.children("messages")]
        if not messages:
            body.refuse("messages", "must have at least one message")
        tools = [self._read_tool(tool) for tool in body.children("tools")]
        if body.choice("tool_choice", "auto", "none", reason=NO_CONSTRAINTS) == "none":
            tools = []
        max_tokens = self._read_max_tokens()
        stop = read_stop(body, "stop")
        self._read_options()
        body.refuse_unread()
        return TurnRequest(
            messages, tools, max_tokens, stop, self.template_args, image_files=self.image_files
        )

    def _read_options(self) -> None:
        body = self.body
        self.allows_parallel_calls = body.get("parallel_tool_calls", bool) is not False
        self.returns_log_probs = body.get("logprobs", bool)
        self.returns_token_ids = body.get("return_token_ids", bool)
        keeps_stop_string = body.get("include_stop_str_in_output", bool)
        self.keeps_stop_string = self.policy.keeps_stop_strings
        if keeps_stop_string is not None:
            self.keeps_stop_string = keeps_stop_string
        self.read_effort(body, "reasoning_effort")
        self.overridden += body.accept("verbosity")

        stream_options = body.child("stream_options")
        self.streams_usage = stream_options.get("include_usage", bool)
        stream_options.accept("include_obfuscation")
        stream_options.refuse_unread()

        body.choice("n", 0, 1, reason="Each request is one turn of its episode")
        body.choice("top_logprobs", 0, reason="Only the log-probs of the sampled tokens are known")
        body.choice("response_format", {"type": "text"}, reason=NO_CONSTRAINTS)
        body.choice("modalities", ["text"])
        body.accept("store", "prediction", *OPENAI_SERVICE_FIELDS)  # A prediction is only a hint for speed.

    def _read_max_tokens(self) -> int | None:
        """Agents often compute this limit, so a fraction is rounded and zero means no limit."""
        limit = self.body.get("max_completion_tokens", int, float)
        older_limit = self.body.get("max_tokens", int, float)
        limit = limit or older_limit
        return max(1, int(limit)) if limit else None

    def _read_tool(self, tool: Fields) -> Schema:
        tool.choice("type", "function")
        tool.require("function", dict)
        function = tool.child("function")
        schema = self.read_function(function)
        # The template gets any further fields, such as the `return` that transformers writes.
        schema["function"] |= function.values
        return schema

    def write(self, completion: Completion) -> Json:
        reply = completion.reply
        # Agents send this message back, and a replay compares their messages' roles and contents with those
        # in the checkpoint. A change here can therefore keep older checkpoints' episodes from replaying.
        message: Json = {"role": "assistant", "content": completion.content}
        if completion.thinking and self.policy.thinking_key:
            message[self.policy.thinking_key] = completion.thinking
        message["tool_calls"] = [_write_call(call) for call in completion.calls] or None

        finish_reason = "length" if completion.cut_off else "stop"
        if completion.calls:
            finish_reason = "tool_calls"
        choice: Json = {"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}
        if self.returns_log_probs:
            choice["logprobs"] = {"content": self.token_log_probs(reply), "refusal": None}

        body = {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [choice],
            "usage": {
                "prompt_tokens": len(reply.context_ids),
                "completion_tokens": len(reply.ids),
                "total_tokens": len(reply.context_ids) + len(reply.ids),
            },
        }
        if self.returns_token_ids:
            body["prompt_token_ids"] = reply.context_ids
            choice["token_ids"] = [int(token_id) for token_id in reply.ids]
        return body

    def stream(self, reply_body: Json) -> Iterator[Event]:
        header = {name: reply_body[name] for name in ("id", "created", "model")}
        header["object"] = "chat.completion.chunk"

        def chunk(delta: Json, **choice_fields: object) -> Json:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **choice_fields}
            return header | {"choices": [choice]}

        [choice] = reply_body["choices"]
        delta = dict(choice["message"])
        calls = delta.pop("tool_calls") or []
        opening = chunk({"role": delta.pop("role"), "content": ""})
        text = chunk(delta, logprobs=choice["logprobs"])
        if self.returns_token_ids:
            opening["prompt_token_ids"] = reply_body["prompt_token_ids"]
            text["choices"][0]["token_ids"] = choice["token_ids"]

        yield Event(None, opening)
        yield Event(None, text)
        for index, call in enumerate(calls):
            yield Event(None, chunk({"tool_calls": [call | {"index": index}]}))
        yield Event(None, chunk({}, finish_reason=choice["finish_reason"]))
        if self.streams_usage:
            yield Event(None, header | {"choices": [], "usage": reply_body["usage"]})
        yield Event(None, "[DONE]")


def _read_message(fields: Fields, images: ImageCollector | None) -> Message:
    """Keeps every field for the template. Checkpoints record this form, so it must not change."""
    message = dict(fields.values)
    fields.require("role", str)
    if fields.choice("role", *OPENAI_ROLES, *TEMPLATE_ROLES) == "developer":
        message["role"] = "system"
    message["content"] = read_text(fields, "content", None if message["role"] == "assistant" else images)
    for name in ("name", "tool_call_id", "refusal", "reasoning_content", "reasoning", "thinking"):
        fields.get(name, str)
    fields.choice("audio", reason="The policy reads only text")
    fields.choice("function_call", reason="Send tool_calls instead")

    for call in fields.children("tool_calls"):
        call.get("id", str)
        call.choice("type", "function")
        function = call.child("function")
        function.require("name", str)
        arguments = function.require("arguments", str, dict)
        # `message` is a shallow copy, so it holds the same `function` dict and gets the parsed arguments.
        call.values["function"]["arguments"] = parse_arguments(arguments)
    return message


def _write_call(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
