"""Tells Flower of the jobs that have ended with no event from a worker.

Flower knows only Celery's events. A job that ends while its worker is dead has none, and those
that are sent while Flower is cut off from Redis are lost.
"""

import asyncio
import logging
import time
from typing import Any

from celery import states

from lmworker.errors import Error, Expired, NotFound, Unavailable, Unsupported
from lmworker.host.logs import without_content
from lmworker.journal.jobs import Jobs
from lmworker.journal.record import is_cancelled, read_any_outcome
from lmworker.protocol.task_table import NEED_THE_ENGINE
from lmworker.transport.connection import Connection
from lmworker.transport.steps import Op

log = logging.getLogger(__name__)

Event = dict[str, Any]

_UNFINISHED = (states.RECEIVED, states.STARTED)


class MissedEndings:
    """Compares what Flower shows as running with the jobs' records."""

    def __init__(self, state: Any, connection: Connection, jobs: Jobs, log_content: bool) -> None:
        self._state = state
        self._connection = connection
        self._jobs = jobs
        self._log_content = log_content
        self._recorded: set[str] = set()
        """Jobs that have had a record. One that never had may be under another key prefix."""
        self._endings: dict[str, Event] = {}

    async def catch_up(self) -> None:
        """Show the endings that the last call found, and look for more.

        The time between calls lets a live worker's own event arrive, so that none counts twice.
        """
        running = {
            task_id: task
            for task_id, task in self._state.tasks.items()
            if task.state in _UNFINISHED and task.name in NEED_THE_ENGINE
        }
        for task_id, ending in self._endings.items():
            if task := running.pop(task_id, None):
                self._show(task, ending)
        self._endings = {}
        self._recorded.intersection_update(running)
        try:
            self._endings = await asyncio.to_thread(self._connection.run, self._find(list(running)))
        except (Unavailable, Unsupported) as error:
            log.debug("Cannot look at the running jobs: %s", error.message)

    def _find(self, job_ids: list[str]) -> Op[dict[str, Event]]:
        endings = {}
        for job_id, standing in (yield from self._jobs.survey(job_ids)).items():
            if standing != "unknown":
                self._recorded.add(job_id)
            if standing == "held" or job_id not in self._recorded:
                continue
            if ending := (yield from self._ending(job_id)):
                endings[job_id] = ending
        return endings

    def _ending(self, job_id: str) -> Op[Event | None]:
        try:
            snapshot = yield from self._jobs.look(job_id, is_reading=False)
            if not snapshot.record.ended:
                return None
            outcome = yield from self._jobs.outcome(job_id)
        except NotFound as error:
            return self._failure(error)
        try:
            result = read_any_outcome(outcome)
        except Expired:
            return {"type": "task-revoked"}
        except Error as error:
            return self._failure(error)
        return {"type": "task-revoked" if is_cancelled(result) else "task-succeeded"}

    def _failure(self, error: Error) -> Event:
        said = str(error) if self._log_content else without_content(error)
        return {"type": "task-failed", "exception": said}

    def _show(self, task: Any, ending: Event) -> None:
        origin = {"uuid": task.uuid, "hostname": task.worker.hostname, "clock": task.clock}
        # Celery takes an event with a `local_received` as a sign that its worker is alive.
        times = {"timestamp": time.time(), "local_received": None}
        self._state.event({**ending, **origin, **times})
