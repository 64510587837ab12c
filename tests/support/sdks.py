"""The providers' own SDKs, which check each reply against their types and against our schema."""

import functools
import json
import re
from contextlib import ExitStack

import anthropic
import httpx2
import jsonschema
import openai

from lmworker.gateway.openapi import document
from lmworker.gateway.routes import ROUTES
from lmworker.journal.api_keys import ApiKeys
from tests.support.fleet import Fleet
from tests.support.servers import RedisServer

_STRICT = {"max_retries": 0, "timeout": 30, "_strict_response_validation": True}


@functools.cache
def _document():
    return json.loads(json.dumps(document(ROUTES)))


def check(method, path, part, value, media_type="application/json"):
    """Validate a request's body (`part` is "request"), or a reply with that status."""
    patterns = sorted(_document()["paths"], key=lambda pattern: pattern.count("{"))
    pattern = next(p for p in patterns if re.fullmatch(re.sub(r"{\w+}", "[^/]+", p), path))
    operation = _document()["paths"][pattern][method.lower()]
    replies = operation["responses"]
    described = operation["requestBody"] if part == "request" else replies.get(str(part))
    schema = (described or replies["default"])["content"][media_type]["schema"]
    jsonschema.Draft202012Validator({**schema, "components": _document()["components"]}).validate(
        value
    )


def check_events(method, path, events):
    for event in events:
        check(method, path, 200, event, "text/event-stream")


def _check_reply(reply):
    if reply.headers.get("content-type") == "application/json":
        request = reply.request
        check(request.method, request.url.path, reply.status_code, json.loads(reply.read()))


def http_client(**options):
    return httpx2.Client(event_hooks={"response": [_check_reply]}, trust_env=False, **options)


def openai_for(gateway, key="key"):
    url = f"{gateway.url}/v1"
    return openai.OpenAI(base_url=url, api_key=key, http_client=http_client(), **_STRICT)


def anthropic_for(gateway, key="key"):
    return anthropic.Anthropic(
        base_url=gateway.url, api_key=key, http_client=http_client(), **_STRICT
    )


class Served(ExitStack):
    """A Redis and a gateway that a module's tests share. Its keys are `key` and `other`."""

    def __init__(self, folder, **settings):
        super().__init__()
        self.server = RedisServer(folder / "redis")
        self.callback(self.server.kill)
        self.fleet = Fleet(self.server.url, folder)
        self.callback(self.fleet.close)
        self.gateway = self.fleet.serve("gateway", api_keys="key,other", **settings)
        self.redis = self.server.client
        self.client = self.fleet.client()

    def key_of(self, tenant):
        return self.client._connection.run(ApiKeys(self.client._jobs.settings).create(tenant))[1]
