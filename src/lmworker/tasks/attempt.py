"""One worker's hold on one job, from its claim to its last write."""

import threading
import time
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from lmworker.answer import Answer
from lmworker.errors import EngineError, Unavailable
from lmworker.events import ChunkEvent, Event, ResumeEvent, StartEvent
from lmworker.journal.claims import Write, WriteVerdict
from lmworker.journal.ending import Ending, conclude
from lmworker.journal.jobs import journal_damaged
from lmworker.journal.record import Cause, Record
from lmworker.journal.steps import Argument, milliseconds
from lmworker.plan import Plan
from lmworker.runtime.generation import Generation
from lmworker.tasks.meter import Meter

Fate = Literal["ended", "handed_over", "fenced", "forgotten"]

_FULL_PATIENCE_MS = 5000


class Opening(NamedTuple):
    """What a job's first start records beside its plan."""

    worker: str
    fingerprint: str
    timeout: float | None


class Attempt:
    """The task's thread sets it up and sleeps. The writer's thread turns its news into events.

    Events stay in it until Redis has confirmed them, so a write can always be sent again.
    """

    def __init__(self, record: Record, owner: str, marks: Collection[str], meter: Meter) -> None:
        self.record, self.owner, self.marks, self._meter = record, owner, marks, meter
        self.plan = Plan.model_validate_json(record.plan) if record.plan else None
        self.answer = Answer()
        self.ending: Ending | None = None
        self.fate: Fate | None = None
        self.settled = threading.Event()
        self.last_event_at = 0.0
        """When the writer last sent one, on the monotonic clock."""
        self._clock = record.now - time.monotonic() * 1000
        self._heard = self._sent = record.now
        """When the last confirmed write was sent. Its reply may have waited out a freeze."""
        self._generation: Generation | None = None
        self._cause: Cause | None = None
        self._prepared = self._leaving = False
        self._events: list[str] = []
        self._fields: dict[str, Argument] = {}
        self._last_write = self._is_first_to_answer = False
        self._full_since: int | None = None
        self._last_token: int | None = None
        self._lock = threading.RLock()

    @property
    def stopping(self) -> bool:
        """Whether it should not start to generate."""
        return self._cause is not None or self._leaving or self.fate is not None

    @property
    def urgent(self) -> bool:
        """Whether its start, its first token or its end is waiting to be written."""
        generation = self._generation
        if generation is None:
            return self._prepared
        if generation.over or self._events:
            return True
        return not self.answer.token_ids and bool(generation.token_ids)

    def begin(self, generation: Generation, opening: Opening) -> bool:
        """Announce the start or the takeover, unless the attempt is stopping already."""
        with self._lock:
            self._prepared = True
            if self.stopping:
                return False
            self._generation = generation
            if self.plan is not None:
                self._add(ResumeEvent, worker=opening.worker, attempt=self.record.attempt)
                self._meter.count(takeovers=1)
                return True
            plan = self.plan = generation.plan
            self._fields.update(plan=plan.model_dump_json(), fingerprint=opening.fingerprint)
            self._note("started", self._now())
            self._meter.time("request_queue_time_seconds", self._now() - self.record.created)
            size = len(plan.prompt_ids)
            self._meter.count(prompt_tokens=size, prefix_cache_queries=size)
            if opening.timeout:
                self._note("deadline", self._now() + milliseconds(opening.timeout))
            facts = {"model": plan.model, "worker": opening.worker, "seed": plan.sampling.seed}
            self._add(StartEvent, **facts, prompt_tokens=len(plan.prompt_ids))
            return True

    def stand_down(self) -> None:
        """Say that `begin` will not come, so that the writer can close the attempt."""
        self._prepared = True

    def stop(self, cause: Cause) -> None:
        """End the job. The first cause stands."""
        with self._lock:
            self._cause = self._cause or cause
            if self._generation:
                self._generation.end(cause)

    def leave(self) -> None:
        """Write what there is, and leave the rest of the job to another worker."""
        with self._lock:
            self._leaving = True
            if self._generation:
                self._generation.halt()

    def next_write(self) -> Write:
        """All that the journal lacks."""
        with self._lock:
            record = self.record
            if record.deadline is not None and self._now() > record.deadline:
                self.stop("timeout")
            if self._prepared and not self.ending:
                try:
                    if cause := self._take_news():
                        self._conclude(cause)
                except Exception as error:  # this thread writes for every job
                    self._conclude(EngineError(f"the answer cannot be written: {type(error)}"))
                self._last_write = self._leaving
            events, fields, self._sent = list(self._events), dict(self._fields), self._now()
            return Write(
                record.id, self.owner, record.seq, events, fields, self.ending, self._heard
            )

    def wrote(self, write: Write, verdict: WriteVerdict, seq: int) -> None:
        """Take Redis's reply to `next_write`."""
        with self._lock:
            if verdict == "fenced" or verdict == "forgotten":
                self._settle(verdict)
            elif verdict == "damaged":
                self.record.seq, self._events, self._fields = seq, [], {}
                self.stop(damage := journal_damaged(self.record.id))
                self._conclude(damage)
            elif verdict == "full":
                self._full_since = self._full_since or self._now()
                if self._now() - self._full_since > _FULL_PATIENCE_MS:
                    self.stop(Unavailable("Redis is out of memory; raise its maxmemory"))
            else:
                self._confirm(write, verdict)

    def _confirm(self, write: Write, verdict: WriteVerdict) -> None:
        self._full_since, self._heard = None, self._sent
        self.record.seq += len(write.events)
        del self._events[: len(write.events)]
        for name in write.fields:
            del self._fields[name]
        if write.ending:
            self._meter.count(prefix_cache_hits=self.record.cached_tokens)
            if write.ending.status == "done":
                self._meter.time("e2e_request_latency_seconds", self._now() - self.record.created)
            self._settle("ended")
        elif verdict == "cancel":
            self.stop("cancelled")
        elif self._last_write:
            self._settle("handed_over")

    def _take_news(self) -> Cause | None:
        if self._generation is None:
            return self._cause
        news = self._generation.take()
        if news.token_ids:
            self._time_tokens(len(news.token_ids))
        if news.token_ids and not self.answer.token_ids:
            self._note("first_token", self._now())
            self._is_first_to_answer = True
        # An outside engine may tell this only as the answer ends.
        if self._is_first_to_answer and self._generation.cached_tokens != self.record.cached_tokens:
            self._note("cached_tokens", self._generation.cached_tokens)
        if news:
            # If Redis loses a tail, what replaces it must not pass for what a reader has seen.
            again = {"attempt": self.record.attempt} if self.record.attempt > 1 else {}
            self._add(ChunkEvent, **news.fields(), **again)
            self.answer.extend(news)
        return news.cause

    def _time_tokens(self, count: int) -> None:
        before, self._last_token = self._last_token, self._now()
        self._meter.count(generation_tokens=count)
        if not self.answer.token_ids:
            self._meter.time("time_to_first_token_seconds", self._last_token - self.record.created)
        elif before is not None:
            self._meter.time("inter_token_latency_seconds", self._last_token - before, count)

    def _conclude(self, cause: Cause) -> None:
        then = {"now": self._now(), "seq": self.record.seq + len(self._events)}
        self.ending = conclude(self.record.model_copy(update=then), self.plan, self.answer, cause)

    def _settle(self, fate: Fate) -> None:
        self.fate = fate
        if self._generation:
            self._generation.halt()
        self.settled.set()

    def _add(self, kind: type[Event], **fields: Any) -> None:
        seq = self.record.seq + len(self._events) + 1
        self._events.append(kind(job_id=self.record.id, seq=seq, **fields).model_dump_json())

    def _note(self, name: str, value: int) -> None:
        setattr(self.record, name, value)
        self._fields[name] = value

    def _now(self) -> int:
        """Redis's clock, which the claim read."""
        return round(self._clock + time.monotonic() * 1000)
