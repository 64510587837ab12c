"""Checks a finished job against the guarantees, from what is in Redis and nothing of lmworker."""

import json
from dataclasses import dataclass

KEYS_OF_NO_JOB = (
    *("_kombu.binding", "lmworker:since", "lmworker:fleet:"),
    *("lmworker:queue:lmworker:model:", "lmworker:queue:lmworker:outcomes"),
)


@dataclass
class Journal:
    job_id: str
    entries: list
    """Each stream entry's id and event."""
    state: dict | None
    """Celery's entry."""

    @classmethod
    def read(cls, redis, job_id, prefix="lmworker"):
        entries = redis.xrange(f"{prefix}:job:{job_id}:events")
        state = redis.get(f"celery-task-meta-{job_id}")
        events = [(entry_id, json.loads(fields["event"])) for entry_id, fields in entries]
        return cls(job_id, events, state and json.loads(state))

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


def sound(redis, job_id, expected_ids=None):
    """A job's journal, which must have no fault."""
    journal = Journal.read(redis, job_id)
    assert faults(journal, expected_ids) == []
    return journal
