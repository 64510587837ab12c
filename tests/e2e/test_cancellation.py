import pytest
from celery.exceptions import TaskRevokedError

from tests.support.checker import sound
from tests.support.fleet import await_tokens
from tests.support.scripted import tokens_for
from tests.support.waiting import until

LONG = {"prompt": "x", "seed": 1, "max_tokens": 50_000}


def by_stamp(**options):
    return lambda app, job: app.control.revoke_by_stamped_headers({"tab": job.id}, **options)


WAYS = {
    "job.cancel": lambda app, job: job.cancel(),
    "revoke": lambda app, job: app.control.revoke(job.id),
    "revoke with terminate": lambda app, job: app.control.revoke(job.id, terminate=True),
    "revoke with SIGKILL": lambda app, job: app.control.terminate(job.id, signal="SIGKILL"),
    "stamp": by_stamp(),
    "stamp with terminate": by_stamp(terminate=True),
}


def send_stamped(app, **kwargs):
    signature = app.signature("lmworker.generate", kwargs=kwargs, queue="lmworker")
    return signature.stamp(tab=signature.freeze().id).apply_async()


@pytest.mark.parametrize("way", WAYS)
def test_a_running_job_stops_and_its_neighbour_and_the_model_stay(served, way):
    app, client = served.celery(), served.client()
    sent, neighbour = send_stamped(app, **LONG), send_stamped(app, **LONG)
    job = client.job(sent.id, wait=10)
    await_tokens(job, 5)
    WAYS[way](app, job)
    result = job.result(timeout=10)
    assert result.finish_reason == "cancelled"
    assert result.token_ids == sound(served.redis, job.id, tokens_for(1, 50_000)).token_ids
    with pytest.raises(TaskRevokedError):
        sent.get(timeout=10)
    assert client.job(neighbour.id).cancel()
    until(lambda: not served.redis.exists("lmworker:queue:lmworker:taken"))
    assert sent.state == "REVOKED"
    assert served.workers[0].log.count("loading") == 1


def test_a_queued_job_that_is_revoked_ends_at_once_and_never_runs(fleet, client, redis):
    fleet.worker(max_jobs=1)
    app, blocker = fleet.celery(), client.generate(**LONG)
    await_tokens(blocker, 1)
    by_id, stamped, ours = (
        send_stamped(app, **LONG),
        send_stamped(app, **LONG),
        client.generate(**LONG),
    )
    app.control.revoke([by_id.id, ours.id])
    by_stamp()(app, stamped)
    for job_id in (by_id.id, stamped.id, ours.id):
        assert client.job(job_id, wait=10).result(timeout=10).finish_reason == "cancelled"
    assert blocker.cancel()
    assert client.generate(prompt="say:next").result(timeout=10).text == "next"
    for job_id in (by_id.id, stamped.id, ours.id):
        assert sound(redis, job_id).types == ["done"]


def test_cancel_holds_with_no_worker_up(fleet, client, redis):
    job = client.generate(**LONG, metadata="kept")
    assert job.cancel()
    assert not job.cancel()
    assert (job.result(timeout=0).finish_reason, job.result().metadata) == ("cancelled", "kept")
    fleet.worker()
    client.generate(prompt="say:next").result(timeout=10)
    assert sound(redis, job.id).types == ["done"]


def test_a_revoke_that_a_worker_has_heard_outlives_it(fleet, client, redis):
    worker, app = fleet.worker(), fleet.celery()
    assert app.control.revoke("first", reply=True, limit=1, timeout=10)
    app.control.revoke_by_stamped_headers({"tab": "closed"})
    until(lambda: redis.keys("lmworker:revoked:*"))
    worker.kill()
    app.send_task("lmworker.generate", kwargs=LONG, queue="lmworker", task_id="first")
    second = (
        app.signature("lmworker.generate", kwargs=LONG, queue="lmworker")
        .stamp(tab="closed")
        .delay()
    )
    fleet.worker()
    for job_id in ("first", second.id):
        assert client.job(job_id, wait=10).result(timeout=10).finish_reason == "cancelled"
        assert sound(redis, job_id).types == ["done"]


def test_cancel_all_ends_waiting_and_running_jobs_of_its_queue_only(fleet, client):
    fleet.worker(max_jobs=1)
    jobs = [client.generate(**LONG, priority=priority) for priority in (0, 0, 9)]
    await_tokens(jobs[0], 1)
    stock = fleet.celery().send_task("lmworker.generate", kwargs=LONG, queue="lmworker")
    elsewhere = fleet.client(queue="other").generate(**LONG)
    assert client.cancel_all() == 4
    for job in (*jobs, client.job(stock.id)):
        assert job.result(timeout=10).finish_reason == "cancelled"
    assert elsewhere.status() == "queued"
