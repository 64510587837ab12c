"""One of OpenAI's requests as the jobs that answer it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lmworker.dialects.completions.messages import read_messages
from lmworker.dialects.completions.shapes import (
    MOST_CHOICES,
    ChatOptions,
    CompletionOptions,
    StreamOptions,
)
from lmworker.dialects.completions.tools import read_tools
from lmworker.dialects.fields import (
    fields_that_count,
    known_fields,
    translate_sampling,
    without_nulls,
)
from lmworker.errors import InvalidRequest, TooLarge, Unsupported
from lmworker.protocol import bounded_json
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.requests import GenerateFields
from lmworker.protocol.validation import validate
from lmworker.settings import ClientSettings

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

_NOT_OFFERED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"], []),
    "moderation": (),
    "suffix": ("",),
    "web_search_options": (),
    "job_id": (),
    "unread_timeout": (),
}
"""Fields that would change the answer, with the values that ask for nothing."""
_WITHOUT_EFFECT = (
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
)
"""Fields that change only what an answer costs at OpenAI, or what OpenAI keeps of it."""
_OBJECTS = ("logit_bias", "chat_template_kwargs", "template_kwargs", "response_format")
_LABELS = ("user", "safety_identifier", "prompt_cache_key")


@dataclass(frozen=True)
class CompletionRequest:
    """`jobs` has the fields of one job for each choice: `n` for the first prompt, and so on."""

    is_chat: bool
    model: str
    jobs: list[dict[str, Any]]
    n: int
    streams: bool
    reports_usage: bool
    reports_running_usage: bool
    echoes: bool


def read_completion_request(
    path: str, body: Mapping[str, Any], limits: ClientSettings
) -> CompletionRequest:
    """Any field that OpenAI lacks goes to the job as it is, and is checked there."""
    is_chat = path == CHAT
    fields = _fields_that_count(body)
    kind: Any = ChatOptions if is_chat else CompletionOptions
    own = validate(kind, {n: fields.pop(n) for n in kind.__annotations__ if n in fields}, limits)
    if (needed := "messages" if is_chat else "prompt") not in fields:
        raise InvalidRequest("required", field=needed)
    _add_format(own, fields)
    translate_sampling(fields)
    if labels := {name: own[name] for name in _LABELS if name in own}:
        given = fields.get("metadata", {})
        fields["metadata"] = labels | (given if isinstance(given, dict) else {"metadata": given})
    inputs = [_for_chat(own, fields, limits)] if is_chat else _for_completions(own, fields)
    n = own.get("n", 1)
    if (count := n * len(inputs)) > MOST_CHOICES:
        raise TooLarge(f"{count} choices in all, and the limit is {MOST_CHOICES}", field="n")
    if count > 1:
        _check_total(inputs, n, limits)
    stream_options = own.get("stream_options", {})
    return CompletionRequest(
        is_chat=is_chat,
        model=own["model"],
        jobs=[_reseeded(each, index) for each in inputs for index in range(n)],
        n=n,
        streams=own.get("stream", False),
        reports_usage=stream_options.get("include_usage", False),
        reports_running_usage=stream_options.get("continuous_usage_stats", False),
        echoes=own.get("echo", False),
    )


def _check_total(inputs: list[dict[str, Any]], n: int, limits: ClientSettings) -> None:
    """Each choice is a job with a whole copy of the request, so they share one request's limits."""
    budget = Budget(limits.max_request_items // n, limits.max_request_bytes // n)
    try:
        for each in inputs:
            if isinstance(prompt := each.get("prompt"), list):
                # Token ids are quick to copy, and many samples of a long prompt are a real use.
                budget.items -= len(prompt) // 2
            budget.spend_bytes(len(bounded_json.dumps(bounded_json.plain_copy(each, budget))))
    except ValueError:
        # No job starts, so that those before the wrong one cost nothing. This names its field.
        validate(GenerateFields, each, limits)
        raise InvalidRequest("the request is not JSON") from None
    except TooLarge:
        raise TooLarge(
            f"the choices together pass {limits.max_request_bytes} bytes (max_request_bytes) or "
            f"{limits.max_request_items} items of JSON (max_request_items)",
            field="n",
        ) from None


def _fields_that_count(body: Mapping[str, Any]) -> dict[str, Any]:
    fields = fields_that_count(body, _WITHOUT_EFFECT, _NOT_OFFERED)
    for name in _OBJECTS:
        if name in fields:
            fields[name] = without_nulls(fields[name])
    wanted = fields.get("response_format")
    if isinstance(wanted, dict) and "json_schema" in wanted:
        wanted["json_schema"] = without_nulls(wanted["json_schema"])
    if isinstance(options := fields.get("stream_options"), dict):
        known = tuple(StreamOptions.__annotations__)
        fields["stream_options"] = known_fields(options, known, "stream_options")
    return fields


def _add_format(own: Mapping[str, Any], fields: dict[str, Any]) -> None:
    wanted = own.get("response_format", {"type": "text"})
    if ("json_schema" in wanted) != (wanted["type"] == "json_schema"):
        raise InvalidRequest("goes with the type json_schema", field="response_format.json_schema")
    if wanted["type"] != "text":
        if "json_schema" in fields:
            raise InvalidRequest("response_format and json_schema: give one, not both")
        fields["json_schema"] = wanted.get("json_schema", {}).get("schema", {"type": "object"})


def _for_chat(
    own: Mapping[str, Any], fields: dict[str, Any], limits: ClientSettings
) -> dict[str, Any]:
    fields["messages"] = read_messages(fields["messages"], limits.max_messages)
    read_tools(fields)
    if fields.get("tools") and own.get("parallel_tool_calls") is False:
        fields["parallel_tool_calls"] = False
    # OpenAI's default is the rest of the context.
    fields["max_tokens"] = own.get("max_completion_tokens", fields.get("max_tokens"))
    if own.get("logprobs"):
        fields["logprobs"] = own.get("top_logprobs", 0)
    elif own.get("top_logprobs"):
        raise InvalidRequest("has no use without logprobs", field="top_logprobs")
    if "chat_template_kwargs" in own:  # vLLM's name
        if "template_kwargs" in fields:
            raise InvalidRequest("chat_template_kwargs and template_kwargs: give one, not both")
        fields["template_kwargs"] = own["chat_template_kwargs"]
    return fields


def _for_completions(own: Mapping[str, Any], fields: dict[str, Any]) -> list[dict[str, Any]]:
    if own.get("best_of", 1) not in (1, own.get("n", 1)):
        raise Unsupported("is not offered beyond n", field="best_of")
    prompt = fields["prompt"]
    are_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt[: MOST_CHOICES + 1] if are_many else [prompt]
    if len(prompts) > MOST_CHOICES:
        raise TooLarge(f"{len(prompt)} of them, and the limit is {MOST_CHOICES}", field="prompt")
    if own.get("echo") and ("logprobs" in fields or not all(isinstance(p, str) for p in prompts)):
        raise Unsupported("is offered for prompts of text, without logprobs", field="echo")
    return [{"max_tokens": 16, **fields, "prompt": each} for each in prompts]


def _reseeded(request: dict[str, Any], index: int) -> dict[str, Any]:
    """With one seed, every choice would be the same."""
    seed = request.get("seed")
    return {**request, "seed": seed + index} if index and type(seed) is int else request
