"""lmworker's errors as HTTP statuses, and in the shape that OpenAI's routes and our own share."""

import re
from collections.abc import Mapping
from typing import Any

from typing_extensions import TypedDict

from lmworker.errors import Cancelled, Error

_STATUSES = {
    **dict.fromkeys(("invalid_request", "context_length", "unsupported"), 400),
    "invalid_api_key": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "conflict": 409,
    "cancelled": 409,
    "too_large": 413,
    "queue_full": 429,
    "quota_exceeded": 429,
    "unavailable": 503,
    "expired": 504,
    "timeout": 504,
}
# LiteLLM tells this error by such phrases, and not by its code.
_TOO_LONG = "the prompt is too long for this model's maximum context limit"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(TypedDict):
    """`param` is the field at fault."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(TypedDict):
    """The body of a refusal."""

    error: ErrorDetail


def cancelled() -> Error:
    """No dialect has a finish reason for this, and any of theirs would pass for a whole answer."""
    return Cancelled("the job was cancelled")


def renamed(error: Error, names: Mapping[str, str]) -> Error:
    """A job's error, with its field as a dialect calls it. The path below that field is lost."""
    field = error.field or ""
    name = names.get(re.split(r"[.\[]", field)[0])
    if name is None:
        return error
    message = f"{name}: {error.message.removeprefix(f'{field}: ')}"
    return Error.from_code(error.code, message, name, error.hint)


def describe(error: Error) -> tuple[int, dict[str, Any]]:
    """The HTTP status, and the body. The code is ours, except where clients look for OpenAI's."""
    status = _STATUSES.get(error.code, 500)
    code = error.code
    message = error.message
    if code == "context_length":
        code = "context_length_exceeded"
        message = f"{message}; {_TOO_LONG}"
    elif code == "not_found" and error.field == "model":
        code = "model_not_found"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    body = {"message": message, "type": kind, "param": error.field, "code": code}
    return status, {"error": body}
