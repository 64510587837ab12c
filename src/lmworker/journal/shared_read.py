"""One blocking XREAD on behalf of any number of asyncio readers."""

import asyncio
import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

from redis.exceptions import RedisError

from lmworker.journal import steps
from lmworker.journal.steps import Entries, Wait

_BLOCK_MS = 500


@contextlib.contextmanager
def honouring_cancels() -> Iterator[None]:
    """redis-py sends under `wait_for`, which in Python 3.11 drops a last-moment cancel."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        yield
    except RedisError:
        if task.cancelling() <= before:
            raise
    if task.cancelling() > before:
        raise asyncio.CancelledError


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
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Entries] = loop.create_future()
        self._waiting[future] = step
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        elif self._blocked:
            self._blocked = False
            self._ringing = asyncio.create_task(self._ring(self._ringing))
        timer = loop.call_later(step.seconds, _give_up, future)
        try:
            return await future
        finally:
            timer.cancel()
            del self._waiting[future]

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
                with honouring_cancels():
                    reply = await self._redis.xread(
                        {**streams, self._bell: self._heard}, steps.READ_COUNT, _BLOCK_MS
                    )
            except RedisError as error:
                for future in asked:
                    if not future.done():
                        future.set_exception(error)
            else:
                self._hand_out(asked, dict(reply or ()))
            finally:
                self._blocked = False
            # Most of the readers that were woken wait again at once, and then need not ring.
            await asyncio.sleep(0)

    def _hand_out(self, asked: dict[asyncio.Future[Entries], Wait], found: dict[str, Any]) -> None:
        if self._bell in found:
            self._heard = found.pop(self._bell)[-1][0]
        entries = {key: steps.entries(reply) for key, reply in found.items()}
        for future, step in asked.items():
            new = [entry for entry in entries.get(step.key, ()) if entry[0] > step.after]
            if new and not future.done():
                future.set_result(new)


def _give_up(future: asyncio.Future[Entries]) -> None:
    if not future.done():
        future.set_result([])
