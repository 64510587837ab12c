"""The events of a generate job."""

import json
from typing import Literal

from lmworker.errors import Error
from lmworker.protocol.results import (
    FinishReason,
    Reply,
    Timings,
    TokenLogprobs,
    ToolCall,
    WhereItApplies,
)


class _Event(Reply):
    v: int = 1
    job_id: str
    seq: int


class StartEvent(_Event):
    """Generation has begun."""

    type: Literal["start"] = "start"
    model: str
    worker: str
    seed: int
    prompt_tokens: int


class ChunkEvent(_Event):
    """More of the answer. Text can lag its ids: half a character or a possible stop is held."""

    type: Literal["chunk"] = "chunk"
    text: str
    token_ids: list[int]
    reasoning: WhereItApplies[str] = None
    tool_calls: WhereItApplies[list[ToolCall]] = None
    logprobs: WhereItApplies[list[TokenLogprobs]] = None


class ResumeEvent(_Event):
    """Another worker has taken the job over."""

    type: Literal["resume"] = "resume"
    worker: str
    attempt: int


class DoneEvent(_Event):
    """The last event of a job that has an answer, even a cancelled or empty one."""

    type: Literal["done"] = "done"
    finish_reason: FinishReason
    prompt_tokens: int
    generation_tokens: int
    cached_tokens: int
    timings: Timings
    reasoning_tokens: WhereItApplies[int] = None
    stop_string: WhereItApplies[str] = None


class ErrorEvent(_Event):
    """The last event of a job that failed."""

    type: Literal["error"] = "error"
    code: str
    message: str
    field: WhereItApplies[str] = None
    hint: WhereItApplies[str] = None

    def exception(self) -> Error:
        """The failure, ready to raise."""
        return Error.from_code(self.code, self.message, self.field, self.hint)


Event = StartEvent | ChunkEvent | ResumeEvent | DoneEvent | ErrorEvent

_TYPES: dict[str, type[Event]] = {
    "start": StartEvent,
    "chunk": ChunkEvent,
    "resume": ResumeEvent,
    "done": DoneEvent,
    "error": ErrorEvent,
}


def parse_event(text: str) -> Event | None:
    """The event that a JSON text holds, or None if its type is from a later release."""
    fields = json.loads(text)
    kind = _TYPES.get(fields["type"])
    return kind.model_validate(fields) if kind else None
