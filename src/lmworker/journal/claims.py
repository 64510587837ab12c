"""What a worker does to a job that it holds. Every write is fenced by the claim's owner."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lmworker.errors import Error
from lmworker.journal.ending import Ending, celery_state, state_after
from lmworker.journal.jobs import Jobs
from lmworker.journal.message import id_mark
from lmworker.journal.record import Record, read_outcome
from lmworker.journal.steps import Argument, Command, Op, Script, milliseconds
from lmworker.settings import Settings

ClaimVerdict = Literal["yours", "ended", "later", "mismatch", "drop"]
WriteVerdict = Literal["ok", "cancel", "full", "damaged", "fenced", "forgotten"]


@dataclass(frozen=True)
class Bid:
    """What a worker knows of a job from its message."""

    job_id: str
    owner: str
    message_id: str
    """The same for every delivery of one send."""
    digest: str = ""
    """The request's hash, or nothing for a ticket."""
    marks: Collection[str] = ()
    retention: int | None = None
    expires: int | None = None
    ignore_result: bool = False


@dataclass
class Write:
    """What a job has that its journal lacks. Sending it twice writes it once."""

    job_id: str
    owner: str
    written: int
    """The seq after which `events` go."""
    events: list[str] = field(default_factory=list)
    fields: dict[str, Argument] = field(default_factory=dict)
    ending: Ending | None = None
    heard: int = 0
    """When Redis last confirmed the claim, on its clock."""

    def arguments(self) -> list[Argument]:
        """This job's part of the write script's arguments."""
        events = [*self.events, self.ending.event] if self.ending else self.events
        fields = [item for pair in self.fields.items() for item in pair]
        ending = self.ending.arguments if self.ending else []
        place = (self.job_id, self.owner, id_mark(self.job_id), self.written, self.heard)
        return [*place, len(events), *events, len(fields), *fields, len(ending), *ending]


class Claims:
    """One worker's side of the journal."""

    def __init__(self, settings: Settings, worker: str, fingerprint: str) -> None:
        self.jobs = Jobs(settings)
        self.worker, self.fingerprint = worker, fingerprint
        self._terms = (milliseconds(settings.lease), milliseconds(settings.takeover_wait))

    def claim(self, bid: Bid) -> Op[tuple[ClaimVerdict, Record | None]]:
        """Try to become a job's one writer."""
        started = celery_state(bid.job_id, "STARTED", {"hostname": self.worker})
        verdict, now, fields = yield Script(
            "claim",
            [
                *(bid.job_id, bid.owner, self.jobs.queue.name, bid.message_id),
                *(bid.digest, self.fingerprint, started, *self._terms),
                *self.jobs.retentions(bid.retention),
                *(bid.expires or "", int(bid.ignore_result), len(bid.marks), *bid.marks),
            ],
        )
        return verdict, Record.from_reply(bid.job_id, now, fields)

    def write(self, writes: Sequence[Write]) -> Op[list[tuple[WriteVerdict, int]]]:
        """Write for many jobs in one round trip. Each gets a verdict and its journal's last seq."""
        parts = [argument for write in writes for argument in write.arguments()]
        replies = yield Script("write", [*self._terms, *self.jobs.retentions(), *parts])
        return [(verdict, seq) for verdict, seq in replies]

    def release(self, job_id: str, owner: str, *, as_loss: bool) -> Op[None]:
        """Let another worker claim a job at once."""
        yield Script("release", [job_id, owner, int(as_loss)])

    def attend(self, idle_seconds: float) -> Op[None]:
        """Be counted as up for a lease, and as idle for a while unless that is 0."""
        idle = milliseconds(idle_seconds) if idle_seconds else 0
        yield Script("attend", [self.jobs.queue.name, self.fingerprint, self._terms[0], idle])

    def someone_is_idle(self) -> Op[bool]:
        """Whether the queue has a worker with this model and no job."""
        queue = f"{self.jobs.settings.key_prefix}:queue:{self.jobs.queue.name}"
        return bool((yield Command(["EXISTS", f"{queue}:model:{self.fingerprint}:idle"])))

    def restate(self, job_id: str, outcome: str) -> Op[None]:
        """Write an ended job's state again, if a stock client has had Celery forget it."""
        try:
            state = state_after(job_id, read_outcome(outcome))
        except Error as error:
            state = state_after(job_id, error)
        yield Script("restate", [job_id, state])
