"""What anyone may do to a job without holding it: enqueue, look, cancel, settle, forget."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lmworker.errors import Conflict, NotFound, QueueFull, Unavailable
from lmworker.journal import backlog, message
from lmworker.journal.ending import conclude, revoked_state
from lmworker.journal.queue import Queue
from lmworker.journal.record import Cause, Record
from lmworker.journal.scripts import script
from lmworker.journal.tenants import checked_name, quota_exceeded
from lmworker.protocol import bounded_json
from lmworker.protocol.answer import Answer
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.events import ChunkEvent, parse_event
from lmworker.protocol.names import Target, lot_of
from lmworker.protocol.plan import Plan
from lmworker.protocol.prefixes import prefixes_of
from lmworker.protocol.requests import DEFAULT_TENANT, EnqueueOptions
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import GENERATE, Task
from lmworker.protocol.tenants import Position
from lmworker.protocol.validation import digest
from lmworker.settings import ClientSettings
from lmworker.transport.steps import Command, LongWork, Op, entries, milliseconds

Standing = Literal["held", "unheld", "unknown"]
_DAY = 86400.0


@dataclass(frozen=True)
class Snapshot:
    """A job's record without its large fields, with how its stream stood."""

    record: Record
    events_kept: int
    event: str
    """The text of the event that was asked for, or nothing if it is gone."""


@dataclass(frozen=True)
class Origin:
    """What a job is a part of. `lua/enqueue.lua` explains the fields."""

    response: bytes | None = None
    input_items: bytes | None = None
    batch_id: str | None = None
    row: int | None = None


class Jobs:
    """The jobs under one key prefix."""

    def __init__(self, settings: ClientSettings, name: str | None = None) -> None:
        self.settings = settings
        self.queue = Queue(settings.queue)
        self.name = name
        """The model name that new jobs follow, if any."""

    @property
    def whereabouts(self) -> str:
        """For a message about a worker that has not come."""
        return f"for the model {self.name}" if self.name else f"on the queue {self.queue.name}"

    def at(self, target: Target) -> "Jobs":
        """The same, with new jobs going where a request's `model` says."""
        if (target.queue, target.name) == (self.queue.name, self.name):
            return self
        return Jobs(self.settings.model_copy(update={"queue": target.queue}), target.name)

    def key(self, job_id: str, part: str) -> str:
        """The key of a job's `record` or `events`."""
        return f"{self.settings.key_prefix}:job:{job_id}:{part}"

    def retention(self, seconds: int | None = None) -> dict[str, int]:
        """Milliseconds to keep the `events` and the `result`. A job may name one time for both."""
        return {
            "events": milliseconds(seconds or self.settings.event_retention),
            "result": milliseconds(seconds or self.settings.result_retention),
        }

    def enqueue(
        self,
        job_id: str,
        request: Mapping[str, Any],
        options: EnqueueOptions,
        usual_priority: int = 0,
        origin: Origin | None = None,
        task: Task[Reply] = GENERATE,
        lot: int | None = None,
    ) -> Op[None]:
        """Record a job and queue it, unless that has been done already.

        Without a priority of its own, it has the usual one or its tenant's highest. Jobs with
        the same `lot` go to the same side of a split.
        """
        queue = self.queue.name
        limit = self.settings.max_queue_length
        tenant = request.get("tenant", DEFAULT_TENANT)
        priority = options.get("priority", usual_priority)
        unread = options.get("unread_timeout")
        headers = {message.TICKET: True}
        arguments = {
            "job_id": job_id,
            "request": bounded_json.dumps(request),
            "digest": digest(request),
            "mark": message.id_mark(job_id),
            "queue": queue,
            "name": self.name,
            "lot": lot_of(job_id) if lot is None else lot,
            "prefixes": prefixes_of(request)._asdict() if task is GENERATE else None,
            "tenant": tenant,
            "priority": priority,
            "is_asked_for": "priority" in options,
            "ticket": message.compose(task.celery_name, job_id, queue, {}, headers, priority),
            "expires": milliseconds(options.get("expires", _DAY)),
            "unread": milliseconds(unread) if unread else None,
            "retention": self.retention(request.get("retention")),
            "keeps_request": self.settings.keep_failed_requests and task is GENERATE,
            "is_quiet": task is not GENERATE,  # or Redis would hold each vector twice
            "max_depth": limit,
            "webhook_url": request.get("webhook_url"),
            **vars(origin or Origin()),
        }
        verdict = "busy"
        while verdict == "busy":
            verdict = yield script("enqueue", arguments)
        if verdict == "conflict":
            raise Conflict(f"{job_id} belongs to another request or queue", field="job_id")
        if verdict == "full":
            whose = "" if tenant == DEFAULT_TENANT else f" of the tenant {tenant}"
            raise QueueFull(
                f"{self.name or queue} has {limit} jobs{whose} waiting (max_queue_length)"
            )
        if verdict not in ("ok", "unwanted"):
            raise quota_exceeded(verdict)

    def retry(self, job_id: str, new_id: str) -> Op[None]:
        """Enqueue a failed job's request again, to its name or queue and with its priority."""
        status = (yield from self.look(job_id)).record.status
        if status != "failed":
            raise Conflict(f"job {job_id} is {status}, and only a failed job can be retried")
        key = self.key(job_id, "record")
        reading = Command(["HMGET", key, "request", "queue", "name", "priority"])
        request, queue, name, priority = yield reading
        if request is None:
            raise NotFound(
                f"the request of job {job_id} was not kept", hint="see keep_failed_requests"
            )
        yield LongWork()
        fields = bounded_json.loads(request, Budget.for_parsing(self.settings))
        yield from self.at(Target(queue, name)).enqueue(new_id, fields, {}, int(priority or 0))

    def position(self, job_id: str) -> Op[Position]:
        """Where a job stands in its queue."""
        yield from self.look(job_id)
        ahead, wait = yield script("position", {"job_id": job_id})
        return Position(ahead=ahead, seconds=None if wait < 0 else wait / 1000)

    def tenant_of(self, job_id: str) -> Op[str | None]:
        """Whose a job is, or None if it has no record or an earlier release made that."""
        tenant: str | None = yield Command(["HGET", self.key(job_id, "record"), "tenant"])
        return tenant

    def queue_of(self, job_id: str) -> Op[str | None]:
        """Where a job waits or has run."""
        queue: str | None = yield Command(["HGET", self.key(job_id, "record"), "queue"])
        return queue

    def look(self, job_id: str, seq: int = 0, *, is_reading: bool = True) -> Op[Snapshot]:
        """How a job stands. One that is overdue is ended first, so that nobody waits for ever.

        A monitor's look is not reading, and so does not put off the job's `unread_timeout`.
        """
        while True:
            snapshot = yield from self._inspect(job_id, seq, is_reading)
            cause = snapshot.record.cause_not_to_wait()
            if cause is None:
                return snapshot
            yield from self.settle(snapshot.record, cause)

    def survey(self, job_ids: Sequence[str]) -> Op[dict[str, Standing]]:
        """Whether a worker is running each of these jobs, in one round trip."""
        standings = (yield script("survey", {"job_ids": list(job_ids)})) if job_ids else []
        return dict(zip(job_ids, standings, strict=True))

    def is_cancelled(self, task_id: str) -> Op[bool]:
        """Whether a task has been cancelled. One with no journal has a record only if it has."""
        return bool((yield Command(["HEXISTS", self.key(task_id, "record"), "cancel"])))

    def outcome(self, job_id: str) -> Op[str]:
        """An ended job's result or error, as JSON."""
        outcome: str | None = yield Command(["HGET", self.key(job_id, "record"), "outcome"])
        if outcome is None:
            raise not_found(job_id)
        return outcome

    def answer(self, record: Record) -> Op[Answer]:
        """What the events up to `record.seq` join to."""
        if not record.seq:
            return Answer()
        key = self.key(record.id, "events")
        found = entries((yield Command(["XRANGE", key, "-", f"{record.seq}-0"])))
        if len(found) != record.seq:
            raise journal_damaged(record.id)
        answer = Answer()
        for _, text in found:
            if isinstance(event := parse_event(text), ChunkEvent):
                answer.extend(event)
        return answer

    def settle(self, record: Record, cause: Cause) -> Op[bool]:
        """End a job that nobody holds. False if it has changed since `record` was read."""
        request, planned = yield Command(
            ["HMGET", self.key(record.id, "record"), "request", "plan"]
        )
        try:
            answer = yield from self.answer(record)
        except Unavailable as damage:
            answer = Answer()
            cause = damage
        plan = Plan.model_validate_json(planned) if planned else None
        ending = conclude(record.model_copy(update={"request": request}), plan, answer, cause)
        arguments = {"job_id": record.id, "seq": record.seq, "ending": ending._asdict()}
        return bool((yield script("settle", arguments)))

    def rule_out(self, job_id: str, cause: Cause, webhook_url: str | None) -> Op[None]:
        """End a job that will never be sent, because an earlier task of its chain has failed."""
        arguments = {"job_id": job_id, "retention": self.retention(), "webhook_url": webhook_url}
        yield script("expect", arguments)
        yield from self.settle((yield from self._inspect(job_id, 0)).record, cause)

    def cancel(self, job_id: str, *, even_unseen: bool = False) -> Op[bool]:
        """Cancel a job; false if it had ended. `even_unseen` covers one that has no record yet."""
        retention = self.retention() if even_unseen else None
        verdict = yield script("cancel", {"job_id": job_id, "retention": retention})
        if verdict == "unknown":
            raise not_found(job_id)
        if verdict == "unheld":
            yield from self.look(job_id)
        return bool(verdict != "ended")

    def cancel_each(self, job_ids: Iterable[str]) -> Op[int]:
        """Cancel jobs that may have no record yet, and count those that had not ended."""
        count = 0
        for job_id in job_ids:
            count += yield from self.cancel(job_id, even_unseen=True)
        return count

    def cancel_all(self, tenant: str | None = None) -> Op[int]:
        """Cancel the queue's waiting and running jobs and `cache_prefill` tasks, or a tenant's."""
        found = yield from backlog.engine_tasks(self.queue, checked_name(tenant, self.settings))
        return (yield from self.cancel_each(found))

    def cancel_known(self, job_ids: Collection[str]) -> Op[int]:
        """Cancel jobs that have a record or a message, provided that each of them has."""
        unrecorded = set()
        for job_id in job_ids:
            if not (yield Command(["EXISTS", self.key(job_id, "record")])):
                unrecorded.add(job_id)
        if unrecorded:
            found = yield from backlog.engine_tasks(self.queue)
            if unknown := unrecorded - found.keys():
                raise not_found(min(unknown))
        return (yield from self.cancel_each(job_ids))

    def cancel_stamped(self, stamps: dict[str, Any]) -> Op[int]:
        """Cancel the queue's jobs that carry any of these stamps, and those still to come."""
        marks = message.stamp_marks(stamps)
        keep = milliseconds(self.settings.result_retention)
        yield script("mark", {"marks": list(marks), "keep": keep})
        found = yield from backlog.engine_tasks(self.queue)
        stamped = [job_id for job_id in found if marks & message.marks_of(found[job_id])]
        return (yield from self.cancel_each(stamped))

    def forget(self, job_id: str) -> Op[None]:
        """Erase a job's request, events and result. If it is running, it stops."""
        arguments = {
            "job_id": job_id,
            "mark": message.id_mark(job_id),
            "revoked_state": revoked_state(job_id, "forgotten"),
        }
        yield script("forget", arguments)

    def _inspect(self, job_id: str, seq: int, is_reading: bool = True) -> Op[Snapshot]:
        arguments = {"job_id": job_id, "seq": seq, "is_reading": is_reading}
        now, fields, events_kept, event = yield script("inspect", arguments)
        record = Record.from_reply(job_id, now, fields)
        if record is None:
            raise not_found(job_id)
        return Snapshot(record, events_kept, event)


def journal_damaged(job_id: str) -> Unavailable:
    """The error for a journal that no longer holds what was written to it."""
    return Unavailable(
        f"Redis has lost events of job {job_id}", hint="check its persistence and eviction policy"
    )


def not_found(job_id: str) -> NotFound:
    """The error for a job that has no record."""
    return NotFound(
        f"job {job_id} is unknown: it never started, was forgotten, is past its retention, "
        "or Redis has lost it"
    )
