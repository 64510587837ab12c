"""`embed` and `rerank` as tasks, by every way in."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from celery import Celery
from click.testing import CliRunner

import lmworker
from lmworker import cli
from lmworker.signatures import Signatures
from lmworker.testing import ScriptedWorker
from tests.support.sdks import http_client
from tests.support.waiting import until
from tests.web.test_batches_api import ended, lines_of, row, start

DOCUMENTS = ["Dogs bark", "Cats purr and cats sleep", "Cats and dogs"]
TEXTS = [f"text number {at}" for at in range(1100)]
EXAMPLE = Path(__file__).parents[2] / "examples" / "retrieval.py"


def test_both_clients_give_vectors_in_order_count_usage_and_leave_nothing(scripted, served):
    client = scripted.client()
    client.set_limits("acme", max_waiting=1)
    result = client.embed(input=TEXTS, tenant="acme")
    assert (result.model, result.prompt_tokens) == ("scripted", len("".join(TEXTS)))
    for at in (0, 511, 512, 1099):
        assert client.embed(input=TEXTS[at]).embeddings == [result.embeddings[at]]
    used = client.usage(tenant="acme")
    assert (used.jobs, used.prompt_tokens, used.generation_tokens) == (3, result.prompt_tokens, 0)

    async def asynchronously():
        async with lmworker.AsyncClient(scripted.url) as other:
            ranked = await other.rerank(query="cats", documents=DOCUMENTS, top_n=2)
            return await other.embed(input=TEXTS), [each.index for each in ranked.results]

    assert asyncio.run(asynchronously()) == (result, [1, 2])
    assert served.redis.keys("lmworker:job:*") + served.redis.keys("celery-task-meta-*") == []


def test_a_long_text_is_named_by_its_place_in_the_whole_list(scripted, served, monkeypatch):
    monkeypatch.setattr("lmworker.client.encoding_call._STOPPING_SECONDS", 10)
    texts = [*TEXTS[:600], "x" * 100_001, *TEXTS]
    with pytest.raises(lmworker.ContextLength, match=r"^context_length: input\[600\]") as raised:
        served.client.embed(input=texts)
    assert raised.value.field == "input[600]"
    assert served.redis.keys("lmworker:job:*") == []
    assert len(served.client.embed(input=texts, truncate=True).embeddings) == len(texts)


def test_a_call_that_waits_can_be_cancelled_or_time_out(served):
    served.redis.flushall()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(served.client.embed, input=TEXTS)
        until(lambda: len(served.client.jobs()) == 3)
        assert {job.priority for job in served.client.jobs()} == {6}
        served.client.cancel_all()
        with pytest.raises(lmworker.Cancelled):
            waiting.result()
    with pytest.raises(lmworker.WaitTimeout, match="is one running"):
        served.client.rerank(query="a", documents=["b"], timeout=0.05)
    assert served.redis.keys("lmworker:job:*") == []


def test_a_stock_client_and_a_chain_get_json(scripted, served):
    with Celery(broker=scripted.url, backend=scripted.url, set_as_current=False) as app:

        def send(name, **kwargs):
            return app.send_task(f"lmworker.{name}", kwargs=kwargs, queue="lmworker")

        expected = served.client.embed(input=TEXTS[:40]).embeddings
        sent = send("embed", input=TEXTS[:40], tenant="acme")
        assert sent.get(20)["embeddings"] == [pytest.approx(each, abs=1e-7) for each in expected]
        assert [job.priority for job in served.client.jobs(tenant="acme")] == [6]
        with pytest.raises(lmworker.InvalidRequest, match="embed or rerank job"):
            served.client.job(sent.id).result()
        packed = send("embed", input="a", dimensions=3, encoding_format="base64").get(20)
        assert len(packed["embeddings"][0]) == 16
        assert send("rerank", query="bark", documents=DOCUMENTS).get(20)["results"][0]["index"] == 0
        with pytest.raises(Exception, match="query: required"):
            send("rerank", documents=DOCUMENTS).get(20)

        lm = Signatures(app)
        scripted.reply(TEXTS[0])
        chained = (lm.generate(prompt="Hi") | lm.embed()).delay().get(20)
        assert chained["embeddings"] == [pytest.approx(expected[0], abs=1e-7)]


def test_openais_and_coheres_routes(api, scripted, served):
    expected = served.client.embed(input=DOCUMENTS, dimensions=16).embeddings
    # The SDK asks for base64 by default, which its own strict validation refuses.
    lenient = api.with_options(_extra_kwargs={"_strict_response_validation": False})
    for sdk, form in ((lenient, {}), (api, {"encoding_format": "float"})):
        reply = sdk.embeddings.create(model="scripted", input=DOCUMENTS, dimensions=16, **form)
        assert [each.embedding for each in reply.data] == [pytest.approx(e) for e in expected]
        assert reply.usage.total_tokens == len("".join(DOCUMENTS))
    for given, cause in (([[1, 2]], "token ids"), (["a", "x" * 100_001], r"input\[1\]"), ([], "1")):
        with pytest.raises(openai.BadRequestError, match=cause):
            api.embeddings.create(model="scripted", input=given)

    asked = {"model": "scripted", "query": "cats", "documents": [{"text": d} for d in DOCUMENTS]}
    with http_client(base_url=served.gateway.url, headers={"x-api-key": "key"}) as http:
        for path in ("/v1/rerank", "/v2/rerank"):
            [best] = http.post(path, json={**asked, "top_n": 1, "return_documents": True}).json()[
                "results"
            ]
            assert (best["index"], best["document"]) == (1, {"text": DOCUMENTS[1]})
        refused = http.post("/v1/rerank", json={**asked, "rank_fields": ["title"]})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "rank_fields")


def test_the_batches_api_embeds_and_reranks(api, scripted):
    batch = start(
        api, [row(at, "/v1/embeddings", input=["a", "b"]) for at in "xy"], "/v1/embeddings"
    )
    batch = ended(api, batch)
    assert (batch.request_counts.completed, batch.usage.input_tokens) == (2, 4)
    assert len(lines_of(api, batch.output_file_id)["y"]["response"]["body"]["data"]) == 2
    rows = [row("r", "/v1/rerank", query="cats", documents=DOCUMENTS)]
    lines = lines_of(api, ended(api, start(api, rows, "/v1/rerank")).output_file_id)
    assert lines["r"]["response"]["body"]["results"][0]["index"] == 1


def test_the_commands(scripted, tmp_path):
    def run(*arguments, **options):
        done = CliRunner().invoke(cli.main, [*arguments, "--redis-url", scripted.url], **options)
        assert done.exit_code == 0, done.output
        return done.stdout

    assert run("embed", "-", input="a\r\nb\r\n") == run("embed", "a", "b")
    assert DOCUMENTS[1] in run("rerank", "cats", *DOCUMENTS).splitlines()[1]
    rows = [{"input": "a", "page": 3}, {"query": "cats", "documents": DOCUMENTS}]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    run("batch", str(tmp_path / "in.json"), "-o", str(tmp_path / "out.jsonl"))
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    first, second = sorted(lines, key=lambda line: line["custom_id"])
    assert first["result"]["embeddings"] == [json.loads(run("embed", "a"))]
    assert (first["columns"], second["result"]["results"][0]["index"]) == ({"page": 3}, 1)


def test_the_example_answers_from_the_right_file(scripted, tmp_path):
    (tmp_path / "ferry.md").write_text("The ferry leaves at six.\n\nTickets cost four coins.")
    (tmp_path / "cats.txt").write_text("Cats purr.")
    with (
        ScriptedWorker(redis_url=scripted.url, queue="embed", name="e@test"),
        ScriptedWorker(redis_url=scripted.url, queue="rerank", name="r@test"),
    ):
        scripted.reply("At six.")
        command = [sys.executable, EXAMPLE, tmp_path, "When does the ferry leave?"]
        done = subprocess.run(
            command, env={"LMWORKER_REDIS_URL": scripted.url}, capture_output=True, text=True
        )
    assert done.stdout.startswith("At six.\n\nSources: ferry.md"), done.stderr
    assert "The ferry leaves at six." in scripted.requests[0]["messages"][-1]["content"]
