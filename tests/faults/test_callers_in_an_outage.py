"""The gateway and the commands, while Redis is away, full, or back with nothing."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from lmworker import NotFound
from lmworker.client import router
from lmworker.journal import worker_registry
from lmworker.protocol.reports import WorkerReport
from lmworker.settings import ClientSettings
from lmworker.transport.connection import Connection
from tests.support.fleet import LMWORKER
from tests.support.scripted import text_for
from tests.support.waiting import until

CHAT = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100}


class Call:
    """A request on a thread, whose lines can be seen as they come."""

    def __init__(self, pool, method, url, body=None):
        self.lines = []
        self._status = pool.submit(self._send, method, url, body)

    def _send(self, method, url, body):
        with httpx.stream(method, url, json=body, timeout=60, verify=False) as reply:
            for line in reply.iter_lines():
                self.lines.append(line)
            return reply.status_code

    def keep_alives(self):
        return self.lines.count(": keep-alive")

    def text(self):
        assert self._status.result(60) == 200, self.lines
        if self.lines[0].startswith("{"):
            return json.loads(self.lines[0])["choices"][0]["message"]["content"]
        data = [json.loads(line[6:]) for line in self.lines if line.startswith("data: {")]
        pieces = [each.get("choices", [each])[0] for each in data]
        return "".join(p.get("text") or p.get("delta", {}).get("content") or "" for p in pieces)


def test_the_gateway_answers_everyone_after_an_outage_longer_than_its_orphan_timeout(
    fleet, server, redis
):
    fleet.worker(max_jobs=8, takeover_wait=1)  # so the running jobs are overdue afterwards, too
    gateway = fleet.serve("gateway", orphan_timeout=2, keep_alive=0.25)
    with ThreadPoolExecutor(30) as pool:

        def ask(seed):
            body = {**CHAT, "seed": seed, "stream": seed % 2 == 0}
            return Call(pool, "POST", f"{gateway.url}/v1/chat/completions", body)

        calls = [ask(seed) for seed in range(20)]
        until(lambda: len(redis.keys("lmworker:job:*:record")) == 20)
        own = {**CHAT, "seed": 20, "unread_timeout": 2}
        url = httpx.post(f"{gateway.url}/v1/jobs", json=own).json()["events_url"]
        calls.append(Call(pool, "GET", gateway.url + url))
        until(calls[-1].keep_alives)

        server.kill()
        calls += [ask(21), ask(22)]
        streams = [calls[20], calls[22]]
        before = [call.keep_alives() for call in streams]
        for call, count in zip(streams, before, strict=True):
            until(lambda call=call, count=count: call.keep_alives() >= count + 20)  # for 5 s
        server.start()
        calls += [ask(23), ask(24)]
        assert [call.text() for call in calls] == [text_for(seed, 100) for seed in range(25)]


def report(server, model, seconds=60):
    own = WorkerReport(
        name=model, queue=f"{model}-queue", state="ready", model=model, device="", uptime_seconds=1
    )
    connection = Connection(server.url, "lmworker", 0)
    connection.run(worker_registry.report(model, own, seconds))
    connection.close()


@pytest.mark.parametrize("is_known", [True, False])
def test_a_model_whose_report_has_lapsed_gets_time_to_come_back(server, monkeypatch, is_known):
    """A router that has seen the model needs no other sign. One that has not saw the outage."""
    monkeypatch.setattr(router, "_RETURN_SECONDS", 2)
    monkeypatch.setattr(router, "_FRESH_SECONDS", 0.5)

    async def main():
        routes = router.Router(ClientSettings(redis_url=server.url))
        report(server, "other")
        report(server, "big", 60 if is_known else 0.001)
        await asyncio.sleep(0.01)
        assert ("big" in await routes.models()) == is_known
        report(server, "big", 0.001)
        if not is_known:
            server.kill()
        await asyncio.sleep(0.5)
        asking = asyncio.create_task(routes.find("big"))
        if not is_known:
            await asyncio.sleep(0.1)
            server.start()
        assert not (await asyncio.wait([asking], timeout=1))[0]
        report(server, "other")
        report(server, "big")
        assert (await asking).queue == "big-queue"
        with pytest.raises(NotFound):
            await asyncio.wait_for(routes.find("misspelt"), 20)

    asyncio.run(main())


@pytest.fixture
def batch(fleet, tmp_path):
    """Starts a run of 40 rows, and returns it with a function that reads its output."""
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows = [{"custom_id": str(n), "prompt": "x", "seed": n, "max_tokens": 20} for n in range(40)]
    source.write_text("\n".join(map(json.dumps, rows)))

    def written():
        lines = output.read_text().split("\n")[:-1] if output.exists() else []
        entries = map(json.loads, lines)
        return {int(e["custom_id"]): e["error"] or e["result"]["text"] for e in entries}

    def start(**settings):
        command = [*LMWORKER, "batch", str(source), "--output", str(output), "--in-flight", "4"]
        return fleet.start(command, **settings)

    fleet.worker()
    return start, written


ANSWERS = {seed: text_for(seed, 20) for seed in range(40)}


def test_a_batch_waits_for_a_full_redis_and_sends_again_what_an_empty_one_lost(batch, redis):
    start, written = batch
    run = start()
    until(written)
    redis.config_set("maxmemory", 1)
    redis.config_resetstat()
    until(lambda: redis.info("errorstats").get("errorstat_OOM", {}).get("count", 0) >= 8)
    redis.config_set("maxmemory", 0)
    until(lambda: len(written()) >= 20)
    redis.flushall()
    assert (run.exit_code(60), written()) == (0, ANSWERS)


def test_a_batch_that_runs_out_of_patience_records_no_failure_and_resumes(batch, server, redis):
    start, written = batch
    redis.config_set("maxmemory", 1)
    run = start(redis_wait=1)
    assert (run.exit_code(), "out of memory" in run.log, written()) == (1, True, {})
    redis.config_set("maxmemory", 0)

    run = start(redis_wait=1)
    until(written)
    server.kill()
    assert (run.exit_code(), "cannot be reached" in run.log) == (1, True)
    assert written().items() < ANSWERS.items()
    server.start()
    assert (start().exit_code(60), written()) == (0, ANSWERS)
