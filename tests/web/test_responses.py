"""The Responses API, under OpenAI's SDK."""

import base64
import json
from typing import get_args

import httpx2
import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent, ToolParam
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints

from lmworker import ChunkEvent, DoneEvent, EngineError, StartEvent, Timings
from lmworker.dialects.responses import request as reading
from lmworker.dialects.responses.replies import ResponseReplies
from lmworker.dialects.responses.shapes import ResponseOptions
from tests.support.scripted import text_for
from tests.support.sdks import check, check_events, openai_for
from tests.support.waiting import until

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Tromsø"})]
PICTURE = "data:image/png;base64," + base64.b64encode(b"picture").decode()
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def create(api, input="Hi", **fields):
    return api.responses.create(model="scripted", input=input, **fields)


def as_json(events):
    found = [event.to_dict() for event in events]
    check_events("POST", "/v1/responses", found)
    return found


def said(request):
    return [(message["role"], message["content"]) for message in request["messages"]]


def ended(api, response_id):
    def look():
        response = api.responses.retrieve(response_id)
        return response.status not in ("queued", "in_progress") and response

    return until(look)


def refusal(api, **fields):
    with pytest.raises(openai.APIStatusError) as raised:
        api.post("/responses", body={"model": "scripted", "input": "Hi", **fields}, cast_to=object)
    return raised.value.status_code, raised.value.code, raised.value.param


def test_a_response_is_made_retrieved_listed_and_deleted(api, scripted, served):
    scripted.reply("Paris 🙂", reasoning="Think it over")
    fields = {"temperature": 0.5, "max_output_tokens": 99, "metadata": {"order": "17"}}
    response = create(api, "Capital?", instructions="Be brief.", **fields)

    assert (response.status, response.output_text) == ("completed", "Paris 🙂")
    assert response.output[0].content[0].text == "Think it over"
    assert response.model_dump(include=set(fields)) == fields
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (26, 13)
    assert usage.input_tokens == served.client.usage().prompt_tokens
    [job] = scripted.requests
    assert said(job) == [("system", "Be brief."), ("user", "Capital?")]
    assert (job["temperature"], job["max_tokens"]) == (0.5, 99)
    counted = api.responses.input_tokens.count(
        model="scripted", input="Capital?", instructions="Be brief."
    )
    assert counted.input_tokens == usage.input_tokens

    assert api.responses.retrieve(response.id) == response
    [item] = api.responses.input_items.list(response.id)
    assert (item.role, item.content[0].text) == ("user", "Capital?")
    api.responses.delete(response.id)
    for gone in (api.responses.retrieve, api.responses.delete, api.responses.input_items.list):
        with pytest.raises(openai.NotFoundError):
            gone(response.id)
    assert served.redis.keys("lmworker:job:*") == []


@pytest.mark.parametrize("summary", [None, "auto"])
def test_a_stream_builds_what_retrieve_returns(api, scripted, summary):
    scripted.reply("Let me look.", reasoning="Two cities here", tool_calls=CALLS)
    asked = {"tools": [WEATHER], "reasoning": {"summary": summary}}
    with api.responses.stream(model="scripted", input="Weather?", **asked) as stream:
        events = list(stream)
        final = stream.get_final_response()

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    kinds = [item.type for item in final.output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]
    thought = (
        "response.reasoning_summary_text.delta" if summary else "response.reasoning_text.delta"
    )
    assert "".join(event.delta for event in events if event.type == thought) == "Two cities here"
    assert [(call.name, json.loads(call.arguments)) for call in final.output[2:]] == CALLS
    again = as_json(api.responses.retrieve(final.id, stream=True))
    assert again[-1]["response"] == api.responses.retrieve(final.id).to_dict()
    assert [event["type"] for event in again] == [event.type for event in events]


@pytest.mark.parametrize("way", ["previous", "items", "references", "encoded"])
def test_a_tool_loop_gives_the_model_the_same_conversation_in_every_way(api, scripted, way):
    scripted.reply("Let me look.", reasoning="Two cities", tool_calls=CALLS)
    scripted.reply("Take a coat.")
    is_stateless = way == "encoded"
    include = ["reasoning.encrypted_content"] * is_stateless
    first = create(
        api,
        "Weather?",
        tools=[WEATHER],
        instructions="Once.",
        include=include,
        store=not is_stateless,
    )
    calls = first.output[2:]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Rain"} for c in calls
    ]
    output = [item.model_dump() for item in first.output]
    if way == "references":
        output = [{"type": "item_reference", "id": item["id"]} for item in output]
    if is_stateless:
        output[0]["content"] = None

    if way == "previous":
        second = create(api, results, previous_response_id=first.id, tools=[WEATHER])
    else:
        second = create(
            api, [{"role": "user", "content": "Weather?"}, *output, *results], tools=[WEATHER]
        )

    assert second.output_text == "Take a coat."
    job = scripted.requests[1]
    assert said(job) == [
        ("user", "Weather?"),
        ("assistant", "Let me look."),
        *[("tool", "Rain")] * 2,
    ]
    assistant = job["messages"][1]
    assert assistant["reasoning"] == "Two cities"
    assert [call["id"] for call in assistant["tool_calls"]] == [call.call_id for call in calls]
    listed = list(api.responses.input_items.list(second.id, limit=2, order="asc"))
    assert len({item.id for item in listed}) == 7
    assert [item.id for item in api.responses.input_items.list(second.id)][::-1] == [
        i.id for i in listed
    ]


def test_a_conversation_outlives_its_earlier_responses(api, scripted):
    first = create(api, "One")
    second = create(api, "Two", previous_response_id=first.id)
    api.responses.delete(first.id)
    create(api, "Three", previous_response_id=second.id)
    assert [text for role, text in said(scripted.requests[-1]) if role == "user"] == [
        "One",
        "Two",
        "Three",
    ]
    assert refusal(api, previous_response_id=first.id) == (404, "not_found", "previous_response_id")
    assert refusal(api, input=[{"id": first.output[0].id}]) == (404, "not_found", "input[0].id")


def test_a_few_references_cannot_stand_for_more_than_a_request_may_hold(api, scripted):
    large = {"type": "input_image", "image_url": PICTURE + " " * 2**20}
    first = create(api, [{"role": "user", "content": [large]}])
    [item] = api.responses.input_items.list(first.id)
    assert refusal(api, input=[{"id": item.id}] * 5000)[:2] == (413, "too_large")


def test_images_formats_and_choices_reach_the_job(api, scripted):
    class Place(pydantic.BaseModel):
        city: str

    scripted.reply('{"city": "Oslo"}')
    content = [
        {"type": "input_text", "text": "Where?"},
        {"type": "input_image", "image_url": PICTURE, "detail": "low"},
    ]
    parsed = api.responses.parse(
        model="scripted", input=[{"role": "user", "content": content}], text_format=Place
    )
    assert parsed.output_parsed == Place(city="Oslo")
    job = scripted.requests[0]
    assert job["json_schema"]["required"] == ["city"]
    assert job["messages"][0]["content"][1]["image_url"] == {"url": PICTURE, "detail": "low"}

    only = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "b"}]}
    tools = [WEATHER, {**WEATHER, "name": "b"}]
    more = {"parallel_tool_calls": False, "reasoning": {"effort": "low"}, "extra_body": {"seed": 4}}
    create(api, tools=tools, tool_choice=only, **more)
    job = scripted.requests[1]
    assert [tool["function"]["name"] for tool in job["tools"]] == ["b"]
    assert (job["parallel_tool_calls"], job["reasoning_effort"], job["seed"]) == (False, "low", 4)


def test_logprobs_join_to_the_text(api, scripted):
    scripted.reply("né ok")
    events = as_json(create(api, include=["message.output_text.logprobs"], stream=True))
    streamed = [entry for event in events if "delta" in event for entry in event["logprobs"]]
    [part] = api.responses.retrieve(events[0]["response"]["id"]).to_dict()["output"][0]["content"]
    assert streamed == part["logprobs"]
    assert bytes(byte for entry in streamed for byte in entry["bytes"]).decode() == "né ok"


def test_each_ending_has_its_status(api, scripted):
    cut = create(api, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output_text, cut.output[0].status) == ("Hel", "incomplete")

    scripted.reply("So far", error=EngineError("it broke"))
    last = as_json(create(api, stream=True))[-1]
    assert (last["type"], last["response"]["error"]["type"]) == ("response.failed", "engine_error")
    assert api.responses.retrieve(last["response"]["id"]).to_dict() == last["response"]

    for stream in (False, True):
        assert refusal(api, input="long " * 999, stream=stream) == (
            400,
            "context_length_exceeded",
            "input",
        )
    failed = ended(api, create(api, "long " * 999, background=True).id)
    assert (failed.status, failed.error.code, failed.error.param) == (
        "failed",
        "invalid_prompt",
        "input",
    )


def test_a_background_response_outlives_its_stream_and_can_be_cancelled(api, scripted):
    scripted.reply("So far", after_pause=" and no more")
    with create(api, background=True, stream=True) as stream:
        created, queued = next(stream), next(stream)
        next(event for event in stream if getattr(event, "delta", "").endswith("far"))
    assert (created.response.status, queued.type) == ("queued", "response.queued")
    response_id = created.response.id
    assert api.responses.retrieve(response_id).status == "in_progress"
    assert refusal(api, previous_response_id=response_id) == (
        400,
        "invalid_request",
        "previous_response_id",
    )

    cancelled = api.responses.cancel(response_id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "So far")
    assert api.responses.cancel(response_id) == cancelled
    assert (
        as_json(api.responses.retrieve(response_id, stream=True))[-1]["response"]
        == cancelled.to_dict()
    )


def test_a_caller_who_leaves_cancels_a_response_that_is_not_in_the_background(api, scripted):
    scripted.reply("So far", after_pause=" and no more")
    with create(api, stream=True) as stream:
        response_id = next(stream).response.id
    assert ended(api, response_id).status == "cancelled"


def test_one_idempotency_key_is_one_background_response(api, scripted):
    again = {"background": True, "extra_headers": {"Idempotency-Key": "order 17"}}
    first = ended(api, create(api, **again).id)
    assert (create(api, **again), len(scripted.requests)) == (first, 1)


def test_store_and_retention_are_respected(api, scripted, served):
    unstored = create(api, store=False)
    until(lambda: not served.redis.keys("lmworker:job:*"))
    assert served.client.usage().jobs == 1
    brief = create(api, extra_body={"retention": 1})
    until(lambda: not served.redis.keys("lmworker:job:*"))
    for response in (unstored, brief):
        with pytest.raises(openai.NotFoundError):
            api.responses.retrieve(response.id)


def test_a_response_is_retrieved_after_its_events_have_gone(api, scripted, served):
    response = create(api)
    served.redis.delete(f"lmworker:job:{response.id}:events")
    assert api.responses.retrieve(response.id) == response
    with pytest.raises(openai.NotFoundError, match="events"):
        api.responses.retrieve(response.id, stream=True)


def test_a_response_belongs_to_its_key_or_its_tenant(api, scripted, served):
    acme, acme_too, rival = (
        openai_for(served.gateway, served.key_of(t)) for t in ("acme", "acme", "rival")
    )
    own, theirs = create(api), create(acme)
    assert acme_too.responses.retrieve(theirs.id) == theirs
    assert served.client.usage("acme").jobs == 1
    for stranger, response in (
        (rival, theirs),
        (api, theirs),
        (openai_for(served.gateway, "other"), own),
    ):
        calls = stranger.responses
        for call in (calls.retrieve, calls.cancel, calls.delete, calls.input_items.list):
            with pytest.raises(openai.NotFoundError):
                call(response.id)
        assert refusal(stranger, previous_response_id=response.id)[0] == 404
        assert refusal(stranger, input=[{"id": response.output[0].id}])[0] == 404
    served.client.set_limits("acme", tokens_per_day=1)
    for background in (False, True):
        assert refusal(acme, background=background) == (429, "quota_exceeded", "tokens_per_day")
    assert refusal(rival, tenant="acme")[:2] == (403, "forbidden")


def test_a_later_format_is_refused(api, scripted, served):
    response = create(api)
    served.redis.hset(f"lmworker:job:{response.id}:record", "response", '{"v": 2}')
    with pytest.raises(openai.BadRequestError, match="later release"):
        api.responses.retrieve(response.id)


def test_what_is_not_offered_or_is_wrong_is_refused_by_name(api, scripted):
    def user(*parts):
        return {"input": [{"role": "user", "content": list(parts)}]}

    cases = [
        ({"conversation": "conv_1"}, "unsupported", "conversation"),
        ({"prompt": {"id": "p"}}, "unsupported", "prompt"),
        ({"tool_choice": {"type": "file_search"}}, "unsupported", "tool_choice.type"),
        ({"tools": [{**WEATHER, "defer_loading": True}]}, "unsupported", "tools[0].defer_loading"),
        ({"input": [{"type": "web_search_call", "id": "w"}]}, "unsupported", "input[0].type"),
        (user({"type": "input_file", "file_id": "f"}), "unsupported", "input[0].content[0].type"),
        (
            user({"type": "input_image", "file_id": "f"}),
            "unsupported",
            "input[0].content[0].file_id",
        ),
        (
            user({"type": "input_image", "image_url": "https://a.example/b"}),
            "invalid_request",
            "input",
        ),
        (user({"type": "input_text"}), "invalid_request", "input[0].content[0].text"),
        (
            {"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]},
            "invalid_request",
            "input",
        ),
        ({"input": 7}, "invalid_request", "input"),
        ({"input": []}, "invalid_request", "input"),
        ({"instructions": "\ud800"}, "invalid_request", None),
        ({"max_output_tokens": 0}, "invalid_request", "max_output_tokens"),
        ({"max_output_tokens": 5, "max_tokens": 6}, "invalid_request", None),
        ({"max_output_token": 5}, "invalid_request", None),
        ({"text": {"format": {"type": "json_schema"}}}, "invalid_request", "text.format.schema"),
    ]
    url = f"{api.base_url}responses"
    for fields, code, param in cases:
        body = json.dumps({"model": "scripted", "input": "Hi", **fields})
        reply = httpx2.post(url, content=body, headers={"x-api-key": "key"})
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (400, code), error
        assert param in (None, error["param"]), error
    assert scripted.requests == []


def test_every_hosted_tool_of_the_sdk_is_refused_by_its_name(api):
    names = {
        name for tool in get_args(ToolParam) for name in get_args(get_type_hints(tool)["type"])
    }
    assert "web_search" in names
    for name in names - {"function"}:
        with pytest.raises(openai.BadRequestError, match=name):
            create(api, tools=[{"type": name}])


def test_every_field_of_the_sdk_is_read_refused_or_known_to_have_no_effect():
    known = {*ResponseOptions.__annotations__, *reading._NOT_OFFERED, *reading._WITHOUT_EFFECT}
    assert ResponseCreateParamsStreaming.__annotations__.keys() <= known


def test_the_schema_takes_a_request_and_refuses_a_wrong_one():
    body = {
        "model": "m",
        "input": [{"role": "user", "content": "Hi"}],
        "tools": [WEATHER],
        "seed": 1,
    }
    check("POST", "/v1/responses", "request", body)
    with pytest.raises(Exception, match="not valid"):
        check("POST", "/v1/responses", "request", {**body, "input": [{"role": "nobody"}]})


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_chunks = st.fixed_dictionaries(
    {"text": st.sampled_from(["", "a"])},
    optional={"reasoning": st.just("r"), "tool_calls": st.just([CALL])},
)


@given(
    st.lists(_chunks, max_size=6),
    st.sampled_from(["stop", "length", "cancelled"]),
    st.integers(-1, 30),
)
def test_any_order_of_chunks_gives_a_sound_stream_that_resumes_anywhere(
    chunks, reason, starting_after
):
    asked = reading.read_response_request({"model": "m", "input": "Hi", "background": True})
    head = asked.head("resp_1", asked.job(asked.items))
    timings = Timings(queue_seconds=0, first_token_seconds=0, total_seconds=1)
    counts = {"prompt_tokens": 1, "generation_tokens": 1, "cached_tokens": 0}
    events = [
        StartEvent(job_id="j", seq=1, model="m", worker="w", seed=0, prompt_tokens=1),
        *(ChunkEvent(job_id="j", seq=2, token_ids=[], **chunk) for chunk in chunks),
        DoneEvent(job_id="j", seq=3, finish_reason=reason, timings=timings, **counts),
    ]

    def stream(after):
        replies = ResponseReplies(head, starting_after=after)
        return [each for event in events for each in replies.events(0, event)]

    whole = stream(-1)
    assert stream(starting_after) == whole[starting_after + 1 :]
    for event in whole:
        EVENT.validate_python(event)
    output = whole[-1]["response"]["output"]
    changes = [(e["type"].rpartition(".")[2], e["output_index"]) for e in whole if "item" in e]
    assert changes == [(change, at) for at in range(len(output)) for change in ("added", "done")]
    assert all(output[e["output_index"]]["id"] == e["item_id"] for e in whole if "item_id" in e)
    text = "".join(item["content"][0]["text"] for item in output if item["type"] == "message")
    assert text == "".join(chunk["text"] for chunk in chunks)


def test_a_stream_resumes_on_another_replica_after_the_gateway_and_the_worker_are_killed(fleet):
    worker = fleet.worker()
    first, second = (fleet.serve("gateway", api_keys="key") for _ in range(2))
    asked = {"max_output_tokens": 200, "extra_body": {"seed": 3}}
    seen = []

    def read(stream):
        for event in stream:
            seen.append(event.to_dict())
            if len(seen) == 10:
                first.kill(), worker.kill()

    with pytest.raises((httpx2.TransportError, openai.APIConnectionError)):
        read(create(openai_for(first), background=True, stream=True, **asked))
    fleet.start()
    api, response_id = openai_for(second), seen[0]["response"]["id"]
    read(
        api.responses.retrieve(response_id, stream=True, starting_after=seen[-1]["sequence_number"])
    )

    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    assert "".join(event.get("delta", "") for event in seen) == text_for(3, 200)
    assert as_json(api.responses.retrieve(response_id, stream=True)) == seen
    assert "resume" in [event.type for event in fleet.client().job(response_id).events()]
