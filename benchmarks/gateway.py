"""`make bench-gateway`: each of the gateway's streams against the Python client, on one worker."""

import argparse
import asyncio
import functools
import json
import re
import time

from benchmarks.contenders import closed_loop
from benchmarks.report import spread, table
from lmworker import AsyncClient
from tests.support.fleet import LMWORKER, SCRIPTED, temporary_fleet

TOKENS = 128
STEP_SECONDS = 0.01
MESSAGES = [{"role": "user", "content": "Explain what a job queue is for, with examples."}]
SAMPLING = {"temperature": 0, "ignore_eos": True}
CHAT = {"messages": MESSAGES, "max_tokens": TOKENS}
RESPONSE = {"input": MESSAGES, "max_output_tokens": TOKENS}
ROUTES = {
    "chat completions": (
        "/v1/chat/completions",
        {**CHAT, "stream_options": {"include_usage": True}},
    ),
    "responses": ("/v1/responses", RESPONSE),
    "background responses": ("/v1/responses", {**RESPONSE, "background": True}),
    "messages": ("/v1/messages", CHAT),
}


async def by_client(client, _):
    job = await client.generate(**CHAT, **SAMPLING)
    yield [event async for event in job.events(timeout=600)][-1].generation_tokens


async def by_route(port, path, fields, _):
    """The caller is a bare socket, since a real one would run on another machine."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps({"model": "lmworker", "stream": True, **fields, **SAMPLING})
    writer.write(f"POST {path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    stream = await reader.read()
    writer.close()
    yield int(re.findall(rb'"(?:output|completion)_tokens":(\d+)', stream)[-1])


async def race(url, port, jobs, rounds):
    """For each round, the tokens a second of each way in. Each round starts with another."""
    async with AsyncClient(url) as client:
        ways = {"Python client": functools.partial(by_client, client)}
        ways |= {name: functools.partial(by_route, port, *route) for name, route in ROUTES.items()}
        await closed_loop(ways["responses"], range(jobs), jobs)
        runs = []
        for first in range(rounds):
            names = [*ways] * 2
            runs.append({})
            for name in names[first % len(ways) :][: len(ways)]:
                began = time.perf_counter()
                traces = await closed_loop(ways[name], range(2 * jobs), jobs)
                assert {count for _, [(_, count)] in traces} == {TOKENS}
                runs[-1][name] = len(traces) * TOKENS / (time.perf_counter() - began)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    options = parser.parse_args()
    real = {"command": [*LMWORKER, "worker"], "model": options.model, "speculation": False}
    scripted = {"command": [*SCRIPTED, "worker"], "step": STEP_SECONDS}
    rows = []
    for label, settings, jobs in ((options.model, real, 16), ("scripted", scripted, 64)):
        with temporary_fleet() as fleet:
            fleet.worker(**settings, max_jobs=jobs, lease=30)
            port = fleet.serve("gateway").port
            runs = asyncio.run(race(fleet.url, port, jobs, options.rounds))
        ratios = [spread([run[way] / run["Python client"] for run in runs]) for way in ROUTES]
        rows.append([label, jobs, spread([run["Python client"] for run in runs]), *ratios])
    print(table(["model", "jobs", "the client's tokens/s", *ROUTES], rows))


if __name__ == "__main__":
    main()
