"""The client for asyncio. Each method is that of `Client` or `Job`, awaited."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Self, Unpack

from lmworker.client import encoding_call, operations
from lmworker.client.encoding_call import EncodingCall
from lmworker.client.operations import PREFILL_TIMEOUT, TEXT_TIMEOUT
from lmworker.errors import InvalidRequest
from lmworker.journal import listing, tenants, usage, webhooks
from lmworker.journal.jobs import Jobs
from lmworker.journal.presence import Presence
from lmworker.journal.reader import Reader
from lmworker.journal.usage import Moment
from lmworker.protocol import results, task_table
from lmworker.protocol.encodings import PackedVectors
from lmworker.protocol.events import Event
from lmworker.protocol.requests import (
    CachePrefillFields,
    EmbedFields,
    EnqueueFields,
    RenderFields,
    RerankFields,
    TokenizeFields,
)
from lmworker.protocol.results import EmbedResult, RerankResult
from lmworker.protocol.task_table import Result, Task
from lmworker.protocol.tenants import JobSummary, Position, Tenant, Usage
from lmworker.protocol.webhooks import Webhook
from lmworker.settings import ClientSettings
from lmworker.transport.async_connection import AsyncConnection

_QUICK_VECTORS = 64


class AsyncJob:
    """A handle on a job. It holds no state: any process can make another from the id."""

    def __init__(
        self, connection: AsyncConnection, jobs: Jobs, presence: Presence, job_id: str
    ) -> None:
        self._connection = connection
        self._jobs = jobs
        self._presence = presence
        self.id = job_id

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    async def events(
        self, after: int | Event = 0, timeout: float | None = None
    ) -> AsyncGenerator[Event, None]:
        """Yield the job's events in order, up to and including its `done` or `error` event.

        A failed job ends with an `ErrorEvent`, and does not raise. From the first item until the
        iterator is closed or dropped, the job counts as read for its `unread_timeout`, however
        long you take between items.

        Args:
            after: Start after this `seq`. Or give the last event that you read, which is then
                checked against the journal.
            timeout: Seconds to wait for each event, or None for no limit.

        Raises:
            InvalidRequest: `after` is not an event of this job, or `timeout` is negative.
            NotFound: the job was forgotten, or its events are past their retention.
            WaitTimeout: no event came within `timeout`. The job goes on.
            Unavailable: Redis has lost events, or is out of reach for longer than `redis_wait` or
                `timeout`.
        """
        with self._reader(after) as reader:
            while not reader.finished:
                for event in await self._connection.run(reader.read(timeout), timeout):
                    yield event

    async def stream(self, timeout: float | None = None) -> AsyncIterator[str]:
        """Yield the answer's text as it comes, from its start.

            async for text in job.stream():
                print(text, end="")

        Args:
            timeout: Seconds to wait for each event, or None for no limit.

        Raises:
            Error: the job failed, such as with `ContextLength` or `EngineError`; or any error of
                `events`.
        """
        async with aclosing(self.events(timeout=timeout)) as events:
            async for event in events:
                if text := operations.text_of(event):
                    yield text

    async def result(self, timeout: float | None = None) -> results.GenerateResult:
        """Wait for the job to end, and return its result. A cancelled job gives what it had.

        Args:
            timeout: Seconds to wait in all, or None for no limit.

        Raises:
            Error: the job failed, such as with `ContextLength` or `EngineError`.
            WaitTimeout: it did not end within `timeout`. The job goes on.
            NotFound: the job was forgotten, or is past its retention.
            Unavailable: Redis is out of reach for longer than `redis_wait` or `timeout`.
        """
        with self._reader() as reader:
            return await self._connection.run(operations.result(reader, timeout), timeout)

    async def status(self) -> results.JobStatus:
        """Return `queued`, `running`, `done`, `cancelled` or `failed`.

        Raises:
            NotFound: the job was forgotten, or is past its retention.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._connection.run(operations.status(self._jobs, self.id))

    async def position(self) -> Position:
        """Return about how many waiting jobs are `ahead` of this one, and a wait in `seconds`.

        Both are 0 once the job has started. The wait is None until the queue has finished a job.

        Raises:
            NotFound: the job was forgotten, or is past its retention.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._connection.run(self._jobs.position(self.id))

    async def retry(self, job_id: str | None = None) -> "AsyncJob":
        """Enqueue this failed job's request as a new job, and return its handle.

        Args:
            job_id: An id for the new job. Retrying again with the same id returns the same job.

        Raises:
            Conflict: this job has not failed, or `job_id` belongs to another request.
            NotFound: this job is gone, or its request was not kept.
            Error: any error of `generate`, such as `QuotaExceeded`.
        """
        new_id = await self._connection.run(operations.retry(self._jobs, self.id, job_id))
        return AsyncJob(self._connection, self._jobs, self._presence, new_id)

    async def cancel(self) -> bool:
        """Stop the job, or keep it from starting. Return False if it had ended already.

        It does not wait for the worker. `result` does, and gives the answer so far.

        Raises:
            NotFound: the job was forgotten, or is past its retention.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._connection.run(self._jobs.cancel(self.id))

    async def forget(self) -> None:
        """Erase the job's prompt, events and result. A job that has not ended stops.

        Forgetting an unknown job does nothing.

        Raises:
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        await self._connection.run(self._jobs.forget(self.id))

    def _reader(self, after: int | Event = 0) -> Reader:
        return Reader(self._jobs, self._presence, self.id, after)


class AsyncClient:
    """Sends work to one queue. Any number of streams share 18 connections.

    It starts no thread, except for one while jobs with an `unread_timeout` are being read.
    It connects at its first use.

    Args:
        url: Where Redis is: a redis, rediss, unix or sentinel URL.
        queue: The queue, which serves one model.
        **settings: Other client settings, such as `key_prefix` and `redis_wait`. Whatever is left
            out comes from the `LMWORKER_*` variables.

    Raises:
        ConfigError: a setting is unknown or wrong.
    """

    def __init__(self, url: str | None = None, queue: str | None = None, **settings: Any) -> None:
        chosen = ClientSettings.load({"redis_url": url, "queue": queue, **settings})
        self._connection = AsyncConnection(chosen.redis_url, chosen.key_prefix, chosen.redis_wait)
        self._jobs = Jobs(chosen)
        self._presence = Presence(chosen)

    async def generate(
        self, *, model: str | None = None, **fields: Unpack[EnqueueFields]
    ) -> AsyncJob:
        """Enqueue a job, and return its handle without waiting for a worker.

            job = await client.generate(messages=[{"role": "user", "content": "Hi"}])

        What only a worker can find wrong, such as a prompt that is too long, fails the job.

        Args:
            model: A model's name, or `NAME:ADAPTER`, in place of this client's queue. Until the job
                starts, it follows that name to any queue.
            **fields: `prompt` or `messages`, and any other field of the `generate` task, such as
                `max_tokens`. Also the options `job_id`, `priority`, `expires` and `unread_timeout`.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
            NotFound: `model` is not known.
            Conflict: `job_id` belongs to another request or queue.
            QueueFull: the tenant has `max_queue_length` jobs waiting.
            QuotaExceeded: the job is past one of its tenant's limits.
            Unavailable: Redis is full, or is out of reach for longer than `redis_wait`.
        """
        job_id = await self._connection.run(
            operations.enqueue(self._jobs, {**fields, "model": model})
        )
        return AsyncJob(self._connection, self._jobs, self._presence, job_id)

    async def job(self, job_id: str, wait: float = 0) -> AsyncJob:
        """Return a handle on an existing job, which any process may have enqueued.

        Args:
            job_id: The job's `id`, or the task id that a stock Celery client gave it.
            wait: Seconds to wait for it to exist. A job from a stock Celery client or a chain
                exists only once a worker has taken it.

        Raises:
            InvalidRequest: `job_id` cannot be a job's id, or `wait` is negative.
            NotFound: there is no such job after `wait`.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        found = await self._connection.run(operations.find(self._jobs, job_id, wait))
        return AsyncJob(self._connection, self._jobs, self._presence, found)

    async def jobs(
        self,
        tenant: str | None = None,
        status: results.JobStatus | None = None,
        limit: int = listing.PAGE,
        after: str | JobSummary | None = None,
    ) -> list[JobSummary]:
        """Return a page of the queue's jobs, newest first. A short page is the last.

        Args:
            tenant: Only this tenant's.
            status: Only those that are `queued`, `running`, `done`, `cancelled` or `failed`.
            limit: The most jobs to return, up to 1,000.
            after: The last job of the page before, or its id.

        Raises:
            InvalidRequest: an argument is wrong.
            NotFound: `after` is the id of a job that is gone.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        settings = self._jobs.settings
        wanted = {"tenant": tenant, "status": status, "limit": limit, "after": after}
        return await self._connection.run(listing.page(settings, settings.queue, wanted))

    async def cancel_all(self, tenant: str | None = None) -> int:
        """Cancel the queue's jobs and `cache_prefill` tasks, and return how many there were.

        Args:
            tenant: Only this tenant's.

        Raises:
            InvalidRequest: `tenant` cannot be a tenant's name.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._connection.run(self._jobs.cancel_all(tenant))

    async def usage(
        self, tenant: str | None = None, since: Moment | None = None, until: Moment | None = None
    ) -> Usage:
        """Return the jobs and tokens used in all queues, in total and by tenant, model and hour.

        Args:
            tenant: Only this tenant's.
            since: From the hour that has this moment. It is a `datetime`, a `date`, either in
                ISO 8601, or seconds since 1970. With no time zone, it is in UTC.
            until: Only the hours that start before this moment.

        Raises:
            InvalidRequest: an argument is wrong.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._connection.run(usage.read(self._jobs.settings, tenant, since, until))

    async def tenants(self) -> list[Tenant]:
        """Return the tenants that have limits, usage or waiting jobs, by name.

        Raises:
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._connection.run(tenants.every_tenant(self._jobs.settings))

    async def set_limits(self, tenant: str, **limits: float | None) -> Tenant:
        """Change some of a tenant's limits for the whole fleet, and return how it then stands.

            await client.set_limits("acme", weight=2, tokens_per_day=1_000_000)

        Args:
            tenant: Its name.
            **limits: Any of `weight`, `max_running`, `max_waiting`, `highest_priority`,
                `tokens_per_minute`, `tokens_per_day` and `tokens_per_month`. None removes one.

        Raises:
            InvalidRequest: a limit is unknown or wrong.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._connection.run(tenants.set_limits(self._jobs.settings, tenant, limits))

    async def webhooks(self, tenant: str | None = None, status: str | None = None) -> list[Webhook]:
        """Return the newest 1,000 webhooks that no receiver has accepted, from all queues.

        Args:
            tenant: Only this tenant's.
            status: Only those that are `pending`, or those that were `given_up`.

        Raises:
            InvalidRequest: an argument is wrong.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._connection.run(webhooks.undelivered(self._jobs.settings, tenant, status))

    async def embed(
        self,
        *,
        model: str | None = None,
        timeout: float | None = encoding_call.TIMEOUT,
        priority: int | None = None,
        **fields: Unpack[EmbedFields],
    ) -> EmbedResult:
        """Return a vector for each text.

            vectors = client.embed(input=["one text", "another"]).embeddings

        A long list is sent as jobs of 512 texts, which all the queue's workers share.

        Args:
            model: A model's name, in place of this client's queue.
            timeout: Seconds to wait for each of those jobs, or None for no limit.
            priority: 0 is first and 9 is last. A bulk job has 6 at best.
            **fields: `input`, and any of `truncate`, `prompt_name`, `dimensions`, `normalize` and
                `tenant`.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
            ContextLength: a text is too long. The error's `field` has its index.
            Unsupported: the model is not an embedding model.
            Cancelled: the task was cancelled, such as by `cancel_all`.
            QueueFull: the tenant has `max_queue_length` jobs waiting.
            QuotaExceeded: the job is past one of its tenant's limits.
            WaitTimeout: no worker answered within `timeout`.
            Unavailable: Redis is full, or is out of reach for longer than `redis_wait`.
        """
        if "encoding_format" in fields:
            raise InvalidRequest("the client always gives floats", field="encoding_format")
        packed: PackedVectors = await self._encode(
            task_table.EMBED, model, fields, priority, timeout
        )
        return (
            packed.unpacked()
            if len(packed.vectors) <= _QUICK_VECTORS
            else await asyncio.to_thread(packed.unpacked)
        )

    async def rerank(
        self,
        *,
        model: str | None = None,
        timeout: float | None = encoding_call.TIMEOUT,
        priority: int | None = None,
        **fields: Unpack[RerankFields],
    ) -> RerankResult:
        """Return the documents' indices and scores, with the best answer to the query first.

        Args:
            model: A model's name, in place of this client's queue.
            timeout: Seconds to wait for a worker's reply, or None for no limit.
            priority: 0 is first and 9 is last.
            **fields: `query`, `documents`, and any other field of the `rerank` task, such as
                `top_n`.

        Raises:
            Error: any error of `embed`. `Unsupported` means that the model is not a cross-encoder.
        """
        result: RerankResult = await self._encode(
            task_table.RERANK, model, fields, priority, timeout
        )
        return result

    async def render(
        self,
        *,
        model: str | None = None,
        timeout: float | None = TEXT_TIMEOUT,
        **fields: Unpack[RenderFields],
    ) -> results.RenderResult:
        """Return the prompt that `generate` would run for a conversation.

        Args:
            model: A model's name, in place of this client's queue.
            timeout: Seconds to wait for a worker's reply, or None for no limit.
            **fields: `messages`, and any other field of the `render` task, such as `tools`.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
            Unsupported: the model's chat template cannot honour a field.
            QueueFull: `max_queue_length` tasks are waiting.
            WaitTimeout: no worker answered within `timeout`.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._call(task_table.RENDER, model, fields, timeout)

    async def tokenize(
        self,
        *,
        model: str | None = None,
        timeout: float | None = TEXT_TIMEOUT,
        **fields: Unpack[TokenizeFields],
    ) -> results.TokenizeResult:
        """Return the token ids of a text or of a conversation.

        Args:
            model: A model's name, in place of this client's queue.
            timeout: Seconds to wait for a worker's reply, or None for no limit.
            **fields: `text` or `messages`, and any other field of the `tokenize` task.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
            Unsupported: the model's chat template cannot honour a field.
            QueueFull: `max_queue_length` tasks are waiting.
            WaitTimeout: no worker answered within `timeout`.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._call(task_table.TOKENIZE, model, fields, timeout)

    async def detokenize(
        self,
        token_ids: list[int],
        *,
        skip_special_tokens: bool = False,
        model: str | None = None,
        timeout: float | None = TEXT_TIMEOUT,
    ) -> results.DetokenizeResult:
        """Return the text of some token ids.

        Args:
            token_ids: Ids from the model's vocabulary.
            skip_special_tokens: Leave out special tokens, such as the end token.
            model: A model's name, in place of this client's queue.
            timeout: Seconds to wait for a worker's reply, or None for no limit.

        Raises:
            InvalidRequest: an id is not in the vocabulary.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
            QueueFull: `max_queue_length` tasks are waiting.
            WaitTimeout: no worker answered within `timeout`.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        fields = {"token_ids": token_ids, "skip_special_tokens": skip_special_tokens}
        return await self._call(task_table.DETOKENIZE, model, fields, timeout)

    async def capabilities(
        self, *, model: str | None = None, timeout: float | None = TEXT_TIMEOUT
    ) -> results.Capabilities:
        """Return which model the queue's workers serve, and which fields they honour.

        Args:
            model: A model's name, in place of this client's queue.
            timeout: Seconds to wait for a worker's reply, or None for no limit.

        Raises:
            QueueFull: `max_queue_length` tasks are waiting.
            WaitTimeout: no worker answered within `timeout`.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        return await self._call(task_table.CAPABILITIES, model, {}, timeout)

    async def cache_prefill(
        self,
        *,
        model: str | None = None,
        timeout: float | None = PREFILL_TIMEOUT,
        **fields: Unpack[CachePrefillFields],
    ) -> results.CachePrefillResult:
        """Compute a prefix once, and save it under a name for `generate(cache=name)`.

        Args:
            model: A model's name, in place of this client's queue.
            timeout: Seconds to wait until it is saved, or None for no limit.
            **fields: `name`, `prompt` or `messages`, and any other field of the `cache_prefill`
                task.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
            Unsupported: the worker cannot save prompt caches.
            ContextLength: the prefix is longer than the model's context.
            Cancelled: the task was cancelled, such as by `cancel_all`.
            QueueFull: `max_queue_length` tasks are waiting.
            WaitTimeout: no worker answered within `timeout`.
            Unavailable: the worker cannot write to `cache_dir`, or Redis is out of reach.
        """
        return await self._call(task_table.CACHE_PREFILL, model, fields, timeout)

    async def close(self) -> None:
        """Close this event loop's connections. Jobs go on."""
        self._presence.close()
        await self._connection.close()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _encode(
        self,
        task: Task[Any],
        model: str | None,
        fields: Any,
        priority: int | None,
        timeout: float | None,
    ) -> Any:
        call = EncodingCall(
            self._jobs, task, {**fields, "model": model, "priority": priority}, timeout
        )
        return await call.run_async(self._connection)

    async def _call(
        self, task: Task[Result], model: str | None, fields: Any, timeout: float | None
    ) -> Result:
        op = operations.call(self._jobs, task, {**fields, "model": model}, timeout)
        return await self._connection.run(op, timeout)
