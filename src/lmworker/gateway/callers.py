"""Who has sent a request, and which jobs are theirs.

A job's id ends with a signature by its maker, so for most requests nothing needs to be looked up.
"""

import hmac
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from lmworker.errors import InvalidRequest
from lmworker.protocol.requests import DEFAULT_TENANT
from lmworker.protocol.tenants import another_tenant

_LONGEST_IDEMPOTENCY_KEY = 255


class Caller(NamedTuple):
    """The holder of one of `api_keys`, or of any key of one tenant.

    If the gateway has no keys, one caller with no secret owns every job and may name any tenant.
    """

    secret: bytes = b""
    tenant: str = DEFAULT_TENANT
    is_whole_tenant: bool = False
    """All of its tenant's jobs are its own, however they were enqueued."""

    def new_id(self, idempotency_key: str | None = None, prefix: str = "") -> str:
        """An id that is signed as this caller's. One idempotency key always gives one id."""
        if idempotency_key is None:
            start = secrets.token_hex(16)
        elif 0 < len(idempotency_key) <= _LONGEST_IDEMPOTENCY_KEY:
            start = self._sign("again", idempotency_key)
        else:
            raise InvalidRequest(
                f"should be 1 to {_LONGEST_IDEMPOTENCY_KEY} long", field="Idempotency-Key"
            )
        start = prefix + start
        return f"{start}-{self._sign('made', start)[:16]}"

    def has_made(self, job_id: str) -> bool:
        """Whether `new_id` gave this caller that id."""
        start, _, signature = job_id.rpartition("-")
        return not self.secret or same(signature, self._sign("made", start)[:16])

    def owns(self, its_id: str, tenant: str) -> bool:
        """Whether something that belongs to a tenant is this caller's."""
        return self.has_made(its_id) or (self.is_whole_tenant and tenant == self.tenant)

    def may_list(self, its_id: str) -> bool:
        """The same for something on a list of this caller's tenant."""
        return self.owns(its_id, self.tenant)

    def token(self, job_id: str) -> str:
        """Lets a browser read one job's events. An EventSource can send no header."""
        return self._sign("read", job_id)

    def tenant_for(self, named: Any) -> Any:
        """The tenant that a request is about, if it names this one or None."""
        if not self.secret:
            return named
        if named not in (None, self.tenant):
            raise another_tenant(self.tenant)
        return self.tenant

    def as_own(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A job's fields, with this caller's tenant."""
        return {**fields, "tenant": self.tenant_for(fields.get("tenant"))}

    def _sign(self, purpose: str, text: str) -> str:
        return hmac.new(self.secret, f"{purpose}:{text}".encode(), "sha256").hexdigest()[:32]


def same(given: str, known: str) -> bool:
    """Compare two secrets, in a time that tells nothing of them."""
    return hmac.compare_digest(given.encode(), known.encode())
