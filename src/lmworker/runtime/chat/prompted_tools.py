"""Tools for a chat format that has none: they are explained in the conversation's own text."""

import json
from typing import Any

from lmworker.tools import Tool

FORMAT = "hermes"
_INSTRUCTIONS = """\
You can use these tools, which are described in JSON:
<tools>
{tools}
</tools>

To use one, answer like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def with_prompted_tools(
    messages: list[dict[str, Any]], tools: list[Tool], has_system: bool
) -> list[dict[str, Any]]:
    """The same conversation in system, user and assistant text alone."""
    told: list[dict[str, Any]] = []
    after_result = False
    for message in map(dict, messages):
        for call in message.pop("tool_calls", ()):
            function = {key: call["function"][key] for key in ("name", "arguments")}
            text = f"<tool_call>\n{_json(function)}\n</tool_call>"
            message["content"] = _joined(message["content"], text, "\n")
        if is_result := message["role"] == "tool":
            opened = _joined("<tool_response>\n", message["content"], "")
            message = {"role": "user", "content": _joined(opened, "\n</tool_response>", "")}
        if after_result and message["role"] == "user":  # turns may have to alternate
            message["content"] = _joined(told.pop()["content"], message["content"], "\n")
        told.append(message)
        after_result = is_result
    if tools:
        text = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
        if told[0]["role"] == "system":
            told[0]["content"] = _joined(told[0]["content"], text, "\n\n")
        elif has_system:
            told.insert(0, {"role": "system", "content": text})
        else:
            told[0]["content"] = _joined(text, told[0]["content"], "\n\n")
    return told


def _json(value: Any) -> str:
    """A value cannot close the tag that it stands in."""
    return json.dumps(value, ensure_ascii=False).replace("</tool", r"<\/tool")


def _joined(first: Any, second: Any, gap: str) -> Any:
    """Content with an image is a list of parts."""
    if isinstance(first, str) and isinstance(second, str):
        return first + gap + second if first and second else first + second
    sides = (
        [{"type": "text", "text": s}] if isinstance(s, str) else s for s in (first, gap, second)
    )
    return [part for side in sides for part in side]
