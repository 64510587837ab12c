"""A task with no journal as a call: send it, and wait for the reply."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from lmworker.errors import Cancelled, Error, QueueFull
from lmworker.journal import message
from lmworker.journal.jobs import Jobs
from lmworker.journal.queue import Queue
from lmworker.journal.reader import Deadline
from lmworker.journal.record import unwrap, wrap
from lmworker.journal.steps import Command, Op, Script, Wait, milliseconds
from lmworker.settings import ClientSettings

_REPLY_KEPT_MS = 120_000
_CLOCK_SLACK = timedelta(minutes=5)


def call(
    settings: ClientSettings, task: str, kwargs: Mapping[str, Any], timeout: float | None
) -> Op[Any]:
    """Run a task on its lane. Nothing of it stays in Redis afterwards."""
    lane, task_id = Queue(settings.queue).lane_for(task).name, uuid.uuid4().hex
    deadline = Deadline(
        timeout, f"a worker on the queue {settings.queue}; is one running and free?"
    )
    patience = timedelta(seconds=1e9 if timeout is None else min(timeout, 1e9))
    expires = datetime.now(UTC) + patience + _CLOCK_SLACK
    headers = {message.REPLY: True, "ignore_result": True, "expires": expires.isoformat()}
    sent = message.compose(task, task_id, lane, kwargs, headers)
    if (yield Command(["LPUSH", lane, sent])) > settings.max_queue_length:
        yield Command(["LREM", lane, 1, sent])
        raise QueueFull(f"{lane} has {settings.max_queue_length} tasks waiting (max_queue_length)")
    key = f"{settings.key_prefix}:reply:{task_id}"
    while not (found := (yield Wait(key, 0, deadline.next_wait()))):
        if (yield from Jobs(settings).is_cancelled(task_id)):
            yield Command(["LREM", lane, 1, sent])
            raise cancelled()
        if deadline.passed:
            yield Command(["LREM", lane, 1, sent])
            deadline.check()
    yield Command(["DEL", key])
    return unwrap(found[0][1])


def cancelled() -> Error:
    """What a `call` raises if its task is cancelled. Unlike a job, it has no part to give."""
    return Cancelled("the task was cancelled")


def reply(task_id: str, outcome: BaseModel | Error) -> Op[None]:
    """Answer a `call`."""
    yield Script("reply", [task_id, wrap(outcome), _REPLY_KEPT_MS])


def count_start(settings: ClientSettings, task_id: str) -> Op[int]:
    """Note that a task starts, and return how many of its starts have come to no end."""
    key = _starts_key(settings, task_id)
    return int((yield Script("tally", [key, 1, milliseconds(settings.result_retention)]))) - 1


def count_end(settings: ClientSettings, task_id: str) -> Op[None]:
    """Note that a start did not cost its worker."""
    yield Script("tally", [_starts_key(settings, task_id), -1, 0])


def _starts_key(settings: ClientSettings, task_id: str) -> str:
    return f"{settings.key_prefix}:starts:{message.id_mark(task_id)}"
