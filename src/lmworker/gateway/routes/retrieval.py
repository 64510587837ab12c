"""Embeddings and reranking. The jobs are cancelled if the caller disconnects."""

import asyncio
import functools

from starlette.requests import Request
from starlette.responses import Response

from lmworker.dialects.retrieval import shapes, translations
from lmworker.dialects.translation import Translation
from lmworker.gateway.callers import Caller
from lmworker.gateway.context import Gateway
from lmworker.gateway.http import CancellableResponse, as_json
from lmworker.gateway.route import JobBody, Routes
from lmworker.protocol.encodings import PackedVectors
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import EMBED, RERANK, Task

routes = Routes()

_QUICK_VECTORS = 8
_EMBEDDINGS_BODY = JobBody(
    "EmbeddingRequest",
    shapes.EmbeddingOptions,
    translations.EMBED_FIELDS,
    ("input",),
    EMBED.request,
)
_RERANK_BODY = JobBody(
    "RerankRequest", shapes.RerankOptions, translations.RERANK_FIELDS, ("query",), RERANK.request
)


@routes(f"POST {translations.EMBEDDINGS}", body=_EMBEDDINGS_BODY, reply=shapes.EmbeddingList)
async def create_embeddings(gateway: Gateway, request: Request) -> Response:
    """Give a vector for each text."""
    caller = await gateway.keys.caller(request)
    return _running(gateway, caller, EMBED, await gateway.body(request, translations.Embeddings))


@routes("POST /v2/rerank", name="rerank_v2", body=_RERANK_BODY, reply=shapes.Ranking)
@routes(f"POST {translations.RERANK}", body=_RERANK_BODY, reply=shapes.Ranking)
async def rerank(gateway: Gateway, request: Request) -> Response:
    """Order some documents by how well they answer a query."""
    caller = await gateway.keys.caller(request)
    translate = functools.partial(translations.Rerank, reply_id=caller.new_id())
    return _running(gateway, caller, RERANK, await gateway.body(request, translate))


def _running(gateway: Gateway, caller: Caller, task: Task[Reply], asked: Translation) -> Response:
    async def respond() -> Response:
        target = await gateway.router.find(asked.model)
        result = await gateway.router.encode(target, task, caller.as_own(asked.jobs[0]))
        if isinstance(result, PackedVectors) and len(result.vectors) > _QUICK_VECTORS:
            return await asyncio.to_thread(lambda: as_json(asked.whole([result])))
        return as_json(asked.whole([result]))

    return CancellableResponse(respond)
