"""The Messages API, under Anthropic's SDK."""

import base64

import anthropic
import pydantic
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming

from lmworker import EngineError
from lmworker.dialects.anthropic import request as reading
from lmworker.dialects.anthropic.shapes import MessageOptions
from tests.support.sdks import anthropic_for, check_events
from tests.support.waiting import until

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Tromsø"})]
HI = [{"role": "user", "content": "Hi"}]
USUAL = {"model": "scripted", "max_tokens": 500}


@pytest.fixture
def api(served):
    with anthropic_for(served.gateway) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, api):
    def ask(messages=HI, **fields):
        if request.param == "whole":
            return api.messages.create(messages=messages, **USUAL | fields)
        with api.messages.stream(messages=messages, **USUAL | fields) as stream:
            return stream.get_final_message()

    return ask


def said(request):
    return [(message["role"], message["content"]) for message in request["messages"]]


def test_a_message_has_its_text_and_its_counts(api, ask, scripted):
    scripted.reply("Paris 🙂")
    system = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
    message = ask([*HI, *HI], system=system, metadata={"user_id": "7"}, extra_body={"top_k": 5})

    assert [(block.type, block.text) for block in message.content] == [("text", "Paris 🙂")]
    assert (message.stop_reason, message.usage.output_tokens) == ("end_turn", 11)
    [job] = scripted.requests
    assert said(job) == [("system", "Be brief.\nBe kind."), ("user", "Hi\nHi")]
    assert (job["top_k"], job["metadata"]) == (5, {"user_id": "7"})
    counted = api.messages.count_tokens(model="scripted", messages=[*HI, *HI], system=system)
    assert counted.input_tokens == message.usage.input_tokens


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_with_thinking(api, ask, scripted, display):
    scripted.reply("Let me look.", reasoning="Two cities", tool_calls=CALLS)
    fields = {
        "tools": [WEATHER],
        "thinking": {"type": "enabled", "budget_tokens": 1024, "display": display},
    }
    first = ask(**fields)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text) == (
        "" if display == "omitted" else "Two cities",
        "Let me look.",
    )
    assert [(call.name, call.input) for call in calls] == CALLS
    assert (first.stop_reason, first.usage.output_tokens_details.thinking_tokens) == (
        "tool_use",
        10,
    )

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Rain"},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "No data", "is_error": True},
        {"type": "text", "text": "And?"},
    ]
    history = [
        *HI,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = ask(history, **fields)
    job = scripted.requests[1]
    assert said(job)[1:] == [
        *[("assistant", "Let me look."), ("tool", "Rain")],
        *[("tool", "Error:\nNo data"), ("user", "And?")],
    ]
    assert (job["messages"][1]["reasoning"], job["reasoning_effort"]) == ("Two cities", "low")
    assert job["tools"] == [
        {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    ]
    counted = api.messages.count_tokens(model="scripted", messages=history, **fields)
    assert counted.input_tokens == second.usage.input_tokens


def test_the_events_come_in_anthropics_order(api, scripted):
    scripted.reply("Hi", reasoning="Hm", tool_calls=CALLS[:1])
    events = [
        e.to_dict() for e in api.messages.create(messages=HI, tools=[WEATHER], stream=True, **USUAL)
    ]
    check_events("POST", "/v1/messages", events)
    start, stop = "content_block_start", "content_block_stop"
    assert [event.get("delta", {}).get("type", event["type"]) for event in events] == [
        *("message_start", start, "thinking_delta", "signature_delta", stop),
        *(start, "text_delta", stop, start, "input_json_delta", stop),
        *("message_delta", "message_stop"),
    ]


def test_each_ending_has_its_reason(ask, scripted):
    stopped = ask(stop_sequences=["never", "scripted"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "scripted")
    assert stopped.content[0].text == "Hello from a "
    assert ask(max_tokens=3).stop_reason == "max_tokens"
    assert (
        ask([{"role": "user", "content": "x" * 1975}]).stop_reason
        == "model_context_window_exceeded"
    )


def test_a_last_turn_of_the_assistants_is_continued(ask, scripted):
    scripted.reply(" blue")
    message = ask([*HI, {"role": "assistant", "content": "The sky is"}])
    assert (message.content[0].text, scripted.requests[0]["primer"]) == (" blue", "The sky is")


def test_images_documents_formats_and_choices_reach_the_job(api, scripted):
    class Place(pydantic.BaseModel):
        city: str

    data = base64.b64encode(b"picture").decode()
    content = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        {
            "type": "document",
            "title": "Notes",
            "source": {"type": "text", "media_type": "text/plain", "data": "Fjords"},
        },
    ]
    scripted.reply('{"city": "Oslo"}')
    parsed = api.messages.parse(
        messages=[{"role": "user", "content": content}], output_format=Place, **USUAL
    )
    assert parsed.parsed_output == Place(city="Oslo")
    image, document = scripted.requests[0]["messages"][0]["content"]
    assert (image["image_url"]["url"], document["text"]) == (data, "Notes\nFjords")
    assert scripted.requests[0]["json_schema"]["required"] == ["city"]

    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    scripted.reply(tool_calls=CALLS)
    message = api.beta.messages.create(messages=HI, tools=[WEATHER], tool_choice=choice, **USUAL)
    assert [block.type for block in message.content] == ["tool_use"]
    assert scripted.requests[1]["tool_choice"]["function"] == {"name": "weather"}


def test_errors_have_anthropics_shape(api, ask, scripted, served):
    url_image = {"type": "image", "source": {"type": "url", "url": "https://a.example/b.png"}}
    cases = [
        ({"model": "absent"}, anthropic.NotFoundError, "absent.*not_found_error"),
        (
            {"messages": [{"role": "user", "content": "x" * 3000}]},
            anthropic.BadRequestError,
            "prompt is too long",
        ),
        (
            {"tools": [{"type": "web_search_20250305", "name": "s"}]},
            anthropic.BadRequestError,
            "web_search_20250305",
        ),
        (
            {"messages": [{"role": "user", "content": [url_image]}]},
            anthropic.BadRequestError,
            "source.type",
        ),
        ({"stop_sequences": [""]}, anthropic.BadRequestError, "stop_sequences"),
        ({"max_tokens": 0}, anthropic.BadRequestError, "max_tokens"),
        ({"container": "c"}, anthropic.BadRequestError, "container"),
    ]
    for fields, kind, words in cases:
        with pytest.raises(kind, match=words):
            ask(**fields)
    scripted.reply("So far", error=EngineError("it broke"))
    with pytest.raises(anthropic.APIStatusError, match="it broke"):
        ask()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic_for(served.gateway, "wrong").messages.create(messages=HI, **USUAL)


def test_a_key_has_its_tenant_and_its_limits(scripted, served):
    acme = anthropic_for(served.gateway, served.key_of("acme"))
    message = acme.messages.create(messages=HI, **USUAL)
    assert served.client.usage("acme").generation_tokens == message.usage.output_tokens
    served.client.set_limits("acme", tokens_per_day=1)
    with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
        acme.messages.create(messages=HI, **USUAL)
    assert [model.id for model in acme.models.list()] == ["scripted"]


def test_a_caller_who_leaves_cancels_the_job(api, scripted, served):
    scripted.reply("So far", after_pause=" and no more")
    with api.messages.create(messages=HI, stream=True, **USUAL) as stream:
        job = served.client.job(next(stream).message.id.removeprefix("msg_"))
    until(lambda: job.status() == "cancelled")


def test_every_field_of_the_sdk_is_read_refused_or_known_to_have_no_effect():
    known = {*MessageOptions.__annotations__, *reading._NOT_OFFERED, *reading._WITHOUT_EFFECT}
    assert MessageCreateParamsStreaming.__annotations__.keys() <= known | reading.JOB_FIELDS
