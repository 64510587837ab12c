"""Webhooks, sent to receivers that these tests start on loopback."""

import json

import openai
import pytest
from celery import Celery

from lmworker import ConfigError, EngineError, InvalidRequest
from lmworker.protocol.webhooks import is_allowed, is_url
from lmworker.settings import Settings
from lmworker.signatures import Signatures
from lmworker.tasks.webhooks import next_wait
from lmworker.testing import ScriptedWorker
from tests.support.receiver import SECRET, WEBHOOKS, Receiver
from tests.support.sdks import http_client
from tests.support.waiting import until


def test_each_ending_of_a_job_is_announced_once_and_signed(api, scripted, served, receiver):
    client = scripted.client()
    scripted.reply(error=EngineError("it broke"), when="fail")
    served.client.set_limits("held", max_running=0)
    url = f"{receiver.url}/hook?to=a%2Fb"
    done, failed = (client.generate(prompt=prompt, webhook_url=url) for prompt in ("Hi", "fail"))
    cancelled = client.generate(prompt="Hi", tenant="held", webhook_url=url)
    cancelled.cancel()

    calls = receiver.await_calls(3)
    assert {call.subject: (call.event["type"], call.event["data"]) for call in calls} == {
        done.id: ("job.completed", {"id": done.id, "tenant": "default", "finish_reason": "stop"}),
        failed.id: ("job.failed", {"id": failed.id, "tenant": "default", "code": "engine_error"}),
        cancelled.id: (
            "job.cancelled",
            {"id": cancelled.id, "tenant": "held", "finish_reason": "cancelled"},
        ),
    }
    for call in calls:
        assert (call.path, call.headers["webhook-id"]) == ("/hook?to=a%2Fb", call.event["id"])
        api.webhooks.verify_signature(call.body, call.headers, secret=SECRET)
        with pytest.raises(openai.InvalidWebhookSignatureError):
            api.webhooks.verify_signature(call.body + b" ", call.headers, secret=SECRET)
    until(lambda: not served.redis.keys("lmworker:webhook*"))
    assert len(calls) == 3


def test_a_response_is_announced_in_openais_types(api, scripted, receiver):
    for count, (limit, kind) in enumerate([(99, "completed"), (1, "incomplete")], 1):
        asked = {
            "background": True,
            "max_output_tokens": limit,
            "extra_body": {"webhook_url": receiver.url},
        }
        response = api.responses.create(model="scripted", input="Hi", **asked)
        call = receiver.await_calls(count)[-1]
        event = api.webhooks.unwrap(call.body, call.headers, secret=SECRET)
        assert (event.type, event.data.id) == (f"response.{kind}", response.id)
        assert api.responses.retrieve(event.data.id).status == kind


def test_a_stock_clients_job_is_announced_however_it_ends(scripted, served, receiver):
    def send(job_id, **kwargs):
        kwargs = {"prompt": "Hi", "webhook_url": receiver.url, **kwargs}
        app.send_task("lmworker.generate", kwargs=kwargs, task_id=job_id, queue="lmworker")

    with Celery(broker=served.server.url, set_as_current=False) as app:
        served.client._connection.run(served.client._jobs.cancel("early", even_unseen=True))
        send("plain"), send("theirs", tenant="acme"), send("wrong", top_p=7), send("early")
        lm = Signatures(app)
        (
            lm.detokenize(token_ids=[10**6])
            | lm.generate(job_id="chained", webhook_url=receiver.url)
        ).delay()
    assert {call.subject: call.event["type"] for call in receiver.await_calls(5)} == {
        **dict.fromkeys(["plain", "theirs"], "job.completed"),
        **dict.fromkeys(["wrong", "chained"], "job.failed"),
        "early": "job.cancelled",
    }


def test_a_failed_attempt_is_soon_repeated_with_the_same_id(scripted, receiver):
    receiver.answer = lambda call: 500 if len(receiver.calls) == 1 else 200
    client = scripted.client()
    client.generate(prompt="Hi", webhook_url=receiver.url)
    [pending] = until(lambda: [each for each in client.webhooks() if each.last_error])
    assert (pending.status, pending.attempts, pending.last_error) == ("pending", 1, "HTTP 500")
    first, second = receiver.await_calls(2, seconds=10)
    assert (first.body, first.headers["webhook-id"]) == (second.body, second.headers["webhook-id"])
    until(lambda: not client.webhooks())


def test_the_waits_grow_to_an_hour_and_end_after_a_day():
    waits = []
    while (wait := next_wait(len(waits) + 1, sum(waits))) is not None:
        waits.append(wait)
    assert waits[0] <= 2
    assert waits[:8] == sorted(waits[:8])
    assert max(waits) <= 3600
    assert 86400 <= sum(waits) <= 90000


def test_what_is_given_up_is_listed_and_can_be_sent_again(scripted, served, receiver):
    receiver.answer = lambda call: 500
    with http_client(base_url=served.gateway.url, headers={"x-api-key": "key"}) as http:
        job = http.post("/v1/jobs", json={"prompt": "Hi", "webhook_url": receiver.url}).json()
        [key] = until(lambda: served.redis.keys("lmworker:webhook:*"))
        served.redis.hincrby(key, "since", -86400_000)
        [listed] = until(lambda: http.get("/v1/webhooks?status=given_up").json()["data"])
        assert (listed["subject"], listed["type"], listed["url"]) == (
            job["id"],
            "job.completed",
            receiver.url,
        )
        assert http.get("/v1/webhooks", headers={"x-api-key": "other"}).json()["data"] == []
    assert json.loads(served.fleet.command("webhooks", "--json").stdout) == {"webhooks": [listed]}

    receiver.answer = lambda call: 200
    assert served.fleet.command("webhooks", "retry", listed["id"]).stdout == "Retrying 1.\n"
    until(lambda: not served.client.webhooks())
    assert {call.headers["webhook-id"] for call in receiver.calls} == {listed["id"]}


def test_a_receiver_that_is_gone_is_given_up_at_once(scripted, receiver):
    receiver.answer = lambda call: 410
    scripted.client().generate(prompt="Hi", webhook_url=receiver.url)
    [webhook] = until(lambda: scripted.client().webhooks(status="given_up"))
    assert (webhook.attempts, webhook.last_error) == (1, "HTTP 410")


def test_a_slow_receiver_holds_up_neither_jobs_nor_other_receivers(scripted, receiver):
    client = scripted.client()
    with Receiver() as slow:
        slow.answer = lambda call: 200 if call.path == "/other-tenant" else slow.hang(call)
        for job in [
            client.generate(prompt="Hi", max_tokens=1, webhook_url=slow.url) for _ in range(80)
        ]:
            job.result(30)
        slow.await_calls(64)
        client.generate(prompt="Hi", webhook_url=receiver.url)
        client.generate(prompt="Hi", tenant="acme", webhook_url=f"{slow.url}/other-tenant")
        receiver.await_calls(1)
        assert slow.await_calls(65)[64].path == "/other-tenant"
        assert not any(each.last_error for each in client.webhooks()), "none has timed out yet"


def test_a_redirect_is_not_followed(scripted, receiver):
    with Receiver(lambda call: (307, {"Location": receiver.url})) as redirecting:
        client = scripted.client()
        client.generate(prompt="Hi", webhook_url=redirecting.url)
        [webhook] = until(lambda: [each for each in client.webhooks() if each.last_error])
    assert ("redirects are not followed" in webhook.last_error, receiver.calls) == (True, [])


@pytest.mark.parametrize("allows_another_port", [False, True])
def test_a_host_that_is_not_listed_is_refused_and_never_called(
    api, served, receiver, allows_another_port
):
    served.redis.flushall()
    with Receiver() as listed:
        hosts = {**WEBHOOKS, "webhook_hosts": listed.url.removeprefix("http://")}
        with ScriptedWorker(
            redis_url=served.server.url, **hosts if allows_another_port else {}
        ) as worker:
            with pytest.raises(InvalidRequest, match="webhook_hosts"):
                served.client.generate(prompt="Hi", webhook_url=receiver.url).result(30)
            until(lambda: api.models.list().data)

            def is_refused_at_once():
                try:
                    api.responses.create(
                        model="scripted",
                        input="Hi",
                        background=True,
                        extra_body={"webhook_url": receiver.url},
                    )
                except openai.BadRequestError as error:
                    return error.param == "webhook_url"

            until(is_refused_at_once)  # the gateway remembers the last test's worker for a second
            assert worker.requests == []
    assert (served.client.webhooks(), receiver.calls) == ([], [])


@pytest.mark.parametrize(
    ("url", "is_called"),
    [
        ("https://hooks.example/a?b#c", True),
        ("http://HOOKS.example:8080", True),
        ("https://a.b.app.example/", True),
        ("https://only.example/", True),
        ("http://only.example/", False),
        ("https://app.example/", False),
        ("https://evilapp.example/", False),
        ("https://hooks.example.evil.example/", False),
        ("https://hooks.example@evil.example/", False),
        ("https://evil.example\\@hooks.example/", False),
        ("https://evil.example#.app.example/", False),
        ("https://evil.example?.app.example/", False),
        ("https://hooks.example/a\r\nHost: b", False),
        ("https://hooks.example/\n", False),
        ("https://hooks.example:99999/", False),
        ("ftp://hooks.example/", False),
    ],
)
def test_a_urls_host_is_matched_whole(url, is_called):
    """This only compares texts."""
    hosts = Settings.alone(
        {**WEBHOOKS, "webhook_hosts": "Hooks.example, *.app.example,only.example:443"}
    )
    assert (is_url(url) and is_allowed(url, hosts.webhook_hosts)) is is_called


@pytest.mark.parametrize(
    "wrong",
    [
        {"webhook_secret": ""},
        {"webhook_secret": "hunter2hunter2hunter2hunter2"},
        {"webhook_secret": "whsec_c2hvcnQ="},
        {"webhook_hosts": "https://hooks.example"},
        {"webhook_hosts": "*"},
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is_shown(wrong):
    with pytest.raises(ConfigError) as raised:
        Settings.alone(WEBHOOKS | wrong)
    assert [raised.value.field] == list(wrong)
    assert "hunter2" not in str(raised.value)


def test_a_webhook_outlives_the_worker_that_is_sending_it(api, fleet, receiver):
    other_secret = "whsec_" + "A" * 32
    receiver.answer = lambda call: receiver.hang(call) if len(receiver.calls) == 1 else 200
    worker = fleet.worker(**WEBHOOKS)
    fleet.client().generate(prompt="x", max_tokens=1, webhook_url=receiver.url)
    receiver.await_calls(1)
    worker.kill()
    fleet.start(**WEBHOOKS | {"webhook_secret": f"{other_secret},{SECRET}"})
    first, second = receiver.await_calls(2)
    assert first.body == second.body
    for secret in (other_secret, SECRET):
        api.webhooks.verify_signature(second.body, second.headers, secret=secret)


def test_a_job_that_expires_is_announced_though_nobody_looks_at_it(scripted, served, receiver):
    served.client.set_limits("held", max_running=0)
    job = served.client.generate(prompt="Hi", tenant="held", expires=0.3, webhook_url=receiver.url)
    [call] = receiver.await_calls(1, 10)
    assert call.event["data"] == {"id": job.id, "tenant": "held", "code": "expired"}
    until(lambda: not served.redis.keys("lmworker:webhook*"))


def test_many_hanging_receivers_leave_room_for_another(served, receiver):
    served.redis.flushall()
    with Receiver() as slow:
        slow.answer = slow.hang
        for number in range(24 * 24):
            tenant = f"t{number % 24}"
            served.client.generate(prompt="Hi", tenant=tenant, webhook_url=slow.url).cancel()
        with ScriptedWorker(redis_url=served.server.url, **WEBHOOKS):
            slow.await_calls(200)
            served.client.generate(prompt="Hi", webhook_url=receiver.url)
            receiver.await_calls(1, 10)
            assert len(slow.calls) <= 256 + 24


def test_a_gateway_takes_a_webhook_while_no_worker_is_up(served, receiver):
    served.redis.flushall()
    with http_client(base_url=served.gateway.url, headers={"x-api-key": "key"}) as http:
        until(lambda: not http.get("/v1/models").json()["data"])
        sent = http.post("/v1/jobs", json={"prompt": "Hi", "webhook_url": receiver.url})
        assert sent.status_code == 201
    with ScriptedWorker(redis_url=served.server.url, **WEBHOOKS):
        assert receiver.await_calls(1)[0].subject == sent.json()["id"]
