"""What every route works with."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from starlette.requests import Request

from lmworker.client.asynchronous import AsyncJob
from lmworker.client.router import Router
from lmworker.gateway.callers import Caller
from lmworker.gateway.http import read_object
from lmworker.gateway.keys import Keys
from lmworker.gateway.request_log import note_job
from lmworker.journal.jobs import Jobs, Origin, not_found
from lmworker.journal.stored import Stored
from lmworker.protocol import webhooks
from lmworker.protocol.names import Target
from lmworker.protocol.requests import JOB_ID
from lmworker.settings import GatewaySettings

T = TypeVar("T")
_Kind = TypeVar("_Kind", bound=Stored)


class Gateway:
    """The settings, the connections to Redis, and the steps that several routes share."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.prefix = settings.key_prefix
        self.router = Router(settings)
        self.run = self.router.connection.run
        self.keys = Keys(settings, self.router)
        self.jobs = Jobs(settings)

    async def body(self, request: Request, translate: Callable[[dict[str, Any]], T]) -> T:
        """What `translate` makes of the JSON object in a request's body."""
        return await read_object(request, self.settings, translate)

    async def enqueue(
        self,
        caller: Caller,
        target: Target,
        fields: Mapping[str, Any],
        origin: Origin | None = None,
    ) -> AsyncJob:
        """Send a job of the caller's."""
        await self.check_webhook(fields.get(webhooks.FIELD))
        return await self.router.generate(target, caller.as_own(fields), origin)

    async def check_webhook(self, url: Any) -> None:
        """A gateway with no `webhook_hosts` of its own goes by those of the workers."""
        if url is None:
            return
        hosts = set(self.settings.webhook_hosts)
        if not hosts:
            workers = (await self.router.fleet()).workers
            if not workers:  # the one that comes will check it
                webhooks.check_form(url)
                return
            hosts = {host for worker in workers for host in worker.webhook_hosts}
        webhooks.check(url, hosts)

    async def job(self, caller: Caller, job_id: str) -> AsyncJob:
        """A handle on the caller's job. Anyone else's job is `not_found`, like an unknown one."""
        if not await self.keys.owns(caller, job_id):
            raise not_found(job_id[:128])
        note_job(job_id)
        return self.router.job(job_id)

    async def stored(self, caller: Caller, kind: type[_Kind], its_id: str) -> _Kind:
        """The same for the record of a file or a batch."""
        if re.fullmatch(JOB_ID, its_id):
            found = await self.run(kind.load(self.prefix, its_id))
            if caller.owns(its_id, found.tenant):
                return found
        raise kind.not_found(its_id)
