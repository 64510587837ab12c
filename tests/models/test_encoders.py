"""Embedding models and cross-encoders, against sentence-transformers."""

import json
import threading
from contextlib import contextmanager
from pydoc_data.topics import topics

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from lmworker import ConfigError, ContextLength, EngineError, InvalidRequest, TooLarge, Unsupported
from lmworker.runtime.encoders.encoding import Encoding, Text
from lmworker.runtime.encoders.engine import EncoderEngine
from lmworker.runtime.loading import load
from lmworker.settings import Settings
from tests.support.encoders import save_embedder, save_encoder

SHORT = ["A cat.", "Dogs bark at the post", "x", "A cow.", "The rain came in from the west " * 3]
PROSE = [" ".join(text.split()[: 3 + 9 * at]) for at, text in enumerate([*topics.values()][:16])]
PROSE += ["", "  Größe 🙂 東京\n", " ".join(topics["types"].split()[:900])]
MEAN = {"pooling_mode_mean_tokens": True}
PROMPTS = {"prompts": {"query": "find: ", "document": ""}, "default_prompt_name": "query"}
CLASSIFIER = transformers.AutoModelForSequenceClassification


@contextmanager
def running(model, **settings):
    runtime = load(Settings.alone({"model": model, "device": "cpu", **settings}))
    thread = threading.Thread(target=runtime.engine.run, args=[lambda: None])
    thread.start()
    try:
        yield runtime
    finally:
        runtime.engine.stop()
        thread.join()


def run(runtime, **request):
    encoding = runtime.encode(request)
    assert encoding.wait(60)
    return encoding.result()


def vectors(runtime, **request):
    return np.array(run(runtime, **request).unpacked().embeddings)


def cosines(ours, theirs):
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return (ours * theirs).sum(1) / lengths


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_vectors_agree_with_default_settings_and_nearly_so_in_int8(name):
    theirs = SentenceTransformer(name, device="cpu").encode(PROSE)
    for quantization, least in (("none", 0.999), ("int8", 0.995)):
        with running(name, quantization=quantization) as runtime:
            ours = vectors(runtime, input=PROSE, truncate=True)
            alone = vectors(runtime, input=PROSE[3])
        assert cosines(ours, theirs).min() >= least
        assert np.allclose(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1), atol=1e-4)
        has_own_kernels = runtime.capabilities().features.get("native_kernels")
        assert np.allclose(alone[0], ours[3], atol=1e-6 if has_own_kernels else 3e-3)


def test_a_real_cross_encoder_gives_the_same_ranking():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "How do I leave a loop early?"
    theirs = CrossEncoder(name, device="cpu").predict([(query, text) for text in PROSE])
    with running(name) as runtime:
        ours = run(runtime, query=query, documents=PROSE, truncate=True).results
        assert (
            run(runtime, query=query, documents=PROSE, truncate=True, top_n=2).results == ours[:2]
        )
        assert runtime.capabilities().model_kind == "reranker"
    assert [each.index for each in ours] == list(np.argsort(-theirs))
    assert np.allclose([each.relevance_score for each in ours], np.sort(theirs)[::-1], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "pooling", "after", "native", "features"),
    [
        ("bert", MEAN, ["Dense", "Normalize"], True, {"native_kernels", "packing"}),
        ("bert", {**MEAN, "include_prompt": False}, [], False, {"packing"}),
        ("xlm-roberta", {"pooling_mode": ["cls", "max"]}, [], True, {"native_kernels", "packing"}),
        ("xlm-roberta", {"pooling_mode": "mean_sqrt_len_tokens"}, [], False, {"packing"}),
        ("mpnet", MEAN, ["Normalize"], True, set()),
        ("modernbert", MEAN, [], True, {"packing"}),
        ("qwen3", {"pooling_mode": "lasttoken"}, ["Normalize"], True, {"packing"}),
        ("gemma3_text", {"pooling_mode": "weightedmean"}, [], True, {"packing"}),
    ],
)
def test_each_architecture_and_pooling_agrees(tmp_path, name, pooling, after, native, features):
    model = save_embedder(name, tmp_path, pooling, after, PROMPTS)
    texts = [*SHORT, "far too long " * 500]
    theirs = SentenceTransformer(model, device="cpu")
    with running(model, dtype="float32", native_kernels=native) as runtime:
        found = {name for name, is_on in runtime.capabilities().features.items() if is_on}
        assert found - {"prepacked_weights"} == {"batching", *features}
        for prompt in ({}, {"prompt_name": "document"}):
            ours = vectors(runtime, input=texts, truncate=True, **prompt)
            assert np.allclose(ours, theirs.encode(texts, **prompt), atol=2e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert", {}),
        ("xlm-roberta", {}),
        ("qwen3", {}),
        ("modernbert", {"classifier_pooling": "mean"}),
    ],
)
def test_each_kind_of_cross_encoder_agrees_and_cuts_the_longer_text(tmp_path, name, changes):
    model = save_encoder(name, tmp_path, CLASSIFIER, num_labels=1, **changes)
    theirs = CrossEncoder(model, device="cpu")
    documents = [*SHORT, "long " * 40, "longer " * 400]
    with running(model) as runtime:
        for query in ("cats", "a long query " * 8):
            ours = run(runtime, query=query, documents=documents, truncate=True).results
            scores = [each.relevance_score for each in sorted(ours, key=lambda each: each.index)]
            assert np.allclose(scores, theirs.predict([(query, d) for d in documents]), atol=2e-4)
        with pytest.raises(ContextLength, match=r"documents\[5\]: and the query are longer"):
            run(runtime, query="cats", documents=documents)
        cut = run(runtime, query="cats", documents=["abcdef"], max_tokens_per_doc=3)
        assert cut == run(runtime, query="cats", documents=["abc"])


def test_a_request_is_honoured_or_refused_by_name(tmp_path):
    model = save_embedder("bert", tmp_path, MEAN, ["Normalize"], PROMPTS)
    with running(model, max_request_bytes=2560) as runtime:
        whole = vectors(runtime, input="cat")[0]
        raw = vectors(runtime, input="cat", normalize=False)[0]
        assert abs(np.linalg.norm(raw) - 1) > 0.1
        short = vectors(runtime, input="cat", dimensions=8)[0]
        assert np.allclose(short, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)
        assert np.allclose(vectors(runtime, input="cat", dimensions=8, normalize=False), raw[:8])
        assert runtime.tokenize({"text": "a </s> b"}).token_ids.count(2) == 1
        assert list(runtime.encode({"input": "a </s> b"}).texts[0].ids).count(2) == 1
        for request, error, text in [
            ({"input": ["a", "b" * 99 + " c" * 99]}, ContextLength, r"input\[1\].* 128 tokens"),
            ({"input": " " * 9999 + "c " * 200}, ContextLength, r"input\[0\]"),
            ({"input": "a", "dimensions": 65}, InvalidRequest, "only 64"),
            ({"input": "a", "prompt_name": "x"}, InvalidRequest, "document, query"),
            ({"input": ["a"] * 11}, TooLarge, "more than 10 texts"),
            ({"query": "a", "documents": ["b"]}, Unsupported, "can embed, and cannot rerank"),
        ]:
            with pytest.raises(error, match=text):
                runtime.encode(request)
        with pytest.raises(Unsupported, match="cannot generate"):
            runtime.plan({"prompt": "Hi"})


def test_a_checkpoint_that_cannot_be_honoured_is_refused_at_load(tmp_path):
    with pytest.raises(ConfigError, match="classifier with 3 labels"):
        load(Settings(model=save_encoder("mpnet", tmp_path / "a", CLASSIFIER, num_labels=3)))
    model = save_embedder("mpnet", tmp_path / "b", MEAN, ["LSTM"])
    with pytest.raises(ConfigError, match="the module LSTM"):
        load(Settings(model=model))
    model = save_embedder("mpnet", tmp_path / "c", MEAN, ["Dense"])
    with pytest.raises(ConfigError, match="drafter: has no use"):
        load(Settings(model=model, drafter="gpt2"))
    (tmp_path / "c/2_Dense/config.json").write_text(json.dumps({"activation_function": "os.abort"}))
    with pytest.raises(ConfigError, match="not one of torch's"):
        load(Settings(model=model))


def test_a_query_passes_a_bulk_job_and_a_failure_stays_with_its_job():
    def job(token, count):
        return Encoding("m", {"documents": []}, [Text([token] * 4)] * count)

    bulk, query, bad, neighbour = job(1, 100), job(2, 1), job(3, 1), job(4, 1)
    steps = []

    def forward(texts, requests):
        steps.append([text.ids[0] for text in texts])
        if len(steps) == 2:
            for each in (query, bad, neighbour):
                engine.add(each)
        if 3 in steps[-1]:
            raise ValueError("three")
        return [0.5] * len(texts)

    engine = EncoderEngine(forward, 512, 8, step_tokens=16)
    engine.add(bulk)
    engine.run(lambda: bulk.over and engine.stop())
    assert steps[:4] == [[1] * 4, [1] * 4, [2, 3, 4], [2]]
    assert [len(each.result().results) for each in (bulk, query, neighbour)] == [100, 1, 1]
    with pytest.raises(EngineError, match="three"):
        bad.result()
