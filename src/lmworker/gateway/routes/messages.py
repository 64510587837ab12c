"""Anthropic's Messages API."""

import functools

from starlette.requests import Request
from starlette.responses import Response

from lmworker.dialects.anthropic import shapes
from lmworker.dialects.anthropic.replies import MessageReplies
from lmworker.dialects.anthropic.request import (
    FIELD_NAMES,
    JOB_FIELDS,
    MESSAGES,
    read_message_request,
)
from lmworker.gateway.context import Gateway
from lmworker.gateway.exchange import Exchange
from lmworker.gateway.route import JobBody, Routes
from lmworker.gateway.routes.counting import token_count

routes = Routes()


@routes(
    f"POST {MESSAGES}",
    body=JobBody("MessageRequest", shapes.MessageOptions, JOB_FIELDS),
    reply=shapes.AnthropicMessage,
    stream=shapes.MessageEvent,
)
async def create_message(gateway: Gateway, request: Request) -> Response:
    """Answer a conversation. The job is cancelled if the caller disconnects."""
    caller = await gateway.keys.caller(request)
    asked = await gateway.body(request, read_message_request)
    job_id = caller.new_id()
    return Exchange(gateway, caller, MessageReplies(asked, job_id), [job_id]).response()


@routes(f"POST {MESSAGES}/count_tokens", body=shapes.MessageInput, reply=shapes.MessageTokenCount)
async def count_message_tokens(gateway: Gateway, request: Request) -> Response:
    """Count the tokens that a request's prompt would have."""
    await gateway.keys.caller(request)
    asked = await gateway.body(request, functools.partial(read_message_request, only_counts=True))
    return token_count(gateway, asked.model, asked.job, FIELD_NAMES, {})
