"""What is asked and told about tenants: their limits, their usage and their jobs."""

from datetime import datetime
from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from lmworker.errors import Error, QueueFull, QuotaExceeded
from lmworker.protocol.requests import Name, strict_fields
from lmworker.protocol.results import JobStatus, Reply

MOST_JOBS_IN_A_PAGE = 1000
_PASSING_LIMITS = ("max_waiting", "tokens_per_minute")

_Count = Annotated[int, Field(ge=0, le=10**14 - 1)]  # Lua's JSON keeps 14 digits


@strict_fields
class Limits(TypedDict, total=False):
    """A tenant's weight and limits. Each is optional."""

    weight: Annotated[float, Field(ge=0.01, le=1000)]
    """Its share of a busy queue, in proportion to the other tenants' (1)."""
    max_running: _Count
    """The most jobs that it may have running in a queue."""
    max_waiting: _Count
    """The most jobs that it may have waiting in a queue."""
    highest_priority: Annotated[int, Field(ge=0, le=9)]
    """The most urgent priority that it may ask for; 0 is first and 9 is last."""
    tokens_per_minute: Annotated[int, Field(ge=1, le=10**14 - 1)]
    """The rate of prompt and generated tokens that it may keep up."""
    tokens_per_day: _Count
    """Its budget of prompt and generated tokens for each day, in UTC."""
    tokens_per_month: _Count
    """Its budget for each calendar month, in UTC."""


@strict_fields
class OfTenant(TypedDict, total=False):
    """The argument of a method that may be narrowed to one tenant."""

    tenant: Name


@strict_fields
class JobFilter(OfTenant, total=False):
    """The arguments of `Client.jobs`."""

    status: JobStatus
    limit: Annotated[int, Field(ge=1, le=MOST_JOBS_IN_A_PAGE)]
    after: Name


class Tenant(Reply):
    """How a tenant stands. `waiting` and `running` are its jobs in the client's queue."""

    name: str
    limits: Limits
    """Its weight, and those limits that are set."""
    waiting: int
    running: int
    tokens_today: int
    tokens_this_month: int


class _Amounts(Reply):
    jobs: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of `prompt_tokens` that came from a cache."""
    generation_tokens: int = 0


AMOUNTS = tuple(_Amounts.model_fields)


class UsageRow(_Amounts):
    """What one tenant used of one model in one hour. Jobs that never started have no model."""

    tenant: str
    model: str | None
    hour: datetime
    """Its start, in UTC."""


class Usage(_Amounts):
    """The sums of some `rows`, which are in the order of hour, tenant and model."""

    rows: list[UsageRow]


class Position(Reply):
    """Where a job stands in its queue. Both are 0 once a worker has taken it."""

    ahead: int
    """About how many waiting jobs will start before it."""
    seconds: float | None
    """About how long that will take, or None if that cannot be told."""


class JobSummary(Reply):
    """A job in a list."""

    id: str
    tenant: str
    queue: str | None
    status: JobStatus
    paused: bool
    """It has begun, and waits to go on. Its status is `running`."""
    priority: int
    created: datetime
    reason: str | None
    """Its finish reason or its error's code, once it has ended."""
    prompt_tokens: int
    generation_tokens: int


def is_passing(refusal: Error) -> bool:
    """Whether a job that is refused now will be accepted soon, so that a batch should wait."""
    if isinstance(refusal, QuotaExceeded):
        return refusal.field in _PASSING_LIMITS and refusal.retry_after is not None
    return isinstance(refusal, QueueFull)


def another_tenant(own: str) -> Error:
    """The error for a request that names a tenant other than its key's."""
    return Error.from_code("forbidden", f"tenant: this key belongs to {own}", field="tenant")
