import asyncio
import json
import os
import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel

WAY, URL, KEY = sys.argv[1:]
os.environ.update(OPENAI_BASE_URL=URL, OPENAI_API_KEY=KEY)


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


async def main():
    model = "openai:scripted" if WAY == "default" else OpenAIChatModel("scripted")
    plain = Agent(model)
    with_tools = Agent(model, tools=[weather])

    async with plain.run_stream("Stream?") as streamed:
        pieces = [piece async for piece in streamed.stream_text(delta=True, debounce_by=None)]
    chat = await plain.run("Chat?")
    whole_loop = await with_tools.run("Weather?")
    async with with_tools.run_stream("Weather?") as streamed:
        streamed_loop = await streamed.get_output()
    return {"stream": pieces, "chat": chat.output, "tool_loops": [whole_loop.output, streamed_loop]}


print(json.dumps(asyncio.run(main())))
