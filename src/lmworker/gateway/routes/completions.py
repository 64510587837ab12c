"""OpenAI's chat completions and text completions."""

import functools

from starlette.requests import Request
from starlette.responses import Response

from lmworker.dialects.completions import shapes
from lmworker.dialects.completions.replies import Replies
from lmworker.dialects.completions.request import CHAT, COMPLETIONS, read_completion_request
from lmworker.dialects.fields import PASSED_ON
from lmworker.gateway.context import Gateway
from lmworker.gateway.exchange import Exchange
from lmworker.gateway.route import JobBody, Routes

routes = Routes()

_CHAT_FIELDS = {*PASSED_ON, "messages", "tools", "tool_choice"}


@routes(
    f"POST {CHAT}",
    body=JobBody("ChatCompletionRequest", shapes.ChatOptions, _CHAT_FIELDS, ("messages",)),
    reply=shapes.ChatCompletion,
    stream=shapes.ChatCompletionChunk,
)
async def create_chat_completion(gateway: Gateway, request: Request) -> Response:
    """Answer a conversation. The jobs are cancelled if the caller disconnects."""
    return await _complete(gateway, request, CHAT)


@routes(
    f"POST {COMPLETIONS}",
    body=JobBody(
        "CompletionRequest", shapes.CompletionOptions, {*PASSED_ON, "prompt"}, ("prompt",)
    ),
    reply=shapes.TextCompletion,
    stream=shapes.TextCompletion,
)
async def create_completion(gateway: Gateway, request: Request) -> Response:
    """Continue a text. The jobs are cancelled if the caller disconnects."""
    return await _complete(gateway, request, COMPLETIONS)


async def _complete(gateway: Gateway, request: Request, path: str) -> Response:
    caller = await gateway.keys.caller(request)
    translate = functools.partial(read_completion_request, path, limits=gateway.settings)
    asked = await gateway.body(request, translate)
    ids = [caller.new_id() for _ in asked.jobs]
    return Exchange(gateway, caller, Replies(asked, ids[0]), ids, b"data: [DONE]\n\n").response()
