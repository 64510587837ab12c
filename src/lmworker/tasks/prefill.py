"""The cache_prefill task: read a prefix through the engine, and save its keys and values."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from typing import Any

from lmworker.errors import Error, InvalidRequest, WorkerLost
from lmworker.journal import calls
from lmworker.journal.link import Link
from lmworker.requests import CachePrefillFields
from lmworker.results import CachePrefillResult
from lmworker.runtime.runtime import Runtime
from lmworker.settings import Settings
from lmworker.tasks.generate import LOSSES_OF_A_SUSPECT, Forgotten, GenerateTask, NotHere
from lmworker.validation import validate

_POLL_SECONDS = 0.05


class PrefillTask:
    """It has no journal: a worker that goes leaves the whole task to the next."""

    def __init__(self, runtime: Runtime, link: Link, settings: Settings, jobs: GenerateTask):
        self._runtime, self._link, self._settings, self._jobs = runtime, link, settings, jobs

    def run(
        self,
        task_id: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_revoked: Callable[[], bool],
    ) -> CachePrefillResult:
        """The result, or raise its error, `NotHere` on a drain, or `Forgotten` on a revoke."""
        if args:
            raise InvalidRequest("args: lmworker.cache_prefill takes keyword arguments only")
        request = validate(CachePrefillFields, kwargs, self._settings)
        losses = self._link.run(calls.count_start(self._settings, task_id))
        try:
            if losses >= LOSSES_OF_A_SUSPECT + self._settings.max_solo_losses:
                raise WorkerLost(f"the task lost its worker {losses} times (max_solo_losses)")
            return self._prefill(request, losses >= LOSSES_OF_A_SUSPECT, is_revoked)
        finally:
            if not self._jobs.failing:
                self._link.run(calls.count_end(self._settings, task_id))

    def _prefill(
        self, request: CachePrefillFields, alone: bool, is_revoked: Callable[[], bool]
    ) -> CachePrefillResult:
        def must_stop() -> bool:
            return is_revoked() or self._jobs.writer.leaving

        with self._jobs.turns.turn(alone, give_up=must_stop):
            generation, rows = self._runtime.prefill(request)
            if not must_stop():
                self._runtime.engine.submit(generation)
            while not wait([rows], _POLL_SECONDS).done:
                if isinstance(generation.cause, Error):
                    raise generation.cause
                if must_stop():
                    generation.halt()
                    raise Forgotten if is_revoked() else NotHere(0)
        return self._runtime.save(request["name"], generation.plan, rows.result())
