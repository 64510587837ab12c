"""OpenAI's `tools` and `tool_choice` as a job's."""

from typing import Any

from lmworker.dialects.fields import without_nulls
from lmworker.errors import InvalidRequest
from lmworker.protocol.tools import Tool, check_tools

# A template prints a whole tool, so these would reach the model.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")


def read_tools(fields: dict[str, Any]) -> None:
    """Rewrite those two fields in place."""
    if isinstance(fields.get("tools"), list):
        fields["tools"] = [_read_tool(tool, at) for at, tool in enumerate(fields["tools"])]
    if not isinstance(fields.get("tool_choice"), dict):
        return
    fields["tool_choice"] = without_nulls(fields["tool_choice"])
    if fields["tool_choice"].get("type") == "allowed_tools":
        _narrow(fields, fields["tool_choice"].get("allowed_tools"))


def _read_tool(given: Any, at: int) -> Tool:
    if not isinstance(given, dict):
        raise InvalidRequest("should be an object", field=f"tools[{at}]")
    tool = _without_hints(given)
    if isinstance(tool.get("function"), dict):
        tool["function"] = _without_hints(tool["function"])
    return tool


def _without_hints(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in without_nulls(given).items() if name not in _CACHE_HINTS}


def _narrow(fields: dict[str, Any], allowed: Any) -> None:
    """The job gets only the allowed tools, so the model can call no other."""
    place = "tool_choice.allowed_tools"
    if not isinstance(allowed, dict):
        raise InvalidRequest("should be an object with mode and tools", field=place)
    if allowed.get("mode") not in ("auto", "required"):
        raise InvalidRequest("should be auto or required", field=f"{place}.mode")
    if not isinstance(allowed.get("tools"), list):
        raise InvalidRequest("should be a list", field=f"{place}.tools")
    tools = fields.get("tools", [])
    if not isinstance(tools, list):
        raise InvalidRequest("should be a list", field="tools")
    check_tools(tools)

    offered = {tool["function"]["name"] for tool in tools}
    wanted = set()
    for at, choice in enumerate(allowed["tools"]):
        match choice:
            case {"function": {"name": str(name)}} if name in offered:
                wanted.add(name)
            case _:
                raise InvalidRequest(
                    "should name a function of tools", field=f"{place}.tools[{at}]"
                )
    fields["tools"] = [tool for tool in tools if tool["function"]["name"] in wanted]
    fields["tool_choice"] = allowed["mode"]
