"""The journal and the generate task, on fakeredis and the scripted engine."""

import json
import threading
import time

import pytest

import lmworker
from lmworker.journal.claims import ClaimRequest, Claims, Write, WriteReply
from lmworker.journal.outages import Outages
from lmworker.journal.queue import Queue, Terms
from lmworker.settings import Settings
from lmworker.tasks.attempt import Attempt
from lmworker.tasks.jobs import JobRunner
from lmworker.tasks.metrics import WorkerMetrics
from lmworker.tasks.trials import NotHere
from lmworker.tasks.writer import Writer
from tests.support import scripted
from tests.support.checker import Journal, sound

SETTINGS = Settings(model="scripted")


@pytest.fixture
def claims():
    return Claims(SETTINGS, "worker", "scripted")


@pytest.fixture
def task(client, claims, monkeypatch):
    monkeypatch.setenv("SCRIPTED_STEP_SECONDS", "0")
    runtime = scripted.load(SETTINGS)
    writer = Writer(client._connection, claims, SETTINGS.chunk_interval)
    task = JobRunner(runtime, client._connection, claims, writer, Outages(), SETTINGS)
    threading.Thread(target=runtime.engine.run, args=[task.writer.on_step], daemon=True).start()
    threading.Thread(target=task.writer.run, args=[ended := threading.Event()], daemon=True).start()
    yield lambda job, owner="a": task.run(ClaimRequest(job.id, owner, "message"), None)
    runtime.engine.stop()
    ended.set()


def lapse(redis, job):
    redis.hset(f"lmworker:job:{job.id}:record", "lease", 0)


def test_a_job_runs_once_however_often_it_is_delivered(client, task, redis):
    job = client.generate(prompt="say:héllo", metadata={"user": [1]})
    result = task(job)
    assert (result.text, result.finish_reason, result.metadata) == ("héllo", "stop", {"user": [1]})
    assert result.token_ids == [*"héllo".encode(), scripted.END]
    written = sound(redis, job.id)
    assert task(job, owner="b") == job.result() == result
    assert Journal.read(redis, job.id) == written


def test_a_reply_that_is_read_late_does_not_count_as_a_recent_confirmation(
    client, run, claims, monkeypatch
):
    record = run(claims.claim(ClaimRequest(client.generate(prompt="a").id, "a", "message")))[1]
    attempt, now = Attempt(record, "a", (), WorkerMetrics(), Outages()), time.monotonic()
    write = attempt.next_write()
    [reply] = run(claims.write([write]))
    monkeypatch.setattr(time, "monotonic", lambda: now + 600)
    attempt.take_reply(write, reply)
    assert attempt.next_write().confirmed_at < record.now + 60_000


def test_a_full_redis_is_offered_each_ending_until_it_has_answered(client, run, claims):
    record = run(claims.claim(ClaimRequest(client.generate(prompt="a").id, "a", "message")))[1]
    attempt = Attempt(record, "a", (), WorkerMetrics(), Outages())
    full = WriteReply("full", 0, 0)
    attempt.take_reply(attempt.next_write(), full)
    assert attempt.next_write().is_renewal

    attempt.stop(lmworker.InvalidRequest("found while the job was prepared"))
    attempt.finish_preparing()
    unanswered = attempt.next_write()
    repeat = attempt.next_write()
    assert unanswered.ending.status == repeat.ending.status == "failed"
    attempt.take_reply(repeat, full)
    assert attempt.next_write().is_renewal


def test_the_same_id_is_the_same_job_or_a_conflict(client, redis):
    client.generate(prompt="a", job_id="order-1")
    assert client.generate(prompt="a", job_id="order-1").id == "order-1"
    with pytest.raises(lmworker.Conflict):
        client.generate(prompt="b", job_id="order-1")
    assert redis.llen("lmworker") == 1


@pytest.mark.parametrize("job_id", ["", "a:b", "a b", "a\n", "é", "a" * 129])
def test_an_id_cannot_reach_into_a_key(client, redis, job_id):
    with pytest.raises(lmworker.InvalidRequest, match="job_id"):
        client.generate(prompt="a", job_id=job_id)
    assert redis.keys() == []


def test_a_full_queue_refuses_a_job_until_there_is_room(connect):
    client = connect(max_queue_length=2)
    first = client.generate(prompt="a", priority=9)
    client.generate(prompt="b")
    with pytest.raises(lmworker.QueueFull, match="max_queue_length"):
        client.generate(prompt="c")
    first.cancel()
    assert client.generate(prompt="c").status() == "queued"


@pytest.mark.parametrize("index", [0, 150, 299])
def test_a_cancelled_job_leaves_a_backlog_from_any_position(client, run, index):
    jobs = [client.generate(prompt="a") for _ in range(300)]
    jobs.pop(index).cancel()
    queue = Queue("lmworker")
    assert run(queue.depth()) == 299
    terms = Terms(lease=1000, most_bytes=2**20, max_solo_losses=2, retention={})
    taken = [run(queue.take(f"w.{number}", terms)) for number in range(300)]
    assert taken.pop() is None
    assert [json.loads(each.text)["headers"]["id"] for each in taken] == [job.id for job in jobs]


def test_a_live_lease_puts_off_a_redelivery_and_drops_a_second_send(client, run, claims):
    job = client.generate(prompt="a")
    claimed = [
        ClaimRequest(job.id, "a", "first"),
        ClaimRequest(job.id, "b", "first"),
        ClaimRequest(job.id, "c", "second"),
    ]
    assert [run(claims.claim(each))[0] for each in claimed] == ["yours", "later", "drop"]


def test_a_lost_claim_can_write_nothing(client, run, claims, redis):
    job = client.generate(prompt="a")
    run(claims.claim(ClaimRequest(job.id, "old", "message")))
    lapse(redis, job)
    _, record = run(claims.claim(ClaimRequest(job.id, "new", "message")))
    assert record.attempt == 2
    assert run(claims.write([Write(job.id, "old", 0, ["{}"])])) == [("fenced", 0, 0)]
    run(claims.release(job.id, "old"))
    assert run(claims.write([Write(job.id, "new", 0, ["{}"])])) == [("ok", 1, 0)]


def test_a_write_whose_reply_was_lost_can_be_sent_again(client, run, claims, redis):
    job = client.generate(prompt="a")
    run(claims.claim(ClaimRequest(job.id, "a", "message")))
    run(claims.write([Write(job.id, "a", 0, ["1", "2"])]))
    assert run(claims.write([Write(job.id, "a", 0, ["1", "2", "3"])])) == [("ok", 3, 0)]
    assert Journal.read(redis, job.id).events == [1, 2, 3]


def test_a_released_job_can_be_claimed_at_once(client, run, claims):
    job = client.generate(prompt="a")
    run(claims.claim(ClaimRequest(job.id, "a", "message")))
    run(claims.release(job.id, "a"))
    verdict, record = run(claims.claim(ClaimRequest(job.id, "b", "message")))
    assert (verdict, record.attempt) == ("yours", 2)


def test_a_forgotten_job_leaves_no_key_and_never_runs(client, task, redis):
    job = client.generate(prompt="secret")
    job.forget()
    assert redis.keys() == ["lmworker:fleet:queues"]
    with pytest.raises(NotHere):
        task(job)


def test_readers_skip_types_and_keep_fields_from_a_later_release(client, run, claims):
    job = client.generate(prompt="a")
    run(claims.claim(ClaimRequest(job.id, "a", "message")))
    later = [{"type": "novel"}, {"type": "chunk", "text": "x", "token_ids": [1], "mood": "good"}]
    events = [json.dumps({"job_id": job.id, "seq": at, **e}) for at, e in enumerate(later, 1)]
    run(claims.write([Write(job.id, "a", 0, events)]))
    event = next(job.events(timeout=1))
    assert (event.seq, event.text, event.mood) == (2, "x", "good")


def test_a_record_from_a_later_release_is_refused_by_name(client, redis):
    job = client.generate(prompt="a")
    redis.hset(f"lmworker:job:{job.id}:record", "v", 99)
    with pytest.raises(lmworker.Unsupported, match="later release"):
        job.status()


def test_another_key_prefix_is_another_world(connect, redis):
    job = connect(key_prefix="blue").generate(prompt="a")
    assert redis.exists(f"blue:job:{job.id}:record")
    with pytest.raises(lmworker.NotFound):
        connect().job(job.id)


def test_the_same_id_on_another_queue_is_a_conflict(connect):
    connect().generate(prompt="a", job_id="order-1")
    with pytest.raises(lmworker.Conflict):
        connect(queue="larger").generate(prompt="a", job_id="order-1")


def test_an_answer_that_cannot_be_written_ends_its_own_job_only(client, task, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scripted.ByteRenderer, "decode", lambda self, ids: "\ud83d" * len(ids))
        with pytest.raises(lmworker.EngineError, match="cannot be written"):
            task(client.generate(prompt="x"))
    assert task(client.generate(prompt="say:ok")).text == "ok"


@pytest.mark.parametrize(
    "option", ["foo=1", "protocol=3", "socket_timeout=1", "ssl_cert_reqs=none"]
)
def test_a_url_option_that_would_break_the_link_is_refused(option):
    with pytest.raises(lmworker.ConfigError, match="options are only db, "):
        lmworker.Client(f"redis://localhost/0?{option}")


def test_a_reply_from_openai_can_be_sent_back_as_it_is(client, task):
    reply = {"role": "assistant", "content": "Hi", "refusal": None, "annotations": []}
    assert task(client.generate(messages=[reply], max_tokens=1)).prompt_tokens == 24
