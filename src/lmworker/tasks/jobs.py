"""Runs a job: claim it, plan it or catch up with it, and sleep until it ends."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from lmworker.errors import EngineError, Error, Unavailable, Unsupported, WorkerLost
from lmworker.journal.claims import ClaimRequest, Claims
from lmworker.journal.outages import Outages
from lmworker.journal.record import Record, model_changed, read_any_outcome
from lmworker.protocol import webhooks
from lmworker.protocol.encodings import Encoded
from lmworker.protocol.plan import Plan
from lmworker.protocol.results import GenerateResult, Reply
from lmworker.protocol.task_table import GENERATE, Task
from lmworker.runtime.runtime import Runtime
from lmworker.settings import Settings
from lmworker.tasks.arguments import Arguments, read_recorded
from lmworker.tasks.attempt import Attempt, StartFacts, State
from lmworker.tasks.encode import encode
from lmworker.tasks.metrics import WorkerMetrics
from lmworker.tasks.trials import NotHere, current_trial
from lmworker.tasks.writer import Writer
from lmworker.transport.connection import Connection
from lmworker.transport.steps import Op, T, milliseconds

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_TRIAL_POLL_SECONDS = 0.02


class Forgotten(Exception):
    """The job was erased while it ran."""


class JobRunner:
    """Runs jobs, each on its caller's thread."""

    def __init__(
        self,
        runtime: Runtime,
        connection: Connection,
        claims: Claims,
        writer: Writer,
        outages: Outages,
        settings: Settings,
    ) -> None:
        self.writer = writer
        self.metrics = WorkerMetrics()
        self._runtime = runtime
        self._connection = connection
        self._claims = claims
        self._jobs = claims.jobs
        self._outages = outages
        self._settings = settings

    def run(
        self,
        claim: ClaimRequest,
        arguments: Arguments | Error | None,
        time_limit: float | None = None,
        is_urgent: bool = False,
        task: Task[Reply] = GENERATE,
    ) -> GenerateResult | Encoded:
        """Return the job's result, or raise. With no `arguments`, the record has the request."""
        lease = milliseconds(self._settings.lease)
        lapsed_by = self._outages.rewind(lease) + lease
        verdict, record = self._redis(self._claims.claim(claim, lapsed_by))
        if verdict == "drop" or record is None:
            log.info("Dropped a second send of job %s", claim.job_id)
            raise NotHere(None)
        if verdict == "moved":
            raise NotHere(None)
        if verdict == "ended":
            self._redis(self._claims.restate(claim.job_id, record.outcome or ""))
            return read_any_outcome(record.outcome or "")
        if verdict == "later":
            raise NotHere(_RETRY_SECONDS)
        if verdict == "mismatch":
            raise self._turn_down(record)

        attempt = Attempt(record, claim.owner, claim.marks, self.metrics, self._outages)
        with self.writer.serving(attempt):
            with _ending_on_failure(attempt):
                self._read_journal(attempt, arguments, may_be_retried=task is GENERATE)
                if not attempt.is_stopping and task is GENERATE:
                    self._start(attempt, arguments, time_limit, is_urgent)
                elif not attempt.is_stopping:
                    encode(attempt, self._runtime, self._request(arguments, record, task).request)
            attempt.finish_preparing()
            self.writer.wake()
            _sleep_until_settled(attempt)
        return self._close(attempt)

    def _redis(self, op: Op[T]) -> T:
        """Run an operation whose failure is no fault of the job's."""
        try:
            return self._connection.run(op)
        except (Unavailable, Unsupported) as error:
            log.warning("A job is put off: %s", error.message)
            raise NotHere(self._settings.lease) from None
        except Exception:  # Celery would acknowledge the message, and the job would never end
            log.exception("A job is put off")
            raise NotHere(self._settings.lease) from None

    def _turn_down(self, record: Record) -> NotHere:
        """Wait for a worker with the job's own model, but not for ever."""
        cause = record.cause_not_to_run()
        model_wait = round(self._settings.model_wait * 1000)
        if cause is None and record.mismatch:
            has_waited = record.mismatch <= self._outages.rewind(model_wait)
            if has_waited or model_wait == 0:
                cause = model_changed()
        if cause is None:
            return NotHere(_RETRY_SECONDS)
        self._redis(self._jobs.settle(record, cause))
        return NotHere(0)  # its next delivery reports the end to its chain

    def _read_journal(
        self, attempt: Attempt, arguments: Arguments | Error | None, may_be_retried: bool
    ) -> None:
        """Read the answer so far, and stop the attempt if the job must not run."""
        record = attempt.record
        if isinstance(arguments, Arguments):
            record.request = json.dumps({"metadata": arguments.request.get("metadata")})
            # What a chained `render` has said about the reply is no part of a request.
            if may_be_retried and record.keeps_request and arguments.parent is None:
                attempt.request_to_keep = arguments.request
        attempt.answer = self._connection.run(self._jobs.answer(record))
        cause = "cancelled" if attempt.is_unread() else record.cause_not_to_run()
        if cause:
            attempt.stop(cause)
        elif isinstance(arguments, WorkerLost):
            attempt.stop(arguments)

    def _start(
        self,
        attempt: Attempt,
        arguments: Arguments | Error | None,
        time_limit: float | None,
        is_urgent: bool,
    ) -> None:
        runtime = self._runtime
        if attempt.plan is None:
            arguments = self._request(arguments, attempt.record)
            if url := arguments.request.get("webhook_url"):
                webhooks.check(url, self._settings.webhook_hosts)
            pictures = runtime.pictures(arguments.request)
            plan = runtime.plan(arguments.request, arguments.parent, pictures)
            limits = (arguments.request.get("timeout"), time_limit)
            time_limit = min(filter(None, limits), default=None)
        else:
            plan = self._fit_to_context(attempt.plan, len(attempt.answer.token_ids))
            pictures = []
            if plan.pictures:
                pictures = runtime.pictures(self._request(arguments, attempt.record).request)
        generation = runtime.generation(plan, pictures)
        generation.replay(attempt.answer)
        generation.goes_first = is_urgent
        generation.on_urgent = self.writer.hurry
        runtime.load_adapter(generation, lambda: attempt.is_stopping, attempt.plan is not None)
        fingerprint = plan.fingerprint(runtime.model.fingerprint)
        facts = StartFacts(self._claims.worker, fingerprint, time_limit)
        if attempt.begin(generation, facts) and not generation.over:
            runtime.engine.submit(generation)
        else:
            generation.halt()  # so that its adapter can be unloaded

    def _fit_to_context(self, plan: Plan, published_tokens: int) -> Plan:
        """This worker's context may be shorter than that of the worker that made the plan."""
        room = self._runtime.engine.context_length - len(plan.prompt_ids)
        if room >= plan.max_tokens:
            return plan
        return plan.model_copy(update={"max_tokens": max(room, published_tokens)})

    def _request(
        self, arguments: Arguments | Error | None, record: Record, task: Task[Reply] = GENERATE
    ) -> Arguments:
        if isinstance(arguments, Error):
            raise arguments
        return arguments or read_recorded(record.request or "{}", self._settings, task)

    def _close(self, attempt: Attempt) -> GenerateResult | Encoded:
        job_id = attempt.record.id
        if attempt.state is State.ENDED and attempt.ending:
            return read_any_outcome(attempt.ending.outcome)
        if attempt.state is State.HANDED_OVER and attempt.is_paused:
            self.metrics.pauses.add()
            self._redis(self._claims.pause(job_id, attempt.owner))
            raise NotHere(0)
        if attempt.state is State.HANDED_OVER:
            self._redis(self._claims.release(job_id, attempt.owner))
            raise NotHere(0)
        if attempt.state is State.FENCED:
            log.warning("Job %s has gone to another worker", job_id)
            raise NotHere(_RETRY_SECONDS)
        raise Forgotten


def _sleep_until_settled(attempt: Attempt) -> None:
    """A job that has lost a worker is cleared once it has published tokens for a while."""
    if trial := current_trial.get():
        while not attempt.settled.wait(_TRIAL_POLL_SECONDS):
            if attempt.published_seconds >= trial.seconds:
                trial.clear()
                break
    attempt.settled.wait()


@contextmanager
def _ending_on_failure(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except Error as error:
        attempt.stop(error)
    except Exception as error:
        log.exception("Job %s could not start", attempt.record.id)
        attempt.stop(EngineError(f"the job could not start: {type(error).__name__}: {error}"))
