"""The whole path on real models: a stock Celery client, Redis, a worker process and torch."""

import json
import re
import signal
import sys

import pytest

from lmworker import ModelChanged
from tests.support.adapters import save_adapter, skeleton
from tests.support.checker import sound
from tests.support.fleet import LMWORKER, await_tokens
from tests.support.models import GPT2, SMOL, reference_greedy, save_tiny
from tests.support.waiting import until

REAL = {"command": [*LMWORKER, "worker"], "device": "cpu", "dtype": "float32", "lease": 3}
CELERY = [sys.executable, "-m", "celery", "-A", "lmworker.worker", "worker"]


def test_celerys_own_command_serves_a_stock_client_and_a_subscriber(fleet, client, redis):
    worker = fleet.worker(**{**REAL, "command": CELERY}, model=GPT2)
    app, listener = fleet.celery(), redis.pubsub(ignore_subscribe_messages=True)
    long = {"prompt": "Hello", "max_tokens": 400, "temperature": 0, "ignore_eos": True}
    for terminate in (False, True):
        listener.subscribe(f"lmworker:job:{terminate}")
        sent = app.send_task(
            "lmworker.generate", [], long, task_id=str(terminate), queue="lmworker"
        )
        for message in listener.listen():
            event = json.loads(message["data"])
            if event["seq"] == 6:
                sent.revoke(terminate=terminate)
            if event["type"] == "done":
                break
        assert (event["finish_reason"], sent.state) == ("cancelled", "REVOKED")
        assert event["generation_tokens"] < 400
    listener.close()
    result = app.send_task("lmworker.generate", [], {**long, "max_tokens": 5}, queue="lmworker")
    assert result.get(timeout=60)["token_ids"] == reference_greedy(GPT2, [15496], 5)
    assert worker.log.count(" is ready ") == 1
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == 0


def test_a_sampled_answer_that_loses_its_worker_equals_an_undisturbed_one(fleet, client, redis):
    request = {
        "messages": [{"role": "user", "content": "Tell me about lighthouses."}],
        "max_tokens": 60,
        "ignore_eos": True,
        "seed": 7,
        "temperature": 0.8,
        "top_p": 0.95,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.3,
    }
    fleet.start(**REAL, model=SMOL), fleet.worker(**REAL, model=SMOL), fleet.workers[0].ready()
    whole = client.generate(**request).result(timeout=120)
    job = client.generate(**request)
    fleet.named(await_tokens(job, 5)[0].worker).kill()
    assert "".join(job.stream(timeout=60)) == whole.text
    assert "resume" in sound(redis, job.id, whole.token_ids).types


def test_a_sampled_answer_that_is_paused_equals_an_undisturbed_one(fleet, client, redis, tmp_path):
    model = save_tiny("llama", tmp_path / "model")
    fleet.worker(**REAL, model=model, max_jobs=1, native_kernels=False, speculation=False)
    request = {"prompt": [5, 6, 7], "max_tokens": 500, "ignore_eos": True, "seed": 7}
    request |= {"temperature": 0.8, "frequency_penalty": 0.3, "tenant": "acme"}
    whole = client.generate(**request).result(timeout=120)
    job = client.generate(**request, priority=9)
    await_tokens(job, 1)
    client.generate(prompt=[8], max_tokens=2).result(timeout=60)
    job.result(timeout=120)
    sound(redis, job.id, whole.token_ids)
    until(lambda: fleet.status().workers[0].counters["num_preemptions"] == 1)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"device": "cuda:99"}, "device: "),
        ({"dtype": "int3"}, "dtype: "),
        ({"dtype": "int3", "command": CELERY}, "dtype: "),
        ({"model": "/no/such/folder"}, "model: /no/such/folder is not a folder"),
        ({"max_context": 513}, "max_context: 513 is past the model's own 512"),
    ],
)
def test_a_wrong_setting_is_one_message_and_exit_code_78(fleet, tmp_path, setting, cause):
    worker = fleet.start(**{**REAL, "model": save_tiny("llama", tmp_path / "model"), **setting})
    assert worker.exit_code(120) == 78
    assert cause in worker.log.splitlines()[-1]
    assert "Traceback" not in worker.log


def test_a_takeover_goes_on_with_the_same_adapter_and_refuses_a_changed_one(
    fleet, client, redis, tmp_path
):
    model = save_tiny("llama", tmp_path / "model", max_position_embeddings=8192)
    for worker, seeds in {"first": (1, 2), "second": (1, 3)}.items():
        for name, seed in zip(("same", "changed"), seeds, strict=True):
            save_adapter(skeleton(model), tmp_path / worker / name, seed=seed)
    own = {**REAL, "model": model, "model_name": "m", "native_kernels": False, "threads": 1}
    first = fleet.worker(**own, adapter_dir=tmp_path / "first")
    request = {"prompt": [5, 6], "ignore_eos": True, "seed": 1, "max_tokens": 8000}
    jobs = [client.generate(model=f"m:{name}", **request) for name in ("same", "changed")]
    for job in jobs:
        await_tokens(job, 5)
    first.kill()
    fleet.worker(**own, adapter_dir=tmp_path / "second")
    with pytest.raises(ModelChanged, match="'changed'"):
        jobs[1].result(60)
    next(e for e in jobs[0].events(timeout=60) if e.type == "chunk" and getattr(e, "attempt", 0))
    jobs[0].cancel()
    ids = jobs[0].result(60).token_ids
    whole = client.generate(adapter="same", **request | {"max_tokens": len(ids)}).result(120)
    sound(redis, jobs[0].id, whole.token_ids)
    assert re.search(r"same +lmworker +1 +1", fleet.command("status").stdout)
