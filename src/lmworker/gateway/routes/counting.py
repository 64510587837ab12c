"""Counts the tokens of a prompt, for the dialects that have a route for that."""

from collections.abc import Mapping

from starlette.responses import Response

from lmworker.dialects.errors import renamed
from lmworker.dialects.fields import Json
from lmworker.errors import Error
from lmworker.gateway.context import Gateway
from lmworker.gateway.http import CancellableResponse, as_json
from lmworker.protocol.requests import ChatFields
from lmworker.protocol.task_table import TOKENIZE


def token_count(
    gateway: Gateway, model: str, job: Json, field_names: Mapping[str, str], reply: Json
) -> Response:
    """`reply`, with the `input_tokens` that a job with these fields would have."""
    fields = {name: job[name] for name in ChatFields.__annotations__ if name in job}

    async def respond() -> Response:
        target = await gateway.router.find(model)
        try:
            opened = {**fields, "add_generation_prompt": True}
            counted = await gateway.router.call(target, TOKENIZE, opened)
        except Error as error:
            raise renamed(error, field_names) from None
        return as_json({**reply, "input_tokens": counted["token_count"]})

    return CancellableResponse(respond)
