"""A backend's own Celery settings either work, or fail in the caller with their cause."""

import base64
import json
import zlib

import kombu
import pytest
from celery import chord, group

import lmworker
from lmworker.journal.layout import Layout
from lmworker.journal.message import compose
from lmworker.signatures import Signatures
from tests.support.checker import sound
from tests.support.waiting import until

TEN_STEPS = {"priority_steps": list(range(10))}
LAYOUTS = [TEN_STEPS, {"sep": ":"}, {"sep": "--", **TEN_STEPS}, {"priority_steps": [0, 5]}]


def app_with(fleet, **settings):
    app = fleet.celery()
    app.conf.update(settings)
    return app


def send(app, text="ok", queue="lmworker", **options):
    return app.send_task("lmworker.generate", (), {"prompt": f"say:{text}"}, queue=queue, **options)


def received(app, queue):
    """The next message that one of the app's own workers would get from a queue."""
    with app.connection() as connection:
        channel = connection.default_channel
        return until(lambda: channel.basic_get(queue, no_ack=True), 10, f"a message on {queue}")


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_a_task_runs_at_every_priority(served, options):
    app = app_with(served, broker_transport_options=options)
    jobs = [send(app, priority, priority=priority) for priority in range(10)]
    text = app.send_task("lmworker.tokenize", (), {"text": "a"}, queue="lmworker.text", priority=5)
    assert [job.get(timeout=10)["text"] for job in jobs] == list("0123456789")
    assert text.get(timeout=10)["token_ids"] == [97]


@pytest.mark.parametrize("options", [{}, *LAYOUTS, {"priority_steps": [2, 4]}], ids=str)
def test_a_layout_names_the_lists_as_kombu_does(served, options):
    with app_with(served, broker_transport_options=options).connection() as connection:
        expected = [connection.default_channel._q_for_pri("q", n) for n in range(10)]
    assert [Layout.from_options(options).list_for("q", n) for n in range(10)] == expected


def test_a_separator_is_found_though_the_queue_is_bound_to_another_exchange(served):
    queues = [kombu.Queue("lmworker", kombu.Exchange("mine"), "models")]
    app = app_with(served, broker_transport_options={"sep": "|"}, task_queues=queues)
    assert send(app, priority=6).get(timeout=10)["text"] == "ok"


def test_a_job_from_a_topic_exchange_runs_and_holds_up_no_other(served):
    queues = [kombu.Queue("lmworker", kombu.Exchange("topics", "topic"), "models.llm")]
    # No other test has this separator: a connection that kombu reuses declares a queue only once.
    topical = app_with(served, broker_transport_options={"sep": "="}, task_queues=queues)
    plain = app_with(served, broker_transport_options={"sep": "="})
    jobs = [send(app, priority=6) for app in (topical, plain)]
    assert [job.get(timeout=10)["text"] for job in jobs] == ["ok", "ok"]


def test_adopted_jobs_keep_their_class_and_order_and_can_be_cancelled(served):
    app = app_with(served, broker_transport_options={"sep": ":", **TEN_STEPS})
    sent = [send(app, queue="idle", priority=priority) for priority in (7, 1, 7)]
    assert served.client(queue="idle").cancel_all() == 3

    def ids(name):
        return [json.loads(text)["headers"]["id"] for text in served.redis.lrange(name, 0, -1)]

    assert (ids("idle"), ids("idle\x06\x166")) == ([sent[1].id], [sent[2].id, sent[0].id])


def test_queues_whose_names_only_look_like_stray_lists_are_left_alone(served):
    others = ["lmworker:5", "lmworker-2", "big-lmworker"]
    for name in others:
        send(served.celery(), queue=name)
    not_a_list = "lmworker:4"
    served.redis.set(not_a_list, "")
    app = app_with(served, broker_transport_options={"sep": ":"})
    for _ in range(2):  # so that a whole sweep has passed
        assert send(app, priority=6).get(timeout=10)["text"] == "ok"
    assert [served.redis.llen(name) for name in others] == [1, 1, 1]
    served.redis.delete(*others, not_a_list)


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_the_next_task_of_a_workflow_reaches_the_apps_own_workers(served, options):
    app = app_with(served, broker_transport_options=options, task_default_queue="own")
    lm = Signatures(app)
    store = app.signature("mine.store", priority=4)
    lm.route(lm.tokenize(text="say:ok") | lm.generate(priority=7) | store).delay()
    message = received(app, "own")
    assert (message.decode()[0][0]["text"], message.properties["priority"]) == ("ok", 4)
    assert not served.redis.exists("_kombu.binding.own")


def test_a_stock_clients_callback_reaches_workers_that_have_their_own_separator(served):
    app = app_with(served, broker_transport_options={"sep": ":"})
    with app.connection() as connection:
        channel = connection.default_channel
        app.amqp.queues["stock"](channel).declare()  # as the app's worker does
        send(app, link=app.signature("mine.store", queue="stock", priority=4))
        assert received(app, "stock").headers["task"] == "mine.store"
        assert channel.get_table("stock") == [("stock", "", "stock")]


def test_remote_control_answers_an_app_with_its_own_separator(served):
    app = app_with(served, broker_transport_options={"sep": ":"})
    assert app.control.ping(limit=1, timeout=10) == [{"w0@test": {"ok": "pong"}}]


@pytest.mark.parametrize("method", ["gzip", "bzip2", "lzma"])
def test_a_compressed_job_runs(served, method):
    app = app_with(served, task_compression=method)
    assert send(app).get(timeout=10)["text"] == "ok"


@pytest.mark.parametrize(
    ("method", "body", "complaint"),
    [
        ("application/zstd", b"", "only gzip, bzip2 and lzma"),
        ("application/x-gzip", b"rubbish", "not valid application/x-gzip"),
        ("application/x-bz2", b"rubbish", "not valid application/x-bz2"),
        ("application/x-lzma", b"rubbish" * 9, "not valid application/x-lzma"),
        ("application/x-gzip", None, "max_request_bytes"),
    ],
)
def test_a_body_that_cannot_be_expanded_fails_with_the_cause(served, method, body, complaint):
    if body is None:
        body = zlib.compress(bytes(100 * 2**20), 1)
    job_id = kombu.uuid()
    headers = {"compression": method}
    message = json.loads(compose("lmworker.generate", job_id, "lmworker", {}, headers))
    message["body"] = base64.b64encode(body).decode()
    served.redis.lpush("lmworker", json.dumps(message))
    with pytest.raises(lmworker.Error, match=complaint):
        served.client().job(job_id, wait=10).result(timeout=10)


def test_signatures_run_as_json_whatever_the_apps_serializer_and_compression(served):
    kombu.compression.register(bytes, bytes, "application/x-unknown-to-workers")
    settings = {"task_serializer": "pickle", "task_compression": "application/x-unknown-to-workers"}
    lm = Signatures(app_with(served, **settings))
    chained = lm.tokenize(text="say:ok") | lm.generate()
    assert chained.delay().get(timeout=10)["text"] == "ok"
    answers = group(lm.generate(prompt=f"say:{n}") for n in range(2)).delay().get(timeout=10)
    assert [answer["text"] for answer in answers] == ["0", "1"]


def workflows(lm, own):
    """Each way in which a task can follow one of ours."""
    job = {"prompt": "say:ok"}
    linked = lm.generate(**job)
    linked.link(own())
    return [lm.generate(**job) | own(), chord([lm.generate(**job)], own()), linked]


def test_an_app_that_accepts_only_pickle_is_sent_pickle(served):
    settings = {"task_serializer": "pickle", "accept_content": ["pickle"]}
    app = app_with(served, **settings, result_accept_content=["json"], task_default_queue="jar")
    lm = Signatures(app)
    for work in workflows(lm, lambda: app.signature("mine.store")):
        lm.route(work).delay()
        assert received(app, "jar").content_type == "application/x-python-serialize"


def test_a_task_that_the_app_would_not_accept_from_a_worker_is_refused(served):
    app = app_with(served, accept_content=["msgpack"], result_accept_content=["json"])
    lm = Signatures(app)
    for work in workflows(lm, lambda: app.signature("mine.store")):
        with pytest.raises(lmworker.ConfigError, match=r"accept_content: .*mine\.store"):
            lm.route(work)
    ours_last = lm.route(app.signature("mine.ask") | lm.generate())
    assert ours_last.tasks[0].options["queue"] == "celery"


def test_an_app_that_could_not_decode_the_results_is_told_and_its_jobs_run(served):
    app = app_with(served, result_serializer="pickle", accept_content=["pickle", "json"])
    with pytest.warns(UserWarning, match="result_serializer: .*JSON"):
        lm = Signatures(app)
    sent = lm.generate(prompt="say:ok").delay()
    assert served.client().job(sent.id, wait=10).result(timeout=10).text == "ok"


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_protocol_1_fails_in_the_caller(served, serializer):
    app = app_with(served, task_protocol=1, task_serializer=serializer)
    with pytest.raises(lmworker.ConfigError, match="task_protocol"):
        Signatures(app)
    sent = send(app)
    with pytest.raises(lmworker.InvalidRequest, match="task_protocol"):
        sent.get(timeout=10)
    sound(served.redis, sent.id)


@pytest.mark.parametrize(
    ("broker", "results", "queue", "priority"),
    [("a:", "a:", "lmworker", 0), ("b", "b", "lmworker.text", 0), ("c:", "c:", "lmworker", 6)],
)
def test_a_global_keyprefix_fails_in_the_caller(served, broker, results, queue, priority):
    app = app_with(
        served,
        broker_transport_options={"global_keyprefix": broker},
        result_backend_transport_options={"global_keyprefix": results},
    )
    sent = send(app, queue=queue, priority=priority)
    with pytest.raises(lmworker.InvalidRequest, match=f"global_keyprefix: .* {broker}{queue},"):
        sent.get(timeout=10)


def test_lists_of_other_deployments_and_their_results_are_never_touched(served):
    theirs = send(app_with(served, broker_transport_options={"global_keyprefix": "theirs:"}))
    served.redis.lpush("backup:lmworker", served.redis.lindex("theirs:lmworker", 0))
    prefix = {"global_keyprefix": "nobodys:"}
    unserved = app_with(
        served, broker_transport_options=prefix, result_backend_transport_options=prefix
    )
    for _ in range(2):  # so that a whole sweep has passed
        with pytest.raises(lmworker.InvalidRequest):
            send(unserved).get(timeout=10)
    assert [served.redis.llen(f"{name}:lmworker") for name in ("theirs", "backup")] == [1, 1]
    assert theirs.state == "PENDING"
