"""The main job on the tuned path: clients, Redis and two worker processes on one device.

`make gpu-job` writes the model and names this file, which pytest does not collect by itself.
"""

import os
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.gpu.models import FAST_PATHS
from benchmarks.gpu.run import LOGS_VARIABLE
from tests.support.checker import sound
from tests.support.fleet import Fleet, await_tokens
from tests.support.servers import RedisServer
from tests.support.waiting import until

# Each wait has its own limit, and the target's budget bounds the workers' loading.
pytestmark = pytest.mark.timeout(0)

ON_A_GPU = torch.cuda.is_available()
WORKER = [sys.executable, "-m", "lmworker" if ON_A_GPU else "tests.gpu.interpreter", "worker"]
TOKENS = 256 if ON_A_GPU else 24
"""An answer that lasts a second or more, so that a kill lands inside it."""
# By default the first worker's KV pool would take 90% of the memory that the second needs.
SETTINGS = {"kv_cache_tokens": 16_384, "max_context": 4096, "lease": 5}
if not ON_A_GPU:
    SETTINGS |= {"max_jobs": 1, "dtype": "bfloat16"}  # each graph is checked at load, slowly
WAIT_SECONDS = 60
CHAT = {"messages": [{"role": "user", "content": "Name a lighthouse."}], "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    try:
        server = RedisServer(tmp_path_factory.mktemp("redis"))
    except pytest.skip.Exception as missing:
        pytest.fail(missing.msg)
    yield server
    server.kill()


@pytest.fixture(scope="module")
def fleet(server, device, request):
    """Both workers load at once. The tests that need only one run even if the other fails."""
    model = request.config.getoption("model")
    with closing(Fleet(server.url, Path(os.environ[LOGS_VARIABLE]))) as fleet:
        workers = [fleet.start(WORKER, model=model, device=device, **SETTINGS) for _ in range(2)]
        until(lambda: all(" is ready " in each.log or not each.alive for each in workers), 3600)
        if not any(worker.alive for worker in workers):
            pytest.fail(f"no worker started:\n{workers[0].log[-500:]}", pytrace=False)
        yield fleet


@pytest.fixture
def client(fleet):
    client = fleet.client()
    yield client
    client.cancel_all()


def text_of(client, token_ids):
    return client.detokenize(token_ids, skip_special_tokens=True).text


def test_the_tuned_path_is_on(fleet, client, device):
    served = client.capabilities()
    assert [name for name in FAST_PATHS if not served.features[name]] == []
    assert (served.device, served.dtype, served.renderer) == (str(device), "bfloat16", "hf")
    # Only one worker answered, so the other's log speaks for it.
    for worker in fleet.workers:
        assert worker.alive
        assert [name for name in FAST_PATHS if f"{name} is off" in worker.log] == []


def test_text_is_streamed_while_the_answer_is_generated(client, server):
    job = client.generate(**CHAT, max_tokens=TOKENS, temperature=0.8, top_p=0.95, seed=1)
    stream = job.stream(timeout=WAIT_SECONDS)
    first_piece = next(stream)
    assert job.status() == "running"
    text = first_piece + "".join(stream)
    result = job.result(timeout=WAIT_SECONDS)
    assert (result.finish_reason, len(result.token_ids)) == ("length", TOKENS)
    assert text == result.text == text_of(client, result.token_ids)
    sound(server.client, job.id)
    print(f"\n{TOKENS} tokens in {result.timings.total_seconds:.2f} s: {text[:60]!r}")


def test_a_stock_celery_client_revokes_a_running_job(fleet, client, server):
    request = {**CHAT, "max_tokens": 4000, "temperature": 0.8}
    sent = fleet.celery().send_task("lmworker.generate", kwargs=request, queue="lmworker")
    job = client.job(sent.id, wait=WAIT_SECONDS)
    await_tokens(job, 3)
    revoked_at = time.monotonic()
    sent.revoke()
    result = job.result(timeout=WAIT_SECONDS)
    print(f"\nThe job ended {time.monotonic() - revoked_at:.2f} s after the revoke.")
    assert (result.finish_reason, sent.state) == ("cancelled", "REVOKED")
    assert 3 <= result.generation_tokens < 4000
    sound(server.client, job.id)
    after = client.generate(**CHAT, max_tokens=2, temperature=0).result(timeout=WAIT_SECONDS)
    assert after.generation_tokens == 2


def test_after_kill_9_the_other_worker_continues_the_same_answer(fleet, client, server):
    assert all(worker.alive for worker in fleet.workers), "this needs both workers"
    # The second worker reads as a prompt what the first generated, and bfloat16 rounds the two
    # differently. At this temperature the seed and the token's index decide each draw, so the
    # ids must be equal. The logprobs ignore temperature, and show that the context is the same.
    request = {**CHAT, "max_tokens": TOKENS, "temperature": 1000, "seed": 7, "logprobs": 0}
    whole = client.generate(**request).result(timeout=WAIT_SECONDS)

    job = client.generate(**request)
    before = await_tokens(job, 3)
    killed = fleet.named(before[0].worker)
    killed_at = time.monotonic()
    killed.kill()
    after = list(job.events(after=before[-1], timeout=WAIT_SECONDS))
    print(f"\nThe answer was complete {time.monotonic() - killed_at:.1f} s after the kill.")

    [resume] = [event for event in after if event.type == "resume"]
    assert resume.worker != killed.name
    chunks = [event for event in before + after if event.type == "chunk"]
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
    assert "".join(chunk.text for chunk in chunks) == whole.text
    sound(server.client, job.id, whole.token_ids)

    written_by_the_first = sum(len(chunk.token_ids) for chunk in chunks if chunk.seq < resume.seq)
    assert 3 <= written_by_the_first < TOKENS
    expected = np.array([entry["logprob"] for entry in whole.logprobs])
    found = np.array([entry["logprob"] for chunk in chunks for entry in chunk.logprobs])
    error = np.abs(found - expected).max() / expected.std()
    print(f"It moved at token {written_by_the_first}. Logprobs differ by {error:.1%} of their std.")
    assert error < 0.3
