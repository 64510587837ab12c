"""Each contender has a process to itself, and sends its figures through a queue."""

import threading
import time

import torch
import transformers

from benchmarks.gpu.models import DEVICE, PROMPT_TOKENS, bytes_read, prompts, random_model
from lmworker.plan import Plan, Sampling
from lmworker.runtime.engines.choice import build_engine
from lmworker.runtime.generation import Generation
from lmworker.runtime.renderers.none import NoRenderer
from lmworker.settings import Settings

_WRITE_SECONDS = 0.03


def lmworker(options, send):
    model, ended = random_model(options.shape), threading.Event()
    sizes = {"max_jobs": max(options.jobs), "max_context": PROMPT_TOKENS + options.tokens}
    # Random weights repeat themselves, which would flatter speculation.
    settings = Settings(**sizes, speculation=False, prefix_cache=False)
    engine = build_engine(model, None, prompts(model, 1, "probe")[0], settings)
    send(("features", [name for name, is_on in engine.features.items() if is_on]))
    _limits(model, options, send)
    running = []

    def on_step():
        if all(generation.over for generation in running):
            ended.set()

    def turn(inputs):
        plan = {"model": options.shape, "sampling": Sampling(temperature=0)}
        plans = [Plan(**plan, prompt_ids=ids, max_tokens=options.tokens) for ids in inputs]
        running[:] = [Generation(each, NoRenderer()) for each in plans]
        ended.clear()
        began = time.perf_counter()
        for generation in running:
            engine.submit(generation)
        while not ended.wait(_WRITE_SECONDS) and thread.is_alive():
            for generation in running:  # as a worker's writer does
                generation.take()
        return [generation.token_ids for generation in running], time.perf_counter() - began

    thread = threading.Thread(target=engine.run, args=[on_step], daemon=True)
    thread.start()
    for jobs in options.jobs:
        _rounds("lmworker", turn, model, jobs, options, send)
    engine.stop()
    thread.join()


def generate_batch_with_graphs(options, send):
    """Without flash attention it records no graphs, unless it is told to."""
    generate_batch(options, send, "generate_batch with graphs", use_cuda_graph=True)


def generate_batch(options, send, name="generate_batch", **choices):
    model = random_model(options.shape)
    config = transformers.GenerationConfig(
        max_new_tokens=options.tokens, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    # On a CPU it would size its cache from all of main memory.
    sizes = {} if DEVICE.type == "cuda" else {"num_blocks": 64, "max_batch_tokens": 512}

    def turn(inputs):
        batching = transformers.ContinuousBatchingConfig(**sizes, **choices)
        outputs = model.generate_batch(inputs, config, batching, persistent_manager=True).values()
        # From the first request's start, which leaves out what it sets up for each call.
        began, ended = zip(*(output.lifespan for output in outputs), strict=True)
        return [output.generated_tokens for output in outputs], max(ended) - min(began)

    for jobs in options.jobs:
        _rounds(name, turn, model, jobs, options, send)
        send(("attention", model.config._attn_implementation))
        model.destroy_cached_continuous_batching_manager()  # it was sized for these jobs


def _rounds(name, turn, model, jobs, options, send):
    """The first round is for warming up."""
    for round_ in range(1 + options.rounds):
        answers, seconds = turn(prompts(model, jobs, round_))
        if list(map(len, answers)) != [options.tokens] * jobs:
            raise RuntimeError(f"{name} did not give {options.tokens} tokens for each job")
        if round_:
            send(((name, jobs), jobs * options.tokens / seconds))


def _limits(model, options, send):
    source = torch.ones(2**30 if DEVICE.type == "cuda" else 2**24, dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)

    def bytes_a_second(copies=10):
        began = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        return 2 * copies * source.nbytes / (time.perf_counter() - began)

    bandwidth = max(bytes_a_second() for _ in range(3))
    name = f"the CPU, as there is no GPU; a copy moves {bandwidth / 1e9:,.0f} GB/s"
    if DEVICE.type == "cuda":
        gpu, copied = torch.cuda.get_device_properties(DEVICE), bandwidth
        bandwidth = 2 * gpu.memory_clock_rate * 1000 * gpu.memory_bus_width / 8
        name = f"{gpu.name}, rated at {bandwidth / 1e9:,.0f} GB/s; a copy moves {copied / 1e9:,.0f}"
    send(("device", name))
    for jobs in options.jobs:
        send((("limit", jobs), jobs * bandwidth / bytes_read(model, jobs, options.tokens)))
