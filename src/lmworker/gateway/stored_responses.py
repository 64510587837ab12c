"""Reads a caller's stored responses: each is a job, with its head and input items in its record."""

import asyncio
from typing import Any, Literal

from lmworker.dialects.fields import Json
from lmworker.dialects.responses import items
from lmworker.dialects.responses.replies import ResponseReplies
from lmworker.dialects.responses.request import Head, ResponseRequest
from lmworker.errors import Error, InvalidRequest, NotFound
from lmworker.gateway.callers import Caller
from lmworker.gateway.context import Gateway
from lmworker.journal import responses
from lmworker.protocol import bounded_json
from lmworker.protocol.bounded_json import Budget

_QUICK_CHARACTERS = 2**16
_UNFINISHED = {"queued": "queued", "running": "in_progress"}


class StoredResponses:
    """Anyone else's response is `not_found`, like an unknown one."""

    def __init__(self, gateway: Gateway, caller: Caller) -> None:
        self._gateway = gateway
        self._caller = caller

    async def head(self, response_id: str) -> Head:
        """What the replies about a response need."""
        head: Head = await self._read(response_id, "response")
        return head

    async def input_items(self, response_id: str) -> list[Json]:
        """All that its model has read, from the start of the conversation."""
        found: list[Json] = await self._read(response_id, "input_items")
        return found

    async def response(self, response_id: str) -> Json:
        """A response as it stands."""
        replies = ResponseReplies(await self.head(response_id))
        job = self._gateway.router.job(response_id)
        status = await job.status()
        if status in _UNFINISHED:
            return replies.unfinished(_UNFINISHED[status])
        try:
            return replies.whole([await job.result()])
        except Error as error:
            if status != "failed":
                raise
            return replies.failed(error)

    async def conversation(self, request: ResponseRequest) -> list[Json]:
        """The items of a request's previous response and then its own, with no references."""
        conversation = []
        if (previous := request.own.get("previous_response_id")) is not None:
            try:
                conversation += await self.input_items(previous)
                conversation += await self._output(previous, "previous_response_id")
            except NotFound:
                raise responses.not_found(previous, "previous_response_id") from None

        budget = Budget.of(self._gateway.settings)  # a few references can stand for gigabytes
        known: dict[str, Json | None] = {}
        for at, item in enumerate(request.items):
            if item["type"] != "item_reference":
                conversation.append(item)
                continue
            if item["id"] not in known:
                known |= await self._items_beside(item["id"], f"input[{at}].id")
            if referred := known[item["id"]]:
                budget.spend_bytes(len(bounded_json.dumps(referred)))
                conversation.append(referred)
        return conversation

    async def _items_beside(self, item_id: str, field: str) -> dict[str, Json | None]:
        """An item and its neighbours, by id. It is None if it is stored as a part of another."""
        missing = NotFound(
            f"there is no stored item {item_id[:128]!a}", field=field, hint="send the item itself"
        )
        response_id = items.response_with(item_id)
        if response_id is None:
            raise missing
        try:
            if items.is_input(item_id):
                stored = await self.input_items(response_id)
            else:
                stored = await self._output(response_id, field)
        except NotFound:
            raise missing from None
        found: dict[str, Json | None] = {item["id"]: item for item in stored}
        if item_id not in found and not items.is_continuation(item_id):
            raise missing
        return {item_id: None, **found}

    async def _output(self, response_id: str, field: str) -> list[Json]:
        response = await self.response(response_id)
        if response["status"] in _UNFINISHED.values():
            raise InvalidRequest(f"{response_id} has not ended yet", field=field)
        return items.read_items(response["output"])

    async def _read(self, response_id: str, part: Literal["response", "input_items"]) -> Any:
        gateway = self._gateway
        if not await gateway.keys.owns(self._caller, response_id):
            raise responses.not_found(response_id)
        text = await gateway.run(responses.read_text(gateway.jobs, response_id, part))
        if len(text) <= _QUICK_CHARACTERS:
            return responses.parse(text)
        return await asyncio.to_thread(responses.parse, text)
