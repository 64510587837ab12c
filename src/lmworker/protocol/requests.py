"""The fields of each task, declared once: validation, typing and CLI flags follow from these."""

import os
from typing import Annotated, Any, Literal, Required

from pydantic import (
    AfterValidator,
    ConfigDict,
    Discriminator,
    Field,
    SkipValidation,
    Tag,
    with_config,
)
from typing_extensions import TypedDict

JOB_ID = r"[A-Za-z0-9._-]{1,128}"
DEFAULT_TENANT = "default"
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")

strict_fields = with_config(ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True))

# Choosing the branch first gives one error for a wrong value, not one for each branch.
_by_shape = Discriminator(lambda value: "<list>" if isinstance(value, list) else "<text>")

_Text = Annotated[str, Tag("<text>")]
_Filled = Annotated[str, Field(min_length=1)]
_Texts = Annotated[list[str], Field(min_length=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Seconds = Annotated[float, Field(gt=0, le=1e9)]
_Bias = Annotated[float, Field(ge=-1e4, le=1e4)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
TokenIds = list[Annotated[int, Field(ge=0)]]
_Prompt = Annotated[_Text | Annotated[TokenIds, Tag("<list>")], _by_shape]
Name = Annotated[str, Field(pattern=f"^{JOB_ID}$")]
"""A job's id, or a tenant's name."""


def _no_path(name: str) -> str:
    if name.startswith(".") or "/" in name or "\\" in name or not name.isprintable():
        raise ValueError("should be a folder's name, and not a path")
    return name


AdapterName = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_no_path)]
_CacheName = Annotated[str, Field(min_length=1, max_length=256)]
# A path or bytes get only as far as the client, and `images.gather` checks the rest.
_Image = Annotated[str | dict[str, Any] | bytes | os.PathLike[str], SkipValidation]


@strict_fields
class Part(TypedDict, total=False):
    """One piece of a message's content."""

    type: Required[str]
    text: str
    image_url: Any
    image: Any


@strict_fields
class Message(TypedDict, total=False):
    """A chat message, in OpenAI's shape."""

    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: Annotated[_Text | Annotated[list[Part], Tag("<list>")], _by_shape] | None
    name: str | None
    tool_calls: list[Any] | None
    tool_call_id: str | None
    reasoning: str | None
    reasoning_content: str | None


@strict_fields
class ChatFields(TypedDict, total=False):
    """What shapes a prompt."""

    messages: Annotated[list[Message], Field(min_length=1)]
    primer: str
    """The start of the answer, which the model continues."""
    tools: list[dict[str, Any]]
    """The functions that the model may call, in OpenAI's shape."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    """How much a reasoning model thinks: none, minimal, low, medium, high, xhigh or max."""
    template_kwargs: dict[str, Any]
    """Variables for the chat template."""
    images: list[_Image]
    """Pictures for a vision model, as base64 or data URLs."""
    max_image_size: Annotated[int, Field(ge=1, le=16384)]
    """The longest side that a picture keeps, in pixels (768)."""


@strict_fields
class SamplingFields(TypedDict, total=False):
    """How tokens are chosen, and when to stop."""

    max_tokens: Annotated[int, Field(ge=1)] | None
    """The most tokens to generate (256); null fills the context."""
    temperature: Annotated[float, Field(ge=0, le=1000)]
    """Randomness; 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)]
    """Keep the likeliest tokens that together reach this probability."""
    top_k: Annotated[int, Field(ge=0)]
    """Keep this many of the likeliest tokens; 0 keeps all."""
    min_p: Annotated[float, Field(ge=0, le=1)]
    """Drop tokens less likely than this share of the likeliest."""
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)]
    """Scale down tokens of the prompt and the answer; 1 is off."""
    presence_penalty: _Penalty
    """Subtracted once from each token already in the answer."""
    frequency_penalty: _Penalty
    """Subtracted for each time that a token is in the answer."""
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=256)]
    """Never repeat a run of this many tokens; 0 is off."""
    logit_bias: dict[Annotated[int | _TokenKey, Field(union_mode="left_to_right")], _Bias]
    """Added to the logits, by token id."""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)]
    """Makes sampling repeatable."""
    stop: Annotated[
        Annotated[_Filled, Tag("<text>")] | Annotated[list[_Filled], Tag("<list>")], _by_shape
    ]
    """Text that ends the answer and is left out of it."""
    stop_token_ids: TokenIds
    """Tokens that end the answer."""
    ignore_eos: bool
    """Go on past the model's end token."""
    add_special_tokens: bool
    """Let the tokenizer add its BOS to a text prompt (true)."""
    skip_special_tokens: bool
    """Leave special tokens out of the text (true)."""


@strict_fields
class GenerateFields(ChatFields, SamplingFields, total=False):
    """The arguments of `lmworker.generate`."""

    prompt: _Prompt
    timeout: _Seconds
    """Seconds from the job's first start until it finishes with `timeout`."""
    retention: Annotated[int, Field(ge=1, le=10**9)]
    """Seconds to keep the events and the result after the job ends."""
    metadata: Any
    """Any JSON, echoed in the result."""
    logprobs: Annotated[int, Field(ge=0, le=20)]
    """Report each token's log-probability, with this many alternatives."""
    json_schema: dict[str, Any]
    """Hold the answer to this JSON schema."""
    regex: str
    """Hold the whole answer to this regular expression."""
    choices: Annotated[list[str], Field(min_length=1)]
    """Hold the answer to one of these texts."""
    grammar: str
    """Hold the answer to this Lark grammar."""
    tool_choice: Annotated[
        _Text | Annotated[dict[str, Any], Tag("<object>")],
        Discriminator(lambda value: "<object>" if isinstance(value, dict) else "<text>"),
    ]
    """auto, none, required, or the name of a tool that must be called."""
    parallel_tool_calls: bool
    """Allow several tool calls in one answer (true). False ends the answer after its first."""
    cache: _CacheName
    """A prompt cache to start from, by the name that cache_prefill gave it."""
    cache_trim_tokens: Annotated[int, Field(ge=0)]
    """Use no more than this many of that cache's tokens."""
    cache_salt: str
    """Jobs with different salts share no cached prefix."""
    tenant: Name
    """Whose job it is, for fair shares, limits and usage (default)."""
    adapter: AdapterName
    """A LoRA adapter, by its folder's name in the workers' adapter_dir."""
    webhook_url: str
    """Where the job's end is announced. Its host must be in the workers' webhook_hosts."""


@strict_fields
class RenderFields(ChatFields, total=False):
    """The arguments of `lmworker.render`."""

    add_generation_prompt: bool
    """End with the opening of the assistant's turn."""


@strict_fields
class TokenizeFields(RenderFields, total=False):
    """The arguments of `lmworker.tokenize`."""

    text: str
    add_special_tokens: bool
    """Let the tokenizer add its BOS to `text` (true)."""


@strict_fields
class CachePrefillFields(RenderFields, total=False):
    """The arguments of `lmworker.cache_prefill`."""

    name: Required[_CacheName]
    prompt: _Prompt
    add_special_tokens: bool
    base: _CacheName
    """A cache that has the start of this prefix already."""
    trim_to_tokens: Annotated[int, Field(ge=0)]
    """Take no more than this many tokens from the base."""
    cache_salt: str
    """Only jobs with this salt find the cache."""
    tenant: Name
    """Only this tenant's jobs find the cache (default)."""
    adapter: AdapterName
    """Compute it with this LoRA adapter. Only jobs with the same one find the cache."""


@strict_fields
class DetokenizeFields(TypedDict, total=False):
    """The arguments of `lmworker.detokenize`."""

    token_ids: Required[TokenIds]
    """Ids from the model's vocabulary."""
    skip_special_tokens: bool
    """Leave out special tokens, such as the end token."""


@strict_fields
class EncoderFields(TypedDict, total=False):
    """What `embed` and `rerank` both take."""

    truncate: bool
    """Cut a text that is too long for the model, in place of an error."""
    prompt_name: Annotated[str, Field(max_length=256)]
    """One of the model's own prompts, such as query, to put before each text or the query."""
    retention: Annotated[int, Field(ge=1, le=10**9)]
    """Seconds to keep the result after the job ends."""
    tenant: Name
    """Whose job it is, for fair shares, limits and usage (default)."""


@strict_fields
class EmbedFields(EncoderFields, total=False):
    """The keyword arguments of `Client.embed`."""

    input: Required[Annotated[_Text | Annotated[_Texts, Tag("<list>")], _by_shape]]
    """A text, or a list of texts."""
    dimensions: Annotated[int, Field(ge=1)]
    """Keep only the first numbers of each vector."""
    normalize: bool
    """Scale each vector to length 1. By default, as the checkpoint says."""


@strict_fields
class EmbedTaskFields(EmbedFields, total=False):
    """The arguments of `lmworker.embed`."""

    encoding_format: Literal["float", "base64"]
    """float, or base64 for each vector as little-endian float32."""


@strict_fields
class RerankFields(EncoderFields, total=False):
    """The arguments of `lmworker.rerank`."""

    query: Required[str]
    documents: Required[Annotated[_Texts, Field(max_length=10_000)]]
    """The texts to rank."""
    top_n: Annotated[int, Field(ge=1)]
    """Return only this many of the best."""
    max_tokens_per_doc: Annotated[int, Field(ge=1)]
    """Cut each document to this many tokens, or to what fits."""


@strict_fields
class NoFields(TypedDict):
    """The arguments of `lmworker.capabilities`."""


@strict_fields
class EnqueueOptions(TypedDict, total=False):
    """How the client queues a job. These are not part of the request."""

    job_id: Name
    """The same id and request again is the same job."""
    priority: Annotated[int, Field(ge=0, le=9)]
    """0 is first and 9 is last."""
    expires: _Seconds
    """The longest wait for a first start, in seconds (a day)."""
    unread_timeout: Annotated[float, Field(ge=1, le=1e9)]
    """Cancel the job once nobody has read it for this many seconds."""


class EnqueueFields(GenerateFields, EnqueueOptions, total=False):
    """The keyword arguments of `Client.generate`."""
