"""Takes messages from one queue, as many as there is room for, and gives each a thread."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from lmworker.errors import Error, InvalidRequest, TooLarge, Unavailable, WorkerLost
from lmworker.host.logs import current_job
from lmworker.journal import calls
from lmworker.journal.jobs import Jobs
from lmworker.journal.outages import Outages
from lmworker.journal.queue import Delay, Pausable, Queue, Taken, Terms
from lmworker.journal.strays import Strays
from lmworker.protocol.encodings import BULK_PRIORITY
from lmworker.protocol.task_table import NEED_THE_ENGINE, TEXT_TASKS
from lmworker.settings import Settings
from lmworker.tasks.trials import NotHere, Trials
from lmworker.transport.connection import Connection, RedisFull
from lmworker.transport.steps import Op, milliseconds
from lmworker.worker.delivery import Delivery, current_delivery, is_job_id, most_message_bytes
from lmworker.worker.large_calls import LARGE_MESSAGE_BYTES, LargeCalls
from lmworker.worker.pausing import Pausing

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
"""A stock client's messages of priority 3 to 9 wake nobody. They are looked for this often."""
_SWEEP_SECONDS = 0.5
_SWEEP_AGAIN_SECONDS = 60
_ROOM_SECONDS = 0.05
_FULL_SECONDS = 0.1
"""How often a worker with no free slot asks whether one of its jobs should make way."""
_CHOOSY_SECONDS = 0.01
_OFFER_SECONDS = 0.003
_LOWEST = 9
_YIELD_SECONDS = 0.004
"""How long a nearly full worker hangs back, so that an emptier one gets the next job."""
_TRIES_TO_FAIL = 3
"""A message that loses this many more workers while they try to fail it is dropped unread."""

Handler = Callable[[Delivery], None]


@dataclass(frozen=True)
class WorkerContext:
    """What the consumers of one worker share."""

    settings: Settings
    connection: Connection
    trials: Trials
    pausing: Pausing
    outages: Outages
    new_tag: Callable[[], str]
    is_engine_full: Callable[[], bool]
    has_failed: Callable[[], bool]
    """Whether the worker is stopping for a fault, which counts against what it gives back."""
    low_priority_slots: int | None = None
    tags_of_short_jobs: Callable[[], set[str]] = set


class QueueConsumer:
    """A message's thread lives until its task has returned."""

    def __init__(
        self, queue: Queue, limit: int, worker: WorkerContext, may_take: Callable[[], bool]
    ) -> None:
        self.queue = queue
        self.limit = limit
        self.paused = False
        self.waits_for_room = False
        """Messages are waiting, and Redis is too full for their answers."""
        self._worker = worker
        self._connection = worker.connection
        self._settings = worker.settings
        self._may_take = may_take
        self._jobs_queue = Queue(self._settings.queue)
        self._terms = Terms(
            lease=milliseconds(self._settings.lease),
            most_bytes=most_message_bytes(self._settings),
            max_solo_losses=self._settings.max_solo_losses,
            retention=Jobs(self._settings).retention(),
            affinity_wait=round(1000 * self._settings.affinity_wait * self._settings.prefix_cache),
        )
        self._strays = Strays(queue, self._settings)
        self._large_calls = LargeCalls()
        self._next_scan = 0.0
        self._next_sweep = 0.0
        self._closed = False
        self._held: dict[str, Taken | None] = {}
        """By tag. A tag has no message while one is being taken."""
        self._making_way: set[str] = set()
        """The tags of the jobs that are being paused."""
        self._changed = threading.Condition()

    @property
    def tags(self) -> list[str]:
        """The messages that it holds, in the order in which it took them."""
        with self._changed:
            return list(self._held)

    @property
    def low_priority_limit(self) -> int | None:
        """How many bulk jobs it holds at most, if that is less than `limit`."""
        most = self._worker.low_priority_slots
        return most and max(1, min(most, self.limit // 2))

    @property
    def is_open(self) -> bool:
        """Whether it takes messages when it has room."""
        return not (self.paused or self._closed)

    def run(self, handle: Handler) -> None:
        """Take messages until closed."""
        while not self._closed:
            if time.monotonic() >= self._next_sweep:
                self._sweep()
            try:
                self._take_next(handle)
            except Unavailable as error:
                log.warning("Cannot take tasks from %s: %s", self.queue.name, error.message)
                time.sleep(1)

    def close(self) -> None:
        """Take nothing more."""
        self._closed = True
        self._large_calls.close()

    def wait_until_empty(self, seconds: float) -> bool:
        """Whether every task returned in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._held, seconds)

    def _sweep(self) -> None:
        """A Redis user who may not run SCAN, say, still gets all that needs no scan."""
        self._next_sweep = time.monotonic() + _SWEEP_SECONDS
        try:
            self._connection.run(self._strays.adopt())
            if time.monotonic() >= self._next_scan:
                self._connection.run(self._strays.scan())
        except Unavailable as error:
            if time.monotonic() >= self._next_scan:
                log.warning("Cannot look for stray tasks of %s: %s", self.queue.name, error.message)
                self._next_scan = time.monotonic() + _SWEEP_AGAIN_SECONDS

    def _take_next(self, handle: Handler) -> None:
        """Take one message, or wait a while for a reason to try again."""
        with self._changed:
            is_stopped = self.paused or self._large_calls.is_full or not self._may_take()
            free_slots = self._free_slots()
            must_wait = is_stopped or (self.queue.is_text and not free_slots)
            if must_wait or self._worker.trials.needs_empty_worker:
                self._changed.wait(_ROOM_SECONDS)
                return
            held = list(filter(None, self._held.values()))
            tag = self._worker.new_tag()
            self._held[tag] = None  # so that the heartbeat renews it from the first
        pausable = [] if free_slots else self._worker.pausing.candidates(held)
        is_choosy = self._has_enough_of_low_priority(held)
        found = self._take(tag, free_slots, pausable, BULK_PRIORITY - 1 if is_choosy else _LOWEST)

        if isinstance(found, Taken):
            self._start(found, handle)
        elif found == "busy":
            return
        elif found == "offered":
            time.sleep(_OFFER_SECONDS)
            return
        elif not free_slots:
            with self._changed:
                self._changed.wait_for(self._free_slots, _FULL_SECONDS)
            return
        elif is_choosy:  # one of its own jobs' ending is as good a reason as a new message
            with self._changed:
                self._changed.wait(_CHOOSY_SECONDS)
            return
        elif found:
            time.sleep(_POLL_SECONDS if found == "full" else _ROOM_SECONDS)
        else:
            self._await_message()
        if self._held and not self.queue.is_text:
            time.sleep(_YIELD_SECONDS * len(self._held) / self.limit)

    def _free_slots(self) -> int:
        if not self.queue.is_text and self._worker.is_engine_full():
            return 0
        return max(0, self.limit - len(self._held) + self._large_calls.count)

    def _has_enough_of_low_priority(self, held: list[Taken]) -> bool:
        most = self.low_priority_limit
        if most is None:
            return False
        tags = {taken.tag for taken in held if taken.slot.priority_class >= BULK_PRIORITY}
        if len(tags) < most:
            return False
        # A batch's rows are short jobs, and it takes many of those to fill a step.
        return len(tags) >= self.limit // 2 or len(tags - self._worker.tags_of_short_jobs()) >= most

    def _take(
        self, tag: str, free_slots: int, pausable: list[Pausable], lowest_class: int
    ) -> Taken | Delay | None:
        found = None
        try:
            taking = self.queue.take(tag, self._terms, free_slots, pausable, lowest_class)
            found = self._connection.run(taking)
        finally:
            if not isinstance(found, Taken):
                self._forget_tag(tag)
        if found == "full" and not self.waits_for_room:
            log.warning("Redis is out of memory, so the jobs of %s wait for room", self.queue.name)
        self.waits_for_room = found == "full"
        return found

    def _start(self, taken: Taken, handle: Handler) -> None:
        makes_way = taken.slot.pauses
        with self._changed:
            self._held[taken.tag] = taken
            if makes_way in self._held:
                self._making_way.add(makes_way)
        if makes_way:
            self._worker.pausing.pause(makes_way)
        self._worker.trials.enrol(taken)
        threading.Thread(target=self._serve, args=(taken, handle), daemon=True).start()

    def _await_message(self) -> None:
        try:
            self._connection.run(self.queue.await_message(_POLL_SECONDS))
        except RedisFull:  # it refuses BLMOVE, even on an empty list
            time.sleep(_POLL_SECONDS)

    def _serve(self, taken: Taken, handle: Handler) -> None:
        taken_at = time.monotonic()
        try:
            try:
                with self._worker.trials.running(taken), self._after_large_calls(taken):
                    retry_in, queue = self._dispatch(taken, handle)
            except NotHere as elsewhere:
                retry_in = elsewhere.retry_in
                queue = self.queue
            was_cut_off = self._worker.outages.cut_off_at > taken_at
            self._connection.run(self._let_go(taken, retry_in, queue, was_cut_off))
        except Unavailable as error:
            log.warning("A message will be delivered again: %s", error.message)
        finally:
            self._forget_tag(taken.tag)

    def _after_large_calls(self, taken: Taken) -> AbstractContextManager[None]:
        """A job cannot wait in that line, because it keeps its thread until its answer ends."""
        if self.queue == self._jobs_queue:
            return nullcontext()
        return self._large_calls.in_order(taken)

    def _let_go(
        self, taken: Taken, retry_in: float | None, queue: Queue, was_cut_off: bool
    ) -> Op[None]:
        if retry_in is None:
            return taken.acknowledge(was_cut_off=was_cut_off)
        if retry_in > 0:
            return taken.put_off(retry_in, was_cut_off=was_cut_off)
        if taken.tag in self._making_way and not self._closed:
            return taken.pause(self._settings.max_pause, was_cut_off=was_cut_off)
        return taken.give_back(queue, is_loss=self._worker.has_failed(), was_cut_off=was_cut_off)

    def _dispatch(self, taken: Taken, handle: Handler) -> tuple[float | None, Queue]:
        """Run a message. Returns when it should come again, if at all, and on which queue."""
        try:
            delivery = self._read(taken)
        except InvalidRequest as error:
            log.warning("Dropped a message from %s: %s", self.queue.name, error.message)
            return None, self.queue
        queue = self._queue_to_run_on(delivery, taken)
        if queue != self.queue:
            return 0, queue
        if self._closed:
            return 0, self.queue
        if delivery.eta and delivery.eta > taken.now:
            return (delivery.eta - taken.now) / 1000, self.queue
        current_delivery.set(delivery)
        current_job.set(delivery.task_id if is_job_id(delivery.task_id) else None)
        try:
            handle(delivery)
        except Exception:
            log.exception("Celery could not handle task %r", delivery.task_id)
        return delivery.retry_in, self.queue

    def _queue_to_run_on(self, delivery: Delivery, taken: Taken) -> Queue:
        """A stock client may send any task to either queue."""
        if delivery.task in NEED_THE_ENGINE and taken.reason_not_to_run != "refused":
            return self._jobs_queue
        is_text_task = any(delivery.task == task.celery_name for task in TEXT_TASKS)
        if is_text_task and len(taken.text) >= LARGE_MESSAGE_BYTES and not delivery.refusal:
            return self._jobs_queue.text_queue  # where large calls run one at a time
        return self.queue

    def _read(self, taken: Taken) -> Delivery:
        losses = taken.losses
        if losses and losses.failed_trials >= self._settings.max_solo_losses + _TRIES_TO_FAIL:
            raise InvalidRequest(f"it has lost its worker {losses.total} times")
        delivery = Delivery(taken.text, taken.tag, taken.now, self._settings)
        delivery.is_urgent = taken.slot.is_urgent
        delivery.refusal = self._refusal(taken) or delivery.refusal
        return delivery

    def _refusal(self, taken: Taken) -> Error | None:
        """The error for a message that Redis has said must not run."""
        if taken.reason_not_to_run == "too_large":
            limit = self._settings.max_request_bytes
            return TooLarge(f"the request is larger than {limit} bytes (max_request_bytes)")
        if taken.reason_not_to_run == "cancelled":
            return calls.cancelled()
        if taken.reason_not_to_run == "worker_lost" and taken.losses:
            return WorkerLost(
                f"the job lost its worker {taken.losses.total} times, "
                f"{taken.losses.failed_trials} of them while it was on trial (max_solo_losses)"
            )
        return None

    def _forget_tag(self, tag: str) -> None:
        with self._changed:
            del self._held[tag]
            self._making_way.discard(tag)
            self._changed.notify_all()
