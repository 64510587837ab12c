"""Says how a worker stands: in Redis for the fleet, and in a file for a health check."""

import functools
import logging
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lmworker import gpus, health
from lmworker.errors import ConfigError, Unavailable
from lmworker.journal import census
from lmworker.journal.link import Link
from lmworker.reports import WorkerReport

if TYPE_CHECKING:
    from lmworker.worker.service import Service

log = logging.getLogger(__name__)

_RATE_REPORTS = 5
_LOADING_SECONDS = 30
"""A load can keep the GIL for a long time, so a report from then is believed for this long."""


class Reporter:
    """Its two loops each have a thread, as an absent Redis can hold the first up."""

    def __init__(self, service: "Service", name: str) -> None:
        settings = service.settings
        self._service, self._name, self._id = service, name, uuid.uuid4().hex
        self._link = Link(settings.redis_url, settings.key_prefix, patience=0)
        self._file = settings.health_file and settings.health_file.expanduser()
        self._period, self._born = min(1, settings.lease / 3), time.monotonic()
        self._tokens = deque([(self._born, 0)], _RATE_REPORTS)
        self._closed = threading.Event()
        self._posting, self._writing = threading.Lock(), threading.Lock()

    def describe(self) -> WorkerReport:
        """The worker as it is now."""
        service, settings = self._service, self._service.settings
        facts: dict[str, Any] = {"model": settings.model, "device": settings.device}
        if service.lanes:
            model, (counters, histograms) = service.runtime.model, service.generate.meter.read()
            since, tokens = self._tokens[0]
            rate = (counters["generation_tokens"] - tokens) / (time.monotonic() - since)
            facts |= {"fingerprint": model.fingerprint, "engine": model.engine}
            facts |= {"device": model.device, "gpus": self._gpus, "tokens_per_second": rate}
            facts |= {"running": len(service.generate.writer.attempts)}
            facts |= {"capacity": service.lanes[0].limit, "counters": counters}
            facts |= {"kv_usage": service.runtime.engine.kv_usage, "histograms": histograms}
        return WorkerReport(
            name=self._name,
            queue=settings.queue,
            state=service.state,
            uptime_seconds=time.monotonic() - self._born,
            **facts,
        )

    def post(self) -> None:
        """Report to Redis once. The heartbeat says so if Redis is away."""
        with self._posting, suppress(Unavailable):
            if not self._closed.is_set():
                report = self.describe()
                self._link.run(census.report(self._id, report, self._believed(report.state)))

    def write(self) -> None:
        """Report to the health file once."""
        with self._writing:
            if self._file and not self._closed.is_set():
                state = self._service.state
                try:
                    health.write(self._file, state, 3 * self._believed(state))
                except OSError as error:
                    raise ConfigError(
                        f"health_file: cannot write {self._file}: {error.strerror}"
                    ) from None

    def keep_posting(self) -> None:
        """Until `close`."""
        while not self._closed.wait(self._period):
            self.post()
            if self._service.lanes:
                count = self._service.generate.meter.read()[0]["generation_tokens"]
                self._tokens.append((time.monotonic(), count))

    def keep_writing(self) -> None:
        """Until `close`. A full disk is no reason to drop jobs."""
        while self._file and not self._closed.wait(self._period):
            try:
                self.write()
            except ConfigError as error:
                log.warning("%s", error.message)
                self._closed.wait(self._service.settings.lease)

    def close(self) -> None:
        """Leave no report behind, unless Redis would delay the exit."""
        self._closed.set()
        with self._writing, suppress(OSError):
            if self._file:
                self._file.unlink()
        leaving = threading.Thread(target=self._sign_off, daemon=True)
        leaving.start()
        leaving.join(1)

    def _sign_off(self) -> None:
        with self._posting, suppress(Unavailable):
            self._link.run(census.sign_off(self._id, self._service.settings.queue))
        self._link.close()

    def _believed(self, state: str) -> float:
        return _LOADING_SECONDS if state == "loading" else self._service.settings.lease

    @functools.cached_property
    def _gpus(self) -> list[str]:
        device = self._service.runtime.model.device
        with suppress(ConfigError):  # CUDA can work where nvidia-smi is missing
            return [gpu.uuid for gpu in gpus.for_device(device)] if "cuda" in device else []
        return []
