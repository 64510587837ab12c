"""The tasks as Celery sees them. Their arguments come from the delivery, not from Celery."""

import functools
import logging
from typing import Any

import celery
from celery import states
from celery.exceptions import Ignore, TaskRevokedError
from celery.worker import request
from celery.worker import state as worker_state

from lmworker.errors import Cancelled, EngineError, Error, Expired, InvalidRequest
from lmworker.host.logs import without_content
from lmworker.journal import calls, message
from lmworker.journal.claims import ClaimRequest
from lmworker.protocol.encodings import BULK_PRIORITY, as_json_values, is_bulk
from lmworker.protocol.requests import DEFAULT_TENANT
from lmworker.protocol.results import GenerateResult, Reply
from lmworker.protocol.task_table import JOBS, TASKS, Task
from lmworker.protocol.validation import digest
from lmworker.settings import Settings
from lmworker.tasks.arguments import Arguments, read_arguments
from lmworker.tasks.call import Call, run_call
from lmworker.tasks.jobs import Forgotten
from lmworker.tasks.trials import NotHere
from lmworker.worker.content import MOST_SHOWN, hide
from lmworker.worker.delivery import Delivery, current_delivery, is_job_id, webhook_url_in
from lmworker.worker.service import Service

log = logging.getLogger(__name__)

_LOGGED = {"finish_reason", "prompt_tokens", "generation_tokens", "cached_tokens"}


class Request(request.Request):
    """Keeps answers out of Celery's events, and leaves a job's revocation to its journal."""

    _failure: BaseException | None = None

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        """Celery's event has only the error's text, so the error is kept for `send_event`."""
        raised = exc_info.exception
        self._failure = getattr(raised, "exc", raised)  # billiard wraps it with its traceback
        return super().on_failure(exc_info, *args, **kwargs)

    def revoked(self) -> bool:
        """Celery would discard a revoked job unrun, and so without its last event."""
        return self.type not in JOBS and bool(super().revoked())

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        """Celery discards an expired task before it runs, and logs that only among its chatter."""
        if expired:
            error = Expired("no worker started the task in time", field="expires")
            _log_failure(self.app.service, f"Task {_shown(self.id)} ({self.type})", error)
        super()._announce_revoked(reason, terminated, signum, expired)

    def send_event(self, type: str, **fields: Any) -> None:
        if not self.app.service.settings.log_content:
            fields = hide(fields, self._failure)
        super().send_event(type, **fields)


def register_tasks(app: Any, service: Service) -> None:
    """Add lmworker's tasks to an app."""
    for row in TASKS:
        work = functools.partial(_call if row.handler else _job, row)
        members = {
            "name": row.celery_name,
            "run": lambda task, work=work: work(task, service, current_delivery.get()),
            "Request": Request,
            "throws": (Error,),
            "resultrepr_maxsize": MOST_SHOWN if service.settings.log_content else 1,
        }
        app.register_task(type(row.name, (celery.Task,), members)())


def _job(row: Task[Reply], task: Any, service: Service, delivery: Delivery) -> Any:
    """Run a job to its end, and turn its outcome into what Celery expects."""
    if not delivery.is_job:
        refusal = InvalidRequest(
            "should be 1 to 128 letters, digits, '-', '_' or '.'", field="task_id"
        )
        _log_failure(service, f"Job {_shown(delivery.task_id)}", refusal)
        raise refusal
    arguments = _arguments(row, service, delivery)
    if service.settings.log_content:
        log.info("Job %s asks: %s", delivery.task_id, task.request.kwargsrepr)
    claim = _claim(delivery, arguments, service.settings)
    try:
        outcome = service.generate.run(
            claim, arguments, delivery.time_limit, delivery.is_urgent, row
        )
    except Error as error:
        _log_failure(service, f"Job {delivery.task_id}", error)
        if isinstance(error, Expired):
            raise _revoked(task, str(error), expired=True) from None
        raise
    except Forgotten:
        raise _revoked(task, "forgotten", expired=False) from None
    except NotHere as elsewhere:
        delivery.retry_in = elsewhere.retry_in
        raise Ignore from None
    if not isinstance(outcome, GenerateResult):
        facts = {"prompt_tokens": outcome.prompt_tokens}
        said = (delivery.task_id, row.name, outcome.prompt_tokens)
        log.info("Job %s: %s of %d tokens", *said, extra={"facts": facts})
        # No task follows a ticket, so nothing would read its vectors from Celery.
        return facts if delivery.headers.get(message.TICKET) else as_json_values(outcome)
    log.info(
        "Job %s: %s after %d + %d tokens, in %.1f s",
        delivery.task_id,
        outcome.finish_reason,
        outcome.prompt_tokens,
        outcome.generation_tokens,
        outcome.timings.total_seconds,
        extra={"facts": outcome.model_dump(include=_LOGGED) | outcome.timings.model_dump()},
    )
    if service.settings.log_content:
        answer = outcome.model_dump_json(include={"text", "reasoning", "tool_calls"})
        log.info("Job %s answers: %s", delivery.task_id, answer[:MOST_SHOWN])
    if outcome.finish_reason == "cancelled":
        raise _revoked(task, "cancelled", expired=False)
    return outcome.model_dump()


def _arguments(row: Task[Reply], service: Service, delivery: Delivery) -> Arguments | Error | None:
    """A stock client's request, or why it is refused. None for a ticket: the record has it."""
    if delivery.refusal:
        return delivery.refusal
    if delivery.headers.get(message.TICKET):
        return None
    try:
        return read_arguments(delivery.args, delivery.kwargs, service.settings, row)
    except Error as error:
        return error


def _claim(
    delivery: Delivery, arguments: Arguments | Error | None, settings: Settings
) -> ClaimRequest:
    request = arguments.request if isinstance(arguments, Arguments) else None
    is_ticket = delivery.headers.get(message.TICKET)
    return ClaimRequest(
        job_id=delivery.task_id,
        owner=delivery.tag,
        message_id=str(delivery.properties.get("delivery_tag")),
        digest="" if is_ticket else digest(request or {"refused": str(arguments)}),
        has_no_body=isinstance(arguments, Error),
        marks=message.marks_of(delivery.headers),
        retention=request.get("retention") if request else None,
        expires=delivery.expires,
        ignore_result=bool(delivery.headers.get("ignore_result")),
        tenant=None if is_ticket or delivery.refusal else _tenant(delivery),
        webhook_url=webhook_url_in(delivery.kwargs, settings),
        highest_priority=BULK_PRIORITY if request and is_bulk(request) else None,
    )


def _tenant(delivery: Delivery) -> str:
    """A request that is wrong in some other way is still its tenant's."""
    tenant: Any = delivery.kwargs.get("tenant")
    return str(tenant) if is_job_id(tenant) else DEFAULT_TENANT


def _revoked(task: Any, reason: str, expired: bool) -> Ignore:
    """Tell the job's chain or chord and any monitor. Returning would count as success."""
    error = TaskRevokedError(reason)
    context = task.request
    options = {"request": context, "state": states.REVOKED, "call_errbacks": False}
    task.backend.mark_as_failure(context.id, error, **options)
    dispatcher = task.app.consumer and task.app.consumer.event_dispatcher
    if dispatcher and dispatcher.enabled:
        facts = {"terminated": not expired, "signum": None, "expired": expired}
        dispatcher.send("task-revoked", uuid=context.id, **facts)
    return Ignore()


def _call(row: Task[Reply], task: Any, service: Service, delivery: Delivery) -> Any:
    """Run any other task, and reply to our own client if it is waiting."""
    subject = f"Task {_shown(delivery.task_id)} ({task.name})"
    try:
        result = _run(row, service, delivery)
    except NotHere as elsewhere:
        delivery.retry_in = elsewhere.retry_in
        raise Ignore from None
    except Forgotten:
        log.info("%s was cancelled", subject)
        _reply(service, delivery, calls.cancelled())
        raise _revoked(task, "cancelled", expired=False) from None
    except Error as error:
        _log_failure(service, subject, error)
        _reply(service, delivery, error)
        raise
    except Exception as error:
        failure = EngineError(f"{row.name} failed: {type(error).__name__}: {error}")
        _log_failure(service, subject, failure, is_bug=True)
        _reply(service, delivery, failure)
        raise failure from None
    _reply(service, delivery, result)
    return result.model_dump()


def _reply(service: Service, delivery: Delivery, outcome: Reply | Error) -> None:
    if delivery.headers.get(message.REPLY):
        service.connection.run(calls.reply(delivery.task_id, outcome))


def _log_failure(service: Service, subject: str, error: Error, is_bug: bool = False) -> None:
    """The one line that any failed task leaves. A bug's has the traceback too."""
    said = str(error) if service.settings.log_content else without_content(error)
    level = logging.ERROR if is_bug else logging.WARNING
    facts = {"code": error.code}
    log.log(level, "%s failed: %s", subject, said, exc_info=is_bug, extra={"facts": facts})


def _shown(task_id: Any) -> str:
    """A task's id for the log. A stock client's can be any text, line breaks included."""
    return str(task_id) if is_job_id(task_id) else ascii(str(task_id)[:128])


def _run(row: Task[Reply], service: Service, delivery: Delivery) -> Reply:
    if isinstance(delivery.refusal, Cancelled):
        raise Forgotten
    if delivery.refusal:
        raise delivery.refusal
    call = Call(
        task_id=delivery.task_id,
        runtime=service.runtime,
        settings=service.settings,
        connection=service.connection,
        is_revoked=lambda: delivery.task_id in worker_state.revoked,
        is_worker_leaving=lambda: service.writer.leaving,
    )
    return run_call(row, call, delivery.args, delivery.kwargs)
