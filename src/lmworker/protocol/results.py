"""What each task returns. Fields from a later release are kept, not refused."""

from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "timeout"]
JobStatus = Literal["queued", "running", "done", "cancelled", "failed"]
_T = TypeVar("_T")
WhereItApplies = Annotated[_T | None, Field(exclude_if=lambda value: value is None)]
"""None in Python, and absent from JSON."""


class Reply(BaseModel):
    """Anything that a worker sends back."""

    model_config = ConfigDict(extra="allow", frozen=True)


class FunctionCall(TypedDict):
    """A tool's name, and its arguments as a JSON object's text."""

    name: str
    arguments: str


class ToolCall(TypedDict):
    """A call in OpenAI's shape. It is a plain dict, so it can go back in a message as it is."""

    id: str
    type: Literal["function"]
    function: FunctionCall


class Alternative(TypedDict):
    """A token, and the natural logarithm of its probability."""

    token_id: int
    token: str
    logprob: float
    bytes: NotRequired[list[int]]
    """What it adds to the text, in UTF-8. Results that an earlier release stored lack this."""


class TokenLogprobs(Alternative):
    """A token of the answer, and the likeliest ones in its place."""

    top_logprobs: list[Alternative]


class Timings(Reply):
    """Where a job's time went, by Redis's clock."""

    queue_seconds: float
    """From the job's record being written to its first start."""
    first_token_seconds: float | None
    """From the first start to the first token."""
    total_seconds: float
    """From the first start to the end."""


class GenerateResult(Reply):
    """An answer. `model` and `seed` are None if the job was cancelled before it began."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    generation_tokens: int
    cached_tokens: int
    seed: int | None
    model: str | None
    timings: Timings
    metadata: Any
    reasoning: WhereItApplies[str] = None
    tool_calls: WhereItApplies[list[ToolCall]] = None
    logprobs: WhereItApplies[list[TokenLogprobs]] = None
    reasoning_tokens: WhereItApplies[int] = None
    """Those of `generation_tokens` that were reasoning."""
    stop_string: WhereItApplies[str] = None
    """The one of `stop` that ended the answer."""


class RenderResult(Reply):
    """A conversation as the model reads it."""

    formatted_prompt: str
    template_applied: bool
    token_ids: list[int]
    primer: str = ""
    """The start of the answer that the prompt ends with, for a chained `generate`."""
    tools: WhereItApplies[list[dict[str, Any]]] = None
    """The tools that the prompt offers, for the same."""
    images: WhereItApplies[list[Any]] = None
    """The pictures that the prompt has places for, in order, for the same."""
    max_image_size: WhereItApplies[int] = None


class TokenizeResult(Reply):
    """A text or a conversation as ids."""

    token_ids: list[int]
    token_count: int
    images: WhereItApplies[list[Any]] = None
    """As in `RenderResult`."""
    max_image_size: WhereItApplies[int] = None


class DetokenizeResult(Reply):
    """Ids as text."""

    text: str


class CachePrefillResult(Reply):
    """A prompt cache that has been saved."""

    name: str
    token_count: int


class EmbedResult(Reply):
    """A vector for each text, in their order."""

    embeddings: list[list[float]]
    prompt_tokens: int
    model: str


class Ranked(Reply):
    """A document, by its place in the request."""

    index: int
    relevance_score: float


class RerankResult(Reply):
    """Documents, with the best first."""

    results: list[Ranked]
    prompt_tokens: int
    model: str


class SpecialToken(Reply):
    """A token or a marker with a role, such as `eos`. `id` is None if it has several `ids`."""

    id: int | None
    ids: list[int]
    text: str


class Capabilities(Reply):
    """What a queue's worker serves."""

    model: str
    model_kind: Literal["lm", "vlm", "embedding", "reranker"]
    engine: str
    renderer: str
    device: str
    dtype: str
    context_length: int
    vocab_size: int
    capacity: int
    methods: list[str]
    options: list[str]
    special_tokens: dict[str, SpecialToken]
    roles: list[str]
    tool_call_format: str | None
    chat_restrictions: dict[str, bool]
    features: dict[str, bool]
    dimensions: WhereItApplies[int] = None
    """The length of an embedding model's vectors."""
    prompts: WhereItApplies[dict[str, str]] = None
    """What an encoder's `prompt_name` can choose."""
