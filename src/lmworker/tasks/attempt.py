"""One worker's hold on one job, from its claim to its last write.

    PREPARING --> GENERATING --> ENDING ---> ENDED
        |              |           ^
        |              v           |
        +---------> LEAVING -------+-------> HANDED_OVER

A job that never generates goes from PREPARING to ENDING, and so does one that embeds or reranks.
Any write can bring FENCED or FORGOTTEN.
"""

import enum
import threading
import time
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from lmworker.errors import EngineError
from lmworker.journal.claims import Used, Write, WriteReply
from lmworker.journal.ending import Ending, conclude, conclude_encoded
from lmworker.journal.jobs import journal_damaged
from lmworker.journal.message import id_mark
from lmworker.journal.outages import Outages
from lmworker.journal.record import Cause, Record
from lmworker.protocol import bounded_json
from lmworker.protocol.answer import Answer
from lmworker.protocol.encodings import Encoded
from lmworker.protocol.events import ChunkEvent, Event, ResumeEvent, StartEvent
from lmworker.protocol.plan import Plan
from lmworker.protocol.requests import GenerateFields
from lmworker.runtime.generation import Generation
from lmworker.tasks.metrics import WorkerMetrics
from lmworker.transport.steps import Argument, milliseconds

_REWRITABLE_MS = 30_000
"""A failover loses the writes that the replica lacked. Those of this long can be written again."""


class State(enum.Enum):
    """Where an attempt is in its life."""

    PREPARING = "the task's thread is planning the job, or catching up with it"
    GENERATING = "the engine has the job"
    LEAVING = "the last events before a hand-over are to be written"
    ENDING = "the job's last event is to be written"
    ENDED = "Redis has the job's last event"
    HANDED_OVER = "Redis has all that this worker made, and another may go on"
    FENCED = "another worker owns the job"
    FORGOTTEN = "the job has been erased"


_TAKEN_AWAY = (State.FENCED, State.FORGOTTEN)
_NEXT_STATES = {
    State.PREPARING: (State.GENERATING, State.LEAVING, State.ENDING, *_TAKEN_AWAY),
    State.GENERATING: (State.LEAVING, State.ENDING, *_TAKEN_AWAY),
    State.LEAVING: (State.HANDED_OVER, State.ENDING, *_TAKEN_AWAY),
    State.ENDING: (State.ENDED, State.ENDING, *_TAKEN_AWAY),  # a lost journal changes the ending
}
"""A state that is not a key here is final."""


class StartFacts(NamedTuple):
    """What a job's first start records beside its plan."""

    worker: str
    fingerprint: str
    timeout: float | None


class Attempt:
    """The task's thread sets it up and sleeps. The writer's thread turns its tokens into events.

    Events stay in it until Redis has confirmed them, and for a while after, so that a write can
    be sent again.
    """

    def __init__(
        self,
        record: Record,
        owner: str,
        marks: Collection[str],
        metrics: WorkerMetrics,
        outages: Outages,
    ) -> None:
        self.record = record
        self.owner = owner
        self.is_short = False
        """It is an `embed` or a `rerank` job that has turned out to be no bulk job."""
        self.marks = marks
        self.plan = Plan.model_validate_json(record.plan) if record.plan else None
        self.answer = Answer()
        self.ending: Ending | None = None
        self.state = State.PREPARING
        self.settled = threading.Event()
        """Set once the state is final."""
        self.last_event_at = 0.0
        """When the writer last sent one, on the monotonic clock."""
        self.is_paused = False
        """It leaves to make way for another job."""
        self.request_to_keep: GenerateFields | None = None
        """A stock client's request, which goes into the record if the job fails."""
        self.generated_tokens = 0
        """In this attempt."""
        self.published_seconds = 0.0
        """The time from this attempt's first token to the last that Redis has confirmed."""

        self._metrics = metrics
        self._outages = outages
        self._mark = id_mark(record.id)
        self._lock = threading.RLock()
        self._generation: Generation | None = None
        self._clock_offset = record.now - time.monotonic() * 1000

        # What other threads have asked for.
        self._stop_cause: Cause | None = None
        self._asked_to_leave = False

        # What Redis has not confirmed.
        self._events: list[str] = []
        self._fields: dict[str, Argument] = {}
        self._confirmed_at = record.now
        self._waits_for_room = False
        self._refused_ending: Ending | None = None
        """One for which a full Redis has had no room."""
        self._recent_writes: deque[Write] = deque()
        """The last ones that Redis has confirmed, oldest first."""

        self._encoded: Encoded | None = None
        self._used_to_encode: Used | None = None
        self._is_damaged = False
        self._counts_cached_tokens = False
        self._first_token_at: int | None = None
        self._last_token_at: int | None = None

    @property
    def is_stopping(self) -> bool:
        """Whether it should not start to generate."""
        if self.state is not State.PREPARING:
            return True
        return self._stop_cause is not None or self._asked_to_leave

    @property
    def is_urgent(self) -> bool:
        """Whether its start, its first token or its end is waiting to be written."""
        generation = self._generation
        if self._waits_for_room:
            return False
        if generation is None:
            return self.state is not State.PREPARING
        if generation.over or self._events:
            return True
        return not self.answer.token_ids and bool(generation.token_ids)

    # The task's thread ------------------------------------------------------------------------

    def begin(self, generation: Generation, facts: StartFacts) -> bool:
        """Announce the start, or a change of worker. False if the attempt is stopping already."""
        with self._lock:
            if self.is_stopping:
                return False
            self._generation = generation
            self._move_to(State.GENERATING)
            if self.plan is None:
                self._announce_start(generation.plan, facts)
            elif self.record.paused_by != facts.worker:
                self._add_event(ResumeEvent, worker=facts.worker, attempt=self.record.attempt)
                if self.record.paused_by is None:
                    self._metrics.takeovers.add()
            return True

    def begin_encoding(self) -> None:
        """Note the start of an `embed` or a `rerank` job, which has no event."""
        with self._lock:
            if self.record.started is None:
                self._set_field("started", self._now())
                self._metrics.queue_time.observe(self._now() - self.record.created)

    def count_encoded(self, model: str, tokens: int) -> None:
        """Note how many tokens the model has read for it, which count as it ends."""
        self._used_to_encode = Used(model, tokens, 0, 0)
        self._metrics.prompt_tokens.add(tokens)

    def end_with(self, result: Encoded) -> None:
        """Give it its result, unless it has been stopped first."""
        self._encoded = result
        self.stop("stop")

    def finish_preparing(self) -> None:
        """Call this last. An attempt that has not begun now ends or leaves, as it was asked to."""
        with self._lock:
            if self.state is not State.PREPARING:
                return
            if self._stop_cause is None:
                self._move_to(State.LEAVING)
            else:
                self._end(self._stop_cause)

    def _announce_start(self, plan: Plan, facts: StartFacts) -> None:
        now = self._now()
        self.plan = plan
        self._fields.update(plan=plan.model_dump_json(), fingerprint=facts.fingerprint)
        self._set_field("started", now)
        if facts.timeout:
            self._set_field("deadline", now + milliseconds(facts.timeout))
        prompt_tokens = len(plan.prompt_ids)
        self._metrics.queue_time.observe(now - self.record.created)
        self._metrics.prompt_tokens.add(prompt_tokens)
        self._metrics.prefix_cache_queries.add(prompt_tokens)
        self._add_event(
            StartEvent,
            model=plan.model,
            worker=facts.worker,
            seed=plan.sampling.seed,
            prompt_tokens=prompt_tokens,
        )

    # Any thread -------------------------------------------------------------------------------

    def stop(self, cause: Cause) -> None:
        """End the job. The first cause stands."""
        with self._lock:
            self._stop_cause = self._stop_cause or cause
            if self._generation:
                self._generation.end(cause)

    def leave(self) -> None:
        """Write what there is, and leave the rest of the job to another worker."""
        with self._lock:
            self._asked_to_leave = True
            if self._generation:
                self._generation.halt()

    def pause(self) -> None:
        """Leave, to go on later here or elsewhere."""
        self.is_paused = True
        self.leave()

    # The writer's thread ----------------------------------------------------------------------

    def next_write(self) -> Write:
        """All that the journal lacks. While Redis is full, only the ending is offered to it."""
        with self._lock:
            deadline = self.record.deadline
            if deadline is not None and self._now() > deadline:
                self.stop("timeout")
            if self.state is State.GENERATING or self.state is State.LEAVING:
                self._collect()
            if self._waits_for_room and self.ending is self._refused_ending:
                return self.renewal()
            write = self._write(list(self._events), dict(self._fields), self.ending)
            if self.plan and (write.events or write.ending) and not self._is_damaged:
                prompt = len(self.plan.prompt_ids)
                generated = len(self.answer.token_ids)
                write.used = Used(self.plan.model, prompt, self.record.cached_tokens, generated)
            elif write.ending:
                write.used = self._used_to_encode
            return write

    def renewal(self) -> Write:
        """A write that only keeps the lease."""
        write = self._write([], {}, None)
        write.is_renewal = True
        return write

    def take_reply(self, write: Write, reply: WriteReply) -> None:
        """Take Redis's reply to `next_write` or `renewal`."""
        with self._lock:
            if self.settled.is_set():
                return  # a renewal has crossed the last write
            self._waits_for_room = reply.verdict == "full"
            if self._waits_for_room and write.ending:
                self._refused_ending = write.ending
            if reply.verdict == "fenced":
                self._move_to(State.FENCED)
            elif reply.verdict == "forgotten":
                self._move_to(State.FORGOTTEN)
            elif reply.verdict in ("behind", "damaged"):
                if write.is_renewal:
                    return
                if reply.verdict == "behind" and self._can_rewrite_after(reply.seq):
                    self._take_back_writes_after(reply.seq)
                else:
                    self._end_as_damaged(reply.seq)
            else:
                self._confirmed_at = write.made_at
                if reply.verdict != "full" and not write.is_renewal:
                    self._confirm(write)
                self.record.read_by = reply.read_by or None
                if reply.verdict == "cancel" or self.is_unread():
                    self.stop("cancelled")

    def is_unread(self) -> bool:
        """Whether the job has had no reader for its `unread_timeout`, while Redis was there."""
        timeout = self.record.unread
        if timeout is None or self.record.read_by is None:
            return False
        last_read = self.record.read_by - timeout
        return last_read < self._outages.rewind(timeout)

    def _write(
        self, events: list[str], fields: dict[str, Argument], ending: Ending | None
    ) -> Write:
        return Write(
            job_id=self.record.id,
            owner=self.owner,
            after=self.record.seq,
            events=events,
            fields=fields,
            ending=ending,
            mark=self._mark,
            confirmed_at=self._confirmed_at,
            made_at=self._now(),
        )

    def _can_rewrite_after(self, last_seq: int) -> bool:
        return bool(self._recent_writes) and self._recent_writes[0].after <= last_seq

    def _take_back_writes_after(self, last_seq: int) -> None:
        """Treat them as unconfirmed. The same events go again, so what a reader has seen stands."""
        while self.record.seq > last_seq:
            write = self._recent_writes.pop()
            self._events[:0] = write.events
            self._fields = {**write.fields, **self._fields}
            self.record.seq = write.after

    def _remember(self, write: Write) -> None:
        self._recent_writes.append(write)
        while self._recent_writes[0].made_at < write.made_at - _REWRITABLE_MS:
            self._recent_writes.popleft()

    def _confirm(self, write: Write) -> None:
        if write.events or write.fields:
            self._remember(write)
        self.record.seq += len(write.events)
        del self._events[: len(write.events)]
        for name in write.fields:
            del self._fields[name]
        if self._first_token_at is not None and self._last_token_at is not None:
            self.published_seconds = (self._last_token_at - self._first_token_at) / 1000
        if write.ending:
            self._metrics.prefix_cache_hits.add(self.record.cached_tokens)
            if write.ending.status == "done":
                self._metrics.request_latency.observe(self._now() - self.record.created)
            self._move_to(State.ENDED)
        elif self.state is State.LEAVING and not self._events:
            self._move_to(State.HANDED_OVER)

    def _collect(self) -> None:
        """Turn the new tokens into an event, and notice the job's end."""
        try:
            cause = self._collect_tokens(self._generation) if self._generation else self._stop_cause
        except Exception as error:  # this thread writes for every job
            cause = _unwritable(error)
        if cause:
            self._end(cause)
        elif self._asked_to_leave and self.state is State.GENERATING:
            self._move_to(State.LEAVING)

    def _collect_tokens(self, generation: Generation) -> Cause | None:
        new = generation.take()
        if new.token_ids:
            self._time_tokens(len(new.token_ids))
        if new.token_ids and not self.answer.token_ids:
            self._set_field("first_token", self._now())
            # After a pause, what is in the cache may be this job's own work.
            self._counts_cached_tokens = self.record.paused_by is None
        # An outside engine may tell this only as the answer ends.
        if self._counts_cached_tokens and generation.cached_tokens != self.record.cached_tokens:
            self._set_field("cached_tokens", generation.cached_tokens)
        if generation.reasoning_tokens > (self.record.reasoning_tokens or 0):
            self._set_field("reasoning_tokens", generation.reasoning_tokens)
        if new.cause == "stop":
            self.record.stop_string = generation.stop_string
        if new:
            fields = new.fields()
            if self.record.attempt > 1:
                # If Redis loses a tail, what replaces it must not pass for what a reader has seen.
                fields["attempt"] = self.record.attempt
            self._add_event(ChunkEvent, **fields)
            self.answer.extend(new)
        return new.cause

    def _time_tokens(self, count: int) -> None:
        now = self._now()
        self.generated_tokens += count
        self._metrics.generation_tokens.add(count)
        if not self.answer.token_ids:
            self._metrics.time_to_first_token.observe(now - self.record.created)
        elif self._last_token_at is not None:
            self._metrics.inter_token_latency.observe(now - self._last_token_at, count)
        self._first_token_at = self._first_token_at or now
        self._last_token_at = now

    # Transitions ------------------------------------------------------------------------------

    def _end(self, cause: Cause) -> None:
        at_the_end = {"now": self._now(), "seq": self.record.seq + len(self._events)}
        record = self.record.model_copy(update=at_the_end)
        try:
            if self._encoded and cause == "stop":
                self.ending = conclude_encoded(record, self._encoded)
            else:
                self.ending = conclude(record, self.plan, self.answer, cause)
        except Exception as error:
            self.ending = conclude(record, self.plan, self.answer, _unwritable(error))
        if self.ending.status == "failed" and self.request_to_keep:
            self._fields["request"] = bounded_json.dumps(self.request_to_keep).decode()
        self._move_to(State.ENDING)

    def _end_as_damaged(self, last_seq: int) -> None:
        self._is_damaged = True  # it has tokens that the journal lacks, and they are not counted
        self.record.seq = last_seq
        self._events = []
        self._fields = {}
        self._recent_writes.clear()
        damage = journal_damaged(self.record.id)
        self.stop(damage)
        self._end(damage)

    def _move_to(self, state: State) -> None:
        assert state in _NEXT_STATES[self.state], f"{self.state.name} to {state.name}"
        self.state = state
        if state not in _NEXT_STATES:
            if self._generation:
                self._generation.halt()
            self.settled.set()

    def _add_event(self, kind: type[Event], **fields: Any) -> None:
        seq = self.record.seq + len(self._events) + 1
        self._events.append(kind(job_id=self.record.id, seq=seq, **fields).model_dump_json())

    def _set_field(self, name: str, value: int) -> None:
        setattr(self.record, name, value)
        self._fields[name] = value

    def _now(self) -> int:
        """The time on Redis's clock, which the claim read."""
        return round(self._clock_offset + time.monotonic() * 1000)


def _unwritable(error: Exception) -> EngineError:
    return EngineError(f"the answer cannot be written: {type(error)}")
