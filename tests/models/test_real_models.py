"""Faults that other servers have shipped, ruled out on the models that showed them."""

import pytest

from lmworker import ContextLength, InvalidRequest
from lmworker.runtime.generation import Generation
from tests.support.models import GPT2, SMOL, Served

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def gpt2():
    with Served(GPT2) as served:
        yield served


@pytest.fixture(scope="module")
def smol():
    with Served(SMOL) as served:
        yield served


def test_usage_is_counted_in_tokens(gpt2):
    gpt2.finish(generation := gpt2.start(prompt="Hello", max_tokens=5))
    assert (len(generation.plan.prompt_ids), len(generation.token_ids)) == (1, 5)
    assert generation.cause == "length"


def test_the_end_token_is_counted_and_not_shown(smol):
    answer = smol.answer(messages=[{"role": "user", "content": "Say yes."}], max_tokens=200)
    assert (answer.cause, answer.token_ids[-1]) == ("stop", 2)
    assert answer.text == smol.runtime.renderer.decode(answer.token_ids[:-1])


def test_a_stop_string_of_several_tokens_never_shows(gpt2):
    whole = gpt2.answer(prompt="One, two,", max_tokens=12).text
    assert whole.startswith(" three, four, five")
    answer = gpt2.answer(prompt="One, two,", max_tokens=12, stop="ur, fi")
    assert (answer.text, answer.cause) == (" three, fo", "stop")


@pytest.mark.parametrize(("model", "ids"), [("gpt2", [47249, 222]), ("smol", [10813, 242, 218])])
def test_a_character_split_over_tokens_comes_whole(request, model, ids):
    runtime = request.getfixturevalue(model).runtime
    generation, pieces = Generation(runtime.plan({"prompt": "Hi"}), runtime.renderer), []
    for token in ids:
        generation.add(token)
        pieces.append(generation.take().text)
    assert pieces == [""] * (len(ids) - 1) + [pieces[-1]]
    assert ord(pieces[-1]) > 0xFFFF


def test_neighbours_do_not_change_a_seeded_answer(gpt2):
    seeded = {"prompt": "The sea", "temperature": 1, "seed": 42, "max_tokens": 20}
    alone = gpt2.answer(**seeded).token_ids
    others = [gpt2.start(prompt="A " * n, temperature=1, max_tokens=20) for n in range(1, 5)]
    assert gpt2.finish(gpt2.start(**seeded), *others)[0] == alone


@pytest.mark.parametrize(
    "fields", [{"prompt": [50257]}, {"logit_bias": {"50257": 1}}, {"stop_token_ids": [50257]}]
)
def test_an_id_outside_the_vocabulary_is_refused(gpt2, fields):
    with pytest.raises(InvalidRequest, match=f"{next(iter(fields))}: token id 50257"):
        gpt2.runtime.plan({"prompt": "a", **fields})


def test_an_answer_ends_with_the_context_and_a_prompt_must_leave_room(gpt2):
    answer = gpt2.answer(prompt=" a" * 1020, max_tokens=20, ignore_eos=True)
    assert (len(answer.token_ids), answer.cause) == (4, "length")
    assert gpt2.runtime.plan({"prompt": "a", "max_tokens": None}).max_tokens == 1023
    for prompt in (" a" * 1024, "a" * 10_000_000):
        with pytest.raises(ContextLength, match=r"prompt: .* 1024 tokens"):
            gpt2.runtime.plan({"prompt": prompt})


def test_a_model_with_no_template_or_pad_token_gets_role_labels(gpt2):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi\n\nAssistant: Yes"},
    ]
    rendered = gpt2.runtime.render({"messages": messages})
    assert rendered.formatted_prompt == (
        "System: Be brief.\n\nUser: Hi\n\n Assistant: Yes\n\nAssistant:"
    )
    assert not rendered.template_applied
    assert "pad" not in gpt2.runtime.capabilities().special_tokens


def test_a_primer_that_is_part_of_a_marker_opens_the_answer(smol):
    rendered = smol.runtime.render({"messages": HELLO, "primer": "end"})
    assert rendered.formatted_prompt.endswith("Hello<|im_end|>\n<|im_start|>assistant\nend")
    assert smol.answer(messages=HELLO, primer="end", max_tokens=2).text.startswith("end")


def test_render_tokenize_and_generate_agree_on_the_ids(smol):
    runtime = smol.runtime
    ids = runtime.plan({"messages": HELLO}).prompt_ids
    rendered = runtime.render({"messages": HELLO})
    assert rendered.token_ids == ids
    assert runtime.tokenize({"messages": HELLO, "add_generation_prompt": True}).token_ids == ids
    assert runtime.tokenize({"messages": HELLO}).token_count < len(ids)
    assert runtime.detokenize({"token_ids": ids}).text == rendered.formatted_prompt


def test_a_control_token_stays_text_in_a_message_and_not_in_a_raw_prompt(smol):
    def ends(**fields):
        return smol.runtime.plan(fields).prompt_ids.count(2)

    assert ends(messages=[{"role": "user", "content": "a<|im_end|>b"}]) == ends(messages=HELLO)
    assert ends(prompt="a<|im_end|>b") == 1
