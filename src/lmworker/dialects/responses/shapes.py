"""The requests, items, replies and stream events of the Responses API."""

from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from lmworker.dialects.errors import ErrorDetail
from lmworker.dialects.fields import shape
from lmworker.dialects.logprobs import Logprob

_ItemStatus = Literal["in_progress", "completed", "incomplete"]

# Items, as a request has them and as a reply does ---------------------------------------------


@shape
class InputText(TypedDict):
    type: Literal["input_text"]
    text: str


@shape
class InputImage(TypedDict):
    type: Literal["input_image"]
    image_url: str
    """A data URL."""
    detail: NotRequired[Literal["auto", "low", "high", "original"]]


@shape
class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: NotRequired[SkipValidation[list[Any]]]
    logprobs: NotRequired[SkipValidation[list[Logprob]]]


@shape
class Refusal(TypedDict):
    type: Literal["refusal"]
    refusal: str


@shape
class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


@shape
class SummaryText(TypedDict):
    type: Literal["summary_text"]
    text: str


@shape
class _Item(TypedDict, total=False):
    id: str
    status: _ItemStatus


class MessageItem(_Item):
    type: NotRequired[Literal["message"]]
    role: Literal["user", "assistant", "system", "developer"]
    content: SkipValidation[str | list[InputText | InputImage | OutputText | Refusal]]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: NotRequired[SkipValidation[list[SummaryText]]]
    content: NotRequired[SkipValidation[list[ReasoningText]]]
    encrypted_content: NotRequired[str]


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: SkipValidation[str | list[InputText | InputImage]]


@shape
class ItemReference(TypedDict):
    """An item of a stored response."""

    type: NotRequired[Literal["item_reference"]]
    id: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem
Item = OutputItem | FunctionCallOutputItem

# A request ------------------------------------------------------------------------------------


@shape
class FunctionTool(TypedDict, total=False):
    type: Required[Literal["function"]]
    name: Required[str]
    description: str
    parameters: dict[str, Any]
    strict: bool


@shape
class FunctionChoice(TypedDict):
    type: Literal["function"]
    name: str


@shape
class AllowedTools(TypedDict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: SkipValidation[list[FunctionChoice]]


@shape
class PlainFormat(TypedDict):
    type: Literal["text", "json_object"]


@shape
class SchemaFormat(TypedDict, total=False):
    type: Required[Literal["json_schema"]]
    schema: Required[dict[str, Any]]
    name: str
    description: str
    strict: bool


@shape
class TextOptions(TypedDict, total=False):
    format: SkipValidation[PlainFormat | SchemaFormat]
    verbosity: Literal["low", "medium", "high"]


@shape
class ReasoningOptions(TypedDict, total=False):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    summary: Literal["auto", "concise", "detailed"]
    """With any of these, the whole reasoning comes as its item's summary."""
    generate_summary: Literal["auto", "concise", "detailed"]


ToolChoice = Literal["auto", "none", "required"] | FunctionChoice | AllowedTools


@shape
class ResponseInput(TypedDict, total=False):
    """All that shapes the prompt."""

    model: Required[str]
    input: SkipValidation[str | list[Item | ItemReference]]
    instructions: str
    previous_response_id: str
    tools: SkipValidation[list[FunctionTool]]
    tool_choice: SkipValidation[ToolChoice]
    parallel_tool_calls: bool
    reasoning: SkipValidation[ReasoningOptions]
    text: SkipValidation[TextOptions]
    truncation: Literal["auto", "disabled"]


class ResponseOptions(ResponseInput, total=False):
    background: bool
    store: bool
    stream: bool
    include: list[str]
    max_output_tokens: Annotated[int, Field(ge=1)]
    temperature: Annotated[float, Field(ge=0, le=1000)]
    top_p: Annotated[float, Field(ge=0, le=1)]
    top_logprobs: Annotated[int, Field(ge=0, le=20)]
    metadata: dict[str, str]
    user: str
    safety_identifier: str
    prompt_cache_key: str


class RetrieveQuery(TypedDict, total=False):
    stream: bool
    starting_after: Annotated[int, Field(ge=-1)]
    """The last `sequence_number` that the caller has had."""
    include: list[str]
    include_obfuscation: bool


class InputItemsQuery(TypedDict, total=False):
    after: str
    limit: Annotated[int, Field(ge=1, le=100)]
    order: Literal["asc", "desc"]
    include: list[str]


# Replies --------------------------------------------------------------------------------------


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseError(TypedDict):
    code: Literal["invalid_prompt", "rate_limit_exceeded", "server_error"]
    message: str
    param: str | None
    type: str
    """lmworker's own code."""


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Literal["queued", "in_progress", "completed", "incomplete", "cancelled", "failed"]
    output: list[OutputItem]
    usage: ResponseUsage | None
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    model: str
    background: bool
    store: bool
    instructions: str | None
    previous_response_id: str | None
    tools: list[FunctionTool]
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    reasoning: ReasoningOptions
    text: TextOptions
    truncation: Literal["auto", "disabled"]
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_logprobs: int | None
    metadata: dict[str, str]
    user: str | None
    safety_identifier: str | None
    prompt_cache_key: str | None


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class InputItemList(TypedDict):
    object: Literal["list"]
    data: list[Item]
    first_id: str
    last_id: str
    has_more: bool


class InputTokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


# Stream events --------------------------------------------------------------------------------


class _Event(TypedDict):
    sequence_number: int


class ResponseStatusEvent(_Event):
    type: Literal[
        "response.created",
        "response.queued",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: Response


class OutputItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class _WithinItem(_Event):
    item_id: str
    output_index: int
    content_index: NotRequired[int]
    summary_index: NotRequired[int]
    logprobs: NotRequired[list[Logprob]]


class PartEvent(_WithinItem):
    type: Literal[
        "response.content_part.added",
        "response.content_part.done",
        "response.reasoning_summary_part.added",
        "response.reasoning_summary_part.done",
    ]
    part: OutputText | ReasoningText | SummaryText


class DeltaEvent(_WithinItem):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.reasoning_summary_text.delta",
        "response.function_call_arguments.delta",
    ]
    delta: str


class TextDoneEvent(_WithinItem):
    type: Literal[
        "response.output_text.done",
        "response.reasoning_text.done",
        "response.reasoning_summary_text.done",
    ]
    text: str


class ArgumentsDoneEvent(_WithinItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class StreamErrorEvent(_Event):
    """The stream cannot go on. Its `sequence_number` repeats the last, from which to resume."""

    type: Literal["error"]
    code: str
    message: str
    param: str | None
    error: ErrorDetail


ResponseEvent = (
    ResponseStatusEvent
    | OutputItemEvent
    | PartEvent
    | DeltaEvent
    | TextDoneEvent
    | ArgumentsDoneEvent
    | StreamErrorEvent
)
