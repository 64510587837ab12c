"""A request for a message, as the job that answers it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lmworker.dialects.anthropic import shapes
from lmworker.dialects.anthropic.blocks import read_messages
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
    without_nulls,
)
from lmworker.errors import InvalidRequest

MESSAGES = "/v1/messages"
FIELD_NAMES = {
    "stop": "stop_sequences",
    "json_schema": "output_config.format",
    "reasoning_effort": "thinking",
    "images": "messages",
    "primer": "messages",
}
JOB_FIELDS = PASSED_ON - {"logprobs", "primer"}
_WITHOUT_EFFECT = (
    *("cache_control", "diagnostics", "inference_geo", "service_tier", "speed"),
    *("user_profile_id", "workspace_id"),
)
_NOT_OFFERED: dict[str, tuple[Any, ...]] = {
    "container": (),
    "mcp_servers": ([],),
    "context_management": (
        {},
        {"edits": []},
        {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    ),
}
_THINKING: dict[str, type] = dict.fromkeys(("enabled", "disabled", "adaptive"), shapes.Thinking)
_EFFORT_FROM_BUDGET = {0: "low", 4096: "medium", 16384: "high"}


@dataclass(frozen=True)
class MessageRequest:
    """A request whose shapes are checked."""

    model: str
    job: Json
    streams: bool
    omits_thinking: bool


def read_message_request(body: Mapping[str, Any], only_counts: bool = False) -> MessageRequest:
    """With `only_counts`, it is a request of `count_tokens`, which needs no `max_tokens`."""
    fields = fields_that_count(body, _WITHOUT_EFFECT, _NOT_OFFERED)
    kind = shapes.MessageInput if only_counts else shapes.MessageOptions
    own, passed_on = split_body(kind, fields, JOB_FIELDS)
    messages = read_messages(own.get("system"), own["messages"])
    thinking = read_variant(_THINKING, own.get("thinking", {"type": "adaptive"}), "thinking")
    config = read_shape(shapes.OutputConfig, own.get("output_config", {}), "output_config")
    translated = {
        "primer": _take_prefill(messages),
        "messages": messages,
        **_tools(own),
        "max_tokens": own.get("max_tokens"),
        "stop": own.get("stop_sequences") or None,
        "reasoning_effort": _effort(thinking, config),
        "json_schema": _schema(config.get("format", own.get("output_format"))),
    }
    job = merged(translated, passed_on, FIELD_NAMES)
    translate_sampling(job)
    omits_thinking = thinking.get("display") == "omitted"
    return MessageRequest(own["model"], job, own.get("stream", False), omits_thinking)


def _take_prefill(messages: list[Json]) -> str | None:
    """If the last turn is the assistant's, the model continues it."""
    if not messages or messages[-1]["role"] != "assistant":
        return None
    last = messages.pop()
    if "tool_calls" in last or "reasoning" in last:
        raise InvalidRequest(
            "the last turn is the assistant's, and only its text can be continued",
            field="messages",
            hint="end with the user's turn, or a tool_result",
        )
    prefill: str = last["content"]
    return prefill or None


def _effort(thinking: Json, config: Json) -> str | None:
    if thinking["type"] == "disabled":
        return "none"
    if "effort" in config or thinking["type"] == "adaptive":
        return config.get("effort")
    if "budget_tokens" not in thinking:
        raise InvalidRequest("required", field="thinking.budget_tokens")
    reached = [least for least in _EFFORT_FROM_BUDGET if least <= thinking["budget_tokens"]]
    return _EFFORT_FROM_BUDGET[max(reached)]


def _schema(wanted: Any) -> Json | None:
    if wanted is None:
        return None
    schema: Json = read_shape(shapes.OutputFormat, wanted, "output_config.format")["schema"]
    return schema


def _tools(own: Json) -> Json:
    tools = [_read_tool(tool, place) for place, tool in as_list(own.get("tools", []), "tools")]
    given = own.get("tool_choice", {"type": "auto"})
    choice = read_shape(shapes.AnthropicToolChoice, given, "tool_choice")
    if choice["type"] == "tool" and "name" not in choice:
        raise InvalidRequest("required", field="tool_choice.name")
    named = {"type": "function", "function": {"name": choice.get("name")}}
    is_single = tools and choice.get("disable_parallel_tool_use")
    return {
        "tools": tools or None,
        "tool_choice": {"any": "required", "none": "none", "tool": named}.get(choice["type"]),
        "parallel_tool_calls": False if is_single else None,
    }


def _read_tool(given: Any, place: str) -> Json:
    """A tool of Anthropic's own, such as `web_search_20250305`, is refused by its type."""
    tool = read_variant({"custom": shapes.AnthropicTool}, given, place, default="custom")
    if given.get("defer_loading"):
        raise not_offered(f"{place}.defer_loading")
    callers = given.get("allowed_callers")
    if isinstance(callers, list) and "direct" not in callers:
        raise not_offered(f"{place}.allowed_callers")
    lines = [tool.get("description", "")]
    for example in tool.get("input_examples", ()):
        lines.append(f"Example input: {json.dumps(example, ensure_ascii=False)}")
    function = {
        "name": tool["name"],
        "description": "\n".join(lines).strip() or None,
        "parameters": tool["input_schema"],
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": without_nulls(function)}
