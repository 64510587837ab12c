"""lmworker's own routes, for jobs that outlive their request."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from typing_extensions import TypedDict

from lmworker import sse
from lmworker.client.asynchronous import AsyncJob
from lmworker.errors import Error, InvalidRequest
from lmworker.gateway.callers import Caller
from lmworker.gateway.context import Gateway
from lmworker.gateway.http import CancellableResponse, as_json, read_query
from lmworker.gateway.request_log import note_job
from lmworker.gateway.route import JobBody, Routes
from lmworker.gateway.routes.service import ForModel
from lmworker.journal import listing
from lmworker.protocol.events import Event
from lmworker.protocol.requests import EnqueueFields
from lmworker.protocol.results import GenerateResult, JobStatus
from lmworker.protocol.tenants import JobSummary, Position

routes = Routes()

_LONGEST_WAIT = 600
_JOB_REQUEST = JobBody("JobRequest", ForModel, EnqueueFields.__annotations__.keys() - {"job_id"})


class JobError(TypedDict):
    code: str
    message: str
    field: NotRequired[str]
    hint: NotRequired[str]


class Job(TypedDict):
    id: str
    status: JobStatus
    position: Position | None
    events_url: str
    result: GenerateResult | None
    error: JobError | None


class JobsQuery(TypedDict, total=False):
    tenant: str
    status: JobStatus
    limit: int
    after: str


class JobList(TypedDict):
    object: Literal["list"]
    data: list[JobSummary]


class JobQuery(TypedDict, total=False):
    wait: Annotated[float, Field(ge=0, le=_LONGEST_WAIT)]


class TokenQuery(TypedDict, total=False):
    token: str
    """The one in the job's `events_url`, which takes the place of a key."""


class EventsQuery(TokenQuery, total=False):
    after: int


class Cancellation(TypedDict):
    id: str
    cancelled: bool


@routes("POST /v1/jobs", body=_JOB_REQUEST, reply=Job, status=201, takes_idempotency_key=True)
async def create_job(gateway: Gateway, request: Request) -> Response:
    """Enqueue a job that outlives this request."""
    caller = await gateway.keys.caller(request)
    fields = await gateway.body(request, dict)
    if "job_id" in fields:
        raise InvalidRequest(
            "the gateway chooses it", field="job_id", hint="send an Idempotency-Key header"
        )
    job_id = caller.new_id(request.headers.get("idempotency-key"))
    target = await gateway.router.find(fields.pop("model", None))
    return await _created(
        await gateway.enqueue(caller, target, {**fields, "job_id": job_id}), caller
    )


@routes("GET /v1/jobs", query=JobsQuery, reply=JobList)
async def list_jobs(gateway: Gateway, request: Request) -> Response:
    """A page of the caller's jobs in all queues, newest first."""
    caller = await gateway.keys.caller(request)
    wanted = read_query(request, JobsQuery)
    wanted["tenant"] = caller.tenant_for(wanted.get("tenant"))
    jobs = await gateway.run(listing.page(gateway.settings, None, wanted, caller.may_list))
    return as_json({"object": "list", "data": [job.model_dump(mode="json") for job in jobs]})


@routes("GET /v1/jobs/{job_id}", query=JobQuery, reply=Job)
async def get_job(gateway: Gateway, request: Request, job_id: str) -> Response:
    """How a job stands, after up to `wait` seconds for its end."""
    caller = await gateway.keys.caller(request)
    job = await gateway.job(caller, job_id)
    wait = request.query_params.get("wait", "0")
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", wait) or float(wait) > _LONGEST_WAIT:
        raise InvalidRequest(f"should be 0 to {_LONGEST_WAIT} seconds", field="wait")

    async def respond() -> Response:
        with suppress(Error):
            await job.result(float(wait))
        return as_json(await _view(job, caller))

    return CancellableResponse(respond)


@routes("DELETE /v1/jobs/{job_id}", status=204)
async def delete_job(gateway: Gateway, request: Request, job_id: str) -> Response:
    """Stop a job, and erase it."""
    job = await gateway.job(await gateway.keys.caller(request), job_id)
    await job.forget()
    return Response(status_code=204)


@routes("POST /v1/jobs/{job_id}/cancel", reply=Cancellation)
async def cancel_job(gateway: Gateway, request: Request, job_id: str) -> Response:
    """Stop a job. What it has so far stays."""
    job = await gateway.job(await gateway.keys.caller(request), job_id)
    return as_json({"id": job_id, "cancelled": await job.cancel()})


@routes("GET /v1/jobs/{job_id}/events", query=EventsQuery, stream=Event)
async def stream_job(gateway: Gateway, request: Request, job_id: str) -> Response:
    """Stream a job's events.

    An EventSource reconnects to the same URL, so `Last-Event-ID` overrides `after`.
    """
    job = await gateway.job(await gateway.keys.reader(request, job_id), job_id)
    last = request.headers.get("last-event-id") or request.query_params.get("after")

    async def respond() -> Response:
        return StreamingResponse(*await sse.respond_async(job, last, gateway.settings.keep_alive))

    return CancellableResponse(respond)


@routes("GET /v1/jobs/{job_id}/position", query=TokenQuery, reply=Position)
async def get_position(gateway: Gateway, request: Request, job_id: str) -> Response:
    """Where a job stands in its queue."""
    job = await gateway.job(await gateway.keys.reader(request, job_id), job_id)
    return as_json((await job.position()).model_dump())


@routes("POST /v1/jobs/{job_id}/retry", reply=Job, status=201, takes_idempotency_key=True)
async def retry_job(gateway: Gateway, request: Request, job_id: str) -> Response:
    """Enqueue a failed job's request as a new job."""
    caller = await gateway.keys.caller(request)
    failed = await gateway.job(caller, job_id)
    job = await failed.retry(caller.new_id(request.headers.get("idempotency-key")))
    return await _created(job, caller)


async def _created(job: AsyncJob, caller: Caller) -> Response:
    note_job(job.id)
    return as_json(await _view(job, caller), 201, {"Location": f"/v1/jobs/{job.id}"})


async def _view(job: AsyncJob, caller: Caller) -> dict[str, Any]:
    status = await job.status()
    position = (await job.position()).model_dump() if status == "queued" else None
    result = None
    error = None
    if status not in ("queued", "running"):
        try:
            result = (await job.result()).model_dump()
        except Error as failure:
            if status != "failed":
                raise
            error = failure.as_dict()
    url = f"/v1/jobs/{job.id}/events"
    if caller.secret:
        url += f"?token={caller.token(job.id)}"
    view = {"id": job.id, "status": status, "position": position, "events_url": url}
    return {**view, "result": result, "error": error}
