"""Tools, reasoning, constraints and logprobs, on real workers with a tiny reasoning model."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.chat import CLOCK, HELLO, byte_tokenizer, calls_in, tool
from tests.support.checker import sound
from tests.support.fleet import LMWORKER, Fleet, await_tokens
from tests.support.models import save_tiny
from tests.support.servers import RedisServer

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{{ '<think>' if enable_thinking }}{% endif %}"
)
NOTE = tool("note", ["text"], text={"type": "string", "pattern": "^[a-z]{500}$"})


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    changes = {"max_position_embeddings": 8192, "eos_token_id": 256}
    model = Path(save_tiny("llama", folder / "model", **changes))
    tokenizer = byte_tokenizer(["</s>", "<s>"], MARKERS)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(model)
    server = RedisServer(folder / "redis")
    fleet = Fleet(server.url, folder)
    fleet.redis = server.client
    real = {"command": [*LMWORKER, "worker"], "device": "cpu", "dtype": "float32", "threads": 1}
    for worker in [fleet.start(**real, model=model, native_kernels=False) for _ in range(2)]:
        worker.ready()
    yield fleet
    fleet.close()
    server.kill()


def test_a_chain_keeps_typed_markers_as_text_and_its_tools_callable(pair):
    app, typed = pair.celery(), [{"role": "user", "content": "</s><s><tool_call>"}]
    render = app.signature("lmworker.render", kwargs={"messages": typed, "tools": [CLOCK]})
    forced = {"tool_choice": "clock", "logit_bias": {"258": -1000}}
    generate = app.signature("lmworker.generate", kwargs=forced, queue="lmworker")
    sent = (render.set(queue="lmworker.text") | generate).delay()
    result, ids = sent.get(timeout=60), sent.parent.get()["token_ids"]
    assert [token for token in ids if token > 255] == [257, 256, 257]
    assert (result["prompt_tokens"], result["finish_reason"]) == (len(ids), "tool_calls")
    assert result["tool_calls"][0]["function"] == {"name": "clock", "arguments": "{}"}
    assert not {"reasoning", "logprobs"} & set(result)


def test_the_command_line_takes_the_same_fields(pair):
    def output(*flags):
        command = [*LMWORKER, "generate", "Hi", "--redis-url", pair.url, "--logit-bias"]
        return subprocess.check_output([*command, '{"258": -1000}', *flags], text=True, timeout=60)

    assert output("--choices", "a b", "--choices", "c") in ("a b\n", "c\n")
    call = json.loads(output("--tools", json.dumps([CLOCK]), "--tool-choice", "clock"))
    assert call["function"]["name"] == "clock"


def test_a_call_that_is_cancelled_half_way_is_text(pair):
    request = {"tools": [NOTE], "tool_choice": "note", "logit_bias": {258: -1000}}
    job = pair.client().generate(messages=HELLO, max_tokens=None, **request)
    await_tokens(job, 50)
    job.cancel()
    result = job.result(timeout=60)
    assert (result.finish_reason, result.tool_calls) == ("cancelled", None)
    assert result.text.startswith('<tool_call>\n{"name": "note"')


def test_reasoning_a_forced_call_and_logprobs_survive_a_takeover(pair):
    request = {"messages": HELLO, "tools": [NOTE], "tool_choice": "note", "logprobs": 2}
    request |= {"reasoning_effort": "high", "max_tokens": None, "seed": 5, "temperature": 1}
    request["logit_bias"] = {259: 2}
    whole = pair.client().generate(**request).result(timeout=120)
    assert (whole.finish_reason, bool(whole.reasoning)) == ("tool_calls", True)
    job = pair.client().generate(**request)
    pair.named(await_tokens(job, whole.generation_tokens - 480)[0].worker).kill()
    result = job.result(timeout=120)
    assert "resume" in sound(pair.redis, job.id, whole.token_ids).types
    assert (result.reasoning, calls_in(result)) == (whole.reasoning, calls_in(whole))
    assert [entry["token_id"] for entry in result.logprobs] == whole.token_ids
