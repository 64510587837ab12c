from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmworker import ConfigError, InvalidRequest
from lmworker.runtime.decoder import Decoder
from lmworker.runtime.renderers.hf import HFRenderer
from tests.support.models import tiny_tokenizer

BOS = 1
HELLO = [{"role": "user", "content": "hello"}]
WITH_BOS = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
PLAIN = HFRenderer(tiny_tokenizer())


def test_there_is_one_bos_whoever_writes_it():
    renderer = HFRenderer(tiny_tokenizer(), WITH_BOS)
    rendered = renderer.render({"messages": HELLO})
    for ids in (
        rendered.token_ids,
        renderer.encode(rendered.formatted_prompt, True),
        PLAIN.render({"messages": HELLO}).token_ids,
    ):
        assert (ids[0], ids.count(BOS)) == (BOS, 1)
    assert BOS not in renderer.encode("hello", False)


def test_a_primers_last_space_survives_a_template_that_trims(shared_data):
    [path] = (shared_data / "chat-templates").glob("*Llama-3.1*")
    renderer = HFRenderer(tiny_tokenizer(), path.read_text())
    opened = renderer.render({"messages": HELLO}).formatted_prompt
    primed = renderer.render({"messages": HELLO, "primer": "OK! "})
    assert primed.formatted_prompt == opened + "OK! "
    assert renderer.decode(primed.token_ids).endswith("\n\nOK! ")


def test_content_in_parts_is_the_same_as_in_one_string():
    parts = [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]
    in_parts = PLAIN.render({"messages": [{"role": "user", "content": parts}]})
    assert in_parts == PLAIN.render({"messages": HELLO})


def test_a_templates_own_refusal_reaches_the_caller():
    template = "{{ raise_exception('One turn only') if messages[1:] }}" + WITH_BOS
    with pytest.raises(InvalidRequest, match=r"messages: .*One turn only"):
        HFRenderer(tiny_tokenizer(), template).render({"messages": HELLO * 2})


@pytest.mark.parametrize("template", ["", "{% for %}", "Nothing of the user's"])
def test_a_useless_template_is_refused_at_load(template):
    with pytest.raises(ConfigError, match="chat_template: "):
        HFRenderer(tiny_tokenizer(), template)


@given(st.text("the é🙂\n", min_size=1, max_size=8), st.text("the aé🙂\n", max_size=20))
def test_the_decoder_keeps_the_spaces_that_sentencepiece_drops_at_a_start(prompt, answer):
    decoder = Decoder(PLAIN.decode, PLAIN.encode("a" + prompt, False))
    pieces = [decoder.add(token) for token in PLAIN.encode_continuation(answer)]
    assert ("".join(pieces), decoder.flush()) == (answer, "")


def test_threads_share_a_renderer():
    messages = [{"role": "user", "content": "a</s>" * 200}]

    def work(_):
        return PLAIN.render({"messages": messages}).token_ids, PLAIN.encode("a</s>" * 200, True)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(100))) == [work(0)] * 100
