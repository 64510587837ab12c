"""Starting, taking work, and stopping."""

import signal

import pytest

import lmworker
from tests.support.checker import KEYS_OF_NO_JOB, sound
from tests.support.fleet import await_tokens
from tests.support.scripted import tokens_for
from tests.support.waiting import free_port, until

LONG = {"prompt": "x", "seed": 1, "max_tokens": 50_000}


def test_a_slow_load_happens_once_and_no_job_is_taken_meanwhile(fleet, client, redis):
    job, worker = client.generate(prompt="say:ok"), fleet.start(load=6)
    until(lambda: "loading" in worker.log)
    with pytest.raises(TimeoutError):
        job.result(timeout=3)
    assert redis.llen("lmworker") == 1
    assert job.result(timeout=30).text == "ok"
    assert worker.log.count("loading") == 1


def test_an_unreachable_redis_is_one_message_and_no_load(fleet_on):
    worker = fleet_on(f"redis://:sesame@127.0.0.1:{free_port()}/0").start()
    assert worker.exit_code() == 69
    [line] = worker.log.splitlines()
    assert "cannot be reached" in line
    assert "sesame" not in line


def test_a_worker_takes_only_what_it_can_run_and_still_answers_text_tasks(fleet, client, redis):
    fleet.worker(max_jobs=2)
    jobs = [client.generate(**LONG) for _ in range(5)]
    await_tokens(jobs[1], 20)
    assert [job.status() for job in jobs] == ["running"] * 2 + ["queued"] * 3
    assert redis.llen("lmworker") == 3
    assert client.tokenize(text="a", timeout=10).token_ids == [97]


def test_priority_orders_the_waiting_jobs(fleet, client):
    jobs = {rank: client.generate(prompt="say:ab", priority=rank) for rank in (9, 3, 6, 0)}
    worker = fleet.worker(max_jobs=1)
    until(lambda: worker.log.count(": stop after") == 4)
    assert sorted(jobs, key=lambda rank: worker.log.index(jobs[rank].id)) == [0, 3, 6, 9]


def test_a_job_that_expires_unstarted_gets_its_last_event(fleet, client, redis):
    ours = client.generate(prompt="x", expires=0.01)
    stock = fleet.celery().send_task(
        "lmworker.generate", kwargs=LONG, queue="lmworker", expires=0.01
    )
    with pytest.raises(lmworker.Expired):
        ours.result(timeout=10)
    fleet.worker()
    with pytest.raises(lmworker.Expired):
        client.job(stock.id, wait=10).result(timeout=10)
    for job_id in (ours.id, stock.id):
        assert sound(redis, job_id).types == ["error"]


def test_sigterm_finishes_short_jobs_and_hands_long_ones_over(fleet, client, redis):
    leaving = fleet.worker(grace=2, lease=600)
    short, long = (client.generate(prompt="x", seed=1, max_tokens=count) for count in (60, 400))
    cancelled = client.generate(**LONG)
    await_tokens(cancelled, 3)
    leaving.signal(signal.SIGTERM)
    until(lambda: "Stopping" in leaving.log)
    late = client.generate(prompt="say:ok")
    fleet.celery().control.revoke(cancelled.id)
    assert leaving.exit_code() == 0
    assert (short.status(), cancelled.status(), late.status()) == ("done", "cancelled", "queued")
    fleet.worker()
    long.result(timeout=20)
    assert sound(redis, long.id, tokens_for(1, 400)).types.count("resume") == 1
    assert redis.hget(f"lmworker:job:{long.id}:record", "losses") is None


def test_a_second_signal_skips_the_grace_period(fleet, client, redis):
    worker = fleet.worker(grace=600)
    await_tokens(client.generate(**LONG), 3)
    worker.signal(signal.SIGINT)
    until(lambda: "Stopping" in worker.log)
    worker.signal(signal.SIGINT)
    assert worker.exit_code() == 0
    assert redis.llen("lmworker") == 1


def test_a_remote_shutdown_drains_too(fleet, client, redis):
    worker = fleet.worker(grace=0)
    await_tokens(client.generate(**LONG), 3)
    fleet.celery().control.shutdown()
    assert worker.exit_code() == 0
    assert redis.llen("lmworker") == 1


def test_cancel_consumer_pauses_a_worker_and_add_consumer_resumes_it(fleet, client):
    fleet.worker()
    control, replied = fleet.celery().control, {"reply": True, "limit": 1, "timeout": 10}
    assert control.cancel_consumer("lmworker", **replied)
    job = client.generate(prompt="say:ok")
    with pytest.raises(TimeoutError):
        job.result(timeout=1)
    assert "ok" in control.add_consumer("lmworker", **replied)[0]["w0@test"]
    assert job.result(timeout=10).text == "ok"
    queues = control.inspect(limit=1).active_queues()["w0@test"]
    assert {queue["name"] for queue in queues} == {"lmworker", "lmworker.text"}


def test_every_key_of_a_job_expires_and_none_before_its_end(fleet, client, redis):
    job = client.generate(prompt="x", seed=1, max_tokens=200, retention=1)
    fleet.worker()
    await_tokens(job, 5)
    keys = redis.keys(f"*{job.id}*")
    assert len(keys) == 3
    assert all(redis.ttl(key) > 3600 for key in keys)
    assert job.result(timeout=20).token_ids == tokens_for(1, 200)
    until(lambda: all(key.startswith(KEYS_OF_NO_JOB) for key in redis.keys("*")), 10)


def test_under_load_tokens_share_chunks(fleet, client, redis):
    jobs = [client.generate(prompt="x", seed=1, max_tokens=300) for _ in range(32)]
    fleet.worker(max_jobs=32, step=0.002)
    jobs[-1].result(timeout=30)
    assert sound(redis, jobs[-1].id, tokens_for(1, 300)).types.count("chunk") < 100


def test_a_malformed_control_message_leaves_the_worker_listening(fleet, client):
    worker, control = fleet.worker(), fleet.celery().control
    control.broadcast("ping", reply=False, pattern="(", matcher="pcre")
    until(lambda: "Control command error" in worker.log)
    until(lambda: control.ping(timeout=0.5))
    assert client.generate(prompt="say:ok").result(timeout=10).text == "ok"
    assert worker.alive
