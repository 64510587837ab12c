"""What a worker does to a job that it holds. Every write is fenced by the claim's owner."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lmworker.errors import Error
from lmworker.journal.ending import Ending, celery_state, state_after
from lmworker.journal.jobs import Jobs
from lmworker.journal.record import Record, read_any_outcome
from lmworker.journal.scripts import script
from lmworker.settings import Settings
from lmworker.transport.steps import Argument, Op, milliseconds

ClaimVerdict = Literal["yours", "ended", "later", "mismatch", "drop", "moved"]
"""`later`: its owner still lives. `mismatch`: another model began it. `drop`: a second send.
`moved`: its message was in the wrong lane, and is now in its own."""
WriteVerdict = Literal["ok", "cancel", "full", "behind", "damaged", "fenced", "forgotten"]
"""`ok` and `cancel` have been written. `behind`: Redis has lost earlier events. `damaged`: it has
lost the record too. `fenced`: the job has another owner."""


@dataclass(frozen=True)
class ClaimRequest:
    """What a worker knows of a job from its message."""

    job_id: str
    owner: str
    """The tag under which the worker holds the message."""
    message_id: str
    """The same for every delivery of one send."""
    digest: str = ""
    """The request's hash. It is empty for a ticket, whose request is in the record."""
    has_no_body: bool = False
    """The request could not be read, so `digest` may differ from an earlier delivery's."""
    marks: Collection[str] = ()
    """The job is cancelled if any of these has been revoked."""
    retention: int | None = None
    expires: int | None = None
    ignore_result: bool = False
    tenant: str | None = None
    """The one that a stock client's request names, if that could be read."""
    webhook_url: str | None = None
    """The same, if the worker may call it."""
    highest_priority: int | None = None
    """If its message has a higher one, it goes back to the queue with this."""


class Used(NamedTuple):
    """All that a job has used so far."""

    model: str
    prompt_tokens: int
    cached_tokens: int
    generation_tokens: int


@dataclass
class Write:
    """What a job has that its journal lacks. Sending it twice writes it once."""

    job_id: str
    owner: str
    after: int
    """The seq after which `events` go."""
    events: list[str] = field(default_factory=list)
    fields: dict[str, Argument] = field(default_factory=dict)
    """Values for the job's record."""
    ending: Ending | None = None
    used: Used | None = None
    """With these events."""
    mark: str = ""
    """The mark that says that the job has been forgotten."""
    confirmed_at: int = 0
    """When the last write that Redis confirmed was made, on Redis's clock."""
    made_at: int = 0
    is_renewal: bool = False
    """It only renews the lease, while the job's events wait or go by another connection."""

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        size = sum(map(len, self.events))
        if self.fields:
            size += sum(len(value) for value in self.fields.values() if isinstance(value, str))
        if self.ending:
            size += len(self.ending.outcome) + len(self.ending.celery_state)
        return size

    def for_lua(self) -> dict[str, Any]:
        """Its entry in the arguments of `lua/write.lua`."""
        entry = {
            "job_id": self.job_id,
            "owner": self.owner,
            "after": self.after,
            "events": self.events,
            "fields": self.fields,
            "mark": self.mark,
            "confirmed_at": self.confirmed_at,
        }
        if self.ending:
            entry["ending"] = self.ending._asdict()
        if self.used:
            entry["model"], *tokens = self.used
            entry["usage"] = [1, *tokens]
        if self.is_renewal:
            entry["is_renewal"] = True
        return entry


class WriteReply(NamedTuple):
    """What Redis says of one job's write."""

    verdict: WriteVerdict
    seq: int
    """The last event in the journal."""
    read_by: int
    """When the job must next be read, or 0 if it has no `unread_timeout`."""


class Claims:
    """One worker's side of the journal."""

    def __init__(self, settings: Settings, worker: str, fingerprint: str) -> None:
        self.jobs = Jobs(settings)
        self.worker = worker
        self.fingerprint = fingerprint
        self._settings = settings
        self._terms = {
            "queue": settings.queue,
            "lease": milliseconds(settings.lease),
            "takeover_wait": milliseconds(settings.takeover_wait),
        }

    def claim(
        self, request: ClaimRequest, lapsed_by: int | None = None
    ) -> Op[tuple[ClaimVerdict, Record | None]]:
        """Try to become a job's one writer. A lease is over if it had run out by `lapsed_by`."""
        arguments = {
            **self._terms,
            **vars(request),
            "marks": list(request.marks),
            "retention": self.jobs.retention(request.retention),
            "worker": self.worker,
            "fingerprint": self.fingerprint,
            "keeps_request": self._settings.keep_failed_requests,
            "started_state": celery_state(request.job_id, "STARTED", {"hostname": self.worker}),
            "lapsed_by": lapsed_by,
        }
        verdict, now, fields = yield script("claim", arguments)
        return verdict, Record.from_reply(request.job_id, now, fields)

    def write(self, writes: Sequence[Write]) -> Op[list[WriteReply]]:
        """Write for many jobs in one round trip."""
        arguments = {
            **self._terms,
            "retention": self.jobs.retention(),
            "writes": [write.for_lua() for write in writes],
        }
        replies = yield script("write", arguments)
        return [WriteReply(*reply) for reply in replies]

    def release(self, job_id: str, owner: str) -> Op[None]:
        """Let another worker claim a job at once."""
        yield script("release", {"job_id": job_id, "owner": owner})

    def pause(self, job_id: str, owner: str) -> Op[None]:
        """The same for a job that has made way for another, and may have to wait."""
        patience = milliseconds(self._settings.max_pause + self._settings.takeover_wait)
        arguments = {"job_id": job_id, "owner": owner, "patience": patience}
        yield script("release", {**arguments, "paused_by": self.worker})

    def restate(self, job_id: str, outcome: str) -> Op[None]:
        """Write an ended job's state again, if a stock client has had Celery forget it."""
        try:
            state = state_after(job_id, read_any_outcome(outcome))
        except Error as error:
            state = state_after(job_id, error)
        yield script("restate", {"job_id": job_id, "state": state})
