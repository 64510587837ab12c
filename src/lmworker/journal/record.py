"""A job's record: the Redis hash that holds the truth about it."""

import json
from typing import Any

from pydantic import BaseModel

from lmworker.errors import (
    Cancelled,
    Error,
    Expired,
    InvalidRequest,
    ModelChanged,
    Unsupported,
    WorkerLost,
)
from lmworker.journal.scripts import as_dict
from lmworker.journal.tenants import quota_exceeded
from lmworker.protocol.encodings import Encoded, PackedVectors
from lmworker.protocol.results import FinishReason, GenerateResult, JobStatus, RerankResult

FORMAT = 1

Cause = FinishReason | Error
"""Why a job ends."""


class Record(BaseModel):
    """A record as it was at `now`. Times are milliseconds on Redis's clock."""

    id: str
    now: int
    v: int
    status: JobStatus
    seq: int
    created: int
    overdue: int = 0
    """When to stop expecting a worker."""
    expires: int | None = None
    cancel: bool = False
    unread: int | None = None
    """How long it may go without a reader."""
    read_by: int | None = None
    request: str | None = None
    """The request as JSON, if our client sent it. A stock client's is in its message."""
    keeps_request: bool = False
    """Whether the request stays if the job fails."""
    quiet: bool = False
    """Celery keeps no state for it."""
    refusal: str | None = None
    """The tenant's limit that keeps it from starting, as JSON."""

    owner: str | None = None
    """The fence: unique to one claim, and checked by every write."""
    lease: int = 0
    attempt: int = 0
    paused_by: str | None = None
    """The worker that last gave the job up, if that was to pause it."""
    mismatch: int | None = None
    """Since when workers with other models have turned the job down, with none of its own up."""

    plan: str | None = None
    started: int | None = None
    deadline: int | None = None
    first_token: int | None = None
    cached_tokens: int = 0
    reasoning_tokens: int | None = None
    stop_string: str | None = None
    """Only the worker that ends the job knows it, so Redis has it only in the outcome."""
    outcome: str | None = None

    @classmethod
    def from_reply(cls, job_id: str, now: str, flat: list[str]) -> "Record | None":
        """The record in a script's reply of names and values, or None if there is none."""
        if not flat:
            return None
        fields = as_dict(flat)
        if int(fields["v"]) > FORMAT:
            raise Unsupported(f"job {job_id} was written by a later release of lmworker")
        return cls.model_validate({**fields, "id": job_id, "now": now})

    @property
    def ended(self) -> bool:
        """Whether the last event has been written."""
        return self.status not in ("queued", "running")

    @property
    def held(self) -> bool:
        """Whether a worker has a live lease."""
        return self.owner is not None and self.lease > self.now

    def cause_not_to_run(self) -> Cause | None:
        """Why the job must end now, even if a worker is ready for it.

        Whether it is unread is for a worker to judge, which knows when Redis was away.
        """
        if self.cancel:
            return "cancelled"
        if self.refusal:
            return quota_exceeded(self.refusal)
        if self.started is None and self.expires is not None and self.now > self.expires:
            return Expired("no worker started the job in time", field="expires")
        if self.deadline is not None and self.now > self.deadline:
            return "timeout"
        return None

    def cause_not_to_wait(self) -> Cause | None:
        """Why a job that no worker holds should end now."""
        if self.ended or self.held:
            return None
        if (cause := self.cause_not_to_run()) or self.now <= self.overdue:
            return cause
        if self.mismatch is not None:
            return model_changed()
        return WorkerLost("the job lost its worker, and none took it over (takeover_wait)")


def model_changed() -> ModelChanged:
    """The error for an answer that only other models have offered to finish."""
    return ModelChanged(
        "the queue's workers now have other weights or another tokenizer than the one "
        "that began this answer (model_wait)"
    )


def read_any_outcome(outcome: str) -> GenerateResult | Encoded:
    """An ended job's result, or raise its error. Any cancelled job has an answer's form."""
    fields = unwrap(outcome)
    if "finish_reason" in fields:
        return GenerateResult.model_validate(fields)
    return (PackedVectors if "vectors" in fields else RerankResult).model_validate(fields)


def read_outcome(outcome: str) -> GenerateResult:
    """The same for a `generate` job."""
    result = read_any_outcome(outcome)
    if not isinstance(result, GenerateResult):
        raise InvalidRequest("that is an embed or rerank job", hint="its sender has its result")
    return result


def read_encoded(outcome: str) -> Encoded:
    """The same for an `embed` or a `rerank` job, which has no part to give if it is cancelled."""
    result = read_any_outcome(outcome)
    if isinstance(result, GenerateResult):
        raise Cancelled("the task was cancelled")
    return result


def is_cancelled(result: GenerateResult | Encoded) -> bool:
    """Whether a job was cancelled."""
    return isinstance(result, GenerateResult) and result.finish_reason == "cancelled"


def wrap(outcome: BaseModel | Error) -> str:
    """A result or an error as JSON."""
    if isinstance(outcome, Error):
        return json.dumps({"error": outcome.as_dict()})
    return f'{{"result":{outcome.model_dump_json()}}}'


def unwrap(outcome: str) -> Any:
    """The result that `wrap` wrote, or raise its error."""
    fields = json.loads(outcome)
    if error := fields.get("error"):
        raise Error.from_code(
            error["code"], error["message"], error.get("field"), error.get("hint")
        )
    return fields["result"]
