"""`make big-batch`: 100,000 rows through a real Redis and worker, with a kill halfway."""

import json
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.support.fleet import LMWORKER, SCRIPTED, Fleet
from tests.support.servers import RedisServer

ROWS, MOST_GROWTH_MIB = 100_000, 15


def run(fleet, redis, source, output, kill_at=None):
    """The command's resident memory and Redis's, in MiB, each second."""
    batch, sizes = fleet.start([*LMWORKER, "batch", source, "--output", output]), []
    process = psutil.Process(batch.process.pid)
    while batch.alive:
        time.sleep(1)
        with suppress(psutil.NoSuchProcess, FileNotFoundError), output.open("rb") as lines:
            if kill_at and sum(1 for _ in lines) > kill_at:
                batch.kill()
            elif resident := process.memory_info().rss:
                sizes.append((resident >> 20, redis.info("memory")["used_memory"] >> 20))
    assert batch.exit_code() == (-9 if kill_at else 0), batch.log
    return sizes


def main(folder, server):
    source, output, began = folder / "rows.csv", folder / "out.jsonl", time.monotonic()
    rows = (f"Row {n}: {'words ' * 20},2\n" for n in range(ROWS))
    source.write_text("prompt,max_tokens\n" + "".join(rows))
    with closing(Fleet(server.url, folder)) as fleet:
        fleet.worker(command=[*SCRIPTED, "worker"], step=0.005, max_jobs=64, lease=30)
        sizes = run(fleet, server.client, source, output, ROWS // 2)
        sizes += run(fleet, server.client, source, output)
    with output.open() as lines:
        assert sorted(int(json.loads(line)["custom_id"]) for line in lines) == list(
            range(1, ROWS + 1)
        )
    ran = server.client.hgetall("lmworker:queue:lmworker:outcomes")
    early, most = sizes[len(sizes) // 20][0], [max(column) for column in zip(*sizes, strict=True)]
    print(f"{time.monotonic() - began:.0f} s; jobs: {ran}; {early} MiB early, {most[0]} at most")
    print(f"Redis held {most[1]} MiB at most")
    assert ran == {"length": str(ROWS)}
    assert most[0] - early < MOST_GROWTH_MIB


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        redis_server = RedisServer(Path(name, "redis"))
        try:
            main(Path(name), redis_server)
        finally:
            redis_server.kill()
