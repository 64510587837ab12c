"""A worker's life apart from Celery: one load, its threads, and its ways of stopping."""

import gc
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from lmworker.errors import ConfigError
from lmworker.journal.jobs import Jobs
from lmworker.journal.link import Link
from lmworker.journal.steps import ping
from lmworker.runtime.engines.remote.base import EngineLost
from lmworker.runtime.runtime import Runtime
from lmworker.settings import Settings
from lmworker.tasks.generate import GenerateTask
from lmworker.tasks.prefill import PrefillTask
from lmworker.worker.delivery import Delivery
from lmworker.worker.heartbeat import beat
from lmworker.worker.lane import Lane

log = logging.getLogger(__name__)

Load = Callable[[Settings], Runtime]

_TEXT_TASKS_AT_ONCE = 8
_HAND_OVER_SECONDS = 5
_TICK_SECONDS = 0.25


def load_model(settings: Settings) -> Runtime:
    """The real load. torch is imported only now, and only in a worker."""
    try:
        from lmworker.runtime.loading import load

        runtime = load(settings)
    except ModuleNotFoundError as error:
        raise ConfigError(f"a worker needs {error.name}: pip install 'lmworker[worker]'") from None
    gc.freeze()  # or each full collection would walk torch and transformers, and stall every job
    return runtime


class Service:
    """`load`, then `open`, then `drain`."""

    runtime: Runtime
    generate: GenerateTask
    prefill: PrefillTask

    def __init__(self, settings: Settings, load: Load) -> None:
        self.settings, self._load = settings, load
        self.link = Link(settings.redis_url, settings.key_prefix, patience=math.inf)
        self.jobs = Jobs(settings)
        self.lanes: list[Lane] = []
        self.stopping = threading.Event()
        """Set this to ask for a drain."""
        self.hurried = False
        """The drain should skip what is left of the grace period."""
        self.exit_code = os.EX_OK
        self._steps = 0
        self._opened = False

    def load(self, name: str) -> None:
        """Reach Redis and load the model, or raise."""
        self.link.run(ping())
        loaded: Future[None] = Future()
        self._engine = self._spawn("engine", self._load_and_run, name, loaded)
        loaded.result()

    def open(self, handle: Callable[[Delivery], None]) -> None:
        """Start to take tasks. Celery calls this again after each reconnection."""
        if self._opened:
            return
        self._opened = True
        impatient = Link(self.settings.redis_url, self.settings.key_prefix, patience=0)
        self._spawn("heartbeat", beat, impatient, self.lanes, self.generate, self.settings.lease)
        self._spawn("writer", self.generate.writer.run)
        self._spawn("watchdog", self._watch)
        for lane in self.lanes:
            self._spawn(lane.queue.name, lane.run, handle)

    def drain(self) -> bool:
        """Finish what fits in the grace period, and hand the rest over. False if stuck."""
        for lane in self.lanes:
            lane.close()
        if running := len(self.generate.writer.attempts):
            log.info("Stopping, with %d jobs to finish or hand over", running)
        deadline = time.monotonic() + self.settings.grace
        while not self.hurried and time.monotonic() < deadline:
            if all(lane.wait_until_empty(0.05) for lane in self.lanes):
                break
        self.generate.writer.hand_over()
        self.runtime.engine.stop()
        if not all(lane.wait_until_empty(_HAND_OVER_SECONDS) for lane in self.lanes):
            log.warning("Could not hand every job over; they move on when their leases lapse")
        self._engine.join(1 if self.exit_code else _HAND_OVER_SECONDS)
        return not self._engine.is_alive()

    def _load_and_run(self, name: str, loaded: Future[None]) -> None:
        # One thread does both, because each thread that calls torch gets its own OpenMP team.
        try:
            self.runtime = self._load(self.settings)
        except Exception as error:
            loaded.set_exception(error)
            return
        engine, queue = self.runtime.engine, self.jobs.queue
        task = self.generate = GenerateTask(self.runtime, self.link, self.settings, name)
        self.prefill = PrefillTask(self.runtime, self.link, self.settings, task)

        def has_room() -> bool:
            return not engine.saturated and not task.turns.suspects

        self.lanes = [
            Lane(queue, engine.capacity, self.link, self.settings, has_room),
            Lane(queue.text_lane, _TEXT_TASKS_AT_ONCE, self.link, self.settings, lambda: True),
        ]
        loaded.set_result(None)
        engine.run(self._on_step)

    def _on_step(self) -> None:
        self._steps += 1
        self.generate.writer.on_step()

    def _watch(self) -> None:
        """Counts its own ticks, not the clock, so that a frozen process is not a stuck engine."""
        seen, ticks = self._steps, 0
        while ticks * _TICK_SECONDS < self.settings.step_timeout:
            time.sleep(_TICK_SECONDS)
            ticks = ticks + 1 if self._steps == seen and self.runtime.engine.busy else 0
            seen = self._steps
        log.critical(
            "An engine step has taken over %g s (step_timeout)", self.settings.step_timeout
        )
        self._fail()

    def _fail(self) -> None:
        self.exit_code, self.hurried, self.generate.failing = os.EX_SOFTWARE, True, True
        self.stopping.set()

    def _spawn(self, name: str, work: Callable[..., None], *args: Any) -> threading.Thread:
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
        return thread
