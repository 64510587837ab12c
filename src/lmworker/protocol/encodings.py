"""What `embed` and `rerank` jobs have in common, and the form in which vectors are stored."""

import base64
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from lmworker.protocol.requests import EnqueueOptions
from lmworker.protocol.results import EmbedResult, Reply, RerankResult

BULK_PRIORITY = 6
"""The highest that a bulk job has, so that queries pass it in the queue."""
_MOST_TEXTS_OF_A_QUERY = 32
_MOST_CHARACTERS_OF_A_QUERY = 65_536
_DECIMALS = 8
"""Of a number in JSON. float32 has fewer for all but the smallest, and Python would print 17."""


class PackedVectors(Reply):
    """An `embed` job's outcome. Each vector is little-endian float32 in Base64, as at OpenAI."""

    vectors: list[str]
    prompt_tokens: int
    model: str
    encoding_format: Literal["float", "base64"] = "float"
    """The form that its sender has asked for."""

    def unpacked(self) -> EmbedResult:
        """With every number exact."""
        return EmbedResult.model_construct(  # validating would copy every number
            embeddings=[_floats(vector) for vector in self.vectors],
            prompt_tokens=self.prompt_tokens,
            model=self.model,
        )

    def as_asked(self) -> dict[str, Any]:
        """The task's result, for JSON."""
        embeddings: list[Any] = self.vectors
        if self.encoding_format == "float":
            embeddings = [[round(x, _DECIMALS) for x in _floats(each)] for each in self.vectors]
        return {"embeddings": embeddings, "prompt_tokens": self.prompt_tokens, "model": self.model}


Encoded = PackedVectors | RerankResult


def as_json_values(result: Reply) -> dict[str, Any]:
    """Any job's result, as Celery and batch outputs have it."""
    return result.as_asked() if isinstance(result, PackedVectors) else result.model_dump()


def pack(numbers: Iterable[float] | bytes) -> str:
    """A vector as it is stored, from its numbers or from their bytes in float32."""
    return base64.b64encode(array("f", numbers)).decode()


def texts_of(request: Mapping[str, Any]) -> list[str]:
    """An `embed` request's texts."""
    given = request["input"]
    return [given] if isinstance(given, str) else given


def is_bulk(request: Mapping[str, Any]) -> bool:
    """Whether a valid request is for more vectors than a query needs."""
    if "input" not in request:
        return False
    texts = texts_of(request)
    if len(texts) > _MOST_TEXTS_OF_A_QUERY:
        return True
    return sum(map(len, texts)) > _MOST_CHARACTERS_OF_A_QUERY


def at_bulk_priority(options: EnqueueOptions, request: Mapping[str, Any]) -> EnqueueOptions:
    """A job's options, with its priority lowered if it is a bulk job."""
    if not is_bulk(request):
        return options
    return {**options, "priority": max(options.get("priority", 0), BULK_PRIORITY)}


def _floats(vector: str) -> list[float]:
    return array("f", base64.b64decode(vector)).tolist()
