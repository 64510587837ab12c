"""Who may call: the holders of `api_keys`, and of the keys that are stored in Redis."""

import asyncio
import hashlib
import re
from contextlib import suppress
from typing import Any

from starlette.requests import Request

from lmworker.client.router import Router
from lmworker.errors import Error, Unavailable
from lmworker.gateway.callers import Caller, same
from lmworker.host.ports import is_loopback
from lmworker.journal.api_keys import ApiKeys, Holder, StoredKey
from lmworker.journal.jobs import Jobs
from lmworker.protocol.requests import JOB_ID
from lmworker.settings import GatewaySettings
from lmworker.transport.steps import Op

_LOOKUP_SECONDS = 0.5
"""If Redis takes longer, its last answer stands. The request can then wait with keep-alives."""


def may_be_open(settings: GatewaySettings) -> bool:
    """Whether callers need no key, as long as none is stored."""
    is_private = is_loopback(settings.gateway_host)
    return not settings.api_keys and (is_private or settings.allow_anonymous)


class Keys:
    """A stored key is looked up for every request, so that revoking it takes effect at once."""

    def __init__(self, settings: GatewaySettings, router: Router) -> None:
        self._origins = settings.cors_origins
        self._connection = router.connection
        self._jobs = Jobs(settings)
        self._stored = ApiKeys(settings)
        # Ids reach browsers, so guessing a weak key from one is made slow.
        self._from_settings = {
            key: Caller(hashlib.scrypt(key.encode(), salt=b"lmworker", n=2**12, r=8, p=1))
            for key in settings.api_keys
        }
        self._needs_keys: bool | None = None if may_be_open(settings) else True
        """None until Redis has said. Once true it stays so, even if Redis loses the keys."""
        self._last_found: dict[str, tuple[StoredKey, Holder]] = {}

    async def start(self) -> None:
        """Learn whether keys are needed, so that an outage need not hold the first request up."""
        with suppress(Unavailable):
            if not self._needs_keys:
                self._needs_keys = await self._connection.run(self._stored.exist(), timeout=0)

    async def caller(self, request: Request) -> Caller:
        """Who sent a request, or raise."""
        if not self._needs_keys:
            exist = await self._look_up(self._stored.exist(), self._needs_keys)
            self._needs_keys = self._needs_keys or exist
        if not self._needs_keys:
            # Any page in a browser on this machine can reach loopback.
            origin = request.headers.get("origin")
            if origin and not {origin, "*"} & set(self._origins):
                raise Error.from_code("forbidden", f"{origin[:200]!a} is not in cors_origins")
            return Caller()
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        bearer = given if scheme.lower() == "bearer" else ""
        for key in filter(None, [bearer, request.headers.get("x-api-key")]):
            if caller := await self._holder_of(key.strip()):
                return caller
        raise Error.from_code(
            "invalid_api_key", "send a valid key as Authorization: Bearer KEY, or as x-api-key"
        )

    async def reader(self, request: Request, job_id: str) -> Caller:
        """Who reads a job's events: the owner of the URL's token, or else as in `caller`."""
        token = request.query_params.get("token", "")
        for caller in self._from_settings.values():
            if same(token, caller.token(job_id)):
                return caller
        if token and re.fullmatch(JOB_ID, job_id):
            tenant = await self._connection.run(self._jobs.tenant_of(job_id))
            holder = await self._connection.run(self._stored.holder(tenant)) if tenant else None
            if holder and same(token, _caller_for(holder).token(job_id)):
                return _caller_for(holder)
        return await self.caller(request)

    async def owns(self, caller: Caller, job_id: str) -> bool:
        """Whether a job is the caller's."""
        if not re.fullmatch(JOB_ID, job_id):
            return False
        if caller.has_made(job_id):
            return True
        if not caller.is_whole_tenant:
            return False
        return await self._connection.run(self._jobs.tenant_of(job_id)) == caller.tenant

    async def _holder_of(self, text: str) -> Caller | None:
        for key, caller in self._from_settings.items():
            if same(text, key):
                return caller
        found = await self._look_up(self._stored.find(text), self._last_found.get(text))
        if found is None or not found[0].works:
            self._last_found.pop(text, None)
            return None
        self._last_found[text] = found
        return _caller_for(found[1])

    async def _look_up(self, question: Op[Any], last_answer: Any) -> Any:
        if last_answer is None:
            return await self._connection.run(question)
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                return await self._connection.run(question, timeout=0)
        except (Unavailable, TimeoutError):
            return last_answer


def _caller_for(holder: Holder) -> Caller:
    return Caller(holder.secret.encode(), holder.tenant, is_whole_tenant=True)
