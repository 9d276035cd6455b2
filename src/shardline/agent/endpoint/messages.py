"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from shardline.agent.channel import TurnRequest
from shardline.agent.endpoint.api import (
    NO_CONSTRAINTS,
    ApiRequest,
    Completion,
    Event,
    Json,
    new_id,
    read_stop,
    read_text,
    read_text_part,
    read_token_limit,
    tool_call,
)
from shardline.agent.endpoint.fields import ApiError, Fields
from shardline.agent.images import ImageCollector
from shardline.rendering.types import Message, Schema

# These concern only Anthropic's billing, caches and logs, and never change a reply.
SERVICE_FIELDS = ("metadata", "service_tier", "speed", "cache_control", "inference_geo")
SIGNATURE = "unsigned"  # Clients expect thinking to have a signature. The endpoint never checks it.
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}


class MessagesRequest(ApiRequest):
    def read(self) -> TurnRequest:
        body = self.body
        messages: list[Message] = []
        for message in body.children("messages"):
            messages += _read_message(message, self.images)
        if not messages:
            body.refuse("messages", "must have at least one message")
        self._check_prefill(messages[-1])
        system = read_text(body, "system")
        if system:
            messages.insert(0, {"role": "system", "content": system})

        tools = self._read_tools()
        max_tokens = read_token_limit(body, "max_tokens")
        stop = read_stop(body, "stop_sequences")
        self._read_options()
        body.refuse_unread()
        return TurnRequest(
            messages, tools, max_tokens, stop, self.template_args, image_files=self.image_files
        )

    def _check_prefill(self, last_message: Message) -> None:
        """Refuses a prefill, which is a final assistant message that the model is to continue.

        The policy can continue such a message only in an episode's first request.
        """
        if last_message["role"] == "assistant" and self.store.has_turns:
            self.body.refuse("messages", "can end with the assistant's only in an episode's first request")

    def _read_tools(self) -> list[Schema]:
        tools = []
        for tool in self.body.children("tools"):
            tool.choice("type", "custom", reason="The policy can only call the agent's own tools")
            tools.append(self.read_function(tool, "input_schema"))
            tool.choice("defer_loading", False)
            tool.choice("allowed_callers", ["direct"])
            tool.accept("cache_control", "eager_input_streaming")
            tool.refuse_unread()

        tool_choice = self.body.child("tool_choice")
        choice_type = tool_choice.choice("type", "auto", "none", reason=NO_CONSTRAINTS)
        self.allows_parallel_calls = not tool_choice.get("disable_parallel_tool_use", bool)
        tool_choice.refuse_unread()
        return [] if choice_type == "none" else tools

    def _read_options(self) -> None:
        body = self.body
        thinking = body.child("thinking")
        thinking_type = thinking.choice("type", "enabled", "adaptive", "disabled")
        if thinking_type:
            self.set_template_variables("thinking", enable_thinking=thinking_type != "disabled")
        self.shows_thinking = thinking.choice("display", "summarized", "omitted") != "omitted"
        self.overridden += thinking.accept("budget_tokens")
        thinking.refuse_unread()

        output_config = body.child("output_config")
        self.read_effort(output_config, "effort")
        output_config.choice("format", reason=NO_CONSTRAINTS)
        output_config.refuse_unread()

        for edit in body.child("context_management").children("edits"):
            if edit.values.get("keep") != "all":
                body.refuse("context_management", "cannot edit the history. The agent may do so itself")
        body.accept(*SERVICE_FIELDS)

    def write(self, completion: Completion) -> Json:
        blocks: list[Json] = []
        if completion.thinking:
            thinking = completion.thinking if self.shows_thinking else ""
            blocks.append({"type": "thinking", "thinking": thinking, "signature": SIGNATURE})
        if completion.content or not completion.calls:
            blocks.append({"type": "text", "text": completion.content})
        for call in completion.calls:
            function = call["function"]
            block = {"type": "tool_use", "id": call["id"], "name": function["name"]}
            blocks.append(block | {"input": function["arguments"]})

        stop_reason = _stop_reason(completion)
        reply = completion.reply
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            "stop_reason": stop_reason,
            "stop_sequence": completion.stop_string if stop_reason == "stop_sequence" else None,
            "usage": {"input_tokens": len(reply.context_ids), "output_tokens": len(reply.ids)},
        }

    def stream(self, reply_body: Json) -> Iterator[Event]:
        ending = {name: reply_body[name] for name in ("stop_reason", "stop_sequence")}
        opening = reply_body | dict.fromkeys(ending)
        opening |= {"content": [], "usage": reply_body["usage"] | {"output_tokens": 0}}
        yield _event("message_start", message=opening)
        for index, block in enumerate(reply_body["content"]):
            empty_block, deltas = _split_block(block)
            yield _event("content_block_start", index=index, content_block=empty_block)
            for delta in deltas:
                yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=ending, usage=reply_body["usage"])
        yield _event("message_stop")


def anthropic_error(error: ApiError) -> Json:
    error_type = ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": str(error)}}


def _read_message(fields: Fields, images: ImageCollector | None) -> list[Message]:
    """Returns chat messages. A user's message becomes several if it holds the results of tools."""
    fields.require("role", str)
    role = fields.choice("role", "user", "assistant", "system")
    content = fields.require("content", str, list)
    if isinstance(content, str):
        return [{"role": role, "content": read_text(fields, "content")}]
    if role == "assistant":
        return [_read_assistant_blocks(fields.children("content"))]

    messages: list[Message] = []
    for block in fields.children("content"):
        if block.values.get("type") == "tool_result":  # Chat templates have no place for `is_error`.
            call_id = block.require("tool_use_id", str)
            result = read_text(block, "content", images)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        elif messages and messages[-1]["role"] == role:
            messages[-1]["content"] += read_text_part(block, images)
        else:
            messages.append({"role": role, "content": read_text_part(block, images)})
    return messages or [{"role": role, "content": ""}]


def _read_assistant_blocks(blocks: list[Fields]) -> Message:
    message: Message = {"role": "assistant", "content": ""}
    for block in blocks:
        block_type = block.values.get("type")
        if block_type == "thinking":
            earlier_thinking = message.get("reasoning_content", "")
            message["reasoning_content"] = earlier_thinking + block.require("thinking", str)
        elif block_type == "tool_use":
            call = tool_call(
                block.require("id", str), block.require("name", str), block.require("input", dict)
            )
            message.setdefault("tool_calls", []).append(call)
        else:
            message["content"] += read_text_part(block)
    return message


def _stop_reason(completion: Completion) -> str:
    if completion.calls:
        return "tool_use"
    if completion.cut_off:
        return "max_tokens"
    return "stop_sequence" if completion.stop_string else "end_turn"


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Returns a content block as its stream opens it, and the deltas that fill it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        return block | {"input": {}}, [delta]
    deltas = [
        {"type": "thinking_delta", "thinking": block["thinking"]},
        {"type": "signature_delta", "signature": block["signature"]},
    ]
    return block | {"thinking": "", "signature": ""}, deltas


def _event(name: str, **fields: Any) -> Event:
    return Event(name, {"type": name, **fields})
