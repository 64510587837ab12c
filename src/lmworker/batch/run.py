"""Keeps a bounded number of rows in flight, and writes each one's outcome as it comes."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from lmworker.batch.ledger import Ledger, Request
from lmworker.batch.rows import Row
from lmworker.client.asynchronous import AsyncJob
from lmworker.client.router import Router
from lmworker.dialects.batches.rows import answered, translate
from lmworker.dialects.completions.request import CHAT
from lmworker.dialects.errors import cancelled
from lmworker.errors import Conflict, Error, InvalidRequest, NotFound, Unavailable
from lmworker.journal.record import is_cancelled
from lmworker.protocol.encodings import Encoded, as_json_values
from lmworker.protocol.names import NoWorkers, Target
from lmworker.protocol.results import GenerateResult, Reply
from lmworker.protocol.task_table import Task
from lmworker.protocol.tenants import is_passing
from lmworker.protocol.validation import digest
from lmworker.transport.steps import T, ping

_RETRY_SECONDS = 1
_LINES_NAMED = 20
_CUT_SHORT = ("length", "timeout")
_NOT_OF_THE_ANSWER = ("priority", "expires", "retention", "tenant")


class Batch:
    """One run over a file. Job ids follow from the rows, so it finds a killed run's jobs."""

    def __init__(
        self,
        router: Router,
        ledger: Ledger,
        defaults: dict[str, Any],
        model: str | None,
        on_error: Callable[[Row, Error], None],
    ) -> None:
        self._router = router
        self._ledger = ledger
        self._on_error = on_error
        self._defaults = defaults
        self._model = model
        self.counts = Counter[str]()
        """Rows that are `done`, `failed`, or `skipped` as done before."""
        self.cut_off_lines: list[int] = []
        """The first of the rows that `counts` has as `cut_off`: their JSON is not whole."""
        self._in_flight: set[AsyncJob] = set()
        self._answered_at = time.monotonic()

    async def run(self, rows: Iterable[Row], at_once: int) -> None:
        """Answer the rows, `at_once` at a time.

        Cancelling this stops the jobs in flight. A failure leaves them for the next run.
        """
        shared = iter(rows)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(at_once):
                    group.create_task(self._work(shared))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                async with asyncio.timeout(5):
                    stopping = (job.forget() for job in self._in_flight)
                    await asyncio.gather(*stopping, return_exceptions=True)
            raise

    async def _work(self, rows: Iterator[Row]) -> None:
        for row in rows:
            jobs: list[AsyncJob] = []
            await self._settle(row, jobs)
            for job in jobs:  # or Redis would hold every result for a day
                await job.forget()
                self._in_flight.discard(job)
            await asyncio.sleep(0)

    async def _settle(self, row: Row, jobs: list[AsyncJob]) -> None:
        fields = self._fields_of(row)
        asked = {"model": self._router.settings.queue} | fields
        asked = {k: v for k, v in asked.items() if k not in _NOT_OF_THE_ANSWER}
        request = digest(asked)
        wanted = Request(request)
        if asked.get("json_schema") is not None and not row.url:
            max_tokens = asked.pop("max_tokens", None)
            wanted = Request(request, digest(asked), max_tokens)
        row.custom_id = self._ledger.id_for(row, wanted)
        entry: dict[str, Any] = {"custom_id": row.custom_id, "line": row.line}
        if row.columns:
            entry["columns"] = row.columns
        if row.url:  # one of OpenAI's lines
            entry["id"] = f"batch_req_{request}"
            entry["response"] = None
        else:
            entry["result"] = None
        try:
            if row.error:
                raise row.error
            if self._ledger.has(str(row.custom_id), wanted, row.line):
                self.counts["skipped"] += 1
                return
            entry |= {**await self._answer(row, fields, request, jobs), "error": None}
        except Unavailable:
            raise  # Redis's trouble is not the row's: the run stops, and the next one goes on
        except Error as error:
            entry["error"] = error.as_dict()
            self._on_error(row, error)
        if wanted.any_length_hash:
            entry["any_length_hash"] = wanted.any_length_hash
        self._ledger.write({**entry, "request_hash": request})
        self.counts["failed" if entry["error"] else "done"] += 1
        if entry.get("is_cut_off"):
            self._note_cut_off(row)

    def _note_cut_off(self, row: Row) -> None:
        self.counts["cut_off"] += 1
        self.cut_off_lines = sorted([*self.cut_off_lines, row.line])[:_LINES_NAMED]

    def _fields_of(self, row: Row) -> dict[str, Any]:
        defaults = dict(self._defaults)
        if row.url == CHAT and "logprobs" in defaults and row.fields.get("logprobs", True):
            defaults |= {"logprobs": True, "top_logprobs": defaults["logprobs"]}
        fields = defaults | row.fields
        if self._model:
            fields["model"] = self._model
        return fields

    async def _answer(
        self, row: Row, fields: dict[str, Any], request: str, jobs: list[AsyncJob]
    ) -> dict[str, Any]:
        target = await _patiently(lambda: self._router.find(fields.get("model")))
        where = target.name or target.queue
        whose = [socket.gethostname(), str(self._ledger.path), where, row.custom_id, request]
        start_of_ids = f"batch-{digest({'of': whose})}"
        translation = None
        requests: Sequence[dict[str, Any]] = [{n: v for n, v in fields.items() if n != "model"}]
        if row.url:
            translation = translate(row.url, fields, f"{start_of_ids}-0", self._router.settings)
            requests = translation.jobs
        if "job_id" in fields:
            raise InvalidRequest("a batch chooses it", field="job_id", hint="give a custom_id")
        jobs += [self._router.job(f"{start_of_ids}-{index}") for index in range(len(requests))]
        self._in_flight.update(jobs)
        results = await self._outlast_trouble(
            lambda: self._run_jobs(target, row.task, jobs, requests)
        )
        self._answered_at = time.monotonic()
        entry: dict[str, Any] = {}
        if translation:
            entry["response"] = answered(jobs[0].id, translation.whole(results))
        else:
            entry["result"] = as_json_values(results[0])
        if requests[0].get("json_schema") is not None:
            entry["has_schema"] = True
            if any(getattr(each, "finish_reason", None) in _CUT_SHORT for each in results):
                entry["is_cut_off"] = True
        return entry

    async def _outlast_trouble(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try again while Redis is full or loses jobs, until no row has ended for `redis_wait`."""
        first_failure = None
        while True:
            try:
                return await attempt()
            except Unavailable:
                # If Redis is away, the connection has waited for `redis_wait` already.
                await self._router.connection.run(ping(), timeout=0)
                now = time.monotonic()
                first_failure = first_failure or now
                if now >= max(first_failure, self._answered_at) + self._router.settings.redis_wait:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _run_jobs(
        self,
        target: Target,
        task: Task[Reply],
        jobs: list[AsyncJob],
        requests: Sequence[dict[str, Any]],
    ) -> list[GenerateResult | Encoded]:
        """This can be repeated: it sends only the jobs that Redis lacks or that have failed."""
        try:
            for job, fields in zip(jobs, requests, strict=True):
                await self._start(target, task, job, fields)
            results = [await self._router.outcome(job) for job in jobs]
        except NotFound as lost:  # as after a restart of a Redis with no persistence
            raise Unavailable(lost.message) from None
        if any(map(is_cancelled, results)):
            raise cancelled()
        return results

    async def _start(
        self, target: Target, task: Task[Reply], job: AsyncJob, fields: dict[str, Any]
    ) -> None:
        def send() -> Awaitable[AsyncJob]:
            return self._router.generate(target, {**fields, "job_id": job.id}, task=task)

        try:
            await _patiently(send)
            is_stale = await job.status() in ("failed", "cancelled")  # in an earlier run, likely
        except Conflict:  # an earlier release made another request of the same row
            is_stale = True
        if is_stale:
            await job.forget()
            await _patiently(send)


async def _patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await attempt()
        except Error as refusal:
            if not (is_passing(refusal) or isinstance(refusal, NoWorkers)):
                raise
        await asyncio.sleep(_RETRY_SECONDS)
