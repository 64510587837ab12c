"""A conversation goes back to the worker that has its prefix."""

import time

import pytest

from lmworker.protocol.prefixes import prefixes_of
from tests.support.simulation import SimulatedWorker

NEVER = 2**50


def turns(topic, count):
    said = [(role, f"{topic} {n}") for n in range(count) for role in ("user", "assistant")]
    return [{"role": role, "content": text} for role, text in said[:-1]]


def prompt(topic, count):
    return f"{topic} " * 200 * count


@pytest.fixture
def workers(run, redis):
    redis.zadd("lmworker:fleet:beats:lmworker", {"u": NEVER, "v": NEVER})
    return [SimulatedWorker(run, 8, name) for name in "uv"]


@pytest.fixture
def has_room(redis):
    """As if it went on looking, however slow this test is."""

    def say(worker):
        redis.zadd("lmworker:queue:lmworker:room", {worker.name: NEVER})
        redis.persist("lmworker:queue:lmworker:room")

    return say


@pytest.fixture
def ask(client):
    def send(topic, count, **fields):
        return client.generate(prompt=prompt(topic, count), **{"max_tokens": 1, **fields}).id

    return send


def make_home(worker, ask, redis, *topics, **fields):
    for topic in topics:
        redis.delete("lmworker:queue:lmworker:room")
        ask(topic, 1, **fields)
        worker.drain()
    redis.delete("lmworker:queue:lmworker:room")


def test_keys_link_turns_and_keep_tenants_and_adapters_apart():
    for field, build in (("messages", turns), ("prompt", prompt)):
        first = prefixes_of({field: build("cats", 2)}).own
        assert first in prefixes_of({field: build("cats", 3)}).earlier
        for other in ({"tenant": "b"}, {"adapter": "a"}, {field: build("dogs", 3)}):
            assert first not in prefixes_of({field: build("cats", 3), **other}).earlier


def test_a_job_is_left_to_its_home_but_not_for_long(workers, ask, redis, has_room):
    home, other = workers
    make_home(home, ask, redis, "cats")
    has_room(home)
    second = ask("cats", 2)
    assert (other.take(), home.take()) == (None, second)
    has_room(home)
    third = ask("cats", 3)
    assert other.take() is None
    time.sleep(0.21)
    assert other.take() == third


def test_a_home_that_is_full_or_overloaded_is_not_waited_for(workers, ask, redis, has_room, client):
    home, other = workers
    make_home(home, ask, redis, "cats", "dogs")
    job = ask("cats", 2)
    assert other.take() == job
    other.step()
    for _ in range(6):
        client.generate(prompt="x", max_tokens=99)
    home.fill()
    has_room(home)
    job = ask("dogs", 2)
    assert other.take() == job


def test_a_worker_picks_its_own_from_a_backlog_but_only_in_the_lane_whose_turn_it_is(
    workers, ask, redis
):
    home, other = workers
    make_home(home, ask, redis, "cats", "cows")
    make_home(other, ask, redis, "dogs")
    make_home(other, ask, redis, "owls", tenant="late")
    cats, cows, dogs = ask("cats", 2), ask("cows", 2), ask("dogs", 2)
    ask("owls", 2, tenant="late", priority=3)
    redis.hset(f"lmworker:job:{cows}:record", "passed", 0)  # it has been passed for too long
    assert other.take() == cats
    redis.hdel(f"lmworker:job:{cows}:record", "passed")
    assert [other.take(), other.take()] == [dogs, cows]


def test_one_worker_alone_stores_nothing_for_it(run, ask, redis):
    ask("cats", 1)
    SimulatedWorker(run).drain()
    assert not redis.keys("*prefix*")
