"""`embed` and `rerank` as calls: send the jobs, wait for them, and erase them."""

import re
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lmworker.client.operations import routed
from lmworker.errors import Error, NotFound
from lmworker.journal import reader
from lmworker.journal.jobs import Jobs
from lmworker.journal.record import read_encoded
from lmworker.protocol import encodings
from lmworker.protocol.encodings import Encoded, PackedVectors
from lmworker.protocol.names import lot_of
from lmworker.protocol.requests import EnqueueOptions
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import Task
from lmworker.protocol.tenants import is_passing
from lmworker.protocol.validation import is_small, validate
from lmworker.transport.async_connection import AsyncConnection
from lmworker.transport.connection import Connection
from lmworker.transport.steps import LongWork, Op, Wait

TIMEOUT = 600.0
_TEXTS_IN_A_JOB = 512
"""A long list is many jobs, so that workers share it and a worker's death costs little."""
_JOBS_AT_ONCE = 32
_STOPPING_SECONDS = 1.0
_RETENTION = 3600
"""Seconds for which the result stays if its caller has died."""


class _Sent(NamedTuple):
    job_id: str
    first_text: int


class _NameHasMoved(Exception):
    """Two models' vectors cannot be compared, so the whole list must go to the new one."""


class EncodingCall:
    """If it fails or is interrupted, it stops its jobs."""

    def __init__(
        self, jobs: Jobs, task: Task[Reply], given: Mapping[str, Any], timeout: float | None
    ) -> None:
        reader.check_timeout(timeout)
        self._jobs = jobs
        self._task = task
        self._given = given
        self._timeout = timeout
        self._sent = deque[_Sent]()
        self._results: list[Any] = []
        self._lot = lot_of(uuid.uuid4().hex)
        self._may_be_mixed = False
        self._queues: set[str | None] = set()

    def run(self, connection: Connection) -> Encoded:
        """The outcome for all the texts."""
        try:
            return connection.run(self._result(), self._timeout)
        finally:
            with suppress(Error):
                connection.run(self._abandon(), timeout=0)

    async def run_async(self, connection: AsyncConnection) -> Encoded:
        """The same, on asyncio."""
        try:
            return await connection.run(self._result(), self._timeout)
        finally:
            with suppress(Error):
                await connection.run(self._abandon(), timeout=0)

    def _result(self) -> Op[Encoded]:
        self._jobs, given = yield from routed(self._jobs, self._given, self._task)
        settings = self._jobs.settings
        fields = {"retention": _RETENTION, **given}
        if not is_small(fields):
            yield LongWork()
        options = validate(EnqueueOptions, {"priority": fields.pop("priority", None)}, settings)
        request = validate(self._task.request, fields, settings)
        options = encodings.at_bulk_priority(options, request)
        parts = _parts(request)
        self._may_be_mixed = self._jobs.name is not None and len(parts) > 1
        while True:
            try:
                for first_text, part in parts:
                    yield from self._send(first_text, part, options)
                while self._sent:
                    yield from self._collect()
            except _NameHasMoved:
                yield from self._abandon()
                self._results.clear()
                self._queues.clear()
            else:
                return _joined(self._results)

    def _abandon(self) -> Op[None]:
        """A running job is cancelled before it is erased, so that its tokens are counted."""
        job_ids = [each.job_id for each in self._sent]
        self._sent.clear()
        standings = yield from self._jobs.survey(job_ids)
        running = [job_id for job_id in job_ids if standings[job_id] == "held"]
        for job_id in job_ids:
            with suppress(NotFound):
                yield from (self._jobs.cancel if job_id in running else self._jobs.forget)(job_id)
        for job_id in running:
            if not (yield Wait(self._jobs.key(job_id, "events"), 0, _STOPPING_SECONDS)):
                return  # the rest go with their retention
            yield from self._jobs.forget(job_id)

    def _send(self, first_text: int, part: Mapping[str, Any], options: EnqueueOptions) -> Op[None]:
        if len(self._sent) >= _JOBS_AT_ONCE:
            yield from self._collect()
        while True:
            job_id = uuid.uuid4().hex
            self._sent.append(_Sent(job_id, first_text))
            try:
                yield from self._jobs.enqueue(job_id, part, options, task=self._task, lot=self._lot)
            except Error as refusal:
                self._sent.pop()
                if not (self._sent and is_passing(refusal)):
                    raise
                yield from self._collect()  # its own jobs may be what fills the queue
            else:
                return

    def _collect(self) -> Op[None]:
        job_id, first_text = self._sent[0]
        outcome = yield from reader.only_event(self._jobs, job_id, self._timeout)
        try:
            self._results.append(read_encoded(outcome))
        except Error as error:
            raise _renumbered(error, first_text) from None
        if self._may_be_mixed:
            self._queues.add((yield from self._jobs.queue_of(job_id)))
            if len(self._queues) > 1:
                raise _NameHasMoved
        yield from self._jobs.forget(job_id)
        self._sent.popleft()


def _parts(request: Mapping[str, Any]) -> list[tuple[int, Mapping[str, Any]]]:
    texts = request.get("input")
    if not isinstance(texts, list):
        return [(0, request)]
    starts = range(0, len(texts), _TEXTS_IN_A_JOB)
    return [(at, {**request, "input": texts[at : at + _TEXTS_IN_A_JOB]}) for at in starts]


def _joined(results: list[Any]) -> Encoded:
    first: Encoded = results[0]
    if not isinstance(first, PackedVectors):
        return first
    whole = {
        "vectors": [vector for part in results for vector in part.vectors],
        "prompt_tokens": sum(part.prompt_tokens for part in results),
    }
    return first.model_copy(update=whole)


def _renumbered(error: Error, first_text: int) -> Error:
    """A job counts its own texts, and the caller all of them."""
    found = re.fullmatch(r"input\[([0-9]+)\]", error.field or "")
    if not found:
        return error
    field = f"input[{first_text + int(found[1])}]"
    return Error.from_code(error.code, error.message.replace(found[0], field, 1), field, error.hint)
