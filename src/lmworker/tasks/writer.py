"""The one thread that writes for all of a worker's jobs, in one round trip at a time."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lmworker.errors import Unavailable
from lmworker.journal.claims import Claims
from lmworker.journal.link import Link
from lmworker.tasks.attempt import Attempt

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
"""Leases, cancellations and deadlines are seen to this often, even if no token comes."""
_JOBS_PER_INTERVAL = 5
_MOST_INTERVALS = 4


class Writer:
    """Tokens that come close together share a chunk, and the more so the more jobs there are.

    Jobs take turns, a share of them in each round trip, so that this thread never keeps the GIL
    from the engine for long. A job's start, first token and end do not wait for its turn.
    """

    def __init__(self, link: Link, claims: Claims, chunk_interval: float) -> None:
        self._link, self._claims, self._interval = link, claims, chunk_interval
        self.attempts: tuple[Attempt, ...] = ()
        self.leaving = False
        self._last_round = time.monotonic()
        self._earned = 0.0
        """Seconds of the engine's work for which no job has had a turn yet."""
        self._is_urgent = False
        self._written_at: dict[Attempt, float] = {}
        """The attempts in the order of their turns."""
        self._lock = threading.Lock()
        self._woken = threading.Event()

    @contextmanager
    def serving(self, attempt: Attempt) -> Iterator[None]:
        """Keep an attempt's lease, and write its news."""
        with self._lock:
            self.attempts += (attempt,)
            if self.leaving:
                attempt.leave()
        try:
            yield
        finally:
            with self._lock:
                self.attempts = tuple(other for other in self.attempts if other is not attempt)

    def on_step(self) -> None:
        """Called by the engine, so it does as little as it can."""
        elapsed = time.monotonic() - self._last_round
        if elapsed >= self._interval:
            self._earned += elapsed
            self._last_round += elapsed
        elif not self._is_urgent:
            return
        self._is_urgent = False
        self._woken.set()

    def hurry(self) -> None:
        """Write once the engine's step has ended."""
        self._is_urgent = True

    def wake(self) -> None:
        """Write now."""
        self._woken.set()

    def cancel(self, marks: set[str]) -> None:
        """Stop the jobs here that carry any of these marks."""
        for attempt in self.attempts:
            if marks.intersection(attempt.marks):
                attempt.stop("cancelled")
        self.wake()

    def hand_over(self) -> None:
        """Leave every job, now and from now on, to other workers."""
        with self._lock:
            self.leaving = True
        for attempt in self.attempts:
            attempt.leave()
        self.wake()

    def run(self, ended: threading.Event) -> None:
        """Write until `ended`."""
        while not ended.is_set():
            oldest = next(iter(self._written_at.values()), time.monotonic())
            self._woken.wait(oldest + _POLL_SECONDS - time.monotonic())
            self._woken.clear()
            try:
                self.flush()
            except Unavailable as error:
                log.warning("Cannot write events: %s", error.message)
                time.sleep(1)

    def flush(self) -> None:
        """One round trip."""
        now = time.monotonic()
        attempts = self._choose(now)
        if not attempts:
            return
        writes = [attempt.next_write() for attempt in attempts]
        replies = self._link.run(self._claims.write(writes))
        for attempt, write, (verdict, seq) in zip(attempts, writes, replies, strict=True):
            attempt.wrote(write, verdict, seq)
            if write.events:
                attempt.last_event_at = now
            if verdict in ("cancel", "damaged") and attempt.urgent and not write.ending:
                self.wake()

    def _choose(self, now: float) -> list[Attempt]:
        """Whom to write for, so that each job has one turn in a period. They go to the back."""
        for attempt in self.attempts:
            self._written_at.setdefault(attempt, now)
        live = {attempt for attempt in self.attempts if attempt.fate is None}
        period = self._interval * min(_MOST_INTERVALS, 1 + (len(live) - 1) / _JOBS_PER_INTERVAL)
        earned, self._earned = self._earned, 0.0
        share = len(live) if earned >= period else math.ceil(len(live) * earned / period)
        overdue = now - _POLL_SECONDS + self._interval
        chosen: list[Attempt] = []
        waiting = {}
        for attempt, written_at in self._written_at.items():
            if attempt not in live:
                continue
            has_turn = len(chosen) < share and attempt.last_event_at + period <= now
            if has_turn or written_at <= overdue or attempt.urgent:
                chosen.append(attempt)
            else:
                waiting[attempt] = written_at
        self._written_at = waiting | dict.fromkeys(chosen, now)
        return chosen
