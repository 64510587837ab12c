"""What each method of the clients does, written once for both."""

import uuid
from collections.abc import Mapping
from typing import Any

from lmworker.journal import calls, reader, worker_registry
from lmworker.journal.jobs import Jobs, Origin
from lmworker.journal.record import read_outcome
from lmworker.protocol import requests, results
from lmworker.protocol.encodings import at_bulk_priority
from lmworker.protocol.events import ChunkEvent, ErrorEvent, Event
from lmworker.protocol.names import Target
from lmworker.protocol.task_table import GENERATE, Result, Task
from lmworker.protocol.validation import is_small, validate
from lmworker.transport.steps import LongWork, Op

TEXT_TIMEOUT = 60.0
PREFILL_TIMEOUT = 600.0


def routed(
    jobs: Jobs, given: Mapping[str, Any], task: Task[results.Reply]
) -> Op[tuple[Jobs, dict[str, Any]]]:
    """Where a request goes, and its fields without `model`, which may be a `Target` already."""
    fields = dict(given)
    target = fields.pop("model", None)
    if target is None:
        return jobs, fields
    if not isinstance(target, Target):
        target = yield from worker_registry.find(jobs.settings, target)
    # An adapter changes no token, so a text task has no use for one.
    return jobs.at(target), fields if task.queue == "text" else target.with_adapter(fields)


def enqueue(
    jobs: Jobs,
    given: Mapping[str, Any],
    origin: Origin | None = None,
    task: Task[results.Reply] = GENERATE,
) -> Op[str]:
    """Enqueue a job, and return its id."""
    jobs, fields = yield from routed(jobs, given, task)
    if not is_small(fields):
        yield LongWork()
    chosen = {name: fields.pop(name, None) for name in requests.EnqueueOptions.__annotations__}
    options = validate(requests.EnqueueOptions, chosen, jobs.settings)
    request = validate(task.request, fields, jobs.settings, read_files=True)
    job_id = options.get("job_id") or str(uuid.uuid4())
    if request.get("tenant") == requests.DEFAULT_TENANT:
        del request["tenant"]  # it is the same request, and a worker of any release takes it
    yield from jobs.enqueue(
        job_id, request, at_bulk_priority(options, request), origin=origin, task=task
    )
    return job_id


def retry(jobs: Jobs, job_id: str, new_id: str | None) -> Op[str]:
    """Enqueue a failed job's request again, and return the new job's id."""
    validate(requests.EnqueueOptions, {"job_id": new_id}, jobs.settings)
    new_id = new_id or str(uuid.uuid4())
    yield from jobs.retry(job_id, new_id)
    return new_id


def find(jobs: Jobs, job_id: str, wait: float) -> Op[str]:
    """Make sure that a job exists, and return its id."""
    validate(requests.EnqueueOptions, {"job_id": job_id or ""}, jobs.settings)
    yield from reader.await_record(jobs, job_id, wait)
    return job_id


def call(
    jobs: Jobs, task: Task[Result], given: Mapping[str, Any], timeout: float | None
) -> Op[Result]:
    """Run any task but generate."""
    reply = yield from call_for_json(jobs, task, given, timeout)
    return task.result.model_validate(reply)


def call_for_json(
    jobs: Jobs, task: Task[Result], given: Mapping[str, Any], timeout: float | None
) -> Op[Any]:
    """Run any task but generate, and return its result as JSON values, with no validation."""
    jobs, fields = yield from routed(jobs, given, task)
    if not is_small(fields):
        yield LongWork()
    request = validate(task.request, fields, jobs.settings, read_files=True)
    return (yield from calls.call(jobs, task.celery_name, request, timeout))


def result(job_reader: reader.Reader, timeout: float | None) -> Op[results.GenerateResult]:
    """Wait for a job's result."""
    return read_outcome((yield from job_reader.outcome(timeout)))


def status(jobs: Jobs, job_id: str) -> Op[results.JobStatus]:
    """How a job stands."""
    return (yield from jobs.look(job_id)).record.status


def text_of(event: Event) -> str:
    """What an event adds to a stream of text. A failure is raised."""
    if isinstance(event, ErrorEvent):
        raise event.exception()
    return event.text if isinstance(event, ChunkEvent) else ""
