"""The cache_prefill task: read a prefix through the engine, and save its keys and values."""

import time
from concurrent.futures import wait
from contextlib import suppress

from lmworker.errors import Error, Unavailable
from lmworker.journal.jobs import Jobs
from lmworker.protocol.requests import CachePrefillFields
from lmworker.protocol.results import CachePrefillResult
from lmworker.tasks.call import Call
from lmworker.tasks.jobs import Forgotten
from lmworker.tasks.trials import NotHere

_POLL_SECONDS = 0.05
_ASK_REDIS_SECONDS = 0.2


class _Cancellation:
    """A revoke that this worker has heard, or a cancellation that is recorded in Redis."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._jobs = Jobs(call.settings)
        self._is_recorded = False
        self._ask_at = 0.0

    def has_come(self) -> bool:
        if not self._is_recorded and time.monotonic() >= self._ask_at:
            with suppress(Unavailable):  # the work needs no Redis, so it goes on
                question = self._jobs.is_cancelled(self._call.task_id)
                self._is_recorded = self._call.connection.run(question, timeout=0)
            self._ask_at = time.monotonic() + _ASK_REDIS_SECONDS
        return self._is_recorded or self._call.is_revoked()


def cache_prefill(call: Call, request: CachePrefillFields) -> CachePrefillResult:
    """The result, or raise its error, `NotHere` on a drain, or `Forgotten` if cancelled."""
    cancellation = _Cancellation(call)
    if cancellation.has_come():
        raise Forgotten

    def must_stop() -> bool:
        return cancellation.has_come() or call.is_worker_leaving()

    generation, rows = call.runtime.prefill(request)
    call.runtime.load_adapter(generation, must_stop)
    if not must_stop():
        call.runtime.engine.submit(generation)
    while not wait([rows], _POLL_SECONDS).done:
        if isinstance(generation.cause, Error):
            raise generation.cause
        if must_stop():
            generation.halt()
            raise Forgotten if cancellation.has_come() else NotHere(0)
    return call.runtime.save(request["name"], generation.plan, rows.result())
