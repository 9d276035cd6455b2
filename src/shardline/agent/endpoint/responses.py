"""OpenAI's Responses API.

Where a chat has one assistant message, this API has up to three kinds of item in a row: `reasoning`,
`message` and `function_call`. They are joined again when an agent sends them back.
"""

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
    read_text,
    read_token_limit,
    tool_call,
)
from shardline.agent.endpoint.fields import Fields
from shardline.agent.images import ImageCollector
from shardline.rendering.types import Message, Schema

ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output", "item_reference")
INCLUDE_LOG_PROBS = "message.output_text.logprobs"
# A reply repeats these fields of its request. The values are their defaults.
REPEATED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "store": True,
    "tool_choice": "auto",
    "tools": [],
}


class ResponsesRequest(ApiRequest):
    def read(self) -> TurnRequest:
        body = self.body
        self.history = self._read_previous_response() + self._read_input()
        instructions = body.get("instructions", str)  # A later response does not inherit them.
        messages = self.history
        if instructions:
            messages = [{"role": "system", "content": read_text(body, "instructions")}, *messages]
        if not messages:
            body.refuse("input", "must have at least one message")

        tools = [self._read_tool(tool) for tool in body.children("tools")]
        if body.choice("tool_choice", "auto", "none", reason=NO_CONSTRAINTS) == "none":
            tools = []
        max_tokens = read_token_limit(body, "max_output_tokens")
        self._read_options()
        body.refuse_unread()
        return TurnRequest(messages, tools, max_tokens, [], self.template_args, image_files=self.image_files)

    def _read_options(self) -> None:
        body = self.body
        self.allows_parallel_calls = body.get("parallel_tool_calls", bool) is not False
        self.is_stored = body.get("store", bool) is not False
        # The other values of `include` ask for parts that the policy's replies never have.
        self.returns_log_probs = INCLUDE_LOG_PROBS in (body.get("include", list) or [])

        reasoning = body.child("reasoning")
        self.read_effort(reasoning, "effort")
        reasoning.accept("summary", "generate_summary")  # The reply has the whole thinking.
        reasoning.choice("context", "auto", reason="The chat template decides which thinking it keeps")
        reasoning.choice("mode", "standard")
        reasoning.refuse_unread()

        text = body.child("text")
        text.choice("format", {"type": "text"}, reason=NO_CONSTRAINTS)
        self.overridden += text.accept("verbosity")
        text.refuse_unread()

        body.choice("background", False)
        body.choice("truncation", "disabled")
        body.choice("top_logprobs", 0, reason="Only the log-probs of the sampled tokens are known")
        # `max_tool_calls` limits only a vendor's built-in tools.
        body.accept("max_tool_calls", "stream_options", *OPENAI_SERVICE_FIELDS)

    def _read_tool(self, tool: Fields) -> Schema:
        tool.choice("type", "function", reason="The policy can only call the agent's own functions")
        schema = self.read_function(tool)
        tool.choice("defer_loading", False)
        tool.choice("allowed_callers", ["direct"])
        output_schema = tool.get("output_schema", dict)
        if output_schema:
            schema["function"]["return"] = output_schema  # This is where chat templates look for it.
        tool.refuse_unread()
        return schema

    def _read_previous_response(self) -> list[Message]:
        response_id = self.body.get("previous_response_id", str)
        if response_id is None:
            return []
        if response_id not in self.store.histories:
            self.body.refuse("previous_response_id", "is not a stored response of this episode")
        return self.store.histories[response_id]

    def _read_input(self) -> list[Message]:
        content = self.body.get("input", str, list)
        if isinstance(content, str):
            return [{"role": "user", "content": read_text(self.body, "input")}]
        return self._read_items(self.body.children("input"))

    def _read_items(self, items: list[Fields]) -> list[Message]:
        """Joins items into chat messages.

        An assistant message that begins with thinking or a call has no "content" key at first, which tells
        `_add_message` that its text may still follow. If none does, it gets an empty content at the end.
        """
        messages: list[Message] = []
        for item in items:
            item_type = item.choice("type", *ITEM_TYPES)
            if item_type == "item_reference":
                item = self._find_item(item)
                item_type = item.get("type", str)

            if item_type == "reasoning":
                messages.append({"role": "assistant", "reasoning_content": _read_thinking(item)})
            elif item_type == "function_call":
                _add_call(messages, item)
            elif item_type == "function_call_output":
                call_id = item.require("call_id", str)
                item.require("output", str, list)
                messages.append(
                    {
                        "role": "tool",
                        "tool_call_id": call_id,
                        "content": read_text(item, "output", self.images),
                    }
                )
            else:
                _add_message(messages, item, self.images)
        return [{"content": ""} | message for message in messages]

    def _find_item(self, reference: Fields) -> Fields:
        item = self.store.items.get(reference.require("id", str))
        if item is None:
            reference.refuse("id", "is not an item of a stored response of this episode")
        return Fields(item, reference.path)

    def write(self, completion: Completion) -> Json:
        reply = completion.reply
        status = "incomplete" if completion.cut_off else "completed"
        output = self._write_items(completion, status)
        response_id = new_id("resp_")
        if self.is_stored:
            own_messages = self._read_items([Fields(item) for item in output])
            self.store.histories[response_id] = self.history + own_messages
            self.store.items |= {item["id"]: item for item in output}

        repeated = {name: self.body.values.get(name, default) for name, default in REPEATED_FIELDS.items()}
        return repeated | {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if completion.cut_off else None,
            "output": output,
            "usage": {
                "input_tokens": len(reply.context_ids),
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": len(reply.ids),
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": len(reply.context_ids) + len(reply.ids),
            },
        }

    def _write_items(self, completion: Completion, status: str) -> list[Json]:
        items: list[Json] = []
        if completion.thinking:
            thinking = {"type": "reasoning_text", "text": completion.thinking}
            items.append({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": [thinking]})
        if completion.content or not completion.calls:
            log_probs = self.token_log_probs(completion.reply) if self.returns_log_probs else []
            text = {
                "type": "output_text",
                "text": completion.content,
                "annotations": [],
                "logprobs": log_probs,
            }
            items.append({"type": "message", "id": new_id("msg_"), "role": "assistant", "content": [text]})
        for call in completion.calls:
            item = {
                "type": "function_call",
                "id": new_id("fc_"),
                "call_id": call["id"],
                "name": call["function"]["name"],
                "arguments": json.dumps(call["function"]["arguments"]),
            }
            items.append(item)
        return [item | {"status": status} for item in items]

    def stream(self, reply_body: Json) -> Iterator[Event]:
        for number, (name, fields) in enumerate(_response_events(reply_body)):
            event_type = f"response.{name}"
            yield Event(event_type, {"type": event_type, "sequence_number": number, **fields})


def _read_thinking(item: Fields) -> str:
    parts = item.children("content") or item.children("summary")
    if not parts and item.get("encrypted_content", str):
        item.refuse("encrypted_content", "comes from another model, and the policy cannot read it")
    return "".join(part.require("text", str) for part in parts)


def _add_message(messages: list[Message], item: Fields, images: ImageCollector | None) -> None:
    item.require("role", str)
    role = item.choice("role", "system", "developer", "user", "assistant")
    item.require("content", str, list)
    content = read_text(item, "content", None if role == "assistant" else images)
    # Thinking or calls without any content yet belong to the same turn.
    if role == "assistant" and messages and "content" not in messages[-1]:
        messages[-1]["content"] = content
    else:
        messages.append({"role": "system" if role == "developer" else role, "content": content})


def _add_call(messages: list[Message], item: Fields) -> None:
    arguments = parse_arguments(item.require("arguments", str))
    call = tool_call(item.require("call_id", str), item.require("name", str), arguments)
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    messages[-1].setdefault("tool_calls", []).append(call)


def _response_events(response: Json) -> Iterator[tuple[str, Json]]:
    """Yields the name and the fields of each event."""
    pending: Json = dict(response, status="in_progress", output=[], usage=None, incomplete_details=None)
    yield "created", {"response": pending}
    yield "in_progress", {"response": pending}
    for index, item in enumerate(response["output"]):
        is_call = item["type"] == "function_call"
        no_output: Json = {"arguments": ""} if is_call else {"content": []}
        empty_item = item | no_output | {"status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": empty_item}
        for name, fields in _call_events(item) if is_call else _text_events(item):
            yield name, {"item_id": item["id"], "output_index": index, **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _call_events(item: Json) -> Iterator[tuple[str, Json]]:
    yield "function_call_arguments.delta", {"delta": item["arguments"]}
    yield "function_call_arguments.done", {"arguments": item["arguments"], "name": item["name"]}


def _text_events(item: Json) -> Iterator[tuple[str, Json]]:
    [part] = item["content"]
    position: Json = {"content_index": 0}
    log_probs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
    yield "content_part.added", position | {"part": part | {"text": ""}}
    yield f"{part['type']}.delta", position | log_probs | {"delta": part["text"]}
    yield f"{part['type']}.done", position | log_probs | {"text": part["text"]}
    yield "content_part.done", position | {"part": part}
