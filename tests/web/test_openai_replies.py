"""Replies of OpenAI's routes and the request log, from the scripted worker: a token is a byte."""

import json

import httpx
import pytest

from lmworker import EngineError
from lmworker.dialects.logprobs import Logprobs
from lmworker.protocol.events import ChunkEvent
from lmworker.testing import ScriptedWorker
from tests.support.fleet import Fleet
from tests.support.servers import RedisServer
from tests.support.waiting import until

CHAT = {"model": "scripted", "messages": [{"role": "user", "content": "My secret"}]}
PROMPT = {"model": "scripted", "prompt": "My secret", "max_tokens": 99}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replies")
    server = RedisServer(folder / "redis")
    fleet = Fleet(server.url, folder)
    yield fleet
    fleet.close()
    server.kill()


@pytest.fixture(scope="module")
def model(fleet):
    with ScriptedWorker(redis_url=fleet.url, max_context=2000) as worker:
        yield worker


@pytest.fixture(scope="module")
def gateway(fleet):
    return fleet.serve("gateway", log_format="json")


@pytest.fixture(scope="module")
def http(gateway, model):
    with httpx.Client(base_url=gateway.url, timeout=30) as http:
        until(lambda: http.get("/v1/models").json()["data"])
        yield http


def ask(http, body):
    """The chunks of a stream, or a list of the one reply."""
    reply = http.post(
        "/v1/chat/completions" if "messages" in body else "/v1/completions", json=body
    )
    assert reply.status_code == 200, reply.text
    if not body.get("stream"):
        return [reply.json()]
    return [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]


def joined(replies, field):
    every = (reply["choices"][0]["logprobs"] for reply in replies)
    return [item for logprobs in every if logprobs for item in logprobs[field]]


@streamed_or_not
@pytest.mark.parametrize(
    ("said", "fields", "text"),
    [
        ("🙂 ok", {}, "🙂 ok"),
        ("🙂 ok ok, é", {"stop": "k, é"}, "🙂 ok o"),
        ("🙂 ok ok", {"stop": "k, é"}, "🙂 ok ok"),
        ("🙂 ok", {"stop": "🙂"}, ""),
        ("<end>", {}, "<end>"),
        ("", {}, ""),
    ],
)
def test_chat_logprobs_join_to_the_text(http, model, stream, said, fields, text):
    model.reply(said)
    replies = ask(http, {**CHAT, **fields, "logprobs": True, "top_logprobs": 1, "stream": stream})
    entries = joined(replies, "content")
    assert [entry["bytes"] for entry in entries] == [[byte] for byte in text.encode()]
    spelled = "".join(entry["token"] for entry in entries)
    assert spelled == text.replace("🙂", r"\xf0\x9f\x99\x82")
    for entry in entries:
        assert entry.pop("top_logprobs") == [entry]
    for [choice] in (reply["choices"] for reply in replies if stream):
        own = (choice["logprobs"] or {}).get("content", ())
        data = bytes(byte for entry in own for byte in entry["bytes"])
        assert data.decode() == choice["delta"].get("content", "")


@streamed_or_not
@pytest.mark.parametrize("primer", ["", "Sé "])
def test_completion_offsets_count_characters_and_tokens_stay_apart(http, model, stream, primer):
    model.reply("é🙂 k")
    replies = ask(http, {**PROMPT, "logprobs": 1, "primer": primer, "stream": stream})
    tokens = [*(rf"bytes:\x{byte:x}" for byte in "é🙂".encode()), " ", "k"]
    assert joined(replies, "tokens") == tokens
    assert joined(replies, "token_logprobs") == [0] * 8
    assert joined(replies, "top_logprobs") == [{token: 0} for token in tokens]
    assert joined(replies, "text_offset") == [len(primer) + n for n in (0, 0, 1, 1, 1, 1, 2, 3)]


@streamed_or_not
def test_reasoning_and_calls_keep_their_entries(http, model, stream):
    model.reply("t", reasoning="Let me", tool_calls=[("f", {})])
    replies = ask(http, {**CHAT, "tools": TOOLS, "logprobs": True, "stream": stream})
    spelled = "".join(entry["token"] for entry in joined(replies, "content"))
    assert spelled == 'Let met<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


def entry(data, has_bytes=True):
    token = {"token_id": 0, "token": data.decode(errors="replace"), "logprob": -1.0}
    return {**token, **({"bytes": list(data)} if has_bytes else {}), "top_logprobs": []}


def completion_logprobs(entries, text, reason, has_stops=False):
    logprobs = Logprobs("", has_stops)
    chunk = ChunkEvent(job_id="a", seq=2, text=text, token_ids=[], logprobs=entries)
    return logprobs.for_completions(logprobs.add(chunk) + logprobs.finish(reason))


@pytest.mark.parametrize(
    ("tokens", "text", "reason", "offsets"),
    [
        ([b"a \xf0\x9f", b"\x99\x82\xc3", b"\xa9b", b"c"], "a 🙂ébc", "length", [0, 2, 3, 5]),
        ([b"a", b"\xf0\x9f", b"b", b"\x99", b"c"], "a\ufffdb\ufffdc", "length", [0, 1, 2, 3, 4]),
        ([b"a", b"\xf0", b"\x9f"], "a\ufffd", "length", [0, 1, 1]),
        ([b"a", b"b\n", b"\n"], "ab", "stop", [0, 1]),
        ([b" Hi", b" there"], "Hi there", "length", [0, 2]),
    ],
)
def test_offsets_of_tokens_that_straddle_or_break_characters(tokens, text, reason, offsets):
    assert completion_logprobs(list(map(entry, tokens)), text, reason)["text_offset"] == offsets


def test_a_stop_string_that_ends_in_a_special_token_has_no_entries():
    entries = [entry(b"a"), entry(b"\n"), {**entry(b"<|im_start|>"), "bytes": []}]
    assert completion_logprobs(entries, "a", "stop", has_stops=True)["tokens"] == ["a"]


@pytest.mark.parametrize("reason", ["stop", "tool_calls"])
def test_an_older_workers_end_token_has_no_entry(reason):
    entries = [entry(data, has_bytes=False) for data in (b"o", b"k", b"<|im_end|>")]
    assert completion_logprobs(entries, "ok", reason)["tokens"] == ["o", "k"]


def test_bytes_that_an_older_worker_did_not_send_are_null():
    entries = [entry(data, has_bytes=False) for data in (b"\xf0", b"k")]
    content = Logprobs(primer="").for_chat(entries)["content"]
    assert [each["bytes"] for each in content] == [None, [107]]


def test_one_call_at_a_time_ends_the_answer_and_its_usage(http, model):
    replies = []
    for count, is_parallel in ((9, False), (1, True)):
        model.reply(tool_calls=[("f", {})] * count)
        replies += ask(http, {**CHAT, "tools": TOOLS, "parallel_tool_calls": is_parallel})
    cut, single = replies
    assert len(cut["choices"][0]["message"]["tool_calls"]) == 1
    assert cut["choices"][0]["finish_reason"] == "tool_calls"
    assert cut["usage"]["completion_tokens"] <= single["usage"]["completion_tokens"]


def test_continuous_usage_counts_what_each_chunk_has_reached(http, model):
    model.reply("One two three")
    options = {"include_usage": True, "continuous_usage_stats": True, "include_obfuscation": True}
    *chunks, last = ask(http, {**CHAT, "stream": True, "stream_options": options})
    text = ""
    for chunk in chunks:
        text += chunk["choices"][0]["delta"].get("content", "")
        assert chunk["usage"]["completion_tokens"] - len(text) in (0, 1)  # 1 for the end token
        assert chunk["usage"]["prompt_tokens"] == last["usage"]["prompt_tokens"]
    assert chunks[-1]["usage"]["total_tokens"] == last["usage"]["total_tokens"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 14)


def test_stop_goes_with_a_response_format(http, model):
    model.reply('{"a": 1, "b": 2}')
    [reply] = ask(http, {**CHAT, "response_format": {"type": "json_object"}, "stop": ","})
    assert reply["choices"][0]["message"]["content"] == '{"a": 1'


def test_a_long_prompts_error_has_the_words_that_litellm_looks_for(http):
    error = http.post("/v1/completions", json={**PROMPT, "prompt": "a" * 3000}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
    assert "prompt is too long" in error["message"]


def test_each_request_has_one_log_line_and_no_content(http, model, gateway):
    def logged(job_id):
        lines = map(json.loads, gateway.log.splitlines())
        return [line for line in lines if "route" in line and line.get("job_id") == job_id]

    def facts(line):
        return line["method"], line["route"], line["status"], line.get("code")

    http.get("/health")
    http.get("/My secret?token=secret")
    http.post("/v1/chat/completions", json={**CHAT, "My secret": 1})
    model.reply("Its secret", error=EngineError("a secret broke"))
    failed = http.post("/v1/chat/completions", json={**CHAT, "stream": True})
    job_id = http.post("/v1/jobs", json=CHAT).json()["id"]
    http.get(f"/v1/jobs/{job_id}/events?token=secret")

    until(lambda: len(logged(job_id)) == 2)
    assert list(map(facts, logged(job_id))) == [
        ("POST", "/v1/jobs", 201, None),
        ("GET", "/v1/jobs/{job_id}/events", 200, None),
    ]
    [line] = logged(failed.headers["X-Request-Id"])
    assert facts(line) == ("POST", "/v1/chat/completions", 200, "engine_error")
    assert f"200 in {line['seconds']:.3f} s" in line["message"]
    assert list(map(facts, logged(None)[-2:])) == [
        ("GET", "-", 404, "not_found"),
        ("POST", "/v1/chat/completions", 400, "invalid_request"),
    ]
    assert "secret" not in gateway.log
    assert "/health" not in gateway.log
