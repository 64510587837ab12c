"""An outside engine as the runtime's: an event loop on the engine's thread, with a task per job."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import suppress

from lmworker.errors import EngineError, Error
from lmworker.runtime.engines.remote.base import Engine, EngineLost, Offer
from lmworker.runtime.engines.remote.job import RemoteJob
from lmworker.runtime.generation import Generation

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.1
_CHECK_SECONDS = 1
_CHECKS_SKIPPED = 4
"""While tokens come. On a CPU, each call takes time from the server."""


class Driver:
    """`loop` is the one on which the engine started."""

    saturated = False
    is_elastic = False

    def __init__(
        self,
        engine: Engine,
        offer: Offer,
        loop: asyncio.AbstractEventLoop,
        features: dict[str, bool],
    ) -> None:
        self.engine = engine
        self._offer = offer
        self.loop = loop
        self.features = features
        self.capacity = offer.capacity
        self.context_length = offer.context_length
        self.busy = False
        self._stopped = False
        self._is_report_due = False
        self._has_progressed = False
        self._arrivals: asyncio.Queue[Generation | None] = asyncio.Queue()
        self._tasks: dict[asyncio.Task[None], Generation] = {}

    @property
    def kv_usage(self) -> float | None:
        """What the engine last said."""
        return self.engine.kv_usage

    def submit(self, generation: Generation) -> None:
        """Start on a generation."""
        self._post(generation)

    def stop(self) -> None:
        """Abort every request, and end the engine."""
        self._stopped = True
        self._post(None)

    def run(self, on_step: Callable[[], None]) -> None:
        """Serve until stopped, or raise `EngineLost`."""
        self._on_step = on_step
        try:
            self.loop.run_until_complete(self._serve())
        except* EngineLost as lost:
            raise lost.exceptions[0] from None
        finally:
            self.loop.run_until_complete(self.engine.stop())
            self.loop.close()

    def _post(self, arrival: Generation | None) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the job will be handed over
            self.loop.call_soon_threadsafe(self._arrivals.put_nowait, arrival)

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            watch = group.create_task(self._watch())
            while not self._stopped:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SWEEP_SECONDS if self._tasks else None):
                        if generation := await self._arrivals.get():
                            self._tasks[group.create_task(self._answer(generation))] = generation
                self._sweep()
            for task in (watch, *self._tasks):
                task.cancel()

    def _sweep(self) -> None:
        """Any thread may end a job, also one that is still waiting for its first token."""
        for task in [task for task, generation in self._tasks.items() if generation.over]:
            del self._tasks[task]
            task.cancel()
            self._note_progress()
        self.busy = bool(self._tasks)

    async def _watch(self) -> None:
        for tick in itertools.cycle(range(1 + _CHECKS_SKIPPED)):
            self._has_progressed = False
            await asyncio.sleep(_CHECK_SECONDS)
            if tick == 0 or not self._has_progressed:
                await self.engine.check()

    async def _answer(self, generation: Generation) -> None:
        remote_job = RemoteJob(self.engine, self._offer, generation)
        try:
            if generation.pictures:
                await asyncio.to_thread(remote_job.encode_images)
            await remote_job.run(self._note_progress)
        except EngineLost:
            raise
        except Exception as error:
            await self.engine.check()
            if not isinstance(error, Error):
                log.warning("A job failed", exc_info=True)
                error = EngineError(f"the engine failed: {type(error).__name__}: {error}")
            generation.end(error)

    def _note_progress(self) -> None:
        """A step of the server's is an event for each job, and those share one call."""
        if not self._is_report_due:
            self._is_report_due = True
            self.loop.call_soon(self._report)

    def _report(self) -> None:
        self._is_report_due = False
        self._has_progressed = True
        self._on_step()
