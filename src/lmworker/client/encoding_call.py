"""`embed` and `rerank` as calls: send the jobs, wait for them, and erase them."""

import re
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lmworker.errors import Error
from lmworker.journal import reader
from lmworker.journal.jobs import Jobs
from lmworker.journal.record import read_encoded
from lmworker.protocol import encodings
from lmworker.protocol.encodings import Encoded, PackedVectors
from lmworker.protocol.requests import EnqueueOptions
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import Task
from lmworker.protocol.tenants import is_passing
from lmworker.protocol.validation import is_small, validate
from lmworker.transport.async_connection import AsyncConnection
from lmworker.transport.connection import Connection
from lmworker.transport.steps import LongWork, Op

TIMEOUT = 600.0
_TEXTS_IN_A_JOB = 512
"""A long list is many jobs, so that workers share it and a worker's death costs little."""
_JOBS_AT_ONCE = 32
_RETENTION = 3600
"""Seconds for which the result stays if its caller has died."""


class _Sent(NamedTuple):
    job_id: str
    first_text: int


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
        settings = self._jobs.settings
        fields = {"retention": _RETENTION, **self._given}
        if not is_small(fields):
            yield LongWork()
        options = validate(EnqueueOptions, {"priority": fields.pop("priority", None)}, settings)
        request = validate(self._task.request, fields, settings)
        options = encodings.at_bulk_priority(options, request)
        for first_text, part in _parts(request):
            yield from self._send(first_text, part, options)
        while self._sent:
            yield from self._collect()
        return _joined(self._results)

    def _abandon(self) -> Op[None]:
        while self._sent:
            yield from self._jobs.forget(self._sent.pop().job_id)

    def _send(self, first_text: int, part: Mapping[str, Any], options: EnqueueOptions) -> Op[None]:
        if len(self._sent) >= _JOBS_AT_ONCE:
            yield from self._collect()
        while True:
            self._sent.append(_Sent(uuid.uuid4().hex, first_text))
            try:
                yield from self._jobs.enqueue(self._sent[-1].job_id, part, options, task=self._task)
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
