"""Tasks that have no journal: what a failure leaves in the log, and how one is cancelled."""

import json
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from lmworker import Error
from lmworker.protocol.task_table import TASKS
from lmworker.settings import Settings
from lmworker.worker.embedded import embedded
from tests.support.scripted import load
from tests.support.waiting import until


def test_a_failed_task_of_any_kind_leaves_one_line_with_its_id_and_code(fleet):
    def send(method, task_id, **options):
        fields = {"private": "private"}
        app.send_task(
            f"lmworker.{method}", [], fields, task_id=task_id, queue="lmworker", **options
        )

    def failures():
        lines = [json.loads(line) for line in worker.log.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if "code" in line]

    worker = fleet.worker(log_format="json")
    app = fleet.celery()
    expected = {task.name: "invalid_request" for task in TASKS}
    for method in expected:
        send(method, task_id=method)
    send("render", "late", expires=-1)
    send("generate", "two\nlines")
    expected |= {"late": "expired", None: "invalid_request"}

    until(lambda: len(failures()) >= len(expected))
    assert len(failures()) == len(expected)
    assert {line.get("job_id"): line["code"] for line in failures()} == expected
    for line in failures():
        assert line.get("job_id", r"'two\nlines'") in line["message"]


@pytest.fixture
def serve(server):
    """A worker whose `cache_prefill` never ends by itself."""
    started = threading.Event()
    halted = threading.Event()

    def load_endless(settings):
        runtime = load(settings)
        generation = SimpleNamespace(
            cause=None, halt=halted.set, plan=SimpleNamespace(adapter=None)
        )
        runtime.prefill = lambda request: (generation, Future())
        runtime.engine.submit = lambda generation: started.set()
        runtime.tokenize = lambda request: 1 / 0
        return runtime

    settings = Settings.alone({"redis_url": server.url, "model": "scripted", "grace": 0})
    return SimpleNamespace(worker=embedded(settings, load_endless), started=started, halted=halted)


def test_a_task_that_meets_a_bug_is_logged_once_with_its_traceback(serve, client, caplog):
    with serve.worker, pytest.raises(Error, match="engine_error: tokenize failed"):
        client.tokenize(text="a")
    [record] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert (record.facts, record.exc_info[0]) == ({"code": "engine_error"}, ZeroDivisionError)


def test_cancel_all_stops_a_running_cache_prefill(serve, client):
    with serve.worker, ThreadPoolExecutor() as threads:
        call = threads.submit(client.cache_prefill, name="a", prompt="b", timeout=30)
        assert serve.started.wait(30)
        assert client.cancel_all() == 1
        assert call.exception().code == "cancelled"
        assert serve.halted.wait(30)


def test_cancel_all_holds_for_a_cache_prefill_that_no_worker_has_taken(serve, fleet, client, redis):
    fields = {"name": "a", "prompt": "b"}
    sent = fleet.celery().send_task("lmworker.cache_prefill", [], fields, queue="lmworker.text")
    with ThreadPoolExecutor() as threads:
        call = threads.submit(client.cache_prefill, **fields, timeout=30)
        until(lambda: redis.llen("lmworker") == 1)
        assert [client.cancel_all(), client.cancel_all()] == [2, 0]
        assert (call.exception().code, sent.state) == ("cancelled", "REVOKED")
    with serve.worker:
        until(lambda: redis.llen("lmworker.text") == 0)
        held = ["lmworker", "lmworker:queue:lmworker:taken", "lmworker:queue:lmworker.text:taken"]
        until(lambda: redis.exists(*held) == 0)
    assert (serve.started.is_set(), sent.state) == (False, "REVOKED")
