"""Takes messages from one queue, as many as there is room for, and keeps them from lapsing."""

import logging
import threading
import time
import uuid
from collections.abc import Callable

from lmworker.errors import InvalidRequest, Unavailable
from lmworker.journal.link import Link
from lmworker.journal.message import NEED_THE_ENGINE
from lmworker.journal.queue import Queue
from lmworker.journal.strays import Strays
from lmworker.logs import current_job
from lmworker.settings import Settings
from lmworker.worker.delivery import Delivery, current_delivery, is_job_id

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
"""A message of priority 0 to 2 wakes the lane. The others are looked for this often."""
_SWEEP_SECONDS = 0.5
_SWEEP_AGAIN_SECONDS = 60
_ROOM_SECONDS = 0.05
_YIELD_SECONDS = 0.004
"""How long a nearly full worker hangs back, so that an emptier one gets the next job."""


class Lane:
    """Each message gets a thread, which lives until its task has returned."""

    def __init__(
        self, queue: Queue, limit: int, link: Link, settings: Settings, may_take: Callable[[], bool]
    ) -> None:
        self.queue, self.limit = queue, limit
        self.paused = False
        self._link, self._settings, self._may_take = link, settings, may_take
        self._jobs_queue = Queue(settings.queue)
        self._strays = Strays(queue, settings)
        self._next_scan = 0.0
        self._next_sweep = 0.0
        self._closed = False
        self._tags: list[str] = []
        self._changed = threading.Condition()

    @property
    def tags(self) -> list[str]:
        """The messages that it holds, in the order in which it took them."""
        with self._changed:
            return list(self._tags)

    @property
    def is_open(self) -> bool:
        """Whether it takes messages when it has room."""
        return not (self.paused or self._closed)

    def run(self, handle: Callable[[Delivery], None]) -> None:
        """Take messages until closed."""
        while not self._closed:
            if time.monotonic() >= self._next_sweep:
                self._sweep()
            try:
                if tag := self._reserve():
                    self._take(tag, handle)
            except Unavailable as error:
                log.warning("Cannot take tasks from %s: %s", self.queue.name, error.message)
                time.sleep(1)

    def close(self) -> None:
        """Take nothing more."""
        self._closed = True

    def wait_until_empty(self, seconds: float) -> bool:
        """Whether every task returned in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._tags, seconds)

    def _sweep(self) -> None:
        """A Redis user who may not run SCAN, say, still gets all that needs no scan."""
        self._next_sweep = time.monotonic() + _SWEEP_SECONDS
        try:
            self._link.run(self._strays.adopt())
            if time.monotonic() >= self._next_scan:
                self._link.run(self._strays.scan())
        except Unavailable as error:
            if time.monotonic() >= self._next_scan:
                log.warning("Cannot look for stray tasks of %s: %s", self.queue.name, error.message)
                self._next_scan = time.monotonic() + _SWEEP_AGAIN_SECONDS

    def _reserve(self) -> str | None:
        with self._changed:
            if self.paused or len(self._tags) >= self.limit or not self._may_take():
                self._changed.wait(_ROOM_SECONDS)
                return None
            tag = uuid.uuid4().hex
            self._tags.append(tag)
            return tag

    def _take(self, tag: str, handle: Callable[[Delivery], None]) -> None:
        taken = None
        try:
            taken = self._link.run(self.queue.take(tag, self._settings.lease))
        finally:
            if not taken:
                self._let_go(tag)
        if taken:
            threading.Thread(target=self._serve, args=(tag, *taken, handle), daemon=True).start()
        else:
            self._link.run(self.queue.await_message(_POLL_SECONDS))
        if self._tags and self.queue == self._jobs_queue:
            time.sleep(_YIELD_SECONDS * len(self._tags) / self.limit)

    def _serve(self, tag: str, now: int, text: str, handle: Callable[[Delivery], None]) -> None:
        try:
            retry_in, to = self._dispatch(tag, now, text, handle)
            if retry_in is None:
                self._link.run(self.queue.acknowledge(tag))
            elif retry_in > 0:
                self._link.run(self.queue.put_off(tag, retry_in))
            else:
                self._link.run(self.queue.give_back(tag, to))
        except Unavailable as error:
            log.warning("A message will be delivered again: %s", error.message)
        finally:
            self._let_go(tag)

    def _dispatch(
        self, tag: str, now: int, text: str, handle: Callable[[Delivery], None]
    ) -> tuple[float | None, Queue]:
        """When the message should come again, if at all, and on which queue."""
        try:
            delivery = Delivery(text, tag, now, self._settings)
        except InvalidRequest as error:
            log.warning("Dropped a message from %s: %s", self.queue.name, error.message)
            return None, self.queue
        if delivery.task in NEED_THE_ENGINE and self.queue != self._jobs_queue:
            return 0, self._jobs_queue
        if self._closed:
            return 0, self.queue
        if delivery.eta and delivery.eta > now:
            return (delivery.eta - now) / 1000, self.queue
        current_delivery.set(delivery)
        current_job.set(delivery.task_id if is_job_id(delivery.task_id) else None)
        try:
            handle(delivery)
        except Exception:
            log.exception("Celery could not handle task %r", delivery.task_id)
        return delivery.retry_in, self.queue

    def _let_go(self, tag: str) -> None:
        with self._changed:
            self._tags.remove(tag)
            self._changed.notify_all()
