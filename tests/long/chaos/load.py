"""The clients, which send jobs and read each one live."""

import asyncio
import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

import lmworker
from tests.long.chaos.web import PATIENCE, Web
from tests.support.checker import Disturbance

_AT_ONCE = 128
_RESEND_SECONDS = 0.2
_STALL_SECONDS = 0.5


class Load(threading.Thread):
    """Sends `cases`, no closer together than `gap` seconds, and then puts each in `ended`."""

    def __init__(self, deployment, disturbances, cases, gap, announcements):
        super().__init__(daemon=True)
        self.web = Web(deployment, announcements)
        self._webhook_url = announcements.url
        self._urls = {"address": deployment.client_link.url, "sentinel": deployment.sentinel_url}
        self._disturbances, self._cases, self._gap = disturbances, cases, gap
        self._stock = StockClient(deployment.client_link.url)
        self._connected = threading.Event()
        self.running = {}
        """When each job that has not ended was first sent."""
        self.ended = collections.deque()
        self.sent = 0
        self.refusals = 0

    def start(self):
        super().start()
        assert self._connected.wait(PATIENCE), "the clients did not connect"

    def run(self):
        asyncio.run(self._drive())

    def add(self, case):
        """Send one more job, from another thread. Returns a future of its end."""
        return asyncio.run_coroutine_threadsafe(self._follow(case), self._loop)

    def has_jobs_from_before(self, moment):
        return any(since < moment for since in self.running.copy().values())

    async def _drive(self):
        self._loop = asyncio.get_running_loop()
        self._clients = {way: lmworker.AsyncClient(url) for way, url in self._urls.items()}
        for client in self._clients.values():
            await client.capabilities()  # a client waits only for a Redis that it has reached
        self._connected.set()
        watch = asyncio.create_task(self._watch_for_stalls())
        room = asyncio.Semaphore(_AT_ONCE)
        due = time.monotonic()
        is_enough = asyncio.Event()
        async with asyncio.TaskGroup() as jobs:
            jobs.create_task(self.web.run_batches(is_enough))
            for case in self._cases:
                await room.acquire()
                jobs.create_task(self._follow(case)).add_done_callback(lambda _: room.release())
                due = max(due + self._gap, time.monotonic() - 1)
                await asyncio.sleep(due - time.monotonic())
            is_enough.set()
        watch.cancel()
        await self.web.close()
        for client in self._clients.values():
            await client.close()
        self._stock.close()

    async def _watch_for_stalls(self):
        """On an overloaded machine the readers stop too, and are then rightly taken for gone."""
        while True:
            before = time.monotonic()
            await asyncio.sleep(0.1)
            if (now := time.monotonic()) - before > _STALL_SECONDS:
                self._disturbances.append(Disturbance("stall", before, now, cuts_off_readers=True))

    async def _follow(self, case):
        self.sent += 1
        name = case.id  # a response gets another id
        self.running[name] = case.history.sent = time.monotonic()
        if case.is_announced:
            case.request["webhook_url"] = self._webhook_url
        try:
            job = await self._send(case)
            if case.cancel_after is not None:
                await asyncio.sleep(case.cancel_after)
                await job.cancel()
            if case.sender == "responses":
                await self.web.read_response(case)
            async for event in job.events(timeout=PATIENCE):
                case.read.append(event.model_dump())
        except Exception as error:
            case.raised = error
        case.history.ended = time.monotonic()
        case.request = None  # some are large
        self.ended.append(case)
        del self.running[name]

    async def _send(self, case):
        if case.sender == "stock":
            await self._stock.send(case)
            return await self._clients["address"].job(case.id, wait=PATIENCE)
        if case.sender == "responses":
            case.id = await self.web.create_response(case)
            return await self._clients["address"].job(case.id)
        options = {"priority": case.priority, "unread_timeout": case.history.unread_timeout}
        while True:
            tried = time.monotonic()
            try:
                client = self._clients[case.sender]
                return await client.generate(**case.request, job_id=case.id, **options)
            except lmworker.Unavailable:
                if not self._was_full_since(tried):
                    raise
            self.refusals += 1
            await asyncio.sleep(_RESEND_SECONDS)

    def _was_full_since(self, moment):
        return any(each.name == "full_redis" and each.end > moment for each in self._disturbances)


class StockClient:
    """Celery's client blocks, and gives up on a Redis that is away, full or a replica."""

    def __init__(self, url):
        self._app = Celery(broker=url, set_as_current=False)
        self._connection = self._app.connection_for_write()
        self._thread = ThreadPoolExecutor(1)

    async def send(self, case):
        await asyncio.wrap_future(self._thread.submit(self._insist, case))

    def close(self):
        self._thread.shutdown()
        self._connection.collect()
        self._app.close()

    def _insist(self, case):
        options = {"kwargs": case.request, "task_id": case.id, "queue": "lmworker", "retry": False}
        while True:
            try:
                self._app.send_task("lmworker.generate", connection=self._connection, **options)
                return
            except Exception:
                if time.monotonic() > case.history.sent + PATIENCE:
                    raise
            self._connection.collect()
            self._connection = self._app.connection_for_write()
            time.sleep(_RESEND_SECONDS)
