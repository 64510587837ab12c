"""The bytes of an answer's logprobs join to its text, whatever the tokenizer."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmworker import ChunkEvent
from lmworker.renderers import Renderer
from lmworker.runtime.renderers.hf import HFRenderer
from tests.chat.test_renderers import runtime_for
from tests.support.chat import byte_tokenizer, plan, runtime_of
from tests.support.models import tiny_tokenizer


@functools.cache
def runtime_named(name):
    if name == "sentencepiece":
        return runtime_of(HFRenderer(tiny_tokenizer()))
    return runtime_for(name)


@pytest.mark.parametrize("name", ["hf", "sentencepiece", "v3", "grok2"])
@given(text=st.text("a the\n\x00\xadé日🙂\ufffd", max_size=12))
def test_the_bytes_join_to_the_text(name, text):
    runtime = runtime_named(name)
    hidden = sorted(runtime.renderer.special_ids - runtime.model.end_ids)[0]
    ids = [hidden, *runtime.renderer.encode_continuation(text), min(runtime.model.end_ids)]
    generation = runtime.generation(plan(runtime, logprobs=1))
    for token in ids:
        generation.add(token, [(token, -1.0), (token, -1.0)])
    answer = generation.take()
    assert [entry["token_id"] for entry in answer.logprobs] == ids
    assert bytes(byte for entry in answer.logprobs for byte in entry["bytes"]) == text.encode()
    assert answer.text == text
    for entry in answer.logprobs:
        assert entry["top_logprobs"][0]["bytes"] == entry["bytes"]


def test_a_renderer_of_ones_own_has_bytes_from_its_vocabulary():
    class Own(HFRenderer):
        _token_name = Renderer._token_name

    renderer = Own(byte_tokenizer(["</s>", "<s>"]))
    assert b"".join(map(renderer.token_bytes, renderer.encode("🙂", False))) == "🙂".encode()


def test_a_stored_entry_without_bytes_still_opens():
    entry = {"token_id": 1, "token": "a", "logprob": 0.0}
    logprobs = [{**entry, "top_logprobs": [entry]}]
    chunk = ChunkEvent(job_id="a", seq=2, text="a", token_ids=[1], logprobs=logprobs)
    assert chunk.logprobs == logprobs
