"""A request for a response, as the job that answers it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from typing_extensions import TypedDict

from lmworker.dialects.fields import (
    PASSED_ON,
    Json,
    as_list,
    fields_that_count,
    merged,
    not_offered,
    read_shape,
    read_variant,
    split_body,
    translate_sampling,
)
from lmworker.dialects.responses import items, shapes
from lmworker.errors import InvalidRequest

RESPONSES = "/v1/responses"
FIELD_NAMES = {
    "messages": "input",
    "images": "input",
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "top_logprobs",
}
JOB_FIELDS = PASSED_ON - {"logprobs"}
_LOGPROBS = "message.output_text.logprobs"
_ENCRYPTED_REASONING = "reasoning.encrypted_content"
_WITHOUT_EFFECT = (
    *("prompt_cache_options", "prompt_cache_retention", "service_tier", "storage_routing"),
    *("stream_options", "client_metadata", "access_programs", "image"),
    "max_tool_calls",  # it counts only the calls of hosted tools
)
_NOT_OFFERED: dict[str, tuple[Any, ...]] = {
    "background_options": ({},),
    "context_management": ([],),
    "conversation": (),
    "moderation": (),
    "personality": (),
    "prompt": (),
}
_FORMATS: dict[str, type] = {
    "text": shapes.PlainFormat,
    "json_object": shapes.PlainFormat,
    "json_schema": shapes.SchemaFormat,
}
_CHOICES: dict[str, type] = {
    "function": shapes.FunctionChoice,
    "allowed_tools": shapes.AllowedTools,
}
_ECHOED_OR_NULL = (
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p"),
    *("top_logprobs", "user", "safety_identifier", "prompt_cache_key"),
)
_KEPT_IF_NOT_STORED = 600
"""Seconds in which to collect a background response with `store: false`, as at OpenAI. Any other
such response is erased as its reply ends, unless its gateway has died."""


class Head(TypedDict):
    """All that a response's replies need beside its job. It is stored as JSON."""

    echoed: Json
    """The fields of the response that never change."""
    encodes_reasoning: bool
    job: Json
    """What `logprobs_for` needs of the job's fields."""


@dataclass(frozen=True)
class ResponseRequest:
    """A request whose shapes are checked. Its job needs the stored items that it refers to."""

    own: Json
    passed_on: Json
    items: list[Json]

    @property
    def is_background(self) -> bool:
        """Whether its job outlives the request."""
        return bool(self.own.get("background"))

    @property
    def is_stored(self) -> bool:
        """Whether it can be retrieved."""
        return self.own.get("store", True) or self.is_background

    def job(self, conversation: list[Json]) -> Json:
        """The job's fields, given all the items that the model is to read."""
        own = self.own
        if not (messages := items.as_messages(own.get("instructions"), conversation)):
            raise InvalidRequest("required", field="input")
        wanted = own["text"]["format"]
        schemas = {"json_object": {"type": "object"}, "json_schema": wanted.get("schema")}
        wants_logprobs = _LOGPROBS in own.get("include", ()) or own.get("top_logprobs")
        translated = {
            "messages": messages,
            **_tools_for_a_job(own),
            "max_tokens": own.get("max_output_tokens"),
            "temperature": own.get("temperature"),
            "top_p": own.get("top_p"),
            "reasoning_effort": own["reasoning"].get("effort"),
            "json_schema": schemas.get(wanted["type"]),
            "logprobs": own.get("top_logprobs", 0) if wants_logprobs else None,
            "metadata": own.get("metadata"),
        }
        defaults: Json = {"max_tokens": None}  # OpenAI's is the rest of the context
        if not own.get("store", True):
            defaults["retention"] = _KEPT_IF_NOT_STORED
        job = defaults | merged(translated, self.passed_on, FIELD_NAMES)
        translate_sampling(job)
        return job

    def head(self, response_id: str, job: Json) -> Head:
        """What the replies need."""
        own = self.own
        echoed = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "background": self.is_background,
            "store": own.get("store", True),
            "parallel_tool_calls": own.get("parallel_tool_calls", True),
            "truncation": own.get("truncation", "disabled"),
            "metadata": own.get("metadata", {}),
            **{name: own[name] for name in ("model", "tools", "tool_choice", "reasoning", "text")},
            **{name: own.get(name) for name in _ECHOED_OR_NULL},
        }
        return Head(
            echoed=echoed,
            encodes_reasoning=_ENCRYPTED_REASONING in own.get("include", ()),
            job={name: job[name] for name in ("logprobs", "primer", "stop") if name in job},
        )


def read_response_request(body: Mapping[str, Any]) -> ResponseRequest:
    """Check a request's shapes. What its job would refuse is left to the job."""
    fields = fields_that_count(body, _WITHOUT_EFFECT, _NOT_OFFERED)
    own, passed_on = split_body(shapes.ResponseOptions, fields, JOB_FIELDS)
    own["tools"] = [
        _read_tool(tool, place) for place, tool in as_list(own.get("tools", []), "tools")
    ]
    own["tool_choice"] = _read_tool_choice(own.get("tool_choice", "auto"))
    own["reasoning"] = _read_reasoning(own.get("reasoning", {}))
    text = own["text"] = read_shape(shapes.TextOptions, own.get("text", {}), "text")
    text["format"] = read_variant(_FORMATS, text.get("format", {"type": "text"}), "text.format")
    if text["format"]["type"] == "json_schema":
        text["format"].setdefault("name", "response")  # OpenAI's types need one
    return ResponseRequest(own, passed_on, items.read_items(own.pop("input", [])))


def _read_tool(given: Any, place: str) -> Json:
    """A hosted tool, such as `web_search`, is refused by its type."""
    tool = read_variant({"function": shapes.FunctionTool}, given, place)
    for name in ("defer_loading", "async"):
        if given.get(name):
            raise not_offered(f"{place}.{name}")
    if given.get("allowed_callers") == ["programmatic"]:
        raise not_offered(f"{place}.allowed_callers")
    return tool


def _read_tool_choice(given: Any) -> Any:
    if not isinstance(given, dict):
        if given not in ("auto", "none", "required"):
            raise InvalidRequest("should be auto, none, required or an object", field="tool_choice")
        return given
    choice = read_variant(_CHOICES, given, "tool_choice")
    if choice["type"] == "allowed_tools":
        named = as_list(choice["tools"], "tool_choice.tools")
        kinds: dict[str, type] = {"function": shapes.FunctionChoice}
        choice["tools"] = [read_variant(kinds, tool, place) for place, tool in named]
    return choice


def _read_reasoning(given: Any) -> Json:
    reasoning = read_shape(shapes.ReasoningOptions, given, "reasoning")
    if given.get("mode") not in (None, "standard"):
        raise not_offered("reasoning.mode")
    if given.get("experimental"):
        raise not_offered("reasoning.experimental")
    return reasoning


def _tools_for_a_job(own: Json) -> Json:
    """With `allowed_tools`, the job gets only those, so the model can call no other."""
    tools = own["tools"]
    choice = own["tool_choice"]
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        allowed = {tool["name"] for tool in choice["tools"]}
        if unknown := allowed - {tool["name"] for tool in tools}:
            raise InvalidRequest(
                f"{min(unknown)[:64]!a} is not in tools", field="tool_choice.tools"
            )
        tools = [tool for tool in tools if tool["name"] in allowed]
        choice = choice["mode"]
    elif isinstance(choice, dict):
        choice = {"type": "function", "function": {"name": choice["name"]}}
    functions = [{name: tool[name] for name in tool if name != "type"} for tool in tools]
    return {
        "tools": [{"type": "function", "function": each} for each in functions] or None,
        "tool_choice": None if choice == "auto" else choice,
        "parallel_tool_calls": False
        if tools and not own.get("parallel_tool_calls", True)
        else None,
    }
