"""Brings an agent's messages and tools into one form, so that their tokens depend on no API or client.

Chat templates print a schema's keys in their order, and some print the ids of calls or the names of tools in
results. Each API and each client sends these differently.
"""

import re
from dataclasses import replace
from typing import Any

from shardline.agent.channel import TurnRequest
from shardline.rendering.renderer import THINKING_KEYS
from shardline.rendering.types import Message, Schema

POLICY_CALL_ID = re.compile(r"call\d{5}")  # As `rendering.renderer.call_entry` writes it.
# A message's other fields are copied as they are. These are rewritten, or dropped as additions of a client.
UNCOPIED_FIELDS = ("annotations", "parsed", "refusal", "tool_calls", *THINKING_KEYS)


def normalize(request: TurnRequest, thinking_key: str | None) -> TurnRequest:
    """Returns a copy of the request. `thinking_key` is the field in which the template looks for thinking."""
    if request.verbatim:
        return request
    calls = _CallIndex()
    messages = [_normalize_message(message, calls, thinking_key) for message in request.messages]
    return replace(request, messages=messages, tools=[_normalize_tool(tool) for tool in request.tools])


class _CallIndex:
    """The calls that a conversation has had so far."""

    def __init__(self) -> None:
        self.normalized_ids: dict[str, str] = {}  # By the id that the agent sent.
        self.tool_names: dict[str, str] = {}  # By normalized id.

    def add(self, call: dict[str, Any]) -> dict[str, Any]:
        function = {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}
        call_id = self.normalize_id(call.get("id") or "")
        self.tool_names[call_id] = function["name"]
        return {"id": call_id, "type": "function", "function": function}

    def normalize_id(self, call_id: str) -> str:
        """Keeps an id that the policy's call was given, and replaces any other with a numbered one.

        Both kinds have nine characters, which Mistral's template requires.
        """
        if POLICY_CALL_ID.fullmatch(call_id):
            return call_id
        return self.normalized_ids.setdefault(call_id, f"sent{len(self.normalized_ids):05}")


def _normalize_message(sent: Message, calls: _CallIndex, thinking_key: str | None) -> Message:
    message: Message = {"role": sent["role"], "content": sent["content"] or sent.get("refusal", "")}
    message |= {name: sent[name] for name in sorted(sent.keys() - {*message, *UNCOPIED_FIELDS})}

    thinking = next(filter(None, map(sent.get, THINKING_KEYS)), None)
    if thinking:
        message[thinking_key or THINKING_KEYS[0]] = thinking
    if sent.get("tool_calls"):
        message["tool_calls"] = [calls.add(call) for call in sent["tool_calls"]]
    if "tool_call_id" in sent:
        call_id = calls.normalize_id(sent["tool_call_id"])
        message["tool_call_id"] = call_id
        if call_id in calls.tool_names:
            message["name"] = calls.tool_names[call_id]
    return message


def _normalize_tool(tool: Schema) -> Schema:
    sent = tool["function"]
    function = {
        "name": sent["name"],
        "description": sent.get("description") or "",
        "parameters": sent.get("parameters") or {"type": "object", "properties": {}},
    }
    function |= {name: sent[name] for name in sorted(sent.keys() - {*function, "strict"})}
    return {"type": "function", "function": function}
