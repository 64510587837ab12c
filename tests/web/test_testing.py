"""What users test with, and the helper for their own views."""

import json
import os
import re
import subprocess
import sys
import threading

import celery
import pytest

import lmworker
from lmworker import sse
from lmworker.signatures import Signatures
from lmworker.testing import ScriptedWorker
from tests.support.fleet import ROOT
from tests.support.waiting import until

HI = [{"role": "user", "content": "Hi"}]


def test_the_guides_test_passes_with_no_redis_server_and_no_torch(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/backends.md").read_text(), re.S)
    (tmp_path / "test_mine.py").write_text(next(e for e in examples if "scripted_worker" in e))
    absent = "import sys\nsys.modules.update(dict.fromkeys(['torch', 'transformers', 'PIL']))"
    (tmp_path / "conftest.py").write_text(absent)
    command, bare = [sys.executable, "-m", "pytest", "-q"], {**os.environ, "PATH": ""}
    run = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert (run.returncode, "2 passed" in run.stdout) == (0, True), run.stdout


def test_replies_follow_the_script(scripted_worker):
    client = lmworker.Client()
    scripted_worker.reply("For the second", when="two")
    scripted_worker.reply("Long 🙂" * 100, reasoning="Hm.")
    scripted_worker.reply('{"a":true}')
    first = client.generate(messages=HI, logprobs=1).result(timeout=30)
    assert (first.text, first.reasoning, first.finish_reason) == ("Long 🙂" * 100, "Hm.", "stop")
    assert client.generate(prompt="two", stop="sec").result(timeout=30).text == "For the "
    shown = client.generate(messages=HI, images=[b"a picture"], json_schema={"type": "object"})
    assert shown.result(timeout=30).text == '{"a":true}'
    with pytest.raises(lmworker.ContextLength):
        client.generate(prompt="a" * 100_000).result(timeout=30)
    assert client.generate(prompt="x").result(timeout=30).text == scripted_worker.default_reply
    assert [each.get("prompt") for each in scripted_worker.requests] == [None, "two", None, "x"]


def test_scripts_go_to_jobs_in_the_order_of_the_queue(model):
    client, texts = model.client(), [str(n) for n in range(60)]
    for text in texts:
        model.reply(text)
    slow = client.generate(messages=HI * 5000)
    client.generate(prompt="a" * 100_000)
    jobs = [slow, *(client.generate(prompt="x") for _ in texts[1:])]
    assert [job.result(timeout=30).text for job in jobs] == texts
    with pytest.raises(TypeError, match="such as EngineError"):
        model.reply(error=RuntimeError())


def test_it_runs_chains_and_leaves_the_process_as_it_was(monkeypatch):
    monkeypatch.setenv("LMWORKER_QUEUE", "production")
    before, current = set(threading.enumerate()), celery.current_app._get_current_object()
    with ScriptedWorker("Yes") as worker:
        with celery.Celery(broker=worker.url, backend=worker.url, set_as_current=False) as app:
            lm = Signatures(app, worker.queue)
            assert (lm.render(messages=HI) | lm.generate()).delay().get(timeout=30)["text"] == "Yes"
            app.backend.result_consumer.cancel_for = lambda task_id: None
        worker.reply(after_pause="")
        next(worker.client().generate(prompt="x").events(timeout=30))
    assert celery.current_app._get_current_object() is current
    until(lambda: all("process_request" in t.name for t in set(threading.enumerate()) - before), 10)


def test_the_helper_serves_a_django_view(scripted_worker):
    from django.conf import settings
    from django.test import RequestFactory

    settings.configure()
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/backends.md").read_text(), re.S)
    exec(next(each for each in examples if "django" in each), names := {})
    scripted_worker.reply("One\n\ndata: two\u2028")
    job = scripted_worker.client().generate(prompt="x")
    reply = names["events"](RequestFactory().get("/", headers={"Last-Event-ID": "0"}), job.id)
    lines = reply.getvalue().decode().splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert "".join(event.get("text", "") for event in events) == "One\n\ndata: two\u2028"
    assert reply["Content-Type"].startswith("text/event-stream")
    assert sse.respond(job, events[-1]["seq"]).status == 204

    scripted_worker.reply("So far", after_pause="")
    body = sse.respond(job := scripted_worker.client().generate(prompt="x"), keep_alive=0.05).body
    next(frame for frame in body if frame == b": keep-alive\n\n")
    job.forget()
    assert b'"code":"not_found"' in list(body)[-1]
