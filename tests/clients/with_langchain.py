import functools
import json
import operator
import sys

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

URL, KEY = sys.argv[1:]
model = ChatOpenAI(model="scripted", base_url=URL, api_key=KEY, stream_usage=True)


@tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


def tool_loop(stream):
    with_tools = model.bind_tools([weather])
    messages = [HumanMessage("Weather?")]
    while True:
        if stream:
            reply = functools.reduce(operator.add, with_tools.stream(messages))
        else:
            reply = with_tools.invoke(messages)
        if not reply.tool_calls:
            return reply.text
        messages.append(reply)
        messages += [weather.invoke(call) for call in reply.tool_calls]


def error_of_a_long_prompt():
    try:
        model.invoke("long " * 2000)
    except Exception as error:
        return type(error).__name__


seen = {
    "stream": [chunk.text for chunk in model.stream("Stream?")],
    "chat": model.invoke("Chat?").text,
    "tool_loops": [tool_loop(stream=False), tool_loop(stream=True)],
    "too_long": [error_of_a_long_prompt()],
}
print(json.dumps(seen))
