"""One blocking XREAD on behalf of any number of asyncio readers."""

import asyncio
import contextlib
import uuid
from typing import Any

from redis.exceptions import RedisError

from lmworker.journal import steps
from lmworker.journal.steps import Entries, Wait

_BLOCK_MS = 500


class SharedRead:
    """Waits on many streams over one connection.

    A read in progress cannot take on another stream, so it also watches a small stream of its
    own, the bell, which a newcomer rings to make it start again.
    """

    CONNECTIONS = 2

    def __init__(self, redis: Any, key_prefix: str) -> None:
        self._redis = redis
        self._bell = f"{key_prefix}:bell:{uuid.uuid4().hex}"
        self._heard = "0-0"
        self._waiting: dict[asyncio.Future[Entries], Wait] = {}
        self._blocked = False
        self._reading: asyncio.Task[None] | None = None
        self._ringing: asyncio.Task[None] | None = None

    async def wait(self, step: Wait) -> Entries:
        """The entries after `step.after`, or none if `step.seconds` pass first."""
        future: asyncio.Future[Entries] = asyncio.get_running_loop().create_future()
        self._waiting[future] = step
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        elif self._blocked:
            self._blocked = False
            self._ringing = asyncio.create_task(self._ring(self._ringing))
        try:
            await asyncio.wait([future], timeout=step.seconds)
            return future.result() if future.done() else []
        finally:
            self._waiting.pop(future, None)

    async def close(self) -> None:
        """Stop reading."""
        tasks = [task for task in (self._reading, self._ringing) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _ring(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        # Unrung, the read still ends within _BLOCK_MS, and reports what is wrong.
        with contextlib.suppress(RedisError):
            ring = self._redis.pipeline().xadd(self._bell, {"": ""}, maxlen=1, approximate=False)
            await ring.expire(self._bell, 5).execute()

    async def _read(self) -> None:
        while self._waiting:
            asked = dict(self._waiting)
            cursors: dict[str, int] = {}
            for step in asked.values():
                cursors[step.key] = min(step.after, cursors.get(step.key, step.after))
            streams = {key: f"{after}-0" for key, after in cursors.items()}
            self._blocked = True
            try:
                reply = await self._redis.xread(
                    {**streams, self._bell: self._heard}, steps.READ_COUNT, _BLOCK_MS
                )
            except RedisError as error:
                for future in asked:
                    if self._waiting.pop(future, None):
                        future.set_exception(error)
                continue
            finally:
                self._blocked = False
            self._hand_out(asked, dict(reply or ()))

    def _hand_out(self, asked: dict[asyncio.Future[Entries], Wait], found: dict[str, Any]) -> None:
        if self._bell in found:
            self._heard = found.pop(self._bell)[-1][0]
        entries = {key: steps.entries(reply) for key, reply in found.items()}
        for future, step in asked.items():
            new = [entry for entry in entries.get(step.key, ()) if entry[0] > step.after]
            if new and future in self._waiting:
                del self._waiting[future]
                future.set_result(new)
