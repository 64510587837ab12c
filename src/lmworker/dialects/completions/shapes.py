"""The requests and replies of chat completions and text completions."""

from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import Field
from typing_extensions import TypedDict

from lmworker.dialects.logprobs import Logprob
from lmworker.protocol.requests import strict_fields
from lmworker.protocol.results import ToolCall

MOST_CHOICES = 128
_Reason = Literal["stop", "length", "tool_calls"]

# Requests. Any other field is the job's. ------------------------------------------------------


@strict_fields
class StreamOptions(TypedDict, total=False):
    include_usage: bool
    continuous_usage_stats: bool


@strict_fields
class NamedSchema(TypedDict, total=False):
    schema: dict[str, Any]
    name: str
    description: str
    strict: bool


@strict_fields
class ResponseFormat(TypedDict, total=False):
    type: Required[Literal["text", "json_object", "json_schema"]]
    json_schema: NamedSchema


@strict_fields
class _Options(TypedDict, total=False):
    model: Required[str]
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)]
    stream: bool
    stream_options: StreamOptions
    response_format: ResponseFormat
    user: str
    safety_identifier: str
    prompt_cache_key: str


class ChatOptions(_Options, total=False):
    max_completion_tokens: Annotated[int, Field(ge=1)]
    logprobs: bool
    top_logprobs: Annotated[int, Field(ge=0, le=20)]
    parallel_tool_calls: bool
    verbosity: Literal["low", "medium", "high"]
    chat_template_kwargs: dict[str, Any]


class CompletionOptions(_Options, total=False):
    echo: bool
    best_of: int


# Replies --------------------------------------------------------------------------------------


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]


class _Head(TypedDict):
    id: str
    created: int
    model: str


class ChatLogprobs(TypedDict):
    content: list[Logprob]
    refusal: None


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: _Reason


class ChatCompletion(_Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


class IndexedToolCall(ToolCall):
    index: int


class ChatDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning: str
    reasoning_content: str
    tool_calls: list[IndexedToolCall]


class ChatChunkChoice(TypedDict):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: _Reason | None


class ChatCompletionChunk(_Head):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[CompletionUsage | None]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: _Reason | None


class TextCompletion(_Head):
    """The whole reply, or a chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: NotRequired[CompletionUsage | None]
