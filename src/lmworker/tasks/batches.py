"""Runs the batches of the Batches API. All of a batch's state is in Redis, so it has no owner.

A batch moves on in **steps**, which any worker takes between its other work. A step fills the
batch's **window** with its next rows, sends the jobs that those rows lack, and writes the output of
the rows whose jobs have ended.

Each row runs once, however many steps overlap or die halfway. A job's id follows from its row, so
sending it twice makes one job. The script that writes a row's output also deletes the row, and
`lua/enqueue.lua` refuses the job of a row that is gone.
"""

import json
import logging
import threading
import time
from contextlib import closing, suppress

from lmworker.client import operations
from lmworker.dialects.batches import rows
from lmworker.dialects.errors import cancelled, renamed
from lmworker.dialects.fields import Json
from lmworker.dialects.translation import Translation
from lmworker.errors import Error, InvalidRequest, NotFound, Unavailable
from lmworker.journal import batches, worker_registry
from lmworker.journal.batches import Batch, IdleRow, Output
from lmworker.journal.jobs import Jobs, Origin
from lmworker.journal.record import is_cancelled, read_any_outcome
from lmworker.protocol.encodings import Encoded
from lmworker.protocol.names import NoWorkers, Target, split_model
from lmworker.protocol.reports import FleetStatus
from lmworker.protocol.results import GenerateResult
from lmworker.protocol.tenants import another_tenant, is_passing
from lmworker.settings import ClientSettings
from lmworker.transport.connection import Connection
from lmworker.transport.steps import LongWork, Op, ping

log = logging.getLogger(__name__)

_LOWEST_PRIORITY = 9
_SMALLEST_WINDOW = 256
_LARGEST_WINDOW = 4096
_LEASE_SECONDS = 3
_POLL_SECONDS = 0.5
_BUSY_SECONDS = 0.1
_MANY_ROWS = 64
_FLEET_SECONDS = 1
_RETENTION_SECONDS = 86400
"""A row's jobs are kept for this long beyond the batch's own time, so that none can run again."""
_CHOSEN_BY_THE_BATCH = ("priority", "expires", "retention")
_UNFINISHED = {
    "cancelling": {"code": "batch_cancelled", "message": "the batch was cancelled first"},
    "expiring": {"code": "batch_expired", "message": "the completion window ended first"},
}


def drive_batches(settings: ClientSettings, ended: threading.Event) -> None:
    """Take the steps of every queue's batches, each when it is due, until `ended`."""
    batch_id = None
    wait = 0.0
    fleet = None
    fleet_seen_at = 0.0
    with closing(Connection(settings.redis_url, settings.key_prefix, patience=0)) as connection:
        while not ended.is_set():
            try:
                taking = batches.take_next(_LEASE_SECONDS, batch_id, wait)
                batch_id, until_due = connection.run(taking)
                if batch_id is None:
                    ended.wait(
                        _POLL_SECONDS if until_due is None else min(until_due, _POLL_SECONDS)
                    )
                    continue
                if fleet is None or time.monotonic() > fleet_seen_at + _FLEET_SECONDS:
                    fleet = connection.run(worker_registry.workers())
                    fleet_seen_at = time.monotonic()
                wait = connection.run(step(settings, batch_id, fleet))
            except Exception as error:  # generation must go on, whatever is wrong with a batch
                if not isinstance(error, Unavailable):  # the heartbeat says so
                    log.exception("Batch %s could not move on", batch_id)
                wait = _LEASE_SECONDS
                ended.wait(_POLL_SECONDS)


def step(settings: ClientSettings, batch_id: str, fleet: FleetStatus) -> Op[float]:
    """Move a batch on, and return the seconds after which another step is of use."""
    slots = sum(worker.capacity for worker in fleet.workers)
    window = min(max(_SMALLEST_WINDOW, 2 * slots), _LARGEST_WINDOW)
    survey = yield from batches.survey(batch_id, window)
    for job_id in survey.jobs_to_cancel:
        with suppress(NotFound):  # another step has collected it
            yield from Jobs(settings).cancel(job_id)
    if not survey.rows:
        return _BUSY_SECONDS

    work = _Step(settings, survey.batch, survey.now, fleet)
    yield LongWork()
    unsent = work.read(survey.rows)
    yield from ping()  # a step must follow long work
    # Output goes first, since it makes room in a Redis that is too full for new jobs.
    yield from work.collect()
    has_sent_all = yield from work.send(unsent)
    yield from work.collect()
    if not has_sent_all:
        return _POLL_SECONDS
    return 0 if len(survey.rows) >= _MANY_ROWS else _BUSY_SECONDS


class _Row:
    """A row that is being read."""

    def __init__(self, idle: IdleRow) -> None:
        self.number = idle.number
        self.outcomes = idle.outcomes
        line = json.loads(idle.text)  # the gateway has checked its size
        self.custom_id = str(line["custom_id"])
        self.body: Json = line["body"]


class _Step:
    """The work on the rows that one survey has found."""

    def __init__(
        self, settings: ClientSettings, batch: Batch, now: int, fleet: FleetStatus
    ) -> None:
        self._settings = settings
        self._batch = batch
        self._seconds_left = max(1.0, (batch.expires - now) / 1000)
        self._fleet = fleet
        self._queues = batch.queues
        self._output = Output()

    def read(self, idle_rows: list[IdleRow]) -> list[tuple[_Row, Translation]]:
        """Note the output of the rows that have ended, and return those that need jobs."""
        unsent = []
        for row in map(_Row, idle_rows):
            try:
                translation = self._read(row)
            except Error as error:
                self._fail(row, error)
            except Exception:  # or this row would hold up the whole batch
                log.exception("Row %d of batch %s could not be read", row.number, self._batch.id)
                self._fail(row, Error("the row could not be read", hint="see the workers' logs"))
            else:
                if translation:
                    unsent.append((row, translation))
        return unsent

    def collect(self) -> Op[None]:
        """Write the output that has been noted."""
        if self._output.rows:
            yield from batches.collect(self._batch.id, self._output)
            self._output = Output()

    def send(self, unsent: list[tuple[_Row, Translation]]) -> Op[bool]:
        """Send the rows' jobs. False if some must wait, for a limit or for a worker."""
        for row, translation in unsent:
            try:
                target = yield from self._find(translation.model)
                if target is None:
                    return False
                for choice in range(len(row.outcomes), len(translation.jobs)):
                    yield from self._send_job(target, row, choice, translation.jobs[choice])
            except Error as error:
                if is_passing(error):
                    return False
                self._fail(row, renamed(error, translation.field_names))
        return True

    def _read(self, row: _Row) -> Translation | None:
        batch = self._batch
        unfinished = _UNFINISHED.get(batch.status)
        if unfinished and not row.outcomes:
            self._add_line(row, "failed", {"response": None, "error": unfinished})
            return None
        job_id = batch.job_id(row.number, 0)
        translation = rows.translate(batch.request["endpoint"], row.body, job_id, self._settings)
        try:
            results = list(map(read_any_outcome, row.outcomes))
        except Error as error:
            raise renamed(error, translation.field_names) from None
        was_cancelled = any(map(is_cancelled, results))
        if len(results) == len(translation.jobs) and not was_cancelled:
            reply = rows.answered(job_id, translation.whole(results))
            self._add_line(row, "completed", {"response": reply, "error": None})
            self._count_usage(results)
        elif unfinished:
            self._add_line(row, "failed", {"response": None, "error": unfinished})
        elif was_cancelled:
            raise cancelled()
        else:
            return translation
        return None

    def _find(self, model: str) -> Op[Target | None]:
        """None while no worker is up to say, or the model's own are away."""
        prefix = self._settings.key_prefix
        if split_model(model, self._fleet.names):
            return self._fleet.find(model, self._batch.home_queue)
        if parts := split_model(model, self._queues):
            return Target(self._queues[parts[0]], adapter=parts[1])
        if not self._fleet.workers:
            return None
        try:
            target = self._fleet.find(model, self._batch.home_queue)
        except (NotFound, NoWorkers):
            for spelling in (model, model.rpartition(":")[0]):
                if (yield from worker_registry.last_queue_of(prefix, spelling)):
                    return None
            raise
        base = model.rpartition(":")[0] if target.adapter else model
        yield from batches.note_queue(prefix, self._batch.id, base, target.queue)
        self._queues[base] = target.queue
        return target

    def _send_job(self, target: Target, row: _Row, choice: int, fields: Json) -> Op[None]:
        batch = self._batch
        for name in _CHOSEN_BY_THE_BATCH:
            if name in fields:
                raise InvalidRequest("a batch chooses it", field=name)
        tenant = fields.get("tenant", batch.tenant)
        if tenant != batch.tenant and not batch.names_tenants:
            raise another_tenant(batch.tenant)
        own = {
            "job_id": batch.job_id(row.number, choice),
            "model": target,
            "tenant": tenant,
            "priority": _LOWEST_PRIORITY,
            "expires": self._seconds_left + _RETENTION_SECONDS,
            "retention": round(self._seconds_left) + _RETENTION_SECONDS,
        }
        origin = Origin(batch_id=batch.id, row=row.number)
        task = rows.task_of(batch.request["endpoint"])
        yield from operations.enqueue(Jobs(self._settings), fields | own, origin, task)

    def _count_usage(self, results: list[GenerateResult | Encoded]) -> None:
        for result in results:
            self._output.counts.update(prompt_tokens=result.prompt_tokens)
            if isinstance(result, GenerateResult):
                self._output.counts.update(
                    cached_tokens=result.cached_tokens,
                    generation_tokens=result.generation_tokens,
                    reasoning_tokens=result.reasoning_tokens or 0,
                )

    def _fail(self, row: _Row, error: Error) -> None:
        self._add_line(row, "failed", rows.refused(self._batch.job_id(row.number, 0), error))

    def _add_line(self, row: _Row, outcome: batches.Outcome, fields: Json) -> None:
        line_id = f"batch_req_{self._batch.id.removeprefix('batch_')}-{row.number}"
        self._output.add(row.number, outcome, {"id": line_id, "custom_id": row.custom_id, **fields})
