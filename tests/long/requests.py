"""Requests at the size limit, by each way in, beside a running stream.

For each it checks the time until the request is accepted or refused, the memory that it adds to
any process, and the stream's longest silence until the request's job has ended.
"""

import argparse
import asyncio
import gc
import itertools
import json
import multiprocessing
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil
from celery import Signature
from pydantic_core import to_json

from lmworker import AsyncClient, Error
from lmworker.batch.ledger import Ledger
from lmworker.batch.rows import Source
from lmworker.batch.run import Batch
from lmworker.client.router import Router
from lmworker.dialects.completions.request import CHAT, COMPLETIONS
from lmworker.settings import ClientSettings
from lmworker.signatures import Signatures
from tests.support import hostile
from tests.support.fleet import Fleet
from tests.support.servers import RedisServer
from tests.support.waiting import until

MOST = {"seconds": 1.0, "MB": 200, "gap": 0.25}
BYTES, ITEMS = 16 * 2**20, 1_200_000
OUR_ROUTES = {"generate": "jobs"} | {name: name for name in ("render", "tokenize", "detokenize")}

# The shapes that go furthest at each of these places, or that cost most there.
HARDEST = [
    ("messages[0].content", "ids", "within"),
    ("messages[0].content", "parts", "within"),
    ("messages", "conversation", "within"),
    ("messages[0]", "word keys", "within"),
    ("prompt", "large ids", "within"),
    ("prompt", "wide text", "within"),
    ("prompt", "russian", "within"),
    ("logit_bias", "biases", "within"),
    ("logit_bias", "word keys", "full"),
    ("metadata", "lists", "full"),
    ("template_kwargs.1", "mixed", "within"),
    ("template_kwargs.1", "null keys", "within"),
    ("arguments", "JSON in a text", "full"),
    ("image_url.url", "base64", "within"),
]


def watch(url, pids, gap, peaks):
    """In a process of its own, so that the clients under test cannot hold it up."""

    def sample():
        processes = [psutil.Process(pid) for pid in pids]
        while True:
            for index, process in enumerate(processes):
                peaks[index] = max(peaks[index], process.memory_info().rss)
            time.sleep(0.01)

    threading.Thread(target=sample, daemon=True).start()
    body = {"model": "scripted", "prompt": "Hi", "max_tokens": 100_000, "stream": True}
    with httpx.stream("POST", url + COMPLETIONS, json=body, timeout=None, trust_env=False) as reply:
        last = time.monotonic()
        for line in reply.iter_lines():
            if line.startswith("data:"):
                now = time.monotonic()
                gap[0], gap[1], last = max(gap[0], now - last), now, now


class Bench:
    """Each way in is a method that prepares a request and returns what sends it."""

    def __init__(self, fleet, redis):
        self.fleet, self.redis = fleet, redis
        worker = fleet.worker(step=0.03, lease=60, max_context=200_000)
        gateway = fleet.serve("gateway")
        self.http = httpx.Client(base_url=gateway.url, timeout=120, trust_env=False)
        until(lambda: self.http.get("/v1/models").json()["data"])
        self.client, self.app = fleet.client(), fleet.celery()
        pids = {"sender": None, "gateway": gateway.process.pid, "worker": worker.process.pid}
        self.processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        spawn = multiprocessing.get_context("spawn")
        self.gap, self.peaks = spawn.RawArray("d", 2), spawn.RawArray("d", len(pids))
        arguments = (gateway.url, [p.pid for p in self.processes.values()], self.gap, self.peaks)
        self.watcher = spawn.Process(target=watch, args=arguments, daemon=True)
        self.watcher.start()
        until(lambda: self.gap[1], 60, "the stream to start")
        self.stream_keys = set(redis.keys("lmworker:job:*"))
        self.loop_gap = 0.0

    def close(self):
        self.watcher.kill()
        self.http.close()

    def measure(self, way, target, fields):
        send = getattr(self, way)(target, fields)
        gc.collect()
        before = [process.memory_info().rss for process in self.processes.values()]
        self.peaks[:] = before
        self.gap[0] = self.loop_gap = 0
        self.began, self.verdict_at = time.monotonic(), None
        try:
            outcome = send()
        except Error as error:
            outcome = error.code
        seconds = (self.verdict_at or time.monotonic()) - self.began
        ended = time.monotonic()
        until(lambda: self.gap[1] > ended, 120, "the stream to go on")
        added = dict(zip(self.processes, map(float.__sub__, self.peaks, before), strict=True))
        if way in ("gateway", "openai", "stock", "compressed"):
            del added["sender"]  # its memory is httpx's or Celery's
        if stale := set(self.redis.keys("lmworker:job:*")) - self.stream_keys:
            self.redis.delete(*stale)
        gap = max(self.gap[0], self.loop_gap)
        figures = {"seconds": seconds, "MB": max(added.values()) / 1e6, "gap": gap}
        return figures, f"{outcome}; most memory in the {max(added, key=added.get)}"

    def _noting_when(self, has_happened, work):
        """`work` goes on after the request is accepted, so Redis is asked for that moment."""

        def poll():
            while not done.wait(0.02):
                if has_happened():
                    self.verdict_at = time.monotonic()
                    return

        done, thread = threading.Event(), threading.Thread(target=poll)
        thread.start()
        try:
            return work()
        finally:
            done.set()
            thread.join()

    def _noting_the_push(self, work):
        def pushes():
            return self.redis.info("commandstats")["cmdstat_lpush"]["calls"]

        before = pushes()
        return self._noting_when(lambda: pushes() > before, work)

    def _ending_of(self, job_id):
        """Without the result, whose size would count as the request's cost."""
        job = self.client.job(job_id, wait=120)
        until(lambda: job.status() not in ("queued", "running"), 120, "the job to end")
        return job.status()

    def blocking(self, target, fields):
        def work():
            reply = _method(self.client, target, fields)
            return self._ending_of(reply.id) if target == "generate" else "done"

        return lambda: self._noting_the_push(work)

    def asynchronous(self, target, fields):
        async def tick():
            while True:
                last = time.monotonic()
                await asyncio.sleep(0.01)
                self.loop_gap = max(self.loop_gap, time.monotonic() - last)

        async def ask():
            ticker = asyncio.create_task(tick())
            async with AsyncClient(self.fleet.url) as client:
                await asyncio.sleep(0)
                try:
                    return await _method(client, target, fields)
                finally:
                    await asyncio.sleep(0.011)
                    ticker.cancel()

        def work():
            reply = asyncio.run(ask())
            return self._ending_of(reply.id) if target == "generate" else "done"

        return lambda: self._noting_the_push(work)

    def gateway(self, target, fields):
        path = f"/v1/{OUR_ROUTES[target]}" if target in OUR_ROUTES else target
        body = to_json(fields)

        def work():
            reply = self.http.post(path, content=body)
            assert reply.status_code < 500, reply.text[:300]
            if reply.status_code == 201:
                return self._ending_of(reply.headers["location"].rpartition("/")[2])
            return reply.status_code

        return lambda: self._noting_the_push(work)

    openai = gateway

    def stock(self, target, fields, **options):
        """The time runs from when Celery has sent the message until the job has a record."""
        options = {"kwargs": fields, "queue": "lmworker", "kwargsrepr": "", **options}
        options |= options["kwargs"].pop("_options", {})

        def send():
            job_id = self.app.send_task("lmworker.generate", ignore_result=True, **options).id
            self.began = time.monotonic()
            record = f"lmworker:job:{job_id}:record"
            return self._noting_when(
                lambda: self.redis.exists(record), lambda: self._ending_of(job_id)
            )

        return send

    def compressed(self, target, fields):
        return self.stock(target, fields, compression="gzip")

    def signature(self, target, fields):
        signatures = Signatures(self.app, redis_url=self.fleet.url)
        return lambda: _method(signatures, target, fields) and "made"

    def batch(self, target, fields):
        row = fields if target == "generate" else {"url": target, "body": fields}
        source, output = self.fleet.folder / "rows.jsonl", self.fleet.folder / "out.jsonl"
        source.write_bytes(to_json(row))
        output.unlink(missing_ok=True)

        async def run():
            router = Router(ClientSettings(redis_url=self.fleet.url))
            with Ledger(output) as ledger:
                batch = Batch(router, ledger, {}, None, lambda row, error: None)
                await batch.run(Source(source, BYTES), 1)
            await router.connection.close()
            return "failed" if batch.counts["failed"] else "done"

        return lambda: self._noting_the_push(lambda: asyncio.run(run()))


def _method(client, target, fields):
    try:
        return getattr(client, target)(**fields)
    except TypeError as error:  # an argument that the method's own signature refuses
        raise Error(str(error)) from None


TARGETS = {
    "blocking": [*hostile.KINDS],
    "asynchronous": [*hostile.KINDS],
    "gateway": [*OUR_ROUTES],
    "openai": [CHAT, COMPLETIONS],
    "stock": ["generate"],
    "compressed": ["generate"],
    "signature": ["generate", "render", "tokenize", "detokenize", "cache_prefill"],
    "batch": ["generate", CHAT, COMPLETIONS],
}


def around_a_request():
    """What only a stock client can make large."""
    follower = Signature("other.task", queue="other")
    yield "headers of lists", {"headers": {"mine": [[]] * (BYTES // 4)}}
    yield "headers of text", {"headers": {"mine": "a" * BYTES}}
    yield "stamps", {"stamped_headers": ["mine"], "mine": [str(n) for n in range(6000)]}
    yield "a long chain", {"chain": [follower] * 3500}
    yield "a longer chain", {"chain": [follower] * 100_000}
    yield "many args", {"args": [1] * (ITEMS - 1000), "argsrepr": ""}
    yield "a large arg", {"args": [[1] * (ITEMS - 1000)], "argsrepr": "", "kwargs": {}}


def cases(way, is_quick):
    """The hardest, then every place with one shape, each way in starting from another."""
    places = [place for place in hostile.places() if place.target in TARGETS[way]]
    chosen = []
    for name, shape, size in HARDEST:
        named = [place for place in places if place.name == name]
        chosen.append((named[-1 if way == "openai" and name == "prompt" else 0], shape, size))
    if not is_quick:
        shapes = [(s, size) for s in hostile.SHAPES for size in hostile.sizes(s, BYTES, ITEMS)]
        turns = itertools.islice(itertools.cycle(shapes), 5 * list(TARGETS).index(way), None)
        chosen += [(place, *shape) for place, shape in zip(places, turns, strict=False)]
    for place, shape, size in chosen:
        value = hostile.make(shape, hostile.sizes(shape, BYTES, ITEMS)[size])
        yield f"{place}: {shape}, {size}", place.target, lambda p=place, v=value: p.holding(v)
    if way == "stock":
        for name, options in around_a_request():
            yield (
                name,
                "generate",
                lambda o=options: {"prompt": "a", "max_tokens": 1, "_options": o},
            )


def main(bench, options):
    worst, failures = {}, 0
    for way in options.ways or TARGETS:
        for name, target, fields in cases(way, options.quick):
            if options.only and not any(words in name for words in options.only):
                continue
            figures, outcome = bench.measure(way, target, fields())
            past = [key for key in MOST if figures[key] > MOST[key]]
            failures += bool(past)
            print(
                f"{'FAIL' if past else 'ok':4} {_row(way, figures)}  {name} ({outcome})", flush=True
            )
            for key, figure in figures.items():
                worst.setdefault(way, {})[key] = max(figure, worst.get(way, {}).get(key, 0))
    print("\nThe worst of each way in:")
    for way, figures in worst.items():
        print(f"     {_row(way, figures)}")
    return f"{failures} requests passed one of {json.dumps(MOST)}" if failures else None


def _row(way, figures):
    return "{:12} {seconds:5.2f} s {MB:5.0f} MB  gap {gap:5.2f} s".format(way, **figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=TARGETS)
    parser.add_argument("--quick", action="store_true", help="only the hardest requests")
    parser.add_argument("--only", nargs="+", help="only requests with one of these in their names")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(Path(folder, "redis"))
        try:
            with (
                closing(Fleet(server.url, Path(folder))) as fleet,
                closing(Bench(fleet, server.client)) as bench,
            ):
                verdict = main(bench, given)
        finally:
            with suppress(ProcessLookupError):
                server.kill()
    sys.exit(verdict)
