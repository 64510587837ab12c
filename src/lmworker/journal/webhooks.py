"""The webhooks that have yet to arrive. `lua/webhooks.lua` queues each as its subject ends."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel

from lmworker.errors import InvalidRequest, NotFound, Unsupported
from lmworker.journal.jobs import Jobs
from lmworker.journal.scripts import as_dict, script
from lmworker.journal.tenants import checked_name
from lmworker.protocol.webhooks import Subject, Webhook
from lmworker.settings import ClientSettings
from lmworker.transport.steps import Command, Op, milliseconds

FORMAT = 1
MOST_LISTED = 1000
_PAGE = 200
_CUT_SHORT = ("length", "timeout")


class Announcement(BaseModel):
    """A webhook as Redis has it. Times are milliseconds on Redis's clock."""

    name: str
    v: int
    receiver: str
    url: str
    kind: Subject
    subject: str
    tenant: str
    outcome: str
    """The status with which its job or its batch has ended."""
    reason: str
    created: int
    since: int
    """When its day of attempts began."""
    status: Literal["pending", "given_up"]
    attempts: int
    last_error: str | None = None

    @property
    def id(self) -> str:
        """Its `webhook-id`."""
        return f"evt_{hashlib.sha256(self.name.encode()).hexdigest()[:32]}"

    @property
    def type(self) -> str:
        """The event's type. Those of responses and batches are OpenAI's."""
        if self.outcome != "done":
            return f"{self.kind}.{self.outcome}"
        is_incomplete = self.kind == "response" and self.reason in _CUT_SHORT
        return f"{self.kind}.{'incomplete' if is_incomplete else 'completed'}"

    @property
    def created_at(self) -> datetime:
        """When its subject ended."""
        return datetime.fromtimestamp(self.created / 1000, UTC)

    def body(self) -> str:
        """What is sent. It has no prompt and no answer, since it can outlast their retention."""
        data = {"id": self.subject, "tenant": self.tenant}
        if self.reason:
            data["code" if self.outcome == "failed" else "finish_reason"] = self.reason
        event = {
            "id": self.id,
            "object": "event",
            "type": self.type,
            "created_at": self.created // 1000,
            "timestamp": f"{self.created_at:%Y-%m-%dT%H:%M:%SZ}",
            "data": data,
        }
        return json.dumps(event, separators=(",", ":"))

    def summary(self) -> Webhook:
        """As a list shows it."""
        shown = self.model_dump(include=set(Webhook.model_fields) - {"created"})
        return Webhook(id=self.id, type=self.type, created=self.created_at, **shown)


def due_receivers() -> Op[dict[str, float]]:
    """The receivers that have a webhook to be sent, each with the seconds that it has waited."""
    return {receiver: late / 1000 for receiver, late in (yield script("due_receivers", {}))}


def end_overdue_jobs(jobs: Jobs) -> Op[None]:
    """End the jobs that no worker has started in time, so that they are announced."""
    for job_id in (yield script("overdue_subjects", {})):
        with suppress(NotFound, Unsupported):
            yield from jobs.look(job_id, is_reading=False)


def take(
    receiver: str, count: int, lease: float, overdue_by: float = 0
) -> Op[tuple[int, list[Announcement]]]:
    """Begin an attempt for some of a receiver's webhooks. Redis's time comes with them."""
    terms = {"lease": milliseconds(lease), "overdue_by": round(overdue_by * 1000)}
    now, found = yield script("take_webhooks", {"receiver": receiver, "count": count, **terms})
    return int(now), _readable(found)


def settle(webhook: Announcement, error: str | None, retry_in: float | None) -> Op[None]:
    """End an attempt. With an error and no `retry_in`, the webhook is given up."""
    arguments = {
        "name": webhook.name,
        "receiver": webhook.receiver,
        "attempt": webhook.attempts,
        "error": error,
        "retry_in": retry_in and milliseconds(retry_in),
    }
    yield script("settle_webhook", arguments)


def undelivered(
    settings: ClientSettings,
    tenant: str | None,
    status: Any,
    may_see: Callable[[str], bool] = lambda subject: True,
) -> Op[list[Webhook]]:
    """The newest webhooks that are pending or given up, or only those with one `status`."""
    if status not in (None, "pending", "given_up"):
        raise InvalidRequest("should be pending or given_up", field="status")
    checked_name(tenant, settings)

    def is_wanted(each: Announcement) -> bool:
        matches = tenant in (None, each.tenant) and status in (None, each.status)
        return matches and may_see(each.subject)

    return [each.summary() for each in (yield from _search(settings, is_wanted, MOST_LISTED))]


def resend(settings: ClientSettings, ids: set[str], tenant: str | None) -> Op[list[Webhook]]:
    """Send webhooks that were given up again: those with these ids, or else all of a tenant's."""
    checked_name(tenant, settings)

    def is_wanted(each: Announcement) -> bool:
        is_named = each.id in ids if ids else tenant in (None, each.tenant)
        return is_named and each.status == "given_up"

    found = yield from _search(settings, is_wanted, None)
    for each in found:
        yield script("resend_webhook", {"name": each.name})
    return [each.summary() for each in found]


def _search(
    settings: ClientSettings, is_wanted: Callable[[Announcement], bool], limit: int | None
) -> Op[list[Announcement]]:
    prefix = settings.key_prefix
    names = (yield Command(["ZRANGE", f"{prefix}:webhooks", 0, -1]))[::-1]
    found: list[Announcement] = []
    for start in range(0, len(names), _PAGE):
        some = names[start : start + _PAGE]
        keys = [f"{prefix}:webhook:{name}" for name in some]
        hashes = yield script("read_hashes", {"keys": keys})
        found += filter(is_wanted, _readable(list(zip(some, hashes, strict=True))))
        if limit and len(found) >= limit:
            break
    return found[:limit]


def _readable(found: list[tuple[str, list[str]]]) -> list[Announcement]:
    """One of a later format is left to a worker of that release."""
    hashes = [{"name": name, **as_dict(flat)} for name, flat in found if flat]
    return [Announcement.model_validate(each) for each in hashes if int(each["v"]) <= FORMAT]
