"""A job's events as a response's, and its result as the whole response.

Every event and its `sequence_number` follow from the response's head and the job's events alone.
So any gateway can resume a stream, by reading the job from its start.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lmworker.dialects.conversation import encode_reasoning
from lmworker.dialects.errors import describe, renamed
from lmworker.dialects.fields import Json
from lmworker.dialects.logprobs import logprobs_for
from lmworker.dialects.responses.items import item_id
from lmworker.dialects.responses.request import FIELD_NAMES, Head
from lmworker.errors import Error
from lmworker.protocol.events import ChunkEvent, DoneEvent, ErrorEvent, Event, StartEvent
from lmworker.protocol.results import GenerateResult, TokenLogprobs, ToolCall

_STATUSES = {"length": "incomplete", "timeout": "incomplete", "cancelled": "cancelled"}
_ERROR_CODES = {400: "invalid_prompt", 413: "invalid_prompt", 429: "rate_limit_exceeded"}


class _TextKind(NamedTuple):
    """The names for one of the three kinds of text that stream in."""

    item: str
    part: str
    list_name: str
    """The item's field that holds the part."""
    part_event: str
    text_event: str


_ANSWER = _TextKind("message", "output_text", "content", "content_part", "output_text")
_REASONING = _TextKind("reasoning", "reasoning_text", "content", "content_part", "reasoning_text")
_SUMMARY = _TextKind(
    "reasoning", "summary_text", "summary", "reasoning_summary_part", "reasoning_summary_text"
)


@dataclass
class _OpenText:
    """The item that is being streamed."""

    kind: _TextKind
    place: Json
    """The fields by which its events name it."""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)


class ResponseReplies:
    """The `Translation` of one response. An instance writes one stream, or one whole reply."""

    field_names: Mapping[str, str] = FIELD_NAMES

    def __init__(
        self, head: Head, jobs: Sequence[Json] = (), streams: bool = False, starting_after: int = -1
    ) -> None:
        """Only a response whose job has yet to be sent needs `jobs` and `streams`."""
        self.model: str = head["echoed"]["model"]
        self.jobs = jobs
        self.streams = streams
        self._head = head
        self._echoed = head["echoed"]
        wanted = self._echoed["reasoning"]
        has_summary = "summary" in wanted or "generate_summary" in wanted
        self._reasoning_kind = _SUMMARY if has_summary else _REASONING
        self._logprobs = logprobs_for(head["job"])
        self._unsent_logprobs: list[Json] = []
        self._output: list[Json] = []
        self._item_counts = Counter[str]()
        self._open: _OpenText | None = None
        self._events: list[Json] = []
        self._next_number = 0
        self._starting_after = starting_after

    def unfinished(self, status: str) -> Json:
        """The response while it has no output."""
        empty = dict.fromkeys(("completed_at", "usage", "error", "incomplete_details"))
        return {**self._echoed, **empty, "status": status, "output": []}

    def failed(self, error: Error) -> Json:
        """The response of a job that has failed."""
        error = renamed(error, FIELD_NAMES)
        status, body = describe(error)
        detail = {
            "code": _ERROR_CODES.get(status, "server_error"),
            "message": body["error"]["message"],
            "param": error.field,
            "type": error.code,
        }
        return {**self.unfinished("failed"), "error": detail}

    def whole(self, results: Sequence[GenerateResult]) -> Json:
        """The response of a job that has a result."""
        [result] = results
        self._write(result)
        return self._finish(result)

    def opening(self) -> list[Json]:
        """The first events of the stream, which need nothing from the job."""
        self._begin()
        return self._take_events()

    def events(self, index: int, event: Event) -> list[Json]:
        """What an event of the job adds to the stream."""
        self._begin()
        match event:
            case StartEvent():
                self._emit("in_progress", response=self.unfinished("in_progress"))
            case ChunkEvent():
                self._write(event)
            case DoneEvent():
                response = self._finish(event)
                # OpenAI has no event for a response that was cancelled.
                name = "completed" if response["status"] == "completed" else "incomplete"
                self._emit(name, response=response)
            case ErrorEvent():
                self._emit("failed", response=self.failed(event.exception()))
        return self._take_events()

    def broken_off(self, error: Error) -> Json:
        """It repeats the last number, so that a caller who resumes from it misses nothing."""
        detail = describe(error)[1]["error"]
        flat = {name: detail[name] for name in ("code", "message", "param")}
        # OpenAI's types have the flat fields, and its SDKs raise for `error`.
        last = max(self._next_number - 1, self._starting_after)
        return {"type": "error", "sequence_number": last, **flat, "error": detail}

    def _begin(self) -> None:
        if self._next_number:
            return
        is_background = self._echoed["background"]
        response = self.unfinished("queued" if is_background else "in_progress")
        self._emit("created", response=response)
        if is_background:
            self._emit("queued", response=response)

    def _write(self, answer: GenerateResult | ChunkEvent) -> None:
        if self._logprobs:
            self._hold(self._logprobs.add(answer))
        if answer.reasoning:
            self._add_text(self._reasoning_kind, answer.reasoning)
        if answer.text:
            self._add_text(_ANSWER, answer.text)
        for call in answer.tool_calls or ():
            self._add_call(call)

    def _finish(self, end: GenerateResult | DoneEvent) -> Json:
        status = _STATUSES.get(end.finish_reason, "completed")
        if self._logprobs:
            self._hold(self._logprobs.finish(end.finish_reason))
        if status == "completed" and not (self._item_counts.keys() - {"reasoning"}):
            self._open_text(_ANSWER)  # clients expect a message, even if it is empty
        self._close_text("completed" if status == "completed" else "incomplete")

        response = {**self.unfinished(status), "output": self._output, "usage": usage_of(end)}
        if status == "completed":
            seconds = end.timings.queue_seconds + end.timings.total_seconds
            response["completed_at"] = self._echoed["created_at"] + round(seconds)
        elif status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def _add_text(self, kind: _TextKind, text: str) -> None:
        streamed = self._open if self._open and self._open.kind is kind else self._open_text(kind)
        streamed.pieces.append(text)
        more = {"logprobs": self._take_logprobs(streamed)} if kind is _ANSWER else {}
        self._emit(f"{kind.text_event}.delta", **streamed.place, delta=text, **more)

    def _open_text(self, kind: _TextKind) -> _OpenText:
        self._close_text("completed")
        place = self._new_place(kind.item) | {f"{kind.list_name}_index": 0}
        self._open = streamed = _OpenText(kind, place)
        self._emit_item("added", self._text_item(streamed, "in_progress", []))
        self._emit(f"{kind.part_event}.added", **place, part=_part(kind, "", []))
        return streamed

    def _close_text(self, status: str) -> None:
        streamed = self._open
        if streamed is None:
            return
        self._open = None
        kind = streamed.kind
        text = "".join(streamed.pieces)
        more = {}
        if kind is _ANSWER:
            self._take_logprobs(streamed)
            more["logprobs"] = streamed.logprobs
        part = _part(kind, text, streamed.logprobs)
        self._emit(f"{kind.text_event}.done", **streamed.place, text=text, **more)
        self._emit(f"{kind.part_event}.done", **streamed.place, part=part)
        item = self._text_item(streamed, status, [part])
        if kind is not _ANSWER and self._head["encodes_reasoning"]:
            item["encrypted_content"] = encode_reasoning(text)
        self._emit_item("done", item)
        self._output.append(item)

    def _add_call(self, call: ToolCall) -> None:
        self._close_text("completed")
        place = self._new_place("function_call")
        function = call["function"]
        item = {"type": "function_call", "id": place["item_id"], "call_id": call["id"], **function}
        self._emit_item("added", {**item, "arguments": "", "status": "in_progress"})
        self._emit("function_call_arguments.delta", **place, delta=function["arguments"])
        self._emit("function_call_arguments.done", **place, **function)
        item["status"] = "completed"
        self._emit_item("done", item)
        self._output.append(item)

    def _text_item(self, streamed: _OpenText, status: str, parts: list[Json]) -> Json:
        kind = streamed.kind
        own: Json = {"role": "assistant"} if kind is _ANSWER else {"summary": []}
        item = {"type": kind.item, "id": streamed.place["item_id"], "status": status}
        return {**item, **own, kind.list_name: parts}

    def _new_place(self, kind: str) -> Json:
        its_id = item_id(self._echoed["id"], kind, self._item_counts[kind])
        self._item_counts[kind] += 1
        return {"item_id": its_id, "output_index": len(self._output)}

    def _hold(self, entries: Sequence[TokenLogprobs]) -> None:
        assert self._logprobs
        self._unsent_logprobs += self._logprobs.for_chat(entries)["content"]

    def _take_logprobs(self, streamed: _OpenText) -> list[Json]:
        entries = self._unsent_logprobs
        self._unsent_logprobs = []
        streamed.logprobs += entries
        return entries

    def _emit_item(self, change: str, item: Json) -> None:
        self._emit(f"output_item.{change}", output_index=len(self._output), item=item)

    def _emit(self, kind: str, /, **fields: object) -> None:
        event = {"type": f"response.{kind}", "sequence_number": self._next_number, **fields}
        if self._next_number > self._starting_after:
            self._events.append(event)
        self._next_number += 1

    def _take_events(self) -> list[Json]:
        events = self._events
        self._events = []
        return events


def usage_of(end: GenerateResult | DoneEvent) -> Json:
    """A response's `usage`. Writing to the prefix cache costs nothing, so none is counted."""
    return {
        "input_tokens": end.prompt_tokens,
        "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": end.generation_tokens,
        "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens or 0},
        "total_tokens": end.prompt_tokens + end.generation_tokens,
    }


def _part(kind: _TextKind, text: str, logprobs: list[Json]) -> Json:
    more = {"annotations": [], "logprobs": logprobs} if kind is _ANSWER else {}
    return {"type": kind.part, "text": text, **more}
