"""What the endpoint's three APIs have in common: their interface, and the parts that they read alike."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardline.agent.channel import TurnReply, TurnRequest
from shardline.agent.endpoint.fields import ApiError, Fields
from shardline.agent.images import NEEDS_VISION, ImageCollector
from shardline.data.image_values import IMAGE_PART_TYPES, VIDEO_PART_TYPES
from shardline.errors import UserError
from shardline.rendering import image_tags, strict_json
from shardline.rendering.types import Message, Schema

Json = dict[str, Any]

MODEL_NAME = "policy"
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024  # In characters.
MIN_LOG_PROB = -9999.0  # JSON has no infinity, so OpenAI and vLLM report this instead.
TEXT_PART_TYPES = ("text", "input_text", "output_text")
NO_CONSTRAINTS = "The policy is trained on what it samples freely, so its output cannot be constrained"

# The run's own sampling settings replace these. The first row is OpenAI's, the second vLLM's and SGLang's.
SAMPLING_FIELDS = (
    *("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "logit_bias"),
    *("top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids"),
)
# These concern only a vendor's billing, caches and logs, and never change a reply.
OPENAI_SERVICE_FIELDS = (
    *("metadata", "client_metadata", "user", "safety_identifier", "service_tier", "storage_routing"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)


@dataclass(frozen=True)
class PolicyInfo:
    """What the endpoint needs to know about the policy. The endpoint's threads call the functions."""

    decode: Callable[[list[int]], str]
    count_tokens: Callable[[TurnRequest], int]  # It raises UserError if the template refuses the request.
    max_context_tokens: int
    chat_template: str = ""  # Its source, which shows the variables that it reads.
    thinking_key: str | None = None  # The message field for thinking. None leaves thinking in the content.
    keeps_stop_strings: bool = False  # The default of chat completions' `include_stop_str_in_output`.
    takes_images: bool = False


@dataclass
class EpisodeStore:
    """What later requests of the same episode may refer to."""

    has_turns: bool = False  # Whether the policy has answered a request of this episode.
    # For the Responses API: the conversation up to and including each stored response, by the response's id.
    histories: dict[str, list[Message]] = field(default_factory=dict)
    items: dict[str, Json] = field(default_factory=dict)  # The output items of those responses, by id.
    checked_images: set[str] = field(default_factory=set)  # The digests of the images that it has sent.


class Completion(NamedTuple):
    """A turn of the policy as the agent gets it, in no API's format yet."""

    content: str
    thinking: str
    calls: list[Json]  # Entries of `tool_calls`, whose arguments are objects.
    stop_string: str | None  # The request's stop string that ended the turn.
    cut_off: bool  # Whether a token limit ended a turn that has no calls to run.
    reply: TurnReply


class Event(NamedTuple):
    """A server-sent event."""

    name: str | None
    data: Json | str


class ApiRequest(ABC):
    """One request in one API's format.

    The server calls `read`, waits for the policy's turn, and then calls `complete`, `write` and, if `streams`
    is set, `stream`. The order matters: `read` also stores the options that the later methods apply.
    """

    def __init__(self, body: Fields, policy: PolicyInfo, store: EpisodeStore) -> None:
        self.body = body
        self.policy = policy
        self.store = store
        self.model: str = body.get("model", str) or MODEL_NAME
        self.streams = bool(body.get("stream", bool))
        self.overridden = body.accept(*SAMPLING_FIELDS)  # The fields that the run's settings replace.
        self.template_args: Json = dict(body.get("chat_template_kwargs", dict) or {})
        # The variables are passed on as keyword arguments, where this name would collide with Python's.
        body.child("chat_template_kwargs").choice("self", reason="No template variable has this name")
        self.allows_parallel_calls = True
        self.keeps_stop_string = False
        # No path is read for a client, and no URL is fetched.
        self.images = ImageCollector(None, store.checked_images) if policy.takes_images else None

    @property
    def image_files(self) -> dict[str, bytes]:
        return self.images.files if self.images else {}

    @abstractmethod
    def read(self) -> TurnRequest:
        """Translates the request. Raises `ApiError` for any field that cannot be honoured."""

    @abstractmethod
    def write(self, completion: Completion) -> Json:
        """Returns the body of the reply."""

    @abstractmethod
    def stream(self, reply_body: Json) -> Iterator[Event]:
        """Splits the result of `write` into events. Nothing is sent before the whole turn is sampled."""

    def complete(self, request: TurnRequest, reply: TurnReply) -> Completion:
        """Applies the request's options to the policy's turn."""
        content = reply.message["content"]
        thinking = reply.message.get(self.policy.thinking_key or "", "")
        calls = reply.message.get("tool_calls", [])
        if not self.allows_parallel_calls:
            calls = calls[:1]

        stop_string = self._find_stop_string(request, reply)
        if stop_string and not self.keeps_stop_string:
            content = content.partition(stop_string)[0]
            thinking = thinking.partition(stop_string)[0]
        cut_off = reply.truncated and not calls
        return Completion(content, thinking, calls, stop_string, cut_off, reply)

    def read_effort(self, fields: Fields, name: str) -> None:
        """Passes a reasoning effort to the chat template."""
        effort = fields.get(name, str)
        if effort == "none":
            self.set_template_variables(fields.path_of(name), enable_thinking=False)
        elif effort:
            self.set_template_variables(fields.path_of(name), enable_thinking=True, reasoning_effort=effort)

    def set_template_variables(self, source: str, **variables: Any) -> None:
        """Sets those variables that the chat template reads, unless they are set already.

        `source` is the path of the request's field that asks for them. If the template reads none of them,
        that field has no effect, and it is added to `overridden`.
        """
        known = {name: value for name, value in variables.items() if name in self.policy.chat_template}
        self.template_args = known | self.template_args
        if not known:
            self.overridden.append(source)

    def read_function(self, function: Fields, parameters_name: str = "parameters") -> Schema:
        """Returns a tool's schema in the format of chat completions."""
        if function.get("strict", bool):  # It asks for constrained sampling. The Agents SDK always does.
            self.overridden.append(function.path_of("strict"))
        schema = {
            "name": function.require("name", str),
            "description": function.get("description", str),
            "parameters": function.get(parameters_name, dict),
        }
        parameters = function.child(parameters_name)  # Only to check the types of the next two fields.
        parameters.get("properties", dict)
        parameters.get("required", list)
        return {"type": "function", "function": schema}

    def token_log_probs(self, reply: TurnReply) -> list[Json]:
        """Returns an entry in OpenAI's format for every sampled token, including the stop token."""
        entries = []
        for token_id, log_prob in zip(reply.ids, reply.log_probs, strict=True):
            token = strict_json.replace_surrogates(self.policy.decode([int(token_id)]))
            value = float(log_prob) if math.isfinite(log_prob) else MIN_LOG_PROB
            entry = {"token": token, "logprob": value, "bytes": list(token.encode()), "top_logprobs": []}
            entries.append(entry)
        return entries

    def _find_stop_string(self, request: TurnRequest, reply: TurnReply) -> str | None:
        """Returns the stop string that comes first in the sampled text, which includes thinking and calls."""
        if reply.truncated or not request.stop:
            return None
        text = self.policy.decode([int(token_id) for token_id in reply.ids])
        return min((string for string in request.stop if string in text), key=text.index, default=None)


def read_text(fields: Fields, name: str, images: ImageCollector | None = None) -> str:
    """Reads content that is a string or an array of parts. With `images`, an image part becomes a tag."""
    content = fields.get(name, str, list)
    if isinstance(content, list):
        return "".join(read_text_part(part, images) for part in fields.children(name))
    return image_tags.defuse(content or "")


def read_text_part(part: Fields, images: ImageCollector | None = None) -> str:
    part_type = part.values.get("type")
    if part_type == "refusal":
        return image_tags.defuse(part.require("refusal", str))
    if part_type in IMAGE_PART_TYPES and images:
        return _read_image_part(part, images)
    reason = "The policy reads only text and image parts" if images else "The policy reads only text parts"
    if part_type in VIDEO_PART_TYPES:
        reason = "Videos are not supported"
    elif part_type in IMAGE_PART_TYPES:
        reason += f" here. {NEEDS_VISION}, in the messages of users and tools"
    part.choice("type", *TEXT_PART_TYPES, reason=reason)
    return image_tags.defuse(part.require("text", str))


def _read_image_part(part: Fields, images: ImageCollector) -> str:
    """`detail` has no effect, because `data.image_args` decides at what size the policy sees images."""
    if part.values["type"] == "image":  # Anthropic's form.
        part.require("source", dict)
        fields = part.child("source")
        fields.choice("type", "base64", "url", reason="Send the image itself, in base64")
        name = "url" if fields.values.get("type") == "url" else "data"
    elif isinstance(part.values.get("image_url"), dict):
        fields = part.child("image_url")
        name = "url"
    else:
        part.choice("file_id", reason="Send the image itself, as a data URL")
        fields = part
        name = "image_url"
    source = fields.require(name, str)
    try:
        return images.tag({name: source})
    except UserError as error:
        fields.refuse(name, f"cannot be used: {str(error).removesuffix('.')}")


def read_stop(fields: Fields, name: str) -> list[str]:
    stop = fields.get(name, str, list) or []
    strings = [stop] if isinstance(stop, str) else stop
    if len(strings) > MAX_STOP_STRINGS:
        fields.refuse(name, f"can have at most {MAX_STOP_STRINGS} strings")
    if not all(isinstance(string, str) and len(string) <= MAX_STOP_LENGTH for string in strings):
        fields.refuse(name, f"must hold strings of at most {MAX_STOP_LENGTH} characters")
    return [string for string in strings if string]


def read_token_limit(fields: Fields, name: str) -> int | None:
    limit = fields.get(name, int)
    if limit is not None and limit < 1:
        fields.refuse(name, "must be at least 1")
    return limit


def parse_arguments(arguments: Any) -> Any:
    """Chat templates take a call's arguments as an object. Text that is not strict JSON stays text."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return strict_json.loads(arguments)
    except ValueError:
        return arguments


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def openai_error(error: ApiError) -> Json:
    error_type = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": error_type, "param": error.param, "code": error.code}}
