"""OpenAI's Batches API. The gateway checks and stores a batch's rows, and the workers run them."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from starlette.requests import Request
from starlette.responses import Response

from lmworker.dialects.batches import shapes
from lmworker.dialects.batches.input_file import InputFile
from lmworker.dialects.batches.request import read_batch_request, window_seconds
from lmworker.dialects.fields import Json
from lmworker.errors import Conflict, Error, InvalidRequest, NotFound
from lmworker.gateway.callers import Caller
from lmworker.gateway.context import Gateway
from lmworker.gateway.http import as_json, as_page, read_query
from lmworker.gateway.route import Routes
from lmworker.journal import batches, files, stored
from lmworker.journal.batches import Batch
from lmworker.journal.files import File
from lmworker.journal.stored import Staging
from lmworker.settings import GatewaySettings
from lmworker.tasks.batches import step
from lmworker.transport.connection import Connection

routes = Routes()

_BATCHES_IN_A_PAGE = 20
_ROWS_AT_ONCE = 500
_STEPPING_SECONDS = 1
_file_readers = ThreadPoolExecutor(2, "lmworker-batch-input")
"""Reading a file can take many seconds, which must not use up the threads of other requests."""


@routes(
    "POST /v1/batches",
    body=shapes.BatchOptions,
    reply=shapes.BatchObject,
    takes_idempotency_key=True,
)
async def create_batch(gateway: Gateway, request: Request) -> Response:
    """Start a batch. If its file is wrong as a whole, it has `failed` at once."""
    caller = await gateway.keys.caller(request)
    asked = await gateway.body(request, read_batch_request)
    batch_id = caller.new_id(request.headers.get("idempotency-key"), "batch_")
    try:
        batch = await gateway.run(Batch.load(gateway.prefix, batch_id))
    except NotFound:
        batch = await _create(gateway, caller, asked, batch_id)
        # Its first rows now wait in their queue, where an autoscaler sees them.
        with suppress(Error):
            await gateway.run(step(gateway.settings, batch_id, await gateway.router.fleet()))
    if batch.request != asked:
        raise Conflict("belongs to another request", field="Idempotency-Key")
    return as_json(_view(batch))


@routes("GET /v1/batches", query=shapes.BatchesQuery, reply=shapes.BatchList)
async def list_batches(gateway: Gateway, request: Request) -> Response:
    """A page of the caller's batches, newest first."""
    caller = await gateway.keys.caller(request)
    wanted = read_query(request, shapes.BatchesQuery)
    where = (wanted.get("limit", _BATCHES_IN_A_PAGE), wanted.get("after"))

    def is_wanted(batch: Batch) -> bool:
        return caller.may_list(batch.id)

    paging = stored.page(Batch, gateway.prefix, caller.tenant, is_wanted, *where)
    found, has_more = await gateway.run(paging)
    return as_page(list(map(_view, found)), has_more)


@routes("GET /v1/batches/{batch_id}", reply=shapes.BatchObject)
async def get_batch(gateway: Gateway, request: Request, batch_id: str) -> Response:
    """How a batch stands."""
    batch = await gateway.stored(await gateway.keys.caller(request), Batch, batch_id)
    return as_json(_view(await _wind_up(gateway, batch)))


@routes("POST /v1/batches/{batch_id}/cancel", reply=shapes.BatchObject)
async def cancel_batch(gateway: Gateway, request: Request, batch_id: str) -> Response:
    """Stop a batch. It is `cancelling` until its output and error files are whole."""
    await gateway.stored(await gateway.keys.caller(request), Batch, batch_id)
    await gateway.run(batches.cancel(batch_id))
    return as_json(_view(await gateway.run(Batch.load(gateway.prefix, batch_id))))


async def _create(gateway: Gateway, caller: Caller, asked: Json, batch_id: str) -> Batch:
    settings = gateway.settings
    await gateway.check_webhook(asked.get("webhook_url"))
    file = await gateway.stored(caller, File, asked["input_file_id"])
    if file.purpose != "batch":
        raise InvalidRequest("is the output of a batch", field="input_file_id")
    rows = batches.stage(gateway.prefix, caller.tenant, caller.new_id(), settings.max_stored_bytes)
    read = await asyncio.get_running_loop().run_in_executor(
        _file_readers, _stage_rows, settings, file, asked["endpoint"], rows
    )
    keep_output = asked.get("output_expires_after", {}).get("seconds", settings.file_retention)
    fields = {
        "request": json.dumps(asked),
        "names_tenants": str(not caller.secret),
        "home_queue": settings.queue,
        "completed_file": caller.new_id(prefix="file-"),
        "failed_file": caller.new_id(prefix="file-"),
        "keep_output": str(keep_output * 1000),
        "model": read.model,
        "rows_by_model": json.dumps(read.rows_by_model),
        "errors": json.dumps(read.errors) if read.errors else None,
        "webhook_url": asked.get("webhook_url"),
    }
    times = (window_seconds(asked["completion_window"]), settings.file_retention)
    given = {name: value for name, value in fields.items() if value}
    rows.size += sum(map(len, given.values()))  # the record takes room, even if it has no rows
    await gateway.run(rows.add([]))
    return await gateway.run(batches.create(gateway.prefix, batch_id, rows, given, *times))


def _stage_rows(settings: GatewaySettings, file: File, endpoint: str, rows: Staging) -> InputFile:
    """Copy a file's rows, unless it has errors. This blocks, so it has a connection of its own."""
    prefix = settings.key_prefix
    with closing(Connection(settings.redis_url, prefix, settings.redis_wait)) as connection:
        blocks = (connection.run(files.read_block(prefix, file, n)) for n in range(file.blocks))
        read = InputFile(blocks, endpoint, settings)
        held: list[str] = []
        size = 0
        try:
            for row in read.rows():
                held.append(row)
                size += len(row)
                if len(held) >= _ROWS_AT_ONCE or size >= files.BLOCK_BYTES:
                    connection.run(rows.add(held))
                    held = []
                    size = 0
            connection.run(rows.discard() if read.errors else rows.add(held))
        except Error:
            with suppress(Error):
                connection.run(rows.discard(), timeout=0)
            raise
    return read


async def _wind_up(gateway: Gateway, batch: Batch) -> Batch:
    """A batch that is cancelled or out of time must end even if no worker is up."""
    is_overdue = batch.status == "in_progress" and time.time() * 1000 > batch.expires
    if not (is_overdue or batch.status in ("cancelling", "expiring")):
        return batch
    deadline = time.monotonic() + _STEPPING_SECONDS
    while batch.ended is None and time.monotonic() < deadline:
        wait = await gateway.run(step(gateway.settings, batch.id, await gateway.router.fleet()))
        batch = await gateway.run(Batch.load(gateway.prefix, batch.id))
        await asyncio.sleep(0 if batch.ended else wait)
    return batch


def _view(batch: Batch) -> Json:
    status = "finalizing" if batch.status == "expiring" else batch.status
    times = {
        "created_at": batch.created,
        "expires_at": batch.expires,
        "in_progress_at": None if status == "failed" else batch.created,
        "cancelling_at": batch.stopped if status in ("cancelling", "cancelled") else None,
        "finalizing_at": None if status == "failed" else batch.stopped or batch.ended,
    }
    for ending in ("completed", "cancelled", "expired", "failed"):
        times[f"{ending}_at"] = batch.ended if status == ending else None
    echoed = ("endpoint", "input_file_id", "completion_window", "metadata")
    return {
        "id": batch.id,
        "object": "batch",
        "status": status,
        "model": batch.model,
        **{name: batch.request.get(name) for name in echoed},
        "errors": batch.errors and {"object": "list", "data": batch.errors},
        "output_file_id": batch.completed_file if batch.ended and batch.completed else None,
        "error_file_id": batch.failed_file if batch.ended and batch.failed else None,
        "request_counts": batch.model_dump(include={"total", "completed", "failed"}),
        "usage": {
            "input_tokens": batch.prompt_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.generation_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.prompt_tokens + batch.generation_tokens,
        },
        **{name: moment and moment // 1000 for name, moment in times.items()},
    }
