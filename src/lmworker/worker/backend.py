"""Celery's result backend, except that a job's state is the journal's to write."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import redis
from celery import states
from celery.backends.redis import RedisBackend
from celery.exceptions import TaskRevokedError

from lmworker.errors import EngineError, Error
from lmworker.journal.record import Cause
from lmworker.protocol import bounded_json
from lmworker.protocol.task_table import JOBS
from lmworker.transport.pools import connect
from lmworker.worker.delivery import current_delivery, is_job_id, webhook_url_in

log = logging.getLogger(__name__)

_KEEP_TRYING = {"max_retries": None, "interval_start": 0.2, "interval_step": 0.2, "interval_max": 1}
_MANY_IDS = 100_000


class JournalBackend(RedisBackend):
    """The journal writes a job's state under its fence. Celery's own writes have none."""

    retry_policy = _KEEP_TRYING

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A result waits for room in a full Redis, as it waits for one that is away.
        self.connection_errors: tuple[type[Exception], ...] = (
            *self.connection_errors,
            redis.exceptions.OutOfMemoryError,
        )

    def on_connection_error(
        self, max_retries: int | None, error: Exception, pauses: Iterator[float], retries: int
    ) -> float:
        """Celery would report a lost connection at each try, whatever the cause."""
        if not retries:
            log.warning("A task's result waits until Redis takes it: %s", error)
        return next(pauses)

    def on_chord_part_return(self, *args: Any, **kwargs: Any) -> Any:
        """Celery tries this once, and the chord's body would then never run."""
        return self.ensure(functools.partial(super().on_chord_part_return, *args, **kwargs), ())

    def store_result(
        self, task_id: str, result: Any, state: str, *args: Any, request: Any = None, **kwargs: Any
    ) -> Any:
        delivery = current_delivery.get(None)
        if delivery and delivery.is_job and delivery.task_id == task_id:
            return result
        # Celery fails the rest of a chain from here, and those tasks are never sent.
        if getattr(request, "task", None) in JOBS and is_job_id(task_id):
            service = self.app.service
            url = webhook_url_in(getattr(request, "kwargs", None), service.settings)
            return service.connection.run(service.jobs.rule_out(task_id, _cause(result), url))
        return super().store_result(task_id, result, state, *args, request=request, **kwargs)

    def encode(self, data: Any) -> Any:
        """kombu's encoder keeps the GIL, and is slow enough on many ids to hold up the streams."""
        match data:
            case {"result": {"token_ids": list(ids)}} if len(ids) > _MANY_IDS:
                return bounded_json.dumps(data)
        return super().encode(data)

    def prepare_exception(self, exc: BaseException, serializer: str | None = None) -> Any:
        """Any task's failure has the `field` and `hint` that the journal gives a job's."""
        prepared = super().prepare_exception(exc, serializer)
        if isinstance(exc, Error) and isinstance(prepared, dict):
            return prepared | exc.details()
        return prepared

    def mark_as_revoked(
        self, task_id: str, reason: str = "", request: Any = None, **options: Any
    ) -> None:
        """Celery would leave the rest of a discarded task's chain pending for ever."""
        super().mark_as_revoked(task_id, reason, request, **options)
        chain = getattr(request, "chain", None)
        self._fail_chain(chain, TaskRevokedError(reason), state=states.REVOKED)

    def _create_client(self, **params: Any) -> Any:
        return connect(redis, self.app.service.connection.address, decode=False)


def _cause(error: BaseException) -> Cause:
    if isinstance(error, TaskRevokedError):
        return "cancelled"
    kind = type(error) if isinstance(error, Error) else EngineError
    return kind(f"an earlier task of its chain failed: {getattr(error, 'message', error)}")
