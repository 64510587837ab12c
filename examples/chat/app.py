"""A chat page whose answers survive a reload, and a restart of this server.

lmworker up &
uvicorn app:app --app-dir examples/chat --port 8080
"""

from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse

import lmworker
from lmworker import sse

app = FastAPI()
client = lmworker.AsyncClient()
STATUSES = {"not_found": 404, "queue_full": 429, "unavailable": 503}


@app.exception_handler(lmworker.Error)
async def refuse(request: Request, error: lmworker.Error):
    return JSONResponse({"message": error.message}, STATUSES.get(error.code, 400))


@app.get("/")
async def page():
    return FileResponse(Path(__file__).with_name("index.html"))


@app.post("/answers")
async def ask(messages: Annotated[list[dict], Body(embed=True)]):
    # A reload takes seconds. A tab that is closed for good should not keep a worker busy.
    job = await client.generate(messages=messages, max_tokens=1024, unread_timeout=30)
    return {"id": job.id}


# Here the id, which cannot be guessed, is the only permission. Keep yours with its user.
@app.get("/answers/{job_id}")
async def follow(job_id: str, last_event_id: Annotated[str | None, Header()] = None):
    return StreamingResponse(*await sse.respond_async(await client.job(job_id), last_event_id))


@app.post("/answers/{job_id}/stop")
async def stop(job_id: str):
    return {"stopped": await (await client.job(job_id)).cancel()}
