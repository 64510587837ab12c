"""Sends webhooks, on an event loop and a thread of their own.

A worker sends those of any queue, if its `webhook_hosts` allow them. Redis keeps each until its
receiver has accepted it, so a worker's death only has it sent again.
"""

import asyncio
import logging
import random
import threading
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp
from standardwebhooks.webhooks import Webhook as Signer
from yarl import URL

from lmworker.errors import Unavailable
from lmworker.journal import webhooks
from lmworker.journal.jobs import Jobs
from lmworker.journal.webhooks import Announcement
from lmworker.protocol.webhooks import is_allowed
from lmworker.settings import Settings
from lmworker.transport.async_connection import AsyncConnection

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 15
_LEASE_SECONDS = TIMEOUT_SECONDS + 3
_POLL_SECONDS = 0.2
_LAST_SECONDS = 2
"""How long a stopping worker goes on sending."""
_MOST_FOR_A_RECEIVER = 64
_MOST_AT_ONCE = 512
"""Each is a socket, and a process may usually open 1,024 files."""
_FIRST_WAIT = 2
_LONGEST_WAIT = 3600
_GIVE_UP_AFTER = 86400
_GONE = 410


def next_wait(attempts: int, seconds_so_far: float) -> float | None:
    """Seconds until the next attempt, or None to give up. Each wait is thrice the one before."""
    if seconds_so_far >= _GIVE_UP_AFTER:
        return None
    wait = min(_FIRST_WAIT * 3.0 ** min(attempts - 1, 16), _LONGEST_WAIT)
    return wait * random.uniform(0.8, 1)  # so that those that failed together come back apart


class WebhookSender:
    """Call `run` on a thread."""

    def __init__(self, settings: Settings) -> None:
        self._hosts = settings.webhook_hosts
        self._jobs = Jobs(settings)
        self._signers = [Signer(secret) for secret in settings.webhook_secret]
        self._connection = AsyncConnection(settings.redis_url, settings.key_prefix, _LEASE_SECONDS)
        self._sending: set[asyncio.Task[None]] = set()
        self._open = Counter[str]()
        """How many attempts are under way, by receiver."""

    def run(self, ended: threading.Event) -> None:
        """Send until `ended`."""
        asyncio.run(self._serve(ended))

    async def _serve(self, ended: threading.Event) -> None:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS, ceil_threshold=_LEASE_SECONDS),
        ) as session:
            is_last_round = False
            while not is_last_round:
                is_last_round = ended.is_set()
                has_more = False
                with suppress(Unavailable):  # the heartbeat says so
                    has_more = await self._start_those_due(session)
                await asyncio.sleep(_POLL_SECONDS / 10 if has_more else _POLL_SECONDS)
            if self._sending:
                await asyncio.wait(self._sending, timeout=_LAST_SECONDS)
            for task in self._sending:
                task.cancel()

    async def _start_those_due(self, session: aiohttp.ClientSession) -> bool:
        """Returns whether it has started any."""
        has_started = False
        await self._connection.run(webhooks.end_overdue_jobs(self._jobs), timeout=0)
        due = await self._connection.run(webhooks.due_receivers(), timeout=0)
        for receiver, seconds_late in due.items():
            origin = receiver.partition(" ")[0]
            # Another worker may allow what this one does not, so that is left alone for a day.
            overdue_by = 0 if is_allowed(origin, self._hosts) else _GIVE_UP_AFTER
            room = self._room_for(receiver)
            if room < 1 or seconds_late < overdue_by:
                continue
            taking = webhooks.take(receiver, room, _LEASE_SECONDS, overdue_by)
            now, taken = await self._connection.run(taking, timeout=0)
            for webhook in taken:
                has_started = True
                self._open[receiver] += 1
                task = asyncio.create_task(self._attempt(session, webhook, now))
                self._sending.add(task)
                task.add_done_callback(self._sending.discard)
        return has_started

    def _room_for(self, receiver: str) -> int:
        """Half of the sockets are kept for receivers that have no attempt under way."""
        if len(self._sending) >= _MOST_AT_ONCE:
            return 0
        shared = _MOST_AT_ONCE // 2 - len(self._sending)
        return max(1, min(_MOST_FOR_A_RECEIVER, shared // 2)) - self._open[receiver]

    async def _attempt(
        self, session: aiohttp.ClientSession, webhook: Announcement, now: int
    ) -> None:
        retry_in = next_wait(webhook.attempts, (now - webhook.since) / 1000)
        error = None
        try:
            if is_allowed(webhook.url, self._hosts):
                status = await self._post(session, webhook)
                error = _complaint_about(status)
                retry_in = None if status == _GONE else retry_in
            else:
                error = "its host is not in webhook_hosts"
                retry_in = None
        except TimeoutError:
            error = f"no reply in {TIMEOUT_SECONDS} s"
        except (aiohttp.ClientError, ValueError) as failure:
            error = type(failure).__name__  # its text may have the URL, and a secret in that
        finally:
            self._open -= Counter([webhook.receiver])
        if error and (retry_in is None or webhook.attempts == 1):
            verdict = "is given up" if retry_in is None else "will be sent again"
            log.warning("The webhook of %s %s: %s", webhook.subject, verdict, error)
        with suppress(Unavailable):  # then it is sent again after its lease
            await self._connection.run(webhooks.settle(webhook, error, retry_in))

    async def _post(self, session: aiohttp.ClientSession, webhook: Announcement) -> int:
        body = webhook.body()
        sent_at = datetime.now(UTC)
        signatures = [signer.sign(webhook.id, sent_at, body) for signer in self._signers]
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "lmworker",
            "webhook-id": webhook.id,
            "webhook-timestamp": str(int(sent_at.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
        url = URL(webhook.url, encoded=True)
        request = session.post(url, data=body.encode(), headers=headers, allow_redirects=False)
        async with request as reply:
            return reply.status


def _complaint_about(status: int) -> str | None:
    if 200 <= status < 300:
        return None
    if 300 <= status < 400:
        return f"HTTP {status}, and redirects are not followed"
    return f"HTTP {status}"
