"""OpenAI's Files API, for the input and output of batches. A file passes a block at a time."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from urllib.parse import quote

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from lmworker.dialects.batches import shapes
from lmworker.dialects.fields import Json
from lmworker.errors import Error, InvalidRequest, TooLarge, Unsupported
from lmworker.gateway.context import Gateway
from lmworker.gateway.http import as_json, as_page, read_query, read_texts
from lmworker.gateway.route import Routes
from lmworker.journal import files, stored
from lmworker.journal.files import File

routes = Routes()

_FORM_BYTES = 2**16
"""Room for a form's other fields, and for its boundaries."""
_LONGEST_FILENAME = 255
_FILES_IN_A_PAGE = 10_000


@routes("POST /v1/files", form=shapes.FileUpload, reply=shapes.FileObject)
async def create_file(gateway: Gateway, request: Request) -> Response:
    """Upload the input of a batch."""
    caller = await gateway.keys.caller(request)
    settings = gateway.settings
    form = await _read_form(request, settings.max_file_bytes)
    try:
        upload, fields = _read_fields(form, settings.max_file_bytes)
        file_id = caller.new_id(prefix="file-")
        blocks = files.stage(gateway.prefix, caller.tenant, file_id, settings.max_stored_bytes)
        try:
            while data := await upload.read(files.BLOCK_BYTES):
                await gateway.run(blocks.add([await asyncio.to_thread(files.pack, data)]))
        except Error:
            with suppress(Error):
                await gateway.run(blocks.discard(), timeout=0)
            raise
    finally:
        await form.close()
    name = (upload.filename or "upload")[:_LONGEST_FILENAME]
    keep = fields.get("expires_after[seconds]", settings.file_retention)
    creating = files.create(gateway.prefix, blocks, name, fields["purpose"], upload.size or 0, keep)
    return as_json(_view(await gateway.run(creating)))


@routes("GET /v1/files", query=shapes.FilesQuery, reply=shapes.FileList)
async def list_files(gateway: Gateway, request: Request) -> Response:
    """A page of the caller's files, by default newest first."""
    caller = await gateway.keys.caller(request)
    wanted = read_query(request, shapes.FilesQuery)

    def is_wanted(file: File) -> bool:
        return caller.may_list(file.id) and wanted.get("purpose") in (None, file.purpose)

    where = (
        wanted.get("limit", _FILES_IN_A_PAGE),
        wanted.get("after"),
        wanted.get("order") == "asc",
    )
    paging = stored.page(File, gateway.prefix, caller.tenant, is_wanted, *where)
    found, has_more = await gateway.run(paging)
    return as_page(list(map(_view, found)), has_more)


@routes("GET /v1/files/{file_id}", reply=shapes.FileObject)
async def get_file(gateway: Gateway, request: Request, file_id: str) -> Response:
    """Describe a file."""
    return as_json(_view(await _own_file(gateway, request, file_id)))


@routes("GET /v1/files/{file_id}/content", other_reply="application/octet-stream")
async def get_file_content(gateway: Gateway, request: Request, file_id: str) -> Response:
    """Download a file."""
    file = await _own_file(gateway, request, file_id)

    async def content() -> AsyncIterator[bytes]:
        for number in range(file.blocks):
            yield await gateway.run(files.read_block(gateway.prefix, file, number))

    headers = {
        "Content-Length": str(file.bytes),  # by which a client knows that it has all of it
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(content(), 200, headers, "application/octet-stream")


@routes("DELETE /v1/files/{file_id}", reply=shapes.DeletedFile)
async def delete_file(gateway: Gateway, request: Request, file_id: str) -> Response:
    """Erase a file. A batch that was made from it goes on."""
    await gateway.run(files.erase(gateway.prefix, await _own_file(gateway, request, file_id)))
    return as_json({"id": file_id, "object": "file", "deleted": True})


async def _own_file(gateway: Gateway, request: Request, file_id: str) -> File:
    return await gateway.stored(await gateway.keys.caller(request), File, file_id)


async def _read_form(request: Request, most_bytes: int) -> FormData:
    """Starlette keeps the first megabyte of a file in memory, and the rest in a temporary file."""

    async def within_the_limit() -> AsyncGenerator[bytes, None]:
        size = 0
        async for piece in request.stream():
            size += len(piece)
            if size > most_bytes + _FORM_BYTES:
                raise _too_large(most_bytes)
            yield piece

    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("the body should be multipart/form-data, with file and purpose")
    if int(request.headers.get("content-length", 0)) > most_bytes + _FORM_BYTES:
        raise _too_large(most_bytes)
    parser = MultiPartParser(request.headers, within_the_limit(), max_files=1, max_fields=16)
    try:
        return await parser.parse()
    except (MultiPartException, ClientDisconnect, ValueError) as error:
        raise InvalidRequest(f"the form cannot be read: {str(error) or 'it was cut off'}") from None


def _read_fields(form: FormData, most_bytes: int) -> tuple[UploadFile, Json]:
    upload = form.get("file")
    if not isinstance(upload, UploadFile):
        raise InvalidRequest("required, as a file with a name", field="file")
    if not upload.size:
        raise InvalidRequest("is empty", field="file")
    if upload.size > most_bytes:
        raise _too_large(most_bytes)
    if unknown := form.keys() - shapes.FileUpload.__annotations__.keys():
        raise InvalidRequest(f"{min(unknown)[:64]!a}: unknown field")
    if form.get("purpose", "batch") != "batch":
        raise Unsupported("only batch is offered", field="purpose")
    return upload, read_texts(shapes.FileUpload, {**form, "file": b""})


def _too_large(most_bytes: int) -> TooLarge:
    return TooLarge(f"larger than {most_bytes} bytes (max_file_bytes)", field="file")


def _view(file: File) -> Json:
    return {
        **file.model_dump(include={"id", "bytes", "filename", "purpose"}),
        "object": "file",
        "created_at": file.created // 1000,
        "expires_at": file.expires // 1000,
        "status": "processed",
    }
