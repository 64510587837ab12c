"""How a job ends: its last event, its outcome and Celery's state, all from one cause."""

import json
from datetime import UTC, datetime
from typing import Any, NamedTuple

from lmworker.errors import Error, Expired
from lmworker.journal.record import Cause, Record, is_cancelled, wrap
from lmworker.protocol import webhooks
from lmworker.protocol.answer import Answer
from lmworker.protocol.encodings import Encoded, as_json_values
from lmworker.protocol.events import DoneEvent, ErrorEvent
from lmworker.protocol.plan import Plan
from lmworker.protocol.results import FinishReason, GenerateResult, JobStatus, Timings


class Ending(NamedTuple):
    """What the journal writes, in one step, to end a job."""

    event: str
    status: JobStatus
    outcome: str
    celery_state: str
    reason: str
    """The finish reason or the error's code, under which the queue counts it."""
    is_announced: bool = True
    """False if the job has failed because its webhook may not be called."""


def conclude(record: Record, plan: Plan | None, answer: Answer, cause: Cause) -> Ending:
    """The ending that follows event `record.seq`."""
    position: dict[str, Any] = {"job_id": record.id, "seq": record.seq + 1}
    if isinstance(cause, Error):
        event = ErrorEvent.model_validate(position | cause.as_dict())
        state = state_after(record.id, cause)
        may_call = cause.field != webhooks.FIELD
        return Ending(event.model_dump_json(), "failed", wrap(cause), state, cause.code, may_call)

    result = _result(record, plan, answer, cause)
    done = DoneEvent(**position, **result.model_dump(include=set(DoneEvent.model_fields)))
    status: JobStatus = "cancelled" if cause == "cancelled" else "done"
    state = state_after(record.id, result)
    return Ending(done.model_dump_json(), status, wrap(result), state, cause)


def conclude_encoded(record: Record, result: Encoded) -> Ending:
    """The ending of an `embed` or a `rerank` job that has its result."""
    done = DoneEvent(
        job_id=record.id,
        seq=record.seq + 1,
        finish_reason="stop",
        prompt_tokens=result.prompt_tokens,
        generation_tokens=0,
        cached_tokens=0,
        timings=_timings(record),
    )
    state = "" if record.quiet else state_after(record.id, result)
    return Ending(done.model_dump_json(), "done", wrap(result), state, "stop")


def state_after(job_id: str, outcome: GenerateResult | Encoded | Error) -> str:
    """Celery's entry for a job that has ended."""
    if isinstance(outcome, Expired):
        return revoked_state(job_id, str(outcome))
    if isinstance(outcome, Error):
        # Celery calls the class with `exc_message`, and earlier releases' classes take only the
        # text. So the field and the hint are keys of their own.
        error = _raised("lmworker.errors", type(outcome).__name__, str(outcome))
        return celery_state(job_id, "FAILURE", error | outcome.details())
    if is_cancelled(outcome):
        return revoked_state(job_id, "cancelled")
    return celery_state(job_id, "SUCCESS", as_json_values(outcome))


def celery_state(task_id: str, status: str, result: Any) -> str:
    """A task's entry in Celery's Redis result backend."""
    done = None if status == "STARTED" else datetime.now(UTC).isoformat()
    entry = {"task_id": task_id, "status": status, "result": result, "date_done": done}
    return json.dumps({**entry, "traceback": None, "children": []}, separators=(",", ":"))


def revoked_state(task_id: str, reason: str) -> str:
    """Celery's entry for a revoked task."""
    error = _raised("celery.exceptions", "TaskRevokedError", reason)
    return celery_state(task_id, "REVOKED", error)


def _raised(module: str, kind: str, text: str) -> dict[str, Any]:
    return {"exc_module": module, "exc_type": kind, "exc_message": [text]}


def _result(
    record: Record, plan: Plan | None, answer: Answer, reason: FinishReason
) -> GenerateResult:
    return GenerateResult(
        **answer.fields(),
        finish_reason=reason,
        prompt_tokens=len(plan.prompt_ids) if plan else 0,
        generation_tokens=len(answer.token_ids),
        cached_tokens=record.cached_tokens,
        reasoning_tokens=record.reasoning_tokens,
        stop_string=record.stop_string,
        seed=plan.sampling.seed if plan else None,
        model=plan.model if plan else None,
        timings=_timings(record),
        metadata=plan.metadata if plan else json.loads(record.request or "{}").get("metadata"),
    )


def _timings(record: Record) -> Timings:
    started = record.started or record.now
    return Timings(
        queue_seconds=(started - record.created) / 1000,
        first_token_seconds=record.first_token and (record.first_token - started) / 1000,
        total_seconds=(record.now - started) / 1000,
    )
