"""What a long life costs a worker and its Redis: `make soak`.

Memory is measured on the real engine, with a tiny random model.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import lmworker
from tests.support.checker import KEYS_OF_NO_JOB
from tests.support.fleet import LMWORKER, Fleet, await_tokens
from tests.support.models import save_tiny
from tests.support.servers import RedisServer

RETENTION = 5
ROUNDS = 10
MOST_GROWTH_MIB = 10


async def answer_all(url, requests, at_once):
    room = asyncio.Semaphore(at_once)

    async def one(client, request):
        async with room:
            job = await client.generate(**request)
            if request.get("metadata") == "cancel":
                await job.cancel()
            await job.result(timeout=120)
            return job.id

    async with lmworker.AsyncClient(url) as client:
        return await asyncio.gather(*(one(client, request) for request in requests))


def memory(fleet, redis, jobs):
    """The worker's resident memory after each tenth of the jobs, and the keys that are left."""
    rng = random.Random(0)
    model = save_tiny("llama", fleet.folder / "model")
    worker = fleet.worker(command=[*LMWORKER, "worker"], model=model, lease=5, threads=1)
    resident = []
    for _ in range(ROUNDS):
        requests = [
            {
                "prompt": rng.choices(range(300), k=rng.randrange(1, 80)),
                "max_tokens": rng.randrange(1, 30),
                "top_p": 0.9,
                "retention": RETENTION,
                "metadata": "cancel" if rng.random() < 0.1 else None,
            }
            for _ in range(jobs // ROUNDS)
        ]
        asyncio.run(answer_all(fleet.url, requests, at_once=24))
        used = psutil.Process(worker.process.pid).memory_info()
        # Pages of libraries are left out: the kernel drops them at will, which could hide a leak.
        resident.append(round((used.rss - getattr(used, "shared", 0)) / 2**20, 1))
    time.sleep(RETENTION + 1)
    left = [key for key in redis.scan_iter() if not key.startswith(KEYS_OF_NO_JOB)]
    worker.kill()
    return {"jobs": jobs, "resident_mib": resident, "keys_left": left}


def redis_bytes(fleet, redis, at_once, tokens=256):
    """Redis's bytes for each token of finished answers, at 50 steps a second."""
    worker = fleet.worker(step=0.02, max_jobs=at_once)
    requests = [{"prompt": "x", "max_tokens": tokens}] * at_once
    job_ids = asyncio.run(answer_all(fleet.url, requests, at_once))
    worker.kill()

    def per_token(*patterns):
        keys = [pattern.format(job_id) for job_id in job_ids for pattern in patterns]
        return round(sum(redis.memory_usage(key, samples=0) for key in keys) / at_once / tokens)

    return {
        "events": per_token("lmworker:job:{}:events"),
        "result": per_token("lmworker:job:{}:record", "celery-task-meta-{}"),
    }


def takeover_seconds(fleet, times=5):
    """From kill -9 to the reader's next token, with the default lease."""
    client, pauses = fleet.client(), []
    lease = lmworker.settings.Settings().lease
    fleet.worker(lease=lease)
    for _ in range(times):
        fleet.worker(lease=lease)
        job = client.generate(prompt="x", max_tokens=50_000)
        fleet.named(await_tokens(job, 50)[0].worker).kill()
        killed, events = time.monotonic(), job.events(timeout=60)
        next(event for event in events if event.type == "resume")
        next(events)
        pauses.append(round(time.monotonic() - killed, 1))
        job.cancel()
    return {"median": statistics.median(pauses), "longest": max(pauses)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as name:
        server = RedisServer(Path(name, "redis"))
        fleet = Fleet(server.url, Path(name))
        try:
            report = memory(fleet, server.client, jobs)
            report["redis_bytes_per_token"] = {
                f"{count} at once": redis_bytes(fleet, server.client, count)
                for count in (1, 16, 64)
            }
            report["takeover_seconds"] = takeover_seconds(fleet)
        finally:
            fleet.close()
            server.kill()
    print(json.dumps(report, indent=2))
    growth = report["resident_mib"][-1] - report["resident_mib"][1]
    sys.exit(growth > MOST_GROWTH_MIB or bool(report["keys_left"]))
