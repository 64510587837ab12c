"""A task with no journal as a call: send it, and wait for the reply."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from lmworker.errors import Cancelled, Error, QueueFull
from lmworker.journal import message, names
from lmworker.journal.jobs import Jobs
from lmworker.journal.queue import Queue
from lmworker.journal.reader import Deadline
from lmworker.journal.record import unwrap, wrap
from lmworker.journal.scripts import script
from lmworker.protocol.names import lot_of
from lmworker.protocol.requests import DEFAULT_TENANT
from lmworker.transport.steps import Command, Op, Wait

_REPLY_KEPT_MS = 120_000
_CLOCK_SLACK = timedelta(minutes=5)


def call(jobs: Jobs, task: str, kwargs: Mapping[str, Any], timeout: float | None) -> Op[Any]:
    """Run a task on its queue, or where its name points. Nothing of it stays in Redis."""
    settings = jobs.settings
    task_id = uuid.uuid4().hex
    deadline = Deadline(timeout, f"a worker {jobs.whereabouts}; is one running and free?")
    patience = timedelta(seconds=1e9 if timeout is None else min(timeout, 1e9))
    expires = datetime.now(UTC) + patience + _CLOCK_SLACK
    headers = {message.REPLY: True, "ignore_result": True, "expires": expires.isoformat()}

    def send(queue: str) -> Op[str]:
        sent = message.compose(task, task_id, queue, kwargs, headers)
        limit = settings.max_queue_length
        length = yield Command(["LPUSH", queue, sent])
        # This list is the default tenant's lane. Another tenant's task only passes through it.
        if length > limit and kwargs.get("tenant", DEFAULT_TENANT) == DEFAULT_TENANT:
            yield Command(["LREM", queue, 1, sent])
            raise QueueFull(f"{queue} has {limit} tasks waiting (max_queue_length)")
        return sent

    queue = yield from _queue_for(jobs, task, task_id)
    sent = yield from send(queue)
    key = f"{settings.key_prefix}:reply:{task_id}"
    while not (found := (yield Wait(key, 0, deadline.next_wait()))):
        if (yield from jobs.is_cancelled(task_id)):
            yield Command(["LREM", queue, 1, sent])
            raise cancelled()
        if deadline.passed:
            yield Command(["LREM", queue, -1, sent])  # from the front, where the oldest are
            deadline.check()
        wanted = yield from _queue_for(jobs, task, task_id)
        if wanted != queue and (yield Command(["LREM", queue, -1, sent])):
            queue = wanted
            sent = yield from send(queue)
    yield Command(["DEL", key])
    return unwrap(found[0][1])


def _queue_for(jobs: Jobs, task: str, task_id: str) -> Op[str]:
    queue = jobs.queue
    if jobs.name:
        routes = yield from names.routes_of(jobs.settings.key_prefix, [jobs.name])
        if jobs.name in routes:
            queue = Queue(routes[jobs.name].queue_for(lot_of(task_id)))
    return queue.queue_for(task).name


def cancelled() -> Error:
    """What a `call` raises if its task is cancelled. Unlike a job, it has no part to give."""
    return Cancelled("the task was cancelled")


def reply(task_id: str, outcome: BaseModel | Error) -> Op[None]:
    """Answer a `call`."""
    arguments = {"task_id": task_id, "outcome": wrap(outcome), "keep": _REPLY_KEPT_MS}
    yield script("reply", arguments)
