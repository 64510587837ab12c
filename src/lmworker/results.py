"""What each task returns. Fields from a later release are kept, not refused."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "timeout"]
JobStatus = Literal["queued", "running", "done", "cancelled", "failed"]


class Reply(BaseModel):
    """Anything that a worker sends back."""

    model_config = ConfigDict(extra="allow", frozen=True)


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


class RenderResult(Reply):
    """A conversation as the model reads it."""

    formatted_prompt: str
    template_applied: bool
    token_ids: list[int]
    primer: str = ""
    """The start of the answer that the prompt ends with, for a chained `generate`."""


class TokenizeResult(Reply):
    """A text or a conversation as ids."""

    token_ids: list[int]
    token_count: int


class DetokenizeResult(Reply):
    """Ids as text."""

    text: str


class SpecialToken(Reply):
    """A token with a role, such as `eos`."""

    id: int
    text: str


class Capabilities(Reply):
    """What a queue's worker serves."""

    model: str
    model_kind: Literal["lm", "vlm"]
    engine: str
    device: str
    dtype: str
    context_length: int
    vocab_size: int
    capacity: int
    methods: list[str]
    options: list[str]
    special_tokens: dict[str, SpecialToken]
    features: dict[str, bool]
