"""Follows a job's stream by seq, and notices when there is nothing left to wait for."""

import math
import time

from lmworker.errors import InvalidRequest, NotFound, WaitTimeout
from lmworker.events import DoneEvent, ErrorEvent, Event, parse_event
from lmworker.journal.jobs import Jobs, journal_damaged
from lmworker.journal.record import Record
from lmworker.journal.steps import READ_COUNT, Command, Entries, Op, Wait, entries

LOOK_SECONDS = 2.0
"""How long a reader waits on a silent stream before it looks at the record."""
_AWAY_SECONDS = 1.0


class Deadline:
    """A caller's timeout."""

    def __init__(self, timeout: float | None, waiting_for: str) -> None:
        if timeout is not None and not timeout >= 0:
            raise InvalidRequest(f"timeout: should be 0 or more seconds, not {timeout}")
        self._at = math.inf if timeout is None else time.monotonic() + timeout
        self._complaint = f"waited {timeout} s for {waiting_for}"

    @property
    def passed(self) -> bool:
        """Whether the time is up."""
        return time.monotonic() >= self._at

    def next_wait(self, until: float = math.inf) -> float:
        """How long the next blocking read may take."""
        return max(0.0, min(LOOK_SECONDS, min(until, self._at) - time.monotonic()))

    def check(self) -> None:
        """Raise if the time is up."""
        if self.passed:
            raise WaitTimeout(self._complaint)


class Reader:
    """One pass over a job's events."""

    def __init__(self, jobs: Jobs, job_id: str, after: int | Event) -> None:
        self._seen: Event | None = None
        if isinstance(after, Event):
            if after.job_id != job_id:
                raise InvalidRequest(f"after: is an event of job {after.job_id}, not of {job_id}")
            self._seen, after = after, after.seq
        if not isinstance(after, int) or after < 0:
            raise InvalidRequest(f"after: should be a seq of 0 or more, not {after!r}")
        self._jobs, self._job_id = jobs, job_id
        self._seq = after
        self._last: str | None = None
        self._heard_at = 0.0
        self._look_by = math.inf
        self.finished = False

    def open(self) -> Op[None]:
        """Raise now if the job or the place to start from is wrong. `read` does this too."""
        if not self._heard_at:
            self._heard_at = time.monotonic()
            yield from self._verify()

    def read(self, timeout: float | None) -> Op[list[Event]]:
        """The next events, waiting up to `timeout` for the first. None are left at `finished`."""
        deadline = Deadline(timeout, f"the next event of job {self._job_id}")
        yield from self.open()
        while not self.finished:
            key = self._jobs.key(self._job_id, "events")
            found: Entries = yield Wait(key, self._seq, deadline.next_wait(self._look_by))
            # In a long silence, Redis may have lost its last writes and another worker may
            # have written other events under the same numbers.
            unread = False
            if not found or time.monotonic() > min(self._heard_at + _AWAY_SECONDS, self._look_by):
                unread = yield from self._verify()
            self._heard_at = time.monotonic()
            if unread and not found:
                page = ["XRANGE", key, f"{self._seq + 1}-0", "+", "COUNT", str(READ_COUNT)]
                found = entries((yield Command(page)))
            if found:
                return self._accept(found)
            if not self.finished:
                deadline.check()
        return []

    def _verify(self) -> Op[bool]:
        """Check that what was read still stands, and say whether there is more."""
        sighting = yield from self._jobs.look(self._job_id, self._seq)
        record = sighting.record
        self._look_by = _next_look(record)
        if self._seen and (sighting.events_kept or not record.ended):
            if not sighting.event or parse_event(sighting.event) != self._seen:
                raise journal_damaged(record.id)
            self._seen = None
        if self._last is None and self._seq > record.seq:
            raise InvalidRequest(f"after: job {record.id} has only {record.seq} events")
        if record.ended and not sighting.events_kept and self._seq < record.seq:
            raise NotFound(f"the events of job {record.id} are gone; its result is still there")
        if sighting.events_kept < record.seq and self._seq < record.seq:
            raise journal_damaged(record.id)
        if self._last is not None and sighting.event != self._last:
            raise journal_damaged(record.id)
        self.finished = record.ended and self._seq == record.seq
        return record.seq > self._seq

    def _accept(self, found: Entries) -> list[Event]:
        if found[-1][0] != self._seq + len(found):
            raise journal_damaged(self._job_id)
        self._seq, self._last = found[-1]
        events = [event for _, text in found if (event := parse_event(text))]
        self.finished = bool(events) and isinstance(events[-1], DoneEvent | ErrorEvent)
        return events


def await_outcome(jobs: Jobs, job_id: str, timeout: float | None) -> Op[str]:
    """A job's outcome once it has ended. This outlasts the events, and skips over them."""
    deadline = Deadline(timeout, f"job {job_id} to end")
    while not (record := (yield from jobs.look(job_id)).record).ended:
        deadline.check()
        seq, key, look_by = record.seq, jobs.key(job_id, "events"), _next_look(record)
        while not deadline.passed and time.monotonic() < look_by:
            found: Entries = yield Wait(key, seq, deadline.next_wait(look_by))
            if not found or isinstance(parse_event(found[-1][1]), DoneEvent | ErrorEvent):
                break
            seq = found[-1][0]
    return (yield from jobs.outcome(job_id))


def await_record(jobs: Jobs, job_id: str, wait: float) -> Op[None]:
    """Return once a job has a record, which a stock client's job gets from its worker."""
    deadline = Deadline(wait, f"job {job_id}")
    while True:
        try:
            yield from jobs.look(job_id)
        except NotFound:
            if deadline.passed:
                raise
            yield Wait(jobs.key(job_id, "events"), 0, deadline.next_wait())
        else:
            return


def _next_look(record: Record) -> float:
    """When a reader must show itself again, to a job that has an `unread_timeout`."""
    return time.monotonic() + record.unread / 4000 if record.unread else math.inf
