"""Where a webhook may go, and what is told about one that has not arrived."""

import re
from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal

from lmworker.errors import InvalidRequest
from lmworker.protocol.results import Reply
from lmworker.settings.client import HOST_AND_PORT

FIELD = "webhook_url"
_LONGEST_URL = 2048
_USUAL_PORTS = {"http": 80, "https": 443}
# This is far stricter than a URL parser, so that no two parsers can find different hosts in it.
_URL = re.compile(rf"(?P<scheme>https?)://{HOST_AND_PORT}(?:[/?][!-\[\]-~]*)?")

Subject = Literal["job", "response", "batch"]


class Webhook(Reply):
    """A webhook that no receiver has accepted yet."""

    id: str
    """Its `webhook-id`, which is the same in every attempt."""
    type: str
    """Such as `job.completed`."""
    subject: str
    """The id of the job, response or batch that has ended."""
    tenant: str
    url: str
    created: datetime
    status: Literal["pending", "given_up"]
    attempts: int
    last_error: str | None


def is_url(value: Any) -> bool:
    """Whether a value has the form of a `webhook_url`."""
    if not isinstance(value, str) or len(value) > _LONGEST_URL:
        return False
    match = _URL.fullmatch(value)
    return match is not None and 0 < int(match["port"] or 1) < 2**16


def is_allowed(url: str, hosts: Collection[str]) -> bool:
    """Whether `webhook_hosts` has a URL's host. An entry with no port allows every port."""
    match = _URL.fullmatch(url)
    if not match:
        return False
    host = match["host"].lower()
    port = int(match["port"] or _USUAL_PORTS[match["scheme"]])
    names = [host, *(f"*{host[dot.start() :]}" for dot in re.finditer(r"\.", host))]
    return any(name in hosts or f"{name}:{port}" in hosts for name in names)


def check_form(url: Any) -> None:
    """Raise `InvalidRequest` unless `is_url`."""
    if not is_url(url):
        raise InvalidRequest(
            f"should be an http or https URL of at most {_LONGEST_URL} characters",
            field=FIELD,
            hint="give no user name, and percent-encode spaces and other scripts",
        )


def check(url: Any, hosts: Collection[str]) -> None:
    """Raise `InvalidRequest` unless a URL may be called."""
    check_form(url)
    if not is_allowed(url, hosts):
        cause = "its host is not in webhook_hosts" if hosts else "webhook_hosts is empty"
        raise InvalidRequest(cause, field=FIELD, hint="the workers' operator sets that")
