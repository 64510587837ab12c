"""Results, events and errors in Anthropic's shapes."""

import json
from collections.abc import Mapping, Sequence

from lmworker.dialects import errors
from lmworker.dialects.anthropic.request import FIELD_NAMES, MessageRequest
from lmworker.dialects.conversation import encode_reasoning
from lmworker.dialects.fields import Json
from lmworker.errors import Error
from lmworker.protocol.events import ChunkEvent, DoneEvent, ErrorEvent, Event, StartEvent
from lmworker.protocol.results import GenerateResult, ToolCall

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def describe(error: Error) -> tuple[int, Json]:
    """The HTTP status, and the body."""
    status, body = errors.describe(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    detail = {"type": kind, "message": body["error"]["message"], "code": body["error"]["code"]}
    return status, {"type": "error", "error": detail}


class MessageReplies:
    """The `Translation` of one request. An instance writes one stream, or one whole reply."""

    field_names: Mapping[str, str] = FIELD_NAMES

    def __init__(self, request: MessageRequest, job_id: str) -> None:
        self.model = request.model
        self.jobs = [request.job]
        self.streams = request.streams
        self._request = request
        self._id = f"msg_{job_id}"
        self._prefill_left = len(request.job.get("primer", ""))
        """A job's text starts with its primer, and Anthropic's does not."""
        self._blocks: list[Json] = []
        self._open_kind: str | None = None
        self._pieces: list[str] = []
        self._events: list[Json] = []

    def whole(self, results: Sequence[GenerateResult]) -> Json:
        """The reply to a request that does not stream."""
        [result] = results
        self._write(result)
        self._close_block()
        return self._message(self._blocks, self._stop(result), _usage(result))

    def events(self, index: int, event: Event) -> list[Json]:
        """What an event of the job adds to the stream. A failure is raised."""
        self._events = []
        match event:
            case ErrorEvent():
                raise event.exception()
            case StartEvent():
                no_stop = {"stop_reason": None, "stop_sequence": None}
                message = self._message([], no_stop, _counts(event.prompt_tokens, 0, 0))
                self._events.append({"type": "message_start", "message": message})
            case ChunkEvent():
                self._write(event)
            case DoneEvent():
                self._close_block()
                ending = {"delta": self._stop(event), "usage": _usage(event)}
                self._events += [{"type": "message_delta", **ending}, {"type": "message_stop"}]
        return self._events

    def broken_off(self, error: Error) -> Json:
        """The last event of a stream that cannot go on."""
        return describe(error)[1]

    def _write(self, answer: GenerateResult | ChunkEvent) -> None:
        text = answer.text[self._prefill_left :]
        self._prefill_left = max(0, self._prefill_left - len(answer.text))
        if answer.reasoning:
            self._add_text("thinking", answer.reasoning)
        if text:
            self._add_text("text", text)
        for call in answer.tool_calls or ():
            self._add_call(call)

    def _add_text(self, kind: str, text: str) -> None:
        """`kind` is the block's type, and also the name of the field that has its text."""
        if kind != self._open_kind:
            self._close_block()
            self._open_kind = kind
            unsigned = {"signature": ""} if kind == "thinking" else {}
            self._emit("start", content_block={"type": kind, kind: "", **unsigned})
        self._pieces.append(text)
        if kind == "text" or not self._request.omits_thinking:
            self._emit("delta", delta={"type": f"{kind}_delta", kind: text})

    def _close_block(self) -> None:
        kind = self._open_kind
        if kind is None:
            return
        text = "".join(self._pieces)
        block = {"type": kind, kind: text}
        if kind == "thinking":
            # The signature carries what is omitted, so that the next turn has it.
            shown, hidden = ("", text) if self._request.omits_thinking else (text, "")
            block |= {"thinking": shown, "signature": encode_reasoning(hidden)}
            self._emit("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        self._emit("stop")
        self._blocks.append(block)
        self._open_kind = None
        self._pieces = []

    def _add_call(self, call: ToolCall) -> None:
        self._close_block()
        arguments = call["function"]["arguments"]
        block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}
        self._emit("start", content_block={**block, "input": {}})
        self._emit("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        self._emit("stop")
        self._blocks.append({**block, "input": json.loads(arguments)})

    def _emit(self, change: str, **fields: Json) -> None:
        event = {"type": f"content_block_{change}", "index": len(self._blocks), **fields}
        self._events.append(event)

    def _message(self, content: list[Json], stop: Json, usage: Json) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, **stop, "usage": usage}

    def _stop(self, end: GenerateResult | DoneEvent) -> Json:
        match end.finish_reason:
            case "cancelled":
                raise errors.cancelled()
            case "tool_calls":
                reason = "tool_use"
            case "stop":
                reason = "stop_sequence" if end.stop_string else "end_turn"
            case "length" if end.generation_tokens < self._request.job["max_tokens"]:
                reason = "model_context_window_exceeded"
            case _:
                reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": end.stop_string}


def _usage(end: GenerateResult | DoneEvent) -> Json:
    usage = _counts(end.prompt_tokens, end.cached_tokens, end.generation_tokens)
    if end.reasoning_tokens:
        usage["output_tokens_details"] = {"thinking_tokens": end.reasoning_tokens}
    return usage


def _counts(prompt_tokens: int, cached_tokens: int, generation_tokens: int) -> Json:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation_tokens,
    }
