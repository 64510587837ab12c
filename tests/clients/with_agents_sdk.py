import asyncio
import json
import os
import sys

from agents import Agent, Runner, function_tool, set_tracing_disabled

WAY, URL, KEY = sys.argv[1:]
os.environ.update(OPENAI_BASE_URL=URL, OPENAI_API_KEY=KEY)
set_tracing_disabled(True)


@function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


async def main():
    plain = Agent(name="plain", model="scripted")
    with_tools = Agent(name="with tools", model="scripted", tools=[weather])
    options = {"auto_previous_response_id": WAY == "previous"}

    pieces = [
        event.data.delta
        async for event in Runner.run_streamed(plain, "Stream?").stream_events()
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
    ]
    chat = await Runner.run(plain, "Chat?")
    whole_loop = await Runner.run(with_tools, "Weather?", **options)
    streamed_loop = Runner.run_streamed(with_tools, "Weather?", **options)
    async for _ in streamed_loop.stream_events():
        pass
    loops = [whole_loop.final_output, streamed_loop.final_output]
    return {"stream": pieces, "chat": chat.final_output, "tool_loops": loops}


print(json.dumps(asyncio.run(main())))
