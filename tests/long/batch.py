"""`make big-batch`: 100,000 rows through a real Redis and worker, with a kill halfway."""

import argparse
import csv
import json
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import openpyxl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.fleet import LMWORKER, SCRIPTED, Fleet
from tests.support.servers import RedisServer

MOST_GROWTH_MIB = {"jsonl": 15, "csv": 15, "xlsx": 30, "parquet": 100}
"""A table's writer is imported early, but takes its buffers only at the end."""


def write_input(folder, kind, rows):
    lines = [
        ["ticket", "subject"],
        *([f"{n:07}", f"Row {n}: {'words ' * 20}"] for n in range(rows)),
    ]
    path = folder / f"rows.{'csv' if kind == 'jsonl' else kind}"
    if kind == "xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for line in lines:
            sheet.append(line)
        book.save(path)
    elif kind == "parquet":
        pq.write_table(
            pa.Table.from_pylist([dict(zip(lines[0], e, strict=True)) for e in lines[1:]]), path
        )
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(lines)
    return path


def tickets_and_answers(output):
    if output.suffix == ".jsonl":
        with output.open() as lines:
            entries = map(json.loads, lines)
            return sorted((each["columns"]["ticket"], each["result"]["text"]) for each in entries)
    if output.suffix == ".parquet":
        return [(row["ticket"], row["answer"]) for row in pq.read_table(output).to_pylist()]
    if output.suffix == ".xlsx":
        rows = list(openpyxl.load_workbook(output, read_only=True).active.values)
    else:
        with output.open(newline="") as file:
            rows = list(csv.reader(file))
    return [(row[0], row[2]) for row in rows[1:]]


def run(fleet, redis, source, output, kill_at=None):
    """The command's resident memory and Redis's, in MiB, each second."""
    flags = ["--output", output, "--template", "{subject}", "--max-tokens", "2"]
    batch = fleet.start([*LMWORKER, "batch", source, *flags])
    process = psutil.Process(batch.process.pid)
    sizes = []
    while batch.alive:
        time.sleep(1)
        ended = int(redis.hget("lmworker:queue:lmworker:outcomes", "length") or 0)
        with suppress(psutil.NoSuchProcess):
            if kill_at and ended > kill_at:
                batch.kill()
            elif ended and (resident := process.memory_info().rss):
                sizes.append((resident >> 20, redis.info("memory")["used_memory"] >> 20))
    assert batch.exit_code() == (-9 if kill_at else 0), batch.log
    return sizes


def main(folder, server, kind, rows):
    source = write_input(folder, kind, rows)
    output = folder / f"out.{kind}"
    began = time.monotonic()
    with closing(Fleet(server.url, folder)) as fleet:
        fleet.worker(command=[*SCRIPTED, "worker"], step=0.005, max_jobs=64, lease=30)
        sizes = run(fleet, server.client, source, output, rows // 2)
        sizes += run(fleet, server.client, source, output)
    tickets, answers = zip(*tickets_and_answers(output), strict=True)
    assert list(tickets) == [f"{n:07}" for n in range(rows)]
    assert all(answers)
    ran = server.client.hgetall("lmworker:queue:lmworker:outcomes")
    early = sizes[len(sizes) // 20][0]
    most = [max(column) for column in zip(*sizes, strict=True)]
    print(f"{time.monotonic() - began:.0f} s; jobs: {ran}; {early} MiB early, {most[0]} at most")
    print(f"Redis held {most[1]} MiB at most")
    assert ran == {"length": str(rows)}
    assert most[0] - early < MOST_GROWTH_MIB[kind]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=MOST_GROWTH_MIB, default="xlsx")
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        redis_server = RedisServer(Path(name, "redis"))
        try:
            main(Path(name), redis_server, options.format, options.rows)
        finally:
            redis_server.kill()
