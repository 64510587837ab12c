"""What the Responses API keeps in a job's record, so that it expires and is erased with the job."""

import json
from typing import Any, Literal

from lmworker.errors import InvalidRequest, NotFound, Unsupported
from lmworker.journal.jobs import Jobs, Origin
from lmworker.protocol import bounded_json
from lmworker.transport.steps import Command, Op

FORMAT = 1


def origin(head: dict[str, Any], input_items: list[dict[str, Any]]) -> Origin:
    """What to enqueue a response's job with."""
    return Origin(response=_wrapped(head), input_items=_wrapped(input_items))


def read_text(jobs: Jobs, response_id: str, part: Literal["response", "input_items"]) -> Op[str]:
    """One of the two, for `parse`. The input items can be as large as a request."""
    text: str | None = yield Command(["HGET", jobs.key(response_id, "record"), part])
    if text is None:
        raise not_found(response_id)
    return text


def parse(text: str) -> Any:
    """What `origin` was given."""
    stored = json.loads(text)
    if stored["v"] > FORMAT:
        raise Unsupported("the response was written by a later release of lmworker")
    return stored["value"]


def not_found(response_id: str, field: str | None = None) -> NotFound:
    """The error for an id with no stored response, or for someone else's."""
    return NotFound(
        f"there is no response {response_id[:128]!a}: it was not stored, was deleted, or is past "
        "its retention",
        field=field,
    )


def _wrapped(value: Any) -> bytes:
    try:
        return bounded_json.dumps({"v": FORMAT, "value": value})
    except ValueError:
        raise InvalidRequest("the request has a lone surrogate, or is nested too deeply") from None
