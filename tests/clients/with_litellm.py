import json
import sys

import litellm

URL, KEY = sys.argv[1:]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
litellm.suppress_debug_info = True


def complete(messages, **fields):
    return litellm.completion("openai/scripted", messages, api_base=URL, api_key=KEY, **fields)


def asking(text):
    return [{"role": "user", "content": text}]


def tool_loop(stream):
    messages = asking("Weather?")
    while True:
        reply = complete(messages, tools=TOOLS, stream=stream)
        if stream:
            reply = litellm.stream_chunk_builder(list(reply))
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump())
        for call in message.tool_calls:
            city = json.loads(call.function.arguments)["city"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Rain in {city}"})


def error_of_a_long_prompt(stream):
    try:
        list(complete(asking("long " * 2000), stream=stream))
    except Exception as error:
        return type(error).__name__


chunks = complete(asking("Stream?"), stream=True)
seen = {
    "stream": [chunk.choices[0].delta.content or "" for chunk in chunks],
    "chat": complete(asking("Chat?")).choices[0].message.content,
    "tool_loops": [tool_loop(stream=False), tool_loop(stream=True)],
    "too_long": [error_of_a_long_prompt(stream=False), error_of_a_long_prompt(stream=True)],
}
print(json.dumps(seen))
