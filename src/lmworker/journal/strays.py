"""Finds the messages that a Celery app's own options have put on lists that no worker reads.

Those that only have another separator or priority step join the queue. Those behind a
`global_keyprefix` fail: a prefix keeps deployments apart, so they are not ours to run.
"""

import json
import re

from lmworker.errors import InvalidRequest
from lmworker.journal.ending import state_after
from lmworker.journal.queue import Queue
from lmworker.journal.steps import Command, Op, Script, milliseconds
from lmworker.settings import ClientSettings

_KEYS_PER_SWEEP = 500
_REFUSALS_PER_SWEEP = 100


class Strays:
    """One queue's stray messages. Each sweep looks through a few more of Redis's keys."""

    def __init__(self, queue: Queue, settings: ClientSettings) -> None:
        self._queue, self._settings = queue, settings
        self._cursor = 0
        self._separators: set[str] = set()
        name = re.escape(queue.name)
        self._priority_list = re.compile(rf"{name}([\W_]{{1,8}})[1-9]")
        self._prefixed_list = re.compile(rf"(.+){name}([\W_]{{1,8}}[1-9])?")

    def sweep(self) -> Op[list[str]]:
        """Adopt or fail what is found, and return the ids of the tasks that failed."""
        self._cursor, names = yield Command(
            [
                *("SCAN", self._cursor, "MATCH", f"*{self._queue.name}*"),
                *("COUNT", _KEYS_PER_SWEEP, "TYPE", "list"),
            ]
        )
        failed = []
        for name in names:
            # The queue's bindings name most separators at once. They miss an app that uses an
            # exchange of its own, or that declared the queue before Redis lost its data.
            if match := self._priority_list.fullmatch(name):
                self._separators.add(match[1])
            elif match := self._prefixed_list.fullmatch(name):
                failed += yield from self._refuse(name, prefix=match[1])
        yield from self._queue.adopt(self._separators)
        return failed

    def _refuse(self, list_name: str, prefix: str) -> Op[list[str]]:
        if (yield from self._has_its_own_workers(prefix)):
            return []
        error = InvalidRequest(
            f"global_keyprefix: the app sends to {prefix}{self._queue.name}, which no worker "
            "reads; use an app without a prefix, or lmworker's client"
        )
        keep = milliseconds(self._settings.result_retention)
        failed = []
        for _ in range(_REFUSALS_PER_SWEEP):
            oldest = yield Command(["LINDEX", list_name, -1])
            if not (found := self._identify(oldest)):
                break
            task_id, tag = found
            # The result backend has the prefix or not, and Celery may have added "_" to it.
            keys = [f"{start}celery-task-meta-{task_id}" for start in ("", prefix, f"{prefix}_")]
            yield Script("refuse", [list_name, tag, state_after(task_id, error), keep, *keys])
            failed.append(task_id)
        return failed

    def _has_its_own_workers(self, prefix: str) -> Op[bool]:
        """A worker whose queue is named with the prefix does read the list."""
        known = yield Command(["ZRANGE", f"{self._settings.key_prefix}:fleet:queues", 0, -1])
        queues = [Queue(name) for name in known]
        served = [*queues, *(queue.text_lane for queue in queues)]
        return Queue(prefix + self._queue.name) in served

    def _identify(self, text: str | None) -> tuple[str, str] | None:
        """The id and the delivery tag of one of our tasks that was sent to this queue."""
        try:
            envelope = json.loads(text or "")
            headers, properties = envelope["headers"], envelope["properties"]
            is_ours = str(headers["task"]).startswith("lmworker.")
            if is_ours and properties["delivery_info"]["routing_key"] == self._queue.name:
                return str(headers["id"]), str(properties["delivery_tag"])
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        return None
