"""Celery's result backend, except that a generate job's state is the journal's to write."""

from typing import Any

import redis
from celery import states
from celery.backends.redis import RedisBackend
from celery.exceptions import TaskRevokedError

from lmworker.errors import EngineError, Error
from lmworker.journal.link import connect
from lmworker.journal.message import GENERATE
from lmworker.journal.record import Cause
from lmworker.worker.delivery import current_delivery, is_job_id


class JournalBackend(RedisBackend):
    """The journal writes a job's state under its fence. Celery's own writes have none."""

    def store_result(
        self, task_id: str, result: Any, state: str, *args: Any, request: Any = None, **kwargs: Any
    ) -> Any:
        delivery = current_delivery.get(None)
        if delivery and delivery.is_job and delivery.task_id == task_id:
            return result
        # Celery fails the rest of a chain from here, and those tasks are never sent.
        if getattr(request, "task", None) == GENERATE and is_job_id(task_id):
            service = self.app.service
            return service.link.run(service.jobs.rule_out(task_id, _cause(result)))
        return super().store_result(task_id, result, state, *args, request=request, **kwargs)

    def mark_as_revoked(
        self, task_id: str, reason: str = "", request: Any = None, **options: Any
    ) -> None:
        """Celery would leave the rest of a discarded task's chain pending for ever."""
        super().mark_as_revoked(task_id, reason, request, **options)
        chain = getattr(request, "chain", None)
        self._fail_chain(chain, TaskRevokedError(reason), state=states.REVOKED)

    def _create_client(self, **params: Any) -> Any:
        return connect(redis, self.app.service.link.address, decode=False)


def _cause(error: BaseException) -> Cause:
    if isinstance(error, TaskRevokedError):
        return "cancelled"
    kind = type(error) if isinstance(error, Error) else EngineError
    return kind(f"an earlier task of its chain failed: {getattr(error, 'message', error)}")
