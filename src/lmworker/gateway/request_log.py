"""One log line for each request. It has nothing that a caller wrote but a job's id."""

import logging
import time
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

_CALLER_LEFT = 499  # nginx's status for a request that got no reply


@dataclass
class _Outcome:
    status: int | None = None
    job_id: str | None = None
    code: str | None = None


_outcome: ContextVar[_Outcome] = ContextVar("outcome")


def note_job(job_id: str) -> None:
    """Name the job that the current request is about."""
    if outcome := _outcome.get(None):
        outcome.job_id = job_id


def note_error(code: str) -> None:
    """Name the current request's error. A stream can have one after its status of 200."""
    if outcome := _outcome.get(None):
        outcome.code = code


class RequestLog:
    """Middleware that writes the line once the reply has ended."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        outcome = _Outcome()

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                outcome.status = message["status"]
            await send(message)

        began = time.monotonic()
        token = _outcome.set(outcome)
        try:
            await self._app(scope, receive, send_and_note)
        except Exception:
            outcome.status = outcome.status or 500  # Starlette sends it, outside all middleware
            outcome.code = "error"
            raise
        finally:
            _outcome.reset(token)
            outcome.status = outcome.status or _CALLER_LEFT
            _write(scope, outcome, time.monotonic() - began)


def _write(scope: Scope, outcome: _Outcome, seconds: float) -> None:
    # The route's pattern stands for the URL, which can hold a job's token or any other text.
    route = scope["route"].path if "route" in scope else "-"
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
    line = f"{method} {route} {outcome.status} in {seconds:.3f} s"
    if outcome.code:
        line += f": {outcome.code}"
    if outcome.job_id:
        line += f" (job {outcome.job_id})"
    facts = {"method": method, "route": route, "seconds": round(seconds, 3), **asdict(outcome)}
    is_passed_probe = route == "/health" and outcome.status == 200
    log.log(logging.DEBUG if is_passed_probe else logging.INFO, line, extra={"facts": facts})
