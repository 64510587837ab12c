"""The one rule by which OpenAI's requests are read. No process is needed."""

import copy
import dataclasses
import re

import pytest
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat

from lmworker import Error
from lmworker.dialects.completions.request import CHAT, COMPLETIONS, read_completion_request
from lmworker.dialects.errors import describe
from lmworker.protocol.requests import GenerateFields
from lmworker.protocol.validation import validate
from lmworker.settings import ClientSettings
from tests.support.sdk_types import fields_of

LIMITS = ClientSettings()
USER = {"role": "user", "content": "Hi"}
F, G = ({"type": "function", "function": {"name": name}} for name in "fg")
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
PICTURE = "data:image/png;base64,AAAA"

# A field that the SDK gains is in none of these, and fails the test until it is decided.
BOTH_HONOUR = """
    model frequency_penalty presence_penalty logit_bias max_tokens logprobs n seed stop stop[]
    stream stream_options.include_usage temperature top_p user
"""
CHAT_VERDICTS = {
    "honoured": f"""
        {BOTH_HONOUR} max_completion_tokens metadata parallel_tool_calls prompt_cache_key
        reasoning_effort safety_identifier top_logprobs
        messages[].content messages[].name messages[].refusal messages[].tool_call_id
        messages[].content[]<text>.text messages[].content[]<refusal>.refusal
        messages[].content[]<image_url>.image_url.url
        messages[].content[]<image_url>.image_url.detail
        messages[].tool_calls[]<function>.id messages[].tool_calls[]<function>.function.name
        messages[].tool_calls[]<function>.function.arguments
        response_format<json_schema>.json_schema.schema response_format<json_object>.type
        tool_choice tool_choice<function>.function.name
        tool_choice<allowed_tools>.allowed_tools.mode
        tool_choice<allowed_tools>.allowed_tools.tools[]
        tools[]<function>.function.name tools[]<function>.function.description
        tools[]<function>.function.parameters tools[]<function>.function.strict
    """,
    "accepted": """
        prompt_cache_options.mode prompt_cache_options.ttl prompt_cache_retention service_tier
        store stream_options.include_obfuscation verbosity function_call
        messages[].content[]<text>.prompt_cache_breakpoint.mode
        messages[].content[]<text>.prompt_cache_breakpoint.ttl
        messages[].content[]<image_url>.prompt_cache_breakpoint.mode
        messages[].content[]<image_url>.prompt_cache_breakpoint.ttl
        prediction<content>.content prediction<content>.content[]<text>.text
        prediction<content>.content[]<text>.prompt_cache_breakpoint.mode
        prediction<content>.content[]<text>.prompt_cache_breakpoint.ttl
        response_format<text>.type
        response_format<json_schema>.json_schema.name
        response_format<json_schema>.json_schema.description
        response_format<json_schema>.json_schema.strict
    """,
    "refused": """
        audio.format audio.voice audio.voice.id modalities[] function_call.name
        functions[].name functions[].description functions[].parameters
        moderation.model moderation.policy.input.mode moderation.policy.output.mode
        messages[].audio.id messages[].function_call.name messages[].function_call.arguments
        messages[].content[]<input_audio>.input_audio.data
        messages[].content[]<input_audio>.input_audio.format
        messages[].content[]<input_audio>.prompt_cache_breakpoint.mode
        messages[].content[]<input_audio>.prompt_cache_breakpoint.ttl
        messages[].content[]<file>.file.file_data messages[].content[]<file>.file.file_id
        messages[].content[]<file>.file.filename
        messages[].content[]<file>.prompt_cache_breakpoint.mode
        messages[].content[]<file>.prompt_cache_breakpoint.ttl
        messages[].tool_calls[]<custom>.id messages[].tool_calls[]<custom>.custom.name
        messages[].tool_calls[]<custom>.custom.input tool_choice<custom>.custom.name
        tools[]<custom>.custom.name tools[]<custom>.custom.description
        tools[]<custom>.custom.format<text>.type
        tools[]<custom>.custom.format<grammar>.grammar.definition
        tools[]<custom>.custom.format<grammar>.grammar.syntax
        web_search_options.search_context_size
        web_search_options.user_location<approximate>.approximate.city
        web_search_options.user_location<approximate>.approximate.country
        web_search_options.user_location<approximate>.approximate.region
        web_search_options.user_location<approximate>.approximate.timezone
    """,
}
COMPLETIONS_VERDICTS = {
    "honoured": f"{BOTH_HONOUR} prompt prompt[] prompt[][] echo",
    "accepted": "stream_options.include_obfuscation",
    "refused": "best_of suffix",
}
ROUTES = {
    CHAT: (chat.CompletionCreateParamsStreaming, CHAT_VERDICTS),
    COMPLETIONS: (completions.CompletionCreateParamsStreaming, COMPLETIONS_VERDICTS),
}


def translated(route, body):
    """What the gateway makes of a request, with each job as validation leaves it."""
    before = copy.deepcopy(body)
    completion_request = read_completion_request(route, body, LIMITS)
    assert body == before
    jobs = [validate(GenerateFields, request, LIMITS) for request in completion_request.jobs]
    return dataclasses.replace(completion_request, jobs=jobs)


def job_for(**fields):
    [job] = translated(CHAT, {"model": "m", "messages": [USER], **fields}).jobs
    return job


def outcome_of(route, body):
    """A request, or the field that the refusal names."""
    try:
        return translated(route, body)
    except Error as error:
        status, reply = describe(error)
        assert status == 400
        return str(reply["error"]["param"])


def verdict_on(route, field):
    # Some fields have a use only beside these.
    context = {"tools": [F, G], "logprobs": True} if route == CHAT else {}
    bodies = list(field.values)
    if field.path.startswith("response_format") and field.path.endswith(".type"):
        bodies.append({**bodies[0], "response_format": None})  # it has no second value
    outcomes = [outcome_of(route, {**context, **body}) for body in bodies]
    if refused := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        path = re.sub(r"<\w+>", "", field.path).replace("[]", "[0]")
        assert all(path.startswith(name.removesuffix(".type")) for name in refused), field.path
        return "refused"
    return "accepted" if all(outcome == outcomes[0] for outcome in outcomes) else "honoured"


def has_the_old_role(field):
    return field.values[0].get("messages", [{}])[0].get("role") == "function"


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_of_the_sdk_is_honoured_accepted_or_refused_by_name(route):
    kind, verdicts = ROUTES[route]
    found = {
        (field.path, verdict_on(route, field))
        for field in fields_of(kind)
        if not (field.is_null_check or has_the_old_role(field))
    }
    assert found == {(path, verdict) for verdict in verdicts for path in verdicts[verdict].split()}


@pytest.mark.parametrize("route", ROUTES)
def test_null_means_left_out_in_every_optional_field_of_the_sdk(route):
    checks = [field for field in fields_of(ROUTES[route][0]) if field.is_null_check]
    assert "stream_options.include_usage" in {field.path for field in checks}
    for field in checks:
        without, with_null = field.values
        assert outcome_of(route, with_null) == outcome_of(route, without), field.path


def answered(**message):
    return {"messages": [USER, {"role": "assistant", **message}]}


def with_part(**part):
    return {"messages": [{"role": "user", "content": [part]}]}


def picture(**image):
    return with_part(type="image_url", image_url={"url": PICTURE, **image})


def allowing(mode, *tools):
    allowed = {"mode": mode, "tools": list(tools)}
    return {"tools": [F, G], "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (
            {"response_format": {"type": "json_object", "json_schema": None}},
            {"json_schema": {"type": "object"}},
        ),
        ({"logit_bias": {"1": None, "2": 5}}, {"logit_bias": {"2": 5}}),
        ({"chat_template_kwargs": {"a": None, "b": 1}}, {"template_kwargs": {"b": 1}}),
        (with_part(type="text", text="A", image_url=None), with_part(type="text", text="A")),
        (
            with_part(type="text", text="A", cache_control={"type": "ephemeral"}),
            with_part(type="text", text="A"),
        ),
        (
            answered(content="A", provider_specific_fields={}, annotations=[{"type": "url"}]),
            answered(content="A"),
        ),
        (answered(content=None, refusal="No."), answered(content="No.")),
        (answered(content="Well.", refusal="No."), answered(content="Well.\nNo.")),
        (
            answered(tool_calls=[{**CALL, "index": 0, "extra_content": {"a": 1}}]),
            answered(tool_calls=[CALL]),
        ),
        ({"tools": [{**F, "cache_control": {"type": "ephemeral"}}]}, {"tools": [F]}),
        (picture(detail="original"), picture(detail="high")),
        (allowing("required", G), {"tools": [G], "tool_choice": "required"}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"parallel_tool_calls": False, "functions": [], "function_call": "none"}, {}),
        ({"stream_options": {"include_usage": True, "chunk_size": 4}}, {}),
    ],
)
def test_what_clients_send_is_the_job_that_they_mean(sent, meant):
    assert job_for(**sent) == job_for(**meant)


def test_null_stays_where_it_is_the_callers_own_data():
    schema = {"type": "object", "properties": {"a": {"const": None}}, "default": None}
    job = job_for(
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}],
        metadata={"a": None},
    )
    assert job["json_schema"] == schema
    assert job["tools"][0]["function"]["parameters"] == schema
    assert job["metadata"] == {"a": None}


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ({"temprature": 1}, "'temprature': unknown field"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema: "),
        ({"stream_options": {"includeUsage": True}}, "did you mean 'include_usage'"),
        (answered(content="A", toolCalls=[CALL]), "did you mean 'tool_calls'"),
        (answered(content="A", prefix=True), "messages[1].prefix: "),
        (answered(refusal=7), "messages[1].refusal: "),
        ({"messages": [{"role": "function", "name": "f", "content": ""}]}, "messages[0].role: "),
        ({"messages": [{"role": "user", "content": [7]}]}, "messages[0].content[0]: "),
        (with_part(type=["text"]), "messages[0].content[0].type: "),
        (allowing("auto", {"function": {"name": "h"}}), "tool_choice.allowed_tools.tools[0]: "),
        (allowing("any", F), "tool_choice.allowed_tools.mode: "),
    ],
)
def test_what_would_be_lost_or_is_wrong_is_refused_by_name(sent, message):
    with pytest.raises(Error, match=re.escape(message)):
        job_for(**sent)
