"""Other people's clients, through the gateway, against the scripted worker.

Each `with_*` program makes the same requests, and prints what it saw as JSON.
"""

import json
import shutil
import subprocess

import pytest

from lmworker.testing import ScriptedWorker
from tests.clients.environment import NODE_FOLDER, OFFLINE, PYTHON, SOURCES

AI_SDK = [shutil.which("node"), NODE_FOLDER / "with_ai_sdk.js"]
CLIENTS = {
    "litellm": [PYTHON, SOURCES / "with_litellm.py"],
    "langchain": [PYTHON, SOURCES / "with_langchain.py"],
    "pydantic_ai": [PYTHON, SOURCES / "with_pydantic_ai.py"],
    "ai_sdk_openai": [*AI_SDK, "openai"],
    "ai_sdk_compatible": [*AI_SDK, "compatible"],
}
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
