"""Checks a finished job against the guarantees, from what is in Redis and nothing of lmworker."""

import json
import math
from dataclasses import dataclass

KEYS_OF_NO_JOB = (
    *("_kombu.binding", "lmworker:since", "lmworker:fleet:"),
    *("lmworker:queue:lmworker:model:", "lmworker:queue:lmworker:outcomes"),
    *(
        f"lmworker:queue:lmworker:{part}"
        for part in ("room", "counters", "duration", "pace", "last-taken")
    ),
    *("lmworker:queue:lmworker:prefix:", "lmworker:queue:lmworker:turns"),
    *("lmworker:tenants", "lmworker:tenant:default:usage:", "lmworker:tenant:default:spent"),
)
RECOVERY_SECONDS = 3
"""How long a disturbance may go on delaying jobs after it has ended."""
MOST_UNEXPLAINED_SECONDS = 8
_SLOWDOWN = 3
"""How much slower than its schedule the scripted engine may run on a busy machine."""


def keys_of(job_id, prefix="lmworker"):
    """Those of a job's events, Celery's state and its record."""
    job = f"{prefix}:job:{job_id}"
    return f"{job}:events", f"celery-task-meta-{job_id}", f"{job}:record"


@dataclass
class Journal:
    job_id: str
    entries: list
    """Each stream entry's id and event."""
    state: dict | None
    """Celery's entry."""

    @classmethod
    def read(cls, redis, job_id, prefix="lmworker"):
        return cls.read_many(redis, [job_id], prefix)[0]

    @classmethod
    def read_many(cls, redis, job_ids, prefix="lmworker"):
        pipeline = redis.pipeline(transaction=False)
        for job_id in job_ids:
            events_key, state_key, _ = keys_of(job_id, prefix)
            pipeline.xrange(events_key).get(state_key)
        replies = pipeline.execute()
        journals = []
        for job_id, entries, state in zip(job_ids, replies[::2], replies[1::2], strict=True):
            events = [(entry_id, json.loads(fields["event"])) for entry_id, fields in entries]
            journals.append(cls(job_id, events, state and json.loads(state)))
        return journals

    @property
    def events(self):
        return [event for _, event in self.entries]

    @property
    def types(self):
        return [event["type"] for event in self.events]

    @property
    def token_ids(self):
        return [token for event in self.events for token in event.get("token_ids", ())]

    @property
    def text(self):
        return "".join(event.get("text", "") for event in self.events)

    @property
    def ending(self):
        """The finish reason, or the error's code."""
        last = self.events[-1] if self.entries else {}
        return last.get("finish_reason") or last.get("code")


@dataclass
class History:
    """What a job's sender knows of it. Times are on the monotonic clock."""

    endings: set
    """How it may end if nothing disturbs it."""
    work_seconds: float = 0
    was_cancelled: bool = False
    timeout: float | None = None
    unread_timeout: float | None = None
    sent: float = 0
    ended: float = 0


@dataclass
class Disturbance:
    """A time in which something was done to Redis, a link or a worker."""

    name: str
    start: float
    end: float = math.inf
    cuts_off_readers: bool = False
    """Readers could not show themselves, though the workers could reach Redis."""

    def touches(self, history):
        return self.start < history.ended and history.sent < self.end + RECOVERY_SECONDS


def faults(journal, expected_ids=None):
    """What is wrong with a journal. `expected_ids` are those of an undisturbed run."""
    events, types = journal.events, journal.types
    if not {"done", "error"} & set(types):
        return ["lost: no last event"]
    found = []
    last = events[-1]
    if sum(kind in ("done", "error") for kind in types) > 1 or types[-1] not in ("done", "error"):
        return ["not exactly one last event"]
    for seq, (entry_id, event) in enumerate(journal.entries, 1):
        if (entry_id, event["seq"], event["job_id"], event["v"]) != (
            f"{seq}-0",
            seq,
            journal.job_id,
            1,
        ):
            found.append(f"event {seq} is out of place")
    if len(types) > 1 and (types[0] != "start" or types.count("start") > 1):
        found.append("not exactly one start")
    ids, reason = journal.token_ids, last.get("finish_reason")
    if reason and last["generation_tokens"] != len(ids):
        found.append("the chunks disagree with generation_tokens")
    if expected_ids is not None:
        whole = reason in ("stop", "length")
        if ids != (expected_ids if whole else expected_ids[: len(ids)]):
            found.append("tokens repeated, missing or changed")
    return found + _state_faults(journal, last)


def _state_faults(journal, last):
    revoked = last.get("finish_reason") == "cancelled" or last.get("code") == "expired"
    wanted = "REVOKED" if revoked else "SUCCESS" if last["type"] == "done" else "FAILURE"
    state = journal.state or {"status": "PENDING"}
    if state["status"] != wanted:
        return [f"Celery says {state['status']}, not {wanted}"]
    result = state["result"]
    if wanted == "SUCCESS" and (result["text"], result["token_ids"]) != (
        journal.text,
        journal.token_ids,
    ):
        return ["the result disagrees with the chunks"]
    for name in ("reasoning", "tool_calls", "logprobs") if wanted == "SUCCESS" else ():
        joined = [item for event in journal.events for item in event.get(name, ())]
        if joined != list(result.get(name, ())):
            return ["the result disagrees with the chunks"]
    return []


def history_faults(journal, history, disturbances):
    """Whether a job was cancelled, failed or held up without cause."""
    found = []
    if journal.ending not in _endings_with_a_cause(history, disturbances):
        found.append(f"it ended without cause: {journal.events[-1]}")
    seconds = unexplained_seconds(history, disturbances)
    if seconds > MOST_UNEXPLAINED_SECONDS:
        found.append(f"it took {seconds:.1f} s longer than its work and the faults explain")
    return found


def unexplained_seconds(history, disturbances):
    """The part of a job's life that was neither its own work nor a disturbance's doing."""
    disturbed = _covered(history, [(d.start, d.end + RECOVERY_SECONDS) for d in disturbances])
    return history.ended - history.sent - disturbed - _SLOWDOWN * history.work_seconds


def _endings_with_a_cause(history, disturbances):
    endings = set(history.endings)
    if history.was_cancelled:
        endings.add("cancelled")
    if history.timeout and history.ended - history.sent >= history.timeout:
        endings.add("timeout")
    # A reader shows itself only now and then, so part of the timeout had passed already.
    cut_off = _covered(history, [(d.start, d.end) for d in disturbances if d.cuts_off_readers])
    if history.unread_timeout and cut_off >= history.unread_timeout / 2:
        endings.add("cancelled")
    return endings


def _covered(history, spans):
    """The seconds of a job's life that lie in any of the spans."""
    seconds, reached = 0, history.sent
    for start, end in sorted(spans):
        start, end = max(start, reached), min(end, history.ended)
        if start < end:
            seconds += end - start
            reached = end
    return seconds


def sound(redis, job_id, expected_ids=None):
    """A job's journal, which must have no fault."""
    journal = Journal.read(redis, job_id)
    assert faults(journal, expected_ids) == []
    return journal
