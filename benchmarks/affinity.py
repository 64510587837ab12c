"""`make bench-affinity`: how much of multi-turn chats four workers have cached, against one."""

import argparse
import random
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import transformers

from benchmarks.embedding.texts import WORDS
from benchmarks.report import table
from tests.support.fleet import LMWORKER, temporary_fleet
from tests.support.models import SMOL, save_tiny

WORKERS = 4
SLOTS = 4
TURNS = 6
CHATS = 96
LONGEST_PAUSE = 0.1


def small_model(folder):
    """Random weights with SmolLM2's tokenizer, so that four workers fit on a small machine."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    save_tiny("llama", folder, vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    return str(folder)


def chat(client, salt, seed):
    """Each turn's worker and result."""
    rng = random.Random(seed)
    messages = [{"role": "system", "content": "Answer briefly."}]
    turns = []
    for _ in range(TURNS):
        start = rng.randrange(len(WORDS) - 60)
        question = " ".join(WORDS[start : start + rng.randint(10, 60)])
        messages.append({"role": "user", "content": question})
        fields = {"max_tokens": rng.randint(8, 32), "ignore_eos": True, "seed": seed}
        job = client.generate(messages=messages, cache_salt=salt, **fields)
        result = job.result(600)
        turns.append((next(job.events()).worker, result))
        messages.append({"role": "assistant", "content": result.text})
        time.sleep(rng.uniform(0, LONGEST_PAUSE))
    return turns


def measure(client, workers, at_once):
    """The cached tokens, and the busiest worker's share of the others, to the mean."""
    salt = uuid.uuid4().hex
    with ThreadPoolExecutor(at_once) as users:
        chats = list(users.map(lambda seed: chat(client, salt, seed), range(CHATS)))
    computed = Counter()
    cached = 0
    for worker, result in (turn for turns in chats for turn in turns):
        cached += result.cached_tokens
        computed[worker] += result.prompt_tokens - result.cached_tokens + result.generation_tokens
    return cached, max(computed.values()) * workers / computed.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, a small one with random weights")
    options = parser.parse_args()
    with temporary_fleet() as fleet:
        settings = {"model": options.model or small_model(fleet.folder / "model"), "lease": 60}
        settings |= {"threads": 1, "max_jobs": SLOTS, "kv_cache_tokens": 2**16}
        fleets = {"one": (1, 1), "with": (WORKERS, 1), "without": (WORKERS, 0)}
        loads = (WORKERS * SLOTS // 2, WORKERS * SLOTS, 3 * WORKERS * SLOTS)
        figures = {}
        for name, (count, wait) in fleets.items():
            own = {"queue": name, "affinity_wait": wait, **settings}
            workers = [fleet.start([*LMWORKER, "worker"], **own) for _ in range(count)]
            for worker in workers:
                worker.ready()
            for at_once in loads:
                figures[name, at_once] = measure(fleet.client(queue=name), count, at_once)
            for worker in workers:
                worker.kill()
    rows = []
    for at_once in loads:
        rows.append([at_once])
        for name in ("with", "without"):
            cached, busiest = figures[name, at_once]
            rows[-1] += [f"{cached / figures['one', at_once][0]:.2f}", f"{busiest:.2f}"]
    head = ["cached, to one worker's", "busiest, to the mean"]
    print(table(["chats at once", *head, *(f"{name} (no affinity)" for name in head)], rows))


if __name__ == "__main__":
    main()
