"""Other people's clients, through the gateway, against the scripted worker.

Each `with_*` program makes the same requests, and prints what it saw as JSON.
"""

import json
import shutil
import subprocess

import pytest

from lmworker.testing import ScriptedWorker
from tests.clients.environment import NODE_FOLDER, OFFLINE, PYTHON, SOURCES

NODE = shutil.which("node")
AI_SDK = [NODE, NODE_FOLDER / "with_ai_sdk.js"]
CLIENTS = {
    "litellm": [PYTHON, SOURCES / "with_litellm.py"],
    "langchain": [PYTHON, SOURCES / "with_langchain.py"],
    "pydantic_ai_chat": [PYTHON, SOURCES / "with_pydantic_ai.py", "chat"],
    "ai_sdk_chat": [*AI_SDK, "chat"],
    "ai_sdk_compatible": [*AI_SDK, "compatible"],
}
OF_RESPONSES = {
    "agents_sdk": [PYTHON, SOURCES / "with_agents_sdk.py", "default"],
    "agents_sdk_with_previous_id": [PYTHON, SOURCES / "with_agents_sdk.py", "previous"],
    "pydantic_ai": [PYTHON, SOURCES / "with_pydantic_ai.py", "default"],
    "ai_sdk": [*AI_SDK, "default"],
}
CLIENTS |= OF_RESPONSES
CONTEXT_ERRORS = {
    "litellm": ["ContextWindowExceededError", "ContextWindowExceededError"],
    "langchain": ["OpenAIContextOverflowError"],
}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Tromsø"})]


@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_chats_streams_and_runs_a_tool_loop(name, server, fleet, tmp_path):
    gateway = fleet.serve("gateway", api_keys="key")
    with ScriptedWorker(redis_url=server.url, max_context=4000, step=0.02) as model:
        model.reply("One word at a time 🙂", when="Stream?")
        model.reply("Hello, wörld", when="Chat?")
        for answer in ("Take a coat.", "Take two coats."):
            model.reply(reasoning="I should look.", tool_calls=CALLS, when="Weather?")
            model.reply(answer, when="Rain in Tromsø")
        ran = subprocess.run(
            [*CLIENTS[name], f"{gateway.url}/v1", "key"],
            env={**OFFLINE, "HOME": str(tmp_path)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=180,
        )

    assert ran.returncode == 0, ran.stderr
    assert ("POST /v1/responses" in gateway.log) == (name in OF_RESPONSES)
    seen = json.loads(ran.stdout.splitlines()[-1])
    assert seen["chat"] == "Hello, wörld"
    assert "".join(seen["stream"]) == "One word at a time 🙂"
    assert seen["tool_loops"] == ["Take a coat.", "Take two coats."]
    assert seen.get("too_long") == CONTEXT_ERRORS.get(name)

    second_turns = [job["messages"] for job in model.requests if len(job["messages"]) > 1]
    assert len(second_turns) == 2
    for _, assistant, *results in second_turns:
        calls = assistant["tool_calls"]
        functions = [call["function"] for call in calls]
        assert [(each["name"], json.loads(each["arguments"])) for each in functions] == CALLS
        assert [result["tool_call_id"] for result in results] == [call["id"] for call in calls]
        assert [result["content"] for result in results] == ["Rain in Oslo", "Rain in Tromsø"]


def test_a_typescript_client_is_generated_from_the_schema(server, fleet, tmp_path):
    def node(*arguments):
        environment = {**OFFLINE, "HOME": str(tmp_path)}
        options = {"cwd": NODE_FOLDER, "env": environment, "capture_output": True, "text": True}
        ran = subprocess.run([NODE, *arguments], timeout=180, **options)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    gateway = fleet.serve("gateway", api_keys="key")
    node(
        "node_modules/.bin/openapi-typescript", f"{gateway.url}/openapi.json", "-o", "lmworker.d.ts"
    )
    strictly = ["--strict", "--target", "es2022", "--module", "nodenext"]
    node("node_modules/.bin/tsc", *strictly, "with_generated_types.ts")
    with ScriptedWorker(redis_url=server.url) as model:
        seen = json.loads(node("with_generated_types.js", gateway.url, "key"))
    assert seen == {"texts": [model.default_reply] * 4, "param": "max_output_tokens"}
