"""A client of every queue at once, which finds a model's queue by its name or its workers."""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any

from lmworker.client import encoding_call, operations
from lmworker.client.asynchronous import AsyncJob
from lmworker.errors import Unavailable
from lmworker.journal import worker_registry
from lmworker.journal.jobs import Jobs, Origin
from lmworker.journal.presence import Presence
from lmworker.journal.record import read_any_outcome
from lmworker.protocol.encodings import Encoded
from lmworker.protocol.names import Target, checked_model, split_model
from lmworker.protocol.reports import FleetStatus
from lmworker.protocol.results import GenerateResult, Reply
from lmworker.protocol.task_table import GENERATE, Task
from lmworker.settings import ClientSettings
from lmworker.transport.async_connection import AsyncConnection

_FRESH_SECONDS = 1
_RETURN_SECONDS = 5
"""Workers' reports lapse in an outage of Redis. This long after it, they are all back."""
_RETRY_SECONDS = 0.25


class Router:
    """Sends work to any queue, over one set of connections.

    Args:
        settings: Where Redis is. Its `queue` is the one for requests that name no model.
    """

    def __init__(self, settings: ClientSettings) -> None:
        self.settings = settings
        self.connection = AsyncConnection(
            settings.redis_url, settings.key_prefix, settings.redis_wait
        )
        self._jobs = Jobs(settings)
        self._presence = Presence(settings)
        self._fleet = FleetStatus(workers=[], queues=[])
        self._models: dict[str, str] = {}
        self._targets: dict[str, Target] = {}
        self._seen = -math.inf
        self._missed_at: dict[str, float] = {}
        """When each model or queue that has had a worker was first found without one."""
        self._outage_ended_at = -math.inf
        self._looking: asyncio.Task[None] | None = None

    async def models(self, since: float | None = None) -> dict[str, str]:
        """Return the queue of each name, and of each other model that has a worker.

        Args:
            since: The answer is no older than this `time.monotonic`. By default, a second ago.

        Raises:
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        since = since or time.monotonic() - _FRESH_SECONDS
        while self._seen < since:
            if self._looking is None or self._looking.done():
                self._looking = asyncio.create_task(self._look())
            await asyncio.shield(self._looking)  # others may be waiting for the same look
        return self._models

    async def find(self, model: Any) -> Target:
        """Return where a model's requests go.

        A model with no name that has just gone missing gets a few seconds to come back, as does
        any model just after an outage of Redis.

        Args:
            model: A name, a worker's model or a queue, with any `:ADAPTER`. None is the queue of
                the settings.

        Raises:
            InvalidRequest: `model` is not a string.
            NoWorkers: no worker is up, and no name is known.
            NotFound: there are only other models.
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        if model is None:
            return Target(self.settings.queue)
        checked_model(model)
        await self.models()
        if not split_model(model, self._targets):
            await self.models(since=time.monotonic())
        while not split_model(model, self._targets) and self._may_return(model):
            since = time.monotonic()
            await asyncio.sleep(_RETRY_SECONDS)
            await self.models(since)
        return self._fleet.find(model, self.settings.queue)

    async def fleet(self) -> FleetStatus:
        """Return the workers as they were a second ago at most.

        Raises:
            Unavailable: Redis is out of reach for longer than `redis_wait`.
        """
        await self.models()
        return self._fleet

    def job(self, job_id: str) -> AsyncJob:
        """Return a handle on any queue's job, without checking that the job exists.

        Args:
            job_id: The job's `id`.
        """
        return AsyncJob(self.connection, self._jobs, self._presence, job_id)

    async def generate(
        self,
        target: Target,
        fields: Mapping[str, Any],
        origin: Origin | None = None,
        task: Task[Reply] = GENERATE,
    ) -> AsyncJob:
        """Enqueue a job, and return its handle without waiting for a worker.

        Args:
            target: From `find`.
            fields: The arguments of `AsyncClient.generate`.
            origin: What to keep in the job's record.
            task: Another of `JOBS`, with its own fields. Read its job with `outcome`.

        Raises:
            Error: any error of `AsyncClient.generate`.
        """
        job_id = await self.connection.run(
            operations.enqueue(self._jobs, {**fields, "model": target}, origin, task)
        )
        return self.job(job_id)

    async def outcome(self, job: AsyncJob) -> GenerateResult | Encoded:
        """Wait for any task's job to end, and return its result.

        Args:
            job: From `generate`.

        Raises:
            Error: any error of `AsyncJob.result`.
        """
        with job._reader() as reader:
            return read_any_outcome(await self.connection.run(reader.outcome(None)))

    async def encode(self, target: Target, task: Task[Reply], fields: Mapping[str, Any]) -> Encoded:
        """Run `embed` or `rerank`. Cancelling this stops its jobs.

        Args:
            target: From `find`.
            task: One of the two.
            fields: That task's fields, and any `priority`.

        Raises:
            Error: any error of `AsyncClient.embed`.
        """
        routed = {**fields, "model": target}
        call = encoding_call.EncodingCall(self._jobs, task, routed, encoding_call.TIMEOUT)
        return await call.run_async(self.connection)

    async def call(self, target: Target, task: Task[Reply], fields: Mapping[str, Any]) -> Any:
        """Run a task that needs no forward pass, and return its result as JSON values.

        Args:
            target: From `find`.
            task: One of `TEXT_TASKS`.
            fields: That task's fields.

        Raises:
            WaitTimeout: no worker answered within 60 s.
            Error: any other error of the `AsyncClient` method of that name.
        """
        routed = {**fields, "model": target}
        op = operations.call_for_json(self._jobs, task, routed, operations.TEXT_TIMEOUT)
        return await self.connection.run(op)

    def _may_return(self, model: str) -> bool:
        parts = split_model(model, self._missed_at)
        missed_at = self._missed_at[parts[0]] if parts else -math.inf
        return time.monotonic() < max(missed_at, self._outage_ended_at) + _RETURN_SECONDS

    async def _look(self) -> None:
        began = time.monotonic()
        try:
            fleet = await self.connection.run(worker_registry.workers(), timeout=0)
            # A partition that heals in time shows only as a slow reply.
            was_away = time.monotonic() > began + _FRESH_SECONDS
        except Unavailable:
            fleet = await self.connection.run(worker_registry.workers())
            was_away = True
        now = time.monotonic()
        if was_away:
            self._outage_ended_at = now
        targets = fleet.targets(self.settings.queue)
        for name in self._targets.keys() - targets.keys():
            self._missed_at[name] = now
        self._fleet = fleet
        self._targets = targets
        self._models = fleet.listed(self.settings.queue)
        self._seen = began
