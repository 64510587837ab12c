"""`make bench-adapters`: jobs spread over LoRA adapters, against a worker with the base model."""

import argparse
import sys
import time
import uuid
from pathlib import Path

from benchmarks.report import spread, table
from tests.support.adapters import save_adapter, skeleton
from tests.support.fleet import temporary_fleet

ADAPTERS = 8
RANK = 16
PROMPT_TOKENS = 32


def tokens_a_second(client, adapters, options):
    """All the jobs are sent at once, and none finds a cached prefix."""
    began = time.perf_counter()
    jobs = [
        client.generate(
            prompt=list(range(10 + number, 10 + number + PROMPT_TOKENS)),
            max_tokens=options.tokens,
            temperature=0,
            ignore_eos=True,
            cache_salt=uuid.uuid4().hex,
            adapter=adapters[number % len(adapters)],
        )
        for number in range(options.jobs)
    ]
    tokens = sum(job.result(600).generation_tokens for job in jobs)
    return tokens / (time.perf_counter() - began)


def race(fleet, options, quantization):
    settings = {"model": options.model, "device": options.device, "quantization": quantization}
    settings |= {"max_jobs": options.jobs, "speculation": False, "lease": 60}
    settings["kv_cache_tokens"] = 2 * options.jobs * (PROMPT_TOKENS + options.tokens)
    command = [sys.executable, "-m", options.worker_module, "worker"]
    own = {"adapter_dir": fleet.folder / "adapters", "adapter_max_bytes": 2**31}
    workers = [
        fleet.worker(command=command, queue="base", **settings),
        fleet.worker(command=command, queue="adapted", **settings, **own),
    ]
    ways = {
        "base": (fleet.client(queue="base"), [None]),
        "adapters": (fleet.client(queue="adapted"), [f"a{n}" for n in range(ADAPTERS)]),
    }
    rates = {name: [] for name in ways}
    for turn in range(1 + options.rounds):  # the first loads the adapters
        for name in sorted(ways, reverse=turn % 2):
            rates[name].append(tokens_a_second(*ways[name], options))
    for worker in workers:
        worker.kill()
    base, adapted = rates["base"][1:], rates["adapters"][1:]
    ratios = [ours / theirs for ours, theirs in zip(adapted, base, strict=True)]
    return [quantization, spread(base), spread(adapted), spread(ratios)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantization", nargs="+", default=["none", "int8"])
    parser.add_argument("--jobs", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker-module", default="lmworker")
    parser.add_argument("--report", type=Path, help="a file for the figures")
    options = parser.parse_args()
    with temporary_fleet() as fleet:
        model = skeleton(options.model)
        for number in range(ADAPTERS):
            save_adapter(model, fleet.folder / f"adapters/a{number}", RANK, number, size=0.01)
        rows = [race(fleet, options, quantization) for quantization in options.quantization]
    figures = table(["quantization", "base, tokens/s", "with adapters", "ratio"], rows)
    print(figures)
    if options.report:
        options.report.write_text(figures)


if __name__ == "__main__":
    main()
