"""JSON schemas, made ready for llguidance."""

from collections.abc import Iterator
from typing import Any

from lmworker.errors import Unsupported
from lmworker.tools import Tool

Schema = dict[str, Any]
# With free white space, a model can write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPENNESS = {"additionalProperties", "patternProperties", "minProperties"}
_NOTES = {"type", "description", "title", "default", "examples"}
_TYPE_NAMES = {str: "string", type(None): "null"}
_MOST_WAYS = 8


def prepared(schema: Schema, field: str) -> Schema:
    """A schema for one line of JSON that has only the properties it names, unless it says more."""
    if "x-guidance" in schema:
        raise Unsupported(f"{field}: the keyword x-guidance is not supported")
    return {**closed(schema), "x-guidance": _LAYOUT}


def closed(schema: Schema) -> Schema:
    """The same without the layout, for any library."""
    return schema if any(map(_combines, _nodes(schema))) else _closed(schema)


def parameters_of(tool: Tool) -> Schema:
    """The schema of a call's arguments. A tool with no parameters takes none."""
    schema = {"type": "object", **(tool["function"].get("parameters") or {})}
    is_bare = not schema.get("properties") and schema.keys() <= {*_NOTES, "properties", "required"}
    return (
        {**schema, "additionalProperties": False}
        if is_bare and not schema.get("required")
        else schema
    )


def text_parameters(tool: Tool, is_strict: bool) -> dict[str, bool]:
    """Those that a format with tags writes without quotes, and whether each may be null.

    Under a grammar, any but the plainest string is written as JSON, which can enforce its schema.
    """
    root, found = parameters_of(tool), {}
    properties = root.get("properties")
    for name, schema in properties.items() if isinstance(properties, dict) else ():
        if not is_strict:
            if (types := _types(schema, root)) - {"null"} == {"string"}:
                found[name] = "null" in types
        elif (
            isinstance(schema, dict)
            and schema.get("type") == "string"
            and schema.keys() <= {*_NOTES, "enum"}
        ):
            found[name] = False
    return found


def _types(schema: Any, root: Schema, depth: int = 3) -> set[str]:
    """The JSON types of a value, through the unions and references that pydantic writes."""
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return set(map(str, names))
        case {"enum": list(values)}:
            return {_TYPE_NAMES.get(type(value), "other") for value in values}
        case {"const": str()}:
            return {"string"}
        case {"anyOf": list(ways)} | {"oneOf": list(ways)} | {"allOf": list(ways)} if depth:
            return {name for way in ways[:_MOST_WAYS] for name in _types(way, root, depth - 1)}
        case {"$ref": str(path)} if depth and path.count("/") == 2:
            _, section, name = path.split("/")
            if isinstance(root.get(section), dict):
                return _types(root[section].get(name), root, depth - 1)
    return {"other"}


def _combines(node: Schema) -> bool:
    """Whether an object's properties could be spread over several schemas."""
    beside = node.keys() & {"anyOf", "$ref"} and node.keys() & {"properties", "required"}
    return bool(beside or node.keys() & {"allOf", "oneOf"})


def _nodes(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list):
        for value in schema.values() if isinstance(schema, dict) else schema:
            yield from _nodes(value)


def _closed(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key in node.keys() & {"items", "prefixItems", "anyOf", "additionalProperties"}:
        node[key] = _closed(node[key])
    for key in node.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(node[key], dict):
            node[key] = {name: _closed(value) for name, value in node[key].items()}
    named, required = node.get("properties"), node.get("required", [])
    is_listed = isinstance(named, dict) and named and isinstance(required, list)
    if (
        is_listed
        and not node.keys() & _OPENNESS
        and all(str(n) in node["properties"] for n in required)
    ):
        node["additionalProperties"] = False
    return node
