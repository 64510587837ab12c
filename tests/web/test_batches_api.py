"""The Files and Batches APIs, under OpenAI's SDK."""

import json
import random
from contextlib import closing

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from lmworker import EngineError
from lmworker.journal import worker_registry
from lmworker.settings import ClientSettings
from lmworker.tasks.batches import step
from lmworker.testing import ScriptedWorker
from lmworker.transport.connection import Connection
from tests.support.scripted import text_for
from tests.support.sdks import openai_for
from tests.support.waiting import until

GATEWAY = {"max_file_bytes": 2**20, "max_batch_rows": 1000, "max_stored_bytes": 3 * 2**20}
CHAT = "/v1/chat/completions"
ENDINGS = ("completed", "cancelled", "expired", "failed")


def row(custom_id, url=CHAT, **body):
    asked = {"messages": [{"role": "user", "content": f"Row {custom_id}"}]} if url == CHAT else {}
    body = {"model": "scripted", **asked, **body}
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def as_text(rows):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows)


def upload(api, content, **more):
    data = content if isinstance(content, bytes) else as_text(content).encode()
    return api.files.create(file=("rows.jsonl", data), purpose="batch", **more)


def start(api, content, url=CHAT, window="24h", **more):
    file = upload(api, content)
    return api.batches.create(input_file_id=file.id, endpoint=url, completion_window=window, **more)


def ended(api, batch, seconds=60):
    return until(lambda: (now := api.batches.retrieve(batch.id)).status in ENDINGS and now, seconds)


def lines_of(api, file_id):
    lines = (
        [json.loads(line) for line in api.files.content(file_id).text.splitlines()]
        if file_id
        else []
    )
    by_id = {line["custom_id"]: line for line in lines}
    assert len(by_id) == len(lines)
    return by_id


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def test_a_file_comes_back_as_it_went_and_is_listed_and_deleted(api, scripted, served):
    data = random.Random(1).randbytes(700_000)
    name = 'é "a";\\b.jsonl'
    file = api.files.create(file=(name, data), purpose="batch")
    assert (file.bytes, file.expires_at - file.created_at) == (len(data), 7 * 86400)
    assert api.files.retrieve(file.id) == file
    content = api.files.with_raw_response.content(file.id)
    assert content.content == data
    assert content.headers["content-disposition"].startswith(
        "attachment; filename*=UTF-8''%C3%A9%20"
    )

    ids = [file.id, *(upload(api, b"x").id for _ in range(4))]
    assert [each.id for each in api.files.list(limit=2)] == ids[::-1]
    assert [each.id for each in api.files.list(limit=2, order="asc")] == ids
    assert list(api.files.list(purpose="batch_output")) == []
    for file_id in ids:
        assert api.files.delete(file_id).deleted
    assert served.redis.keys("lmworker:file*") == []
    assert served.redis.hget("lmworker:tenant:default:stored", "total") == "0"


def test_files_have_limits_and_expire(api, scripted, served):
    def noise():
        return upload(api, random.Random(1).randbytes(2**20))

    for data, status in ((b"x" * (2**20 + 1), 413), (b"x" * 2**21, 413), (b"", 400)):
        with pytest.raises(openai.APIStatusError) as raised:
            upload(api, data)
        assert (raised.value.status_code, raised.value.param) == (status, "file")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        api.files.create(file=("a", b"a"), purpose="vision")

    brief = upload(
        api, random.Random(1).randbytes(2**20), expires_after={"anchor": "created_at", "seconds": 2}
    )
    noise()
    with pytest.raises(openai.RateLimitError, match="max_stored_bytes"):
        noise()
    assert len(served.redis.keys("lmworker:file:*")) == 4
    until(lambda: not served.redis.keys(f"lmworker:file:{brief.id}*"))
    noise()
    assert brief.id not in [file.id for file in api.files.list()]


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [
        (CHAT, {"n": 2}, ChatCompletion),
        ("/v1/completions", {"prompt": "Once", "max_tokens": 99}, Completion),
        ("/v1/responses", {"input": "Hi"}, Response),
    ],
)
def test_a_batch_answers_each_row_and_leaves_only_its_files(api, scripted, served, url, body, kind):
    batch = start(api, [row(at, url, **body) for at in range(20)], url, metadata={"run": "7"})
    api.files.delete(batch.input_file_id)
    batch = ended(api, batch)

    assert (batch.status, counts(batch), batch.error_file_id) == ("completed", (20, 20, 0), None)
    assert (batch.metadata, batch.model) == ({"run": "7"}, "scripted")
    lines = lines_of(api, batch.output_file_id)
    assert lines.keys() == set(map(str, range(20)))
    for line in lines.values():
        kind.model_validate(line["response"]["body"])
        assert scripted.default_reply in json.dumps(line)
    used = served.client.usage()
    assert (batch.usage.output_tokens, used.jobs) == (used.generation_tokens, 20 * body.get("n", 1))
    assert [file.purpose for file in api.files.list()] == ["batch_output"]
    assert served.redis.keys("lmworker:batch*") == [f"lmworker:batch:{batch.id}"]
    assert served.redis.keys("lmworker:job*") == []
    assert [each.id for each in api.batches.list()] == [batch.id]


def test_a_wrong_row_goes_to_the_error_file_and_the_rest_run(api, scripted):
    scripted.reply(error=EngineError("it broke"), when="Row broken")
    wrong = {
        "model_not_found": row("model_not_found", model="absent"),
        "invalid_request": row("invalid_request", temperature="warm"),
        "unsupported": row("unsupported", audio={}),
        "forbidden": row("forbidden", tenant="rival"),
        "context_length_exceeded": row("context_length_exceeded", primer="x" * 3000),
        "engine_error": {**row("broken"), "custom_id": "engine_error"},
    }
    more = [row("urgent", priority=0), row("streamed", stream=True)]
    batch = ended(api, start(api, [row("right"), *wrong.values(), *more]))

    assert (batch.status, counts(batch)) == ("completed", (9, 1, 8))
    errors = lines_of(api, batch.error_file_id)
    assert {name: errors[name]["error"]["code"] for name in wrong} == {name: name for name in wrong}
    assert errors["urgent"]["response"]["body"]["error"]["param"] == "priority"
    assert errors["streamed"]["response"]["status_code"] == 400


def test_a_file_that_is_wrong_as_a_whole_fails_with_its_lines_and_runs_nothing(
    api, scripted, served, receiver
):
    text = as_text([row(1), row(1), row(2, "/v1/completions"), {**row(3), "custom_id": None}, [1]])
    data = f"{text}\n{{oops\n".encode() + b"\xe9\n" + b"[" * 900 + b"]" * 900
    batch = start(api, data, extra_body={"webhook_url": receiver.url})
    assert (batch.status, counts(batch)) == ("failed", (0, 0, 0))
    assert [(error.line, error.param) for error in batch.errors.data] == [
        *[(2, "custom_id"), (3, "url"), (4, "custom_id")],
        *[(5, None), (7, None), (8, None), (9, None)],
    ]
    assert receiver.await_calls(1)[0].event["type"] == "batch.failed"
    [error] = start(api, [row(at) for at in range(1001)]).errors.data
    assert "max_batch_rows" in error.message
    assert start(api, b"\n \n").errors.data[0].code == "empty_file"
    assert (scripted.requests, served.redis.keys("lmworker:batch:*:rows")) == ([], [])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \n\n").strip().encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rows(api, scripted, save):
    names = ["né\u2028🙂", "007"]
    batch = ended(api, start(api, save(as_text(map(row, names)))))
    assert lines_of(api, batch.output_file_id).keys() == set(names)
    assert {job["messages"][0]["content"] for job in scripted.requests} == {
        f"Row {n}" for n in names
    }


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_is_stopped_keeps_what_it_has_and_names_the_rest(
    api, scripted, served, receiver, ending
):
    for _ in range(300):
        scripted.reply("So far", after_pause=" and no more", when="Row slow")
    rows = [row("quick"), *(row(f"slow {at}") for at in range(300))]
    window = "2s" if ending == "expired" else "24h"
    batch = start(api, rows, window=window, extra_body={"webhook_url": receiver.url})
    until(lambda: api.batches.retrieve(batch.id).request_counts.completed)
    if ending == "cancelled":
        assert api.batches.cancel(batch.id).status in ("cancelling", "cancelled")

    [call] = receiver.await_calls(1)
    assert (call.event["type"], call.subject) == (f"batch.{ending}", batch.id)
    batch = api.batches.retrieve(batch.id)
    assert (batch.status, counts(batch)) == (ending, (301, 1, 300))
    assert getattr(batch, f"{ending}_at") >= batch.created_at
    assert list(lines_of(api, batch.output_file_id)) == ["quick"]
    assert {line["error"]["code"] for line in lines_of(api, batch.error_file_id).values()} == {
        f"batch_{ending}"
    }
    assert api.batches.cancel(batch.id) == batch
    until(lambda: not any(each.running + each.waiting for each in served.client.tenants()))


def test_a_batch_waits_for_a_worker_and_can_be_cancelled_with_none(api, served):
    served.redis.flushall()
    until(lambda: not api.models.list().data)
    waiting, unwanted = (start(api, [row(at) for at in range(3)]) for _ in range(2))
    api.batches.cancel(unwanted.id)
    assert counts(ended(api, unwanted)) == (3, 0, 3)
    with ScriptedWorker(redis_url=served.server.url):
        assert counts(ended(api, waiting)) == (3, 3, 0)


def test_a_batch_keeps_to_its_tenants_limits_and_leaves_room_for_its_other_jobs(scripted, served):
    acme = openai_for(served.gateway, served.key_of("acme"))
    served.client.set_limits("acme", max_running=0, max_waiting=10)
    batch = start(acme, [row(at) for at in range(30)])
    until(lambda: len(served.client.jobs("acme")) >= 5)  # rows are enqueued one at a time
    assert [job.priority for job in served.client.jobs("acme")] == [9] * 5
    served.client.generate(prompt="x", tenant="acme")

    served.client.set_limits("acme", max_running=None, max_waiting=40)
    assert counts(ended(acme, batch)) == (30, 30, 0)
    served.client.set_limits("acme", tokens_per_day=1)
    refused = ended(acme, start(acme, [row(1)]))
    assert lines_of(acme, refused.error_file_id)["1"]["response"]["status_code"] == 429


def test_files_and_batches_belong_to_their_key_or_their_tenant(api, scripted, served):
    acme, acme_too, rival = (
        openai_for(served.gateway, served.key_of(t)) for t in ("acme", "acme", "rival")
    )
    own, theirs = ended(api, start(api, [row(1)])), ended(acme, start(acme, [row(1)]))
    assert [each.id for each in acme_too.batches.list()] == [theirs.id]
    assert list(lines_of(acme_too, theirs.output_file_id)) == ["1"]
    for stranger, batch in ((rival, theirs), (openai_for(served.gateway, "other"), own)):
        assert [*stranger.files.list(), *stranger.batches.list()] == []
        files, batches = stranger.files, stranger.batches
        calls = [(call, batch.id) for call in (batches.retrieve, batches.cancel)]
        calls += [
            (call, batch.output_file_id) for call in (files.retrieve, files.content, files.delete)
        ]
        for call, its_id in calls:
            with pytest.raises(openai.NotFoundError):
                call(its_id)
        with pytest.raises(openai.NotFoundError):
            batches.create(
                input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"
            )


def test_one_idempotency_key_is_one_batch(api, scripted):
    asked = {
        "input_file_id": upload(api, [row(1)]).id,
        "endpoint": CHAT,
        "extra_headers": {"Idempotency-Key": "7"},
    }
    assert len({api.batches.create(completion_window="24h", **asked).id for _ in range(2)}) == 1
    with pytest.raises(openai.ConflictError):
        api.batches.create(completion_window="1h", **asked)


def test_a_step_that_froze_halfway_runs_and_writes_no_row_again(api, scripted, served):
    served.client.set_limits("default", max_waiting=1, max_running=0)
    batch = start(api, [row(at) for at in range(5)])
    with closing(Connection(served.server.url, "lmworker", 0)) as connection:
        frozen = step(ClientSettings(), batch.id, connection.run(worker_registry.workers()))
        survey = connection._take(next(frozen))
        assert len(survey[-1]) == 4
        served.client.set_limits("default", max_waiting=None, max_running=None)
        batch = ended(api, batch)

        def thawed():
            next_step = frozen.send(survey)
            while True:
                try:
                    next_step = frozen.send((yield next_step))
                except StopIteration:
                    return

        connection.run(thawed())
    assert (served.redis.keys("lmworker:job:*"), len(scripted.requests)) == ([], 5)
    assert api.batches.retrieve(batch.id) == batch


def test_a_batch_goes_on_after_every_gateway_and_worker_is_killed(fleet):
    worker = fleet.worker(max_jobs=64)
    gateway = fleet.serve("gateway")
    api = openai_for(gateway)
    batch = start(api, [row(at, seed=at, max_tokens=12) for at in range(600)])
    until(lambda: api.batches.retrieve(batch.id).request_counts.completed > 50)
    gateway.kill(), worker.kill()
    fleet.start(max_jobs=64), fleet.start(max_jobs=64)

    client = fleet.client()
    until(lambda: client.usage().generation_tokens >= 600 * 12, 60)
    api = openai_for(fleet.serve("gateway"))
    lines = lines_of(api, ended(api, batch).output_file_id)
    answers = {
        name: line["response"]["body"]["choices"][0]["message"]["content"]
        for name, line in lines.items()
    }
    assert answers == {str(at): text_for(at, 12) for at in range(600)}
    assert (client.usage().jobs, client.usage().generation_tokens) == (600, 600 * 12)


def test_a_batch_waits_for_a_model_whose_worker_is_restarting(api, served):
    served.redis.flushall()
    url = served.server.url
    with ScriptedWorker(redis_url=url, model="other", queue="other", name="other@test"):
        with ScriptedWorker(redis_url=url):
            until(lambda: len(api.models.list().data) == 2)
        until(lambda: len(api.models.list().data) == 1)
        batch = start(api, map(row, range(5)))
        with ScriptedWorker(redis_url=url):
            assert ended(api, batch).request_counts.completed == 5


def test_files_can_be_deleted_while_they_are_listed(api, scripted):
    for _ in range(5):
        upload(api, b"{}")
    for file in api.files.list(limit=2):
        api.files.delete(file.id)
    assert api.files.list().data == []


def test_batches_that_fail_at_once_count_as_stored(api, scripted):
    file = upload(api, b"not JSON")
    metadata = {f"key {number}": "x" * 500 for number in range(16)}
    asked = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
    with pytest.raises(openai.RateLimitError, match="max_stored_bytes"):  # noqa: PT012
        for _ in range(400):
            api.batches.create(**asked, metadata=metadata)
