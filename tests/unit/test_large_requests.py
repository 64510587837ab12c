"""Every field of every request, at small limits. tests/long/requests.py is at full size."""

import asyncio
import base64
import json
import threading
import tracemalloc
import zlib
from contextlib import contextmanager

import pytest

from lmworker import Error, InvalidRequest, TooLarge
from lmworker.batch.readers import delimited
from lmworker.batch.rows import Source
from lmworker.client import operations
from lmworker.dialects.completions.request import CHAT, COMPLETIONS, read_completion_request
from lmworker.journal.jobs import Jobs
from lmworker.journal.message import compose
from lmworker.protocol import bounded_json, task_table, validation
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.requests import EnqueueOptions, GenerateFields
from lmworker.protocol.validation import validate
from lmworker.settings import ClientSettings, Settings
from lmworker.transport.async_connection import AsyncConnection
from lmworker.worker.delivery import Delivery
from tests.support import hostile

BYTES, ITEMS = 4000, 400
SMALL = ClientSettings(max_request_bytes=BYTES, max_request_items=ITEMS)
FEW_ITEMS = Settings(max_request_items=1000)
HELLO = {"role": "user", "content": "Hello"}
TARGETS = sorted({place.target for place in hostile.places()})
CHAIN = {"callbacks": None, "chain": [{"task": "next"}]}


def check(target, fields, limits):
    """What a client or a route does before it sends."""
    if target not in hostile.KINDS:
        for request in read_completion_request(target, fields, limits).jobs:
            check("generate", request, limits)
        return
    if target == "generate":
        options = {name: fields.pop(name, None) for name in EnqueueOptions.__annotations__}
        validate(EnqueueOptions, options, limits)
    validate(hostile.KINDS[target], fields, limits, read_files=True)


@contextmanager
def allocating_at_most(most_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("target", TARGETS)
def test_any_value_in_any_field_is_accepted_or_gets_one_short_error(target, monkeypatch):
    built, first_fault = [0], validation.first_fault
    monkeypatch.setattr(
        validation,
        "first_fault",
        lambda error, place: built.append(error.error_count()) or first_fault(error, place),
    )
    values = {
        s: hostile.make(s, hostile.sizes(s, BYTES, ITEMS * 0.7)["within"]) for s in hostile.SHAPES
    }
    for place in hostile.places():
        for shape, value in values.items() if place.target == target else ():
            built[:], message = [0], ""
            try:
                check(target, place.holding(value), SMALL)
            except Error as error:
                message = error.message
            assert len(message) < 300, (str(place), shape)
            # A table is checked a slice at a time, and every key of one slice can be wrong.
            assert max(built) < 10 or "logit_bias" in place.name, (str(place), shape)


def test_a_wrong_table_is_refused_at_its_first_slice(monkeypatch):
    monkeypatch.setattr(
        validation, "first_fault", lambda error, _: InvalidRequest(str(error.error_count()))
    )
    words = hostile.make("word keys", 50_000)
    with pytest.raises(InvalidRequest) as refusal:
        validate(GenerateFields, {"prompt": "a", "logit_bias": words}, ClientSettings())
    assert int(refusal.value.message) < 20_000


@pytest.mark.parametrize("target", list(hostile.KINDS))
def test_a_python_value_past_the_limit_is_refused_before_it_is_copied(target):
    values = [hostile.make(shape, 50_000) for shape in ("ids", "parts", "word keys")]
    places = [place for place in hostile.places() if place.target == target]
    with pytest.raises(InvalidRequest):
        check(target, {"warm": "up"}, SMALL)
    with allocating_at_most(100_000):
        for place in places:
            for value in values:
                with pytest.raises((TooLarge, InvalidRequest), match=r"\(max_|unknown field"):
                    check(target, place.holding(value), SMALL)


@pytest.mark.parametrize("shape", hostile.SHAPES)
def test_the_shapes_are_as_large_as_they_claim(shape):
    limits = ClientSettings(max_request_bytes=100_000, max_request_items=20_000)
    count = hostile.sizes(shape, 100_000, 20_000)["within"]
    budget = Budget.of(limits)
    copy = bounded_json.plain_copy(hostile.make(shape, count), budget)
    if shape == "JSON in a text":
        bounded_json.count(json.loads(copy), budget)
    assert 0.75 < max(budget.items / 20_000, len(bounded_json.dumps(copy)) / 100_000) <= 1


def calling(arguments):
    function = {"name": "weather", "arguments": arguments}
    return {
        "role": "assistant",
        "tool_calls": [{"id": "1", "type": "function", "function": function}],
    }


@pytest.mark.parametrize(
    "tenth",
    [
        {"prompt": [100_000] * 100_000},
        {"messages": [calling('{"city": "Oslo", "days": 3}')] * 1000},
        {"prompt": "a", "logit_bias": dict.fromkeys(range(26_215), 0.5)},
        {"prompt": '[{"a": 1}, []], ' * 80_000},
    ],
    ids=["a million ids", "10,000 calls", "a whole vocabulary", "15 MB of brackets"],
)
def test_a_tenth_of_a_sensible_request_fits_a_tenth_of_the_default_limits(tenth):
    usual = ClientSettings()
    limits = ClientSettings(
        max_request_items=usual.max_request_items // 10,
        max_request_bytes=usual.max_request_bytes // 10,
    )
    parsed = bounded_json.loads(json.dumps(tenth), Budget.for_parsing(limits))
    assert validate(GenerateFields, parsed, limits) == json.loads(json.dumps(tenth))


def test_arguments_in_strings_share_the_requests_limit():
    arguments = json.dumps({"a": [[]] * 30})
    validate(GenerateFields, {"messages": [calling(arguments)] * 2}, FEW_ITEMS)
    with pytest.raises(TooLarge, match=r"messages\[2\].*arguments: .*max_request_items"):
        validate(GenerateFields, {"messages": [calling(arguments)] * 3}, FEW_ITEMS)


def test_choices_share_the_requests_limit():
    body = {"model": "m", "messages": [HELLO] * 10}
    assert len(read_completion_request(CHAT, {**body, "n": 4}, FEW_ITEMS).jobs) == 4
    with pytest.raises(TooLarge, match=r"n: .*max_request_items"):
        read_completion_request(CHAT, {**body, "n": 8}, FEW_ITEMS)


def test_a_prompts_ids_count_half_in_each_choice():
    body = {"model": "m", "prompt": [1] * 400}
    assert len(read_completion_request(COMPLETIONS, {**body, "n": 4}, FEW_ITEMS).jobs) == 4
    with pytest.raises(TooLarge, match=r"n: .*max_request_items"):
        read_completion_request(COMPLETIONS, {**body, "n": 5}, FEW_ITEMS)


def test_metadata_has_a_tenth_of_the_items():
    validate(GenerateFields, {"prompt": "a", "metadata": [1] * 92}, FEW_ITEMS)
    with pytest.raises(TooLarge, match="metadata: more than 100 items"):
        validate(GenerateFields, {"prompt": "a", "metadata": [1] * 93}, FEW_ITEMS)


def test_files_are_read_only_until_they_pass_the_limit_together(tmp_path):
    (path := tmp_path / "picture").write_bytes(bytes(3000))
    images = [path, path, tmp_path / "absent"]
    with pytest.raises(TooLarge, match=r"images\[1\]: .*max_request_bytes"):
        validate(GenerateFields, {"prompt": "a", "images": images}, SMALL, read_files=True)


@pytest.mark.parametrize("task", ["generate", "tokenize"])
@pytest.mark.parametrize(
    ("value", "is_on_the_loop"),
    [("a", True), ("a" * 2**20, False), ([1] * 20_000, False), ([b"a picture"], False)],
    ids=["small", "a long text", "many items", "a file"],
)
def test_only_a_small_request_is_validated_on_an_event_loop(
    monkeypatch, tmp_path, task, value, is_on_the_loop
):
    def refuse(*arguments, **options):
        raise InvalidRequest(threading.current_thread().name)

    monkeypatch.setattr(operations, "validate", refuse)
    jobs, fields = Jobs(ClientSettings()), {"images": value}
    op = operations.call(jobs, getattr(task_table, task.upper()), fields, None)
    if task == "generate":
        op = operations.enqueue(jobs, fields)
    with pytest.raises(InvalidRequest) as refusal:
        asyncio.run(AsyncConnection(f"unix://{tmp_path}/unused", "lmworker", 0).run(op))
    assert (refusal.value.message == threading.current_thread().name) is is_on_the_loop


def message(kwargs, embed=CHAIN, compress=False, **headers):
    body = json.dumps([[], kwargs, embed]).encode()
    if compress:
        body, headers["compression"] = zlib.compress(body), "application/x-gzip"
    envelope = json.loads(compose("lmworker.generate", "job", "lmworker", {}, headers))
    return json.dumps({**envelope, "body": base64.b64encode(body).decode()})


def followers(delivery):
    return json.loads(delivery.for_celery("").body)[2]


@pytest.mark.parametrize("compress", [False, True])
def test_a_message_with_too_many_items_is_refused_unparsed_and_its_chain_is_told(compress):
    text = message({"metadata": [[]] * 200_000}, compress=compress)
    with allocating_at_most(5_000_000):  # the lists would take 13 MB
        delivery = Delivery(text, "tag", 0, FEW_ITEMS)
    assert "max_request_items" in delivery.refusal.message
    assert followers(delivery) == CHAIN


@pytest.mark.parametrize(
    "make",
    [
        lambda: message({"prompt": "a" * 2**21}),
        lambda: message({"prompt": "a" * 2**21}, compress=True),
        lambda: message({"prompt": "a" * 2**22}),
        lambda: message({}, mine=[[]] * 3000),
    ],
    ids=["too long", "too long once expanded", "too long to decode", "with too many headers"],
)
def test_the_chain_of_a_message_with_too_many_bytes_or_headers_is_told(make):
    delivery = Delivery(make(), "tag", 0, Settings(max_request_bytes=1000, max_request_items=1000))
    assert (type(delivery.refusal), followers(delivery)) == (TooLarge, CHAIN)


def test_a_message_that_has_lost_a_worker_takes_no_more_memory_to_read():
    text = message({"prompt": "a" * 2**23})
    labelled = '{"lmworker_losses": "0123456789abcdef.000000000001", ' + text[1:]
    with allocating_at_most(20_000_000):
        delivery = Delivery(labelled, "tag", 0, Settings())
    assert delivery.refusal is None


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: message({}, mine=[[]] * 3000), "headers: "),
        (lambda: message({}, {"chain": [{"task": "next"}] * 20_000}), "chain: "),
        (lambda: message({"prompt": "a" * 2**25}, compress=True), "max_request_bytes"),
    ],
)
def test_what_comes_with_a_request_is_bounded_too_and_its_job_is_told(make, complaint):
    delivery = Delivery(make(), "tag", 0, Settings(max_request_items=500_000))
    assert (delivery.is_job, delivery.task_id, type(delivery.refusal)) == (True, "job", TooLarge)
    assert complaint in delivery.refusal.message


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text,
        lambda text: text.replace("/", "\\/"),
        lambda text: json.dumps(dict(reversed(json.loads(text).items()))),
    ],
    ids=["kombu's", "with escaped slashes", "with the body last"],
)
def test_a_request_at_the_size_limit_fits_a_message_however_that_is_written(rewrite):
    kwargs = {"prompt": "???" + "я" * 2**20}
    settings = Settings(max_request_bytes=2**21 + 5, max_request_items=10)
    delivery = Delivery(rewrite(message(kwargs)), "tag", 0, settings)
    assert (delivery.refusal, delivery.kwargs, followers(delivery)) == (None, kwargs, CHAIN)


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("a.jsonl", json.dumps({"prompt": [[]] * 5000}) + '\n{"prompt": "b"}', "max_request_items"),
        ("a.csv", "prompt,logit_bias\na," + "[" * 5000 + "\nb,", "max_request_items"),
        ("a.csv", 'prompt,id\n"a""",' + "x," * 50 + "\nb,2", "more than 20 cells"),
        ("a.csv", 'prompt,id\n"a' + "\n" * 50 + "b,2", "more than 20 lines"),
    ],
    ids=["a line", "a cell", "many cells", "many lines"],
)
def test_a_row_that_is_too_large_fails_alone(tmp_path, monkeypatch, name, text, complaint):
    monkeypatch.setattr(delimited, "MOST_CELLS", 20)
    monkeypatch.setattr(delimited, "MOST_LINES", 20)
    (path := tmp_path / name).write_text(text)
    large, last = Source(path, 10**6, raw=name == "a.csv", limits=FEW_ITEMS)
    assert complaint in large.error.message
    assert (last.error, last.fields) == (None, {"prompt": "b"})


def test_commas_in_a_quoted_cell_are_not_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MOST_CELLS", 20)
    prompt = "a," * 50 + '"\n' + "b," * 50
    (path := tmp_path / "a.csv").write_text('id,prompt\n1,"' + prompt.replace('"', '""') + '"')
    assert [row.fields for row in Source(path, 10**6, raw=True)] == [{"prompt": prompt}]
