"""Jobs that bring workers down."""

import pytest

import lmworker
from tests.support.checker import sound
from tests.support.fleet import await_tokens
from tests.support.scripted import tokens_for
from tests.support.waiting import until


def test_a_killer_ends_as_worker_lost_and_its_neighbours_finish(fleet, client, redis):
    innocent = [client.generate(prompt="x", seed=seed, max_tokens=60) for seed in range(4)]
    killer = client.generate(prompt="!kill")
    fleet.start(lease=1)

    def all_ended():
        if not fleet.workers[-1].alive:
            fleet.start(lease=1)
        return all(job.status() in ("done", "failed") for job in (*innocent, killer))

    until(all_ended, 90)
    with pytest.raises(lmworker.WorkerLost, match="4 times, 2 of them while it ran alone"):
        killer.result()
    sound(redis, killer.id)
    for seed, job in enumerate(innocent):
        assert sound(redis, job.id, tokens_for(seed, 60)).types[-1] == "done"
    assert len(fleet.workers) == 5


@pytest.mark.parametrize(
    ("order", "logged"), [("!fatal", "device is lost"), ("!hang", "step_timeout")]
)
def test_after_an_engine_fault_the_worker_hands_back_its_jobs_and_exits(
    fleet, client, redis, order, logged
):
    worker = fleet.worker(step_timeout=1, lease=600)
    innocent = client.generate(prompt="x", seed=1, max_tokens=150)
    await_tokens(innocent, 3)
    culprit = client.generate(prompt=order)
    assert worker.exit_code() == 70
    assert logged in worker.log
    assert redis.llen("lmworker") == 2
    culprit.cancel()
    fleet.worker()
    innocent.result(timeout=20)
    sound(redis, innocent.id, tokens_for(1, 150))
    assert redis.hget(f"lmworker:job:{innocent.id}:record", "losses") == "1"


def test_a_suspect_goes_to_an_idle_worker_and_does_not_wait_for_a_busy_one(fleet, client, redis):
    fleet.worker()
    await_tokens(client.generate(prompt="x", max_tokens=50_000), 1)
    redis.hset("lmworker:job:suspect:record", "losses", 2)
    suspect = client.generate(prompt="x", seed=1, max_tokens=20, job_id="suspect")
    until(lambda: suspect.status() == "running")
    idle = fleet.worker()
    suspect.result(timeout=20)
    assert sound(redis, suspect.id, tokens_for(1, 20)).events[0]["worker"] == idle.name
