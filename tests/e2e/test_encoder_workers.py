"""A real embedding model's workers, under bulk jobs and a kill."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import lmworker
from tests.support.fleet import LMWORKER
from tests.support.waiting import until

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDING = 3e-3
"""On AMX, a vector's last digits depend on its neighbours."""
TEXTS = [f"Passage {at} is about boats, gulls and a lighthouse. " * 6 for at in range(33)]


def test_a_query_passes_bulk_jobs_and_a_kill_loses_and_repeats_nothing(fleet, client):
    options = {"command": [*LMWORKER, "worker"], "model": MODEL, "max_jobs": 4, "threads": 1}
    first = fleet.worker(**options)
    with pytest.raises(lmworker.Unsupported, match="can embed, and cannot generate"):
        client.generate(prompt="Hi").result(30)
    expected = client.embed(input=TEXTS)

    app = fleet.celery()
    fields = {"input": TEXTS * 3, "tenant": "bulk", "encoding_format": "base64"}
    stock = [app.send_task("lmworker.embed", kwargs=fields, queue="lmworker") for _ in range(6)]
    until(lambda: client.jobs(tenant="bulk", status="running"))
    alone = client.embed(input=TEXTS[0]).embeddings[0]
    assert alone == pytest.approx(expected.embeddings[0], abs=ROUNDING)
    assert len(client.jobs(tenant="bulk", status="done")) < 3
    stock[-1].revoke()

    with ThreadPoolExecutor() as threads:
        own = threads.submit(client.embed, input=TEXTS * 6, tenant="own")
        until(lambda: client.jobs(tenant="own", status="running"), 60)
        first.kill()
        fleet.worker(**options)
        assert own.result().embeddings[-1] == pytest.approx(expected.embeddings[-1], abs=ROUNDING)
    assert client.usage(tenant="own").prompt_tokens == 6 * expected.prompt_tokens
    assert [len(each.get(60)["embeddings"]) for each in stock[:-1]] == [99] * 5
    assert stock[-1].state == "REVOKED"

    with pytest.raises(lmworker.WaitTimeout):
        client.embed(input=["boats and rain " * 80] * 512, tenant="impatient", timeout=3)
    assert until(lambda: client.usage(tenant="impatient").prompt_tokens) < 512 * 240
