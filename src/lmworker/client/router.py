"""A client of every queue at once, which finds a model's queue from the live workers."""

import asyncio
import functools
import math
import time
from collections.abc import Mapping
from typing import Any

from lmworker.client import operations
from lmworker.client.asynchronous import AsyncJob
from lmworker.errors import InvalidRequest, NotFound, Unavailable
from lmworker.journal import census
from lmworker.journal.async_link import AsyncLink
from lmworker.journal.jobs import Jobs
from lmworker.results import Reply
from lmworker.settings import ClientSettings

_FRESH_SECONDS = 1


class NoWorkers(Unavailable):
    """So nothing says which queue has a model."""


class Router:
    """All its queues share one link. A model of None means the queue of its settings."""

    def __init__(self, settings: ClientSettings) -> None:
        self.settings = settings
        self.link = AsyncLink(settings.redis_url, settings.key_prefix, settings.redis_wait)
        self._jobs = functools.cache(lambda name: Jobs(settings.model_copy(update={"queue": name})))
        self._models: dict[str, str] = {}
        self._seen = -math.inf
        self._looking: asyncio.Task[None] | None = None

    async def models(self, since: float | None = None) -> dict[str, str]:
        """Each live model's queue, as seen within the last second or since a time."""
        since = since or time.monotonic() - _FRESH_SECONDS
        while self._seen < since:
            if self._looking is None or self._looking.done():
                self._looking = asyncio.create_task(self._look())
            await asyncio.shield(self._looking)  # others may be waiting for the same look
        return self._models

    async def queue_for(self, model: Any) -> str:
        """A model is known by its name, or by its queue's."""
        if model is None:
            return self.settings.queue
        if not isinstance(model, str):
            raise InvalidRequest("model: should be a string")
        for since in (None, time.monotonic()):
            models = await self.models(since)
            if model in models or model in models.values():
                return models.get(model, model)
        if not models:
            raise NoWorkers("model: no worker is up, so none is served")
        raise NotFound(
            f"model: {model[:200]!a} is not served; there is {', '.join(sorted(models))}"
        )

    def job(self, job_id: str) -> AsyncJob:
        """A handle on any queue's job, which need not exist."""
        return AsyncJob(self.link, self._jobs(self.settings.queue), job_id)

    async def generate(self, queue: str, fields: Mapping[str, Any]) -> AsyncJob:
        """As `AsyncClient.generate`."""
        return self.job(await self.link.run(operations.generate(self._jobs(queue), fields)))

    async def call(self, queue: str, method: str, fields: Mapping[str, Any]) -> Reply:
        """Run a text task."""
        op = operations.call(self._jobs(queue), method, fields, Reply, operations.TEXT_TIMEOUT)
        return await self.link.run(op)

    async def _look(self) -> None:
        began, fleet = time.monotonic(), await self.link.run(census.workers())
        self._seen, self._models = began, fleet.queues_by_model(self.settings.queue)
