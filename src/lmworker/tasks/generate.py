"""The generate task: claim the job, plan it or catch up with it, and sleep until it ends."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lmworker.errors import EngineError, Error, Unavailable, Unsupported, WorkerLost
from lmworker.journal.claims import Bid, Claims, Write
from lmworker.journal.link import Link
from lmworker.journal.record import Record, model_changed, read_outcome
from lmworker.journal.steps import Op, T, milliseconds
from lmworker.results import GenerateResult
from lmworker.runtime.runtime import Runtime
from lmworker.settings import Settings
from lmworker.tasks.arguments import Order, read_order
from lmworker.tasks.attempt import Attempt, Opening
from lmworker.tasks.meter import Meter
from lmworker.tasks.turns import Turns
from lmworker.tasks.writer import Writer

log = logging.getLogger(__name__)

LOSSES_OF_A_SUSPECT = 2
_RETRY_SECONDS = 1.0


class NotHere(Exception):
    """This delivery will not end the job."""

    def __init__(self, retry_in: float | None) -> None:
        self.retry_in = retry_in
        """When the message should come again. None if it has no more use."""


class Forgotten(Exception):
    """The job was erased while it ran."""


class GenerateTask:
    """Runs generate jobs, each on its caller's thread."""

    def __init__(self, runtime: Runtime, link: Link, settings: Settings, worker: str) -> None:
        self._runtime, self._link, self._settings = runtime, link, settings
        self.claims = Claims(settings, worker, runtime.model.fingerprint)
        self.jobs = self.claims.jobs
        self.writer = Writer(link, self.claims, settings.chunk_interval)
        self.turns, self.meter = Turns(), Meter()
        self.failing = False
        """The engine is past use, so each job that is handed over counts it as a loss."""

    def run(
        self, bid: Bid, order: Order | Error | None, time_limit: float | None = None
    ) -> GenerateResult:
        """The job's result, or raise its error. With no `order`, the record holds the request."""
        verdict, record = self._redis(self.claims.claim(bid))
        if verdict == "drop" or record is None:
            log.info("Dropped a second send of job %s", bid.job_id)
            raise NotHere(None)
        if verdict == "ended":
            self._redis(self.claims.restate(bid.job_id, record.outcome or ""))
            return read_outcome(record.outcome or "")
        if verdict == "later":
            raise NotHere((record.lease - record.now) / 1000)
        if verdict == "mismatch":
            raise self._turn_down(record)

        attempt = Attempt(record, bid.owner, bid.marks, self.meter)
        alone = record.losses >= LOSSES_OF_A_SUSPECT
        with self.writer.serving(attempt):
            with _ending_on_failure(attempt):
                self._look_back(attempt, order)
            with self.turns.turn(alone, give_up=lambda: self._gives_up(attempt, alone)):
                if not attempt.stopping:
                    with _ending_on_failure(attempt):
                        self._start(attempt, order, alone, time_limit)
                attempt.stand_down()
                self.writer.wake()
                attempt.settled.wait()
        return self._close(attempt)

    def _redis(self, op: Op[T]) -> T:
        """Run an operation whose failure is no fault of the job's."""
        try:
            return self._link.run(op)
        except (Unavailable, Unsupported) as error:
            log.warning("A job is put off: %s", error.message)
            raise NotHere(self._settings.lease) from None

    def _gives_up(self, attempt: Attempt, alone: bool) -> bool:
        """A job that must run alone need not wait for this worker to empty, if another has."""
        with suppress(Unavailable):
            if alone and self._link.run(self.claims.someone_is_idle(), timeout=0):
                attempt.leave()
        return attempt.stopping

    def _turn_down(self, record: Record) -> NotHere:
        """Wait for a worker with the job's own model, but not for ever."""
        waited = record.now - (record.mismatch or record.now)
        overdue = waited >= milliseconds(self._settings.model_wait)
        if cause := record.cause_not_to_run() or (model_changed() if overdue else None):
            self._redis(self.jobs.settle(record, cause))
            return NotHere(0)  # its next delivery reports the end to its chain
        return NotHere(_RETRY_SECONDS)

    def _look_back(self, attempt: Attempt, order: Order | Error | None) -> None:
        record = attempt.record
        if isinstance(order, Order):
            record.request = json.dumps({"metadata": order.request.get("metadata")})
        attempt.answer = self._link.run(self.jobs.answer(record))
        if cause := record.cause_not_to_run():
            attempt.stop(cause)
        elif record.solo_losses >= self._settings.max_solo_losses:
            raise WorkerLost(
                f"the job lost its worker {record.losses} times, {record.solo_losses} of them "
                "while it ran alone (max_solo_losses)"
            )

    def _start(
        self, attempt: Attempt, order: Order | Error | None, alone: bool, time_limit: float | None
    ) -> None:
        record, runtime = attempt.record, self._runtime
        if alone:
            # This must be in Redis before the job has a chance to kill the worker.
            write = Write(record.id, attempt.owner, record.seq, fields={"alone": 1})
            self._link.run(self.claims.write([write]))
        if plan := attempt.plan:
            pictures = runtime.pictures(self._read(order, record).request) if plan.pictures else []
            room = runtime.engine.context_length - len(plan.prompt_ids)
            if room < plan.max_tokens:
                plan = plan.model_copy(
                    update={"max_tokens": max(room, len(attempt.answer.token_ids))}
                )
        else:
            order = self._read(order, record)
            plan = runtime.plan(*order, pictures := runtime.pictures(order.request))
            limits = (order.request.get("timeout"), time_limit)
            time_limit = min((limit for limit in limits if limit), default=None)
        generation = runtime.generation(plan, pictures)
        generation.replay(attempt.answer)
        generation.on_urgent = self.writer.hurry
        opening = Opening(self.claims.worker, runtime.model.fingerprint, time_limit)
        if attempt.begin(generation, opening) and not generation.over:
            runtime.engine.submit(generation)

    def _read(self, order: Order | Error | None, record: Record) -> Order:
        if isinstance(order, Error):
            raise order
        return order or read_order([], json.loads(record.request or "{}"), self._settings)

    def _close(self, attempt: Attempt) -> GenerateResult:
        job_id = attempt.record.id
        if attempt.fate == "ended" and attempt.ending:
            return read_outcome(attempt.ending.outcome)
        if attempt.fate == "handed_over":
            self._redis(self.claims.release(job_id, attempt.owner, as_loss=self.failing))
            raise NotHere(0)
        if attempt.fate == "fenced":
            log.warning("Job %s has gone to another worker", job_id)
            raise NotHere(_RETRY_SECONDS)
        raise Forgotten


@contextmanager
def _ending_on_failure(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except Error as error:
        attempt.stop(error)
    except Exception as error:
        log.exception("Job %s could not start", attempt.record.id)
        attempt.stop(EngineError(f"the job could not start: {type(error).__name__}: {error}"))
