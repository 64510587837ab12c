"""What open streams with nothing to say cost: `python -m tests.long.idle`.

The jobs wait in a queue whose worker never finishes loading. Each figure is CPU time, so other
work on the machine disturbs it little.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil

import lmworker
from tests.support.fleet import Fleet
from tests.support.servers import RedisServer
from tests.support.waiting import until

MOST_PERCENT = 5
SETTLING_SECONDS = 3
BUSY_TOKENS = 300
CHAT = {"model": "idle", "messages": [{"role": "user", "content": "Hi"}]}
RESPONSE = {"model": "idle", "input": "Hi", "stream": True}


async def post(port, path, body):
    """Send a request, and return the connection without reading from it."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    text = json.dumps(body)
    writer.write(f"POST {path} HTTP/1.0\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    return reader, writer


@contextlib.asynccontextmanager
async def gateway_requests(fleet, gateway, count, path, body):
    opened = [await post(gateway.port, path, body) for _ in range(count)]
    yield gateway.process.pid
    for _, writer in opened:
        writer.close()


@contextlib.asynccontextmanager
async def gateway_readers(fleet, gateway, count):
    client, writers = fleet.client(queue="idle"), []
    for _ in range(count):
        job = client.generate(prompt="x")
        _, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        writer.write(f"GET /v1/jobs/{job.id}/events HTTP/1.0\r\n\r\n".encode())
        writers.append(writer)
    yield gateway.process.pid
    for writer in writers:
        writer.close()


@contextlib.asynccontextmanager
async def client_readers(fleet, gateway, count, read):
    async with lmworker.AsyncClient(fleet.url, "idle") as client:
        jobs = [await client.generate(prompt="x") for _ in range(count)]
        tasks = [asyncio.ensure_future(read(job)) for job in jobs]
        yield psutil.Process().pid
        assert not any(task.done() for task in tasks)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


CASES = {
    "gateway, streaming": (gateway_requests, "/v1/chat/completions", {**CHAT, "stream": True}),
    "gateway, not streaming": (gateway_requests, "/v1/chat/completions", CHAT),
    "gateway, responses": (gateway_requests, "/v1/responses", RESPONSE),
    "gateway, background": (gateway_requests, "/v1/responses", {**RESPONSE, "background": True}),
    "gateway, messages": (
        gateway_requests,
        "/v1/messages",
        {**CHAT, "stream": True, "max_tokens": 9},
    ),
    "gateway, job events": (gateway_readers,),
    "AsyncJob.events": (client_readers, lambda job: anext(job.events())),
    "AsyncJob.result": (client_readers, lambda job: job.result()),
}


def cpu_seconds(pid):
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


async def percent_of_a_core(pids, seconds):
    before, began = {name: cpu_seconds(pid) for name, pid in pids.items()}, time.monotonic()
    await asyncio.sleep(seconds)
    passed = time.monotonic() - began
    used = {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}
    return {name: round(100 * each / passed, 1) for name, each in used.items()}


async def ms_for_each_token(gateway):
    """The gateway's CPU time while it passes on one answer of 100 tokens a second."""
    before = cpu_seconds(gateway.process.pid)
    body = {**CHAT, "model": "scripted", "stream": True, "max_tokens": BUSY_TOKENS}
    reader, writer = await post(gateway.port, "/v1/chat/completions", body)
    assert b'"finish_reason":"length"' in await reader.read()
    writer.close()
    return round(1000 * (cpu_seconds(gateway.process.pid) - before) / BUSY_TOKENS, 2)


async def measure(fleet, server, gateway, name, count, seconds):
    open_readers, *arguments = CASES[name]
    async with open_readers(fleet, gateway, count, *arguments) as pid:
        await asyncio.to_thread(until, lambda: server.client.llen("idle") == count, 120)
        await asyncio.sleep(SETTLING_SECONDS)
        figures = await percent_of_a_core({"reader": pid, "redis": server.process.pid}, seconds)
        if name == "gateway, streaming":
            figures["ms_for_each_token_beside_them"] = await ms_for_each_token(gateway)
    fleet.client(queue="idle").cancel_all()
    if name == "gateway, streaming":
        await asyncio.sleep(SETTLING_SECONDS)
        figures["ms_for_each_token_alone"] = await ms_for_each_token(gateway)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=15, help="for each case")
    parser.add_argument("--case", action="append", choices=CASES)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(65536, most_files), most_files))
    is_near_none = True
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(Path(folder, "redis"))
        fleet = Fleet(server.url, Path(folder))
        try:
            fleet.start(model="idle", queue="idle", load=3600)
            fleet.worker(chunk_interval=0, lease=5)
            gateway = fleet.serve("gateway")
            until(lambda: len(fleet.status().workers) == 2)
            for name in options.case or CASES:
                run = measure(fleet, server, gateway, name, options.streams, options.seconds)
                figures = asyncio.run(run)
                print(f"{name}: {json.dumps(figures)}", flush=True)
                is_near_none &= max(figures["reader"], figures["redis"]) <= MOST_PERCENT
        finally:
            fleet.close()
            server.kill()
    sys.exit(not is_near_none)


if __name__ == "__main__":
    main()
