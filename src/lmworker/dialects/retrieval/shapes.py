"""The requests and replies of the two routes."""

from typing import Annotated, Literal, NotRequired, Required

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from lmworker.dialects.fields import shape

_Priority = Annotated[int, Field(ge=0, le=9)]


@shape
class EmbeddingOptions(TypedDict, total=False):
    model: Required[str]
    priority: _Priority


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EncoderUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EncoderUsage


class RerankDocument(TypedDict):
    text: str


@shape
class RerankOptions(TypedDict, total=False):
    model: Required[str]
    documents: Required[Annotated[list[str | RerankDocument], SkipValidation]]
    return_documents: bool
    priority: _Priority


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RerankDocument]


class RerankTokens(TypedDict):
    input_tokens: int


class RerankMeta(TypedDict):
    tokens: RerankTokens


class Ranking(TypedDict):
    id: str
    model: str
    results: list[RankedDocument]
    meta: RerankMeta
    usage: EncoderUsage
