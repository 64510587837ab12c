"""`python -m benchmarks.gpu`"""

import argparse
import multiprocessing
import statistics
import sys

from benchmarks.gpu import contenders
from benchmarks.gpu.models import PROMPT_TOKENS, SHAPES
from benchmarks.report import spread, table

_TARGETS = {("limit", 1): 0.7, ("generate_batch", 64): 1.5}
"""On an H100, as lmworker's ratio to each."""
_SECONDS_EACH = 140
_FAST_PATHS = {"triton_attention", "fused_layers", "cuda_graphs", "fast_sampling"}


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run(contender, options, figures):
    """A contender that fails or runs late keeps the figures that it has sent."""
    context = multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    process = context.Process(target=contender, args=[options, queue.put])
    process.start()
    process.join(_SECONDS_EACH)
    if process.exitcode != 0:
        print(f"{contender.__name__} did not finish.", file=sys.stderr)
        process.kill()
    while not queue.empty():
        name, value = queue.get()
        figures.setdefault(name, []).append(value)
    return process.exitcode == 0


def row(jobs, figures):
    peers = [figures.get((name, jobs)) for name in ("generate_batch", "generate_batch with graphs")]
    best_peer = max(filter(None, peers), key=statistics.median, default=None)
    ours, others = figures.get(("lmworker", jobs)), [best_peer, figures.get(("limit", jobs))]
    cells = [jobs, *(spread(values) if values else "none" for values in (ours, *others))]
    for name, values in zip(("generate_batch", "limit"), others, strict=True):
        target = f" (target {_TARGETS[name, jobs]})" if (name, jobs) in _TARGETS else ""
        ratio = ours and values and statistics.median(ours) / statistics.median(values)
        cells.append(f"{ratio:.2f}{target}" if ratio else "none")
    return cells


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--jobs", nargs="+", type=positive, default=[1, 16, 64, 256])
    parser.add_argument("--tokens", type=positive, default=256, help="in each answer")
    parser.add_argument("--rounds", type=positive, default=2)
    options, figures = parser.parse_args(), {}
    if options.shape != "tiny" and contenders.DEVICE.type != "cuda":
        parser.error("torch sees no GPU; --shape tiny checks the benchmark itself on the CPU")
    ended = [
        run(each, options, figures) for each in (contenders.lmworker, contenders.generate_batch)
    ]
    features = figures.get("features", [()])[0]
    if contenders.DEVICE.type == "cuda":
        run(contenders.generate_batch_with_graphs, options, figures)
        ended.append(_FAST_PATHS.issubset(features))
    print(f"Output tokens/s of {options.shape} in bfloat16, with random weights:", end=" ")
    print(f"{PROMPT_TOKENS} tokens in and {options.tokens} out, greedy.")
    print("Device:", *figures.get("device", ()))
    print("lmworker has on:", ", ".join(features))
    print("generate_batch's attention:", *set(figures.get("attention", ())), end="\n\n")
    head = ["jobs", "lmworker", "generate_batch", "bandwidth limit"]
    head += ["to generate_batch", "to the limit"]
    print(table(head, [row(jobs, figures) for jobs in options.jobs]))
    return 0 if all(ended) else 1


if __name__ == "__main__":
    sys.exit(main())
