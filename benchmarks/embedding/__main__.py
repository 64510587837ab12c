"""Embeddings through Redis and Celery, against sentence-transformers. The contenders take turns."""

import argparse
import functools
import importlib.util
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.embedding.texts import WORDS, texts_of_about
from benchmarks.report import spread, table
from tests.support.fleet import LMWORKER, temporary_fleet

CALLERS = 64
PLAIN_WORKER = [sys.executable, "-m", "celery", "-A", "benchmarks.embedding.plain_celery", "worker"]
PLAIN_WORKER += ["--pool", "solo", "--queues", "plain", "--without-mingle", "--without-gossip"]
MINILM = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}


def random_model(folder):
    """all-MiniLM-L6-v2's shape, for a machine that cannot download it."""
    import transformers

    from tests.support.encoders import save_embedder

    common = [word for word, _ in Counter(map(str.lower, WORDS)).most_common(5000)]
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *common]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    tokenizer = transformers.BertTokenizer(vocabulary, model_max_length=256)
    shape = {"num_hidden_layers": 6, "max_position_embeddings": 512, "initializer_range": 0.02}
    pooling = {"pooling_mode": "mean"}
    return save_embedder(
        "bert", folder, pooling, ["Normalize"], tokenizer=tokenizer, **shape, **MINILM
    )


def by_callers(embed_one, texts):
    with ThreadPoolExecutor(CALLERS) as callers:
        return list(callers.map(embed_one, texts))


def race(ways, texts, rounds):
    """Each way's texts a second in each round, and its vectors."""
    rates = {name: [] for name in ways}
    vectors = {name: np.array(way(texts)) for name, way in ways.items()}  # this also warms up
    for first in range(rounds):
        for name in ([*ways] * 2)[first % len(ways) :][: len(ways)]:
            began = time.perf_counter()
            ways[name](texts)
            rates[name].append(len(texts) / (time.perf_counter() - began))
    return rates, vectors


def report(load, rates, vectors, peer):
    for name, own in rates.items():
        ratio = cosine = ""
        if peer in rates and name != peer:
            ratio = spread([ours / theirs for ours, theirs in zip(own, rates[peer], strict=True)])
            lengths = np.linalg.norm(vectors[name], axis=1) * np.linalg.norm(vectors[peer], axis=1)
            cosine = f"{((vectors[name] * vectors[peer]).sum(1) / lengths).min():.5f}"
        yield [load, name, spread(own), ratio, cosine]


def query_latency(client, bulk):
    """Seconds for one short text, sent again and again while a large list is being embedded."""
    waits = []
    with ThreadPoolExecutor(1) as background:
        large = background.submit(client.embed, input=bulk, truncate=True)
        while not (waits and large.done()):
            began = time.perf_counter()
            client.embed(input="When does the ferry leave?")
            waits.append(time.perf_counter() - began)
            time.sleep(0.05)
        large.result()
    return waits


def measure(fleet, options):
    settings = {"model": options.model, "device": options.device, "lease": 30}
    clients = {}
    for name, quantization in (("lmworker", "none"), ("lmworker, int8", "int8")):
        queue = f"embed-{quantization}"
        own = {"queue": queue, "quantization": quantization, "log_level": "info"}
        own["native_kernels"] = options.native_kernels
        fleet.start([*LMWORKER, "worker"], **settings, **own).ready()
        clients[name] = fleet.client(queue=queue)

    def embed(client, texts):
        return client.embed(input=texts, truncate=True).embeddings

    whole = {name: functools.partial(embed, client) for name, client in clients.items()}
    single = {
        name: functools.partial(by_callers, lambda text, way=way: way(text)[0])
        for name, way in whole.items()
    }
    if importlib.util.find_spec("sentence_transformers"):
        from sentence_transformers import SentenceTransformer

        whole["encode"] = SentenceTransformer(options.model, device=options.device).encode
        fleet.start(PLAIN_WORKER, **settings)
        app = fleet.celery()
        app.conf.broker_pool_limit = CALLERS
        single["plain Celery"] = functools.partial(
            by_callers, lambda text: app.send_task("plain.embed", [text], queue="plain").get(600)
        )
    else:
        print("sentence-transformers is not installed, so there is no peer.")

    mixed = texts_of_about(30, options.texts)
    queries = texts_of_about(8, options.texts)
    rows = [*report("one list", *race(whole, mixed, options.rounds), "encode")]
    for load, texts in (("mixed texts", mixed[: len(mixed) // 2]), ("queries", queries)):
        figures = race(single, texts, options.rounds)
        rows += report(f"{CALLERS} callers, {load}", *figures, "plain Celery")
    figures = table(["load", "contender", "texts a second", "to the peer's", "least cosine"], rows)
    waits = query_latency(clients["lmworker"], mixed * 4)
    middle, longest = 1000 * statistics.median(waits), 1000 * max(waits)
    figures += (
        f"\n\nBeside a bulk job, a query takes {middle:.0f} ms, and at most {longest:.0f} ms."
    )
    print(figures)
    if options.report:
        options.report.write_text(figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="or random"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--native-kernels", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--report", type=Path, help="a file for the figures")
    options = parser.parse_args()
    with temporary_fleet() as fleet:
        if options.model == "random":
            options.model = random_model(fleet.folder / "model")
        measure(fleet, options)


if __name__ == "__main__":
    main()
