"""Names, their splits and the jobs that follow them, on the journal's own scripts."""

import random

import pytest

from lmworker import Conflict, InvalidRequest, NotFound, Unavailable
from lmworker.journal import names, worker_registry
from lmworker.journal.queue import Queue
from lmworker.protocol.demand import Demand, Pace
from lmworker.protocol.names import Target
from lmworker.protocol.reports import WorkerReport
from lmworker.settings import ClientSettings
from tests.support.simulation import SimulatedWorker

JOB = {"prompt": "x", "max_tokens": 1}
PREFIX = "lmworker"


@pytest.fixture
def announce(run):
    def report(queue, name="chat", pace=None):
        facts = {"state": "ready", "device": "cpu", "uptime_seconds": 1, "model": f"of-{queue}"}
        own = WorkerReport(name=queue, queue=queue, model_name=name, **facts)
        run(worker_registry.report(queue, own, 600, pace))

    return report


@pytest.fixture
def send(client):
    def some(count, **fields):
        return [client.generate(model="chat", **JOB | fields).id for _ in range(count)]

    return some


def test_the_first_worker_decides_a_name_which_outlives_it(run, announce, client):
    with pytest.raises(Unavailable, match="no worker"):
        client.generate(model="chat", **JOB)
    announce("old")
    announce("new")
    run(worker_registry.sign_off("old", "old"))
    fleet = run(worker_registry.fleet_status("lmworker"))
    assert fleet.listed("lmworker") == {"chat": "old"}
    assert "lmworker models point chat new" in fleet.warnings()[0]
    assert client.generate(model="chat", **JOB).status() == "queued"
    assert run(Queue("old").depth()) == 1
    with pytest.raises(NotFound, match="there is chat"):
        client.generate(model="chta", **JOB)
    run(names.remove(PREFIX, "chat"))
    announce("new")
    assert run(worker_registry.workers()).listed("lmworker") == {"of-new": "new"}


def test_a_model_is_a_name_a_workers_model_or_a_queue_with_any_adapter(run, announce, client):
    announce("q", "llama3:8b")
    for model, target in {
        "llama3:8b": Target("q", "llama3:8b"),
        "llama3:8b:sql": Target("q", "llama3:8b", "sql"),
        "of-q:sql": Target("q", None, "sql"),
        "q": Target("q"),
    }.items():
        assert run(worker_registry.find(ClientSettings(), model)) == target
    for fields in ({"model": "q:sql", "adapter": "other"}, {"model": "q:../x"}, {"model": 7}):
        with pytest.raises(InvalidRequest):
            client.generate(**JOB, **fields)


def test_waiting_jobs_follow_in_order_and_started_ones_stay(run, announce, send, client):
    announce("old")
    sent = send(5, max_tokens=3)
    direct = client.generate(model="old", **JOB).id
    old = SimulatedWorker(run, name="o", queue="old")
    old.fill()
    run(names.point(PREFIX, "chat", "new"))
    assert run(names.follow()) == 4
    assert client.job(sent[2]).position().ahead == 1
    assert client.generate(model="chat", job_id=sent[1], **JOB | {"max_tokens": 3}).id == sent[1]
    with pytest.raises(Conflict):
        client.generate(model="old", job_id=sent[1], **JOB | {"max_tokens": 3})
    assert old.drain() == [sent[0], direct]
    assert SimulatedWorker(run, name="n", queue="new").drain() == sent[1:]


def test_a_change_whose_command_was_killed_is_completed_by_any_worker(run, announce, send):
    announce("old")
    sent = send(3)
    run(names.point(PREFIX, "chat", "new"))
    assert SimulatedWorker(run, name="o", queue="old").take() is None
    sent += send(2)
    run(names.point(PREFIX, "chat", "third"))
    announce("elsewhere", None)
    assert SimulatedWorker(run, name="t", queue="third").drain() == sent


def test_a_rollback_ends_a_split_and_else_undoes_the_last_move(run):
    def after(change):
        run(change)
        return run(names.routes_of(PREFIX, ["chat"]))["chat"].shares

    run(names.point(PREFIX, "chat", "a"))
    with pytest.raises(Conflict):
        run(names.roll_back(PREFIX, "chat"))
    assert after(names.split(PREFIX, "chat", "b", 0.1)) == {"a": 0.9, "b": 0.1}
    assert after(names.split(PREFIX, "chat", "b", 0.5)) == {"a": 0.5, "b": 0.5}
    assert after(names.roll_back(PREFIX, "chat")) == {"a": 1}
    run(names.split(PREFIX, "chat", "b", 0.1))
    for _ in range(2):
        assert after(names.point(PREFIX, "chat", "b")) == {"b": 1}
    assert after(names.roll_back(PREFIX, "chat")) == {"a": 1}


def test_through_many_changes_each_job_runs_once_where_its_name_points(
    run, announce, client, redis
):
    rng = random.Random(0)
    announce("a")
    tenants = ["default"] * 12 + ["acme"]
    jobs = [
        client.generate(model="chat", job_id=f"j{n}", tenant=rng.choice(tenants), **JOB)
        for n in range(280)
    ]
    for share in (0.5, None, 0.25):
        run(names.split(PREFIX, "chat", "b", share) if share else names.roll_back(PREFIX, "chat"))
        run(names.follow())
        jobs.pop(rng.randrange(len(jobs))).cancel()
    depths = [run(Queue(queue).depth()) for queue in "ab"]
    ran = [SimulatedWorker(run, 64, queue, queue=queue).drain() for queue in "ab"]
    assert list(map(len, ran)) == depths
    assert sorted(ran[0] + ran[1]) == sorted(job.id for job in jobs)
    assert 0.18 < len(ran[1]) / len(jobs) < 0.32
    assert not redis.keys("*withdrawn*")


def test_workers_needed_counts_every_lane_with_no_worker_up(run, announce, send, client):
    def needed():
        queues = run(worker_registry.fleet_status("lmworker")).queues
        return next(each.workers_needed for each in queues if each.name == "q")

    announce("q", pace=Pace(capacity=4))
    run(worker_registry.sign_off("q", "q"))
    assert needed() == 0
    client.set_limits("acme", max_running=1)
    send(5, tenant="acme")
    send(4, tenant="other", priority=9)
    assert needed() == 3
    worker = SimulatedWorker(run, 4, queue="q")
    worker.step()
    assert needed() == 1  # the jobs have turned out to be quick
    worker.drain()
    assert needed() == 0


@pytest.mark.parametrize(
    ("demand", "workers"),
    [
        (Demand(17, 0, 0, False, 3), 2),
        (Demand(16, 320, 0, False, 3), 3),
        (Demand(0, 32, 0, False, 600), 2),
        (Demand(0, 80, 80, False, 3), 2),
        (Demand(0, 0, 0, True, None), 1),
    ],
)
def test_workers_hold_what_runs_and_start_the_rest_within_the_target(demand, workers):
    assert demand.workers_needed(Pace(capacity=16, low_priority_capacity=4)) == workers
