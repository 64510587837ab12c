"""The one thread that writes for all of a worker's jobs, in one round trip a step."""

import logging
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
    """Tokens that come close together share a chunk, and the more so the more jobs there are."""

    def __init__(self, link: Link, claims: Claims, chunk_interval: float) -> None:
        self._link, self._claims, self._interval = link, claims, chunk_interval
        self.attempts: tuple[Attempt, ...] = ()
        self.leaving = False
        self._due = 0.0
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
        if time.monotonic() >= self._due or any(attempt.urgent for attempt in self.attempts):
            self._woken.set()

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
            self._woken.wait(_POLL_SECONDS)
            self._woken.clear()
            try:
                self.flush()
            except Unavailable as error:
                log.warning("Cannot write events: %s", error.message)
                time.sleep(1)

    def flush(self) -> None:
        """One round trip."""
        attempts = [attempt for attempt in self.attempts if attempt.fate is None]
        if not attempts:
            return
        writes = [attempt.next_write() for attempt in attempts]
        if chunks := sum(len(write.events) for write in writes):
            intervals = min(_MOST_INTERVALS, 1 + (chunks - 1) / _JOBS_PER_INTERVAL)
            self._due = time.monotonic() + intervals * self._interval
        replies = self._link.run(self._claims.write(writes))
        for attempt, write, (verdict, seq) in zip(attempts, writes, replies, strict=True):
            attempt.wrote(write, verdict, seq)
            if verdict in ("cancel", "damaged") and attempt.urgent:
                self.wake()
