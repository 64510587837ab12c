"""`make big-batch-api`: 50,000 rows in 190 MiB through the Batches API, with kills halfway."""

import argparse
import json
import random
import re
import tempfile
import time
from contextlib import closing
from pathlib import Path

import openai

from tests.support.fleet import SCRIPTED, Fleet
from tests.support.servers import RedisServer

MOST_GROWTH_MIB = 30
CHAT = "/v1/chat/completions"
WORKER = {"command": [*SCRIPTED, "worker"], "step": 0.005, "max_jobs": 64, "lease": 30}


def write_rows(path, rows, row_bytes):
    """The words are those of this project's manual, so that they compress as prose does."""
    docs = Path(__file__).parents[2] / "docs"
    words = re.findall(
        r"[A-Za-z]+", " ".join(page.read_text() for page in sorted(docs.glob("*.md")))
    )
    rng = random.Random(1)
    with path.open("w") as file:
        for number in range(rows):
            text = " ".join(rng.choices(words, k=row_bytes // 4))[: row_bytes - 170]
            body = {
                "model": "scripted",
                "max_tokens": 2,
                "messages": [{"role": "user", "content": text}],
            }
            print(json.dumps({"custom_id": str(number), "url": CHAT, "body": body}), file=file)


def peak_mib(service):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024


def run(fleet, redis, source, rows):
    def connect():
        gateway = fleet.serve("gateway")
        api = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none")
        api.models.list()
        return gateway, api, peak_mib(gateway)

    def note(what):
        used = redis.info("memory")["used_memory"] / 2**20
        print(f"{time.monotonic() - began:5.0f} s  {what}; Redis has {used:.0f} MiB", flush=True)

    def await_rows(count):
        while (now := api.batches.retrieve(batch.id)).request_counts.completed < count:
            assert now.status == "in_progress", now
            time.sleep(1)
        return now

    worker = fleet.worker(**WORKER)
    gateway, api, before = connect()
    began = time.monotonic()
    with source.open("rb") as file:
        uploaded = api.files.create(file=file, purpose="batch")
    note(f"uploaded {uploaded.bytes / 2**20:.0f} MiB")
    batch = api.batches.create(input_file_id=uploaded.id, endpoint=CHAT, completion_window="24h")
    note("created the batch")
    api.files.delete(uploaded.id)
    note("deleted the input file")
    await_rows(rows // 2)
    growths = [peak_mib(gateway) - before]
    gateway.kill(), worker.kill()
    note("killed the gateway and the worker")

    fleet.worker(**WORKER)
    gateway, api, before = connect()
    batch = await_rows(rows)
    with api.files.with_streaming_response.content(batch.output_file_id) as output:
        assert sorted(int(json.loads(line)["custom_id"]) for line in output.iter_lines()) == list(
            range(rows)
        )
    note(f"read {api.files.retrieve(batch.output_file_id).bytes / 2**20:.0f} MiB of output")
    growths.append(peak_mib(gateway) - before)
    print(f"The two gateways' peak memory grew by {growths} MiB, from {before}")
    assert redis.hgetall("lmworker:queue:lmworker:outcomes") == {"length": str(rows)}
    assert max(growths) < MOST_GROWTH_MIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--row-bytes", type=int, default=4000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_rows(Path(name, "rows.jsonl"), options.rows, options.row_bytes)
        server = RedisServer(Path(name, "redis"))
        try:
            with closing(Fleet(server.url, Path(name))) as started:
                run(started, server.client, Path(name, "rows.jsonl"), options.rows)
        finally:
            server.kill()
