"""Names, scaling from zero and several models on a host, with real processes."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from lmworker.testing import ScriptedWorker
from tests.support.checker import sound
from tests.support.fleet import SCRIPTED, await_tokens
from tests.support.gpus import pretend_gpus, uuid
from tests.support.scripted import tokens_for
from tests.support.waiting import until

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def api(fleet):
    url = fleet.serve("gateway").url
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=90) as made:
        yield made


def up_with(fleet, tmp_path, text, **settings):
    (tmp_path / "up.toml").write_text(text)
    command = [*SCRIPTED, "up", "--config", tmp_path / "up.toml"]
    return fleet.start(command, name="", model="", **settings)


def test_under_steady_load_a_change_of_model_fails_and_strands_nothing(fleet, client, api):
    old = fleet.start(model="old", model_name="chat", queue="v1", max_jobs=2).ready()
    fleet.worker(model="new", model_name="chat", queue="v2")
    assert [model.id for model in api.models.list()] == ["chat"]
    refused = fleet.command("models", "point", "chat", "v3")
    assert (refused.returncode, "v3 has no worker" in refused.stderr) == (1, True)
    await_tokens(begun := client.generate(model="chat", prompt="x", max_tokens=400), 1)
    ended = threading.Event()

    def keep_asking(number):
        models = []
        while not ended.is_set():
            if number % 2:
                reply = api.chat.completions.create(model="chat", messages=HI, max_tokens=9)
                assert reply.usage.completion_tokens == 9
            else:
                models.append(
                    client.generate(model="chat", prompt="x", max_tokens=9).result(60).model
                )
                assert client.tokenize(model="chat", text="Hi").token_count
        return models

    with ThreadPoolExecutor(8) as callers:
        asking = [callers.submit(keep_asking, number) for number in range(8)]
        try:
            assert "v2 (25%)" in fleet.command("models", "split", "chat", "v2", "25%").stdout
            assert (
                "The workers of v1 can stop"
                in fleet.command("models", "point", "chat", "v2").stdout
            )
            assert begun.status() == "done"
            old.kill()
            assert "chat  v2     100%" in fleet.command("status").stdout
        finally:
            ended.set()
    assert {model for each in asking for model in each.result()} == {"old", "new"}
    assert begun.result().model == "old"
    until(lambda: not fleet.status().on("v1"))
    assert "v1 has no worker" in fleet.command("models", "rollback", "chat").stderr
    back = json.loads(fleet.command("models", "rollback", "chat", "--force", "--json").stdout)
    assert (back["queues"][0]["queue"], back["can_stop"]) == ("v1", ["v2"])


def test_waiting_calls_follow_a_name_and_one_list_never_mixes_two_models(fleet, client):
    def point(queue):
        assert not fleet.command("models", "point", "m", queue, "--force", "--no-wait").returncode

    def queue(name):
        return next(each for each in fleet.status().queues if each.name == name)

    point("first")
    with ThreadPoolExecutor(2) as callers:
        counting = callers.submit(client.tokenize, model="m", text="Hi")
        embedding = callers.submit(client.embed, model="m", input=["cats"] * 600)
        until(lambda: (queue("first").depth, queue("first").text_depth) == (2, 1))
        # One of its two jobs is done on the first model.
        ticket = fleet.client()._connection.redis.lpop("first\x06\x166")
        with ScriptedWorker(redis_url=fleet.url, queue="first", model="one"):
            until(lambda: counting.done() and queue("first").outcomes)
        assert ticket
        counting = callers.submit(client.tokenize, model="m", text="Hi")
        until(lambda: queue("first").text_depth)
        point("second")
        with ScriptedWorker(redis_url=fleet.url, queue="second", model="two"):
            assert (embedding.result(60).model, len(embedding.result().embeddings)) == ("two", 600)
            assert counting.result(60).token_count == 2


def test_a_model_wakes_for_a_request_or_a_batch_and_sleeps_again(fleet, api, tmp_path):
    metrics = fleet.serve("metrics")
    up = fleet.start(
        [*SCRIPTED, "up"], name="", model_name="chat", idle_timeout=0.5, health_file=tmp_path / "h"
    )

    def sleeps():
        status = fleet.status()
        return not status.workers and [each.state for each in status.sleeping] == ["asleep"]

    until(sleeps, 60)
    assert 'lmworker:workers_needed{queue="lmworker"} 0.0' in httpx.get(metrics.url).text
    assert "SLEEPING MODEL" in fleet.command("status").stdout
    assert fleet.command("health", "--health-file", tmp_path / "h").returncode == 0
    assert "Started" not in up.log
    assert api.chat.completions.create(model="chat", messages=HI, max_tokens=3).choices
    until(sleeps, 60)

    body = {"model": "chat", "messages": HI, "max_tokens": 3}
    row = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    file = api.files.create(file=json.dumps(row).encode(), purpose="batch")
    batch = api.batches.create(input_file_id=file.id, endpoint=row["url"], completion_window="24h")
    until(lambda: api.batches.retrieve(batch.id).request_counts.completed, 60)
    until(sleeps, 60)
    up.signal(signal.SIGTERM)
    assert (up.exit_code(), fleet.status().sleeping) == (0, [])
    with pytest.raises(openai.InternalServerError, match="no worker started the job"):
        api.chat.completions.create(**body, extra_body={"expires": 0.2})


def test_short_tasks_keep_a_model_awake_and_a_batch_for_no_model_still_ends(
    fleet, client, api, tmp_path
):
    up = up_with(fleet, tmp_path, '[[models]]\nmodel = "m"\n', idle_timeout=2)
    until(lambda: fleet.status().sleeping, 60)
    assert ([model.id for model in api.models.list()], fleet.status().names) == (["m"], {})
    for _ in range(15):
        client.tokenize(model="m", text="Hi")
        time.sleep(0.3)
    assert "is idle" not in up.log
    until(lambda: not fleet.status().workers)
    row = {"custom_id": "a", "url": "/v1/chat/completions", "body": {"model": "x", "messages": HI}}
    file = api.files.create(file=json.dumps(row).encode(), purpose="batch")
    batch = api.batches.create(input_file_id=file.id, endpoint=row["url"], completion_window="24h")
    until(lambda: api.batches.retrieve(batch.id).request_counts.failed, 60)
    refused = fleet.command("worker", "--config", tmp_path / "up.toml")
    assert (refused.returncode, "is for lmworker up" in refused.stderr) == (78, True)


def test_small_models_share_a_gpu_and_large_ones_take_turns_without_losing_a_token(
    fleet, client, redis, tmp_path, monkeypatch
):
    pretend_gpus(tmp_path, monkeypatch, 1)
    shares = {"a": 0.7, "small": 0.2, "b": 0.7, "absent": 0.1}
    text = "".join(f'[[models]]\nmodel = "{m}"\nmemory_share = {s}\n' for m, s in shares.items())
    up = up_with(fleet, tmp_path, text, min_turn=0, grace=0)
    until(lambda: [each.state for each in fleet.status().workers] == ["ready"] * 2, 90)
    assert {(w.model, w.gpus) for w in fleet.status().workers} == {
        (model, (uuid(0),)) for model in ("a", "small")
    }
    until(lambda: {m.name: m.state for m in fleet.status().sleeping}.get("absent") == "failed", 60)

    await_tokens(long := client.generate(model="a", prompt="x", seed=1, max_tokens=20_000), 1)
    assert client.generate(model="b", prompt="x", max_tokens=5).result(120).model == "b"
    assert "a-gpu0" in up.log.partition(" makes way")[0].splitlines()[-1]
    assert any(event.type == "resume" for event in long.events(timeout=90))
    long.cancel()
    sound(redis, long.id, tokens_for(1, len(long.result(60).token_ids)))
    assert up.log.count("Started small") == 1
