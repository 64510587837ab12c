"""The requests, replies and stream events of the Messages API."""

from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from lmworker.dialects.fields import shape

StopReason = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
]

# Content blocks, as a request has them and as a reply does ------------------------------------


@shape
class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


@shape
class Base64Source(TypedDict):
    type: Literal["base64"]
    media_type: str
    data: str


@shape
class ImageBlock(TypedDict):
    type: Literal["image"]
    source: SkipValidation[Base64Source]


@shape
class PlainTextSource(TypedDict):
    type: Literal["text"]
    data: str


@shape
class DocumentBlock(TypedDict):
    type: Literal["document"]
    source: SkipValidation[PlainTextSource]
    title: NotRequired[str]
    context: NotRequired[str]


@shape
class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: NotRequired[str]


@shape
class RedactedThinkingBlock(TypedDict):
    """Only Anthropic can read it, so it is dropped."""

    type: Literal["redacted_thinking"]


@shape
class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


@shape
class ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[SkipValidation[str | list[TextBlock | ImageBlock | DocumentBlock]]]
    is_error: NotRequired[bool]


ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock
_Block = ReplyBlock | ImageBlock | DocumentBlock | ToolResultBlock | RedactedThinkingBlock

# A request ------------------------------------------------------------------------------------


@shape
class AnthropicTurn(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: SkipValidation[str | list[_Block]]


@shape
class AnthropicTool(TypedDict, total=False):
    type: Literal["custom"]
    name: Required[str]
    description: str
    input_schema: Required[dict[str, Any]]
    input_examples: list[dict[str, Any]]
    strict: bool


@shape
class AnthropicToolChoice(TypedDict, total=False):
    type: Required[Literal["auto", "any", "tool", "none"]]
    name: str
    disable_parallel_tool_use: bool


@shape
class Thinking(TypedDict, total=False):
    type: Required[Literal["enabled", "disabled", "adaptive"]]
    budget_tokens: Annotated[int, Field(ge=1)]
    """It chooses a level of effort, and is no hard limit."""
    display: Literal["summarized", "omitted"]


@shape
class OutputFormat(TypedDict):
    type: Literal["json_schema"]
    schema: dict[str, Any]


@shape
class OutputConfig(TypedDict, total=False):
    effort: Literal["low", "medium", "high", "xhigh", "max"]
    format: SkipValidation[OutputFormat]


@shape
class MessageInput(TypedDict, total=False):
    """All that shapes the prompt."""

    model: Required[str]
    messages: Required[SkipValidation[list[AnthropicTurn]]]
    system: SkipValidation[str | list[TextBlock]]
    tools: SkipValidation[list[AnthropicTool]]
    tool_choice: SkipValidation[AnthropicToolChoice]
    thinking: SkipValidation[Thinking]
    output_config: SkipValidation[OutputConfig]
    output_format: SkipValidation[OutputFormat]
    """The earlier name of `output_config.format`."""


class MessageOptions(MessageInput, total=False):
    max_tokens: Required[Annotated[int, Field(ge=1)]]
    stop_sequences: list[str]
    stream: bool


# Replies --------------------------------------------------------------------------------------


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class AnthropicUsage(TypedDict):
    input_tokens: int
    """Without those that came from a cache."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: NotRequired[ThinkingTokens]


class MessageStop(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AnthropicMessage(MessageStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyBlock]
    usage: AnthropicUsage


class MessageTokenCount(TypedDict):
    input_tokens: int


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str
    code: str
    """lmworker's own."""


class AnthropicError(TypedDict):
    """The body of a refusal, or the last event of a stream."""

    type: Literal["error"]
    error: AnthropicErrorDetail


# Stream events --------------------------------------------------------------------------------


class MessageStartEvent(TypedDict):
    type: Literal["message_start"]
    message: AnthropicMessage


class BlockStartEvent(TypedDict):
    type: Literal["content_block_start"]
    index: int
    content_block: ReplyBlock


class BlockDelta(TypedDict, total=False):
    type: Required[Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]]
    text: str
    thinking: str
    signature: str
    partial_json: str


class BlockDeltaEvent(TypedDict):
    type: Literal["content_block_delta"]
    index: int
    delta: BlockDelta


class BlockStopEvent(TypedDict):
    type: Literal["content_block_stop"]
    index: int


class MessageDeltaEvent(TypedDict):
    type: Literal["message_delta"]
    delta: MessageStop
    usage: AnthropicUsage


class MessageStopEvent(TypedDict):
    type: Literal["message_stop"]


MessageEvent = (
    MessageStartEvent
    | BlockStartEvent
    | BlockDeltaEvent
    | BlockStopEvent
    | MessageDeltaEvent
    | MessageStopEvent
    | AnthropicError
)
