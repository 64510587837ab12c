"""One line of OpenAI's batch format: its request as jobs, and their results as a line of output."""

from collections.abc import Mapping
from typing import Any, get_args

from lmworker.dialects.batches.shapes import Endpoint
from lmworker.dialects.completions.replies import Replies
from lmworker.dialects.completions.request import read_completion_request
from lmworker.dialects.errors import describe
from lmworker.dialects.fields import Json
from lmworker.dialects.responses.replies import ResponseReplies
from lmworker.dialects.responses.request import RESPONSES, read_response_request
from lmworker.dialects.retrieval import translations as retrieval
from lmworker.dialects.translation import Translation
from lmworker.errors import Error, InvalidRequest, Unsupported
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import EMBED, GENERATE, RERANK, Task
from lmworker.settings import ClientSettings

ENDPOINTS: tuple[str, ...] = get_args(Endpoint)


def check_wrapping(line: Mapping[str, Any], urls: tuple[str, ...]) -> None:
    """Raise unless a line has one of `urls`, and a body."""
    if line.get("url") not in urls:
        raise InvalidRequest(f"should be {' or '.join(urls)}", field="url")
    is_plain = line.keys() <= {"custom_id", "method", "url", "body"}
    if not (is_plain and line.get("method", "POST") == "POST" and type(line.get("body")) is dict):
        raise InvalidRequest('should have custom_id, the method "POST", url, and an object as body')


def task_of(url: str) -> Task[Reply]:
    """The task of an endpoint's jobs."""
    return {retrieval.EMBEDDINGS: EMBED, retrieval.RERANK: RERANK}.get(url, GENERATE)


def translate(url: str, body: Json, job_id: str, limits: ClientSettings) -> Translation:
    """A row's request. `job_id` is that of its first job."""
    for name in ("stream", "background"):
        if body.get(name):
            raise InvalidRequest("has no use in a batch", field=name)
    if url == retrieval.EMBEDDINGS:
        return retrieval.Embeddings(body)
    if url == retrieval.RERANK:
        return retrieval.Rerank(body, job_id)
    if url != RESPONSES:
        return Replies(read_completion_request(url, body, limits), job_id)

    request = read_response_request({**body, "store": False})
    hint = "send the whole conversation as input"
    if "previous_response_id" in request.own:
        raise Unsupported("is not offered in a batch", field="previous_response_id", hint=hint)
    if any(item["type"] == "item_reference" for item in request.items):
        raise Unsupported("item_reference is not offered in a batch", field="input", hint=hint)
    job = request.job(request.items)
    if "retention" not in body:
        del job["retention"]  # the batch erases the job
    return ResponseReplies(request.head(f"resp_{job_id}", job), [job])


def answered(job_id: str, body: Json, status: int = 200) -> Json:
    """The `response` in a line of output."""
    return {"status_code": status, "request_id": job_id, "body": body}


def refused(job_id: str, error: Error) -> Json:
    """The `response` and the `error` in a line of the error file."""
    status, body = describe(error)
    summary = {name: body["error"][name] for name in ("code", "message")}
    return {"response": answered(job_id, body, status), "error": summary}
