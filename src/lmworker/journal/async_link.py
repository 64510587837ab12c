"""Runs operations on asyncio, over a fixed number of connections."""

import asyncio
import functools
import math
import time
from typing import Any

import redis.asyncio
from redis.exceptions import RedisError

from lmworker.journal import steps
from lmworker.journal.address import Address
from lmworker.journal.link import Patience, connect
from lmworker.journal.shared_read import SharedRead
from lmworker.journal.steps import Command, Op, Script, Step, T, Wait

_COMMANDS_AT_ONCE = 16


class AsyncLink:
    """The asyncio counterpart of `Link`. It belongs to the event loop that first uses it."""

    def __init__(self, url: str, key_prefix: str, patience: float) -> None:
        address = Address.parse(url)
        self._redis = connect(redis.asyncio, address, _COMMANDS_AT_ONCE + SharedRead.CONNECTIONS)
        self._patience = Patience(address, patience)
        self._prefix = key_prefix
        self._script = functools.cache(lambda name: self._redis.register_script(steps.source(name)))
        self._turns = asyncio.Semaphore(_COMMANDS_AT_ONCE)
        self._reads = SharedRead(self._redis, key_prefix)

    async def run(self, op: Op[T], timeout: float | None = None) -> T:
        """Carry out an operation. `timeout` bounds only the wait for an absent Redis."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        reply = None
        while True:
            try:
                step = op.send(reply)
            except StopIteration as end:
                result: T = end.value
                return result
            reply = await self._persist(step, deadline)

    async def close(self) -> None:
        """Close every connection."""
        await self._reads.close()
        await self._redis.aclose()

    async def _persist(self, step: Step, deadline: float) -> Any:
        since = time.monotonic()
        while True:
            try:
                reply = await self._take(step)
            except RedisError as error:
                await asyncio.sleep(self._patience.pause_after(error, since, deadline))
            else:
                self._patience.reached = True
                return reply

    async def _take(self, step: Step) -> Any:
        match step:
            case Command(arguments):
                async with self._turns:
                    return await self._redis.execute_command(*arguments)
            case Script(name, arguments):
                async with self._turns:
                    return await self._script(name)(args=[self._prefix, *arguments])
            case Wait():
                return await self._reads.wait(step)
