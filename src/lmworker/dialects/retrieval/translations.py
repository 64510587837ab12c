"""Each request is one job, and its reply comes whole."""

from collections.abc import Mapping, Sequence
from typing import Any

from lmworker.dialects.fields import Json, as_list, fields_that_count, split_body
from lmworker.dialects.retrieval import shapes
from lmworker.errors import InvalidRequest, TooLarge, Unsupported
from lmworker.protocol.encodings import PackedVectors
from lmworker.protocol.requests import EmbedTaskFields, RerankFields
from lmworker.protocol.results import RerankResult

EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
EMBED_FIELDS = EmbedTaskFields.__annotations__.keys()
RERANK_FIELDS = RerankFields.__annotations__.keys() - {"documents"}
_MOST_INPUTS = 2048
"""As at OpenAI. It bounds a reply, which the gateway holds whole."""
_NOT_OFFERED_IN_RERANK: dict[str, tuple[Any, ...]] = {
    "rank_fields": (["text"],),
    "max_chunks_per_doc": (1,),
}


class _OneJob:
    def __init__(self, own: Json, job: Json) -> None:
        self.model: str = own["model"]
        self.jobs = [job | {"priority": own["priority"]} if "priority" in own else job]
        self.field_names = dict[str, str]()


class Embeddings(_OneJob):
    """The `Translation` of a request for embeddings."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        fields = fields_that_count(body, ["user"], {})
        own, job = split_body(shapes.EmbeddingOptions, fields, EMBED_FIELDS)
        given = job.get("input")
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise Unsupported(
                "token ids are not offered, as clients make them with OpenAI's tokenizer",
                field="input",
                hint="send text; in LangChain, set check_embedding_ctx_length=False",
            )
        if isinstance(given, list) and len(given) > _MOST_INPUTS:
            raise TooLarge(f"{len(given)} texts, and the limit is {_MOST_INPUTS}", field="input")
        super().__init__(own, job)

    def whole(self, results: Sequence[PackedVectors]) -> Json:
        """OpenAI's reply."""
        [result] = results
        data = [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(result.as_asked()["embeddings"])
        ]
        usage = _usage(result.prompt_tokens)
        return {"object": "list", "data": data, "model": self.model, "usage": usage}


class Rerank(_OneJob):
    """The `Translation` of a request for a ranking."""

    def __init__(self, body: Mapping[str, Any], reply_id: str) -> None:
        fields = fields_that_count(body, [], _NOT_OFFERED_IN_RERANK)
        own, job = split_body(shapes.RerankOptions, fields, RERANK_FIELDS)
        self._id = reply_id
        self._documents = [_text_of(*each) for each in as_list(own["documents"], "documents")]
        self._returns_documents = own.get("return_documents", False)
        super().__init__(own, {**job, "documents": self._documents})

    def whole(self, results: Sequence[RerankResult]) -> Json:
        """Cohere's reply, with the `usage` that other servers add."""
        [result] = results
        ranked = [each.model_dump() for each in result.results]
        if self._returns_documents:
            for each in ranked:
                each["document"] = {"text": self._documents[each["index"]]}
        return {
            "id": self._id,
            "model": self.model,
            "results": ranked,
            "meta": {"tokens": {"input_tokens": result.prompt_tokens}},
            "usage": _usage(result.prompt_tokens),
        }


def _text_of(place: str, document: Any) -> str:
    text = document.get("text") if isinstance(document, dict) else document
    if not isinstance(text, str):
        raise InvalidRequest("should be a string, or an object with a text", field=place)
    return text


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
