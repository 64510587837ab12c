"""A worker's life apart from Celery. It puts the parts together, starts them and stops them."""

import itertools
import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from lmworker.journal.claims import Claims
from lmworker.journal.jobs import Jobs
from lmworker.journal.outages import Outages
from lmworker.protocol.reports import State
from lmworker.runtime.engines.remote.base import EngineLost
from lmworker.runtime.runtime import Runtime
from lmworker.settings import Settings
from lmworker.tasks.batches import drive_batches
from lmworker.tasks.jobs import JobRunner
from lmworker.tasks.trials import Trials
from lmworker.tasks.writer import Writer
from lmworker.transport.connection import Connection
from lmworker.transport.steps import ping
from lmworker.worker.heartbeat import Heartbeat
from lmworker.worker.loading import Load, take_gpus
from lmworker.worker.pausing import Pausing
from lmworker.worker.queue_consumer import Handler, QueueConsumer, WorkerContext
from lmworker.worker.reporter import Condition, Reporter
from lmworker.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

_TEXT_TASKS_AT_ONCE = 8
"""Small ones. `large_calls.py` counts the others."""
_HAND_OVER_SECONDS = 5


class Service:
    """Call `load`, then `open`, then `drain`."""

    # These exist once `load` has made them.
    reporter: Reporter
    runtime: Runtime
    writer: Writer
    generate: JobRunner

    def __init__(self, settings: Settings, load: Load) -> None:
        self.settings = settings
        self.connection = Connection(settings.redis_url, settings.key_prefix, patience=math.inf)
        self.jobs = Jobs(settings)
        self.consumers: list[QueueConsumer] = []
        """The first takes jobs, and the rest text tasks."""
        self.threads: list[threading.Thread] = []
        self.stopping = threading.Event()
        """Set this to ask for a drain."""
        self.hurried = False
        """The drain should skip what is left of the grace period."""
        self.exit_code = os.EX_OK

        self._load = load
        self._id = uuid.uuid4().hex[:16]
        self._tag_numbers = itertools.count()
        self._outages = Outages()
        self._watchdog = Watchdog(settings.step_timeout)
        self._gpu_claims = ExitStack()
        self._state_before_opening: State | None = "loading"
        self._ended = threading.Event()
        self._webhook_thread: threading.Thread | None = None

    def condition(self) -> Condition:
        """How the worker stands, and what is wrong if anything is."""
        if self._state_before_opening:
            return Condition(self._state_before_opening)
        if self._watchdog.is_stuck:
            return Condition("stuck")
        if cause := self._why_blocked():
            return Condition("blocked", f"cannot write its jobs' events: {cause}")
        if self.stopping.is_set():
            return Condition("draining")
        if self.consumers[0].paused:
            return Condition("paused")
        if self.consumers[0].waits_for_room:
            return Condition("ready", "takes no job, because Redis is out of memory")
        return Condition("ready")

    def load(self, name: str) -> None:
        """Reach Redis and load the model. Raises `Unavailable` or `ConfigError`."""
        self.reporter = Reporter(self.settings, name, self.condition)
        self.connection.run(ping())
        self.reporter.report_now()
        self._spawn("reporter", self.reporter.keep_posting)
        self._spawn("health", self.reporter.keep_writing)
        if self.settings.claims_dir or self.settings.gpus_per_worker > 1:
            self.settings = take_gpus(self.settings, self._gpu_claims, self._stand_by)
            self.reporter.device = self.settings.device
            self._state_before_opening = "loading"
        loaded: Future[None] = Future()
        self._engine_thread = self._spawn("engine", self._load_and_run, name, loaded)
        loaded.result()

    def open(self, handle: Handler) -> None:
        """Start to take tasks. Celery calls this again after each reconnection."""
        if self._state_before_opening is None:
            return
        self._state_before_opening = None
        heartbeat = Heartbeat(
            connection=self._impatient_connection(),
            settings=self.settings,
            worker_id=self._id,
            fingerprint=self.runtime.model.fingerprint,
            consumers=self.consumers,
            writer=self.writer,
            outages=self._outages,
        )
        heartbeat.start()
        self._spawn("heartbeat", heartbeat.run, self._ended)
        self._spawn("writer", self.writer.run, self._ended)
        self._spawn("watchdog", self._watchdog.run, self.runtime, self._ended, self._fail)
        self._spawn("batches", drive_batches, self.settings, self._ended)
        if self.settings.webhook_hosts:
            from lmworker.tasks.webhooks import WebhookSender

            sender = WebhookSender(self.settings)
            self._webhook_thread = self._spawn("webhooks", sender.run, self._ended)
        for consumer in self.consumers:
            self._spawn(consumer.queue.name, consumer.run, handle)
        self.reporter.report_now()

    def drain(self) -> bool:
        """Finish what fits in the grace period, and hand the rest over. False if stuck."""
        for consumer in self.consumers:
            consumer.close()
        if running := len(self.writer.attempts):
            log.info("Stopping, with %d jobs to finish or hand over", running)
        deadline = time.monotonic() + self.settings.grace
        while not self.hurried and time.monotonic() < deadline:
            if all(consumer.wait_until_empty(0.05) for consumer in self.consumers):
                break
        self.writer.hand_over_for_good()
        self.runtime.engine.stop()
        if not all(consumer.wait_until_empty(_HAND_OVER_SECONDS) for consumer in self.consumers):
            log.warning("Could not hand every job over; other workers take them once this has gone")
        self._engine_thread.join(1 if self.exit_code else _HAND_OVER_SECONDS)
        self._ended.set()
        self.reporter.close()
        if self._webhook_thread:  # it announces the jobs that have ended during the drain
            self._webhook_thread.join(_HAND_OVER_SECONDS)
        return not self._engine_thread.is_alive()

    def _load_and_run(self, name: str, loaded: Future[None]) -> None:
        # One thread does both, because each thread that calls torch gets its own OpenMP pool.
        try:
            self.runtime = self._load(self.settings)
        except Exception as error:
            loaded.set_exception(error)
            return
        self._assemble(name)
        loaded.set_result(None)
        self.runtime.engine.run(self._on_step)

    def _assemble(self, name: str) -> None:
        """Make the parts that need the model."""
        settings = self.settings
        runtime = self.runtime
        claims = Claims(settings, name, runtime.model.fingerprint)
        self.writer = Writer(self._impatient_connection(), claims, settings.chunk_interval)
        self.generate = JobRunner(
            runtime, self.connection, claims, self.writer, self._outages, settings
        )
        trials = Trials(self.connection, settings, runtime.model.fingerprint, self.writer)
        context = WorkerContext(
            settings=settings,
            connection=self.connection,
            trials=trials,
            pausing=Pausing(settings, self.writer, trials),
            outages=self._outages,
            new_tag=self._new_tag,
            is_engine_full=lambda: runtime.engine.saturated,
            has_failed=lambda: self.exit_code != os.EX_OK,
            low_priority_slots=runtime.low_priority_slots,
            tags_of_short_jobs=lambda: {
                each.owner for each in self.writer.attempts if each.is_short
            },
        )
        queue = self.jobs.queue
        self.consumers = [
            QueueConsumer(queue, runtime.engine.capacity, context, lambda: not self._why_blocked()),
            QueueConsumer(queue.text_queue, _TEXT_TASKS_AT_ONCE, context, lambda: True),
        ]
        self.reporter.attach(runtime, self.generate, self.consumers[0])

    def _impatient_connection(self) -> Connection:
        """One that gives up on a silent connection well within a lease, and does not retry."""
        settings = self.settings
        silence = min(max(1, settings.lease / 2), 10)
        return Connection(settings.redis_url, settings.key_prefix, patience=0, silence=silence)

    def _new_tag(self) -> str:
        """A worker's tags sort in the order in which it took their messages."""
        return f"{self._id}.{next(self._tag_numbers):012d}"

    def _why_blocked(self) -> str | None:
        obstacle = self.writer.obstacle
        if obstacle and time.monotonic() - obstacle.since >= self.settings.lease:
            return obstacle.cause
        return None

    def _stand_by(self) -> None:
        self._state_before_opening = "standby"

    def _on_step(self) -> None:
        self._watchdog.on_step()
        self.writer.on_step()

    def _fail(self) -> None:
        self.exit_code = os.EX_SOFTWARE
        self.hurried = True
        self.stopping.set()

    def _spawn(self, name: str, work: Callable[..., None], *args: Any) -> threading.Thread:
        """Start a thread whose failure stops the worker."""

        def guarded() -> None:
            try:
                work(*args)
            except EngineLost as lost:
                log.critical("The worker hands its jobs back and stops, as %s", lost)
                self._fail()
            except Exception:
                log.critical("The %s thread has failed, so the worker stops", name, exc_info=True)
                self._fail()

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        self.threads.append(thread)
        return thread
