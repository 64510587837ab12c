"""Batches: a record, the rows that have no output yet, and the window of those under way."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, Json

from lmworker.journal import files
from lmworker.journal.scripts import script
from lmworker.journal.stored import Staging, Stored
from lmworker.transport.steps import Command, Op, milliseconds

Status = Literal[
    "in_progress", "cancelling", "expiring", "completed", "cancelled", "expired", "failed"
]
Outcome = Literal["completed", "failed"]
_QUEUE_OF = "queue of "


class Batch(Stored):
    """`expires` is the end of its time to run. The hash also has the queue of each model."""

    model_config = ConfigDict(extra="allow")
    noun: ClassVar[str] = "batch"
    plural: ClassVar[str] = "batches"

    status: Status
    request: Json[dict[str, Any]]
    """The fields with which it was created."""
    names_tenants: bool
    """Its maker had no key, so a row may name any tenant."""
    home_queue: str
    """The gateway's own queue, which is preferred if several serve a model."""
    model: str | None = None
    """The model of all its rows, if they have the same."""
    total: int
    completed: int
    failed: int
    completed_file: str
    failed_file: str
    errors: Json[list[dict[str, Any]]] | None = None
    """What is wrong with the input file, if it has failed."""
    stopped: int | None = None
    """When it was cancelled, or was found to have run out of time."""
    ended: int | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def queues(self) -> dict[str, str]:
        """Where its models have been found."""
        named = (self.model_extra or {}).items()
        return {n.removeprefix(_QUEUE_OF): queue for n, queue in named if n.startswith(_QUEUE_OF)}

    def job_id(self, row: int, choice: int) -> str:
        """The id of one of a row's jobs, as `lua/batches.lua` also makes it."""
        return f"{self.id}-{row}-{choice}"


class IdleRow(NamedTuple):
    """A row in the window that has no waiting or running job."""

    number: int
    text: str
    outcomes: list[str]
    """Those of its jobs that have been sent, and so have ended."""


class Survey(NamedTuple):
    """How a batch stood at `now`."""

    now: int
    batch: Batch
    jobs_to_cancel: list[str]
    rows: list[IdleRow]


@dataclass
class Output:
    """The lines for some rows that have ended."""

    rows: list[int] = field(default_factory=list)
    lines: dict[str, bytearray] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, row: int, outcome: Outcome, line: dict[str, Any]) -> None:
        """Add a row's line to the output file or to the error file."""
        text = json.dumps(line).encode() + b"\n"
        self.rows.append(row)
        self.lines.setdefault(outcome, bytearray()).extend(text)
        self.counts.update({outcome: 1, f"{outcome}_bytes": len(text)})


def stage(prefix: str, tenant: str, draft_id: str, most_bytes: int) -> Staging:
    """Where a new batch's rows go. Two requests for one batch each have a draft of their own."""
    return Staging(tenant, draft_id, f"{Batch.key(prefix, draft_id)}:rows", most_bytes)


def create(
    prefix: str, batch_id: str, rows: Staging, fields: dict[str, str], seconds: float, keep: float
) -> Op[Batch]:
    """Make a batch that may run for `seconds`, and is kept for `keep` more."""
    arguments = {
        "id": batch_id,
        "draft_id": rows.id,
        "tenant": rows.tenant,
        "fields": fields,
        "total": rows.count,
        "size": rows.size,
        "window": milliseconds(seconds),
        "keep": milliseconds(keep),
    }
    if not (yield script("create_batch", arguments)):
        raise rows.lost()
    return (yield from Batch.load(prefix, batch_id))


def cancel(batch_id: str) -> Op[None]:
    """Have a batch stop. Its next steps cancel its jobs, and write the error file."""
    yield script("cancel_batch", {"id": batch_id})


def take_next(lease: float, last: str | None, wait: float) -> Op[tuple[str | None, float | None]]:
    """A batch that is due for a step, or else the seconds until one is, if there is any batch.

    The caller's `last` batch is due again after `wait` seconds.
    """
    arguments = {"lease": milliseconds(lease), "last": last, "wait": round(wait * 1000)}
    batch_id, until_due = yield script("take_batch", arguments)
    return batch_id, None if until_due < 0 else until_due / 1000


def survey(batch_id: str, window: int) -> Op[Survey]:
    """Have up to `window` rows under way, and say which need a step."""
    now, flat, to_cancel, rows = yield script("survey_batch", {"id": batch_id, "window": window})
    return Survey(int(now), Batch.from_hash(batch_id, flat), to_cancel, [IdleRow(*r) for r in rows])


def note_queue(prefix: str, batch_id: str, model: str, queue: str) -> Op[None]:
    """Remember where a model is served, for a time when all its workers are down."""
    yield Command(["HSETNX", Batch.key(prefix, batch_id), _QUEUE_OF + model, queue])


def collect(batch_id: str, output: Output) -> Op[None]:
    """Write the output of some rows, unless another step has done so."""
    blocks = {outcome: files.pack(bytes(lines)) for outcome, lines in output.lines.items()}
    arguments = {"id": batch_id, "rows": output.rows, "counts": output.counts}
    yield script("collect_rows", arguments | blocks)
