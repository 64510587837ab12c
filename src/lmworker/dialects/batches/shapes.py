"""The requests and replies of the Files and Batches APIs."""

from typing import Annotated, Literal, NotRequired, Required

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from lmworker.dialects.fields import shape
from lmworker.dialects.responses.shapes import OutputTokensDetails

Endpoint = Literal[
    "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank"
]
LONGEST_EXPIRY = 30 * 86400

# Requests -------------------------------------------------------------------------------------


@shape
class ExpiresAfter(TypedDict):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Field(ge=1, le=LONGEST_EXPIRY)]


FileUpload = TypedDict(
    "FileUpload",
    {
        "file": bytes,
        "purpose": Literal["batch"],
        "expires_after[anchor]": NotRequired[Literal["created_at"]],
        "expires_after[seconds]": NotRequired[Annotated[int, Field(ge=1, le=LONGEST_EXPIRY)]],
    },
)


class FilesQuery(TypedDict, total=False):
    after: str
    limit: Annotated[int, Field(ge=1, le=10_000)]
    order: Literal["asc", "desc"]
    purpose: str


@shape
class BatchOptions(TypedDict, total=False):
    input_file_id: Required[str]
    endpoint: Required[Endpoint]
    completion_window: Required[str]
    """How long it may run, such as `24h`: a number and `s`, `m`, `h` or `d`, up to 30 days."""
    metadata: dict[str, str]
    output_expires_after: SkipValidation[ExpiresAfter]
    webhook_url: str


class BatchesQuery(TypedDict, total=False):
    after: str
    limit: Annotated[int, Field(ge=1, le=100)]


# Replies --------------------------------------------------------------------------------------


class FileObject(TypedDict):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"]


class DeletedFile(TypedDict):
    id: str
    object: Literal["file"]
    deleted: bool


class BatchError(TypedDict):
    code: str
    line: int | None
    message: str
    param: str | None


class BatchErrors(TypedDict):
    object: Literal["list"]
    data: list[BatchError]


class RequestCounts(TypedDict):
    total: int
    completed: int
    failed: int


class BatchInputDetails(TypedDict):
    cached_tokens: int


class BatchUsage(TypedDict):
    input_tokens: int
    input_tokens_details: BatchInputDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class BatchObject(TypedDict):
    id: str
    object: Literal["batch"]
    endpoint: Endpoint
    model: str | None
    input_file_id: str
    completion_window: str
    status: Literal[
        "in_progress", "finalizing", "cancelling", "completed", "cancelled", "expired", "failed"
    ]
    errors: BatchErrors | None
    output_file_id: str | None
    error_file_id: str | None
    request_counts: RequestCounts
    usage: BatchUsage
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    cancelling_at: int | None
    completed_at: int | None
    cancelled_at: int | None
    expired_at: int | None
    failed_at: int | None


class _Page(TypedDict):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileList(_Page):
    data: list[FileObject]


class BatchList(_Page):
    data: list[BatchObject]
