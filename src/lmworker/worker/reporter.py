"""Says how a worker stands: in Redis for the fleet, in a health file, and in the log."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from lmworker.errors import ConfigError, Unavailable
from lmworker.host import gpus, health
from lmworker.journal import worker_registry
from lmworker.protocol.demand import Pace
from lmworker.protocol.reports import State, WorkerReport
from lmworker.runtime.runtime import Runtime
from lmworker.settings import Settings
from lmworker.tasks.jobs import JobRunner
from lmworker.transport.connection import Connection
from lmworker.worker.queue_consumer import QueueConsumer

log = logging.getLogger(__name__)

_REPORTS_IN_A_RATE = 5
_LOADING_SECONDS = 30
"""A load can keep the GIL for a long time, so a report from then is believed for this long."""


class Condition(NamedTuple):
    """A worker's state, and anything that an operator should see to."""

    state: State
    problem: str | None = None


class _Serving(NamedTuple):
    """The parts that exist once the model has loaded."""

    runtime: Runtime
    generate: JobRunner
    consumer: QueueConsumer
    gpu_ids: tuple[str, ...]


class Reporter:
    """`keep_posting` and `keep_writing` each need a thread, as Redis can hold the first up."""

    def __init__(self, settings: Settings, name: str, condition: Callable[[], Condition]) -> None:
        self.device = settings.device
        """The device to report until the model has loaded."""
        self._settings = settings
        self._name = name
        self._condition = condition
        self._id = uuid.uuid4().hex
        self._connection = Connection(settings.redis_url, settings.key_prefix, patience=0)
        self._health_file = settings.health_file and settings.health_file.expanduser()
        self._period = min(1, settings.lease / 3)
        self._started_at = time.monotonic()
        self._serving: _Serving | None = None
        self._token_counts = deque([(self._started_at, 0)], _REPORTS_IN_A_RATE)
        self._was_blocked = False
        self._closed = threading.Event()
        self._file_lock = threading.Lock()

    def attach(self, runtime: Runtime, generate: JobRunner, consumer: QueueConsumer) -> None:
        """From now on, report on the model and its jobs too."""
        self._serving = _Serving(runtime, generate, consumer, _gpu_ids(runtime.model.device))

    def describe(self) -> WorkerReport:
        """The worker as it is now."""
        condition = self._condition()
        report = WorkerReport(
            name=self._name,
            queue=self._settings.queue,
            state=condition.state,
            problem=condition.problem,
            model=self._settings.model,
            model_name=self._settings.model_name,
            device=self.device,
            uptime_seconds=time.monotonic() - self._started_at,
            webhook_hosts=self._settings.webhook_hosts,
        )
        if self._serving is None:
            return report
        runtime, generate, consumer, gpu_ids = self._serving
        counters, histograms = generate.metrics.read()
        since, tokens_then = self._token_counts[0]
        tokens = generate.metrics.generation_tokens.value - tokens_then
        return report.model_copy(
            update={
                "fingerprint": runtime.model.fingerprint,
                "engine": runtime.model.engine,
                "device": runtime.model.device,
                "gpus": gpu_ids,
                "adapters": runtime.adapters.listing() if runtime.adapters else {},
                "running": len(generate.writer.attempts),
                "capacity": consumer.limit,
                "kv_usage": runtime.engine.kv_usage,
                "tokens_per_second": tokens / (time.monotonic() - since),
                "counters": counters,
                "histograms": histograms,
            }
        )

    def report_now(self) -> None:
        """Report a change of state without waiting for the next period."""
        self._write_health_file()
        self._post()

    def keep_posting(self) -> None:
        """Report to Redis until `close`."""
        while not self._closed.wait(self._period):
            self._post()
            if self._serving:
                tokens = self._serving.generate.metrics.generation_tokens.value
                self._token_counts.append((time.monotonic(), tokens))

    def keep_writing(self) -> None:
        """Report to the log and the health file until `close`."""
        next_complaint = 0.0
        while not self._closed.wait(self._period):
            self._log_change()
            try:
                self._write_health_file()
            except ConfigError as error:  # a full disk is no reason to drop jobs
                if time.monotonic() >= next_complaint:
                    log.warning("%s", error.message)
                    next_complaint = time.monotonic() + self._settings.lease

    def close(self) -> None:
        """Leave no report behind, unless Redis would delay the exit."""
        self._closed.set()
        with self._file_lock, suppress(OSError):
            if self._health_file:
                self._health_file.unlink()
        leaving = threading.Thread(target=self._sign_off, daemon=True)
        leaving.start()
        leaving.join(1)

    def _post(self) -> None:
        """The heartbeat says so if Redis is away."""
        if self._closed.is_set():
            return
        report = self.describe()
        with suppress(Unavailable):
            self._connection.run(
                worker_registry.report(
                    self._id, report, self._believed_for(report.state), self._pace()
                )
            )
        if self._closed.is_set():
            self._sign_off()  # this report may have overtaken the sign-off

    def _pace(self) -> Pace | None:
        if self._serving is None:
            return None
        consumer = self._serving.consumer
        return Pace(
            capacity=consumer.limit,
            low_priority_capacity=consumer.low_priority_limit,
            target_wait=self._settings.target_wait,
        )

    def _sign_off(self) -> None:
        with suppress(Unavailable):
            self._connection.run(worker_registry.sign_off(self._id, self._settings.queue))
        self._connection.close()

    def _write_health_file(self) -> None:
        with self._file_lock:
            if not self._health_file or self._closed.is_set():
                return
            state = self._condition().state
            try:
                health.write(self._health_file, state, 3 * self._believed_for(state))
            except OSError as error:
                raise ConfigError(
                    f"cannot write {self._health_file}: {error.strerror}", field="health_file"
                ) from None

    def _log_change(self) -> None:
        condition = self._condition()
        is_blocked = condition.state == "blocked"
        if is_blocked and not self._was_blocked:
            log.error("The worker is blocked: it %s", condition.problem)
        elif self._was_blocked and not is_blocked:
            log.warning("The worker is no longer blocked")
        self._was_blocked = is_blocked

    def _believed_for(self, state: str) -> float:
        return _LOADING_SECONDS if state == "loading" else self._settings.lease


def _gpu_ids(device: str) -> tuple[str, ...]:
    if "cuda" not in device:
        return ()
    try:
        return tuple(gpu.uuid for gpu in gpus.for_device(device))
    except ConfigError:  # CUDA can work where nvidia-smi is missing
        return ()
