"""Measures one contender, and adds each figure to a file as soon as it has it."""

import argparse
import functools
import os
import shutil
import statistics
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import transformers

from benchmarks.contenders import Queue, Vllm
from benchmarks.gpu import figures
from benchmarks.gpu.bandwidth import bandwidth, bytes_read
from benchmarks.gpu.figures import Figure
from benchmarks.gpu.models import DEVICE, FAST_PATHS, SHAPES, prompts, random_model
from benchmarks.gpu.run import LOGS_VARIABLE


class Round(NamedTuple):
    answers: list[list[int]]
    seconds: float
    note: str
    first_token_ms: float | None = None


class InstalledVllm(Vllm):
    """The `vllm` on PATH, with its own packages in place of the carried ones."""

    def program(self, home):
        environment = {"PYTHONPATH": "", "VLLM_NO_USAGE_STATS": "1"}
        environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        return shutil.which("vllm"), environment


def limit(options):
    bytes_a_second, note = bandwidth()
    for jobs in options.jobs:
        steps_a_second = bytes_a_second / bytes_read(options.shape, jobs, options.tokens)
        figures.add(options.figures, Figure(figures.LIMIT, jobs, jobs * steps_a_second, note))
    return True


def lmworker(options):
    """Speculation and the prefix cache are off, as random weights repeat themselves."""
    with Queue(options.model, _log("worker")) as queue:
        queue.worker_module = options.worker_module
        queue.start(None, device=DEVICE, max_jobs=max(options.jobs))
        features = queue.client.capabilities().features
        off = [name for name in FAST_PATHS if not features[name]]
        paths = f"WITHOUT {', '.join(off)}" if off else f"with {', '.join(FAST_PATHS)}"
        note = f"through Redis and Celery, {paths}; ready in {queue.startup_seconds:.0f} s"
        print(note)
        is_complete = _measure(functools.partial(_served_round, queue, note, options), options)
    return is_complete and not off


def vllm(options):
    with InstalledVllm(options.model, _log("vllm server")) as server:
        server.start(None, "bfloat16")
        note = f"through its HTTP server; ready in {server.startup_seconds:.0f} s"
        return _measure(functools.partial(_served_round, server, note, options), options)


def generate_batch(options, **choices):
    model = random_model(options.shape)
    config = transformers.GenerationConfig(
        max_new_tokens=options.tokens, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    if DEVICE.type == "cpu":  # it would size its cache from all of main memory
        choices |= {"num_blocks": 64, "max_batch_tokens": 512}

    def run_round(inputs):
        batching = transformers.ContinuousBatchingConfig(**choices)
        outputs = model.generate_batch(inputs, config, batching, persistent_manager=True).values()
        # From the first request's start, which leaves out what it sets up for each call.
        began = min(output.lifespan[0] for output in outputs)
        ended = max(output.lifespan[1] for output in outputs)
        note = f"called in-process, not streamed, with {model.config._attn_implementation}"
        return Round([output.generated_tokens for output in outputs], ended - began, note)

    # Its manager is sized for the number of jobs that it first sees.
    return _measure(run_round, options, reset=model.destroy_cached_continuous_batching_manager)


def _served_round(contender, note, options, inputs):
    """From the first request's sending to the last token's arrival at its reader."""
    traces = contender.run(inputs, {"temperature": 0, "max_tokens": options.tokens}, len(inputs))
    answers = [[token for _, ids in deliveries for token in ids] for _, deliveries in traces]
    began = min(sent for sent, _ in traces)
    ended = max(deliveries[-1][0] for _, deliveries in traces)
    wait = statistics.median(deliveries[0][0] - sent for sent, deliveries in traces)
    return Round(answers, ended - began, note, 1000 * wait)


def _measure(run_round, options, reset=None):
    """False if any number of jobs failed. The others are measured all the same."""
    is_complete = True
    for jobs in options.jobs:
        try:
            _measure_jobs(run_round, jobs, options)
        except Exception:
            traceback.print_exc()
            is_complete = False
        if reset:
            reset()
    return is_complete


def _measure_jobs(run_round, jobs, options):
    for number in range(1 + options.rounds):
        result = run_round(prompts(options.shape, jobs, number))
        if list(map(len, result.answers)) != [options.tokens] * jobs:
            raise RuntimeError(f"not each of {jobs} jobs got {options.tokens} tokens")
        if number == 0:
            print(f"{options.contender}, {jobs} jobs: warmed up in {result.seconds:.1f} s")
            continue
        figure = Figure(
            contender=options.contender,
            jobs=jobs,
            tokens_per_s=jobs * options.tokens / result.seconds,
            note=result.note,
            first_token_ms=result.first_token_ms,
            first_tokens={
                f"{jobs} {number} {at}": ids[:2] for at, ids in enumerate(result.answers)
            },
        )
        figures.add(options.figures, figure)


def _log(name):
    return Path(os.environ[LOGS_VARIABLE], f"{name}.log")


_CONTENDERS = {
    figures.LIMIT: limit,
    figures.LMWORKER: lmworker,
    figures.VLLM: vllm,
    figures.GENERATE_BATCH[0]: generate_batch,
    # Without flash attention it records no graphs, unless it is told to.
    figures.GENERATE_BATCH[1]: functools.partial(generate_batch, use_cuda_graph=True),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.contenders")
    parser.add_argument("contender", choices=_CONTENDERS)
    parser.add_argument("--figures", type=Path, required=True)
    parser.add_argument("--shape", choices=SHAPES, required=True)
    parser.add_argument("--model", required=True, help="the folder with that shape's weights")
    parser.add_argument("--jobs", nargs="+", type=int, required=True)
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--worker-module", default="lmworker")
    options = parser.parse_args()
    return 0 if _CONTENDERS[options.contender](options) else 1


if __name__ == "__main__":
    sys.exit(main())
