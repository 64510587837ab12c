"""The OpenAPI document, from the routes' declarations and the types that they name."""

import inspect
import re
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from lmworker.dialects.anthropic.request import MESSAGES
from lmworker.dialects.anthropic.shapes import AnthropicError
from lmworker.dialects.errors import ErrorReply
from lmworker.dialects.fields import Json
from lmworker.gateway.route import JobBody, Route

_REFERENCE = "#/components/schemas/{model}"
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_IDEMPOTENCY_KEY = {"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}}


def document(routes: Sequence[Route]) -> Json:
    """The whole document."""
    schemas = _Schemas(routes)
    paths: dict[str, Json] = {}
    for route in routes:
        path = route.path.replace(":path}", "}")
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, path, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "lmworker", "version": metadata.version("lmworker")},
        "paths": paths,
        "security": [{"bearer": []}, {"apiKey": []}, {}],
        "components": {"schemas": schemas.in_use(paths), "securitySchemes": _KEYS},
    }


class _Generator(GenerateJsonSchema):
    """Generators of clients make a type of each title, and take a field with a default as given."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Json:
        generated = super().default_schema(schema)
        if generated.get("default") is None:
            generated.pop("default", None)
        return generated


class _Schemas:
    """Those of every type are made together, so that each gets one name."""

    def __init__(self, routes: Sequence[Route]) -> None:
        read: list[Any] = []
        written: list[Any] = [ErrorReply, AnthropicError]
        for route in routes:
            body = route.body
            read += [body.own, body.task] if isinstance(body, JobBody) else [body]
            read += [route.form, route.query]
            written += [route.reply, route.stream]
        wanted: list[tuple[Any, JsonSchemaMode]] = [(kind, "validation") for kind in read]
        wanted += [(kind, "serialization") for kind in written]
        adapters = [(kind, mode, TypeAdapter(kind)) for kind, mode in dict.fromkeys(wanted) if kind]
        self._made, shared = TypeAdapter.json_schemas(
            adapters, ref_template=_REFERENCE, schema_generator=_Generator
        )
        self._named: Json = shared["$defs"]

    def of_request(self, kind: type | JobBody) -> Json:
        if not isinstance(kind, JobBody):
            return self._made[kind, "validation"]
        own = self.whole(kind.own)
        task = self.whole(kind.task)
        properties = {n: each for n, each in task["properties"].items() if n in kind.job_fields}
        self._named[kind.name] = {
            "type": "object",
            "properties": properties | own["properties"],
            "required": [*own.get("required", ()), *task.get("required", ()), *kind.required],
        }
        return {"$ref": _REFERENCE.format(model=kind.name)}

    def of_reply(self, kind: Any) -> Json:
        return self._made[kind, "serialization"]

    def whole(self, kind: type) -> Json:
        """A TypedDict's schema itself, and not a reference to it."""
        schema: Json = self._named[self.of_request(kind)["$ref"].rpartition("/")[2]]
        return schema

    def in_use(self, paths: Json) -> Json:
        """The named schemas that the paths refer to, directly or not."""
        used: Json = {}
        unread = [paths]
        while unread:
            for name in re.findall(r"#/components/schemas/([\w.-]+)", repr(unread.pop())):
                if name not in used:
                    used[name] = self._named[name]
                    unread.append(used[name])
        return dict(sorted(used.items()))


def _operation(route: Route, path: str, schemas: _Schemas) -> Json:
    summary, _, more = (inspect.getdoc(route.handler) or "").partition("\n\n")
    error = AnthropicError if path.startswith(MESSAGES) else ErrorReply
    refusal = {"application/json": {"schema": schemas.of_reply(error)}}
    operation = {
        "operationId": route.name,
        "summary": summary,
        "description": more,
        "parameters": _parameters(route, path, schemas),
        "responses": {
            str(route.status): {"description": "Success", "content": _replies(route, schemas)},
            "default": {"description": "An error", "content": refusal},
        },
    }
    if body := route.body or route.form:
        media_type = "application/json" if route.body else "multipart/form-data"
        content = {media_type: {"schema": schemas.of_request(body)}}
        operation["requestBody"] = {"required": True, "content": content}
    if not route.needs_key:
        operation["security"] = []
    return operation


def _parameters(route: Route, path: str, schemas: _Schemas) -> list[Json]:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    if route.query:
        for name, schema in schemas.whole(route.query)["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": schema})
    if route.takes_idempotency_key:
        parameters.append(_IDEMPOTENCY_KEY)
    return parameters


def _replies(route: Route, schemas: _Schemas) -> Json:
    content: Json = {}
    if route.reply:
        content["application/json"] = {"schema": schemas.of_reply(route.reply)}
    if route.stream:
        content["text/event-stream"] = {"schema": schemas.of_reply(route.stream)}
    if route.other_reply:
        content[route.other_reply] = {"schema": {"type": "string"}}
    return content
