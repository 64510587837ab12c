"""Mixed jobs through three workers, under seeded faults: `make chaos`.

The workers are real processes on the scripted engine, so every job's right answer is known.
"""

import argparse
import asyncio
import json
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from celery import Celery
from redis.exceptions import RedisError

import lmworker
from tests.support.checker import Journal, faults
from tests.support.fleet import Fleet
from tests.support.scripted import END, tokens_for
from tests.support.servers import RedisServer

WORKERS = 3
AT_ONCE = 40
# Kills at random are no job's fault, so none should end as poison.
WORKER = {"step": 0.01, "lease": 1.5, "grace": 0.3, "max_solo_losses": 20}
PATIENCE = 120


@dataclass
class Case:
    id: str
    request: dict
    expected: list
    endings: set
    by_stock_client: bool
    cancel_after: float | None = None
    read: list = field(default_factory=list)


def make_case(rng, number):
    count, seed = rng.choice([1, 3, 20, 60, 150, 300]), rng.randrange(10**6)
    request = {"prompt": "x", "seed": seed, "max_tokens": count}
    case = Case(f"job-{number}", request, tokens_for(seed, count), {"length"}, rng.random() < 0.3)
    match rng.choices(["plain", "stop", "end", "cancel", "timeout", "fail"], [9, 3, 3, 3, 1, 1])[0]:
        case "stop":
            request.update(prompt="say:" + "é🙂 S" * 20 + "TOP more", stop="STOP", max_tokens=999)
            case.expected, case.endings = list(request["prompt"].encode()[4:-5]), {"stop"}
        case "end":
            request.update(prompt="say:" + "né " * 15, max_tokens=999)
            case.expected, case.endings = [*request["prompt"].encode()[4:], END], {"stop"}
        case "cancel":
            case.cancel_after = rng.uniform(0, 2)
            case.endings.add("cancelled")
        case "timeout":
            request["timeout"] = 0.5
            case.endings.add("timeout")
        case "fail":
            request.update(prompt="!fail", max_tokens=9)
            case.expected, case.endings = tokens_for(seed, 2), {"engine_error"}
    return case


class Storm(threading.Thread):
    """Deals the faults in a shuffled round, so that even a short run meets each."""

    def __init__(self, rng, server, fleet):
        super().__init__(daemon=True)
        self.rng, self.server, self.fleet = rng, server, fleet
        self.workers = [fleet.start(**WORKER) for _ in range(WORKERS)]
        self.dealt, self.problems, self.calm = Counter(), [], threading.Event()

    def run(self):
        kinds = [self.kill, self.freeze, self.sigterm, self.restart_redis]
        while not self.calm.is_set():
            for fault in self.rng.sample(kinds, len(kinds)):
                if self.calm.wait(self.rng.uniform(0.5, 2)):
                    break
                try:
                    fault(self.rng.randrange(WORKERS))
                except Exception as error:
                    self.problems.append(f"{fault.__name__}: {error!r}")
                self.dealt[fault.__name__] += 1

    def kill(self, place):
        self.workers[place].ready().kill()
        self.workers[place] = self.fleet.start(**WORKER)

    def freeze(self, place):
        worker = self.workers[place].ready()
        worker.signal(signal.SIGSTOP)
        time.sleep(self.rng.uniform(0.5, 2.5) * WORKER["lease"])
        worker.signal(signal.SIGCONT)

    def sigterm(self, place):
        worker = self.workers[place].ready()
        worker.signal(signal.SIGTERM)
        self.workers[place] = self.fleet.start(**WORKER)
        assert worker.exit_code() == 0, worker.log

    def restart_redis(self, _):
        for worker in self.workers:
            worker.ready()  # one that starts without Redis exits, as it should
        self.server.kill()
        time.sleep(self.rng.uniform(0, 2))
        self.server.start()


def send_as_stock(app, case):
    while True:
        with suppress(Exception):  # a stock client gives up on a Redis that is away
            return app.send_task(
                "lmworker.generate", kwargs=case.request, task_id=case.id, queue="lmworker"
            )
        time.sleep(0.2)


async def follow(client, app, case, priority):
    if case.by_stock_client:
        send_as_stock(app, case)
        job = await client.job(case.id, wait=PATIENCE)
    else:
        job = await client.generate(**case.request, job_id=case.id, priority=priority)
    if case.cancel_after is not None:
        await asyncio.sleep(case.cancel_after)
        await job.cancel()
    async for event in job.events(timeout=PATIENCE):
        case.read.append(event.model_dump())


async def drive(fleet, cases, rng):
    room, app = asyncio.Semaphore(AT_ONCE), Celery(broker=fleet.url, set_as_current=False)

    async def one(client, case, priority):
        async with room:
            await follow(client, app, case, priority)

    async with lmworker.AsyncClient(fleet.url) as client:
        runs = [one(client, case, rng.choice([0, 0, 0, 3, 9])) for case in cases]
        return await asyncio.gather(*runs, return_exceptions=True)


def judge(case, journal, raised):
    found = faults(journal, case.expected)
    if raised:
        found.append(f"its reader raised {raised!r}")
    elif case.read != journal.events:
        found.append("its reader saw other events than the journal has")
    if not found and ending(journal) not in case.endings:
        found.append(f"it ended with {journal.events[-1]}")
    return [f"{case.id}: {fault}" for fault in found]


def ending(journal):
    last = journal.events[-1] if journal.events else {}
    return last.get("finish_reason") or last.get("code")


def run(folder, jobs, seed):
    """The report of one run. It has passed if `faults` is empty."""
    rng = random.Random(seed)
    cases = [make_case(rng, number) for number in range(jobs)]
    server = RedisServer(folder / "redis", "--appendonly", "yes", "--appendfsync", "always")
    fleet = Fleet(server.url, folder)
    try:
        storm = Storm(random.Random(seed), server, fleet)
        storm.start()
        try:
            raised = asyncio.run(drive(fleet, cases, rng))
        finally:
            storm.calm.set()
            storm.join()
        while not _answers(server):
            time.sleep(0.1)
        journals = [Journal.read(server.client, case.id) for case in cases]
    finally:
        fleet.close()
        server.kill()
    verdicts = map(judge, cases, journals, raised)
    return {
        "jobs": jobs,
        "tokens": sum(len(journal.token_ids) for journal in journals),
        "dealt": dict(storm.dealt),
        "takeovers": sum(journal.types.count("resume") for journal in journals),
        "endings": dict(Counter(map(ending, journals))),
        "faults": storm.problems + [fault for verdict in verdicts for fault in verdict],
    }


def _answers(server):
    with suppress(RedisError):
        return server.client.ping()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    with tempfile.TemporaryDirectory() as name:
        report = run(Path(name), **vars(parser.parse_args()))
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["faults"]))
