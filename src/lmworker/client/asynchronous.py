"""The client for asyncio. Each method is that of `Client` or `Job`, awaited."""

from collections.abc import AsyncIterator
from typing import Any, Self, Unpack

from lmworker import results
from lmworker.client import operations
from lmworker.client.operations import PREFILL_TIMEOUT, TEXT_TIMEOUT
from lmworker.events import Event
from lmworker.journal.async_link import AsyncLink
from lmworker.journal.jobs import Jobs
from lmworker.journal.reader import Reader
from lmworker.requests import CachePrefillFields, EnqueueFields, RenderFields, TokenizeFields
from lmworker.settings import ClientSettings


class AsyncJob:
    """A handle on a job, for asyncio."""

    def __init__(self, link: AsyncLink, jobs: Jobs, job_id: str) -> None:
        self._link, self._jobs = link, jobs
        self.id = job_id

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    async def events(
        self, after: int | Event = 0, timeout: float | None = None
    ) -> AsyncIterator[Event]:
        """Each event after a seq or an event, to the last. `timeout` bounds the wait for each."""
        reader = Reader(self._jobs, self.id, after)
        while not reader.finished:
            for event in await self._link.run(reader.read(timeout), timeout):
                yield event

    async def stream(self, timeout: float | None = None) -> AsyncIterator[str]:
        """The answer's text as it comes. A failed job raises its error."""
        async for event in self.events(timeout=timeout):
            if text := operations.text_of(event):
                yield text

    async def result(self, timeout: float | None = None) -> results.GenerateResult:
        """Wait for the end. A cancelled job gives what it had, and a failed one raises."""
        return await self._link.run(operations.result(self._jobs, self.id, timeout), timeout)

    async def status(self) -> results.JobStatus:
        """`queued`, `running`, `done`, `cancelled` or `failed`."""
        return await self._link.run(operations.status(self._jobs, self.id))

    async def cancel(self) -> bool:
        """Stop the job, or keep it from starting. False if it had ended already."""
        return await self._link.run(self._jobs.cancel(self.id))

    async def forget(self) -> None:
        """Erase the prompt, the events and the result. A job that has not ended stops."""
        await self._link.run(self._jobs.forget(self.id))


class AsyncClient:
    """Sends work to one queue. Any number of streams share 18 connections and no thread."""

    def __init__(self, url: str | None = None, queue: str | None = None, **settings: Any) -> None:
        chosen = ClientSettings.load({"redis_url": url, "queue": queue, **settings})
        self._link = AsyncLink(chosen.redis_url, chosen.key_prefix, chosen.redis_wait)
        self._jobs = Jobs(chosen)

    async def generate(self, **fields: Unpack[EnqueueFields]) -> AsyncJob:
        """Enqueue a job, and return at once."""
        job_id = await self._link.run(operations.generate(self._jobs, fields))
        return AsyncJob(self._link, self._jobs, job_id)

    async def job(self, job_id: str, wait: float = 0) -> AsyncJob:
        """An existing job. `wait` allows for one that a stock client or a chain will start."""
        found = await self._link.run(operations.find(self._jobs, job_id, wait))
        return AsyncJob(self._link, self._jobs, found)

    async def cancel_all(self) -> int:
        """Cancel the queue's waiting and running jobs, and return how many there were."""
        return await self._link.run(self._jobs.cancel_all())

    async def render(
        self, *, timeout: float | None = TEXT_TIMEOUT, **fields: Unpack[RenderFields]
    ) -> results.RenderResult:
        """The prompt that `generate` would run for these messages."""
        return await self._call("render", fields, results.RenderResult, timeout)

    async def tokenize(
        self, *, timeout: float | None = TEXT_TIMEOUT, **fields: Unpack[TokenizeFields]
    ) -> results.TokenizeResult:
        """The ids of a text or of messages."""
        return await self._call("tokenize", fields, results.TokenizeResult, timeout)

    async def detokenize(
        self,
        token_ids: list[int],
        *,
        skip_special_tokens: bool = False,
        timeout: float | None = TEXT_TIMEOUT,
    ) -> results.DetokenizeResult:
        """The text of some ids."""
        fields = {"token_ids": token_ids, "skip_special_tokens": skip_special_tokens}
        return await self._call("detokenize", fields, results.DetokenizeResult, timeout)

    async def capabilities(self, *, timeout: float | None = TEXT_TIMEOUT) -> results.Capabilities:
        """What the queue's workers serve."""
        return await self._call("capabilities", {}, results.Capabilities, timeout)

    async def cache_prefill(
        self, *, timeout: float | None = PREFILL_TIMEOUT, **fields: Unpack[CachePrefillFields]
    ) -> results.CachePrefillResult:
        """Compute a prefix once, and save it under a name for `generate(cache=name)`."""
        return await self._call("cache_prefill", fields, results.CachePrefillResult, timeout)

    async def close(self) -> None:
        """Close the connections. Jobs go on."""
        await self._link.close()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(
        self, method: str, fields: Any, kind: type[operations.Result], timeout: float | None
    ) -> operations.Result:
        op = operations.call(self._jobs, method, fields, kind, timeout)
        return await self._link.run(op, timeout)
