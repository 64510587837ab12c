"""Follows a job's stream by seq, and notices when there is nothing left to wait for."""

import math
import time
from typing import Self

from lmworker.errors import InvalidRequest, NotFound, WaitTimeout
from lmworker.journal.jobs import Jobs, Snapshot, journal_damaged
from lmworker.journal.presence import Presence, ReadLease
from lmworker.journal.scripts import source
from lmworker.protocol.events import DoneEvent, ErrorEvent, Event, parse_event
from lmworker.transport.shared_read import JobWait
from lmworker.transport.steps import READ_COUNT, Command, Entries, Op, Wait, entries

LOOK_SECONDS = 2.0
"""How long a stream may be silent before the job's record is looked at."""
_LONG_SILENCE_SECONDS = 1.0


def check_timeout(timeout: float | None) -> None:
    """Refuse a timeout that is negative or not a number."""
    if timeout is not None and not timeout >= 0:
        raise InvalidRequest(f"should be 0 or more seconds, not {timeout}", field="timeout")


class Deadline:
    """A caller's timeout."""

    def __init__(self, timeout: float | None, waiting_for: str) -> None:
        check_timeout(timeout)
        self.at = math.inf if timeout is None else time.monotonic() + timeout
        self._complaint = f"waited {timeout} s for {waiting_for}"

    @property
    def passed(self) -> bool:
        """Whether the time is up."""
        return time.monotonic() >= self.at

    def next_wait(self) -> float:
        """How long the next blocking read may take."""
        seconds_left = max(0.0, self.at - time.monotonic())
        return min(LOOK_SECONDS, seconds_left)

    def check(self) -> None:
        """Raise if the time is up."""
        if self.passed:
            raise WaitTimeout(self._complaint)


class Reader:
    """One pass over a job's events, or one wait for its outcome.

    Inside `with reader:` the job counts as read, even while nobody calls the reader.
    """

    def __init__(self, jobs: Jobs, presence: Presence, job_id: str, after: int | Event = 0) -> None:
        self._resumed_from: Event | None = None
        """The caller's last event, until it has been compared with the journal's."""
        if isinstance(after, Event):
            if after.job_id != job_id:
                raise InvalidRequest(
                    f"is an event of job {after.job_id}, not of {job_id}", field="after"
                )
            self._resumed_from = after
            after = after.seq
        if not isinstance(after, int) or after < 0:
            raise InvalidRequest(f"should be a seq of 0 or more, not {after!r}", field="after")
        self._jobs = jobs
        self._presence = presence
        self._job_id = job_id
        self._key = jobs.key(job_id, "events")
        self._lease = ReadLease(job_id)
        self._is_entered = False
        self._seq = after
        self._last_text: str | None = None
        """The text of event `_seq`, if this reader has read it."""
        self._heard_at = 0.0
        self._is_ahead = False
        """Redis has lost events that this reader has had. Their worker may write them again."""
        self.finished = False

    def __enter__(self) -> Self:
        self._is_entered = True
        self._lease.paused_at = time.monotonic()
        self._keep_renewing()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_entered = False
        self._presence.remove(self._lease)

    def open(self) -> Op[None]:
        """Raise now if the job or the place to start from is wrong. `read` does this too."""
        if not self._heard_at:
            self._heard_at = time.monotonic()
            yield from self._verify()

    def read(self, timeout: float | None) -> Op[list[Event]]:
        """The next events, waiting up to `timeout` for the first. None are left at `finished`."""
        deadline = Deadline(timeout, f"the next event of job {self._job_id}")
        self._lease.paused_at = math.inf
        self._keep_renewing()  # again, in case the client has been closed and is still used
        try:
            yield from self.open()
            while not self.finished:
                if found := (yield from self._next_entries(deadline)):
                    return self._accept(found)
                if not self.finished:
                    deadline.check()
            return []
        finally:
            self._lease.paused_at = time.monotonic()

    def outcome(self, timeout: float | None) -> Op[str]:
        """The job's outcome once it has ended. This outlasts the events, and skips over them."""
        deadline = Deadline(timeout, f"job {self._job_id} to end")
        self._lease.paused_at = math.inf
        while True:
            record = (yield from self._look(0)).record
            if record.ended:
                return (yield from self._jobs.outcome(self._job_id))
            deadline.check()
            self._seq = record.seq
            while not deadline.passed:
                found: Entries = yield self._wait(deadline)
                if not found:
                    break
                self._seq, text = found[-1]
                if _is_last(parse_event(text)):
                    break

    def _next_entries(self, deadline: Deadline) -> Op[Entries]:
        found: Entries = yield self._wait(deadline)
        # In a long silence, Redis may have lost its last writes and another worker may
        # have written other events under the same numbers.
        was_long = time.monotonic() > self._heard_at + _LONG_SILENCE_SECONDS
        has_more = False
        if was_long or not found or self._is_ahead:
            has_more = yield from self._verify()
        self._heard_at = time.monotonic()
        if self._is_ahead:
            return []
        if has_more and not found:
            page = ["XRANGE", self._key, f"{self._seq + 1}-0", "+", "COUNT", str(READ_COUNT)]
            found = entries((yield Command(page)))
        return found

    def _wait(self, deadline: Deadline) -> JobWait:
        check = source("check_silent")
        return JobWait(self._key, self._seq, deadline.next_wait(), self._job_id, deadline.at, check)

    def _look(self, seq: int) -> Op[Snapshot]:
        """Read the record, which also renews the job's `unread_timeout`."""
        asked_at = time.monotonic()
        snapshot = yield from self._jobs.look(self._job_id, seq)
        record = snapshot.record
        if record.unread and not record.ended:
            self._lease.renewed_at = asked_at
            self._lease.unread_timeout = record.unread / 1000
            self._keep_renewing()
        return snapshot

    def _keep_renewing(self) -> None:
        if self._is_entered and self._lease.unread_timeout < math.inf:
            self._presence.add(self._lease)

    def _verify(self) -> Op[bool]:
        """Check that what was read still stands, and say whether there is more."""
        snapshot = yield from self._look(self._seq)
        record = snapshot.record
        can_compare = self._last_text is not None or self._resumed_from is not None
        is_owned = record.owner is not None and not record.ended
        self._is_ahead = can_compare and is_owned and record.seq < self._seq
        if self._is_ahead:
            return False
        has_more = record.seq > self._seq
        events_have_expired = record.ended and not snapshot.events_kept
        if self._resumed_from and not events_have_expired:
            if not snapshot.event or parse_event(snapshot.event) != self._resumed_from:
                raise journal_damaged(record.id)
            self._resumed_from = None
        if self._last_text is None and self._seq > record.seq:
            raise InvalidRequest(f"job {record.id} has only {record.seq} events", field="after")
        if has_more and events_have_expired:
            raise NotFound(f"the events of job {record.id} are gone; its result is still there")
        if has_more and snapshot.events_kept < record.seq:
            raise journal_damaged(record.id)
        if self._last_text is not None and snapshot.event != self._last_text:
            raise journal_damaged(record.id)
        self.finished = record.ended and self._seq == record.seq
        return has_more

    def _accept(self, found: Entries) -> list[Event]:
        last_seq, last_text = found[-1]
        if last_seq != self._seq + len(found):
            raise journal_damaged(self._job_id)
        self._seq = last_seq
        self._last_text = last_text
        events = [event for _, text in found if (event := parse_event(text))]
        self.finished = bool(events) and _is_last(events[-1])
        return events


def only_event(jobs: Jobs, job_id: str, timeout: float | None) -> Op[str]:
    """The outcome of a job whose one event is its last. It takes two round trips if all is well."""
    deadline = Deadline(timeout, f"a worker {jobs.whereabouts}; is one running?")
    while not (yield Wait(jobs.key(job_id, "events"), 0, deadline.next_wait())):
        record = (yield from jobs.look(job_id)).record
        if record.ended:
            break
        if record.held and deadline.passed:
            raise WaitTimeout(f"waited {timeout} s, and a worker is still reading the texts")
        deadline.check()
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


def _is_last(event: Event | None) -> bool:
    return isinstance(event, DoneEvent | ErrorEvent)
